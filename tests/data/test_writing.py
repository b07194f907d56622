import numpy as np
import openpyxl
import pandas as pd
import pytest

from zoo.data import read, write_table
from zoo.errors import DataError

pytestmark = pytest.mark.core

LABELS = ["=1+1", "+", "-", "@home", "'=a", "NA", "None", 'a, "b"', "-1"]
FRAME = pd.DataFrame({"=name": LABELS, "x": np.linspace(-2, 2, 9), "ok": np.arange(9) > 3})


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet"])
def test_a_written_table_reads_back(tmp_path, suffix):
    write_table(FRAME, tmp_path / f"t.{suffix}")
    assert read(tmp_path / f"t.{suffix}").to_dict("list") == FRAME.to_dict("list")


def test_labels_are_no_formulas(tmp_path, capsys):
    write_table(FRAME.head(2), None)
    assert capsys.readouterr().out == "'=name,x,ok\n'=1+1,-2.0,False\n'+,-1.5,False\n"
    write_table(FRAME, tmp_path / "t.xlsx")
    with (tmp_path / "t.xlsx").open("rb") as file:  # Older openpyxl would leave a path open.
        sheet = openpyxl.load_workbook(file).active
    assert [(cell.value, cell.data_type) for cell in sheet["A"]] == [
        (text, "s") for text in ["=name", *LABELS]
    ]


def test_rows_of_gaps_keep_their_place(tmp_path):
    write_table(pd.DataFrame({"a": [1, np.nan, 3], "b": ["x", None, "y"]}), tmp_path / "t.csv")
    assert read(tmp_path / "t.csv").isna().sum(axis=1).tolist() == [0, 2, 0]


def test_a_refused_write_harms_nothing(tmp_path):
    (tmp_path / "t.doc").write_text("mine")
    with pytest.raises(DataError, match=r"\.csv"):
        write_table(FRAME, tmp_path / "t.doc")
    assert (tmp_path / "t.doc").read_text() == "mine"


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "t.csv").touch(0o600)
    write_table(FRAME, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").stat().st_mode & 0o777 == 0o600


def test_only_a_plain_negative_number_goes_unmarked(capsys):
    write_table(pd.DataFrame({"a": ["-1.5", "-1+1", "-A1", "-2e3"]}), None)
    assert capsys.readouterr().out.split() == ["a", "-1.5", "'-1+1", "'-A1", "-2e3"]


def test_a_nullable_column_may_be_empty(capsys):
    write_table(pd.DataFrame({"a": pd.array([None], "Float64"), "b": [1]}), None)
    assert capsys.readouterr().out == "a,b\n,1\n"
