"""Objects as arguments: their attributes are read anew at every step."""

from argparse import Namespace
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import pyro
import pytest
import torch

from tests.svi.programs import DATA, build, model, steps


@dataclass
class Options:
    rows: torch.Tensor
    prior: float
    link: str


@dataclass(slots=True)
class Slotted:
    rows: torch.Tensor
    prior: float
    link: str


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def configured(options):
    model(options.rows.tanh() if options.link == "tanh" else options.rows, prior=options.prior)


@pytest.mark.parametrize("kind", [Namespace, SimpleNamespace, Options, Slotted, Plain])
def test_changed_attributes_are_seen_at_once(agree, kind):
    def script(cls):
        svi, options = build(cls, configured), kind(rows=DATA, prior=0.0, link="none")
        yield from steps(svi, 4, options)
        options.rows = DATA + 1
        yield svi.step(options)
        for options.prior in (1.0, 2.0, 3.0, 4.0):
            yield svi.step(options)
        options.link = "tanh"
        yield from steps(svi, 4, options)

    assert agree(script) == 1 + 1 + 2 + 1


def test_a_new_frozen_batch_at_every_step(agree):
    @dataclass(frozen=True)
    class Batch:
        parts: list
        options: Namespace

        @property
        def rows(self):
            return torch.cat(self.parts).to(self.options.device, self.options.dtype)

    mode = Enum("Mode", "TRAIN").TRAIN
    options = Namespace(
        device=DATA.device, dtype=DATA.dtype, out=Path("runs"), mode=mode, run=print
    )

    def script(cls):
        svi = build(cls, lambda *, batch: model(batch.rows))
        return [svi.step(batch=Batch([DATA + step, DATA], options)) for step in range(6)]

    assert agree(script) == 3


def test_class_attributes_functions_and_modules_are_watched(agree):
    def script(cls):
        class Defaults(Plain):
            prior = 0.0

        def regression(data, options):
            rows = pyro.module("net", options.net)(data[:, None])[:, 0]
            model(options.link(rows), prior=options.prior)

        gain, net = 1.0, torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout())
        svi, options = build(cls, regression), Defaults(net=net, link=lambda x: gain * x)
        yield from steps(svi, 4, DATA, options)
        Defaults.prior = 2.0
        yield from steps(svi, 3, DATA, options)
        gain = 3.0
        yield from steps(svi, 3, DATA, options)
        net.eval()
        yield from steps(svi, 3, DATA, options)

    assert agree(script) == 4


def test_markers_keep_their_identity(agree):
    high, low = Plain(), Plain()

    def script(cls):
        svi = build(cls, lambda data, mark: model(data, prior=3.0 if mark is high else -3.0))
        return steps(svi, 4, DATA, low) + steps(svi, 4, DATA, high)

    assert agree(script) == 2
