"""For the reference: a docstring's `option: meaning` lines become a definition list."""

import re
from typing import Any

import griffe

_OPTION = re.compile(r"^([a-z_]+(?:, [a-z_]+)*): (.*(?:\n {4}.*)*)", re.M)


class Options(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            paragraphs = obj.docstring.value.split("\n\n")
            obj.docstring.value = "\n\n".join(
                _OPTION.sub(r"`\1`\n:   \2\n", text) if _OPTION.match(text) else text
                for text in paragraphs
            )
