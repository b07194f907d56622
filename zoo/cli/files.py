"""What the commands read and where they write."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from zoo.cli.values import sizes
from zoo.errors import DataError

Command = Callable[..., None]


class PathType(click.Path):
    """A `Path` with "~" expanded, which a shell leaves alone in `--output=~/file`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return Path(value).expanduser()


def _header(text: str) -> int | bool:
    return False if text == "none" else int(text)


def _separator(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


_PARSING: dict[str, dict[str, Any]] = {
    "--sep": {"type": _separator, "metavar": "CHAR", "help": "The cell separator, or 'tab'."},
    "--decimal": {"type": click.Choice([".", ","]), "help": "The decimal mark."},
    "--dayfirst/--monthfirst": {"default": None, "help": "How to read 01/02/2024."},
    "--encoding": {"metavar": "NAME", "help": "The text encoding, if not UTF-8."},
    "--header": {"type": _header, "metavar": "LINE", "help": "The line of names, or 'none'."},
    "--footer": {"type": int, "metavar": "N", "help": "Rows to skip at the end."},
    "--missing": {"multiple": True, "help": "Another spelling of a gap. Repeatable."},
    "--text": {"multiple": True, "metavar": "COL", "help": "Keep as written. Repeatable."},
    "--sheet": {"metavar": "NAME", "help": "The worksheet of an Excel file."},
    "--key": {"metavar": "NAME", "help": "The array of an .npz file."},
    "--size": {"type": sizes, "metavar": "H,W", "help": "Resize a folder's images."},
}


def flags(table: dict[str, dict[str, Any]]) -> Callable[[Command], Command]:
    """A decorator that adds an option for each flag in the table."""

    def add(command: Command) -> Command:
        for flag, settings in reversed(table.items()):
            command = click.option(flag, **settings)(command)
        return command

    return add


def names(table: Iterable[str]) -> list[str]:
    """The Python name of each flag."""
    return [flag[2:].split("/")[0].replace("-", "_") for flag in table]


PARSING_NAMES = names(_PARSING)
parsing_options = flags(_PARSING)
"""Adds the options of `zoo.read`."""


def take(options: dict[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    """Remove the named options and return those given, so that the library's defaults hold."""
    values = {name: options.pop(name) for name in wanted}
    return {name: value for name, value in values.items() if value is not None}


def source(path: Path, options: dict[str, Any], labels: Iterable[str]) -> Any:
    """The data, read with the parsing options, which are removed from `options`.

    With none given it stays a path, from which the library can cite line numbers in its errors.
    `labels` are columns in which 007 must not become 7.
    """
    from zoo.data import read

    parsing = take(options, PARSING_NAMES)
    if all(value == () for value in parsing.values()):
        return path
    if len(parsing.get("size", (0, 0))) != 2:
        raise DataError("--size takes a height and a width, such as 28,28.")
    parsing["text"] += tuple(labels)
    return read(path, **parsing)


def refuse_overwriting(output: Path | None, *inputs: Path) -> None:
    """Stop a command from replacing what it reads, under whatever name or link."""
    if output is None or not output.exists():
        return
    for path in inputs:
        if path.exists() and output.samefile(path):
            raise DataError(f"{output} is an input of this command. Give -o another name.")
