"""The learners by name."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from imm.methods.auto.controls import keep_trunk
from imm.methods.auto.learn import learn_auto
from imm.methods.ewc import learn_with_ewc, learn_with_online_ewc
from imm.methods.joint import learn_jointly
from imm.methods.lesson import Transfer
from imm.methods.lwf import learn_with_lwf
from imm.methods.paper import learn_plainly, learn_with_both, learn_with_drop, learn_with_l2
from imm.methods.pathnet import PathNet, learn_with_pathnet
from imm.methods.progressive import ProgressiveNetwork, learn_progressively


@dataclass(frozen=True)
class Learner:
    learn: Callable[..., None]
    """Takes a `Lesson`, and as keyword-only arguments the fields of `Transfer` that it reads."""
    needs: tuple[str, ...] = ()
    """The statistics of earlier tasks that it reads from `Lesson.earlier`."""
    strength: str | None = None
    """The option that tuning varies."""
    own_model: Callable[..., nn.Module] | None = None
    """The network that it brings. Such a learner needs task identity, and has no merge."""
    moments: bool = False
    """Whether it brings its own merge, and a head set from class moments."""

    def options(self, transfer: Transfer) -> dict[str, float]:
        parameters = inspect.signature(self.learn).parameters.values()
        return {one.name: getattr(transfer, one.name) for one in parameters if one.kind is one.KEYWORD_ONLY}


LEARNERS = {
    "weight": Learner(learn_plainly),
    "l2": Learner(learn_with_l2, strength="l2"),
    "drop": Learner(learn_with_drop),
    "l2+drop": Learner(learn_with_both, strength="l2"),
    "ewc": Learner(learn_with_ewc, needs=("fisher",), strength="ewc"),
    "online-ewc": Learner(learn_with_online_ewc, needs=("fisher",), strength="ewc"),
    "lwf": Learner(learn_with_lwf, strength="lwf"),
    "progressive": Learner(learn_progressively, own_model=ProgressiveNetwork),
    "pathnet": Learner(learn_with_pathnet, own_model=PathNet),
    "joint": Learner(learn_jointly),
    "auto": Learner(learn_auto, moments=True),
    "frozen": Learner(keep_trunk, moments=True),
    "untrained": Learner(keep_trunk, moments=True),
}
