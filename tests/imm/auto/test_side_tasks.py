import math

import pytest
import torch

from imm import from_tensors
from imm.auto.side_tasks import RECONSTRUCTED_VALUES, Reconstruction, Rotation, collapse, side_task
from imm.models.builtin import cnn, mlp


@pytest.mark.parametrize(
    ("build", "shape", "classes", "expected"),
    [
        (cnn, (1, 8, 8), 2, Rotation),
        (cnn, (1, 8, 4), 2, Reconstruction),
        (mlp, (1, 8, 8), 2, Reconstruction),
        (mlp, (1, 8, 8), 10, type(None)),
    ],
)
def test_the_side_task_suits_the_model_and_the_data(build, shape, classes, expected):
    model, examples = build(shape, classes), from_tensors(torch.rand(20, *shape), torch.arange(20) % classes)
    assert type(side_task(model, model.head, examples)) is expected


def test_rotation_turns_three_examples_in_four():
    inputs = torch.tensor([[1.0, 2], [3, 4]]).expand(5, 1, 2, 2)
    shown, unchanged = Rotation(3, inputs, 1.0, 2).show(inputs)
    assert shown[:, 0, 0, 0].tolist() == [1, 2, 4, 3, 1]
    assert torch.equal(shown[unchanged], inputs[unchanged])


def test_rotation_adds_to_the_reconstruction():
    inputs = torch.tensor([0.0, 2]).view(2, 1, 1, 1)
    side = Rotation(3, inputs, 5.0, 2)
    for parameter in side.parameters():
        parameter.detach().zero_()
    # Eight equally likely turned classes, and each input one deviation from the centre.
    assert side.loss(torch.ones(2, 3), inputs, torch.tensor([0, 1])).item() == pytest.approx(math.log(8) + 5)


def test_collapse_counts_copied_and_silent_features():
    one, other = torch.tensor([[1.0, 1, -1, -1], [1, -1, 1, -1]])
    pairs = ((one, other), (one, one), (one, 0 * one))
    # Four times the mean squared correlation, less twice the share of features that vary.
    assert [collapse(torch.stack(pair, 1)).item() for pair in pairs] == pytest.approx([0, 2, 0], abs=1e-3)
    assert collapse(torch.randn(32, 512)) < collapse(torch.randn(32, 512) * (torch.arange(512) % 2))


@pytest.mark.parametrize("shape", [(3, 64, 48), (5000,)])
def test_a_large_input_is_reconstructed_small(shape):
    assert 0 < Reconstruction(4, torch.rand(2, *shape), 1.0).decoder.out_features <= RECONSTRUCTED_VALUES
