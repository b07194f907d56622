"""The exact GP against its closed form, and its hyperparameters against quadrature."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import guides
import zoo
from tests.problems import fit
from zoo.models.gp.kernels import Trend

NEW = np.linspace(90, 160, 15)[:, None]
RNG = np.random.default_rng(0)
X = RNG.uniform(100, 150, (15, 1))
Y = 1 + 3 * np.sin(X[:, 0] / 5) + 0.5 * RNG.normal(size=15)


@pytest.fixture(scope="module", params=[True, False], ids=["standardised", "as given"])
def fixed(request):
    shift = Y.mean() * request.param
    truth = GaussianProcessRegressor(4.0 * kernels.RBF(6.0), alpha=0.25, optimizer=None)
    recipe = zoo.DeepGP(lengthscale=6, variance=4, noise=0.5)
    return fit(recipe, "auto", X, Y, standardize=request.param), truth.fit(X, Y - shift), shift


def test_fixed_hyperparameters_give_the_closed_form(fixed):
    result, truth, shift = fixed
    (mean, std), prediction = truth.predict(NEW, return_std=True), result.predict(NEW)
    np.testing.assert_allclose(prediction.mean, mean + shift, atol=2e-5)
    np.testing.assert_allclose(prediction.epistemic_std, std, rtol=2e-5)
    np.testing.assert_allclose(prediction.aleatoric_std, 0.5, rtol=1e-5)
    outcomes = stats.norm(mean + shift, np.hypot(std, 0.5))
    np.testing.assert_allclose(prediction.interval(0.99), outcomes.interval(0.99), atol=1e-4)
    np.testing.assert_allclose(prediction.log_prob(np.full(15, 9.0)), outcomes.logpdf(9), rtol=1e-4)
    np.testing.assert_allclose(result.predict(NEW, weights="mean").mean, mean + shift, atol=2e-5)
    evidence = -15 * (result.history["loss"][-1] + np.log(result.model.layout.units[0]))
    assert evidence == pytest.approx(truth.log_marginal_likelihood_value_, abs=1e-3)


def test_functions_and_samples_have_the_joint_covariance(fixed):
    result, truth, _ = fixed
    covariance = truth.predict(NEW, return_cov=True)[1]
    functions = result.predict(NEW, draws=2000).functions
    samples = result.predict(NEW, draws=400).sample(2000, seed=0)
    for draws, expected in ((functions, covariance), (samples, covariance + 0.25 * np.eye(15))):
        spread = np.sqrt(expected.diagonal())
        error = (np.cov(draws.T) - expected) / np.outer(spread, spread)
        assert np.abs(error).max() < 4.5 * (2 / 2000) ** 0.5
    few, all_rows = (result.predict(own).functions for own in (NEW[3:5], NEW))
    np.testing.assert_allclose(few, all_rows[:, 3:5], atol=1e-4)


def test_its_diagnosis_leaves_each_row_out(fixed):
    result, truth, shift = fixed
    covariance, errors = truth.kernel_(X) + 0.25 * np.eye(15), []
    for row in range(15):
        rest = np.arange(15) != row
        weights = np.linalg.solve(covariance[rest][:, rest], covariance[rest, row])
        sd = np.sqrt(covariance[row, row] - weights @ covariance[rest, row])
        errors.append(stats.norm.logpdf(Y[row] - shift, weights @ (Y - shift)[rest], sd))
    found = result._record.summary["train_log_density"] - np.log(result.model.layout.units[0])
    np.testing.assert_allclose(found, np.sort(errors), atol=1e-4)


@pytest.fixture(scope="module")
def posterior():
    """Of the log length scale in the model's units, on a grid, with the prediction at each."""
    grid, x = np.linspace(-4, 2, 121), (X - X.mean()) / X.std()
    each = [
        GaussianProcessRegressor(4.0 * kernels.RBF(own), alpha=0.25, optimizer=None).fit(
            x, Y - Y.mean()
        )
        for own in np.exp(grid)
    ]
    weights = np.exp([own.log_marginal_likelihood_value_ for own in each])
    weights *= stats.norm.pdf(grid, np.log(4), 4)
    means, sds = np.array([own.predict((NEW - X.mean()) / X.std(), True) for own in each]).swapaxes(
        0, 1
    )
    weights /= weights.sum()
    mean = weights @ grid
    spread = np.sqrt(weights @ (sds**2 + means**2) - (weights @ means) ** 2)
    return mean, np.sqrt(weights @ (grid - mean) ** 2), spread


@pytest.mark.slow
@pytest.mark.parametrize("guide", ["auto", "nuts", *guides.names()])
def test_every_guide_finds_the_length_scale_s_posterior(guide, posterior, tmp_path):
    steps = {"auto": None, "nuts": 1000}.get(guide, 100)
    result = fit(zoo.DeepGP(variance=4, noise=0.5), guide, X, Y, steps=steps)
    (mean, sd, spread), draws = posterior, result.posterior(400)["log_lengthscale"]
    assert draws.mean() == pytest.approx(mean, abs=0.6 * sd)
    if guide not in ("map", "dropout"):
        assert draws.std() == pytest.approx(sd, rel=0.4)
        np.testing.assert_allclose(
            result.predict(NEW, draws=2000).epistemic_std,  # 64 draws err by 13% in the gap
            spread,
            rtol=0.15 + 0.15 * (guide == "laplace-approximation"),
        )
    assert result.settings["exact"] and np.isfinite(result.history["loss"]).all()
    result.save(tmp_path / "fit.zoo", include_data=True)
    loaded = zoo.load(tmp_path / "fit.zoo")
    np.testing.assert_array_equal(loaded.predict(NEW).std, result.predict(NEW).std)


def test_forward_is_the_density_that_the_shortcuts_use():
    result = fit(zoo.DeepGP(likelihood="log-normal"), "auto", X, np.exp(Y / 3))
    model, rows = result.model, result._record.data
    point = model.start.double()[None] + 0.2
    theta = {name: own[0].float() for name, own in model.process.named(point).items()}
    trace = pyro.poutine.trace(pyro.condition(model, theta)).get_trace(rows.x, rows.y)
    trace.compute_log_prob()
    (evidence,) = model.evidence(point, rows, grad=False)
    assert float(trace.nodes["y"]["log_prob_sum"]) == pytest.approx(float(evidence), abs=1e-3)
    drawn = pyro.infer.Predictive(model, guide=result.guide, num_samples=3)(rows.x[:4])["y"]
    assert drawn.shape == (3, 4, 1) and (drawn > 0).all()


@pytest.mark.slow
def test_log_normal_moments_are_those_of_its_samples():
    recipe = zoo.DeepGP(likelihood="log-normal", lengthscale=6)
    prediction = fit(recipe, "map", X, np.exp(Y / 8)).predict(NEW, draws=200)
    samples = prediction.sample(8000, seed=0)
    np.testing.assert_allclose(samples.mean(0), prediction.mean, rtol=0.02)
    np.testing.assert_allclose(samples.std(0), prediction.std, rtol=0.08)


@pytest.mark.slow
def test_it_keeps_the_settings_and_history_of_a_sparse_fit_and_can_do_the_rest(tmp_path):
    table = pd.DataFrame({"x": X[:, 0], "kind": ["a", "b", "c"] * 5, "y": Y})
    exact = fit(zoo.DeepGP(), "auto", table, target="y")
    sparse = fit(zoo.DeepGP(layers=1), "auto", table, target="y", steps=1, batch_size=5)
    assert "exact" not in sparse.settings and sparse.settings.keys() < exact.settings.keys()
    assert exact.history.keys() == sparse.history.keys()
    assert len(exact.history["loss"]) == exact.settings["steps"]
    low, high = exact.summary().loc["lengthscale[x]", ["low", "high"]]
    assert 2 < low < exact.settings["lengthscale"][0] < high < 20
    exact.report(tmp_path / "page.html", table[:12])
    exported = exact.to_arviz(draws=50)
    assert (
        exported.prior_predictive["y"].std()
        > 2 * exported.posterior_predictive["y"].std("draw").mean()
    )
    assert exact.generate(40, {"x": 120, "kind": "a"}, seed=0)["y"].nunique() == 40


def test_an_update_is_the_fit_to_all_rows():
    recipe = zoo.DeepGP(lengthscale=6, variance=4, noise=0.5)
    updated = fit(recipe, "auto", X[:6], Y[:6], standardize=False).update(X[6:], Y[6:])
    whole = fit(recipe, "auto", X, Y, standardize=False)
    np.testing.assert_allclose(updated.predict(NEW).mean, whole.predict(NEW).mean, atol=1e-4)
    with pytest.raises(zoo.DataError, match="too many"):
        whole.update(X.repeat(200, 0), Y.repeat(200))


def test_outliers_in_the_noise_keep_the_student_t():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (150, 1))
    result = fit(zoo.DeepGP(), "auto", x, x[:, 0] + 0.2 * rng.standard_t(1.5, 150), steps=1)
    assert result.settings["likelihood"] == "student-t"


def test_a_period_is_found_under_a_trend():
    def wave(t):
        return 0.05 * t + 0.6 * np.sin(2 * np.pi * t / 7.3) + np.sin(4 * np.pi * t / 7.3)

    rng = np.random.default_rng(0)
    t, later = rng.uniform(0, 100, 120), np.linspace(130, 150, 50)
    y = wave(t) + 0.1 * rng.normal(size=120)
    result = fit(zoo.DeepGP(kernel=("linear", "periodic")), "auto", t, y)
    assert np.abs(result.predict(later).mean - wave(later)).mean() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("steps", [None, 600])
def test_a_sharp_period_neither_stalls_the_search_nor_is_lost_by_svi(steps):
    t = 1960 + np.arange(240) / 8
    wave = 3 * np.sin(2 * np.pi * t) + np.cos(4 * np.pi * t)
    y = 1.2 * (t - 1960) + 0.02 * (t - 1960) ** 2 + wave
    y += 0.3 * np.random.default_rng(0).normal(size=240)
    result = fit(zoo.DeepGP(kernel=("linear", "rbf", "periodic")), "auto", t, y, steps=steps)
    prediction = result.predict(t)
    assert np.std(prediction.mean - y) < 0.4 and prediction.std.mean() < 0.45


def test_the_trend_kernel_is_brownian_motion_integrated_and_so_are_its_features():
    kernel, a = Trend(1), torch.tensor([[-2.0], [-0.5], [0.3], [1.0], [3.0]]).double()
    grid = torch.arange(0.0005, 3, 0.001).double()
    ramps = torch.cat([(a - grid).relu(), (-a - grid).relu()], 1)
    expected = 1 + a @ a.T + 0.001 * ramps @ ramps.T
    torch.testing.assert_close(kernel.between(a, a, a.dtype), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(kernel.diagonal(a)[:, 0], expected.diagonal(), atol=1e-5, rtol=0)
    features = kernel.features(a, kernel.frequencies(200, 1).double())
    torch.testing.assert_close((features @ features.mT).mean(0), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("inducing", ["auto", 12])
def test_a_trend_runs_on_at_its_latest_slope_with_growing_doubt(inducing):
    year = np.linspace(2000, 2020, 60)
    y = np.abs(year - 2008) + 0.1 * np.random.default_rng(0).normal(size=60)
    recipe = zoo.DeepGP(kernel="trend", inducing=inducing, likelihood="normal")
    options = {} if inducing == "auto" else {"steps": 300, "lr": 0.1, "validation": 0}
    ahead = fit(recipe, "auto", year, y, **options).predict([2022, 2026, 2032], draws=400)
    np.testing.assert_allclose(ahead.mean, [14, 18, 24], rtol=0.15)
    assert ahead.epistemic_std[2] > 2 * ahead.epistemic_std[1] > 4 * ahead.epistemic_std[0]
    np.testing.assert_allclose(ahead.functions.std(0), ahead.epistemic_std, rtol=0.2)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([0.0, 1.0], [1.5, 2.5]),
        (np.tile(np.arange(5.0), 8), np.tile(np.sin(np.arange(5.0)), 8) + 1e-3),
        (np.linspace(0, 1e-9, 30), np.linspace(1e9, 2e9, 30)),
    ],
    ids=["two rows", "repeated rows", "a line with no noise"],
)
def test_degenerate_rows_give_a_finite_fit(x, y):
    prediction = fit(zoo.DeepGP(likelihood="normal"), "auto", x, y).predict(x)
    assert np.isfinite(prediction.interval()).all() and np.isfinite(prediction.functions).all()
    assert np.abs(prediction.mean - y).max() < (0.5 if len(y) == 2 else 0.01) * np.ptp(y)


@pytest.mark.parametrize("likelihood", ["normal", "log-normal"])
def test_a_wild_trial_point_scores_nan_and_does_not_stop_the_search(likelihood):
    model = fit(zoo.DeepGP(likelihood=likelihood), "auto", X, np.exp(Y / 3)).model
    points = torch.stack([model.start, model.start * np.nan]).double()
    assert model.evidence(points, model.rows)[0].isfinite().tolist() == [True, False]
