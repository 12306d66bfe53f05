import random
from functools import partial

import pytest
import torch
from torch import nn

from imm import estimate_fisher
from imm.models import convolutions, winograd


@pytest.fixture
def calls(monkeypatch):
    """The calls of Winograd's convolution, on a processor where it pays."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    made, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *given: made.append(given) or convolve(*given))
    return made


def images(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def test_a_filter_of_ones_counts_the_neighbours():
    found = winograd.convolve(torch.ones(1, 1, 3, 3), partial(winograd.transformed, torch.ones(1, 1, 3, 3)), None)
    torch.testing.assert_close(found[0, 0], torch.tensor([[4.0, 6, 4], [6, 9, 6], [4, 6, 4]]))


@pytest.mark.parametrize("seed", range(20))
def test_outputs_and_gradients_equal_torchs_for_any_size(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    layer = nn.Conv2d(3, 5, 3, padding=1, bias=seed % 2).double()
    inputs = images(chance.randint(1, 3), 3, chance.randint(1, 11), chance.randint(1, 11), dtype=torch.float64)

    def with_gradients(outputs):
        return outputs, torch.autograd.grad(outputs.relu_().sin().sum(), [inputs, *layer.parameters()])

    found = winograd.convolve(inputs.requires_grad_(), partial(winograd.transformed, layer.weight), layer.bias)
    assert found.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(with_gradients(found), with_gradients(layer(inputs)))


@pytest.mark.parametrize(("channels", "side"), [(128, 8), (256, 4), (512, 2), (128, 14)])
@torch.no_grad()
def test_float32_keeps_five_digits_of_float64(calls, channels, side):
    torch.manual_seed(0)
    layer, inputs = nn.Conv2d(channels, channels, 3, padding=1), images(4, channels, side, side).relu()
    with convolutions.fast_convolutions(layer, fixed=True):
        found = layer(inputs)
    expected = layer.double()(inputs.double())
    assert len(calls) == 1
    assert (found - expected).norm() < 3e-6 * expected.norm()


@torch.no_grad()
def test_bfloat16_is_left_to_torch(calls):
    layer, inputs = nn.Conv2d(128, 128, 3, padding=1), images(1, 128, 8, 8)
    with convolutions.fast_convolutions(layer, fixed=True):
        with torch.autocast("cpu", torch.bfloat16):
            layer(inputs)
        layer.bfloat16()(inputs.bfloat16())
    assert not calls


@pytest.mark.parametrize("fixed", [False, True])
@torch.no_grad()
def test_weights_that_are_computed_in_each_call_are_never_remembered(calls, fixed):
    layer, inputs = nn.Conv2d(128, 128, 3, padding=1, bias=False), images(64, 128, 8, 8)
    weight = layer._parameters.pop("weight").detach()
    layer.weight = weight
    with convolutions.fast_convolutions(layer, fixed=fixed):
        first = layer(inputs)
        weight *= 2
        torch.testing.assert_close(layer(inputs), 2 * first)
    assert len(calls) == 2


def test_the_fisher_is_the_same(calls, monkeypatch):
    torch.manual_seed(0)
    layers = [one for _ in range(2) for one in (nn.Conv2d(3, 3, 3, 1, 1), nn.ELU(inplace=True))]
    model, batches = nn.Sequential(*layers, nn.Flatten()).double(), [(torch.randn(5, 3, 3, 5).double(), torch.zeros(5))]
    expected = estimate_fisher(model, batches)
    monkeypatch.setattr(convolutions, "LEAST_CHANNEL_PAIRS", 1)
    monkeypatch.setattr(winograd, "pays", lambda *_: True)
    torch.testing.assert_close(estimate_fisher(model, batches), expected)
    assert calls
