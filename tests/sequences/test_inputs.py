import io
from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
import torch

import zoo
from tests.sequences.systems import fit, linear
from tests.test_cli import run

TABLE, OTHER = linear(24)[0], linear(15, seed=1)[0]
U, Y = TABLE["u"].to_numpy(), TABLE["y"].to_numpy()


@pytest.fixture(scope="module")
def fitted():
    return fit(TABLE, target="y")


def test_every_form_of_a_sequence_gives_the_same_fit(fitted, tmp_path):
    expected = fitted.simulate(TABLE[4:], TABLE[:4]).mean
    TABLE.to_csv(path := tmp_path / "run.csv", index=False)
    whole = TABLE.to_numpy()
    for result, history in [
        (fit([path], target="y"), TABLE[:4]),
        (fit(whole, target=-1), whole[:4]),
        (fit(U, Y), (U[:4], Y[:4])),
        (fit(torch.tensor(U)[None, :, None], [Y[:, None]]), whole[:4]),
        (fit(TABLE[["u"]], TABLE["y"]), TABLE[:4]),
    ]:
        np.testing.assert_allclose(result.simulate(U[4:], history).mean, expected, rtol=1e-5)


def test_several_sequences_stay_apart():
    frames = fit([TABLE, OTHER[["y", "u"]]], target="y")
    arrays = fit([U, OTHER["u"].to_numpy()], [Y, OTHER["y"].to_numpy()])
    assert frames.model.layout.lengths == arrays.model.layout.lengths == (24, 15)
    np.testing.assert_allclose(frames.simulate(U).mean, arrays.simulate(U).mean, rtol=1e-5)


def test_with_no_controls_every_column_is_an_outcome():
    for result in (fit(TABLE), fit(TABLE, target=["u", "y"]), fit(None, TABLE)):
        assert result.simulate(history=TABLE, steps=5).mean.shape == (5, 2)
    with pytest.raises(zoo.DataError, match="has no controls"):
        result.simulate(TABLE)


def test_a_row_without_an_outcome_keeps_its_place_in_time():
    holed = TABLE.assign(y=TABLE["y"].mask(TABLE.index.isin([0, 5, 6, 23])), still=3.0)
    result = fit(holed.assign(mode=["a", "b"] * 12), target=["y", "still"])
    assert result.model.layout.lengths == (24,)
    assert (result.simulate(holed.assign(mode="b")).functions[..., 1] == 3).all()
    assert np.isfinite(list(result.evaluate(holed.assign(mode="a")).values())).all()


def test_a_blank_line_among_the_steps_is_pointed_out(fitted, tmp_path):
    lines = [f"{value:.2f}" for value in U]
    (path := tmp_path / "u.csv").write_text("\n".join(["u", *lines[:5], "", *lines[5:], "", ""]))
    for call in (fit, fitted.simulate):
        with pytest.warns(zoo.Notice, match="blank line after line 6 is no step"):
            call(path)
    path.write_text("\n".join(["u", *lines[:5], "NA", *lines[5:], "", ""]))
    assert fit(path).model.layout.lengths == (25,)


def test_a_clock_among_the_controls_is_pointed_out():
    with pytest.warns(zoo.Notice, match="'time' rises at every step"):
        fit(TABLE.assign(time=np.arange(24) / 10), target="y")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TABLE[:2], {"target": "y"}, "has 2 rows, which is too short for lags=2"),
        ([TABLE, OTHER[:1]], {"target": "y"}, "Sequence 2 has 1 row, which is too short"),
        ([TABLE, OTHER.rename(columns={"u": "v"})], {"target": "y"}, "Sequence 2 has the columns"),
        ([U, U], {"y": [Y]}, r"2 sequence\(s\) but y has 1"),
        ([U, U[1:]], {"y": [Y[1:], Y]}, "Sequence 1: The data has 24 rows but y has 23"),
        (TABLE, {"target": "z"}, "no column 'z'"),
        (TABLE.assign(y=["a", "b"] * 12), {"target": "y"}, "Column 'y'"),
        (TABLE.assign(y=1.0), {"target": "y"}, "never changes"),
        (TABLE, {"target": "y", "types": {"y": "category"}}, "outcomes are numbers"),
        (TABLE, {"target": "y", "types": {"u": "word"}}, "Use 'number'"),
        ([], {}, "has 0 rows"),
    ],
)
def test_bad_training_data(data, options, message):
    with pytest.raises(zoo.DataError, match=message):
        fit(data, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"controls": TABLE.rename(columns={"u": "v"})}, "no column 'u'"),
        ({"controls": np.zeros((5, 3))}, "but got 3"),
        ({"controls": TABLE[:0]}, "no rows"),
        ({"steps": 5}, "needs the controls 'u'"),
        ({"controls": TABLE, "steps": 5}, "controls have 24 rows"),
        ({"controls": TABLE, "history": TABLE[:1]}, "history has 1 row.*too short for lags=2"),
        ({"controls": TABLE, "history": TABLE[["u"]]}, "history needs.*no column 'y'"),
        ({"controls": TABLE, "history": TABLE.assign(y=np.nan)}, "no outcome"),
        ({"controls": TABLE, "draws": 0}, "draws must be"),
    ],
)
def test_bad_simulations(fitted, arguments, message):
    with pytest.raises(zoo.DataError, match=message):
        fitted.simulate(**arguments)


@pytest.mark.parametrize(
    "option",
    [{"lags": 0}, {"layers": 1.5}, {"likelihood": "poisson"}, {"noise": "input-dependent"}],
)
def test_bad_options(option):
    with pytest.raises(zoo.DataError, match=f"{next(iter(option))} must be"):
        zoo.RecurrentGP(**option)


def test_the_command(tmp_path):
    with chdir(tmp_path):
        TABLE.to_csv("a.csv", index=False)
        OTHER.to_csv("b.csv", index=False)
        options = "--layers 1 --lags 2 --steps 2 --members 1 --no-compile"
        run(f"fit a.csv b.csv --model recurrent-gp --target y {options} -o fit.zoo")
        printed = pd.read_csv(io.StringIO(run("simulate fit.zoo b.csv --history a.csv").stdout))
        expected = zoo.load("fit.zoo").simulate(OTHER, TABLE).to_frame()
        np.testing.assert_allclose(printed, expected, rtol=1e-5)
        assert "needs the controls" in run("simulate fit.zoo --steps 3", 2).stderr
        assert "zoo simulate" in run("predict fit.zoo a.csv", 2).stderr
        assert "is an input" in run("simulate fit.zoo b.csv --history a.csv -o a.csv", 2).stderr
