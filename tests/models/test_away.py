"""The default network away from its rows, on small tables, and where an input is missing."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.linear_model import BayesianRidge

import zoo
from tests.problems import brief, fit
from zoo.core.missing_inputs import factors_of, filled, normals_for
from zoo.data.batch import Batch
from zoo.models.bnn.process import Process, matern

pytestmark = pytest.mark.filterwarnings("ignore::zoo.Notice")


def clusters(rows, noise):
    rng = np.random.default_rng(1)
    x = rng.choice([-1, 1], rows) * rng.uniform(1, 2.5, rows)
    return x[:, None], np.sin(1.5 * x) + noise * rng.normal(size=rows)


def covered(prediction, y):
    low, high = prediction.interval(0.9)
    return np.mean((low < y) & (y < high))


def test_the_sparse_process_is_the_exact_one_where_its_points_suffice():
    x, y = (torch.tensor(values).float() for values in clusters(300, 0.2))
    process, ones = Process(1, 300, 1, 1), torch.ones(300)
    process.fit_kernel(x, y[:, None], ones)
    process.place(x)
    process.condition(process.features(x)[0], y[:, None], ones)
    new = torch.linspace(-2.3, 2.3, 9)[:, None]
    amplitude, slope, noise, rate = process.scales
    z = (torch.cat([x, new]) - process.centre) / process.unit
    place, line = 3 * (z / 3).asinh() * rate * process.relevance, z * slope * process.relevance
    kernel = amplitude**2 * matern(place, place) + line @ line.T + 1
    cross = kernel[300:, :300]
    gain = cross @ torch.linalg.inv(kernel[:300, :300] + (noise**2 + 1e-4) * torch.eye(300))
    found = process.marginals(new)
    assert noise == pytest.approx(0.2, rel=0.15)
    assert found.mean[:, 0].numpy() == pytest.approx(gain @ y.double(), abs=0.02)
    variance = (kernel[300:, 300:] - gain @ cross.T).diag()
    assert found.variance.numpy() == pytest.approx(variance, rel=0.1)
    assert torch.cdist(process.inducing, place[:300]).min() > 0


@pytest.mark.parametrize("guide", ["dropout", "map", "mean-field", "laplace-approximation"])
def test_under_any_guide_the_spread_grows_with_distance(guide):
    result = brief(zoo.BNN(), guide, *clusters(60, 0.1), steps=5)
    among, near, far = result.predict(np.array([[1.7], [4.0], [12.0]])).epistemic_std
    assert result.settings["process"] and among < near < far and far > 1.5
    many = result.predict(np.linspace(4, 12, 50)[:, None])
    assert many.epistemic_std[[0, -1]] == pytest.approx([near, far], rel=1e-3)


@pytest.fixture(scope="module")
def sine():
    return fit(zoo.BNN(), "auto", *clusters(240, 0.3))


@pytest.mark.slow
def test_a_gap_is_put_down_to_ignorance_and_not_to_noise(sine):
    grid = np.linspace(-0.7, 0.7, 15)
    inside, among = sine.predict(grid[:, None]), sine.predict(np.array([[-1.7], [1.7]]))
    assert inside.aleatoric_std.mean() < 0.45
    assert inside.epistemic_std.mean() > 3 * among.epistemic_std.mean()
    low, high = np.quantile(inside.functions, [0.05, 0.95], axis=0)
    assert ((low < np.sin(1.5 * grid)) & (np.sin(1.5 * grid) < high)).all()


@pytest.mark.slow
def test_the_spread_shrinks_only_where_rows_arrive(sine):
    x, places = np.linspace(3, 4, 60), np.array([[3.5], [-3.5]])
    more = sine.update(x[:, None], np.sin(1.5 * x) + 0.3 * np.random.default_rng(0).normal(size=60))
    there, elsewhere = more.predict(places).epistemic_std / sine.predict(places).epistemic_std
    assert there < 0.3 and elsewhere > 0.6


@pytest.mark.slow
def test_the_pyro_program_says_the_same_as_predict(sine):
    weights = sine.guide.median()
    x = torch.as_tensor(sine.schema.inputs.features(np.array([[1.7], [4.0]])))
    runs = [sine.model.decode(weights, Batch.of_inputs(x)).f for _ in range(100)]
    spread = sine.model.likelihood(torch.stack(runs)).mean.std(0)[:, 0]
    assert spread[0] < 0.2
    assert spread[1] == pytest.approx(sine.predict(np.array([[4.0]])).epistemic_std[0], rel=0.4)


@pytest.mark.slow
def test_a_curve_that_ends_where_it_began_may_go_on_rising():
    rng = np.random.default_rng(1)
    x = rng.uniform(-2, 2, (300, 1))
    result = fit(zoo.BNN(), "auto", x, x[:, 0] ** 2 + 0.2 * rng.normal(size=300))
    assert covered(result.predict(np.array([[-2.7], [2.7]])), 2.7**2) == 1


@pytest.mark.slow
def test_a_corner_of_two_familiar_inputs_is_not_taken_for_known():
    rng = np.random.default_rng(1)
    x = rng.uniform(-2, 2, (600, 2))
    x, new = x[(x[:, 0] < 0) | (x[:, 1] > 0)], rng.uniform(1, 2, (100, 2)) * [1, -1]
    result = fit(zoo.BNN(), "auto", x, x.prod(1) + 0.1 * rng.normal(size=len(x)))
    assert covered(result.predict(new), new.prod(1)) > 0.8


@pytest.mark.slow
def test_classes_lose_their_confidence_far_from_the_data():
    x = np.random.default_rng(0).normal(size=(200, 2))
    result, ring = fit(zoo.BNN(), "auto", x, x.sum(1) > 0), np.array([[1, 1], [-1, -1], [1, 0]])
    near, far = (result.predict(radius * ring).probs.max(1) for radius in (1.0, 30.0))
    assert near.min() > 0.95 and far.max() < 0.8


@pytest.mark.slow
def test_a_wide_linear_table_is_predicted_as_well_as_by_bayesian_ridge():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(560, 40))
    y = x @ rng.normal(size=40) / 3 + rng.normal(size=560)
    found = fit(zoo.BNN(), "auto", x[:60], y[:60]).predict(x[60:])
    mean, std = BayesianRidge().fit(x[:60], y[:60]).predict(x[60:], return_std=True)
    assert np.abs(found.mean - y[60:]).mean() < 1.08 * np.abs(mean - y[60:]).mean()
    assert found.log_prob(y[60:]).mean() > stats.norm.logpdf(y[60:], mean, std).mean() - 0.1


def awkward(case):
    x, y = clusters(24, 0.1)
    table = pd.DataFrame({"x": x[:, 0], "y": y, "other": np.exp(y), "sign": y > 0})
    tables = {
        "three rows": table[:3],
        "two distinct rows": table.iloc[[0, 1] * 6],
        "several outcomes": table.assign(other=table.other.mask(table.index < 5)),
        "ordered classes": table.assign(y=pd.cut(y, 3, labels=[*"abc"])),
        "a weight and a group": table.assign(shop=[*"abcdef"] * 4),
    }
    options = {
        "several outcomes": {"target": ["y", "sign", "other"]},
        "a weight and a group": {"sample_weight": "other", "group": "shop"},
    }
    return tables[case], {"target": "y"} | options.get(case, {})


@pytest.mark.parametrize(
    "case",
    [
        "three rows",
        "two distinct rows",
        "several outcomes",
        "ordered classes",
        "a weight and a group",
    ],
)
def test_the_process_takes_any_table_and_is_saved(case, tmp_path):
    table, options = awkward(case)
    result = fit(zoo.BNN(), "auto", table, steps=2, members=2, **options)
    result.save(tmp_path / "fit.zoo")
    found, loaded = (each.predict(table) for each in (result, zoo.load(tmp_path / "fit.zoo")))
    assert result.model.has_paths and np.isfinite(found.log_prob(table)).all()
    assert (found.log_prob(table) == loaded.log_prob(table)).all()


def test_the_prior_knows_nothing_of_the_outcomes():
    x, y = clusters(40, 0.1)
    same, opposite = (fit(zoo.BNN(), "prior", x, values).predict(x).mean for values in (y, y[::-1]))
    assert same == pytest.approx(opposite, abs=1e-3)


def test_a_sampler_and_images_refuse_a_process():
    with pytest.raises(zoo.DataError, match="sampler"):
        fit(zoo.BNN(process=True), "nuts", *clusters(20, 0.1))
    with pytest.raises(zoo.DataError, match="needs a table"):
        brief(zoo.BNN(process=True), "auto", np.random.default_rng(0).random((8, 8, 8)), range(8))


def test_an_unknown_number_has_its_normal_conditional():
    x = torch.randn(2000, 3) @ torch.tensor([[1.0, 0.8, 0], [0, 0.6, 0], [0, 0, 5]])
    factors = torch.tensor(factors_of(x), dtype=torch.float64)
    row = Batch(torch.tensor([[1.0, 0, 0]]), x[:1], unknown=torch.tensor([[False, True, True]]))
    drawn = torch.cat([filled(factors, row, each).x for each in normals_for(factors, 40, 0)])
    assert drawn.mean(0).numpy() == pytest.approx([1, 0.8, 0], abs=0.3)
    assert drawn[:, 1].mean() == pytest.approx(0.8, abs=0.05)
    assert drawn.std(0, correction=0).numpy() == pytest.approx([0, 0.6, 5], rel=0.08, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "guide"),
    [(zoo.BNN(), "auto"), (zoo.BNN(hidden=()), "map"), (zoo.DeepGP(), "auto")],
    ids=["network", "point", "exact GP"],
)
def test_an_input_that_training_never_lacked_is_integrated_over(recipe, guide):
    rng = np.random.default_rng(0)
    a, noise = rng.normal(size=(2, 600))
    table = pd.DataFrame({"a": a, "b": 0.8 * a + 0.6 * rng.normal(size=600)})
    table["y"] = 2 * table.a + table.b + 0.2 * noise
    result, new = fit(recipe, guide, table[:200], target="y"), table[200:].assign(a=np.nan)
    found = result.predict(new)
    assert 0.84 < covered(found, new.y) < 0.96
    # Given b, a has a deviation of 0.6. Filling in its mean alone would miss by 2.
    assert np.sqrt(np.mean((found.mean - new.y) ** 2)) < 1.35
    assert result.evaluate(new)["rmse"] < 1.35
    beside = result.predict(pd.concat([table[:3], new[:3]])).std
    assert beside == pytest.approx([*result.predict(table[:3]).std, *found.std[:3]], rel=1e-3)


@pytest.mark.slow
def test_on_a_clean_table_the_process_leaves_ordinary_rows_their_accuracy():
    x = np.random.default_rng(0).uniform(-1, 1, (2500, 4))
    y = np.abs(x).sum(1)
    result = fit(zoo.BNN(likelihood="normal"), "auto", x[:2000], y[:2000], steps=400)
    among = result.predict(x[2000:])
    far = result.predict(np.full((1, 4), 3.0))
    assert far.epistemic_std[0] > 20 * among.std.mean()
    for member in result._record.members:
        member.model.process.active.fill_(False)
    alone = result.predict(x[2000:])
    joined, plain = (np.std(each.mean - y[2000:]) for each in (among, alone))
    assert joined < 1.07 * plain
