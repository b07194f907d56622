"""Mistakes in a user's model or its data, and models that cannot be traced."""

import inspect
import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import zoo
from tests.programs.models import assert_moments, clinics, fit, line, regression, trial

DATA = line(5)


def normal(name="m"):
    return pyro.sample(name, dist.Normal(0.0, 1.0))


def branching(y):
    centre = normal()
    scale = 1.0 if centre > -100 else 2.0
    pyro.sample("y", dist.Normal(centre, scale), obs=y)


def converting(y):
    centre = normal()
    scale = 1.0 + 0 * math.fsum(centre.detach().numpy()[None])
    pyro.sample("y", dist.Normal(centre, scale), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "guide"), [(branching, "mean-field"), (converting, "nuts")])
def test_an_untraceable_model_fits_with_one_notice(model, guide):
    options = {"members": 2} if guide == "nuts" else {}
    with pytest.warns(zoo.Notice) as caught:
        result = fit(model, guide, {"y": [1.0, 2.0, 3.0]}, target="y", **options)
    (notice,) = (str(own.message) for own in caught if "trust" not in str(own.message))
    assert (
        f"test_mistakes.py, line {inspect.getsourcelines(model)[1] + 2})" in notice
        and "torch" in notice
    )
    assert_moments(result.posterior()["m"], 1.5, 0.5, 0.2)
    assert result.predict(draws=200).mean == pytest.approx(1.5, abs=0.15)


def counts(y):
    pyro.sample("count", dist.Poisson(normal().exp()), obs=y)


def short_plate(y):
    centre = normal()
    with pyro.plate("rows", 2):
        pyro.sample("height", dist.Normal(centre, 1.0), obs=y)


def product(x, y):
    pyro.sample(
        "y", dist.Normal(x @ pyro.sample("w", dist.Normal(torch.zeros(3), 1.0)), 1.0), obs=y
    )


def unbounded(y):
    pyro.sample("free", dist.ImproperUniform(dist.constraints.real, (), ()))
    counts(y)


def sometimes(y):
    pyro.sample("y", dist.Normal(normal("extra") if normal() > 0 else 0.0, 1.0), obs=y)


def noisy(y):
    pyro.sample("y", dist.Normal(normal() + torch.randn(()), 1.0), obs=y)


@pytest.mark.filterwarnings("ignore::zoo.Notice")
@pytest.mark.parametrize(
    ("model", "data", "words"),
    [
        (regression, DATA | {"y": DATA["y"][:, None]}, r"'y'.*\(5, 1\).*many times"),
        (regression, DATA | {"y": [1, np.nan, 2, 3, 4]}, r"'y' observes nan at position \[1\]"),
        (regression, DATA | {"x": [1, np.nan, 2, 3, 4]}, r"models.py, line \d+.*missing.*'x'"),
        (regression, {"y": DATA["y"]}, "needs 'x'"),
        (regression, {"x": DATA["x"]}, "not even 'y'.*lacks 'y'"),
        (regression, DATA | {"Y": 1}, "'Y'.*'x', 'y'"),
        (regression, np.ones((5, 2)), "dict of its arguments"),
        (regression, DATA | {"x": ["1", "2", "3", "n.a.", "5"]}, "'x', row 3 has 'n.a.'"),
        (regression, DATA | {"x": pd.date_range("2020", periods=5)}, "'x' holds dates"),
        (clinics, trial(3) | {"clinic": ["a", None, "b"]}, "'clinic', row 1"),
        (counts, {"y": [1, 2, -3]}, r"'count' observes -3.0 at position \[2\].*Poisson"),
        (counts, {"y": [1.5]}, "'count' observes 1.5"),
        (short_plate, {"y": [1.0, 2.0, 3.0]}, r"'height'.*\(3,\).*\(2,\)"),
        (product, {"x": np.ones((4, 2)), "y": np.ones(4)}, r"site 'w'.*line \d+.*x \(4, 2\)"),
        (lambda: pyro.sample("n", dist.Poisson(normal().exp())), {}, "'n' is discrete"),
        (lambda: normal() + normal(), {}, "'m'"),
        (lambda: None, {}, "no continuous latent"),
        (unbounded, {"y": [1]}, "improper.*'free'"),
        (sometimes, {"y": [1.0]}, "'extra' at some values"),
        (noisy, {"y": [1.0]}, "random numbers outside"),
    ],
)
def test_a_mistake_is_named(model, data, words):
    with pytest.raises(zoo.DataError, match=words):
        fit(model, "auto", data)


def test_what_predicting_needs():
    with pytest.raises(zoo.DataError, match="target 'z'"):
        fit(regression, "auto", DATA, target="z")
    with pytest.raises(zoo.DataError, match="`target`"):
        fit(regression, "map", DATA, steps=5).predict(DATA)
    with pytest.raises(zoo.DataError, match="needs 'x'"):
        fit(regression, "map", DATA, target="y", steps=5).predict({})


def test_a_file_is_read_by_its_column_names(tmp_path):
    pd.DataFrame(trial()).iloc[:, ::-1].to_csv(path := tmp_path / "trial.csv", index=False)
    first, second = (fit(clinics, "map", data, steps=5).summary() for data in (path, trial()))
    pd.testing.assert_frame_equal(first, second, atol=1e-4)
