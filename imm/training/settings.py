"""The settings of the training loop."""

from dataclasses import dataclass, fields
from typing import Literal, get_args

from imm.errors import ImmError


@dataclass(frozen=True)
class Training:
    """How each task is trained."""

    epochs: int = 5
    """Passes over each task's training examples."""
    batch_size: int = 128
    """Examples in a step."""
    optimizer: Literal["sgd", "adam"] = "adam"
    """sgd or adam."""
    learning_rate: float = 1e-3
    """The learning rate, at its highest."""
    schedule: Literal["constant", "cosine", "one-cycle"] = "constant"
    """constant; cosine, which decays the learning rate to zero over each task; or one-cycle, which warms up first."""
    momentum: float = 0.0
    """SGD's momentum."""
    weight_decay: float = 0.0
    """Decay towards zero, decoupled under Adam."""
    augment: bool = False
    """Shift training images at random."""
    batch_norm: Literal["match", "freeze"] = "freeze"
    """freeze: BatchNorm's statistics stay once learnt. match: each task updates them, and merges match moments."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of matrix products; weights stay float32. auto is bfloat16 where the hardware has it."""
    mirror: bool = False
    """Flip half of the training images from left to right. Leave it off for signs, digits and letters."""

    def __post_init__(self) -> None:
        for name, valid, wanted in (
            ("epochs", self.epochs >= 1, "at least 1"),
            ("batch_size", self.batch_size >= 1, "at least 1"),
            ("learning_rate", self.learning_rate > 0, "above 0"),
            ("momentum", 0 <= self.momentum < 1, "from 0 to below 1"),
            ("weight_decay", self.weight_decay >= 0, "0 or more"),
        ):
            if not valid:
                raise ImmError(f"{name} must be {wanted}, not {getattr(self, name)}.")
        for field in fields(Training):
            if (choices := get_args(field.type)) and (value := getattr(self, field.name)) not in choices:
                raise ImmError(f"{field.name} must be {', '.join(choices[:-1])} or {choices[-1]}, not {value}.")
