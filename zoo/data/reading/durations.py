"""Text to durations, as pandas, Python, a spreadsheet or ISO 8601 writes them."""

import re

import pandas as pd

_CLOCK = r"\d+:[0-5]\d:[0-5]\d(?:\.\d+)?"
_AMOUNT, _UNIT = r"\d+(?:\.\d+)? ?", "days?|hours?|hr|h|minutes?|min|seconds?|sec"
# Alone, 5m may be metres, and 1:30 may be hours, minutes or a ratio.
_DURATION = re.compile(
    rf"-?(?:(?:\d+ days?,? \+?)?{_CLOCK}|{_AMOUNT}(?:{_UNIT})(?: ?{_AMOUNT}(?:{_UNIT}|m|s))*"
    r"|P(?=T\d|-?\d+D)(?:-?\d+D)?(?:T(?:\d+H)?(?:\d+M)?(?:\d+(?:\.\d+)?S)?)?)"
)


def to_durations(texts: pd.Series) -> pd.Series:
    """NaT where a cell is none."""
    spaced = (" ".join(text.split()) for text in texts)
    spelled = [text if _DURATION.fullmatch(text) else None for text in spaced]
    return pd.to_timedelta(pd.Series(spelled, dtype=object), errors="coerce")
