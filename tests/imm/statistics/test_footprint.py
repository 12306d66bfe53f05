import torch
from torch import nn

from imm.statistics.fisher.footprint import activation_bytes
from tests.imm.statistics.zoo import trap


def test_activations_count_and_weights_do_not():
    model = nn.Sequential(nn.Linear(500, 1000), nn.ReLU(), nn.Linear(1000, 2))
    assert activation_bytes(model, torch.ones(1, 500)) == 4 * (500 + 1000 + 3 * 1000)


def test_a_part_without_gradients_counts():
    model, inputs = trap(torch.no_grad()(lambda m, x: x.repeat(1000, 1).mean(0, keepdim=True)))
    assert activation_bytes(model, inputs[:1]) > 1000 * inputs[:1].nbytes
