import subprocess
import sys
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from tests.problems import prepare
from zoo.errors import DataError, Notice

pytestmark = pytest.mark.core

X = np.arange(30.0)
Y = np.sin(X)


def test_torch_and_polars_are_not_imported():
    code = "import sys, zoo.data; assert not {'torch', 'polars'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "form",
    [list, pd.Series, pd.DataFrame, pl.Series, pl.DataFrame, torch.tensor, lambda v: v[:, None]],
)
def test_every_form_of_a_column_encodes_alike(form):
    schema, x, y = prepare(form(X), form(Y))
    assert schema.inputs.features(x)[:, 0] == pytest.approx((X - X.mean()) / X.std())
    for given in (y, Y, pd.Series(Y, name="other")):
        assert schema.outcomes.encode(given)[:, 0] == pytest.approx((Y - Y.mean()) / Y.std())


@pytest.mark.parametrize(
    ("y", "forced", "classes"),
    [
        (["b", "a", "None"], None, ("None", "a", "b")),
        (["1", "2", "3"], None, ("1", "2", "3")),
        ([True, False, True], None, (False, True)),
        ([0.0, 1.0, 1.0], None, (0, 1)),
        (pd.Categorical([30, 10, 20]), None, (10, 20, 30)),
        ([30, 10, 20], None, ()),
        ([30, 10, 20], True, (10, 20, 30)),
        ([0, 1, 1], False, ()),
        (pd.Categorical([30, 10, 20]), False, ()),
    ],
)
def test_which_outcomes_are_classes(y, forced, classes):
    found = prepare(X[:3], y, classes=forced)[0].outcomes.columns[0].classes
    assert repr(found) == repr(classes)


def test_class_codes_get_a_notice_unless_they_label_images():
    with pytest.warns(Notice, match="class codes"):
        assert prepare(X, X % 3)[0].outcomes.columns[0].kind == "number"
    images = np.arange(120).reshape(30, 2, 2)
    assert prepare(images, X % 3)[0].outcomes.columns[0].classes == (0, 1, 2)


def test_rows_without_any_outcome_are_left_out():
    frame = pd.DataFrame({"x": [9, 1, 2, np.nan], "a": [None, 2.5, None, 4.5], "b": [None, *"uvu"]})
    before = frame.copy()
    with pytest.warns(Notice, match="1 of 4 rows"):
        schema, x, y = prepare(frame, target=["a", "b"])
    assert schema.inputs.features(x).tolist() == [[-1, 0], [1, 0], [0, 1]]
    np.testing.assert_array_equal(schema.outcomes.encode(y), [[-1, 0], [np.nan, 1], [1, 0]])
    assert len(schema.split(frame)[1]) == 4
    pd.testing.assert_frame_equal(frame, before)


def test_one_notice_names_what_is_left_out():
    frame = pd.DataFrame({"PassengerId": X, "year": 1990 + X, "site": "A", "none": np.nan})
    frame["code"] = [f"N{n}" for n in range(30)]
    frame["note"] = [f"the nest was seen {min(n, 5)} times" for n in range(30)]
    with pytest.warns(Notice) as caught:
        schema, _, _ = prepare(frame, Y)
    assert schema.inputs.names == ["year"]
    (notice,) = caught
    assert notice.filename == prepare.__code__.co_filename  # The caller, outside the package.
    assert str(notice.message).startswith(
        "Left out 'PassengerId' (identifier), 'site' (constant), 'none' (empty), "
        "'code' (identifier), 'note' (free text)."
    )
    types = {"PassengerId": "number", "code": "category", "year": "date"}
    schema, _, _ = prepare(frame, Y, drop=["site", "none", "note"], types=types)
    assert [column.kind for column in schema.inputs.columns] == ["number", "date", "category"]


def test_a_lone_counter_is_an_input():
    assert prepare(pd.DataFrame({"index": X}), Y)[0].inputs.names == ["index"]


def test_an_array_names_its_target_by_position():
    data = np.column_stack([X, Y, X**2])
    schema, x, _ = prepare(data, target=1)
    np.testing.assert_array_equal(schema.inputs.values(x), data[:, [0, 2]])
    np.testing.assert_array_equal(schema.inputs.values(data[:, [0, 2]]), data[:, [0, 2]])
    np.testing.assert_array_equal(schema.outcomes.values(schema.split(data)[1])[:, 0], Y)


FRAME = pd.DataFrame({"width": X, "price": Y})


@pytest.mark.parametrize(
    ("data", "options", "said"),
    [
        (FRAME, {}, "`target`.* as y"),
        (FRAME, {"target": "prize"}, "Did you mean 'price'"),
        (FRAME, {"target": "price", "drop": "widht"}, "Did you mean 'width'"),
        (FRAME, {"target": "price", "types": {"wide": "number"}}, "Did you mean 'width'"),
        (FRAME, {"target": "price", "types": {"width": "float"}}, "'number'"),
        (FRAME, {"target": "price", "y": Y}, "not both"),
        (FRAME, {"target": "price", "drop": "width"}, "no column to learn from"),
        (FRAME, {"y": Y[:5]}, "30 rows but y has 5"),
        (FRAME, {"y": ["a"] * 30}, "one class"),
        (FRAME, {"y": Y * np.nan}, "no values"),
        (FRAME[:1], {"target": "price"}, "single row"),
        (FRAME[:0], {"target": "price"}, "empty"),
        (FRAME.replace(3.0, np.inf), {"target": "price"}, "'width', row 3 has inf"),
        (FRAME.set_axis(["a", "a"], axis=1), {"y": Y}, "Duplicate"),
        ([[1, 2], [3]], {"latent": True}, "differ in length"),
        (None, {"latent": True}, "NoneType"),
    ],
)
def test_bad_input(data, options, said):
    with pytest.raises(DataError, match=said):
        prepare(data, **options)


def test_scoring_needs_matching_outcomes():
    schema, _, _ = prepare(FRAME, target="price")
    with pytest.raises(DataError, match="no column 'price'"):
        schema.split(FRAME[["width"]])
    with pytest.raises(DataError, match="30 rows but y has 2"):
        schema.split(FRAME, Y[:2])
    assert schema.outcomes.values(schema.split(FRAME.iloc[1])[1]).tolist() == [[Y[1]]]


def test_labels_typed_in_two_ways_get_a_notice():
    with pytest.warns(Notice, match="both 'MALE' and 'male'"):
        schema, _, _ = prepare({"sex (m/f)": ["male", "MALE", "not said"]}, Y[:3])
    given = {"Sex_（m/f）": ["male", "Not\u00a0said."]}
    assert schema.inputs.encode(given).tolist() == [[1], [2]]


def test_numbers_with_a_unit_are_not_called_identifiers():
    with pytest.warns(Notice, match="remove the unit 'mm'"):
        prepare({"x": X, "depth": [f"{value} mm" for value in X]}, Y)


def test_whole_number_labels_of_modelled_images_are_classes():
    images = np.random.default_rng(0).random((30, 4, 4))
    schema, inputs, outcomes = prepare(np.arange(30) % 3, images, latent=True)
    assert schema.inputs.columns[0].classes == (0, 1, 2) and outcomes is images
    np.testing.assert_array_equal(schema.inputs.features(inputs)[:3], np.eye(3))
    angles = prepare(np.linspace(0, 1, 30), images, latent=True)[0]
    assert angles.inputs.columns[0].kind == "number"


@pytest.mark.parametrize("numbers", [[45292, 45293.5, 45366], [20240101, 20240102, 20240315]])
def test_dates_saved_as_numbers_get_a_notice_and_can_be_declared(numbers):
    frame = pd.DataFrame({"Order Date": numbers, "salary": numbers, "y": [1.5, 2.5, 4.0]})
    with pytest.warns(Notice, match="'Order Date'.*would be 2024-01-01") as said:
        prepare(frame, target="y")
    assert len(said) == 1
    column = prepare(frame, target="y", types={"Order Date": "date"})[0].inputs.columns[0]
    ends = pd.to_datetime([column.low, column.high], unit="s")
    assert ends.tolist() == [pd.Timestamp("2024-01-01"), pd.Timestamp("2024-03-15")]


def test_tables_beyond_the_limits_are_refused_before_they_are_encoded():
    with pytest.raises(DataError, match="100,001 columns"):
        prepare(np.zeros((2, 100_001)), [1.5, 2.5])
    rows = np.arange(500_000)
    with pytest.raises(DataError, match="need 19 GB"):
        prepare(rows % 10_000, rows / 7, types={"x0": "category"})


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame({"x": X, "at": np.column_stack([X, Y])}),
        pl.DataFrame({"x": X, "at": [[value] for value in Y]}),
        pl.DataFrame({"x": X, "y": Y}).select("x", at=pl.struct("x", "y")),
        pa.table({"x": X, "at": [[value] for value in Y]}).to_pandas(),
        pa.table({"x": X, "at": [{"y": value} for value in Y]}).to_pandas(
            types_mapper=pd.ArrowDtype
        ),
    ],
)
def test_a_nested_column_is_refused_unless_it_is_dropped(frame):
    with pytest.raises(DataError, match=r"'at', row 0 .*nested.*drop it"):
        prepare(frame, Y)
    np.testing.assert_array_equal(prepare(frame, Y, drop="at")[0].inputs.values(frame)[:, 0], X)


@pytest.mark.parametrize("span", [timedelta(minutes=1), np.timedelta64(1, "m")])
def test_durations_held_as_objects_count_in_seconds(span):
    waits = pd.Series([span, None, 3 * span], dtype=object)
    table = prepare(waits, Y[:3])[0].inputs
    np.testing.assert_array_equal(table.values(waits)[:, 0], [60, np.nan, 180])


@pytest.mark.parametrize(
    "spell", [str, lambda span: str(span.to_pytimedelta()), lambda span: span.isoformat()]
)
def test_durations_written_as_text_count_in_seconds(spell, tmp_path):
    seconds = [5400.0, -3600.0, 86_400.0, 200_000.5] * 3
    texts = [spell(pd.Timedelta(seconds=own)) for own in seconds]
    pd.DataFrame({"wait": [*texts, None], "y": Y[:13]}).to_csv(tmp_path / "t.csv", index=False)
    schema, x, _ = prepare(tmp_path / "t.csv", target="y")
    np.testing.assert_array_equal(schema.inputs.values(x)[:, 0], [*seconds, np.nan])


def test_what_only_looks_like_a_duration_is_a_label_and_a_stray_word_is_named():
    for texts in (["5m", "10m"], ["1:30", "2:10"], ["P1", "P2"], ["P1M", "P2M"]):
        assert prepare({"a": texts * 15}, Y)[0].inputs.columns[0].kind == "category"
    spans = ["2h 30m", "45\N{NO-BREAK SPACE}min", "3 days"] * 10
    np.testing.assert_array_equal(
        prepare({"a": spans}, Y)[0].inputs.values({"a": spans})[:3, 0], [9000, 2700, 259_200]
    )
    assert prepare(X, spans)[0].outcomes.columns[0].kind == "category"
    with pytest.raises(DataError, match="row 29 has 'soon'"):
        prepare({"a": [*spans[:29], "soon"]}, Y)


DAYS = pd.date_range("2024-01-01", periods=30)


@pytest.mark.parametrize(
    ("days", "classes"), [(DAYS, None), (DAYS, False), (DAYS.astype(str), None)]
)
def test_only_a_latent_model_takes_dates_as_its_outcome(days, classes):
    frame = FRAME.assign(due=days)
    with pytest.raises(DataError, match=r"'due' holds dates.*number of days"):
        prepare(frame, target=["price", "due"], classes=classes)
    for target in (None, "due"):
        schema, _, _ = prepare(frame, target=target, latent=True, classes=classes)
        assert schema.outcomes.columns[-1].kind == "date"


def test_outcomes_in_another_order_are_refused():
    x, y = FRAME[["width"]], FRAME["price"]
    for call in (prepare, prepare(x, y)[0].split):
        pairs = (x, y[::-1]), (x, y[::-1].to_frame()), (x[::-1], y), (x[::-1], y.to_frame())
        for pair in (*pairs, (dict(x[::-1]), y)):
            with pytest.raises(DataError, match=r"another order.*y\.loc\[data\.index\]"):
                call(*pair)


def test_outcomes_pair_by_position_where_no_index_says_otherwise():
    x, y = FRAME[["width"]], FRAME["price"]
    pairs = (x[::2], pd.Series(Y[::2])), (x[::-1], y[::-1]), (pl.from_pandas(x), y)
    for call in (prepare, prepare(x, y)[0].split):
        for pair in pairs:
            inputs, outcomes = call(*pair)[-2:]
            np.testing.assert_allclose(np.sin(inputs["width"]), np.ravel(outcomes))


@pytest.mark.parametrize("form", [pl.from_pandas, lambda x: x.to_dict("list")])
def test_a_shuffled_outcome_beside_a_table_with_no_index_is_pointed_out(form):
    x, y = FRAME[["width"]], FRAME["price"]
    for call in (prepare, prepare(x, y)[0].split):
        with pytest.warns(Notice, match=r"paired by position.*y\.sort_index"):
            inputs, outcomes = call(form(x[::-1]), y[::-1])[-2:]
        np.testing.assert_allclose(np.sin(inputs["width"]), np.ravel(outcomes))


@pytest.mark.parametrize("even_rows", [0, np.nan])
def test_a_flag_in_every_other_row_of_a_long_table_is_no_outlier(even_rows):
    frame = pd.DataFrame({"treated": [even_rows, 1] * 60_000, "y": np.linspace(0, 1, 120_000)})
    inputs = prepare(frame, target="y")[0].inputs
    assert not inputs.columns[0].limits and len(np.unique(inputs.features(frame[:2]), axis=0)) == 2
