"""Runs of format 1, which release 0.1.0 stored: the state that a project goes on from, and computing them again.

Nothing that was stored is changed. Each part of a state is one more step, which counts only once it is whole, and the
project rests on those steps once its ledger names the next update.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from imm.merging.cov import Cov
from imm.merging.merge import merge
from imm.migration import STATISTICS, head_rows, state_part
from imm.posterior import Posterior
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.steps.merge import Derived, Merge
from imm_flows.steps.task_runner import StoredState
from imm_flows.steps.tensors import open_posterior
from imm_flows.store.records import Refs
from imm_flows.store.store import Store

# A merge of format 1 recorded no options. These are the values that it was computed with.
_OPTIONS: dict[str, dict[str, float]] = {
    "cov": {"damping": 1e-3},
    "task-arithmetic": {"scale": 0.4},
    "ties": {"scale": 1.0, "density": 0.2},
    "magmax": {"scale": 0.5},
}


def migrated_state(run: Dispatcher, model: Refs, tasks: int) -> StoredState:
    """The state of a model of format 1, which holds this many tasks."""

    def part(name: str) -> Refs:
        return (run(Migrate(label=f"migrate {name}", model=model, part=name)).ref,)

    statistics = {name: part(name) for name in STATISTICS}
    return StoredState(weights=part("weights"), head=part("head"), statistics=statistics, tasks=tasks)


def derived_step(kind: str, settings: Mapping[str, Any]) -> Derived | None:
    """The step of a run that has no recipe, if it read stored tensors alone."""
    if kind == Merge.kind and "options" not in settings:
        scale = {"scale": settings["scale"]} if settings.get("scale") else {}
        settings = {**settings, "options": _OPTIONS.get(settings["method"], {}) | scale}
    steps: tuple[type[Derived], ...] = (Merge, Migrate, _Fold, _Head)
    return next((step.model_validate(settings) for step in steps if step.kind == kind), None)


class Migrate(Derived):
    kind: ClassVar[str] = "migrate"

    model: Refs
    part: str

    @property
    def tolerance(self) -> float:
        """Whitening in float32 magnifies rounding."""
        return 5e-3

    def derive(self, store: Store) -> Posterior:
        return state_part(open_posterior(store, self.model), self.part)


class _Fold(Derived):
    """The last merge with one more task. Layer covariances follow the evidence, whatever α is."""

    kind: ClassVar[str] = "fold"

    previous: Refs
    weights: Refs
    alpha: float
    decay: float

    def derive(self, store: Store) -> Posterior:
        previous, trained = open_posterior(store, self.previous), open_posterior(store, self.weights)
        if self.alpha:
            mean = merge([previous, trained], Cov(**_OPTIONS["cov"]), self.alpha).mean
        else:
            mean = {name: (trained if name in trained.head else previous).mean[name] for name in trained.mean}
        share = trained.count / (self.decay * float(previous.moments["counts"].sum()) + trained.count)
        covariances = {**previous.covariances}
        for name, own in trained.covariances.items():
            covariances[name] = covariances.get(name, own).lerp(own, share)
        return replace(trained, mean=mean, covariances=covariances)


class _Head(Derived):
    kind: ClassVar[str] = "head"

    calibrated: Refs

    def derive(self, store: Store) -> Posterior:
        return head_rows(open_posterior(store, self.calibrated))
