"""Frozen layers run once, and modules written in the styles of timm and Transformers."""

from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import zoo
from tests.problems import brief
from tests.test_torch_data import Made
from zoo.core import stream
from zoo.core.adopted import BayesianModule
from zoo.data import chunks

ROWS = 300
IMAGES = torch.rand(ROWS, 1, 6, 6, generator=torch.Generator().manual_seed(0))
LABELS = (IMAGES[:, 0, :3].mean((1, 2)) > 0.5).long()


class Counting(nn.Module):
    rows = 0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.norm = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.block, self.fc = nn.Conv2d(4, 4, 3, padding=1), nn.Linear(144, 2)

    def forward(self, x):
        Counting.rows += len(x) * (len(x) > 5)  # Fewer are the examples that size things up.
        x = self.norm(self.stem(x)).clamp(min=0)
        x += self.block(x.clone())
        return self.fc(x.view(x.size(0), -1))


def rows_run(work):
    Counting.rows = 0
    return work(), Counting.rows


def uncut(monkeypatch):
    monkeypatch.setattr(BayesianModule, "frozen_features", lambda self, x, shared=None: x)


@pytest.mark.parametrize("layers", [["fc"], ["block", "fc"]], ids=["head", "block"])
def test_frozen_layers_see_each_row_once_and_change_no_answer(layers, monkeypatch):
    recipe = zoo.BNN(network=Counting(), layers=layers, pretrained=True)

    def train():
        return brief(recipe, "mean-field", IMAGES, LABELS, members=2, validation=0.2)

    result, count = rows_run(train)
    assert count == ROWS
    frame, count = rows_run(lambda: result.predict(IMAGES).to_frame())
    assert count == ROWS == rows_run(lambda: result.evaluate(IMAGES, LABELS))[1]
    uncut(monkeypatch)
    np.testing.assert_allclose(train().predict(IMAGES).to_frame(), frame, atol=1e-4)


@pytest.mark.parametrize(("layers", "guide"), [(["fc"], "mean-field"), (None, "dropout")])
def test_trained_points_before_the_first_random_layer_run_once_for_all_draws(
    layers, guide, monkeypatch
):
    result = brief(zoo.BNN(network=Counting(), layers=layers), guide, IMAGES, LABELS, steps=5)
    found, count = rows_run(lambda: result.predict(IMAGES).mutual_information)
    assert count == ROWS and found.min() > 0
    uncut(monkeypatch)
    np.testing.assert_allclose(result.predict(IMAGES).mutual_information, found, atol=1e-6)


@pytest.mark.parametrize("source", ["dataset", "map"])
@pytest.mark.parametrize("room", [100, 1000])
def test_a_stream_passes_the_backbone_once(source, room, monkeypatch, tmp_path):
    monkeypatch.setattr(stream, "SAMPLE_CELLS", room * 144)
    monkeypatch.setattr(stream, "SAMPLE_ROWS", 44)
    monkeypatch.setattr(chunks, "MOST_CELLS", 10)
    np.save(tmp_path / "x.npy", IMAGES)
    data = (TensorDataset(IMAGES, LABELS),) if source == "dataset" else (tmp_path / "x.npy", LABELS)
    recipe = zoo.BNN(network=Counting(), layers="fc", pretrained=True, prior_scale=100)
    result, count = rows_run(lambda: brief(recipe, "map", *data, steps=150, lr=0.05))
    assert count == ROWS and result.evaluate(IMAGES, LABELS)["accuracy"] > 0.9


def test_whatever_augments_the_inputs_sends_them_through_the_backbone_again():
    noisy = Made(ROWS, lambda at: (IMAGES[at] + 0.01 * torch.randn(1, 6, 6), LABELS[at]))
    for augment, data in (("auto", [noisy]), (True, [IMAGES, LABELS])):
        recipe = zoo.BNN(network=Counting(), layers="fc", pretrained=True, augment=augment)
        Counting.rows = 0
        brief(recipe, "map", *data, steps=20, batch_size=100)
        assert Counting.rows >= 2000


class Peeking(Counting):
    def forward(self, x):
        out = super().forward(x)
        return out if out[0, 0] > 1e6 else -out


class Moody(Counting):
    def forward(self, x):
        return super().forward(x) * (2 if x.max() > 5 else 1)


def test_a_head_is_not_replayed_where_it_could_differ():
    example = torch.zeros(2, 1, 6, 6)
    assert BayesianModule(Peeking(), example, ["fc"], True).frozen_features(IMAGES) is IMAGES
    moody, bright = BayesianModule(Moody(), example, ["fc"], True), 9 * IMAGES
    assert moody.frozen_features(IMAGES) is not IMAGES and moody.frozen_features(bright) is bright


def test_a_frozen_normalisation_keeps_its_statistics():
    module = Counting()
    for layer in (module.stem, module.norm):
        layer.requires_grad_(False)
    result = brief(zoo.BNN(network=module), "map", IMAGES, LABELS, steps=2)
    assert torch.equal(result.model.network.module.norm.running_var, torch.ones(4))


class Encoder(nn.Module):
    """It takes keywords, attends under a mask, ties two layers and returns more than logits."""

    def __init__(self, wrap=lambda logits: OrderedDict(states=None, logits=logits)):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.back = nn.Embedding(9, 8), nn.Linear(8, 9, bias=False)
        self.back.weight, self.wrap = self.words.weight, wrap
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.classifier = nn.Linear(9, 3)

    def forward(self, input_ids, attention_mask=None):
        states = self.layer(self.words(input_ids), src_key_padding_mask=attention_mask == 0)
        kept = attention_mask[..., None] / attention_mask.sum(1)[:, None, None]
        return self.wrap(self.classifier((self.back(states) * kept).sum(1)))


def sentences(rows=240):
    """The label is the greatest of the first two words, modulo three. Words beyond are masked."""
    ids = torch.randint(1, 9, (rows, 4), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([1, 1, 0, 0]).repeat(rows, 1)
    return {"input_ids": ids, "attention_mask": mask}, ids[:, :2].amax(1) % 3


@pytest.mark.slow
def test_an_attention_network_learns_from_dicts_and_reloads(tmp_path):
    inputs, labels = sentences()
    examples = Made(240, lambda at: {k: v[at] for k, v in inputs.items()} | {"labels": labels[at]})
    result = brief(zoo.BNN(network=Encoder()), "mean-field", examples, steps=200, lr=0.03)
    assert result.evaluate(inputs | {"labels": labels})["accuracy"] > 0.9
    assert "back.weight" not in result.posterior(1)
    result.save(tmp_path / "fit.zoo")
    loaded, expected = zoo.load(tmp_path / "fit.zoo", Encoder()), result.predict(examples).probs
    inputs["input_ids"][:, 2:] = 1
    np.testing.assert_allclose(loaded.predict(inputs).probs, expected, atol=1e-5)
    for wrong, message in [
        ({"input_ids": inputs["input_ids"]}, "dict that has"),
        ({k: v[:, :3] for k, v in inputs.items()}, r"must have shape \(4,\)"),
        (inputs | {"input_ids": inputs["input_ids"] / 2}, "not a whole number"),
    ]:
        with pytest.raises(zoo.DataError, match=message):
            result.predict(wrong)


@pytest.mark.parametrize(
    "wrap",
    [lambda f: (f, None), lambda f: SimpleNamespace(logits=f), lambda f: {"out": f}],
    ids=["tuple", "attribute", "dict"],
)
def test_outputs_need_not_be_a_bare_tensor(wrap):
    (inputs, labels), module = sentences(20), Encoder(wrap)
    recipe = zoo.BNN(network=module, layers="classifier", pretrained=True)
    found = brief(recipe, "map", inputs, labels, steps=1, lr=1e-9).predict(inputs).probs
    expected = Encoder(lambda f: f).eval()(**inputs).softmax(1).detach()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_outputs_with_no_logits_are_explained():
    module = Encoder(lambda f: {"states": f, "pooled": f})
    with pytest.raises(zoo.DataError, match="It gives states, pooled"):
        brief(zoo.BNN(network=module), "map", *sentences(20))


def test_whole_numbers_are_classes_if_the_module_has_an_output_for_each():
    x, codes = IMAGES.flatten(1), torch.arange(ROWS) % 5
    result = brief(zoo.BNN(network=nn.Linear(36, 5)), "map", x, codes, steps=1)
    assert result.model.layout.classes == (5,)
    with pytest.warns(zoo.Notice, match="treated as a number"):
        brief(zoo.BNN(network=nn.Linear(36, 1)), "map", x, codes, steps=1)


def test_only_a_small_lone_layer_gets_the_laplace_approximation(monkeypatch):
    def guide(**options):
        recipe = zoo.BNN(network=Counting(), **options)
        return recipe.usual_guide(recipe.build(IMAGES, LABELS).layout)

    assert guide(layers="fc", pretrained=True) == "laplace-approximation"
    assert guide(layers="fc") == guide(layers=["block", "fc"], pretrained=True) == "mean-field"
    monkeypatch.setattr("zoo.models.bnn.recipe._MOST_HEAD_WEIGHTS", 200)
    assert guide(layers="fc", pretrained=True) == "mean-field"


def test_more_rows_of_a_changing_dataset_are_held_as_features_with_their_labels(monkeypatch):
    monkeypatch.setattr(stream, "SAMPLE_ROWS", 44)
    data = Made(ROWS, lambda at: (IMAGES[at] + 0.001 * torch.randn(1, 6, 6), LABELS[at]))
    recipe = zoo.BNN(network=Counting(), layers="fc", pretrained=True, prior_scale=100)
    result = brief(recipe, "map", data, steps=150, lr=0.05, batch_size=32, validation=0.3)
    assert result.settings["validation"] == 0.3
    assert result.evaluate(IMAGES, LABELS)["accuracy"] > 0.85
