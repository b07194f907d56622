"""Forecasts keep an outcome's support and the user's clock, and take many series at once."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from scipy import stats
from scipy.signal import lfilter

import zoo
from tests.problems import fit
from zoo.cli import main
from zoo.diagnostics import horizons
from zoo.likelihoods.amounts import Amounts
from zoo.results.paths import moving_together


def series(dates, value, model=None, **options):
    table = pd.DataFrame({"date": dates, "value": value})
    return fit(model or zoo.DeepGP(), "auto", table, target="value", time="date", **options)


def stores(count=12, months=48):
    """Numbered stores of very different sizes, with one season and 5% noise."""
    rng, index = np.random.default_rng(0), pd.date_range("2019", periods=months, freq="MS")
    table = pd.MultiIndex.from_product([range(1, count + 1), index], names=["store", "date"])
    table = table.to_frame(index=False)
    size = rng.permutation(np.geomspace(30, 2000, count)).repeat(months)
    truth = size * np.exp(0.3 * np.sin(np.pi * table["date"].dt.month / 6))
    return table.assign(value=truth * np.exp(rng.normal(0, 0.05, len(table)))), truth


def test_amounts_between_the_knees_are_log_normal_at_power_zero():
    amounts = Amounts(
        torch.tensor([[0.2, 0.4, 0.7, 0, 1e30, 0, 3, 1e-3, 1e3]]).double(), whole=False
    )
    exact, y = stats.lognorm(0.4, scale=3 * np.exp(0.2)), torch.tensor([0, 1, 4.5]).double()
    np.testing.assert_allclose(amounts.cdf(y), 0.3 + 0.7 * exact.cdf(y), atol=1e-4)
    np.testing.assert_allclose(amounts.log_prob(y).exp(), [0.3, *0.7 * exact.pdf(y[1:])], rtol=1e-3)
    assert amounts.mean == pytest.approx(0.7 * exact.mean(), rel=1e-3)


def test_bounds_hold_the_tails_of_a_normal():
    cells, exact = Amounts(torch.tensor([[0.5, 1, 1, 0, 2]]).double(), whole=False), stats.norm(0.5)
    y = torch.tensor([0, 1, 2]).double()
    np.testing.assert_allclose(cells.log_prob(y).exp(), [exact.cdf(0), exact.pdf(1), exact.sf(2)])
    np.testing.assert_allclose(cells.cdf(y), [*exact.cdf([0, 1]), 1])
    np.testing.assert_allclose(cells.cdf(y, strictly=True), [0, *exact.cdf([1, 2])])
    assert cells.mean == pytest.approx(exact.expect(lambda y: np.clip(y, 0, 2)), rel=0.01)


@pytest.mark.parametrize(
    ("top", "digits", "skew"), [(100, 0, 12), (100, 3, 12), (1, 5, 12), (100, 5, 10_000)]
)
def test_a_share_that_keeps_close_to_its_top_stays_under_it(top, digits, skew):
    value = (top * np.random.default_rng(0).beta(skew, 1, 60)).round(digits)
    dates = pd.date_range("2019", periods=60, freq="MS")
    free = series(dates, value, zoo.DeepGP(likelihood="normal")).forecast(12)
    assert free.interval(0.99)[1].min() > top
    ahead = series(dates, value, types={"value": "number"}).forecast(12)
    assert 0.999 * top < ahead.sample(500, seed=0).max() <= top >= ahead.interval(0.99)[1].max()
    assert ahead.mean.mean() == pytest.approx(value.mean(), abs=value.std() / 2)


@pytest.mark.slow
def test_a_series_that_merely_comes_near_100_may_pass_it():
    value = np.random.default_rng(0).normal(90, 3, 365)
    ahead = series(pd.date_range("2019", periods=365), value).forecast(30)
    assert value.max() < 100 < ahead.sample(2000, seed=0).max()


@pytest.mark.parametrize(("name", "passes"), [("index", True), ("adopted_pct", False)])
def test_a_rising_series_passes_100_unless_it_is_named_as_a_percentage(name, passes):
    value = np.linspace(50, 97, 48) + np.random.default_rng(0).normal(0, 0.5, 48)
    table = pd.DataFrame({"date": pd.date_range("2019", periods=48, freq="MS"), name: value})
    ahead = fit(zoo.DeepGP(), "auto", table, target=name, time="date").forecast(12)
    assert (ahead.mean[-1] > 105) == passes == (ahead.sample(200, seed=0).max() > 100)


def test_a_series_that_was_never_negative_stays_so_beside_one_that_was(tmp_path):
    rng, dates = np.random.default_rng(0), pd.date_range("2019", periods=48, freq="MS")
    values = {"profit": rng.normal(1, 5, 48), "stock": rng.gamma(1, 3, 48) * (np.arange(48) != 9)}
    table = pd.DataFrame(values | {"date": dates}).melt("date")
    result = fit(zoo.DeepGP(), "auto", table, target="value", time="date", group="variable")
    result.save(tmp_path / "fit.zoo", include_data=True)
    ahead = zoo.load(tmp_path / "fit.zoo").forecast(6)
    for values in (ahead.sample(300, seed=0).min(0), ahead.interval()[0]):
        assert values[:6].max() < -3 and 0 <= values[6:].min() < 1e-3
    assert np.isfinite(result.evaluate(table)["log_likelihood"])


@pytest.mark.parametrize("ceiling", [6, 1e30])
@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_counts_have_probabilities_that_add_up_beyond_the_knees(power, ceiling):
    outputs = torch.tensor([[0.1, 0.8, 0.6, 0, ceiling, power, 3, 2, 5]]).double()
    counts = Amounts(outputs, whole=True)
    y = torch.arange(min(ceiling + 1, 200)).double()
    chances = counts.log_prob(y).exp()
    np.testing.assert_allclose(chances.cumsum(0), counts.cdf(y), atol=1e-9)
    assert chances.sum().item() == pytest.approx(1)
    np.testing.assert_allclose(counts.mean, chances @ y, rtol=0.03)


@pytest.mark.parametrize("seed", range(2))
def test_an_erratic_series_has_a_sane_mean(seed):
    value = np.random.default_rng(seed).gamma(0.8, 80, 24)
    ahead = series(pd.date_range("2021", periods=24, freq="MS"), value).forecast(36)
    assert value.mean() / 3 < ahead.mean.min() and ahead.mean.max() < 1.5 * value.max()
    assert ahead.interval(0.99)[0].min() > 0


def test_intermittent_counts_stay_whole_and_keep_their_rate():
    value = np.random.default_rng(0).poisson(0.4, 150)
    ahead = series(pd.date_range("2023", periods=150), value, types={"value": "number"}).forecast(
        14
    )
    paths = ahead.sample(1000, seed=0)
    assert paths.min() == 0 == ahead.interval()[0].max() and not (paths % 1).any()
    assert [ahead.mean.mean(), paths.mean()] == pytest.approx([value.mean()] * 2, rel=0.25)


def test_a_shop_stays_closed_at_weekends():
    dates = pd.date_range("2022-01-03", periods=140)
    value = (dates.day_of_week < 5) * np.random.default_rng(0).gamma(8, 25, 140)
    ahead = series(dates, value).forecast(14).to_frame()
    closed = ahead.index.day_of_week > 4
    assert ahead["high"][closed].max() == 0 and ahead["low"][~closed].min() > 50


@pytest.mark.slow
def test_the_last_working_day_of_the_month_has_its_effect():
    dates = pd.date_range("2022-01-01", "2023-04-30")
    truth = 100 + 40 * dates.isin(pd.date_range(dates[0], dates[-1], freq="BME"))
    value = truth + np.random.default_rng(0).normal(0, 3, len(dates))
    assert np.abs(series(dates[:-60], value[:-60]).forecast(60).mean - truth[-60:]).max() < 8


@pytest.mark.slow
@pytest.mark.parametrize("end", ["2024-03-31 23:00", "2024-10-27 23:00"])
def test_a_day_follows_the_local_clock_when_it_changes(end, tmp_path):
    dates = pd.date_range(end=end, periods=200, freq="h", tz="Europe/Berlin")
    truth = 10 * np.sin(np.pi * dates.hour.to_numpy() / 12)
    value = truth + np.random.default_rng(0).normal(0, 0.3, 200)
    ahead = series(dates[:-30], value[:-30]).forecast(30)
    assert ahead.to_frame().index.tolist() == dates[-30:].tolist()
    assert np.abs(ahead.mean - truth[-30:]).max() < 1  # An hour's slip would be 2.6.
    pd.DataFrame({"date": dates, "value": value}).to_csv(path := tmp_path / "a.csv", index=False)
    read = fit(zoo.DeepGP(), "auto", path, target="value", time="date")
    assert np.abs(read.predict({"date": dates[-9:].tz_localize(None)}).mean - truth[-9:]).max() < 1
    series(dates, value, zoo.RecurrentGP(), steps=1, validation=0)  # The hours are evenly spaced.


@pytest.mark.slow
def test_each_series_goes_on_from_its_own_end_and_a_short_one_borrows_the_season(tmp_path):
    table, truth = stores()
    month = table.groupby("store").cumcount()
    first, last = 36 * (table["store"] == 1), 40 - 3 * (table["store"] == 2)
    table[(first <= month) & (month < last)].to_csv(path := tmp_path / "a.csv", index=False)
    saved, roles = str(tmp_path / "a.fit"), ["--target", "value", "--time", "date"]
    command = ["fit", str(path), "--model", "deep-gp", *roles, "--group", "store"]
    assert CliRunner().invoke(main, [*command, "--include-data", "-o", saved]).exit_code == 0
    printed = pd.read_csv(io.StringIO(CliRunner().invoke(main, ["forecast", saved, "8"]).stdout))
    coming = (last <= month) & (month < last + 8)
    assert printed["store"].tolist() == table["store"][coming].tolist()
    assert pd.to_datetime(printed["date"]).tolist() == table["date"][coming].tolist()
    errors = np.abs(printed["mean"] / truth[coming].to_numpy() - 1)
    assert errors[:8].max() < 0.15 and errors.mean() < 0.04  # The first store had four months.
    assert len(zoo.load(saved).plot().axes) == 6


@pytest.mark.slow
@pytest.mark.parametrize("types", [{}, {"store": "key"}])
def test_a_column_that_tells_series_apart_is_their_group(types):
    table, truth = stores(6, 30)
    with pytest.warns(zoo.Notice, match="'store' tells the series apart"):
        result = fit(zoo.DeepGP(), "auto", table, target="value", time="date", types=types)
    assert np.abs(result.predict(table).mean / truth - 1).mean() < 0.04


def test_two_columns_that_together_tell_series_apart_are_refused():
    table = stores(6, 30)[0]
    crossed = table.assign(store=table["store"] % 3, item=table["store"] // 4)
    with pytest.raises(zoo.DataError, match="together tell the series apart"):
        fit(zoo.DeepGP(), "auto", crossed, target="value", time="date")


@pytest.mark.slow
@pytest.mark.parametrize("model", [zoo.DeepGP(), zoo.BNN()], ids=["gp", "network"])
def test_totals_are_covered_when_errors_last(model):
    rng, table = np.random.default_rng(0), stores(60, 60)[0]
    value = rng.uniform(80, 120, (60, 1)) + lfilter([5], [1, -0.7], rng.normal(size=(60, 60)))
    past = table.assign(value=value.ravel())[table["date"] < "2023"]
    ahead = fit(model, "auto", past, target="value", time="date", group="store").forecast(12)
    paths = ahead.sample(300, seed=0)
    low, high = np.quantile(paths.reshape(300, 60, 12).sum(2), [0.05, 0.95], axis=0)
    total = value[:, 48:].sum(1)
    assert np.mean((low < total) & (total < high)) > 0.77  # Independent errors would cover 0.58.
    assert np.median(paths.std(0) / ahead.std) == pytest.approx(1, abs=0.05)


def correlation_once_shared(apart):
    """Of five series at three times, whose errors then correlate by 0.4."""
    apart = apart.reshape(-1, 15, 1)
    moved = moving_together(apart, torch.arange(3).repeat(5), 0.4)
    assert moved.sort(0).values.equal(apart.sort(0).values)
    return np.corrcoef(moved[..., 0].T)


def test_shared_shocks_tie_random_walks_together_and_keep_their_memory():
    torch.manual_seed(0)
    steps = np.arange(1, 4)
    in_time = np.sqrt(np.minimum.outer(steps, steps) / np.maximum.outer(steps, steps))
    found = correlation_once_shared(torch.randn(8000, 5, 3).cumsum(2))
    np.testing.assert_allclose(found, np.kron(0.6 * np.eye(5) + 0.4, in_time), atol=0.05)


def test_shared_shocks_give_coin_tosses_no_memory():
    torch.manual_seed(0)
    found = correlation_once_shared(torch.randint(2, (8000, 5, 3)).float())
    between = 2 / np.pi * np.arcsin(0.6 * np.eye(5) + 0.4)  # that of two Normals' signs
    np.testing.assert_allclose(found, np.kron(between, np.eye(3)), atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("model", [zoo.DeepGP(), zoo.BNN()], ids=["gp", "network"])
def test_a_total_over_series_has_the_spread_of_their_shared_shocks(model, tmp_path):
    rng, table = np.random.default_rng(0), stores(20, 72)[0]
    value = 100 + 3 * rng.normal(size=(20, 72)) + 3 * rng.normal(size=72)
    past = table.assign(value=value.ravel())
    result = fit(model, "auto", past, target="value", time="date", group="store")
    result.save(tmp_path / "fit.zoo", include_data=True)
    ahead = zoo.load(tmp_path / "fit.zoo").forecast(2)
    paths = ahead.sample(500, seed=0)
    exact = 3 * np.sqrt(20 + 20**2)  # Independent series would give 0.31 of this.
    assert paths.reshape(500, 20, 2).sum(1).std(0) == pytest.approx([exact] * 2, rel=0.35)
    np.testing.assert_array_equal(paths, ahead.sample(500, seed=0))
    assert ahead.sample().shape == (1, 40)


@pytest.mark.parametrize(
    ("times", "seasonal", "verdict"), [(2, True, "FAIL"), (1.2, True, "note"), (2, False, "note")]
)
def test_only_a_clear_loss_to_the_last_season_fails(times, seasonal, verdict):
    naive = np.random.default_rng(0).normal(size=80)
    check = horizons.signal(times * naive, naive, np.arange(80) // 20, seasonal)
    assert check.verdict == verdict and check.value == pytest.approx(times)


@pytest.mark.slow
def test_a_fit_that_cannot_follow_the_season_fails_its_diagnosis():
    table = stores(1, 120)[0]
    value = table["value"] * (1 + (table["date"].dt.month % 3 == 0))
    diagnosis = series(table["date"], value, zoo.BNN(hidden=()), steps=30).diagnose()
    assert "last season" in diagnosis["signal"].message and not diagnosis.ok


@pytest.mark.slow
def test_a_shock_that_series_share_is_no_season_for_them_to_borrow():
    """Without a season, 60% or more of the chance coefficients go. A real one stays whole."""
    rng, table = np.random.default_rng(0), stores(12, 60)[0]
    shocks = 3 * rng.normal(size=60) + rng.normal(size=(12, 60))

    def course(value):
        past = table.assign(value=100 + value.ravel())
        result = fit(zoo.DeepGP(), "auto", past, target="value", time="date", group="store")
        return result.model.courses[0].numpy()

    assert np.mean(course(shocks) == 0) >= 0.6
    season = 100 * np.exp(0.4 * np.sin(np.pi * np.arange(60) / 6)) - 100
    assert np.abs(course(shocks + season)).max() == pytest.approx(0.4, abs=0.03)
