import copy

import peft
import pytest
import torch
from torch import nn

import imm
from imm.models.head import find_head

A, B = "layer.lora_A.default.weight", "layer.lora_B.default.weight"


def update(posterior):
    return posterior.mean[B] @ posterior.mean[A]


def test_opposite_factors_are_the_same_update():
    a, b = torch.randn(2, 5), torch.randn(4, 2)
    merged = imm.merge([imm.Posterior({A: a, B: b}), imm.Posterior({A: -a, B: -b})], "mean")
    assert merged.mean[A].shape == a.shape
    torch.testing.assert_close(update(merged), b @ a)


def test_the_rank_grows_to_hold_the_mean_of_two_updates():
    first = imm.Posterior({A: torch.tensor([[1.0, 0]]), B: torch.tensor([[2.0], [0]])})
    second = imm.Posterior({A: torch.tensor([[0.0, 1]]), B: torch.tensor([[0.0], [4]])})
    torch.testing.assert_close(update(imm.merge([first, second], "mean")), torch.tensor([[1.0, 0], [0, 2]]))


def measured(model, inputs):
    batches = [(inputs, torch.zeros(len(inputs)))]
    statistics = imm.estimate_fisher(model, batches), imm.estimate_covariances(model, batches)
    return imm.Posterior(model.state_dict(), *statistics, classes="abc", head=find_head(model, inputs))


@pytest.mark.parametrize("method", ["mean", "mode", "cov", "ties"])
def test_adapters_merge_as_the_weights_that_they_are_added_to(method):
    start = nn.Sequential(nn.Conv2d(2, 4, 2, bias=False), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3, False)).double()
    config = peft.LoraConfig(r=1, lora_alpha=3, target_modules=["0", "3"], init_lora_weights=False)
    adapted = [peft.get_peft_model(copy.deepcopy(start), config).double().eval() for _ in range(3)]
    whole = [copy.deepcopy(model).merge_and_unload() for model in adapted]
    data = torch.randn(3, 20, 2, 3, 3).double()
    for models in (adapted, whole):
        base, *posteriors = map(measured, models, data)
        imm.load_posterior(models[0], imm.merge(posteriors, method, epsilon=1e-12, base=base))
    torch.testing.assert_close(adapted[0](data[0]), whole[0](data[0]))


@pytest.mark.parametrize(
    ("state", "fisher", "message"),
    [
        ({"layer.lora_magnitude_vector.default.weight": torch.ones(2)}, {}, "DoRA"),
        ({A: torch.ones(1, 2)}, {}, "has no 'layer.lora_B"),
        ({A: torch.ones(1, 2), B: torch.ones(2, 1)}, {A: torch.ones(1, 2), B: torch.ones(2, 1)}, "has no Fisher"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(state, fisher, message):
    with pytest.raises(imm.ImmError, match=message):
        imm.merge([imm.Posterior(state, fisher)] * 2, "mode")
