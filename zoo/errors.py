"""What the package raises and warns. Imports nothing, so the command can catch these cheaply."""


class DataError(ValueError):
    """The input cannot be used as given. The message names the cause and the cure."""


class TrainingError(RuntimeError):
    """Training could not produce a usable fit."""


class Notice(UserWarning):
    """Something was decided on the user's behalf, such as leaving a column out."""
