import random

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from imm import estimate_fisher
from imm.models import convolutions, winograd


@pytest.fixture
def products(monkeypatch):
    """The calls that took the product, which narrow layers now may."""
    calls, product = [], convolutions._product
    monkeypatch.setattr(convolutions, "LEAST_CHANNEL_PAIRS", 1)
    monkeypatch.setattr(convolutions, "LEAST_PAIRS_TO_COPY", 1)
    monkeypatch.setattr(convolutions, "_product", lambda *given: calls.append(given) or product(*given))
    return calls


@pytest.mark.parametrize("seed", range(25))
def test_outputs_and_gradients_equal_torchs(products, seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    kernel, stride, dilation = ([chance.randint(1, most) for _ in range(2)] for most in (3, 2, 2))
    padding = [
        apart * (cells - 1) // 2 + (cells == 2) * (apart == 1) for apart, cells in zip(dilation, kernel, strict=True)
    ]
    layer = nn.Conv2d(3, 4, kernel, stride, padding, dilation, bias=seed % 2).double()
    inputs = torch.randn(2, chance.randint(1, 3), chance.randint(1, 3), 3).double().permute(0, 3, 1, 2).requires_grad_()

    def run():
        outputs = layer(inputs)
        return outputs, torch.autograd.grad(outputs.sin().sum(), [inputs, *layer.parameters()])

    with convolutions.fast_convolutions(layer):
        found = run()
    torch.testing.assert_close(found, run())
    assert len(products) == 1


@pytest.mark.parametrize(
    ("options", "side", "layout"),
    [
        ({"groups": 2}, 3, torch.channels_last),
        ({"padding": "same"}, 3, torch.channels_last),
        ({"padding": 1, "padding_mode": "reflect"}, 3, torch.channels_last),
        ({}, 7, torch.channels_last),
        ({}, 4, torch.contiguous_format),
    ],
)
def test_other_convolutions_are_left_to_torch(products, options, side, layout):
    layer, inputs = nn.Conv2d(4, 4, 3, **options), torch.randn(2, 4, side, side).to(memory_format=layout)
    with convolutions.fast_convolutions(layer):
        found = layer(inputs)
    assert torch.equal(found, layer(inputs)) and not products


def test_the_fisher_is_the_same_through_products(request):
    torch.manual_seed(0)
    layers = [one for stride in (1, 2, 2, 1) for one in (nn.Conv2d(3, 3, 3, stride, 1), nn.ELU(inplace=True))]
    model, batches = nn.Sequential(*layers, nn.Flatten()).double(), [(torch.randn(5, 3, 4, 4).double(), torch.zeros(5))]
    expected, calls = estimate_fisher(model, batches), request.getfixturevalue("products")
    torch.testing.assert_close(estimate_fisher(model, batches), expected)
    assert calls


def test_a_traced_graph_takes_any_number_of_images_through_products(products):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, 1, 1), nn.Flatten())
    with convolutions.traced_as_products(model):
        program = torch.export.export(
            model, (torch.randn(3, 3, 8, 8),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
        )
    images = torch.randn(5, 3, 8, 8)
    torch.testing.assert_close(program.module()(images), model(images))
    assert len(products) == 2


def test_a_compiler_and_other_transforms_get_torchs_own_convolution(monkeypatch):
    monkeypatch.setattr(winograd, "pays", lambda *_: True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(128, 128, 3, 1, 1), nn.Conv2d(128, 256, 3, 2, 1))
    images = torch.randn(16, 8, 8, 128).permute(0, 3, 1, 2)

    def results():
        with forward_ad.dual_level():
            slope = forward_ad.unpack_dual(model(forward_ad.make_dual(images, images))).tangent
        return slope, torch.vmap(model)(images[None]), torch.compile(model, backend="eager", fullgraph=True)(images)

    with convolutions.fast_convolutions(model):
        found = results()
    torch.testing.assert_close(found, results())
