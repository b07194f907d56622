"""The default fit of a table: folds, stopping, and what may interrupt it."""

import warnings
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch

import zoo
from tests.problems import curved, fit, line
from tests.training.test_checkpoint import X, Y, assert_same, count_steps, interrupt
from zoo.data.batch import Batch
from zoo.inference.holdout import hold_out, split
from zoo.inference.step import orthogonalised
from zoo.models.bnn.gated import Features, Gated


def batch(x, y):
    return Batch(torch.tensor(x).float(), torch.tensor(y).float()[:, None])


def test_each_member_holds_out_another_even_share_of_the_outcomes():
    rows = batch(*line(400))
    cuts = hold_out(rows, 50, 8, seed=0)
    assert sorted(torch.cat([held for _, held in cuts]).tolist()) == list(range(400))
    for trained, held in cuts:
        assert sorted([*trained.tolist(), *held.tolist()]) == list(range(400))
        assert abs((rows.y[held] > rows.y.median()).sum() - 25) <= 2


def test_copies_of_a_row_share_a_fold_and_are_scored_once():
    x, y = line(40)
    source = np.random.default_rng(0).permutation(np.repeat(np.arange(40), 5))
    cuts = hold_out(batch(x[source], y[source]), 25, 8, seed=0)
    for trained, held in cuts:
        assert len(held) == len({*source[held]}) == 5 and len(trained) == 175
        assert not {*source[trained]} & {*source[held]}
    assert not any({*source[a]} & {*source[b]} for (_, a), (_, b) in combinations(cuts, 2))


def test_folds_with_no_size_share_all_rows_and_keep_each_group_whole():
    groups = np.random.default_rng(0).integers(13, size=200)
    folds = np.stack(split(groups, 5, seed=0))
    assert (folds.sum(0) == 1).all()
    assert sorted(len({*groups[held]}) for held in folds) == [2, 2, 3, 3, 3]


def test_rows_that_are_equal_by_chance_are_no_copies():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(400, 2))
    rows = batch(x, x[:, 0] ^ (rng.random(400) < 0.1))
    assert all(len(held) == 50 for _, held in hold_out(rows, 50, 8, seed=0))


@pytest.mark.parametrize("shape", [(12, 7), (7, 7), (7, 40)])
@pytest.mark.parametrize("size", [1e-9, 1.0, 1e6])
def test_muon_keeps_the_singular_vectors_and_evens_out_the_values(shape, size):
    left, _, right = torch.linalg.svd(torch.randn(2, *shape), full_matrices=False)
    result = orthogonalised(size * left * torch.logspace(0, -1.3, 7) @ right)
    values = left.mT @ result @ right.mT
    diagonal = values.diagonal(0, 1, 2)
    assert torch.allclose(values, diagonal.diag_embed(), atol=1e-4)
    assert diagonal.min() > 0.6 and diagonal.max() < 1.3
    assert not orthogonalised(0 * result).any()


def test_scores_are_uncorrelated_and_chance_correlations_are_left_alone():
    torch.manual_seed(0)
    x = torch.randn(4000, 3) @ torch.tensor([[1.0, 0.8, 0], [0, 0.6, 0], [0, 0, 5]])
    (features := Features(3, range(3), 0)).start_from(x)
    assert torch.allclose(features(x, None).T.cov(), 4 * torch.eye(3), atol=0.2)
    (features := Features(50, range(50), 0)).start_from(torch.randn(60, 50))
    assert torch.linalg.cond(features.whiten) < 2


@pytest.mark.slow
def test_a_noisy_table_stops_soon_and_a_clean_one_goes_on():
    x, y = curved(300)
    noisy = fit(zoo.BNN(), "auto", x, y + 30 * np.random.default_rng(1).normal(size=300))
    clean = fit(zoo.BNN(), "auto", x, x[:, 0] * x[:, 1])
    assert noisy.settings["members"] == 8
    assert noisy.settings["steps"] < 300 < clean.settings["steps"]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["a fixed noise", "large counts", "a shifted output"])
def test_a_start_that_scores_terribly_still_learns(start, monkeypatch):
    x, y = line(300, noise=0.1)
    truth, recipe = 2 * x[:, 0], zoo.BNN(noise=0.1)
    if start == "large counts":
        truth, recipe = np.exp(6 + x[:, 0]), zoo.BNN(likelihood="poisson")
        y = np.random.default_rng(0).poisson(truth)
    if start == "a shifted output":
        usual, recipe = Gated.forward, zoo.BNN(noise="shared")
        monkeypatch.setattr(Gated, "forward", lambda *given: usual(*given) + 3)
    error = fit(recipe, "auto", x, y).predict(x).mean - truth
    assert np.sqrt(np.mean(error**2)) < 0.06 * truth.std()


@pytest.mark.slow
def test_given_options_keep_their_meaning():
    given = {"steps": 37, "members": 3, "batch_size": 20, "lr": 0.003, "kl_weight": 0.5}
    result = fit(zoo.BNN(prior_scale=2), "mean-field", X, Y, validation=0.2, **given)
    assert given.items() <= result.settings.items()
    assert (result.settings["prior_scale"], result.settings["validation"]) == (2, 0.2)
    assert len(result.history["loss"]) == 37


@pytest.mark.slow
def test_ctrl_c_keeps_the_best_so_far_and_the_checkpoint_goes_on(tmp_path, monkeypatch):
    options = {"members": 2, "steps": 120}
    whole, path = fit(zoo.BNN(), "auto", X, Y, **options), tmp_path / "run"
    interrupt(monkeypatch, 75)
    with pytest.warns(zoo.Notice, match="interrupted after 70 steps"):
        cut = fit(zoo.BNN(), "auto", X, Y, checkpoint=path, **options)
    assert cut.evaluate(X, Y)["rmse"] < Y.std() / 2
    taken = count_steps(monkeypatch)
    assert_same(fit(zoo.BNN(), "auto", X, Y, checkpoint=path, **options), whole)
    assert sum(taken) == 50


def test_without_torchscript_the_fit_is_the_same_and_says_nothing(monkeypatch):
    usual = fit(zoo.BNN(), "auto", X, Y, steps=30)
    monkeypatch.setattr("zoo.compile.backends._recent", {})
    monkeypatch.delattr(torch.jit, "trace")
    monkeypatch.delattr(torch.jit, "optimized_execution")
    with warnings.catch_warnings(action="error"):
        without = fit(zoo.BNN(), "auto", X, Y, steps=30)
    np.testing.assert_allclose(without.predict(X).mean, usual.predict(X).mean, rtol=1e-4)


@pytest.mark.slow
def test_one_row_gets_the_answer_that_it_has_among_many_and_follows_an_edit():
    table = pd.DataFrame(X, columns=["a", "b"])
    result = fit(zoo.BNN(process=False), "auto", table, Y, steps=20)
    among = result.predict(table).to_frame()
    for row in (table[7:8], table[7:8][["b", "a"]], X[7]):
        np.testing.assert_allclose(result.predict(row).to_frame(), among[7:8], rtol=1e-3)
    with torch.no_grad():
        for parameter in result.guide.parameters():
            parameter.mul_(0.5)
    assert abs(result.predict(X[7]).mean[0] - among["mean"][7]) > 0.01
