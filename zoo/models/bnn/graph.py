"""Learning from the rows that have no outcome, where they are most of the data and they help.

The model is a line in coordinates that follow the shape of all the inputs. They are Laplacian
eigenmaps (Belkin and Niyogi 2004) of an anchor graph (Liu et al. 2010), in which each row is tied
to its nearest k-means centres. A new row is placed by the same ties. In these coordinates a cluster
or a strand is one place. They fade to zero far from every centre, where classes become evenly
likely. The graph is taken only if, as a GP on the labelled rows, it beats RBF kernels on the
inputs.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import eigsh
from torch import Tensor, nn
from torch.nn.functional import normalize

from zoo.core.encoding import TrainingData
from zoo.core.networks import Dense
from zoo.data.batch import Batch, Weights
from zoo.data.frames import at_most
from zoo.data.source import Source
from zoo.errors import DataError, Notice, notify

COORDINATES = 32
"""More can tell more clusters apart, and need more labels."""
_COMPONENTS = 40
"""The principal components in which distance is measured. More keep detail, and noise."""
_TIES = 3
"""The anchors that a row is tied to. More smooth the graph, and join clusters that touch."""
_BLOCK = 1000
"""Rows whose distances to all anchors are held in memory at once."""
_ROWS_PER_ANCHOR, _MOST_ANCHORS, _MOST_CELLS = 5, 8000, 1 << 26
"""More anchors, from more of the table, resolve finer clusters at more time and memory."""
_MOST_LABELS = 2000
"""With more, a network does as well without the graph, whose test costs their cube."""
_LEAST_GAIN = 2.0
"""Nats of evidence a column by which the graph must win. Less takes it by chance more often."""


class AnchorGraph(nn.Module):
    """Maps rows to (rows, COORDINATES). They fade to zero for a row far from every anchor."""

    centre: Tensor
    axes: Tensor
    anchors: Tensor
    coordinates: Tensor
    reach: Tensor

    def __init__(self, inputs: int, anchors: int) -> None:
        super().__init__()
        components = min(inputs, _COMPONENTS)
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("axes", torch.zeros(inputs, components))
        self.register_buffer("anchors", torch.zeros(anchors, components))
        self.register_buffer("coordinates", torch.zeros(anchors, COORDINATES))
        self.register_buffer("reach", torch.ones(()))

    def _ties(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The nearest anchors, weights that fall to zero at the next, and the squared distance."""
        x = x.flatten(1) - self.centre
        squares = torch.addmm(self.anchors.square().sum(1), x @ self.axes, self.anchors.T, alpha=-2)
        squares, nearest = squares.topk(_TIES + 1, largest=False)
        weights = squares[:, -1:] - squares[:, :-1] + 1e-9
        distance = squares[:, 0] + x.square().sum(1)
        return nearest[:, :-1], weights / weights.sum(1, keepdim=True), distance

    def forward(self, x: Tensor) -> Tensor:
        nearest, weights, distance = self._ties(x)
        weights = weights * (1 - distance / self.reach).clamp(max=0).exp()[:, None]
        return (weights[..., None] * self.coordinates[nearest]).sum(1)

    def learn(self, x: Tensor) -> Tensor:
        """From flat rows that all differ. Gives each coordinate's roughness: its eigenvalue."""

        def ties() -> list[Tensor]:
            return [*map(torch.cat, zip(*map(self._ties, x.split(_BLOCK)), strict=True))]

        self.centre[:] = x.mean(0)
        self.axes[:] = torch.pca_lowrank(at_most(20_000, x), self.axes.shape[1], niter=4)[2]
        points = x @ self.axes - self.centre @ self.axes
        self.anchors[:] = points[torch.randperm(len(x))[: len(self.anchors)]]
        for _ in range(3):
            owners = ties()[0][:, :1].expand_as(points)
            self.anchors.scatter_reduce_(0, owners, points, "mean", include_self=False)
        nearest, weights, distance = ties()
        self.reach.fill_(2 * distance.quantile(0.99) + 1e-4 * points.var(0).sum())
        starts = np.arange(0, weights.numel() + 1, _TIES)
        tied = sparse.csr_array(
            (weights.double().flatten(), nearest.flatten(), starts), (len(x), len(self.anchors))
        )
        unit = sparse.diags_array((tied.sum(0) + 1e-6) ** -0.5)
        start = torch.randn(len(self.anchors)).numpy()
        sizes, vectors = eigsh(unit @ (tied.T @ tied) @ unit, COORDINATES, which="LA", v0=start)
        found = unit @ vectors
        found -= (tied @ found).mean(0)
        self.coordinates[:] = torch.as_tensor(found * math.sqrt(len(x)))
        return torch.as_tensor(1 - sizes).float().clamp(min=1e-9)


class OnGraph(Dense):
    """f = W·graph(x) + b."""

    takes_samples = False

    def __init__(self, inputs: tuple[int, ...], anchors: int, width: int) -> None:
        super().__init__([COORDINATES, width], "relu")
        self.graph = AnchorGraph(math.prod(inputs), anchors)
        self.sites = [replace(site, reads_inputs=False) for site in self.sites]

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        return super().forward(weights, self.graph(x))


def read_with_graph(read: Callable[[Source], TrainingData], source: Source) -> TrainingData:
    """The rows, and a graph of all the inputs if the labelled rows favour it."""
    found: list[Any] = []
    given = read(replace(source, unlabelled=lambda *left: found.extend(left)))
    if not found:
        return given
    (rest, total), rows = found, given.rows
    if len(rows) <= min(len(rest), _MOST_LABELS) and (x := _all_inputs(given, rest)) is not None:
        graph = AnchorGraph(x.shape[1], min(len(x) // _ROWS_PER_ANCHOR, _MOST_ANCHORS))
        if _tuned(graph, graph.learn(x), rows, given.layout.classes):
            layout = replace(given.layout, anchors=len(graph.anchors), unlabelled=len(rest))
            constants = graph.state_dict(prefix="network.graph.")
            return given._replace(layout=layout, constants=constants)
    notify(f"Left out {len(rest)} of {total} rows that have no outcome.")
    return given


def _all_inputs(given: TrainingData, rest: Any) -> Tensor | None:
    """The distinct ones, if there are enough for a graph."""
    assert given.schema.inputs is not None
    known = given.rows.x.flatten(1)
    rest = at_most(_MOST_CELLS // max(known.shape[1], 512), rest)
    try:
        with warnings.catch_warnings(action="ignore", category=Notice):  # of new labels
            x = torch.cat([known, torch.as_tensor(given.schema.inputs.features(rest)).flatten(1)])
    except DataError:  # Such rows are left out, as they would be anyway.
        return None
    x = x[np.unique(x @ torch.randn(x.shape[1]), return_index=True)[1]]
    return x if len(x) >= 2 * COORDINATES * _ROWS_PER_ANCHOR else None


def _tuned(graph: AnchorGraph, roughness: Tensor, rows: Batch, classes: Sequence[int]) -> bool:
    """Scale smooth coordinates up, and say whether a line in them beats kernels on the inputs."""
    values = [
        (y[:, None] == torch.arange(count)).float() if count else y.nan_to_num()[:, None]
        for y, count in zip(rows.y.T, classes, strict=True)
    ]
    x, y, coordinates = rows.x.flatten(1), torch.cat(values, 1), graph(rows.x)
    scales = normalize(1 / (roughness + roughness.mean() / torch.tensor([[4], [40], [400]])))
    scores = [_log_evidence((coordinates * scale**2) @ coordinates.T, y) for scale in scales]
    graph.coordinates *= scales[np.argmax(scores)] * COORDINATES**0.5
    squares = torch.cdist(x, x).square()
    plain = ((-squares / (width * squares.mean() + 1e-12)).exp() for width in (0.05, 0.25, 1, 8))
    return max(scores) > max(_log_evidence(kernel, y) for kernel in plain) + _LEAST_GAIN


def _log_evidence(kernel: Tensor, y: Tensor) -> float:
    """For each column, of a GP at its best scale and noise, up to a constant."""
    sizes, axes = torch.linalg.eigh(kernel.double())
    variances = sizes.clamp(min=0) + torch.logspace(-2.5, 1, 8)[:, None]
    squares = (axes.T @ (y - y.mean(0)).double()).square().sum(1)
    return float((-len(y) * (squares / variances).sum(1).log() - variances.log().sum(1)).max() / 2)
