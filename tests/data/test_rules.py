"""A table's rules and gaps: found on enough evidence, and kept by all that a VAE makes."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine

import zoo
from tests.problems import animals, brief, fit, rides
from zoo.data.column import Column
from zoo.data.missingness import draw_missing, trees_of

RIDES = rides()


@pytest.fixture(scope="module")
def learned():
    return fit(zoo.VAE(), "auto", RIDES, steps=250, validation=0)


def broken(rows):
    country = rows["town"].map(dict(zip("abcdef", "XXYYZZ", strict=True))).astype(object)
    found = {
        "order": rows["end"] < rows["start"],
        "sum": (rows["fare"] + rows["tip"] - rows["total"]).abs() > 1e-9,
        "label": country != rows["country"].astype(object),
        "bound": rows["tip"] < 0,
    }
    return [name for name, where in found.items() if where.any()]


def rules_of(table, **options):
    return brief(zoo.VAE(**options), "map", table, steps=1).settings["rules"]


@pytest.mark.slow
def test_each_kind_of_rule_is_listed(learned):
    wanted = {"end ≥ start", "total = fare + tip", "town determines country", "tip ≥ 0"}
    assert wanted | {"fare moves in steps of 0.5"} <= {*learned.settings["rules"]}


@pytest.mark.parametrize("seed", range(3))
def test_independent_columns_have_no_rules(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(3 * np.arange(6), 1, (40, 6))).add_prefix("x")
    assert rules_of(table.assign(a=rng.choice([*"abc"], 40), b=rng.choice([*"de"], 40))) == ()


def test_the_last_decimal_is_not_listed_as_a_grid():
    wine = load_wine(as_frame=True).data[["alcohol", "color_intensity"]]  # One cell is 9.899999.
    listed = rules_of(wine.assign(price=np.arange(len(wine)) / 4))
    assert [rule for rule in listed if "steps" in rule] == ["price moves in steps of 0.25"]


@pytest.mark.slow
def test_one_exception_or_too_few_rows_make_no_rule():
    table = RIDES.copy()
    table.loc[0, ["end", "total"]] = table["start"][0] - pd.Timedelta(1, "s"), 1.0
    table.loc[0, "country"] = "X" if table["country"][0] != "X" else "Y"
    for rows in (table, RIDES[:12]):
        listed = " ".join(rules_of(rows, protect=False))
        assert not any(text in listed for text in ("end ≥", " = ", "town determines"))


def test_samples_keep_the_rules_after_saving_too(learned, tmp_path):
    drawn = learned.generate(3000, seed=0)
    assert not broken(drawn) and (drawn["fare"] % 0.5 == 0).all()
    assert drawn.dtypes.equals(RIDES.dtypes)
    learned.save(tmp_path / "fit.zoo")
    loaded = zoo.load(tmp_path / "fit.zoo")
    assert loaded.generate(3000, seed=0).equals(drawn) and loaded.settings == learned.settings


def test_dates_keep_their_hours_days_and_durations_and_heaps_survive(learned):
    drawn = learned.generate(3000, seed=0)
    assert drawn["start"].dt.hour.between(6, 9).mean() > 0.95
    assert (drawn["start"].dt.day_of_week < 5).mean() > 0.95
    seconds = [(own["end"] - own["start"]).dt.total_seconds() for own in (drawn, RIDES)]
    assert seconds[0].median() == pytest.approx(seconds[1].median(), rel=0.15)
    assert (drawn["tip"] == 0).mean() == pytest.approx((RIDES["tip"] == 0).mean(), abs=0.08)


@pytest.mark.slow
def test_rules_can_be_turned_off():
    result = brief(zoo.VAE(rules=False), "map", RIDES)
    assert result.settings["rules"] == ()
    assert {"order", "sum", "label"} <= {*broken(result.generate(300, seed=0))}


@pytest.mark.slow
@pytest.mark.parametrize("draws", [None, 1])
def test_imputed_rows_keep_the_rules_and_the_known_cells(learned, draws):
    truth = rides(80, seed=1)
    holed = truth.mask(np.random.default_rng(0).random(truth.shape) < 0.35)
    filled = learned.impute(holed, draws)
    filled = filled[0] if draws else filled
    assert not broken(filled) and filled.notna().all().all()
    pd.testing.assert_frame_equal(filled.mask(holed.isna()), holed)


@pytest.mark.parametrize(
    "given",
    [{"total": 12.34}, {"country": "Y"}, {"end": "2024-02-06 08:30:00"}, {"tip": 1, "total": 9.5}],
    ids=lambda given: " ".join(given),
)
def test_given_cells_come_back_in_rows_that_keep_the_rules(learned, given):
    drawn = learned.generate(40, given, seed=0)
    assert not broken(drawn)
    assert all((drawn[name] == value).all() for name, value in given.items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "rule"),
    [
        ({"town": "a", "country": "Z"}, "town determines country"),
        ({"start": "2024-02-06 09:00:00", "end": "2024-02-06 08:00:00"}, "end ≥ start"),
        ({"fare": 10, "tip": 1, "total": 12}, r"total = fare \+ tip"),
        ({"fare": 10, "total": 9}, r"total = fare \+ tip"),
        ({"tip": -1}, "tip ≥ 0"),
    ],
)
def test_given_cells_that_break_a_rule_are_refused_by_name(learned, given, rule):
    with pytest.raises(zoo.DataError, match=rule):
        learned.generate(3, given)


@pytest.mark.slow
def test_the_latent_space_and_the_export_speak_of_the_users_columns(learned):
    assert not broken(learned.interpolate(RIDES[:1], RIDES[1:2], 5))
    assert list(learned.decode(learned.encode(RIDES[:3]))) == list(RIDES)
    assert np.isfinite(learned.log_prob(RIDES[:5])).all()
    assert list(learned.to_arviz(RIDES[:5], draws=2).observed_data["column"]) == list(RIDES)


@pytest.mark.slow
def test_gaps_fall_where_and_as_often_as_in_the_data():
    rng = np.random.default_rng(0)
    table = animals(600)
    table["width"] = table["width"].mask(table["kind"] == "small")
    table["length"] = table["length"].mask(rng.random(600) < 0.25)
    result = brief(zoo.VAE(), "map", table)
    drawn = result.generate(4000, gaps=True, seed=0)
    assert (drawn["width"].isna() == (drawn["kind"] == "small")).all()
    assert drawn["length"].isna().mean() == pytest.approx(table["length"].isna().mean(), abs=0.03)
    assert drawn[["legs", "kind"]].notna().all().all()
    assert result.generate(50, seed=0).notna().all().all()
    assert result.generate(20, {"length": 8.0}, gaps=True, seed=0)["length"].eq(8).all()


@pytest.mark.slow
def test_given_whole_numbers_beyond_a_floats_precision_come_back_exactly():
    ticks = 2**60 + 2 * np.random.default_rng(0).integers(10**15, size=60) + 1
    table = animals(60).assign(ticks=ticks)
    result = brief(zoo.VAE(), "map", table)
    assert result.generate(5, table[["ticks"]][:5])["ticks"].tolist() == ticks[:5].tolist()
    holed = table[:6].assign(ticks=pd.array([*ticks[:5], None], "Int64"))
    assert result.impute(holed)["ticks"][:5].tolist() == ticks[:5].tolist()


def test_times_are_ordered_as_instants_and_keep_their_hour_when_the_clocks_change():
    rng = np.random.default_rng(0)
    days = pd.date_range("2024-10-24", periods=6)[rng.integers(6, size=300)]
    start = days + pd.to_timedelta(rng.integers(2 * 3600, 3 * 3600, 300), "s")
    start = start.tz_localize("Europe/Berlin", np.ones(300, bool))
    end = start + pd.to_timedelta(rng.integers(300, 1800, 300), "s")
    table = pd.DataFrame({"start": start, "end": end})
    assert (end.tz_localize(None) < start.tz_localize(None)).any()
    drawn = brief(zoo.VAE(), "map", table, steps=5).generate(1000, seed=0)
    assert (drawn["end"] >= drawn["start"]).all() and drawn.dtypes.equals(table.dtypes)
    assert (drawn["start"].dt.hour == 2).mean() > 0.95


@pytest.mark.parametrize("rules", [True, False])
def test_shares_and_percentages_stay_under_their_ceilings(rules):
    shares = np.random.default_rng(0).beta(8, 0.9, (100, 2)).round(4).clip(max=0.9999)
    table = pd.DataFrame(shares * [1, 100], columns=["share", "percentage"])
    result = brief(zoo.VAE(rules=rules, likelihood="normal"), "map", table, steps=5)
    assert result.generate(2000, seed=0).max().tolist() == [1, 100]


def test_rows_that_take_turns_are_all_seen_in_a_long_table():
    visit = np.arange(8000) % 2
    rows = np.column_stack([visit, np.where(visit, np.nan, 1.0)])
    columns = [Column.of(pd.Series(cells, name="x"), "number", True, False) for cells in rows.T]
    empty = draw_missing(trees_of(rows, columns), np.nan_to_num(rows), rows < 0, seed=0)
    assert (empty[:, 1] == visit).all()
