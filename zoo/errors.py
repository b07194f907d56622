"""What the package raises and warns. Imports little, so the command can catch these cheaply."""

import sys
import warnings
from types import FrameType


class DataError(ValueError):
    """The input cannot be used as given. The message names the cause and the cure."""


class TrainingError(RuntimeError):
    """Training could not produce a usable fit."""


class Notice(UserWarning):
    """Something was decided on the user's behalf, such as leaving a column out."""


def notify(message: str) -> None:
    """Warn with a `Notice` attributed to the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    # torch's decorators put a frame of their own between the caller and `zoo.fit`.
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("zoo", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Notice, stacklevel=level)
