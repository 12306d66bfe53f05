"""The steps that `auto` adds to a stage: choosing α, folding, calibrating and setting the head."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

from imm.data.examples import concatenate
from imm.methods.auto.calibration import calibrate, set_head
from imm.methods.auto.policy import votes_of
from imm.methods.auto.trunk import choose_alpha, merge_trunks
from imm.moments.classes import Moments
from imm.moments.features import feature_batches
from imm.moments.heads import DEEP_ROWS
from imm.moments.taps import taps_of
from imm.posterior import Posterior
from imm_flows.steps.data import DATA_CODE, Split, softmaxes
from imm_flows.steps.merge import Derived
from imm_flows.steps.network import Network
from imm_flows.steps.step import Step, Values
from imm_flows.steps.work import Work, open_posterior
from imm_flows.store.records import Refs
from imm_flows.store.store import Store

Found = TypeVar("Found")


class OnCurrentTask(Step):
    """A step that reads the current task's data, and earlier tasks only through the last merge."""

    network: Network
    previous: Refs
    weights: Refs
    train: Split
    validation: Split
    task_identity: bool
    decay: float

    def code(self) -> tuple[str, ...]:
        return (__name__, Network.__module__, *DATA_CODE)

    def call(self, function: Callable[..., Found], work: Work, **options: object) -> Found:
        weights = work.load(self.weights)
        return function(
            work.model(self.network, weights),
            work.load(self.previous) if self.previous else None,
            weights,
            self.train.labelled_for(weights.classes),
            self.validation.labelled_for(weights.classes),
            decay=self.decay,
            softmaxes=softmaxes([self.train], weights.classes, self.task_identity),
            **options,
        )


class ChooseAlpha(OnCurrentTask):
    kind: ClassVar[str] = "choose"

    def compute(self, work: Work) -> Values:
        alpha = self.call(choose_alpha, work)
        work.run.metric("alpha", alpha)
        return {"alpha": alpha}


class Calibrate(OnCurrentTask):
    """Stores the class moments under the merged trunk."""

    kind: ClassVar[str] = "calibrate"

    plain_head: bool

    def compute(self, work: Work) -> Values:
        calibrated = self.call(calibrate, work, plain_head=self.plain_head)
        work.save(Posterior({}, moments=calibrated.moments, details=calibrated.details))
        work.run.params["head"] = calibrated.details["head"]
        if (error := calibrated.details["carry_error"]) is not None:
            work.run.metric("carry_error", error)
        return {"head": calibrated.details["head"], "carry_error": error}


class Fold(Derived):
    """The last merge with one more task: the trunk, and the running sums of its layer covariances."""

    kind: ClassVar[str] = "fold"

    previous: Refs
    weights: Refs
    alpha: float
    decay: float

    @property
    def exact(self) -> bool:
        return False

    def derive(self, store: Store) -> Posterior:
        previous, weights = (open_posterior(store, source) for source in (self.previous, self.weights))
        return merge_trunks(previous, weights, self.alpha, self.decay)


class SetHead(Derived):
    """Stores only the head's rows."""

    kind: ClassVar[str] = "head"

    calibrated: Refs

    @property
    def exact(self) -> bool:
        return False

    def derive(self, store: Store) -> Posterior:
        posterior = set_head(open_posterior(store, self.calibrated))
        deep = {name: posterior.moments[name] for name in DEEP_ROWS if name in posterior.moments}
        return Posterior({name: posterior.mean[name] for name in posterior.head}, moments=deep)


class AddHeldOut(Step):
    """Stores the class moments with the examples that were held out, once nothing is left to judge on them."""

    kind: ClassVar[str] = "complete"

    network: Network
    weights: Refs
    splits: tuple[Split, ...]

    def code(self) -> tuple[str, ...]:
        return (__name__, Network.__module__, *DATA_CODE)

    def compute(self, work: Work) -> Values:
        merged = work.load(self.weights)
        examples = concatenate([split.labelled_for(merged.classes) for split in self.splits])
        model = work.model(self.network, merged)
        moments = Moments.of(merged).add(feature_batches(model, merged.head, taps_of(merged), examples))
        work.save(Posterior({}, moments={**moments.tensors(), "votes": votes_of(merged)}, details=merged.details))
        return {"examples": len(examples)}
