"""The network that each kind of input gets when none is named."""

from typing import Any

IMAGE_MODEL = "resnet18.a1_in1k"
TABLE_OPTIONS: dict[str, Any] = {"hidden": [256, 256], "input_dropout": 0.0}
"""For `mlp`. Dropping an input of a table would turn a category into none."""


def image_side(size: tuple[int, int]) -> int:
    """A pretrained network sees too little in tiny images, and gains nothing from enlarging them much."""
    return min(max(2 * min(size), 64), 224)
