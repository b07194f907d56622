"""A recorded ONNX graph computes what the torch code does."""

import onnxruntime
import pytest
import torch
from onnx import helper
from torch import nn

from zoo.compile.to_onnx import Graph
from zoo.errors import DataError

STEPS = {
    "elu": nn.ELU(),
    "elu with alpha": nn.ELU(0.3),
    "selu": nn.SELU(),
    "gelu": nn.GELU(),
    "gelu by tanh": nn.GELU("tanh"),
    "softmax": lambda x: x.mT.softmax(2),
    "log softmax": nn.LogSoftmax(1),
    "linear": nn.Linear(6, 3),
    "one minus": lambda x: 1 - x,
    "all": lambda x: (x < 2).all(-1).float() + (x < 9).all().float(),
    "max pool": nn.MaxPool2d(2),
    "dilated max pool": nn.MaxPool2d(2, dilation=2),
    "max pool to the edge": nn.MaxPool2d(3, 2, ceil_mode=True),
    "average pool": nn.AvgPool2d(2, padding=1),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_layer_keeps_its_options(name):
    step, graph, x = STEPS[name], Graph(), 2 * torch.randn(1, 2, 6, 6)
    body, _ = graph.record(lambda x: [step(x)], x)
    body.initializer.extend(graph.constants.values())
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (found,) = session.run(None, {body.input[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), step(x).detach())


def test_an_average_with_a_divisor_of_its_own_is_refused():
    pool = nn.AvgPool2d(2, divisor_override=3)
    with pytest.raises(DataError, match="avg_pool2d"):
        Graph().record(lambda x: [pool(x)], torch.randn(1, 2, 6, 6))
