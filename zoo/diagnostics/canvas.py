"""A figure that needs no GUI backend and that pyplot does not keep alive."""

import io

from matplotlib.figure import Figure
from matplotlib.text import Text


class Canvas(Figure):
    def literal(self) -> Figure:
        """Show all text as written: a column named "$ in, $ out" is no formula."""
        for text in self.findobj(Text):
            text.set_parse_math(False)
            text.set_usetex(False)
        return self

    def _repr_png_(self) -> bytes:
        """Notebooks only learn to show a plain Figure once pyplot has made one."""
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()
