import os
import subprocess
import sys
from pathlib import Path

import jupytext
import numpy as np
import pytest
from PIL import Image

from tests.problems import animals, bars

ROOT = Path(__file__).parents[1]
TUTORIALS = sorted((ROOT / "tutorials").glob("[0-9]*.py"))
OWN_DATA = {
    "01": "FILE, TARGET = 'own.csv', 'kind'",
    "02": "import pandas as pd\nCUT, LEVEL = 2021, 12\n"
    "DATA = zoo.read('own.csv')['length'].set_axis(pd.date_range('2019', periods=120, freq='W'))",
    "03": "DATA, TARGET, GUIDES = zoo.read('own.csv'), 'length', ['map']",
    "04": "IMAGES, LABELS = zoo.read('own').images, zoo.read('own').labels\n"
    "TABLE, LABEL, NUMBER = zoo.read('own.csv'), 'kind', 'length'",
    "05": "TABLE, LABEL = zoo.read('own.csv'), 'kind'",
    "06": "own = zoo.read('own.csv')[['length', 'legs']]\n"
    "TRAIN, TEST, TARGET, CONTROL = own[:80], own[80:], 'length', 'legs'",
    "07": "IMAGES, LABELS = zoo.read('own').images, zoo.read('own').labels",
    "08": "TRIAL = zoo.read('own.csv').set_axis(['response', 'width', 'dose', 'clinic'], axis=1)",
    "09": "POLICIES, COLUMN, TRUTH = zoo.read('own.csv'), 'width', None\n"
    "ROLES = {'target': 'legs', 'exposure': 'length', 'group': 'kind'}",
    "10": "FOLDER = 'own'",
}
OWN_DATA["04-gplvm"] = OWN_DATA["04"] + "\nMODEL = zoo.GPLVM()"

pytestmark = pytest.mark.slow


def assert_runs(script, folder):
    run = subprocess.run(
        [sys.executable, "-W", "error", script],
        cwd=folder,
        env=os.environ | {"ZOO_TINY": "1", "MPLBACKEND": "Agg"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "Diagnosis:" in run.stdout
    assert list(folder.glob("*.png"))


@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda path: path.stem)
def test_tutorial_is_a_notebook_and_runs_as_a_script(tutorial, tmp_path):
    assert {cell.cell_type for cell in jupytext.read(tutorial).cells} == {"markdown", "code"}
    assert_runs(tutorial, tmp_path)


@pytest.mark.parametrize("number", OWN_DATA)
def test_tutorial_runs_on_the_readers_own_data(number, tmp_path):
    """The reader's choices follow the first cell of code."""
    (tutorial,) = (path for path in TUTORIALS if path.name.startswith(number[:2]))
    first, *rest = (c.source for c in jupytext.read(tutorial).cells if c.cell_type == "code")
    table, (images, labels) = animals(120), bars(90)
    table.assign(width=table["width"].mask(table.index % 9 == 0)).to_csv(
        tmp_path / "own.csv", index=False
    )
    for at, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder := tmp_path / "own" / label).mkdir(parents=True, exist_ok=True)
        colour = np.stack([image, image // 2, 255 - image], -1)
        Image.fromarray(colour).resize((12, 10)).save(folder / f"{at}.png")
    (script := tmp_path / "own.py").write_text("\n".join([first, OWN_DATA[number], *rest]), "utf-8")
    assert_runs(script, tmp_path)
