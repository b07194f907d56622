from functools import partial

import pyro
import pytest
import torch
from torch import nn

from tests.svi.programs import DATA, build, guide, model, steps
from zoo.compile import backends
from zoo.compile import svi as driver
from zoo.compile.svi import SVI
from zoo.errors import Notice


@pytest.mark.slow
@pytest.mark.skipif(not backends.has_compiler(), reason="needs a C++ compiler")
def test_compiled_steps_follow_pyro_and_repeat_from_the_cache(agree, monkeypatch):
    runs = []

    def script(cls):
        net = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(0.3))

        def regression(data, beta):
            rows = pyro.plate("batch", len(data), subsample_size=8).indices
            model(beta * pyro.module("net", net)(data[rows, None])[:, 0])

        svi = build(cls, regression, guide)
        # The compiled code would misread other strides, and another dtype or length.
        batches = [DATA] * 7 + [torch.randn(12, 2)[:, 0], DATA[:9]]
        runs.append([svi.step(batch, 1 + step / 9) for step, batch in enumerate(batches)])
        return [*runs[-1], net[0].running_mean, net[0].num_batches_tracked]

    monkeypatch.setattr(driver, "COMPILE_AFTER", 2)
    assert agree(script) == 5
    (entry,) = backends.cache_folder().glob("*.pt2")
    built = entry.stat().st_mtime_ns
    agree(script)
    assert runs[3] == runs[1]
    assert [path.stat().st_mtime_ns for path in backends.cache_folder().glob("*.pt2")] == [built]


@pytest.mark.core
@pytest.mark.slow
@pytest.mark.skipif(not backends.has_compiler(), reason="needs a C++ compiler")
def test_a_compiled_step_hands_its_gradients_to_the_optimiser(agree):
    def script(cls):
        return steps(build(cls, optim=pyro.optim.RMSprop({"lr": 0.05})), 7)

    assert agree(script, compile=True) == 4


@pytest.mark.slow
def test_without_a_compiler_it_says_so_once_at_a_fixed_step(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(driver, "COMPILE_AFTER", 4)
    steps(build(partial(SVI, compile=False)), 8)
    svi = build(SVI)
    steps(svi, 3 + 3)
    with pytest.warns(Notice, match="No C.. compiler"):
        svi.step(DATA)
    steps(svi, 8, DATA[:5])


def test_a_failed_compile_stays_interpreted(agree, monkeypatch):
    def fail(*_, **__):
        raise backends.CompileError("out of disk")

    monkeypatch.setattr(backends, "has_compiler", lambda: True)
    monkeypatch.setattr(backends.Job, "compiled", fail)
    with pytest.warns(Notice, match="out of disk") as notices:
        assert agree(lambda cls: steps(build(cls), 6), compile=True) == 3
    assert len(notices) == 1


@pytest.mark.parametrize("shape", [(5, 0, 3), (5, 0, 1), (5, 2, 3), (5, 4, 2), (2, 4, 3)])
def test_a_thin_product_is_the_product(shape):
    rows, inner, columns = shape
    operands = torch.randn(columns), torch.randn(rows, inner), torch.randn(inner, columns)
    torch.testing.assert_close(backends._product_then_sum(*operands), torch.addmm(*operands))


def test_a_bad_option():
    with pytest.raises(ValueError, match="'always'"):
        build(partial(SVI, compile="always"))
