import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import norm

import zoo
from tests.sequences.systems import NOISE, SMALL, fit, linear


@pytest.fixture(scope="module")
def fitted():
    model = zoo.RecurrentGP(lags=3, horizon=10, inducing=8)
    return fit(linear(400)[0], model=model, target="y", steps=700, members=2, validation="auto")


@pytest.fixture(scope="module")
def new():
    return linear(403, seed=1)


@pytest.mark.slow
def test_a_linear_system_is_simulated_with_intervals_that_cover(fitted, new):
    (table, truth), run = new, fitted.simulate(new[0][3:], new[0][:3])
    assert np.sqrt(np.mean((run.mean - truth[3:]) ** 2)) < 0.6 * NOISE
    low, high = run.interval(0.9)
    assert 0.85 < np.mean((low < table["y"][3:]) & (table["y"][3:] < high)) < 0.97
    assert np.median(run.aleatoric_std) == pytest.approx(NOISE, rel=0.25)
    best = norm.logpdf(table["y"], truth, NOISE)[3:].mean()
    assert best - 0.2 < run.log_prob(table["y"][3:]).mean() < best + 0.02


def test_evaluate_scores_that_simulation(fitted, new):
    table = new[0][:60]
    run, scores = fitted.simulate(table[3:], table[:3]), fitted.evaluate(table)
    assert scores == fitted.evaluate(table[3:], history=table[:3])
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((run.mean - table["y"][3:]) ** 2)), 1e-4)
    assert scores["log_likelihood"] == pytest.approx(run.log_prob(table["y"][3:]).mean(), 1e-4)
    assert run.to_frame().index.equals(table.index[3:])


def test_the_start_is_uncertain_without_a_history_and_then_forgotten(fitted, new):
    table = new[0][:60]
    blind, told = fitted.simulate(table[3:]), fitted.simulate(table[3:], table[:3])
    assert blind.std[0] > 3 * told.std[0]
    np.testing.assert_allclose(blind.mean[40:], told.mean[40:], atol=NOISE / 2)


def test_a_step_does_not_depend_on_later_ones(fitted, new):
    controls = new[0][["u"]]
    short, long = fitted.simulate(controls[:20]), fitted.simulate(controls[:140])
    np.testing.assert_allclose(short.functions, long.functions[:, :20], atol=1e-3)
    np.testing.assert_allclose(short.std, long.std[:20], atol=1e-3)
    assert np.abs(fitted.simulate(controls[:20], seed=1).functions - short.functions).max() > 0.01


def test_doubt_grows_beyond_the_controls_seen(fitted):
    with pytest.warns(zoo.Notice, match="'u', some rows lie far outside"):
        usual, far = (fitted.simulate(np.full(30, u)).epistemic_std[-1] for u in (0.5, 20))
    assert far > 5 * usual


@pytest.mark.slow
def test_diagnosis_plot_and_report(fitted, new, tmp_path):
    table = new[0][:100]
    assert fitted.diagnose().ok and "80 unseen steps" in fitted.diagnose()["signal"].message
    assert fitted.diagnose(table).ok
    wrong = fitted.diagnose(table.assign(u=-table["u"]))
    assert (wrong["signal"].passed, wrong["calibration"].passed) == (False, False)
    assert fitted.diagnose(table)["shift"].passed
    assert fitted.diagnose(table.assign(u=table["u"] + 5))["shift"].passed is False
    observed = fitted.plot(table).axes[0].lines[1].get_ydata()
    np.testing.assert_allclose(observed, table["y"][3:], rtol=1e-5)
    fitted.report(tmp_path / "page.html", table)
    assert "RecurrentGP" in (tmp_path / "page.html").read_text()
    (trained,) = fitted.schema.inputs.columns  # Beyond its range, the posterior is wide too.
    within = table.assign(u=table["u"].clip(trained.low, trained.high))
    exported = fitted.to_arviz(within, draws=10)
    prior, posterior = exported.prior_predictive["y"], exported.posterior_predictive["y"]
    # The prior lies round the linear system, so much of its spread is the noise.
    doubt, left = (float(own.var("draw", ddof=1).mean()) - NOISE**2 for own in (prior, posterior))
    assert doubt > 2**2 * abs(left)


def test_a_fit_keeps_its_sequences_only_if_asked(tmp_path):
    result = fit([linear(20)[0], linear(12, seed=1)[0]], target="y")
    result.save(tmp_path / "fit.zoo", include_data=True)
    assert zoo.load(tmp_path / "fit.zoo").evaluate(None) == result.evaluate(None)
    with pytest.raises(zoo.DataError, match="without its training data"):
        pickle.loads(pickle.dumps(result)).evaluate(None)


@pytest.mark.slow
def test_without_controls_shocks_build_up_along_a_sample():
    """yₜ = 0.9 yₜ₋₁ + N(0, 1), whose forecast has spread 1 at first and 2.29 in the end."""
    y = lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=1500))
    run = fit(y, steps=800, batch_size=32).simulate(history=np.array([4.0, 4.0]), steps=60)
    assert run.mean[[0, 4]] == pytest.approx(4 * 0.9 ** np.array([1, 5]), abs=0.5)
    assert [run.std[0], run.std[30:].mean()] == pytest.approx([1, 2.29], rel=0.25)
    drawn = run.sample(200, seed=0)
    assert np.corrcoef(drawn[:, 40], drawn[:, 41])[0, 1] > 0.7


@pytest.mark.slow
def test_the_ends_that_are_held_out_are_not_trained_on_before_they_are_scored():
    table = linear(100)[0]
    shifted = pd.concat([table[:80], table[80:].assign(y=table["y"][80:] + 30)])
    result = fit(shifted, target="y", steps=60, validation=0.2, model=SMALL)
    assert result.settings["recalibrated"]
    assert result.diagnose()["calibration"].value == 0


def test_each_member_simulates_with_the_constants_that_it_was_trained_on(fitted):
    first, second = (dict(pair.model.named_buffers()) for pair in fitted._record.members)
    differing = {name for name in first if not first[name].equal(second[name])}
    assert differing == {"network.usual_start", "network.start_modes"}
