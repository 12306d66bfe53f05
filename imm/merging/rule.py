"""What a merge is: a frozen config that merges one tensor at a time."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from imm.errors import ImmError
from imm.merging.terms import Merged, Terms


@dataclass(frozen=True)
class MergeRule:
    """Its fields are its options, and each merge's record holds them."""

    needs: ClassVar[tuple[str, ...]] = ()
    """The statistics that each posterior must hold: `fisher`, `covariances` or both."""
    exact: ClassVar[bool] = False
    """Whether it gives the same bits on any machine. A linear solver does not."""
    from_base: ClassVar[bool] = False
    """Whether it reads `terms.start`, the weights that the tasks started from."""
    running: ClassVar[bool] = False
    """Whether a study should merge each task into the last merge, which then keeps the summed statistics."""

    def merge(self, terms: Terms) -> Merged:
        raise NotImplementedError

    def variance(self, terms: Terms, merged: Tensor, prior: float) -> Tensor:
        raise ImmError("A merged variance needs the mean or mode method.")
