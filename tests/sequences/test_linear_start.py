"""The linear system under a recurrent GP, and sequences that have a time."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

import zoo
from tests.sequences.systems import fit, linear
from zoo.data.batch import Batch
from zoo.models.series.linear import LinearSystem


def disturbed(steps, seed=0):
    """yₜ = 0.9 yₜ₋₁ + uₜ + N(0, 0.3²)."""
    u, shocks = np.random.default_rng(seed).normal(size=(2, steps))
    return pd.DataFrame({"u": u, "y": lfilter([1], [1, -0.9], u + 0.3 * shocks)})


def test_least_squares_finds_the_system_and_the_growth_of_its_errors():
    table, system = disturbed(3000), LinearSystem(1, 1, 3)
    system.choose([Batch(torch.tensor(table[["u"]].values), torch.tensor(table[["y"]].values))])
    expected = 0.09 * (0.81 ** np.arange(30)).cumsum()
    np.testing.assert_allclose(system.variance(30)[:, 0], expected, rtol=0.12)
    window = torch.zeros(2, 23, 2)
    window[0, 3, 0] = 1
    response = -system.forecast(window, torch.zeros(2, 1))[:, 3:, 0].diff(dim=0)[0]
    np.testing.assert_allclose(response, 0.9 ** np.arange(20), atol=0.04)


@pytest.mark.parametrize("missing", [0.3, 0.6])
def test_gaps_do_not_steepen_a_trend(missing):
    rng, system = np.random.default_rng(0), LinearSystem(0, 1, 3)
    truth = torch.tensor((1 + 0.3 * rng.normal(size=(400, 1))).cumsum(0))
    y = truth.clone()
    y[5:][rng.random(395) < missing] = torch.nan
    system.choose([past := Batch(y[:, :0], y)])
    whole = system.filled(past)
    assert (whole - truth).abs().mean() < 0.3
    window = torch.cat([whole[-3:], torch.zeros(40, 1)])[None]
    end = system.forecast(window, system.levels(past)[-1:])[0, -1, 0]
    assert float(end - truth[-1]) == pytest.approx(40, rel=0.1)


@pytest.mark.slow
def test_an_untrained_fit_is_already_that_system_with_intervals_that_widen():
    new = disturbed(42, seed=1)
    run = fit(disturbed(600), target="y").simulate(new[2:], new[:2])
    best = lfilter([1], [1, -0.9], new["u"][2:], zi=[0.9 * new["y"][1]])[0]
    assert np.abs(run.mean - best).mean() < 0.2
    assert run.aleatoric_std[30] > 1.5 * run.aleatoric_std[0]
    paths = run.sample(300, seed=0)
    assert np.corrcoef(paths[:, 30], paths[:, 31])[0, 1] > 0.6


@pytest.mark.slow
def test_layers_that_run_away_stay_near_the_linear_system():
    table = disturbed(600)
    result = fit(table, target="y")
    before = result.simulate(table[2:], table[:2]).mean
    result.model.network.offset.data += 1000
    moved = result.simulate(table[2:], table[:2]).mean - before
    assert 0.5 < moved.min() < moved.max() < table["y"].std() * 1.5


def test_a_poor_linear_system_only_leads_if_it_remembers_more_than_a_window():
    table, model = disturbed(600), zoo.RecurrentGP(layers=1, lags=2, latent=1, inducing=6)
    walk = np.random.default_rng(1).normal(size=600).cumsum()
    for y, leads in [(table["y"], 1), (table["u"] ** 2, 0), (table["u"] + walk, 1)]:
        built = model.build(torch.tensor(table["u"].values), torch.tensor(y.values))
        assert built.network.linear.leads == leads


@pytest.mark.slow
@pytest.mark.parametrize("wandering", [False, True])
def test_a_forecast_follows_a_trend_through_missing_times(wandering, tmp_path):
    noise = np.random.default_rng(0).normal(size=150)
    value = 0.5 * np.arange(150) + (0.3 * noise.cumsum() if wandering else noise)
    table = pd.DataFrame({"day": pd.bdate_range("2020", periods=150), "y": value})
    table["day"] = table["day"] if wandering else pd.date_range("2020", periods=150, freq="MS")
    model = zoo.RecurrentGP(layers=1, lags=6, latent=1, inducing=6, horizon=6)
    fit(table[:120].drop([30, 70]).sample(frac=1, random_state=0), model=model, time="day").save(
        tmp_path / "fit.zoo", include_data=True
    )
    ahead = zoo.load(tmp_path / "fit.zoo").forecast(30)
    assert ahead.to_frame().index.tolist() == table["day"][120:].tolist()
    assert ahead.mean[-1] == pytest.approx(value[119] + 15, abs=4)


def test_times_put_the_rows_in_order_and_stand_for_missing_steps():
    table = linear(80)[0].assign(t=np.arange(80) / 4)
    plain = table.drop(columns="t")
    plain.loc[20, ["u", "y"]] = plain["u"][19], np.nan
    timed = fit(table[:60].drop(20)[::-1], target="y", time="t", validation=0.3, steps=6)
    untimed = fit(plain[:60], target="y", validation=0.3, steps=6)
    run = timed.simulate(table[60:][::-1], table[:60])
    np.testing.assert_allclose(run.mean[::-1], untimed.simulate(plain[60:], plain[:60]).mean, 1e-5)
    assert run.to_frame().index[0] == 19.75 and "4 origins" in timed.diagnose()["horizon"].message
    assert timed.evaluate(table[:40].drop(20)) == untimed.evaluate(plain[:40])
    with pytest.raises(zoo.DataError, match="must end shortly before"):
        timed.simulate(table[50:], table[:60])
    with pytest.raises(zoo.DataError, match="needs the controls 'u'"):
        timed.forecast(3)


@pytest.mark.parametrize(
    ("last", "message"), [(3, "as another row does"), (19.5, "no whole number"), (900, "long gap")]
)
def test_times_that_are_no_steps_are_refused(last, message):
    with pytest.raises(zoo.DataError, match=message):
        fit(linear(20)[0].assign(t=[*range(19), last]), target="y", time="t")


@pytest.mark.slow
def test_draws_differ_on_what_a_control_does_beyond_its_training_range(tmp_path):
    """The steady response to u is 10·u. Beyond the range it may be anything from none to double."""
    table = disturbed(600)
    fit(table, target="y", steps=30).save(tmp_path / "fit.zoo")
    result, top = zoo.load(tmp_path / "fit.zoo"), table["u"].max()
    inside, beyond = (result.simulate({"u": [u] * 60}, history=table) for u in (top, top + 3))
    assert beyond.mean[-1] - inside.mean[-1] == pytest.approx(30, rel=0.15)
    assert beyond.epistemic_std[-1] == pytest.approx(0.6 * 30, rel=0.2)
    assert inside.epistemic_std[-1] < 3
