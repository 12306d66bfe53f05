import copy

import peft
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import imm
from imm.models.builtin import mlp
from imm.models.head import add_classes, call_order, find_head, with_head

ROWS = torch.rand(2, 3)
IMAGES = torch.rand(2, 3, 32, 32)


class Adapted(nn.Module):
    """The adapter's rank equals the number of classes, and still only its second layer has a row for each."""

    def __init__(self):
        super().__init__()
        self.down, self.up, self.base = nn.Linear(3, 2, False), nn.Linear(2, 2, False), nn.Linear(3, 2)
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        logits = self.up(self.down(inputs))
        logits += self.base(inputs)
        return logits / self.temperature


def lora(**options):
    return peft.get_peft_model(mlp([3], 2, [4]), peft.LoraConfig(r=2, **options))


def layers(*names):
    return tuple(f"{name}.{kind}" for name in names for kind in ("weight", "bias"))


HEADS = {
    "adapter": (Adapted, ROWS, (*layers("base"), "up.weight")),
    "distilled": (
        lambda: timm.create_model("deit_tiny_distilled_patch16_224", img_size=32, depth=1, num_classes=2),
        IMAGES,
        layers("head", "head_dist"),
    ),
    "auxiliary": (
        lambda: torchvision.models.GoogLeNet(2, init_weights=False),
        IMAGES,
        layers("fc", "aux1.fc2", "aux2.fc2"),
    ),
    "parallel": (lambda: nn.DataParallel(nn.Sequential(mlp([3], 2, [2]))), ROWS, layers("module.0.head")),
    "compiled": (lambda: torch.compile(mlp([3], 2, [4]), backend="eager"), ROWS, layers("_orig_mod.head")),
    "checkpointed": (lambda: nn.Sequential(checkpoint_wrapper(nn.Linear(3, 2))), ROWS, layers("0")),
    "lora on the head": (
        lambda: lora(target_modules=["head"]),
        ROWS,
        (*layers("base_model.model.head.base_layer"), "base_model.model.head.lora_B.default.weight"),
    ),
    "lora with a saved head": (
        lambda: lora(target_modules=["hidden1"], modules_to_save=["head"]),
        ROWS,
        layers("base_model.model.head.modules_to_save.default"),
    ),
}


@pytest.mark.parametrize(("build", "inputs", "wanted"), HEADS.values(), ids=HEADS)
def test_every_row_of_a_class_grows_merges_and_reloads(build, inputs, wanted):
    model = build().eval()
    before, state, generator = model(inputs), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    head = find_head(model, inputs)
    assert head == wanted
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)

    first = imm.Posterior(state, classes="ab", head=head)
    classes = add_classes(model, head, "ab", "c")
    torch.testing.assert_close(model(inputs)[:, :2], before)
    merged = imm.merge([first, imm.Posterior(model.state_dict(), classes=classes, head=head)], "mean")
    imm.load_posterior(fresh := build().eval(), merged)
    torch.testing.assert_close(fresh(inputs), model(inputs))


def test_a_model_that_returns_features_gets_a_head():
    backbone = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5))
    model = with_head(backbone, ROWS, 4)
    assert find_head(backbone, ROWS) == ()
    assert find_head(model, ROWS) == layers("head")
    assert model(ROWS).shape == (2, 4)
    with pytest.raises(imm.ImmError, match="must return features"):
        with_head(nn.Conv2d(3, 4, 1), IMAGES, 4)


def test_hooks_fire_on_a_compiled_model_that_has_run():
    model = torch.compile(mlp([3], 2, [4]).eval(), backend="eager")
    with torch.no_grad():
        model(ROWS)
    assert "_orig_mod.hidden1" in call_order(model, ROWS)[0]
    assert len(imm.estimate_covariances(model, [(ROWS, torch.zeros(2))])) == 2
