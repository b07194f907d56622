"""`cdf`, `importance`, `effect`, `summary`, `calibrate` and `update`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import zoo

pytestmark = pytest.mark.filterwarnings("ignore::zoo.Notice")


def fit(model, data, guide="auto", target="y", **options):
    return zoo.fit(model, guide, data, target=target, progress=False, **options)


def rows(n, seed=0, noise=None):
    """y = 3·dose + 2·[kind is q] + N(0, 1), with dose ~ N(10, 0.5²)."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"idle": rng.normal(size=n), "dose": rng.normal(10, 0.5, n)})
    table["kind"] = rng.choice(["p", "q"], n)
    errors = rng.normal(size=n) if noise is None else noise(rng, n)
    return table.assign(y=3 * table.dose + 2 * (table.kind == "q") + errors)


@pytest.fixture(scope="module")
def line():
    return fit(zoo.BNN(hidden=(), likelihood="normal"), rows(600))


@pytest.fixture(scope="module")
def network():
    return fit(zoo.BNN(), rows(600))


@pytest.mark.slow
def test_the_cdf_is_the_mixtures_and_undoes_the_quantile(line, network):
    fresh = rows(20, 1)
    own = line.predict(fresh)
    exact = stats.norm.cdf(fresh.y.to_numpy(), own.functions, own.aleatoric_std).mean(0)
    np.testing.assert_allclose(own.cdf(fresh.y), exact, atol=1e-5)
    own = network.predict(fresh)
    np.testing.assert_allclose(own.cdf(own.quantile(0.3)), 0.3, atol=1e-4)
    np.testing.assert_array_equal(own.cdf(31), own.cdf([31] * 20))
    assert own.cdf(np.inf).min() == 1 and own.cdf(-np.inf).max() == 0
    for wrong in ([1, 2], "high", fresh.y[::-1]):
        with pytest.raises(zoo.DataError, match=r"y must be a number|another order"):
            own.cdf(wrong)


@pytest.mark.slow
def test_importance_is_what_shuffling_costs_a_linear_model(line):
    """The error of a shuffled term has twice its variance, and costs half of that over σ²."""
    found = line.importance(rows(2000, 1))
    assert list(found.index) == ["dose", "kind", "idle"] and list(found) == ["mean", "low", "high"]
    summary = line.summary()["mean"]
    exact = (summary[["dose", "kind[q]"]] * 0.5 / summary["noise"]) ** 2
    np.testing.assert_allclose(found["mean"][:2], exact, rtol=0.12)
    assert (found.low[:2] > 0.5).all() and abs(found["mean"]["idle"]) < 0.01
    assert found.high["dose"] - found.low["dose"] == pytest.approx(3.29 * 3.8 / 2000**0.5, rel=0.3)


@pytest.mark.slow
def test_an_effect_is_the_mean_prediction_with_the_column_set(network):
    fresh = rows(100, 1)
    curve, kinds = network.effect("dose", fresh), network.effect("kind", fresh)
    assert list(curve) == ["dose", "mean", "low", "high"] and list(kinds.kind) == ["p", "q"]
    for column, found in (("dose", curve.iloc[3]), ("kind", kinds.iloc[1])):
        expected = network.predict(fresh.assign(**{column: found[column]})).mean.mean()
        assert found["mean"] == pytest.approx(expected, rel=1e-5)
    truth = 3 * curve.dose + 2 * (fresh.kind == "q").mean()
    assert ((curve.low < truth) & (truth < curve.high)).mean() > 0.8
    with pytest.raises(zoo.DataError, match=r"no column 'doze'.*'dose'"):
        network.effect("doze", fresh)


@pytest.mark.slow
def test_classes_and_dates_are_explained_in_their_own_terms():
    table = rows(600).assign(day=pd.date_range("2021", periods=600))
    odds = (table.dose - 10) * 2 + 0.004 * (np.arange(600) - 300)
    table["y"] = np.where(stats.logistic.rvs(size=600, random_state=0) < odds, "yes", "no")
    own = fit(zoo.BNN(hidden=()), table)
    summary, curve = own.summary(), own.effect("day", table)
    for name, truth in (("dose", 2), ("day", 0.004)):
        assert abs(summary["mean"][name] - truth) < 3 * summary.sd[name] < truth
    expected = own.predict(table[:500].assign(day=curve.day.iloc[5])).probs[:, 1].mean()
    assert own.effect("day", table[:500]).day.dtype.kind == "M"
    assert curve["mean"].iloc[5] == pytest.approx(expected, abs=0.02)
    three = fit(
        zoo.BNN(hidden=()), table.assign(y=table.y + table.kind.where(odds > 0, "p")), steps=50
    )
    shares = three.effect("dose", table).groupby("dose")["mean"].sum()
    np.testing.assert_allclose(shares, 1, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.05, 8.0])
def test_a_wrong_model_covers_as_promised_once_calibrated(noise):
    def skewed(rng, n):
        return rng.exponential(2, n)

    wrong = fit(zoo.BNN(hidden=(), noise=noise), rows(100, 0, skewed), "map", steps=200)
    fresh, found = rows(500, 1, skewed), []
    assert abs(wrong.evaluate(fresh)["coverage_90"] - 0.9) > 0.09
    for seed in range(2, 42):
        fresh = rows(300, 100 + seed, skewed)
        own = wrong.calibrate(rows(39, seed, skewed)).predict(fresh)
        ends = (own.interval(level) for level in (0.9, 0.5))
        found.append([fresh.y.between(*pair).mean() for pair in ends])
    errors = np.sqrt(np.array([0.09, 0.25]) * (1 / 41 + 1 / 300) / 40)
    assert (np.abs(np.mean(found, 0) - [0.9, 0.5]) < 3 * errors).all()


@pytest.mark.slow
def test_a_calibrated_fit_is_one_distribution_and_saves(tmp_path):
    wrong = fit(zoo.BNN(hidden=(), noise=0.2), rows(100), steps=300)
    fresh, before = rows(400, 1), wrong.evaluate(rows(400, 1))
    wrong.calibrate(rows(500, 2)).save(tmp_path / "fit")
    own = zoo.load(tmp_path / "fit")
    scores, prediction = own.evaluate(fresh), own.predict(fresh)
    assert wrong.evaluate(fresh) == before and before["log_likelihood"] < -5
    assert scores["log_likelihood"] == pytest.approx(-1.44, abs=0.12)
    assert scores["crps"] == pytest.approx(0.57, abs=0.06)
    np.testing.assert_allclose(prediction.std, 1, atol=0.15)
    slope = (prediction.cdf(fresh.y + 0.005) - prediction.cdf(fresh.y - 0.005)) / 0.01
    assert np.median(np.abs(np.log(slope) - prediction.log_prob(fresh.y))) < 0.01
    assert (prediction.sample(2, seed=0) - prediction.mean).std() == pytest.approx(1, abs=0.15)
    assert own.generate(300, fresh[:1], seed=0).y.std() == pytest.approx(1, abs=0.2)
    assert wrong.diagnose(fresh)["calibration"].passed is False
    assert own.diagnose(fresh)["calibration"].passed
    for data, message in ((rows(100)[:50], "training rows"), (rows(10, 3), "needs 19 rows")):
        with pytest.raises(zoo.DataError, match=message):
            wrong.calibrate(data)


@pytest.mark.slow
def test_calibrated_counts_stay_counts():
    def counts(n, seed):
        return rows(n, seed).assign(y=np.random.default_rng(seed).negative_binomial(1, 0.15, n))

    wrong = fit(zoo.BNN(hidden=(), likelihood="poisson"), counts(300, 0), "map", steps=200)
    own, fresh = wrong.calibrate(counts(500, 1)), counts(500, 2)
    low, high = own.predict(fresh).interval(0.9)
    assert low.min() == 0 and not (high % 1).any()
    assert wrong.evaluate(fresh)["coverage_90"] < 0.7 < 0.88 < own.evaluate(fresh)["coverage_90"]
    masses = own.predict(fresh[:1].loc[[0] * 200]).log_prob(np.arange(200))
    assert np.exp(masses).sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_censored_rows_calibrate_the_uncensored_outcome():
    def censored(n, seed):
        table, limit = rows(n, seed), np.random.default_rng(seed + 9).normal(32, 2, n)
        return table.assign(y=np.minimum(table.y, limit), seen=table.y < limit)

    wrong = fit(zoo.BNN(hidden=(), noise=0.4), censored(300, 0), "map", event="seen", steps=400)
    fresh = rows(2000, 2)
    ends = wrong.calibrate(censored(1500, 1)).predict(fresh).interval(0.8)
    assert fresh.y.between(*ends).mean() == pytest.approx(0.8, abs=0.04)


@pytest.mark.slow
def test_classes_get_a_temperature():
    def labelled(n, seed):
        return rows(n, seed).assign(y=lambda own: own.y > 31)

    model = zoo.BNN(hidden=(50,), prior_scale=30)
    wrong = fit(model, labelled(40, 0), "map", steps=400, validation=0, members=1)
    own, fresh = wrong.calibrate(labelled(300, 1)), labelled(1000, 2)
    assert own.evaluate(fresh)["ece"] < 0.08 < wrong.evaluate(fresh)["ece"]


@pytest.mark.slow
def test_an_update_is_the_posterior_of_all_the_rows(line):
    more = rows(600, 5).assign(y=lambda own: own.y + 2 * own.idle)
    before, own = line.summary(), line.update(more)
    whole = fit(zoo.BNN(hidden=(), likelihood="normal"), pd.concat([rows(600), more])).summary()
    assert (np.abs(own.summary()["mean"] - whole["mean"]) < 0.5 * whole.sd).all()
    np.testing.assert_allclose(own.summary().sd, whole.sd, rtol=0.2)
    pd.testing.assert_frame_equal(line.summary(), before)
    assert len(own.history["loss"]) == own.settings["steps"] > line.settings["steps"]


@pytest.mark.slow
def test_an_update_learns_a_new_region_and_keeps_the_old(network, tmp_path):
    def beyond(n, seed):
        return rows(n, seed).assign(dose=lambda own: own.dose + 4, y=lambda own: 60 - own.y)

    own = network.update(beyond(200, 1))
    assert own.evaluate(beyond(300, 2))["rmse"] < 1.5 < 5 < network.evaluate(beyond(300, 2))["rmse"]
    assert own.evaluate(rows(500, 3))["rmse"] < 1.1 * network.evaluate(rows(500, 3))["rmse"]
    network.save(tmp_path / "fit")
    with pytest.raises(zoo.DataError, match=r"earlier rows.*include_data=True"):
        zoo.load(tmp_path / "fit").update(rows(50, 1))
