"""Incremental Moment Matching for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from imm.errors import ImmError as ImmError

if TYPE_CHECKING:
    from imm.data.examples import from_tensors as from_tensors
    from imm.estimator import IncrementalClassifier as IncrementalClassifier
    from imm.estimator import RejectedError as RejectedError
    from imm.evaluation.accuracy import score as score
    from imm.evaluation.bounds import Gate as Gate
    from imm.evaluation.matrix import AccuracyMatrix as AccuracyMatrix
    from imm.merging.merge import merge as merge
    from imm.merging.rule import MergeRule as MergeRule
    from imm.methods.learner import Learner as Learner
    from imm.methods.lesson import Lesson as Lesson
    from imm.methods.method import Derivation as Derivation
    from imm.methods.method import Measurement as Measurement
    from imm.methods.method import Method as Method
    from imm.methods.method import State as State
    from imm.methods.runner import DirectRunner as DirectRunner
    from imm.methods.stage import learn_task as learn_task
    from imm.models.head import find_head as find_head
    from imm.models.head import load_posterior as load_posterior
    from imm.models.head import with_head as with_head
    from imm.models.restore import restore as restore
    from imm.posterior import Posterior as Posterior
    from imm.statistics.covariance import estimate_covariances as estimate_covariances
    from imm.statistics.fisher.estimate import estimate_fisher as estimate_fisher
    from imm.training.loop import train as train
    from imm.training.settings import Training as Training
    from imm.training.transfer import L2Transfer as L2Transfer
    from imm.training.transfer import drop_transfer as drop_transfer

# Names load on first use, so that commands which only read runs do not wait for torch.
_MODULES = {
    "IncrementalClassifier": "estimator",
    "RejectedError": "estimator",
    "Gate": "evaluation.bounds",
    "learn_task": "methods.stage",
    "estimate_covariances": "statistics.covariance",
    "estimate_fisher": "statistics.fisher.estimate",
    "from_tensors": "data.examples",
    "score": "evaluation.accuracy",
    "AccuracyMatrix": "evaluation.matrix",
    "merge": "merging.merge",
    "load_posterior": "models.head",
    "find_head": "models.head",
    "with_head": "models.head",
    "restore": "models.restore",
    "Posterior": "posterior",
    "train": "training.loop",
    "Training": "training.settings",
    "L2Transfer": "training.transfer",
    "drop_transfer": "training.transfer",
    "Learner": "methods.learner",
    "Lesson": "methods.lesson",
    "Method": "methods.method",
    "Measurement": "methods.method",
    "Derivation": "methods.method",
    "State": "methods.method",
    "DirectRunner": "methods.runner",
    "MergeRule": "merging.rule",
}
__all__ = ["ImmError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'imm' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
