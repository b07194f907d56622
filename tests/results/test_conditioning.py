"""Generating with some cells fixed, filling gaps, and outcomes with several modes."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import zoo
from tests.problems import animals, bars, fit
from zoo.cli import main

QUICK = {"steps": 480, "lr": 0.02, "batch_size": 48, "validation": 0}


def herd(rows=300, seed=0):
    table = animals(rows, seed).round({"length": 2})
    table["debt"] = -np.exp(table["width"] / 2)
    table["born"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(table["legs"] * 30, "D")
    table["tame"] = table["legs"] > 8
    return table.astype({"kind": "category", "legs": "Int64"})


@pytest.fixture(scope="module")
def table_fit():
    return fit(zoo.VAE(latent=2, hidden=(24,)), "auto", herd(), **QUICK)


@pytest.fixture(scope="module")
def holed():
    table = herd(40, seed=1).astype({"tame": "boolean"}).set_axis(range(140, 100, -1))
    return table, table.mask(np.random.default_rng(0).random(table.shape) < 0.3)


@pytest.mark.slow
def test_samples_keep_types_signs_and_decimals(table_fit):
    drawn = table_fit.generate(3000, seed=0)
    assert drawn.dtypes.equals(herd().dtypes) and (drawn["debt"] <= 0).all()
    assert drawn["length"].equals(drawn["length"].round(2))
    assert drawn["born"].isin(herd()["born"]).mean() > 0.9


def test_given_cells_come_back_exactly_and_steer_the_rest(table_fit):
    drawn = table_fit.generate(300, {"kind": "large"}, seed=0)
    assert drawn.dtypes.equals(herd().dtypes) and (drawn["kind"] == "large").all()
    assert drawn["length"].mean() == pytest.approx(10, abs=0.5) and drawn["length"].std() > 0.8
    drawn = table_fit.generate(2, {"length": [5.123456789, 11.0], "legs": [5, None]})
    assert drawn["length"].tolist() == [5.123456789, 11.0] and drawn["legs"][0] == 5
    assert drawn["kind"].tolist() == ["small", "large"] and drawn.notna().all(axis=None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"knid": "large"}, "no column 'knid'.*Did you mean 'kind'"),
        ({"kind": "huge"}, "'huge'.*Use one of 'large'.*'small'"),
        ({"length": "long"}, "'length'.*'long'"),
        ({"length": [5, 6, 7]}, "3 rows"),
    ],
)
def test_a_bad_given_is_named(table_fit, given, message):
    with pytest.raises(zoo.DataError, match=message):
        table_fit.generate(5, given)


def test_impute_fills_only_the_gaps_and_keeps_the_frame(table_fit, holed):
    truth, table = holed
    table = table[table.columns[::-1]].assign(note=["x", None] * 20)
    before, filled = table.copy(), table_fit.impute(table)
    assert table.equals(before) and filled.mask(table.isna()).equals(table)
    assert filled.drop(columns="note").notna().all(axis=None) and filled["note"].isna().any()
    assert (filled["length"] - truth["length"]).abs().max() < 1.5
    assert (filled["kind"] == truth["kind"]).mean() > 0.9


def test_draws_differ_from_row_to_row_and_a_row_of_gaps_gets_the_marginal(table_fit):
    copies = table_fit.impute(pd.DataFrame(np.nan, range(400), herd().columns), 2)
    assert len(copies) == 2 and not copies[0].equals(copies[1])
    assert copies[0]["length"].std() == pytest.approx(herd()["length"].std(), rel=0.2)
    assert set(copies[0]["kind"]) == {"large", "small"}


def test_the_commands_impute_and_generate_given(table_fit, holed, tmp_path):
    table_fit.save(saved := tmp_path / "fit.zoo")
    holed[1].assign(code="007").to_csv(rows := tmp_path / "rows.csv", index=False)
    run = CliRunner().invoke(main, ["impute", str(saved), str(rows), "--draws", "2"])
    lines = run.stdout.splitlines()
    assert lines[0].startswith("draw,length") and len(lines) == 81 and ",," not in run.stdout
    assert all(line.endswith(",007") for line in lines[1:])
    run = CliRunner().invoke(main, ["generate", str(saved), "-n", "3", "--given", "legs=12"])
    assert [line.split(",")[2:4] for line in run.stdout.split()[1:]] == [["12", "large"]] * 3


@pytest.mark.slow
def test_half_an_image_is_completed():
    images = bars()[0]
    result = fit(zoo.VAE(latent=4, hidden=(48,)), "map", images, **QUICK | {"steps": 900})
    upright = images[bars()[1] == "upright"][:20].astype(float)
    halves = upright.copy()
    halves[:, 4:] = np.nan
    assert ((result.impute(halves) > 127) == (upright > 0)).all((1, 2)).mean() > 0.9
    drawn = result.generate(30, halves[0], seed=0)
    assert drawn.dtype == np.uint8 and (drawn[:, :4] == upright[0, :4]).all()
    assert (drawn == upright[0]).mean() > 0.98


@pytest.mark.slow
def test_images_are_generated_for_their_label():
    images, labels = bars()
    result = fit(zoo.VAE(latent=3, hidden=(48,)), "map", labels, images, **QUICK)
    drawn = result.generate(100, "upright", noise=False, seed=0).astype(float)
    assert (drawn.mean(1).std(1) > drawn.mean(2).std(1)).mean() > 0.85
    swapped = np.where(labels == "flat", "upright", "flat")
    assert result.log_prob(labels, images).mean() > result.log_prob(swapped, images).mean() + 1


@pytest.mark.slow
def test_an_outcome_with_two_branches_is_predicted_with_two_modes():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 600)
    y = rng.choice([-1, 1], 600) * (1 + x) + 0.1 * rng.normal(size=600)
    result = fit(zoo.VAE(), "auto", x, y, steps=1200, validation=0, batch_size=48)
    drawn = result.predict([0.5]).sample(2000, seed=0).ravel()
    assert 0.4 < (drawn > 0).mean() < 0.6 and (np.abs(np.abs(drawn) - 1.5) < 0.4).mean() > 0.9
    density = result.predict([0.5] * 3).log_prob([-1.5, 0, 1.5])
    assert density[1] < density[[0, 2]].min() - 2
