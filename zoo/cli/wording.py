"""The library's messages name Python's options. The command's must name its flags."""

import re
import shlex

from zoo.cli.options import COLUMNS, PARSING, RECIPE, TRAINING, by_name

_OTHERS = ("--checkpoint", "--folds", "--draws", "--given", "--history", "--level", "-n")
_OPTIONS = by_name(PARSING | COLUMNS | RECIPE | TRAINING | {flag: {} for flag in _OTHERS})
_PHRASES = {
    "diagnose()": "`zoo report`",
    ", or give its values as y": "",
    " (or give y)": "",
    **{f" (or give {role}=...)": "" for role in ("exposure", "event", "group", "time")},
    "q must be": "--quantiles must be",
    "Give steps, and any past as history": "Give --steps, and any past as --history",
}
_NAME = "|".join(_OPTIONS)
_TEXT = r"""'[^']*'|"[^"]*\""""
_VALUE = rf"{_TEXT}|\(\w+(?:, \w+)*\)|\[\.\.\.\]|\.\.\.|-?\w+(?:\.\d+)?|"
_READ = re.compile(r"zoo\.read\(path, ((?:[^()]|\([^()]*\))*)\)")
_TYPES = re.compile(rf"""types=\{{({_TEXT}|name): ['"](\w+)['"]([^}}]*)\}}""")
# The first alternative passes over quoted text, which is the user's.
_MENTION = re.compile(
    rf"(?<![\w=])(?:{_TEXT})|(?<![\w-])({_NAME})=({_VALUE})|`({_NAME})`|^({_NAME})(?= must | is )"
)


def _declared(match: re.Match[str]) -> str:
    column = "COL" if match[1] == "name" else match[1][1:-1]
    return f"--type {shlex.quote(f'{column}={match[2]}')}" + match[3].replace('"', "")


def _flag(match: re.Match[str]) -> str:
    if not (name := match[1] or match[3] or match[4]):
        return match[0]
    option, value = _OPTIONS[name], match[2] or ""
    if option.secondary_opts and value == "False":
        return option.secondary_opts[-1]
    if option.is_flag or not value or "..." in value:
        return option.opts[-1]
    plain = "none" if value == "False" else value.strip("'\"()").replace(", ", ",")
    return f"{option.opts[-1]} {shlex.quote(plain)}"


def as_flags(message: str) -> str:
    """`zoo.read(path, sep=";")` becomes `--sep ';'`."""
    for python, command in _PHRASES.items():
        message = message.replace(python, command)
    return _MENTION.sub(_flag, _TYPES.sub(_declared, _READ.sub(r"\1", message)))
