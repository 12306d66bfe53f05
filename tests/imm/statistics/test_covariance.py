import pytest
import torch
from torch import nn

from imm import ImmError
from imm.statistics.covariance import estimate_covariances, layer_matrix, layer_tensors


def batches(inputs, size=3):
    return [(part, torch.zeros(len(part))) for part in inputs.split(size)]


def test_by_hand_and_each_example_counts_equally():
    inputs = torch.tensor([[1.0], [2.0], [6.0]])
    found = estimate_covariances(nn.Linear(1, 2), batches(inputs, 2))["weight"]
    torch.testing.assert_close(found, torch.tensor([[[[41 / 3, 3], [3, 1]]]]))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(4, 3), (5, 4)),
        (nn.Conv1d(2, 3, 3, stride=2, bias=False), (2, 9)),
        (nn.Conv2d(4, 6, (3, 2), padding="same", dilation=2, groups=2), (4, 5, 6)),
        (nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect", groups=3), (3, 4, 4)),
        (nn.Conv3d(1, 2, 2), (1, 3, 3, 4)),
    ],
)
def test_gives_the_mean_square_of_the_layers_outputs(layer, shape):
    torch.manual_seed(0)
    layer.reset_parameters()
    model, inputs = nn.Sequential(layer, nn.Flatten()).double(), torch.randn(7, *shape).double()
    covariance = estimate_covariances(model, batches(inputs), positions=None)["0.weight"]
    matrix = layer_matrix(list(layer.parameters()), covariance)
    outputs = layer(inputs).movedim(-1 if isinstance(layer, nn.Linear) else 1, 0).flatten(1)
    torch.testing.assert_close((matrix @ covariance * matrix).sum(-1).flatten(), outputs.square().mean(1))


def test_drawn_patches_estimate_all_of_them():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Flatten()), torch.rand(400, 2, 8, 8)
    drawn, whole = (estimate_covariances(model, batches(inputs, 100), positions=n) for n in (16, None))
    torch.testing.assert_close(drawn, whole, atol=0.03, rtol=0)


def test_blocks_are_the_diagonal_blocks_and_weights_round_trip():
    layer, inputs = nn.Linear(6, 2), torch.randn(9, 6)
    whole = nn.functional.pad(estimate_covariances(layer, batches(inputs))["weight"][0, 0], (0, 2, 0, 2))
    blocks = estimate_covariances(layer, batches(inputs), block=3)["weight"]
    torch.testing.assert_close(blocks[0], torch.stack([whole[i : i + 3, i : i + 3] for i in (0, 3, 6)]))
    weight, bias = layer_tensors(layer_matrix([layer.weight, layer.bias], blocks), layer.weight.shape, True)
    assert torch.equal(weight, layer.weight) and torch.equal(bias, layer.bias)


def test_padding_tokens_are_left_out():
    class Tokens(nn.Linear):
        def forward(self, input, attention_mask):
            return super().forward(input).sum(1)

    inputs = {"input": torch.tensor([[[2.0], [9.0]]]), "attention_mask": torch.tensor([[1, 0]])}
    assert estimate_covariances(Tokens(1, 2, bias=False), [(inputs, torch.zeros(1))])["weight"].item() == 4


def test_leaves_the_model_alone_and_skips_shared_weights():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    assert list(estimate_covariances(model, batches(torch.randn(6, 2)))) == ["3.weight"]
    assert model.training and not model[2].num_batches_tracked and not model[3]._forward_pre_hooks


@pytest.mark.parametrize(("given", "cause"), [([], "no examples"), (batches(torch.full((1, 1), torch.nan)), "NaN")])
def test_bad_input_is_named(given, cause):
    with pytest.raises(ImmError, match=cause):
        estimate_covariances(nn.Linear(1, 2), given)
