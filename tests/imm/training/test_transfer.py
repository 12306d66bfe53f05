import math

import pytest
import torch
from torch import nn

from imm import L2Transfer, Posterior, drop_transfer
from imm.methods.ewc import ElasticPenalty
from imm.methods.lwf import distillation


def one_weight(value):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, value)
    return layer


def test_l2_by_hand():
    layer = one_weight(1)
    penalty = L2Transfer(layer, 0.5)
    nn.init.constant_(layer.weight, 3)
    assert penalty.value().item() == 2
    assert torch.autograd.grad(penalty.value(), layer.weight)[0].item() == 2
    penalty.add_gradient()
    assert layer.weight.grad.item() == 2


def test_l2_leaves_new_rows_free():
    layer = nn.Linear(1, 2, bias=False)
    penalty = L2Transfer(layer, 0.5, {"weight": 1})
    layer.weight.data += 2
    penalty.add_gradient()
    assert layer.weight.grad.flatten().tolist() == pytest.approx([2, 0])


@pytest.mark.parametrize(
    ("online", "value", "gradient"),
    [
        (False, (2 * 4**2 + 1 * 2**2) * 3 / 2, (2 * 4 + 1 * 2) * 3),
        (True, (0.5 * 2 + 1) * 2**2 * 3 / 2, 2 * 2 * 3),
    ],
)
def test_ewc_by_hand(online, value, gradient):
    earlier = [
        Posterior(one_weight(mean).state_dict(), one_weight(fisher).state_dict()) for mean, fisher in ((1, 2), (3, 1))
    ]
    layer = one_weight(5)
    penalty = ElasticPenalty(layer, 3, earlier, *([[0.5, 1], earlier[-1]] if online else []))
    layer.weight.grad = torch.zeros(1, 1)
    penalty.add_gradient()
    assert (penalty.value().item(), layer.weight.grad.item()) == (value, gradient)


def test_distillation_by_hand():
    logits = torch.tensor([[2 * math.log(3), 0, 50]])
    expected = 4 * -(0.5 * math.log(0.75) + 0.5 * math.log(0.25))
    assert distillation(logits, torch.zeros(1, 3), [[0, 1]], 2).item() == pytest.approx(expected)


def test_drop_transfer_by_hand():
    model = nn.Sequential(one_weight(1), nn.Dropout(0.9), one_weight(1))
    inputs = torch.ones(4000, 1)
    torch.manual_seed(0)
    with drop_transfer(model, 0.5, inputs):
        nn.init.constant_(model[0].weight, 3)
        outputs = model(inputs)
        # Off uses the anchor 1; on uses (3 − 0.5·1) / 0.5.
        assert outputs.unique().tolist() == [1, 5]
        assert outputs.mean().item() == pytest.approx(3, abs=0.15)
        assert model.eval()(inputs).unique().tolist() == [3]
    assert model.train()(inputs).unique().tolist() == pytest.approx([0, 30])


def test_drop_transfer_takes_channels_as_nodes_and_names_what_it_skips():
    model = nn.Sequential(nn.Conv2d(1, 8, 1), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(72, 2))
    inputs = torch.rand(5, 1, 3, 3)
    before = model[0](inputs)
    with drop_transfer(model, 0.5, inputs) as skipped:
        model[0].bias.data += 1
        change = (model[0](inputs) - before).round()
    assert skipped == ["1"]
    assert change.unique().tolist() == [0, 2]
    assert torch.equal(change.amin((2, 3)), change.amax((2, 3)))
