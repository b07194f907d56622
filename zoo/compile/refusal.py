"""Why a step runs in Pyro, where in the user's code, and what would let it be traced."""

import sys
from pathlib import Path
from traceback import walk_tb

from zoo.compile.tracing import TraceError

_LIBRARIES = {
    "torch",
    "pyro",
    "numpy",
    "pandas",
    "scipy",
    "opt_einsum",
    "zoo",
    *sys.stdlib_module_names,
}


class Refusal(TraceError):
    """`cause` follows "because", and `cure` is a sentence. Neither ends in a full stop."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(cause)
        self.cure = cure


def is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def place(error: BaseException) -> str:
    """As " (file, line)": the user's innermost line that led to the error, or else Pyro's."""
    while error.__cause__ and isinstance(error, TraceError):
        error = error.__cause__
    lines = [
        (frame.f_globals.get("__name__", ""), Path(frame.f_code.co_filename).name, line)
        for frame, line in walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith("<eval_with_key>")  # a graph's own code
    ]
    found = [entry for entry in lines if is_users(entry[0])] or [
        entry for entry in lines if entry[0].startswith(("pyro.", "torch.distributions."))
    ]
    return " ({1}, line {2})".format(*found[-1]) if found else ""


def explained(error: Exception) -> str:
    """The cause, its place and the cure."""
    cure = error.cure if isinstance(error, Refusal) else "Use torch's own operations and generator"
    return f"{str(error).splitlines()[0].rstrip('.')}{place(error)}. {cure}."
