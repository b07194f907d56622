"""Rows that are informative together."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import zoo
from tests.problems import animals, brief, curved, fit
from zoo.predictive import selection
from zoo.predictive.selection import greedy, informative_together, shortlist


def clusters(sizes, spreads):
    """The draws (200, rows) of clusters that move independently, and each row's cluster."""
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    return (np.random.default_rng(0).normal(size=(200, len(sizes))) * spreads)[:, cluster], cluster


def choose(n, *outcomes):
    draws = torch.as_tensor(np.stack(outcomes, 2))
    return informative_together(n, [own.std(0) for own in outcomes], [], lambda at: draws[:, at])


def test_each_choice_leaves_the_least_variance_under_the_exact_posterior():
    rng = np.random.default_rng(0)
    root, weights, noise = rng.normal(size=(30, 12)), rng.uniform(1, 5, 30), 3.0
    prior = root @ root.T

    def left(rows):
        seen = prior[np.ix_(rows, rows)] + noise * np.eye(len(rows))
        return weights @ np.diag(prior - prior[:, rows] @ np.linalg.solve(seen, prior[rows]))

    exact = []
    for _ in range(10):
        exact.append(min(set(range(30)) - set(exact), key=lambda row: left([*exact, row])))
    assert greedy(torch.tensor(prior), torch.tensor(weights), noise, 10) == exact


def test_a_shortlist_stands_for_the_doubt_of_every_part_of_the_pool():
    doubt = np.repeat([1e4, 10.0, 1.0], [5, 5000, 50_000])
    rows, stands_for = shortlist(doubt, 2000)
    assert len(set(rows)) == 2000 and list(rows[:5]) == [0, 1, 2, 3, 4]
    for level in (1e4, 10.0, 1.0):  # About 1,000 rows from each large part: a 3% error.
        assert stands_for[doubt[rows] == level].sum() == pytest.approx((doubt == level).sum(), 0.1)


@pytest.mark.parametrize("size", [10, 10_000])
def test_a_batch_covers_the_doubtful_clusters_and_skips_the_settled_one(size):
    draws, cluster = clusters([size] * 5, [1.3, 1, 0.01, 1, 1])
    chosen = cluster[choose(4, draws)]
    assert chosen[0] == 0 and sorted(chosen) == [0, 1, 3, 4]


def test_a_row_that_speaks_for_many_comes_before_a_more_doubtful_loner():
    draws, cluster = clusters([1, 50], [2, 1])
    assert cluster[choose(1, draws)] == [1]


def test_a_wild_row_does_not_make_the_rest_alike():
    draws, cluster = clusters([1, 20, 20, 20], [1e3, 1.3, 1, 1])
    chosen = cluster[choose(4, draws)]
    assert chosen[0] == 0 and chosen[1] == 1 and len(set(chosen)) == 4


def test_outcomes_count_equally_whatever_their_units():
    (first, cluster), (second, _) = clusters([9] * 3, [1, 0, 0]), clusters([9] * 3, [0, 0, 1e-6])
    assert sorted(cluster[choose(2, first, second)]) == [0, 2]


def test_classes_are_chosen_where_the_label_could_change():
    moves, cluster = clusters([10] * 3, [0.02, 0.005, 0.02])
    p = np.array([0.9, 0.52, 0.2])[cluster] + moves
    draws = torch.as_tensor(np.stack([p, 1 - p], 2))
    chosen = informative_together(1, [], [draws.mean(0).numpy()], lambda at: draws[:, at])
    assert cluster[chosen] == [1]


@pytest.mark.parametrize("target", ["width", "kind", ["width", "legs"], ["width", "kind"]], ids=str)
def test_copies_of_one_uncertain_row_are_not_all_chosen(target):
    result = brief(zoo.BNN(hidden=(16,)), "dropout", animals(40), target=target, members=2, lr=0.03)
    pool = animals(200, seed=1).drop(columns=target)
    top = pool.iloc[result.predict(pool).most_informative(1)]
    pool = pd.concat([top] * 10 + [pool], ignore_index=True)
    prediction = result.predict(pool)
    copies = (pool == top.iloc[0]).all(axis=1).to_numpy()
    assert copies[prediction.most_informative(10)].all()
    chosen = prediction.most_informative(10, diverse=True)
    assert len(set(chosen)) == 10 and copies[chosen].sum() <= 2
    assert (chosen == result.predict(pool).most_informative(10, diverse=True)).all()


def test_a_process_is_asked_on_both_sides_of_its_data_even_when_calibrated():
    x = np.linspace(-1, 1, 60)
    gp = zoo.DeepGP(layers=1, inducing=x[::6], lengthscale=0.7, variance=1, noise=0.1)
    result, pool = brief(gp, "auto", x, np.sin(x), lr=0.05), np.linspace(-3, 4, 71)
    for own in (result, result.calibrate(x + 0.01, np.sin(x) + 0.1 * np.cos(50 * x))):
        low, high = np.sort(pool[own.predict(pool).most_informative(2, diverse=True)])
        assert low < -1 and high > 1


@pytest.mark.slow
@pytest.mark.parametrize("classes", [False, True])
def test_a_user_s_model_is_asked_about_each_unseen_group(classes):
    def model(group, y=None):
        effect = pyro.sample("effect", dist.Normal(0, 1).expand([3]).to_event(1))[group]
        with pyro.plate("rows", len(group)):
            cells = dist.Bernoulli(logits=effect) if classes else dist.Normal(effect, 0.3)
            pyro.sample("y", cells, obs=y)

    data = {"group": np.zeros(30, int), "y": np.ones(30)}
    result, pool = fit(model, "mean-field", data, target="y", steps=300), np.repeat([0, 1, 2], 10)
    assert sorted(pool[result.predict({"group": pool}).most_informative(2, diverse=True)]) == [1, 2]


def test_counts_and_mistakes(monkeypatch):
    x, y = curved(12)
    result = brief(zoo.BNN(hidden=(8,)), "dropout", x, y)
    prediction = result.predict(x)
    for n in (None, 12, 5000):
        assert sorted(prediction.most_informative(n, diverse=True)) == list(range(12))
    assert list(result.predict(x[:1]).most_informative(3, diverse=True)) == [0]
    with pytest.raises(zoo.DataError, match="n must be a positive whole number"):
        prediction.most_informative(0, diverse=True)
    with pytest.raises(zoo.DataError, match="diverse must be True or False"):
        prediction.most_informative(2, diverse="yes")
    with pytest.raises(zoo.DataError, match="draws that differ"):
        result.predict(x, weights="mean").most_informative(2, diverse=True)
    with pytest.raises(zoo.DataError, match="position 1 has no finite spread"):
        choose(1, np.array([[0, np.nan], [1, 1]]))
    monkeypatch.setattr(selection, "_MOST_CHOSEN", 10)
    with pytest.raises(zoo.DataError, match="at most 10, not None"):
        prediction.most_informative(diverse=True)
