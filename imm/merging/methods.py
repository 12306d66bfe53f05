"""The merge methods by name."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from imm.merging.cov import cov
from imm.merging.mean import mean, mean_variance
from imm.merging.mode import mode, mode_variance
from imm.merging.task_vectors import magmax, task_arithmetic, ties
from imm.merging.terms import Merged, Terms


@dataclass(frozen=True)
class Method:
    rule: Callable[[Terms], Merged]
    needs: tuple[str, ...] = ()
    """The statistics that each posterior must hold."""
    variance: Callable[[Terms, Tensor, float], Tensor] | None = None
    exact: bool = True
    """Whether a recomputation gives the same bits on any machine. A linear solver does not."""
    from_base: bool = False
    """Whether it adds task vectors to a base."""


METHODS = {
    "mean": Method(mean, variance=mean_variance),
    "mode": Method(mode, needs=("fisher",), variance=mode_variance),
    "cov": Method(cov, needs=("fisher", "covariances"), exact=False),
    "task-arithmetic": Method(task_arithmetic, from_base=True),
    "ties": Method(ties, from_base=True),
    "magmax": Method(magmax, from_base=True),
}
