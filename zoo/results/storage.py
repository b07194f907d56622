"""A fit as the bytes of one safetensors file. docs/format.md describes it."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from guides.catalogue import CATALOGUE, Choice, GuideLike
from zoo.data import Schema
from zoo.diagnostics import Check
from zoo.errors import DataError
from zoo.inference.isolation import isolated
from zoo.inference.pair import Blueprint
from zoo.models import RECIPES
from zoo.models.program import Layout
from zoo.results.record import Record

FORMAT, VERSION = "pyro-zoo", 1


def dumps(record: Record, include_data: bool) -> bytes:
    blueprint = record.blueprint
    options, modules = blueprint.recipe.options(), blueprint.recipe.modules()
    description = {
        "format": FORMAT,
        "version": VERSION,
        "model": next(k for k, kind in RECIPES.items() if isinstance(blueprint.recipe, kind)),
        "options": {k: v for k, v in options.items() if k not in modules},
        "modules": list(modules),
        "guide": blueprint.choice.name,
        "guide_options": _plain_options(blueprint.choice),
        "learn_prior": blueprint.learn_prior,
        "layout": asdict(blueprint.layout),
        "members": len(record.members),
        "schema": record.schema.to_dict(),
        "settings": record.settings,
        "convergence": asdict(record.convergence),
        "held_out": [asdict(check) for check in record.held_out],
    }
    text = bytearray(json.dumps(description).encode())
    tensors = {"description": torch.frombuffer(text, dtype=torch.uint8)}
    tensors |= {f"history/{k}": torch.as_tensor(v) for k, v in record.history.items()}
    for index, pair in enumerate(record.members):
        tensors |= {f"member{index}/{k}": v for k, v in pair.state_dict().items()}
    if include_data:
        if record.data is None:
            raise DataError("This fit was loaded without its data, so it has none to include.")
        tensors["data/x"], tensors["data/y"] = record.data
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    return safetensors.torch.save(
        {
            k: v.detach().cpu().clone(memory_format=torch.contiguous_format)
            for k, v in tensors.items()
        }
    )


def _plain_options(choice: Choice) -> dict[str, Any] | None:
    """The options that rebuild a listed guide, or None if the user must pass the guide again."""
    options = {k: v for k, v in choice.options.items() if k != "init_loc_fn"}
    try:
        json.dumps(options)
    except TypeError:
        return None
    return options if choice.family in (entry.family for entry in CATALOGUE.values()) else None


def loads(content: bytes, name: str, modules: Any, guide: GuideLike | None) -> Record:
    """`modules` holds the user's own modules by the name of their option."""
    if not isinstance(modules, Mapping):
        modules = {} if modules is None else {"network": modules}
    try:
        tensors = safetensors.torch.load(content)
        description = json.loads(tensors["description"].numpy().tobytes())
        version = int(description["version"]) if description["format"] == FORMAT else 0
    except (SafetensorError, KeyError, TypeError, ValueError):
        version = 0
    if version < 1:
        raise DataError(f"{name} is not a saved fit, or it is incomplete. Save the fit again.")
    if version > VERSION:
        raise DataError(
            f"{name} is in format {version}, and this pyro-zoo reads up to {VERSION}. Upgrade it."
        )
    try:
        return _rebuild(description, tensors, modules, guide)
    except DataError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        cause = "does not match what was passed" if modules or guide else "is damaged"
        raise DataError(f"{name} {cause}: {' '.join(str(error).split())[:300]}") from error


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _tuples(stored: Any) -> Any:
    """JSON's lists as the tuples that they were, at any depth."""
    if isinstance(stored, dict):
        return {k: _tuples(v) for k, v in stored.items()}
    return tuple(map(_tuples, stored)) if isinstance(stored, list) else stored


def _rebuild(
    stored: dict[str, Any],
    tensors: dict[str, Tensor],
    modules: Mapping[str, nn.Module],
    guide: GuideLike | None,
) -> Record:
    options = _tuples(stored["options"])
    if set(stored["modules"]) - modules.keys():
        wanted = ", ".join(f"{option}=..." for option in stored["modules"])
        raise DataError(f"This is a fit of your own module. Pass it: zoo.load(path, {wanted}).")
    options |= {option: modules[option] for option in stored["modules"]}
    if stored["guide_options"] is not None:
        choice = Choice(CATALOGUE[stored["guide"]].family, stored["guide_options"])
    elif guide is None:
        raise DataError(
            f"This fit has a guide of your own, {stored['guide']}. "
            "Pass it: zoo.load(path, guide=...)."
        )
    else:
        choice = Choice.of(guide)
    recipe, layout = RECIPES[stored["model"]](**options), Layout(**_tuples(stored["layout"]))
    blueprint = Blueprint(recipe, layout, choice, stored["learn_prior"])
    members = []
    for index in range(stored["members"]):
        with isolated(0):
            (pair,) = blueprint.build()
        pair.load_state_dict(_under(f"member{index}/", tensors))
        members.append(pair)
    return Record(
        Schema.from_dict(stored["schema"]),
        blueprint,
        members,
        _tuples(stored["settings"]),
        {name: values.numpy() for name, values in _under("history/", tensors).items()},
        Check(**stored["convergence"]),
        [Check(**check) for check in stored["held_out"]],
        (tensors["data/x"], tensors["data/y"]) if "data/x" in tensors else None,
    )
