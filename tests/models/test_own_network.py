import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import guides
import zoo
from tests.problems import bars, brief, curved, fit
from zoo.core.adopted import BayesianModule


def mlp(inputs=2, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 12), nn.LayerNorm(12), nn.ReLU(), nn.Linear(12, outputs))


def unchanged(module, before):
    return all(torch.equal(value, before[name]) for name, value in module.state_dict().items())


@pytest.mark.slow
@pytest.mark.parametrize("guide", guides.names())
def test_any_guide_trains_a_module_and_the_fit_reloads_with_it(guide, tmp_path):
    x, y = curved()
    result = brief(zoo.BNN(network=mlp()), guide, x, y, steps=120, lr=0.05)
    assert result.evaluate(x, y)["rmse"] < 0.35 * y.std()
    result.save(tmp_path / "fit.zoo")
    for twin in (zoo.load(tmp_path / "fit.zoo", network=mlp()), pickle.loads(pickle.dumps(result))):
        np.testing.assert_array_equal(twin.predict(x[:9]).std, result.predict(x[:9]).std)
    with pytest.raises(zoo.DataError, match="network="):
        zoo.load(tmp_path / "fit.zoo")


@pytest.mark.parametrize("guide", ["mean-field", "dropout"])
def test_a_ten_layer_convolutional_network_is_finite_and_left_unchanged(guide):
    layers = [m for i in range(10) for m in (nn.Conv2d(4 if i else 1, 4, 3, padding=1), nn.ReLU())]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 2))
    before = copy.deepcopy(module.state_dict())
    result = brief(zoo.BNN(network=module), guide, *bars(40), steps=5, batch_size=8)
    assert np.isfinite(result.history["loss"]).all()
    assert unchanged(module, before) and module.training


@pytest.mark.slow
def test_batch_norm_gives_varied_draws_and_prediction_leaves_its_statistics_alone():
    module = nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
    x, y = curved()
    result = fit(zoo.BNN(network=module), "dropout", x, y, steps=300, lr=0.03)
    before = copy.deepcopy(result.model.state_dict())
    prediction = result.predict(x)
    assert prediction.functions.std(0).min() > 0
    assert np.abs(prediction.mean - y).mean() < 0.2 * y.std()
    np.testing.assert_allclose(result.predict(x[:1]).mean, prediction.mean[:1], rtol=1e-5)
    assert unchanged(result.model, before)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.conv = nn.Embedding(10, 6), nn.Conv1d(6, 6, 3, padding=1)
        self.lstm, self.head = nn.LSTM(6, 6, batch_first=True), nn.Linear(6, 1)

    def forward(self, tokens):
        local = self.conv(self.words(tokens).transpose(1, 2)).transpose(1, 2)
        return self.head(self.lstm(local)[0].amax(1))[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("guide", ["mean-field", "dropout"])
def test_tokens_reach_an_embedding_as_they_are(guide):
    tokens = np.random.default_rng(0).integers(10, size=(500, 5))
    has_seven = (tokens == 7).any(1)
    result = fit(
        zoo.BNN(network=Reader()), guide, tokens, has_seven, steps=250, lr=0.03, kl_weight=0.05
    )
    assert result.evaluate(tokens, has_seven)["accuracy"] > 0.95
    with pytest.raises(zoo.DataError, match="Row 0 holds 10"):
        result.predict(np.full((1, 5), 10))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.once, self.twice, self.folded, self.tied = (nn.Linear(4, 4) for _ in range(4))
        self.grouped = nn.Conv1d(2, 2, 1, groups=2)

    def forward(self, x):
        x = self.twice(self.twice(self.once(x)))
        x = self.tied(x) @ self.tied.weight
        x = self.folded(torch.cat([x, x])).view(2, -1, 4).transpose(0, 1)
        return self.grouped(x).sum((1, 2))


def test_only_a_weight_used_once_per_row_gets_noise_per_row():
    assert BayesianModule(Awkward(), torch.zeros(2, 4), None, False)._routed == ["once.weight"]


def test_a_trained_network_keeps_its_body_and_gets_a_bayesian_head():
    module, (x, _) = mlp(), curved()
    with torch.no_grad():
        y = module(torch.tensor(x).float())[:, 0].numpy() + 0.05 * np.random.normal(size=len(x))
    recipe = zoo.BNN(network=module, layers=["3"], pretrained=True)
    result = brief(recipe, "mean-field", x, y, steps=5)
    assert set(result.posterior(2)) == {"3.weight", "3.bias"}
    assert torch.equal(result.model.network.module[0].weight, module[0].weight)
    assert result.evaluate(x, y)["rmse"] < 0.06


def test_layers_without_a_prior_still_train():
    module = mlp()
    result = brief(zoo.BNN(network=module, layers="3"), "mean-field", *curved())
    assert not torch.equal(result.model.network.module[0].weight, module[0].weight)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > -1e9 else -x)


@pytest.mark.slow
def test_a_module_that_cannot_be_traced_trains_in_pyro():
    x, y = curved()
    with pytest.warns(zoo.Notice, match="branches on a tensor"):
        result = brief(zoo.BNN(network=Branching(2, 1)), "map", x, y, steps=200, lr=0.05)
    assert result.evaluate(x, y)["rmse"] < 0.6 * y.std()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": mlp(3)}, r"cannot take rows of shape \(2,\)"),
        ({"network": mlp(2, 5)}, "gives 5 outputs"),
        ({"network": mlp(), "layers": ["head"]}, "no layer 'head'"),
    ],
)
def test_a_module_that_does_not_suit_the_data_is_explained(options, message):
    with pytest.raises(zoo.DataError, match=message):
        brief(zoo.BNN(**options), "map", *curved())


def test_a_final_softmax_is_refused():
    x, y = curved()
    with pytest.raises(zoo.DataError, match="softmax"):
        brief(zoo.BNN(network=nn.Sequential(mlp(2, 2), nn.Softmax(1))), "map", x, y > 108)


@pytest.mark.slow
def test_a_folder_of_class_folders_gets_a_convolutional_network(tmp_path):
    for index, (image, label) in enumerate(zip(*bars(80), strict=True)):
        (tmp_path / label).mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / label / f"{index}.png")
    result = brief(zoo.BNN(), "dropout", tmp_path, steps=120, batch_size=32)
    assert result.posterior(2)["0.weight"].shape[2:] == (1, 3, 3)
    assert result.evaluate(*bars(100, seed=1))["accuracy"] > 0.95


def test_a_final_sigmoid_is_refused():
    x, y = curved()
    with pytest.raises(zoo.DataError, match="sigmoid"):
        brief(zoo.BNN(network=nn.Sequential(mlp(), nn.Sigmoid())), "map", x, y > 108)


def test_members_start_apart_unless_the_network_is_trained():
    def spread(**options):
        recipe = zoo.BNN(network=mlp(), **options)
        result = brief(recipe, "map", *curved(), members=3, steps=1, lr=1e-9)
        return result.posterior(3)["0.weight"].std(0).mean()

    assert spread() > 0.1 and spread(pretrained=True) < 1e-6


def test_a_trained_network_never_gets_rescaled_floats():
    module = nn.Sequential(nn.Conv2d(1, 2, 8), nn.Flatten())
    images, labels = torch.randn(20, 1, 8, 8), np.arange(20) % 2
    recipe = zoo.BNN(network=module, pretrained=True)
    probs = brief(recipe, "map", images, labels, steps=1, lr=1e-9).predict(images).probs
    np.testing.assert_allclose(probs, module(images).softmax(1).detach(), atol=1e-5)
    with pytest.raises(zoo.DataError, match=r"cannot take rows of shape \(8, 8\)"):
        brief(recipe, "map", images[:, 0], labels)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(4, 3, padding_idx=0), nn.Linear(3, 4)
        self.out.weight, self.frozen = self.words.weight, nn.Linear(4, 1).requires_grad_(False)

    def forward(self, x):
        return self.frozen(self.out(self.words(x[:, 0].long())))


def test_ties_frozen_layers_and_padding_are_respected():
    x = np.arange(40.0)[:, None] % 4
    named = brief(zoo.BNN(network=Tied(), layers=["out"]), "map", x, x[:, 0] * 1.5, steps=1)
    assert set(named.posterior(1)) == {"words.weight", "out.bias"}
    result = brief(zoo.BNN(network=Tied()), "mean-field", x, x[:, 0] * 1.5)
    weights = {name: torch.tensor(draws[0]) for name, draws in result.posterior(1).items()}
    assert set(weights) == {"words.weight", "out.bias"}
    network = result.model.network
    padded = network(weights, torch.zeros(1, 1))
    torch.testing.assert_close(padded[0], network.module.frozen(weights["out.bias"]))


class NoGradient(nn.Linear):
    def forward(self, x):
        out = super().forward(x)
        return torch.where(out > 0, out.sqrt(), 0)


def test_a_gradient_that_is_never_finite_is_an_error():
    with pytest.raises(zoo.TrainingError, match="gradient was not finite"):
        brief(zoo.BNN(network=NoGradient(2, 1)), "map", *curved())


@pytest.mark.parametrize(
    ("norm", "pretrained", "orthogonalised"),
    [(nn.BatchNorm2d, False, ("0.weight",)), (nn.BatchNorm2d, True, ()), (nn.Identity, False, ())],
)
def test_only_normalised_kernels_that_start_afresh_take_muons_steps(
    norm, pretrained, orthogonalised
):
    module = nn.Sequential(nn.Conv2d(1, 4, 3), norm(4), nn.Flatten(), nn.Linear(16, 2))
    recipe = zoo.BNN(network=module, pretrained=pretrained)
    model = recipe.build(torch.rand(8, 1, 4, 4), torch.arange(8) % 2)
    assert model.schedule().muon == orthogonalised
    flat = zoo.BNN(network=nn.Sequential(nn.Unflatten(1, (1, 4, 4)), module), pretrained=pretrained)
    model = flat.build(torch.rand(8, 16), torch.arange(8) % 2)
    assert model.schedule().muon == tuple(f"1.{name}" for name in orthogonalised)


def test_batch_norm_keeps_the_variance_that_its_inputs_have_under_dropout():
    module = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 1))
    x = np.random.default_rng(0).normal(size=(1024, 4))
    guide = partial(guides.BernoulliDropout, p=0.5, drop_inputs=True)
    result = fit(zoo.BNN(network=module), guide, x, x.sum(1), steps=5, validation=0)
    kept = result.guide.median()["0.weight"]
    exact = 0.5 * kept.square().sum(1)  # The mean weights would give half of this.
    found = result.model.network.module[1].running_var
    np.testing.assert_allclose(found, exact, rtol=0.2)


def test_a_decoder_may_have_batch_norm():
    decoder = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    rows = np.random.default_rng(0).normal(size=(100, 3))
    recipe = zoo.VAE(latent=2, decoder=decoder, noise="per-column")
    result = fit(recipe, "map", rows, steps=5)
    assert result.model.network.module[1].running_mean.abs().min() > 0
    assert np.isfinite(result.generate(5, seed=0)).all()
