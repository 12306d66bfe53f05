import pytest
import torch
from torch import nn

from imm import from_tensors
from imm.methods.auto.reconstruction import RECONSTRUCTED_VALUES, Reconstruction, reconstruction_for


@pytest.mark.parametrize(("classes", "dtype", "strength"), [(5, torch.float32, 6), (10, torch.float32, 0), (5, int, 0)])
def test_fewer_classes_reconstruct_more_and_tokens_do_not(classes, dtype, strength):
    examples = from_tensors(torch.ones(20, 3, dtype=dtype), torch.arange(20) % classes)
    assert getattr(reconstruction_for(nn.Linear(4, classes), examples), "strength", 0) == strength


def test_the_loss_by_hand():
    inputs = torch.tensor([[0.0], [2]])
    side = Reconstruction(3, inputs, 5.0)
    for parameter in side.parameters():
        parameter.detach().zero_()
    # Each input is one deviation from the centre.
    assert side.loss(torch.ones(2, 3), inputs).item() == pytest.approx(5)


@pytest.mark.parametrize("shape", [(3, 64, 48), (5000,)])
def test_a_large_input_is_reconstructed_small(shape):
    assert 0 < Reconstruction(4, torch.rand(2, *shape), 1.0).decoder.out_features <= RECONSTRUCTED_VALUES
