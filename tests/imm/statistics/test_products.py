"""Each product against the definition, over seeded random shapes."""

import pytest
import torch

from imm.statistics.fisher import products


@pytest.mark.parametrize(
    "add", [products._add_directly, products._add_one_by_one, products._add_by_pairs, products.add_weight_squares]
)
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


@pytest.mark.parametrize("share", [0.0, 0.1, 1.0])
def test_zeros_are_skipped_where_they_are_many(share, monkeypatch):
    calls, add = [], products._add_sparsely
    monkeypatch.setattr(products, "_add_sparsely", lambda *given: calls.append(add(*given)))
    monkeypatch.setattr(products, "CPU_BLOCK", 2**16)
    inputs, total = torch.randn(5, 1, 100, 128), torch.ones(1, 8, 128)
    # Each direction has its own zeros, and one example and one output have nothing else.
    gradients = torch.randn(3, 5, 1, 100, 8) * (torch.rand(3, 5, 1, 100, 8) < share)
    gradients[:, 1] = gradients[..., 7] = 0
    products.add_weight_squares(total, inputs, gradients.unbind())
    expected = torch.einsum("dngto,ngtf->dngof", gradients.double(), inputs.double()).square().sum((0, 1))
    torch.testing.assert_close(total, 1 + expected.float(), rtol=1e-5, atol=0)
    assert bool(calls) == (share < 1)
