"""The bounds of the gate's checks."""

from dataclasses import dataclass

from imm.errors import ImmError


@dataclass(frozen=True)
class Gate:
    """What a candidate must show to become the champion. All are shares from 0 to 1."""

    margin: float = 0.1
    """The least lead over guessing the commonest class, in class-balanced accuracy on held-out examples."""
    max_forgetting: float = 0.05
    """The most accuracy that it may lose against the champion, on the batch or among the earlier classes."""
    max_crowding: float = 0.3
    """The most accuracy that earlier classes may lose once the new classes compete too."""
    max_carry_error: float = 0.1
    """The largest error in carrying class moments to the new trunk, as a share of the features' spread."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value <= 1:
                raise ImmError(f"{name} must be from 0 to 1, not {value}.")
