"""What the families for measurements have in common."""

import math

import pytest
import torch

from zoo.likelihoods import FAMILIES
from zoo.models.gp import exact

ONE = torch.ones(2, 1)


@pytest.mark.parametrize("name", ["normal", "student-t", "log-normal"])
def test_an_output_that_is_not_a_number_spoils_only_its_own_row(name):
    family = FAMILIES[name](1, 0, "input-dependent")
    cells = family(torch.tensor([[[0.0, 0.0]], [[math.nan, math.nan]]]))
    for answer in (family.log_prob(cells, ONE), cells.mean):
        assert answer.isnan().flatten().tolist() == [False, True]


@pytest.mark.parametrize("kind", [exact.GivenNormal, exact._LogNormal])
@pytest.mark.parametrize("deviation", [0.0, math.nan])
def test_an_exact_process_with_no_deviation_spoils_only_its_own_row(kind, deviation):
    family = kind(1, 0, "shared")
    cells = family(torch.tensor([[[0.0, 1.0]], [[0.0, deviation]]]))
    assert family.log_prob(cells, ONE).isfinite().flatten().tolist() == [True, False]
