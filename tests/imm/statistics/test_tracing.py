"""Which path a model takes: a silent fall to a slower one would pass every test of the values."""

import pytest
import torch

from imm.statistics.fisher.borrowing import borrowed
from imm.statistics.fisher.tracing import Strategy, Tracer
from tests.imm.statistics.reference import rows
from tests.imm.statistics.zoo import build

FASTEST = Strategy.VMAP_CHANNELS_LAST
ALL_BY_RULES = "mlp cnn resnet18 conv1d conv2d conv3d normalisations embedding position_embedding folded_frames"


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "strategy", "general"),
    [
        *[(name, FASTEST, set()) for name in ALL_BY_RULES.split()],
        ("reused", FASTEST, {"a.weight", "a.bias"}),
        ("tied_embedding", FASTEST, {"embed.weight"}),
        ("bare_parameters", FASTEST, {"scale", "query"}),
        ("views_a_convolution", Strategy.VMAP, set()),
        ("branches_on_data", Strategy.LOOP, set()),
        ("checkpointed", Strategy.PLAIN_LOOP, set()),
    ],
)
def test_path(name, strategy, general):
    model, inputs, _ = build(name)
    with borrowed(model, torch.device("cpu"), None):
        tracer = Tracer(model)
        tracer(rows(inputs, 0, 1), 1)
    assert tracer.strategy == strategy
    assert {name for name, parameter in model.named_parameters() if parameter in tracer.general} == general
