"""From an option's text to its value. What is allowed is for the library to judge."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click


class PathType(click.Path):
    """A `Path` with "~" expanded, which a shell leaves alone in `--output=~/file`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return Path(value).expanduser()


def number_or_word(text: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def line(text: str) -> int | float | str:
    return False if text == "none" else number_or_word(text)


def separator(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


def sizes(text: str) -> tuple[int, ...] | str:
    if text == "auto":
        return text
    try:
        return () if text in ("", "none") else tuple(map(int, text.split(",")))
    except ValueError:
        raise click.BadParameter(f"expected whole numbers such as 50,50, not {text!r}.") from None


def size_or_sizes(text: str) -> int | tuple[int, ...] | str:
    found = sizes(text)
    return found[0] if isinstance(found, tuple) and len(found) == 1 else found


def levels(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise click.BadParameter(f"expected levels such as 0.1,0.5,0.9, not {text!r}.") from None


def one_or_by_column(texts: tuple[str, ...], flag: str) -> str | dict[str, str]:
    return assignments(texts, flag) if not texts or "=" in "".join(texts) else texts[-1]


def assignments(
    texts: tuple[str, ...], flag: str, is_column: Callable[[str], bool] = lambda name: True
) -> dict[str, str]:
    """The values of a repeated COL=VALUE, by column. COL is the longest start that names one."""
    found = {}
    for text in texts:
        if not (starts := [text[:at] for at, mark in enumerate(text) if mark == "="]):
            raise click.UsageError(f"{flag} takes a column, '=' and a value, not {text!r}.")
        name = max(filter(is_column, starts), key=len, default=starts[0])
        if name in found:
            raise click.UsageError(f"{flag} names {name!r} twice. Give each column one value.")
        found[name] = text[len(name) + 1 :]
    return found
