import os
import subprocess
import sys
from pathlib import Path

import jupytext
import pytest

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("[0-9]*.py"))


@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda path: path.stem)
def test_tutorial_is_a_notebook_and_runs_as_a_script(tutorial, tmp_path):
    assert {cell.cell_type for cell in jupytext.read(tutorial).cells} == {"markdown", "code"}
    run = subprocess.run(
        [sys.executable, "-W", "error", tutorial],
        cwd=tmp_path,
        env=os.environ | {"ZOO_TINY": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "Diagnosis:" in run.stdout
