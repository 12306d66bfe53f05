import pytest
import torch
from torch import nn

from imm import ImmError
from imm.models.builtin import mlp
from imm.models.catalogue import build_model, own_preprocessing
from imm.models.head import add_classes, find_head
from imm.models.size import within_memory

HEAD = ("head.weight", "head.bias")


def test_a_known_class_keeps_its_output():
    model, inputs = mlp([3], 2, [4]).eval(), torch.rand(5, 3)
    before = model(inputs)
    assert add_classes(model, HEAD, ["cat", "dog"], ["ant", "dog"]) == ("cat", "dog", "ant")
    torch.testing.assert_close(model(inputs)[:, :2], before)


def test_the_head_is_the_last_layer_called_not_the_last_declared():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.out, self.first, self.unused = nn.Linear(2, 2), nn.Linear(3, 2), nn.Linear(2, 2)

        def forward(self, inputs):
            return self.out(self.first(inputs)).log_softmax(1)

    assert find_head(Backwards(), torch.rand(2, 3)) == ("out.weight", "out.bias")
    assert find_head(nn.Sequential(nn.Linear(3, 2), nn.LayerNorm(2)), torch.rand(2, 3)) == ()


@pytest.mark.parametrize(
    ("name", "head"),
    [("cnn", "head"), ("resnet18", "fc"), ("squeezenet1_1", "classifier.1"), ("timm/test_resnet", "fc")],
)
def test_models_by_name_can_grow(name, head):
    model, inputs = build_model(name, (3, 32, 32), 2).eval(), torch.rand(2, 3, 32, 32)
    found = find_head(model, inputs)
    assert found == (f"{head}.weight", f"{head}.bias")
    add_classes(model, found, [], ["a", "b", "c"])
    assert model(inputs).shape == (2, 3)


def test_pretrained_models_say_how_they_take_images():
    for name in ("resnet18", "resnet18.a1_in1k"):
        images = own_preprocessing(name)
        assert (images.size, images.mean) == ((224, 224), (0.485, 0.456, 0.406))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("resnet81", {}, "Did you mean 'resnet"), ("mlp", {"hiden": [3]}, "hiden")],
)
def test_bad_names_and_options(name, options, message):
    with pytest.raises(ImmError, match=message):
        build_model(name, (4,), 2, options)


def test_a_layer_too_large_for_any_memory_is_refused_from_its_shape():
    with pytest.raises(ImmError, match=r"take at least 16000\.0 GB"), within_memory():
        mlp([1], 2, [2_000_000, 2_000_000])


def test_a_timm_transformer_is_built_for_the_images_that_it_gets():
    assert build_model("vit_tiny_patch16_224", (3, 32, 48), 2, {"depth": 1})(torch.zeros(1, 3, 32, 48)).ndim == 2
