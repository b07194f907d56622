"""Integrating over an input that is missing in a new row, though no training row lacked it.

The training inputs are summed up by a factor model, x = mean + W·z + noise. Each draw of a
prediction fills the missing numbers in from that model, given the rest of the row.
"""

from dataclasses import replace

import torch
from torch import Tensor

from zoo.data.batch import Batch, Layout
from zoo.data.frames import at_most
from zoo.runtime.isolation import isolated

Factors = tuple[tuple[float, ...], ...]
"""For each input: its mean, least and largest value, its noise's deviation, and its row of W."""

_MOST_FACTORS, _MOST_NUMBERS, _MOST_ROWS = 32, 16_000, 2000
"""More follow the ties between inputs more closely, and make a saved fit larger."""


def factors_of(x: Tensor) -> Factors:
    """By principal components of the correlations, which shrink as rows get fewer."""
    some = at_most(_MOST_ROWS, x).double()
    (rows, inputs), spread = some.shape, some.std(0, correction=0)
    count = min(_MOST_FACTORS, rows, inputs, max(1, _MOST_NUMBERS // inputs))
    with isolated(0):
        _, sizes, axes = torch.pca_lowrank(some / spread.where(spread > 0, 1.0), count)
    loadings = axes * sizes / (rows + count) ** 0.5
    noise = (1 - loadings.square().sum(1)).clamp(min=1e-4).sqrt()
    scaled = torch.column_stack([noise, loadings]) * spread[:, None]
    return tuple(map(tuple, torch.column_stack([x.mean(0), *x.aminmax(dim=0), scaled]).tolist()))


def marking_unknown(layout: Layout, x: Tensor) -> Batch:
    """Rows with the mean in place of each NaN, which is marked as `unknown`."""
    means = x.new_tensor(layout.input_factors)[:, 0]
    return replace(Batch.of_inputs(means.where(x.isnan(), x)), unknown=x.isnan())


def normals_for(factors: Tensor, draws: int, seed: int) -> Tensor:
    """Standard Normal numbers for each draw: one for each input, and then for each factor.

    A few dozen draws must have the right spread. So each column holds even quantiles, and the
    factors' columns are made uncorrelated if there are draws enough.
    """
    (inputs, width), generator = factors.shape, torch.Generator().manual_seed(seed)
    ranks = torch.rand(draws, inputs + width - 4, generator=generator, dtype=torch.float32).argsort(
        0
    )
    normals = torch.special.ndtri((ranks + 0.5) / draws)
    if draws > width - 4:
        left, _, right = torch.linalg.svd(normals[:, inputs:], full_matrices=False)
        normals[:, inputs:] = left @ right * draws**0.5
    return normals.to(factors)


def filled(factors: Tensor, rows: Batch, normals: Tensor) -> Batch:
    """The rows with one draw in place of each `unknown` number."""
    if rows.unknown is None:
        return rows
    (mean, low, high, noise), loadings, x = factors[:, :4].T, factors[:, 4:], rows.x
    single, shared = normals.tensor_split([len(factors)])
    weighted = loadings.T * (~rows.unknown / noise.square().where(noise > 0, 1.0))[:, None]
    root = torch.linalg.cholesky(weighted @ loadings + torch.eye(len(shared)).to(factors))
    # With precision L·Lᵀ, z = L⁻ᵀ(L⁻¹ Wᵀ Ψ⁻¹ (x − mean) + ε) has the conditional distribution.
    inverse = torch.linalg.inv(root)
    z = inverse.mT @ (inverse @ (weighted @ (x - mean)[..., None]) + shared[:, None])
    drawn = (mean + z[..., 0] @ loadings.T + noise * single).clamp(low, high)
    return replace(rows, x=drawn.to(x).where(rows.unknown, x), unknown=None)
