import copy

import pyro
import pytest
import torch
from pyro.optim import SGD, Adam, AdamW, ClippedAdam, ExponentialLR

from tests.svi.programs import DATA, build, guide, model, steps


class Normalised(pyro.optim.PyroOptim):
    """Needs all gradients at once, and leaves none behind."""

    def __call__(self, params):
        torch.nn.utils.clip_grad_norm_(params, 0.5)
        super().__call__(params)
        for param in params:
            param.grad = None


def by_name(**options):
    return lambda name: {"lr": 0.02} | options.get(name, {})


OPTIMISERS = {
    "adam": lambda: Adam(
        by_name(loc={"amsgrad": True, "betas": (0.5, 0.3)}, scale={"weight_decay": 3.0})
    ),
    "adamw": lambda: AdamW(by_name(loc={"weight_decay": 0.5, "maximize": True})),
    "clipped": lambda: ClippedAdam(
        by_name(
            loc={"lrd": 0.8, "clip_norm": 2.0, "weight_decay": 0.5},
            scale={"centered_variance": True},
            unused={"lrd": 0.5},
        )
    ),
    "momentum": lambda: SGD(
        by_name(
            loc={"momentum": 0.9, "nesterov": True, "weight_decay": 0.5},
            scale={"momentum": 0.5, "dampening": 0.3},
        )
    ),
    "clip_args": lambda: SGD(
        {"lr": 0.02}, lambda _, name: {"clip_value": 0.3} if name == "loc" else {"clip_norm": 1.0}
    ),
    "rmsprop": lambda: pyro.optim.RMSprop(
        by_name(loc={"momentum": 0.5}, unused={"weight_decay": 1.0}), {"clip_norm": 2.0}
    ),
    "subclass": lambda: Normalised(torch.optim.SGD, {"lr": 0.1}),
    "tensor_option": lambda: Adam(lambda name: {"lr": torch.tensor(0.1) if name == "loc" else 0.1}),
    "AdagradRMSProp": lambda: pyro.optim.AdagradRMSProp({"eta": 0.1}),
} | {
    name: lambda name=name: getattr(pyro.optim, name)({"lr": 0.05})
    for name in ("Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop", "DCTAdam")
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_updates_and_state_are_pyros(agree, name):
    states = []

    def with_unused(data):
        pyro.param("unused", torch.ones(2))
        guide()

    def script(cls):
        optim = OPTIMISERS[name]()
        svi = build(cls, guide=with_unused, optim=optim)
        yield from steps(svi, 7)
        yield from steps(build(pyro.infer.SVI, guide=with_unused, optim=optim), 1)
        yield from steps(svi, 3)
        states.append(optim.get_state())

    assert agree(script) >= 6
    for key, expected in states[0].items():
        assert states[1][key]["param_groups"] == expected["param_groups"]
        torch.testing.assert_close(states[1][key]["state"], expected["state"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("optimiser", [torch.optim.Adam, torch.optim.RMSprop])
def test_scheduler(agree, optimiser):
    def script(cls):
        optim = ExponentialLR({"optimizer": optimiser, "optim_args": {"lr": 0.1}, "gamma": 0.5})
        svi = build(cls, optim=optim)
        for _ in range(7):
            yield svi.step(DATA)
            optim.step()

    assert agree(script) == 4


def test_parameters_that_share_a_gradient_are_clipped_apart(agree):
    def summed(data):
        model(data, prior=pyro.param("a", torch.zeros(())) + pyro.param("b", torch.ones(())))

    def script(cls):
        limits = lambda _, name: {"clip_value": 0.01} if name == "a" else {}  # noqa: E731
        return steps(build(cls, summed, optim=pyro.optim.ASGD({"lr": 0.05}, limits)), 7)

    assert agree(script) == 4


@pytest.mark.slow
@pytest.mark.parametrize("optimiser", [Adam, pyro.optim.RMSprop])
def test_resuming_from_saved_state(agree, tmp_path, optimiser):
    def script(cls):
        svi = build(cls, optim=optimiser({"lr": 0.05}))
        yield from steps(svi, 5)
        svi.optim.save(tmp_path / "optim")
        saved = copy.deepcopy(pyro.get_param_store().get_state())
        yield from steps(svi, 2)
        pyro.clear_param_store()
        pyro.get_param_store().set_state(saved)
        svi.optim.load(tmp_path / "optim")
        yield from steps(svi, 5)

    assert agree(script) == 4 + 3


@pytest.mark.slow
def test_options_and_gradients_set_by_hand(agree):
    def script(cls):
        svi = build(cls)
        yield from steps(svi, 4)
        (100 * pyro.param("loc")).backward()
        yield from steps(svi, 2)
        for optimiser in svi.optim.optim_objs.values():
            optimiser.param_groups[0]["betas"] = (0.1, 0.2)
        yield from steps(svi, 3)
        for optimiser in svi.optim.optim_objs.values():
            state = copy.deepcopy(optimiser.state_dict())
            state["state"][0]["exp_avg"] += 5
            optimiser.load_state_dict(state)
        yield from steps(svi, 2)

    assert agree(script) == 1 + 1 + 1 + 2
