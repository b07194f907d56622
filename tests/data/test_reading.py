import numpy as np
import pandas as pd
import pytest
from PIL import Image

from zoo.data import prepare, read
from zoo.errors import DataError, Notice

CLEAN = "when,kind,size,mass\n2024-01-02,é,1.25,1200\n2024-03-15,None,2.5,34000\n2024-03-16,é,,5\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def assert_clean(frame):
    assert list(frame.columns) == ["when", "kind", "size", "mass"]
    assert frame["when"].dt.strftime("%F").tolist() == ["2024-01-02", "2024-03-15", "2024-03-16"]
    assert frame["kind"].tolist() == ["é", "None", "é"]
    np.testing.assert_array_equal(
        frame[["size", "mass"]], [[1.25, 1200], [2.5, 34000], [np.nan, 5]]
    )
    assert frame.index.equals(pd.RangeIndex(3))


EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "blank rows": CLEAN.replace("\n", "\n  \n,,,\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "separator line": "sep=;\n" + EUROPEAN,
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1200", "1.200").replace("34000", "34.000"),
    "thousands spaces": EUROPEAN.replace("34000", "34\u00a0000"),
    "thousands commas": CLEAN.replace("1200", '"1,200"'),
    "currency": CLEAN.replace("1.25", "$1.25").replace("2.5", "$2.5"),
    "separate accents": CLEAN.replace("é", "e\u0301"),
    "gap spelling": CLEAN.replace(",,", ",n/a,"),
    "spreadsheet error": CLEAN.replace(",,", ",#DIV/0!,"),
    "day first": CLEAN.replace("2024-01-02", "02.01.2024").replace("2024-03-15", "15.03.2024"),
    "month first": CLEAN.replace("2024-01-02", "1/2/24").replace("2024-03-15", "3/15/24"),
    "month names": CLEAN.replace("2024-01-02", "2 Jan 2024"),
}


@pytest.mark.parametrize("variant", SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, variant):
    assert_clean(read(saved(SAME[variant])))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("Report,,,\n\n" + CLEAN, "line 3"),
        (CLEAN + "Total,,3.75,35205\n", "line 5"),
        (CLEAN.replace("mass", "mass\n,,-,-"), "line 2"),
    ],
)
def test_titles_and_totals_are_skipped_with_a_notice(saved, text, said):
    with pytest.warns(Notice, match=said):
        assert_clean(read(saved(text)))


@pytest.mark.parametrize(
    ("text", "said", "option", "value"),
    [
        ("a;b\n1.234;x\n", "line 2 has '1.234'.*decimal=", {"decimal": ","}, 1234),
        ('a,b\n"1,234",x\n', "line 2 has '1,234'.*decimal=", {"decimal": ","}, 1.234),
        ("a,b\n01/02/2024,x\n", "line 2.*dayfirst=", {"dayfirst": True}, pd.Timestamp(2024, 2, 1)),
        ("5.1,x\n4.9,y\n", "Line 1.*header=False", {"header": False}, 5.1),
        ("a\n1,5\n2,5\n", "sep=", {"sep": ";"}, 1.5),
        ("a,b\n1,2\n3,4\nEnd\n", "Line 4 has 1 cells.*footer=", {"footer": 1}, 1),
    ],
)
def test_ambiguity_names_the_option_that_settles_it(saved, text, said, option, value):
    with pytest.raises(DataError, match=said):
        read(saved(text))
    assert read(saved(text), **option).iloc[0, 0] == value


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_must_be_named(saved, encoding):
    path = saved(CLEAN, encoding=encoding)
    with pytest.raises(DataError, match="encoding="):
        read(path)
    assert_clean(read(path, encoding=encoding))


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("t.csv", "", "empty"),
        ("t.csv", "a,b\n", "no rows"),
        ("t.csv", "a,a\n1,2\n", "Duplicate column names: 'a'"),
        ("t.csv", 'a,b\n1,"x\n2,y\n', "line 2.*quotation"),
        ("t.csv", "a,b\n1,2\n1,2,3\n4,5\n", "Line 3 has 3 cells"),
        ("t.json", "{}", "not supported"),
        *[(f"t.{suffix}", "junk", "Cannot read") for suffix in ("xlsx", "parquet", "npz", "png")],
    ],
)
def test_unusable_files(saved, name, text, said):
    with pytest.raises(DataError, match=said):
        read(saved(text, name))


def test_missing_file(tmp_path):
    with pytest.raises(DataError, match="no file"):
        read(tmp_path / "absent.csv")


def test_text_that_resembles_something_else(saved):
    path = saved("zip,land,v,n,big\n007,NA,1.10,-999,9007199254740993\n120,DE,1.1,3,1\n")
    frame = read(path, text="v", missing=-999)
    assert frame.iloc[0, :3].tolist() == ["007", "NA", "1.10"]
    assert frame["n"].isna().tolist() == [True, False]
    assert frame["big"][0] == 9007199254740993


def test_a_stray_word_is_named_with_its_line(saved):
    path = saved("x,y\n1.5,2.5\n\nabout 3,4.5\n2.5,1.5\n4,2\n")
    with pytest.raises(DataError, match="'x', line 4 has 'about 3'"):
        prepare(path, target="y")
    with pytest.warns(Notice, match="treated as gaps"):
        schema, x, _ = prepare(path, target="y", types={"x": "number"})
    np.testing.assert_array_equal(schema.inputs.values(x)[:, 0], [1.5, np.nan, 2.5, 4])


def test_unused_columns_are_not_parsed(saved):
    path = saved("d,x,y\n01/02/2024,1,2.5\n03/04/2024,2,4.5\n")
    schema, _, _ = prepare(path, target="y", drop="d")
    assert schema.inputs.features(path).tolist() == [[-1], [1]]
    assert schema.inputs.index(path).equals(pd.RangeIndex(2))


def test_excel_parquet_and_arrays(saved, tmp_path):
    frame = read(saved(CLEAN))
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    assert_clean(read(tmp_path / "t.parquet"))
    assert_clean(read(tmp_path / "t.xlsx"))
    with pytest.raises(DataError, match="missing= does not apply"):
        read(tmp_path / "t.parquet", missing=5)
    np.savez(tmp_path / "t.npz", a=[1], b=[2])
    with pytest.raises(DataError, match=r"'a', 'b'.*key="):
        read(tmp_path / "t.npz")
    assert read(tmp_path / "t.npz", key="b").tolist() == [2]


def test_numbers_typed_as_text_in_a_worksheet(tmp_path):
    path = tmp_path / "t.xlsx"
    pd.DataFrame({"true": [1.234], "typed": ["3.750"], "owed": ["(1.5)"]}).to_excel(
        path, index=False
    )
    with pytest.raises(DataError, match="'typed', line 2"):
        read(path)
    assert read(path, decimal=",").iloc[0].tolist() == [1.234, 3750, -1.5]


def test_image_folders(tmp_path):
    for name, shade in {"cat/10.png": 10, "cat/2.png": 2, "dog/1.PNG": 200}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (6, 5), shade).save(tmp_path / name)
    (tmp_path / "cat/._2.png").write_text("not an image")
    assert read(tmp_path / "cat").shape == (2, 5, 6)
    found = read(tmp_path)
    assert found.images[:, 0, 0].tolist() == [2, 10, 200]
    assert found.labels.tolist() == ["cat", "cat", "dog"]
    schema, _, _ = prepare(tmp_path)
    assert schema.outcomes.encode(schema.split(tmp_path)[1]).tolist() == [[0], [0], [1]]
    assert prepare(tmp_path, latent=True)[0].inputs is None

    Image.new("RGBA", (3, 3), (0, 0, 0, 0)).save(tmp_path / "dog/2.png")
    with pytest.raises(DataError, match=r"2\.png.*size="):
        read(tmp_path)
    assert read(tmp_path, size=(2, 4)).images[2:, 1, 3].tolist() == [[200] * 3, [255] * 3]
