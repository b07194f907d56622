"""Saved fits keep their answers, and any other file gives a fit or a `DataError`."""

import copy
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from tests.grid import quick_with
from tests.results.make_fixtures import FOLDER, VARIANTS, answers
from zoo.core.member import MemberSpec
from zoo.models import RECIPES
from zoo.runtime import files as archive

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
VALUES = [None, True, -1, 0, 7, 99_999, 10**12, 1e300, float("nan"), "", "x", [], {}]
VALUES += [[99_999] * 2, [[1]], {"rank": 10**9}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("loader") / "fit.zoo"


@pytest.mark.core
@pytest.mark.parametrize(
    "model", sorted({*RECIPES, *VARIANTS, *(own.stem for own in FOLDER.glob("*.zoo"))})
)
def test_a_fit_saved_earlier_gives_the_answers_that_it_gave_then(model):
    expected = json.loads((FOLDER / f"{model}.json").read_text())
    found = answers(fit := zoo.load(FOLDER / f"{model}.zoo"), expected["rows"], expected.get("y"))
    if "auc" not in expected["answers"] and "brier" in found and fit.model.layout.classes == (2,):
        found["brier"] *= 2  # It was then summed over both classes.
    for name, values in expected["answers"].items():
        np.testing.assert_allclose(found[name], values, rtol=2e-3, atol=2e-3, err_msg=name)


@pytest.mark.parametrize(
    ("model", "option"),
    [
        *((model, {"hidden": [1] * 90_000}) for model in ("bnn", "nuts", "vae")),
        *((model, {"layers": 90_000}) for model in ("deep-gp", "gplvm", "recurrent-gp")),
        ("vae", {"latent": [1] * 90_000}),
        ("vae", {"flow": 90_000}),
        ("deep-gp", {"kernel": ["rbf"] * 90_000}),
    ],
)
def test_very_many_tiny_layers_are_refused_before_any_is_built(path, model, option, monkeypatch):
    stored, tensors = archive.unpack("saved fit", (FOLDER / f"{model}.zoo").read_bytes(), model)
    stored["options"] |= option
    path.write_bytes(archive.pack("saved fit", stored, tensors))
    monkeypatch.setattr(MemberSpec, "build", None)
    with pytest.raises(zoo.DataError, match="declares sizes"):
        zoo.load(path)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 2)):
            yield from places(value[key], (*path, key))


@given(st.data())
@settings(seeded, max_examples=200)
def test_any_cut_or_changed_byte_is_refused_or_harmless(path, data):
    content = bytearray((FOLDER / "bnn.zoo").read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[at:]
    else:
        content[at] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    try:
        loaded = zoo.load(path)
    except zoo.DataError as error:
        assert str(path) in str(error)
    else:  # The header's padding may be any white space.
        weights = zoo.load(FOLDER / "bnn.zoo").posterior(2)
        np.testing.assert_equal(loaded.posterior(2), weights)


@pytest.mark.filterwarnings("ignore")
@quick_with("model", RECIPES, RECIPES.keys() - {"recurrent-gp"})
@given(st.data())
@seeded
def test_any_value_in_the_description_loads_or_is_refused(path, model, data):
    stored, tensors = archive.unpack("saved fit", (FOLDER / f"{model}.zoo").read_bytes(), model)
    sized = ["options", "layout", "guide_options", "members"]
    section = data.draw(st.sampled_from(sized) | st.sampled_from(list(stored)))
    *parents, key = data.draw(st.sampled_from(list(places(stored[section], (section,)))))
    holder = stored
    for parent in parents:
        holder = holder[parent]
    holder[key] = copy.deepcopy(data.draw(st.sampled_from(VALUES)))
    path.write_bytes(archive.pack("saved fit", stored, tensors))
    try:
        loaded = zoo.load(path)
    except zoo.DataError as error:
        assert "allocate" not in str(error)
    else:
        held = sum(tensor.numel() for tensor in tensors.values())
        assert sum(parameter.numel() for parameter in loaded.guide.parameters()) <= held
