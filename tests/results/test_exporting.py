"""What ArviZ can do with an export, and what the export says of LOO."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest

import zoo
from tests.problems import animals, brief, fit, line
from zoo.diagnostics.arviz import _arviz

pytestmark = pytest.mark.core
LINEAR = zoo.BNN(hidden=())


def elpd(exported):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of Pareto k
        result = _arviz().loo(exported)
    return result.elpd_loo if _arviz().__version__.startswith("0.") else result.elpd


def coin(heads=None):
    chance = pyro.sample("chance", dist.Beta(2.0, 2.0))
    with pyro.plate("tosses", 12):
        pyro.sample("heads", dist.Bernoulli(chance), obs=heads)


def of_a_line(guide, **options):
    return brief(LINEAR, guide, *line(40), **options)


def of_a_coin(guide, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", zoo.Notice)
        return fit(coin, guide, {"heads": np.arange(12) % 3 == 0}, target="heads", **options)


@pytest.mark.parametrize("fitted", [of_a_line, of_a_coin])
@pytest.mark.parametrize(
    ("guide", "options", "why"),
    [
        ("mean-field", {"kl_weight": 0.1}, "tempered"),
        ("mean-field", {"members": 2}, "mixed"),
        ("map", {}, "no density"),
    ],
)
def test_an_export_says_when_loo_does_not_apply(fitted, guide, options, why):
    result = fitted(guide, steps=30, **options)
    with pytest.warns(zoo.Notice, match=f"LOO does not apply.*{why}"):
        exported = result.to_arviz(draws=100)
    assert why in exported["log_likelihood"].attrs["loo"]
    assert np.isfinite(elpd(exported))


def test_a_points_loo_is_its_training_score_and_a_plain_posterior_needs_no_notice():
    point = of_a_line("map")
    score = 40 * point.evaluate(*line(40))["log_likelihood"]
    assert elpd(point.to_arviz()) == pytest.approx(score, rel=1e-4)
    assert "loo" not in of_a_line("mean-field").to_arviz()["log_likelihood"].attrs


def test_short_chains_have_a_loo_or_are_said_to_be_too_short():
    result = fit(LINEAR, "nuts", *line(40), steps=13)
    assert np.isfinite(elpd(result.to_arviz()))
    with pytest.warns(zoo.Notice, match="at least 25 draws"):
        result.to_arviz(draws=24)


def test_classes_are_exported_as_whole_numbers():
    table = animals(40)
    classes = brief(LINEAR, "map", table, target="kind").to_arviz(draws=30)
    for exported, name in ((classes, "y"), (of_a_coin("map", steps=30).to_arviz(), "heads")):
        for group in ("observed_data", "posterior_predictive"):
            assert exported[group][name].dtype == np.int64
    assert classes["observed_data"]["y"].values.tolist() == (table["kind"] == "small").tolist()
