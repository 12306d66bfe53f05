"""The bounds of the gate's checks."""

from dataclasses import dataclass

from imm.errors import ImmError


@dataclass(frozen=True)
class Gate:
    """What a candidate must show to become the champion. All are shares from 0 to 1."""

    margin: float = 0.1
    """The least lead over guessing, in class-balanced accuracy among a batch's new classes."""
    max_forgetting: float = 0.05
    """The most accuracy that any earlier class may lose, beyond what chance explains."""
    max_crowding: float = 0.3
    """The most accuracy that earlier classes may lose on average once the new classes compete too."""
    max_carry_error: float = 0.5
    """The largest error in carrying class moments to the new backbone, as a share of the features' variance."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value <= 1:
                raise ImmError(f"{name} must be from 0 to 1, not {value}.")
