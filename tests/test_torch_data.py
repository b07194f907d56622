"""PyTorch's datasets and loaders."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import zoo
from tests.problems import bars, brief, curved
from zoo.core import stream

X, Y = (torch.tensor(own).float() for own in curved(200))
PAIRS, LINE = TensorDataset(X, Y), zoo.BNN(hidden=(8,))


class Made(Dataset):
    def __init__(self, count, make):
        self.count, self.make, self.reads = count, make, Counter()

    def __len__(self):
        return self.count

    def __getitem__(self, at):
        self.reads[at] += 1
        return self.make(at)


class Flowing(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.fixture
def large(monkeypatch):
    """Any dataset of over forty rows is too large to hold."""
    monkeypatch.setattr(stream, "SAMPLE_CELLS", 10)
    monkeypatch.setattr(stream, "FEWEST_SAMPLE_ROWS", 40)


@pytest.fixture(scope="module")
def fitted():
    return brief(LINE, "mean-field", X, Y, batch_size=16)


@pytest.mark.parametrize(
    "data",
    [
        PAIRS,
        DataLoader(PAIRS, 16, shuffle=True, drop_last=True),
        Flowing(),
        DataLoader(Flowing(), 7),
    ],
    ids=["dataset", "loader", "iterable", "iterable-loader"],
)
def test_a_dataset_gives_the_fit_and_the_scores_of_its_arrays(data, fitted):
    result = brief(LINE, "mean-field", data, batch_size=16)
    np.testing.assert_array_equal(result.predict(X).mean, fitted.predict(X).mean)
    assert result.evaluate(data) == pytest.approx(fitted.evaluate(X, Y))
    assert str(result.diagnose(data)) == str(fitted.diagnose(X, Y))


def test_predictions_from_a_file_are_in_order_and_a_shuffling_loader_is_refused(fitted, large):
    expected = fitted.predict(X)
    for data in (PAIRS, DataLoader(TensorDataset(X), 7, drop_last=True)):
        found = fitted.predict(data)
        assert not torch.is_tensor(found._predictive._rows.x)
        np.testing.assert_allclose(found.to_frame(), expected.to_frame(), rtol=1e-5)
    np.testing.assert_allclose(found.log_prob(Y), expected.log_prob(Y), rtol=1e-5)
    chosen = [own.most_informative(3, diverse=True).tolist() for own in (found, expected)]
    assert chosen[0] == chosen[1]
    assert fitted.evaluate(PAIRS) == pytest.approx(fitted.evaluate(X, Y))
    with pytest.raises(zoo.DataError, match="shuffles"):
        fitted.predict(DataLoader(PAIRS, 7, shuffle=True))


def test_a_loader_gives_its_batch_size_and_only_its_samplers_rows():
    data = Made(200, PAIRS.__getitem__)
    result = brief(LINE, "map", DataLoader(data, 9, sampler=SubsetRandomSampler(range(50, 120))))
    assert set(data.reads) == set(range(50, 120)) and result.settings["batch_size"] == 9


@pytest.mark.slow
def test_transforms_run_afresh_in_each_pass():
    """Fresh noise of equal variance halves the slope. One reading of ten rows misses that."""
    x = np.tile([-1.0, 1.0], 5)
    data = Made(10, lambda at: ([x[at] + random.gauss(0, 1)], x[at] * 1.5))
    recipe = zoo.BNN(hidden=(), likelihood="normal", prior_scale=100)
    fits = [brief(recipe, "map", data, steps=400, lr=0.02, seed=seed) for seed in (0, 1, 0)]
    slopes = [np.diff(own.predict([[0.0], [1.0]]).mean)[0] for own in fits]
    np.testing.assert_allclose(slopes, 0.75, atol=0.08)
    assert slopes[0] == slopes[2]


def test_a_large_dataset_trains_on_every_row_that_has_an_outcome(large):
    labels = np.where(Y.median() < Y, "high", "low").astype(object)
    labels[[3, 150]], labels[199] = None, "rare"
    data = Made(200, lambda at: (X[at], labels[at]))
    with pytest.warns(zoo.Notice, match="Left out 2 of 200"):
        result = brief(LINE, "map", data, steps=100, batch_size=32, validation=0.1, lr=0.05)
    assert result.model.layout.rows == 198 and len(result._record.data) < 60
    assert [*result.predict(X).classes] == ["high", "low", "rare"]
    reads = np.array([data.reads[at] for at in range(200)])
    assert reads[[3, 150]].max() <= 3 and np.delete(reads, [3, 150]).min() >= 6
    assert result.evaluate(data)["accuracy"] > 0.85


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_workers_do_the_reading(large):
    def example(at):
        assert torch.utils.data.get_worker_info() is not None
        return PAIRS[at]

    loader = DataLoader(Made(200, example), 50, num_workers=1)
    found, expected = brief(LINE, "map", loader), brief(LINE, "map", PAIRS, batch_size=50)
    np.testing.assert_allclose(found.predict(loader).mean, expected.predict(X).mean, rtol=1e-3)


@pytest.mark.slow
def test_a_checkpoint_resumes_on_a_changing_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.inference.checkpoint.LEAST_WAIT", 0)

    def run(stop_at=None, **options):
        def example(at):
            if data.reads.total() == stop_at:
                raise OSError
            return X[at] + np.random.normal(0, 0.1), Y[at]

        data = Made(200, example)
        return brief(LINE, "map", data, steps=150, batch_size=10, **options).history["loss"], data

    with pytest.raises(OSError):
        run(1600, checkpoint=tmp_path / "state")
    (resumed, data), (whole, _) = run(checkpoint=tmp_path / "state"), run()
    np.testing.assert_array_equal(resumed, whole)
    assert data.reads.total() < 1000


def test_pillow_images_and_dicts_of_columns():
    images, labels = bars(40)
    pictures = Made(40, lambda at: (Image.fromarray(images[at]), labels[at]))
    assert brief(zoo.BNN(), "auto", pictures, steps=2).schema.inputs.shape == (1, 8, 8)
    assert brief(zoo.VAE(hidden=(4,)), "map", pictures, steps=2).generate(1).shape == (1, 8, 8)
    rows = Made(40, lambda at: {"size": float(X[at, 0]), "kind": labels[at], "cost": float(Y[at])})
    result = brief(LINE, "map", rows, target="cost", steps=2)
    assert result.schema.inputs.names == ["size", "kind"] and "rmse" in result.evaluate(rows)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TensorDataset(X), "no outcome"),
        (TensorDataset(X, X, Y), "3 parts"),
        (TensorDataset(X[:0], Y[:0]), "no examples"),
        (Made(99, lambda at: (torch.ones(2 + at % 2), 1.0)), "cannot be stacked"),
        (Made(99, lambda at: (torch.ones(2 + at // 64), 1.0)), r"shape \(2,\), and others \(3,\)"),
        (Made(99, lambda at: ((X[at], X[at]), 1.0)), "belong in a dict"),
        (DataLoader(PAIRS, 8, sampler=WeightedRandomSampler([1] * 200, 200)), "repeats examples"),
        (DataLoader(PAIRS, None), "batch_size"),
    ],
)
def test_a_dataset_that_would_be_misread_is_refused(data, message):
    with pytest.raises(zoo.DataError, match=message):
        brief(LINE, "map", data)


def test_held_out_rows_may_be_a_dataset_and_y_may_not_go_beside_one():
    network = zoo.BNN(network=nn.Linear(2, 1))
    result = brief(network, "map", PAIRS, validation=TensorDataset(X[:50] + 0.1, Y[:50]))
    assert result.settings["validation"] == 0.25
    with pytest.raises(zoo.DataError, match="Leave y out"):
        brief(LINE, "map", PAIRS, Y)
