"""Run in full each tutorial, or the gallery, of which docs/images lacks a figure."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

DOCS = Path(__file__).parents[1]


def draw(script: str) -> None:
    names = re.findall(r'savefig\("([\w.]+)"', script)
    if missing := [name for name in names if not (DOCS / "images" / name).exists()]:
        with TemporaryDirectory() as folder:
            (path := Path(folder, "script.py")).write_text(script, "utf-8")
            settings = os.environ | {"ZOO_TINY": "", "MPLBACKEND": "Agg"}
            subprocess.run([sys.executable, path], cwd=folder, env=settings, check=True)
            for name in missing:
                shutil.copy(Path(folder, name), DOCS / "images")


if __name__ == "__main__":
    gallery = (DOCS / "gallery.md").read_text("utf-8")
    draw("\n".join(re.findall(r"```python\n(.*?)```", gallery, re.S)))
    for tutorial in sorted(DOCS.parent.glob("tutorials/[0-9]*.py")):
        draw(tutorial.read_text("utf-8"))
