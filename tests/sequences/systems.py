"""Sequences with known dynamics, and small fits to them."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import zoo

NOISE = 0.2
SMALL = zoo.RecurrentGP(layers=1, lags=2, latent=1, inducing=6, horizon=6)


def linear(steps, seed=0):
    """xₜ = 1.2 xₜ₋₁ − 0.5 xₜ₋₂ + 0.6 uₜ and y = 10 + x + N(0, NOISE²). Also gives 10 + x."""
    rng = np.random.default_rng(seed)
    u = np.repeat(rng.normal(size=steps), 3)[:steps]
    truth = 10 + lfilter([0.6], [1, -1.2, 0.5], u)
    return pd.DataFrame({"u": u, "y": truth + rng.normal(0, NOISE, steps)}), truth


def fit(data, y=None, model=SMALL, guide="auto", **options):
    quick = {"steps": 2, "members": 1, "compile": False, "progress": False, "validation": 0}
    return zoo.fit(model, guide, data, y, **quick | options)
