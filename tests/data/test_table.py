import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tests.problems import prepare
from zoo.errors import DataError, Notice


def fitted(data, **options):
    return prepare(data, latent=True, **options)[0].outcomes


@pytest.fixture
def table():
    return fitted(pd.DataFrame({"size": [2.0, 4.0, 2.0, 4.0], "kind": [*"abab"]}))


@pytest.mark.parametrize(
    "row",
    [
        {"kind": "b", "size": 4, "extra": "?"},
        [{"size": "4", "kind": " b"}],
        pd.Series({"kind": "b", "size": 4}),
        pl.DataFrame({"KIND ": ["b"], "Size": [4]}),
        [4, "b"],
    ],
)
def test_a_row_in_any_form(table, row):
    assert table.features(row).tolist() == [[1, 0, 1]]
    assert table.encode(row).tolist() == [[1, 1]]
    assert table.values(row).tolist() == [[4, 1]]


def test_surprises_at_prediction(table):
    with pytest.warns(Notice, match="'z', which training never saw"):
        assert table.features({"size": 2, "kind": "z"}).tolist() == [[-1, 0, 0]]
    with pytest.warns(Notice, match="'size' had no missing values"):
        assert table.features({"size": None, "kind": "a"}).tolist() == [[0, 1, 0]]
    for row, said in [
        ({"size": 2, "kind": "z"}, "one of 'a', 'b'"),
        ({"size": 2}, "no column 'kind'"),
        ({"size": "big", "kind": "a"}, "'big', which is not a number"),
        ({"size": 1e300, "kind": "a"}, "too large"),
        (np.ones((2, 3)), "Expected 2 values"),
    ]:
        with pytest.raises(DataError, match=said):
            table.encode(row)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (["1", "x"], [1, "x"]),
        ([1, 2], ["1.0", "2"]),
        (["007", "010"], [7.0, 10.0]),
        (["01", "1"], ["01", "1"]),
        ([False, True], ["FALSE", "True"]),
        (["False", "True"], [False, True]),
        (["None", "Some"], ["None", "Some"]),
        (np.float32([0.1, 0.2]), [0.1, 0.2]),
    ],
)
def test_labels_match_however_they_were_parsed(tmp_path, trained, given):
    table = fitted({"c": trained}, types={"c": "category"})
    pd.DataFrame({"c": given}).to_csv(tmp_path / "t.csv", index=False)
    for data in (given, tmp_path / "t.csv"):
        assert table.encode(data).tolist() == [[0], [1]]


def test_samples_come_back_in_the_users_dtypes():
    frame = pd.DataFrame(
        {
            "count": np.uint8([0, 7, 255]),
            "maybe": pd.array([3, None, -5], "Int32"),
            "half": np.float32([0.5, 1.5, 2.5]),
            "flag": [True, False, True],
            "tick": pd.array([True, None, False], "boolean"),
            "bit": [0, 1, 1],
            "word": ["b", "a", "b"],
            "rank": pd.Categorical(["low", "high", "low"], ["low", "mid", "high"], ordered=True),
            "day": pd.to_datetime(["2024-01-31", None, "2024-07-01"]),
            "local": pd.date_range("2024-03-30", periods=3, tz="Europe/Paris"),
            "wait": pd.to_timedelta([1, 20, 300], unit="s").as_unit("ms"),
        }
    )
    table = fitted(frame)
    pd.testing.assert_frame_equal(table.decode(table.encode(frame), sample=True), frame)
    assert table.features(frame).shape == (3, *table.feature_shape)
    extreme = table.decode(np.repeat([[-9.1], [9.1]], 11, axis=1), sample=True)
    assert extreme["count"].tolist() == [0, 255]
    assert extreme["half"][0] == 0
    assert (extreme["day"] == extreme["day"].dt.normalize()).all()
    assert table.decode(np.zeros((1, 11)))["count"][0] == pytest.approx(262 / 3)


def test_polars_types():
    days = [datetime.date(2024, 1, 1), None, datetime.date(2024, 1, 3)]
    frame = pl.DataFrame({"d": days, "n": ["1.5", "NA", "3"], "b": [True, None, False]})
    expected = [[1704067200, 1.5, 1], [np.nan] * 3, [1704240000, 3, 0]]
    np.testing.assert_array_equal(fitted(frame).values(frame), expected)


def test_dates_give_a_trend_and_the_cycles_that_they_resolve():
    days = pd.Series(pd.date_range("2024-01-01", periods=28))
    features = fitted(days).features(days)
    assert features.shape == (28, 3)
    assert (np.diff(features[:, 0]) > 0).all()
    np.testing.assert_allclose(features[:7, 1:], features[7:14, 1:], atol=1e-6)
    months = fitted([f"{2000 + n // 12}-{n % 12 + 1:02}" for n in range(36)])
    assert months.feature_shape == (3,)
    assert months.decode([[0.123]], sample=True).iloc[0, 0] == pd.Timestamp("2001-08-01")


@pytest.mark.parametrize(("centre", "step"), [(1e9, 1), (0, 1e-9), (0, 1e-200), (0, 1e200)])
def test_precision(centre, step):
    values = centre + step * np.array([[-1.0], [1.0]])
    table = fitted(values)
    assert table.encode(values).tolist() == [[-1], [1]]
    np.testing.assert_allclose(table.decode([[-1], [1]]), values, rtol=1e-12)


def test_an_array_keeps_its_width_and_agrees_with_a_frame():
    array = np.random.default_rng(0).normal(size=(20_000, 5))
    array[:, 1], array[:, 2], array[:, 3], array[::7, ::2] = 0, array[:, 2] > 0, 2.5, np.nan
    table = fitted(array)
    assert [column.classes for column in table.columns] == [(), (0, 1), (0, 1), (), ()]
    np.testing.assert_array_equal(table.features(array), table.features(pd.DataFrame(array)))
    np.testing.assert_allclose(table.decode(table.encode(array), sample=True), array, atol=1e-6)
    assert table.encode(array[1]).shape == (1, 5)
    with pytest.raises(DataError, match="'x2', row 0"):
        table.encode([0, 0, 2, 0, 0])


def test_rescaling_and_index():
    frame = pd.DataFrame({"n": [2, 6]}, index=["a", "b"])
    assert fitted(frame, standardize=False).encode(frame).tolist() == [[2], [6]]
    assert fitted(frame).rescaled(0, 0, 2).encode(frame).tolist() == [[1], [3]]
    assert fitted(frame).index(frame).tolist() == ["a", "b"]


@pytest.mark.parametrize("library", ["arrow", "polars", "lazy"])
def test_another_librarys_frame_keeps_its_names_and_types(library):
    frame = pd.DataFrame(
        {
            "size": [1.5, np.nan, 3.5],
            "town": pd.Categorical(["b", None, "a"]),
            "ok": [True, False, True],
            "when": pd.date_range("2024-06-01 09:00", periods=3, tz="Asia/Tokyo"),
        }
    )
    other = pa.Table.from_pandas(frame[frame.columns[::-1]])
    if library != "arrow":
        other = pl.from_arrow(other).lazy() if library == "lazy" else pl.from_arrow(other)
    table = fitted(frame)
    np.testing.assert_array_equal(table.values(other), table.values(frame))
    assert fitted(other).names == table.names[::-1]


def test_an_ordered_category_keeps_its_order_in_arrow():
    sizes = pd.Categorical(["S", "L", "M"], ["S", "M", "L"], ordered=True)
    assert fitted(pa.table({"size": sizes})).columns[0].classes == ("S", "M", "L")


def test_decimals_are_those_of_every_row():
    frame = pd.DataFrame({"a": np.r_[np.zeros(6000), np.arange(1, 40) / 1000]})
    table = fitted(frame)
    pd.testing.assert_frame_equal(table.decode(table.encode(frame), sample=True), frame)
