"""No GPU is needed: torch's meta device also refuses a tensor that was left on the CPU."""

import warnings

import pyro
import pytest
import torch

import guides
import zoo
from tests.problems import animals, bars, brief
from tests.results.make_fixtures import small
from zoo.compile import noise
from zoo.models import RECIPES
from zoo.runtime.isolation import isolated
from zoo.training import devices
from zoo.training.gradient import Gradient, flatten

META = torch.device("meta")


def step_elsewhere(result):
    record = result._record
    rows = record.members[0].model.as_rows(record.data)[:8].to(META)
    with pyro.validation_enabled(False), isolated(0), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*meta parameter")  # it has no values to copy into
        twin = devices.twin(record.spec, record.members[0], META)
        gradient = Gradient(twin, rows)
        hyperparameters = rows.y.new_ones(2 + len(twin.hyperparameters()))
        vectors = next(noise.windows(gradient.noise_sizes, 1, None, META))
        _, slope = gradient.eager(flatten(twin), hyperparameters, *vectors, rows.x, rows.y)
    assert slope.device == META and slope.shape == flatten(record.members[0]).shape


@pytest.mark.parametrize(
    ("model", "guide"), [*((m, "auto") for m in RECIPES), *(("bnn", g) for g in guides.names())]
)
def test_a_step_on_a_table_stays_on_its_device(model, guide):
    recipe = small(model)
    target = None if recipe.is_latent else "length"
    step_elsewhere(brief(recipe, guide, animals(60), target=target, steps=1))


@pytest.mark.parametrize(
    "recipe",
    [zoo.BNN(), zoo.VAE(convolutional=True, latent=(3, 2), flow=1, importance_samples=2)],
    ids=["bnn", "vae"],
)
def test_a_step_on_images_stays_on_its_device(recipe):
    images, labels = bars(20)
    step_elsewhere(brief(recipe, "auto", images, None if recipe.is_latent else labels, steps=1))


@pytest.mark.parametrize(("hidden", "heavy"), [((50, 50), False), ((512, 512), True)])
def test_only_a_heavy_step_would_go_to_a_gpu(hidden, heavy):
    layout = zoo.BNN(hidden=hidden).build(torch.randn(500, 8), torch.randn(500)).layout
    recipe = zoo.BNN(hidden=hidden).settle(layout)
    assert devices.is_heavy(devices.MemberSpec(recipe, layout, None, False), None) == heavy
