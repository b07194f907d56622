import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import zoo
from zoo.likelihoods import FAMILIES
from zoo.likelihoods.warped import looks_normal

rng = np.random.default_rng(0)
COLUMNS = {
    "skewed": rng.lognormal(0, 1, 2000),
    "two modes": rng.normal(5 * rng.choice([-1, 1], 2000, p=[0.3, 0.7]), 0.3),
    "counts": rng.poisson(1.5, 2000).astype(float),
    "mostly zero": rng.exponential(size=2000) * (rng.random(2000) < 0.3),
    "heaped": np.where(rng.random(2000) < 0.5, rng.integers(5, size=2000), rng.uniform(0, 5, 2000)),
}


def cells(column, f, deviation):
    family = FAMILIES["warped"](1, 0, "per-column")
    family.start_from(torch.tensor(column, dtype=torch.float32)[:, None])
    family.log_noise.data[:] = np.log(deviation)
    return family.requires_grad_(False), family(f.reshape(-1, 1, 1))


@pytest.mark.parametrize("name", COLUMNS)
def test_a_standard_normal_score_reproduces_the_column(name):
    column = COLUMNS[name]
    assert not looks_normal(column)
    drawn = cells(column, torch.randn(20_000), 0.02)[1].sample().numpy().ravel()
    drawn = drawn.round() if name == "counts" else drawn
    assert stats.ks_2samp(drawn, column).statistic < 0.035
    assert name != "two modes" or (np.abs(drawn) < 3).mean() < 0.002


@pytest.mark.parametrize("name", COLUMNS)
def test_density_cdf_and_moments_agree_with_samples(name):
    family, one = cells(COLUMNS[name], torch.tensor(0.4), 0.5)
    drawn = one.sample((100_000,)).ravel()
    assert float(one.mean) == pytest.approx(float(drawn.mean()), abs=0.06 * float(drawn.std()))
    assert float(one.variance) == pytest.approx(float(drawn.var()), rel=0.15)
    at = torch.tensor([[1.5]])
    assert float(family.cdf(one, at)) == pytest.approx(
        float((drawn <= 1.5).float().mean()), abs=0.02
    )
    step = float(family.step)
    grid = torch.arange(round(-20 / step), round(100 / step), dtype=torch.float64) * step
    assert float(one.log_prob(grid[:, None]).exp().sum()) * step == pytest.approx(1, abs=0.003)


def matched(column, guessed=0.0):
    """Scores that are far from standard Normal, and the cells of such scores after matching."""
    family, f = cells(column, torch.zeros(1), 0.2)[0], torch.randn(40_000, 1, 1)
    f = 0.5 + f.where(f < 0, 0.3 * f)
    y = torch.tensor(column, dtype=torch.float32)[:, None]
    family.match_margins(f, y, torch.zeros(len(y), 1, 1) + guessed)
    return family, family(f)


@pytest.mark.parametrize("name", COLUMNS)
def test_matched_margins_reproduce_the_column_and_leave_a_density(name):
    family, many = matched(COLUMNS[name])
    drawn = many.sample().numpy().ravel()
    drawn = drawn.round() if name == "counts" else drawn
    assert stats.ks_2samp(drawn, COLUMNS[name]).statistic < 0.015
    assert (family.scores.diff() > 0).all()
    step, one = float(family.step), family(torch.full((1, 1, 1), 0.4))
    grid = torch.arange(round(-20 / step), round(100 / step), dtype=torch.float64) * step
    assert float(one.log_prob(grid[:, None]).exp().sum()) * step == pytest.approx(1, abs=0.003)


def test_gaps_count_where_the_model_puts_them():
    """A third of the rows are gaps, all thought to lie above the others' 99th percentile."""
    seen = COLUMNS["skewed"]
    family, many = matched(np.append(seen, np.full(1000, np.nan)), 2.8)
    assert float((many.sample() < np.median(seen)).float().mean()) == pytest.approx(1 / 3, abs=0.01)
    assert (family.scores.diff() > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("guide", ["mean-field", "laplace-approximation"])
def test_a_fits_samples_have_each_columns_distribution_however_short_it_was(guide):
    table = pd.DataFrame(COLUMNS)
    fit = zoo.fit(zoo.VAE(hidden=(8,)), guide, table, steps=20, validation=0, progress=False)
    drawn = fit.generate(20_000, seed=0)
    assert max(stats.ks_2samp(drawn[name], table[name]).statistic for name in table) < 0.025


def test_a_far_value_has_a_finite_low_density():
    one = cells(COLUMNS["skewed"], torch.tensor(0.0), 0.5)[1]
    scores = one.log_prob(torch.tensor([[1.0], [100.0], [1e7]])).ravel()
    assert scores.isfinite().all() and (scores.diff() < 0).all()


@pytest.mark.parametrize("rows", [30, 300, 30_000])
def test_a_normal_column_is_left_normal(rows):
    assert looks_normal(1e9 + np.random.default_rng(1).normal(size=rows))
