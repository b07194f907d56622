"""What every kind of fit promises."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import zoo
from tests.problems import animals, brief

pytestmark = pytest.mark.slow

TABLE, NEW = animals(60), animals(12, seed=1)
KINDS = {
    "bnn": (zoo.BNN(hidden=(4,)), "length"),
    "classifier": (zoo.BNN(hidden=(4,)), "kind"),
    "deep gp": (zoo.DeepGP(inducing=5), "length"),
    "vae": (zoo.VAE(hidden=(4,)), None),
    "vae with an outcome": (zoo.VAE(hidden=(4,)), "length"),
    "gplvm": (zoo.GPLVM(latent=1, inducing=5), None),
    "gplvm with an outcome": (zoo.GPLVM(latent=1, inducing=5), "length"),
    "recurrent gp": (zoo.RecurrentGP(layers=1, lags=2, inducing=5, horizon=4), "length"),
}


@pytest.fixture(scope="module", params=KINDS)
def case(request):
    recipe, target = KINDS[request.param]
    return recipe, brief(recipe, "auto", TABLE, target=target, steps=4, kl_weight=1 / 3)


def estimates(result, rows, **options):
    if hasattr(result, "impute"):
        holed = rows.assign(width=rows["width"].mask(rows.index % 2 == 0))
        found = result.impute(holed, **options)[["width"]]
        return found.assign(score=result.log_prob(holed, **options), z=result.encode(holed)[:, 0])
    ask = result.simulate if hasattr(result, "simulate") else result.predict
    return ask(rows, **options).to_frame()


def test_settings_are_settled_under_the_names_of_options(case):
    recipe, result = case
    settings, options = result.settings, recipe.options()
    assert "auto" not in settings.values()
    assert settings.keys() >= options.keys()
    assert not {"beta", "prior_scale"} & (settings.keys() - options.keys())
    assert settings["kl_weight"] == 1 / 3
    assert (settings["noise"] is None) == (settings["likelihood"] == "categorical")
    assert {len(result.history[name]) for name in ("loss", "likelihood", "kl")} == {4}


def test_estimates_repeat_in_copies_and_ignore_later_rows(case):
    result = case[1]
    whole = estimates(result, NEW)
    for twin in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert estimates(twin, NEW).equals(whole)
        assert twin.settings == result.settings
    pd.testing.assert_frame_equal(estimates(result, NEW[:5]), whole[:5], rtol=0.01, atol=0.01)


def test_draws_are_fresh_unless_seeded(case):
    result = case[1]
    if hasattr(result, "simulate"):
        draw = result.simulate(NEW).sample
    else:
        given = None if hasattr(result, "impute") else NEW[:1]
        draw = lambda n, **seed: np.asarray(result.generate(n, given, **seed))  # noqa: E731
    assert (draw(50, seed=1) == draw(50, seed=1)).all() and (draw(50) != draw(50)).any()
    assert {len(values) for values in result.posterior(draws=3).values()} == {3}
    for seed in (1.5, -1, "a"):
        with pytest.raises(zoo.DataError, match="seed must be"):
            draw(1, seed=seed)
        with pytest.raises(zoo.DataError, match="seed must be"):
            result.posterior(seed=seed)
