"""The paper's two networks."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from imm.errors import ImmError


def mlp(
    input_shape: Sequence[int],
    num_classes: int,
    hidden: Sequence[int] = (800, 800),
    input_dropout: float = 0.1,
    dropout: float = 0.2,
    init_std: float | None = None,
) -> nn.Sequential:
    """A ReLU perceptron. With `init_std`, weights are truncated normal and biases 0.1, as in the paper."""
    widths = [math.prod(input_shape), *hidden]
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten(), dropout0=nn.Dropout(input_dropout))
    for number, (inputs, outputs) in enumerate(pairwise(widths), 1):
        layers[f"hidden{number}"] = nn.Linear(inputs, outputs)
        layers[f"relu{number}"] = nn.ReLU()
        layers[f"dropout{number}"] = nn.Dropout(dropout)
    layers["head"] = nn.Linear(widths[-1], num_classes)
    if init_std is not None:
        for layer in layers.values():
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=init_std, a=-2 * init_std, b=2 * init_std)
                nn.init.constant_(layer.bias, 0.1)
    return nn.Sequential(layers)


def cnn(
    input_shape: Sequence[int], num_classes: int, width: int = 32, hidden: int = 512, dropout: float = 0.25
) -> nn.Sequential:
    """Four 3×3 convolutions in two pooled blocks, then one hidden linear layer."""
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        raise ImmError(f"The cnn model takes images of at least 4×4 pixels, not shape {list(input_shape)}.")
    channels, rows, columns = input_shape
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(channels, width, 3, padding=1),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(width, width, 3, padding=1),
            pool1=nn.MaxPool2d(2),
            relu2=nn.ReLU(),
            conv3=nn.Conv2d(width, 2 * width, 3, padding=1),
            relu3=nn.ReLU(),
            conv4=nn.Conv2d(2 * width, 2 * width, 3, padding=1),
            pool2=nn.MaxPool2d(2),
            relu4=nn.ReLU(),
            dropout1=nn.Dropout(dropout),
            flatten=nn.Flatten(),
            hidden=nn.Linear(2 * width * (rows // 4) * (columns // 4), hidden),
            relu5=nn.ReLU(),
            dropout2=nn.Dropout(dropout),
            head=nn.Linear(hidden, num_classes),
        )
    )
