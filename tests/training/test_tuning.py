"""What the defaults must achieve with no help."""

from functools import partial

import numpy as np
import pyro
import pytest
import torch

import guides
import zoo
from tests.problems import brief, curved, fit, line
from zoo.inference.pipeline import Options
from zoo.likelihoods.pilot import choose_likelihood


@pytest.mark.slow
def test_default_intervals_on_a_line_cover_and_widen_away_from_the_data():
    result = fit(zoo.BNN(), "auto", *line(500))
    assert 0.85 <= result.evaluate(*line(2000, seed=1))["coverage_90"] <= 0.95
    assert result.settings["likelihood"] == "flexible"
    assert "auto" not in result.settings.values()
    beyond = result.predict([0.0, 3.0, 10.0])
    assert beyond.epistemic_std[2] > 10 * beyond.epistemic_std[0]
    np.testing.assert_array_less(np.abs(beyond.mean - [0, 6, 20]), 3 * beyond.std)
    assert result.diagnose().ok


@pytest.mark.slow
@pytest.mark.parametrize("guide", guides.names())
def test_every_guide_follows_a_sine_with_defaults(guide):
    x = np.linspace(0, 10, 200)
    result = fit(zoo.BNN(), guide, x, np.sin(x))
    between = x[:-1] + 0.025
    assert result.evaluate(between, np.sin(between))["rmse"] ** 2 < 0.1 * np.sin(x).var()


@pytest.mark.slow
def test_a_value_that_the_user_gives_is_kept():
    guide, recipe = partial(guides.BernoulliDropout, p=0.25), zoo.BNN(prior_scale=2, noise=3.0)
    x, y = curved()
    result = fit(recipe, guide, x, y, steps=600, kl_weight=0.5, members=2, lr=0.02, batch_size=32)
    wanted = {"p": 0.25, "prior_scale": 2, "kl_weight": 0.5, "members": 2, "steps": 600, "lr": 0.02}
    assert wanted.items() <= result.settings.items()
    assert len(result.history["loss"]) == len(result.history["kl"]) == 600
    np.testing.assert_allclose(result.predict(x).aleatoric_std, 3.0, rtol=1e-5)


@pytest.mark.slow
def test_noise_that_would_be_memorised_gets_honest_intervals():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2300, 10)), rng.normal(size=2300)
    options = {"kl_weight": 0.01, "steps": 800, "members": 1}
    recipe = zoo.BNN(likelihood="normal")
    corrected, raw = (
        fit(recipe, "auto", x[:300], y[:300], validation=v, **options) for v in ("auto", 0)
    )
    assert corrected.settings["recalibrated"] and not raw.settings["recalibrated"]
    assert corrected.evaluate(x[300:], y[300:])["coverage_90"] > 0.83
    assert raw.evaluate(x[300:], y[300:])["coverage_90"] < 0.6
    assert raw.diagnose(x[300:], y[300:])["calibration"].passed is False
    assert raw.diagnose()["calibration"].passed is None


@pytest.mark.slow
def test_noise_may_depend_on_the_input():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 800)
    result = fit(zoo.BNN(), "auto", x, x + (0.05 + x) * rng.normal(size=800), steps=1000, members=1)
    np.testing.assert_allclose(result.predict([0.15, 0.85]).aleatoric_std, [0.2, 0.9], rtol=0.3)


OUTCOMES = {
    "normal": lambda rng, f: f + (0.2 + 0.2 * np.abs(f)) * rng.normal(size=len(f)),
    "student-t": lambda rng, f: f + 0.3 * rng.standard_t(2.5, len(f)),
    "log-normal": lambda rng, f: 1e4 * np.exp(f + 0.6 * rng.normal(size=len(f))),
    "poisson": lambda rng, f: rng.poisson(np.exp(f)).astype(float),
    "negative-binomial": lambda rng, f: (
        rng.poisson(3 * np.exp(f) * rng.gamma(1.0, size=len(f))) * 1.0
    ),
}


def outcome(family, seed, rows=800):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3))
    return x, OUTCOMES[family](rng, np.tanh(x[:, 0]) + 0.4 * x[:, 1])


@pytest.mark.parametrize("family", OUTCOMES)
def test_the_likelihood_that_made_the_data_is_chosen(family):
    chosen = [choose_likelihood(*outcome(family, seed)) for seed in range(10)]
    assert chosen.count(family) >= 9, chosen


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*look like class codes")
@pytest.mark.parametrize("family", list(OUTCOMES)[1:])
def test_each_likelihood_beats_a_normal_on_its_own_data(family):
    chosen, normal = (
        fit(zoo.BNN(hidden=(16,), **given), "auto", *outcome(family, 0), steps=700, members=1)
        for given in ({}, {"noise": "shared"})
    )
    assert chosen.settings["likelihood"] == family
    ours, theirs = (result.evaluate(*outcome(family, 1, 3000)) for result in (chosen, normal))
    assert ours["log_likelihood"] > theirs["log_likelihood"] + 0.05
    assert 0.86 < ours["coverage_90"] < 0.985


@pytest.mark.slow
def test_a_rounded_outcome_cannot_get_a_spike():
    x = np.linspace(-2, 2, 300)
    y = np.where(x > 0, 20.0, 10.0)
    result = brief(zoo.BNN(likelihood="normal"), "map", x, y, steps=150, lr=0.05)
    assert result.predict(x).aleatoric_std.min() >= 0.999 * 10 / 12**0.5


@pytest.mark.slow
def test_noise_that_grows_in_the_last_stage_is_not_widened_again():
    def noisy(rows, seed):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(rows, 10))
        signal = x[:, 0] + 0.5 * np.sin(2 * x[:, 1]) + 0.5 * x[:, 2] * x[:, 3]
        return x, signal + 1.2 * rng.normal(size=rows)

    result = fit(zoo.BNN(hidden=(16,)), "auto", *noisy(220, 2), members=1, steps=1500, seed=2)
    assert result.settings["recalibrated"]
    assert result.evaluate(*noisy(1000, 99), draws=48)["coverage_90"] < 0.96


@pytest.mark.slow
@pytest.mark.parametrize("guide", ["mean-field", "dropout"])
@pytest.mark.parametrize(
    ("options", "network"),
    [({}, ((), (32, 64))), ({"filters": ()}, ((128,), ()))],
    ids=["normalised", "plain"],
)
def test_a_few_labelled_images_are_not_flattened_by_the_prior(guide, options, network):
    images, labels = zoo.datasets.digits()
    result = fit(zoo.BNN(**options), guide, images[:25], labels[:25], steps=250)
    assert result.evaluate(images[500:700], labels[500:700], draws=8)["accuracy"] > 0.5
    assert result.settings["convolutional"]
    assert (result.settings["hidden"], result.settings["filters"]) == network


def test_a_learned_prior_scale_is_reported_and_a_given_rate_is_kept_exactly():
    result = brief(zoo.BNN(hidden=()), "auto", *line())
    prior = pyro.poutine.trace(result.model.global_model).get_trace().nodes["layer0.weight"]["fn"]
    assert result.settings["prior_scale"] == pytest.approx(prior.stddev.item()) != 1
    guide = partial(guides.BernoulliDropout, p=1 / 3)
    assert brief(zoo.BNN(hidden=(4,)), guide, *line(), steps=1).settings["p"] == 1 / 3


@pytest.mark.parametrize(
    ("steps", "weights", "path"),
    [(2400, 1500, "compiled"), (2400, 100, "traced"), (900, 3000, "traced"), (5000, 1, "compiled")],
)
def test_a_large_model_is_compiled_for_fewer_steps(steps, weights, path):
    options = Options(steps, None, None, "auto", 1, 0, 0, "cpu", "auto")
    assert options.path(steps, [torch.nn.Linear(weights, 1000, device="meta")]) == path


@pytest.mark.slow
def test_a_laplace_classifier_is_tuned_and_judged_as_the_normal_that_predicts():
    """Under the prior that suits its mode, the plain Normal is little better than a guess."""
    images, labels = zoo.datasets.digits()
    order = np.random.default_rng(0).permutation(len(labels))
    x, y = images.reshape(len(images), -1)[order], labels.astype(str)[order]
    x = x[:, x[:450].std(0) > 0]
    result = fit(zoo.BNN(hidden=()), "laplace-approximation", x[:450], y[:450])
    scores = result.evaluate(x[450:], y[450:])
    assert scores["log_likelihood"] > -0.3 and scores["ece"] < 0.07 and result.diagnose().ok
    assert result.settings["laplace_spread"] < 1 and result.settings["recalibrated"]

    wide = fit(
        zoo.BNN(hidden=(), prior_scale=14), "laplace-approximation", x[:450], y[:450], steps=300
    )
    assert wide.settings["laplace_spread"] == 1  # A prior that the user gave is left alone.
    assert wide.evaluate(x[450:], y[450:])["ece"] > 0.3
    assert wide.diagnose()["calibration"].verdict == "FAIL"
