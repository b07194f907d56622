"""What a script changes between steps takes effect on the next one."""

import copy
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroParam
from torch import nn

from tests.svi.programs import DATA, build, guide, model, steps
from zoo.compile.svi import SVI

PRIOR = torch.tensor(0.0)


def test_store_is_current_and_can_be_set_or_cleared(agree):
    def script(cls):
        svi, store = build(cls), pyro.get_param_store()
        for change in (
            lambda: store["loc"].data.fill_(3.0),
            lambda: store.__setitem__("scale", torch.tensor(2.0)),
            store.clear,
            lambda: None,
        ):
            for _ in range(4):
                yield svi.step(DATA)
                yield pyro.param("scale").item()
            change()

    assert agree(script) == 1 + 4 + 2 + 2


def test_shorter_last_batch_and_strided_arguments(agree):
    def script(cls):
        svi = build(cls)
        for epoch in range(5):
            for batch in (DATA + epoch)[::2].split(4):
                yield svi.step(batch)

    assert agree(script) == 4


def test_changing_numbers_share_one_graph(agree):
    def annealed(batch, beta, *, prior):
        with pyro.poutine.scale(scale=beta):
            model(batch["rows"][0], prior=0.5 * prior)

    def script(cls):
        svi = build(cls, annealed)
        for step, beta in enumerate(np.linspace(0.1, 1, 12)):
            yield svi.step({"rows": [DATA], "name": "train"}, beta, prior=step)

    assert agree(script) == 9


def test_a_changing_float_keeps_its_digits_beside_data_in_double_precision(agree):
    seconds = 1.7e9 + DATA.double()

    def script(cls):
        svi = build(cls, lambda data, origin: model((data - origin).float()))
        for step in range(8):
            yield svi.step(seconds, 1.7e9 + 0.25 * step)

    assert agree(script) == 5


def test_a_number_that_the_model_branches_on_gets_a_graph_per_value(agree):
    def script(cls):
        svi = build(cls, lambda data, phase: model(data, prior=3.0 if phase > 0 else -3.0))
        return [svi.step(DATA, step % 2) for step in range(9)]

    assert agree(script) == 4


def test_closed_over_tensors_changed_or_rebound(agree, monkeypatch):
    def script(cls):
        monkeypatch.setitem(globals(), "PRIOR", torch.tensor(0.0))
        table, holder = torch.randn(12, 2), SimpleNamespace(shift=torch.zeros(12))
        column = table[:, 0]
        svi = build(cls, lambda _: model(column + holder.shift, prior=PRIOR))
        yield from steps(svi, 4)
        table += 2
        yield svi.step(DATA)
        column = torch.randn(12, 2)[:, 1]
        yield svi.step(DATA)
        holder.shift = torch.ones(12)
        yield svi.step(DATA)
        monkeypatch.setitem(globals(), "PRIOR", torch.tensor(5.0))
        yield svi.step(DATA)
        column = torch.randn(1)
        yield from steps(svi, 3)

    assert agree(script) == 5 + 1


def test_one_tensor_under_several_names(agree):
    def script(cls):
        first = second = DATA
        svi = build(cls, lambda data: model(data + first - 2 * second))
        yield from steps(svi, 4)
        yield svi.step(DATA + 1)
        second = DATA + 2
        yield from steps(svi, 3)

    assert agree(script) == 2 + 1


@pytest.mark.slow
def test_dropout_batch_norm_and_eval_mode(agree):
    def script(cls):
        net = nn.Sequential(nn.Linear(1, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.3))

        def regression(data):
            model(pyro.module("net", net)(data[:, None]).sum(1))

        svi = build(cls, regression, optim=pyro.optim.SGD({"lr": 0.01}))
        for training in (True, False, True):
            net.train(training)
            yield from steps(svi, 4)
            yield from (*net[1].running_var, net[1].num_batches_tracked)

    assert agree(script) == 1 + 2 + 4


@pytest.mark.slow
def test_a_recurrent_module(agree):
    def script(cls):
        net = nn.LSTM(1, 1)
        svi = build(cls, lambda data: model(pyro.module("net", net)(data[:2, None])[0][:, 0]))
        return steps(svi, 4)

    assert agree(script) == 1


@pytest.mark.slow
def test_pyro_module_attributes(agree):
    class Model(PyroModule):
        def __init__(self):
            super().__init__()
            self.width = PyroParam(torch.tensor(1.0), dist.constraints.positive)
            self.prior, self.epoch = 0.0, 0

        def forward(self, data):
            model(data / self.width, prior=self.prior)

    def script(cls):
        svi = build(cls, Model(), guide)
        for svi.model.epoch in range(5):
            yield svi.step(DATA)
        svi.model.width = torch.tensor(3.0)
        yield svi.step(DATA)
        svi.model.prior = 4.0
        yield from steps(svi, 3)

    assert agree(script) == 2 + 1 + 1


def test_reseeding_repeats_and_a_copy_carries_on():
    svi = build(SVI, optim=pyro.optim.SGD({"lr": 0.0}))
    steps(svi, 3)
    runs = []
    for each in (svi, svi, copy.copy(svi)):
        pyro.set_rng_seed(1)
        runs.append(steps(each, 2))
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]
    np.testing.assert_allclose(runs[2], runs[0], rtol=1e-6)
