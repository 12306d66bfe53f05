"""Both products against the definition, over seeded random shapes."""

import pytest
import torch

from imm.statistics.fisher import products


@pytest.mark.parametrize("add", [products._add_directly, products._add_by_pairs, products.add_weight_squares])
@pytest.mark.parametrize("block", [1, 200, 2**19])
def test_sums_of_squared_per_example_gradients(add, block, monkeypatch):
    monkeypatch.setattr(products, "CPU_BLOCK", block)
    torch.manual_seed(block)
    for directions, examples, groups, positions, outputs, features in torch.randint(1, 5, (20, 6)).tolist():
        inputs = torch.randn(examples, groups, positions, features).double()
        gradients = torch.randn(directions, examples, groups, positions, outputs).double()
        total = torch.ones(groups, outputs, features).double()
        add(total, inputs, gradients.unbind())
        expected = torch.einsum("dngto,ngtf->dngof", gradients, inputs).square().sum((0, 1))
        torch.testing.assert_close(total, 1 + expected)
