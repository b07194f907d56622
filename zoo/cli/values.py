"""From an option's text to its value. What is allowed is for the library to judge."""

from contextlib import suppress

import click


def number_or_word(text: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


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


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise click.BadParameter(f"expected a column, '=' and a value, not {text!r}.")
    return name, value
