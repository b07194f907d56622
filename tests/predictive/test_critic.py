"""The critic's trees give the density ratio, and samples follow it."""

import numpy as np
import pandas as pd
import pytest

import zoo
from tests.problems import brief


@pytest.fixture(scope="module")
def table():
    """The outcome goes with the parity of an amount, which a smooth decoder cannot see."""
    rng = np.random.default_rng(0)
    amount = rng.integers(12, size=1500)
    odd = np.where(rng.random(1500) < 0.9, amount % 2, 1 - amount % 2)
    size = np.where((amount < 4) & (rng.random(1500) < 0.8), np.nan, rng.normal(size=1500))
    return pd.DataFrame({"amount": amount, "odd": np.array(["no", "yes"])[odd], "size": size})


@pytest.fixture(scope="module")
def fit(table):
    return brief(zoo.VAE(), "map", table, steps=20)


def agreement(rows):
    return ((rows["amount"] % 2 == 1) == (rows["odd"] == "yes")).mean()


@pytest.mark.slow
def test_samples_gain_the_dependence_that_the_networks_missed(table, fit):
    plain = brief(zoo.VAE(critic=False), "map", table, steps=20)
    assert fit.settings["critic"] and not plain.settings["critic"]
    assert agreement(plain.generate(3000, seed=0)) < 0.6
    # The truth is 0.9. Shrunken trees and a finite pool both stop a little short of it.
    assert 0.84 < agreement(fit.generate(3000, seed=0)) < 0.92
    assert agreement(pd.concat(fit.generate(5, seed=seed) for seed in range(12))) > 0.75


def test_rows_with_missing_values_keep_their_share_and_no_sample_repeats(fit):
    rows = fit.generate(3000, seed=1)
    assert (rows["amount"] < 4).mean() == pytest.approx(1 / 3, abs=0.05)
    assert not rows.duplicated().any()


def test_a_saved_fit_keeps_its_critic(fit, tmp_path):
    fit.save(tmp_path / "fit.zoo")
    assert zoo.load(tmp_path / "fit.zoo").generate(9, seed=0).equals(fit.generate(9, seed=0))


def test_the_prior_and_a_linear_model_are_left_as_they_are(table):
    assert not zoo.fit(zoo.VAE(), "prior", table).settings["critic"]
    assert not brief(zoo.VAE(hidden=()), "map", table, steps=2).settings["critic"]
