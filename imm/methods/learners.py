"""The methods by name."""

from imm.factories import load_class
from imm.methods.auto.method import Auto, Frozen, Untrained
from imm.methods.ewc import EWC, OnlineEWC
from imm.methods.joint import Joint
from imm.methods.learner import FineTuning
from imm.methods.lwf import LwF
from imm.methods.method import Method
from imm.methods.paper import WithDrop, WithL2, WithL2AndDrop
from imm.methods.pathnet import EvolvingPaths
from imm.methods.progressive import Progressive

LEARNERS: dict[str, type[Method]] = {
    "weight": FineTuning,
    "l2": WithL2,
    "drop": WithDrop,
    "l2+drop": WithL2AndDrop,
    "ewc": EWC,
    "online-ewc": OnlineEWC,
    "lwf": LwF,
    "progressive": Progressive,
    "pathnet": EvolvingPaths,
    "joint": Joint,
    "auto": Auto,
    "frozen": Frozen,
    "untrained": Untrained,
}


def method_class(name: str) -> type[Method]:
    """The method of that name, or the user's own for `file.py:name`."""
    return LEARNERS.get(name) or load_class(name, Method)
