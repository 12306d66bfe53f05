import pytest
import torch
import torchvision

from imm.models.catalogue import build_model
from imm_flows.config.model import Model
from imm_flows.steps.network import Network


@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_a_network_that_its_weights_change_is_rebuilt_without_them(name, monkeypatch):
    network = Network.describe(Model(name=name, pretrained=True), (3, 299, 299), 2)
    weights = torchvision.models.get_model_weights(name)
    with torch.device("meta"):
        monkeypatch.delattr(torchvision.models.WeightsEnum, "get_state_dict")
        rebuilt = network.build()
        state = torchvision.models.get_model(name, init_weights=False).state_dict()
        monkeypatch.setattr(weights, "get_state_dict", lambda *_, **__: state, raising=False)
        published = network.build(download=True)
    assert rebuilt.state_dict().keys() == published.state_dict().keys()
    assert (rebuilt.transform_input, rebuilt.aux_logits) == (published.transform_input, published.aux_logits)


def test_a_timm_model_without_a_head_gets_one():
    model = build_model("vit_small_patch14_dinov2", None, 5, {"depth": 1, "img_size": 28})
    assert model(torch.zeros(2, 3, 28, 28)).shape == (2, 5)
