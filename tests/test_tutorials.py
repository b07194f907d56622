import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jupytext
import pytest

import zoo

ROOT = Path(__file__).parents[1]
TUTORIALS = sorted((ROOT / "tutorials").glob("[0-9]*.py"))

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda path: path.stem)
def test_tutorial_is_a_notebook_and_runs_as_a_script(tutorial, tmp_path):
    assert {cell.cell_type for cell in jupytext.read(tutorial).cells} == {"markdown", "code"}
    run = subprocess.run(
        [sys.executable, "-W", "error", tutorial],
        cwd=tmp_path,
        env=os.environ | {"ZOO_TINY": "1", "MPLBACKEND": "Agg"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "Diagnosis:" in run.stdout
    assert list(tmp_path.glob("*.png"))


@pytest.mark.parametrize("page", ["README.md", "docs/rows.md"])
def test_a_pages_code_runs(page, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(zoo, "fit", partial(zoo.fit, steps=30), raising=False)
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S):
        exec(block, {})
    assert ("Diagnosis:" if page == "README.md" else "0.") in capsys.readouterr().out
