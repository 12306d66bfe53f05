import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import imm
from imm.models.gradients import safe_narrow_strides


class Tokens(nn.Module):
    """Its BatchNorm gets a gradient whose layout is ambiguous for a batch of one."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 6, 1), nn.BatchNorm2d(6))
        self.stem[1].running_var += 1
        self.mix, self.head, self.reentrant = nn.Linear(6, 6), nn.Linear(24, 3), reentrant

    def features(self, images):
        tokens = self.stem(images).flatten(2).transpose(1, 2)
        return self.mix(torch.cat([torch.zeros_like(tokens[:, :1]), tokens], 1))[:, 1:].flatten(1)

    def forward(self, images):
        if self.reentrant is None:
            return self.head(self.features(images))
        return self.head(checkpoint(self.features, images, use_reentrant=self.reentrant))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_leaves_the_fisher_as_it_is(reentrant):
    model, batches = Tokens().double(), [(torch.randn(3, 2, 2, 2).double(), torch.zeros(3))]
    wanted = imm.estimate_fisher(model, batches)
    model.reentrant = reentrant
    torch.testing.assert_close(imm.estimate_fisher(model, batches), wanted)
    assert "apply" not in vars(CheckpointFunction)


def test_the_fisher_has_the_state_dicts_names_inside_torchs_checkpoint_wrapper():
    model = nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2)))
    assert imm.estimate_fisher(model, [(torch.ones(1, 2), torch.zeros(1))]).keys() == model.state_dict().keys()


def test_a_step_on_one_example_equals_a_step_on_two_copies_of_it():
    models, image = [model := Tokens(), copy.deepcopy(model)], torch.randn(1, 2, 2, 2)
    for copies, one in enumerate(models, 1):
        examples = imm.from_tensors(image.repeat(copies, 1, 1, 1), torch.zeros(copies, dtype=torch.long))
        imm.train(one, examples, imm.Training(1, 2, "sgd", 0.5, precision="float32"))
    torch.testing.assert_close(*(one.state_dict() for one in models))


def test_a_recurrent_layer_is_never_differentiated_in_evaluation_mode_under_cudnn():
    seen = set()

    class Watched(nn.GRU):
        def forward(self, inputs):
            seen.add((self.training, torch.backends.cudnn.enabled))
            return super().forward(inputs)[0][:, -1]

    model = nn.Sequential(Watched(2, 3, batch_first=True), nn.Linear(3, 2))
    examples = imm.from_tensors(torch.randn(4, 3, 2), torch.arange(4) % 2)
    for evaluation_mode in (False, True):
        imm.train(model, examples, imm.Training(1, precision="float32"), evaluation_mode=evaluation_mode)
    imm.estimate_fisher(model, examples.batches(4))
    assert seen == {(True, True), (False, False)}
    assert torch.backends.cudnn.enabled


def test_a_narrow_strided_convolution_gives_the_same_outputs_as_a_slice():
    layer, inputs = torch.nn.Conv2d(3, 16, 1, (2, 3)), torch.randn(4, 3, 9, 10)
    with safe_narrow_strides(layer):
        assert "forward" in vars(layer)
        sliced = layer(inputs)
    torch.testing.assert_close(sliced, layer(inputs))
