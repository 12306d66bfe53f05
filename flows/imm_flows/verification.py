"""Recomputing a stored merge from its recorded inputs."""

from dataclasses import dataclass, field

import torch

from imm.errors import ImmError
from imm.posterior import GROUPS, Posterior
from imm_flows.display import progress_bar
from imm_flows.steps.auto import Fold, SetHead
from imm_flows.steps.merge import Derived, Merge
from imm_flows.steps.work import open_posterior
from imm_flows.store.records import Record, refs_in
from imm_flows.store.store import Store

DERIVED: dict[str, type[Derived]] = {step.kind: step for step in (Merge, Fold, SetHead)}
TOLERANCE = 1e-5
"""The relative error allowed for each tensor, in norm, where a linear solver is involved."""


@dataclass
class Verification:
    recomputed: int = 0
    """How many steps were computed again."""
    largest_error: float = 0.0
    """The largest relative error of a tensor, or 0 where all bits agree."""
    checked: set[str] = field(default_factory=set)
    """The runs whose artifacts match their digests."""


def verify(run_id: str) -> Verification:
    """Recompute a run's merge, and each merge that it builds on. Raises `ImmError` unless all agree.

    It follows recorded run ids and digests, and needs no data, model code or Prefect server.
    """
    verdict = Verification()
    with Store() as store, progress_bar("Verifying") as bar:
        pending = [store.record(run_id).ref]
        while pending:
            bar(len(verdict.checked), len(verdict.checked) + len(pending))
            if (ref := pending.pop()).run_id in verdict.checked:
                continue
            store.check(store.resolve(ref))
            verdict.checked.add(ref.run_id)
            record = store.follow(ref)
            if ref.kind in DERIVED:
                verdict.largest_error = max(verdict.largest_error, _recompute(store, record))
                verdict.recomputed += 1
                pending += refs_in(record.step)
            elif ref.kind in ("result", "update"):
                pending += refs_in(record.step["weights"])
    return verdict


def _recompute(store: Store, record: Record) -> float:
    step = DERIVED[record.ref.kind].model_validate(record.step)
    stored, again = open_posterior(store, (record.ref,)), step.derive(store)
    try:
        return _largest_error(stored, again, 0 if step.exact else TOLERANCE)
    except ImmError as error:
        raise ImmError(f"The {record.ref.kind} run {record.ref.run_id} does not agree: {error}") from error


def _largest_error(stored: Posterior, again: Posterior, tolerance: float) -> float:
    if tuple(stored.classes) != tuple(again.classes):
        raise ImmError("its classes differ.")
    largest = 0.0
    for group in GROUPS:
        old, new = getattr(stored, group), getattr(again, group)
        if odd := old.keys() ^ new.keys():
            raise ImmError(f"only one of the two has '{min(odd)}'.")
        for name, tensor in old.items():
            if (tensor.shape, tensor.dtype) != (new[name].shape, new[name].dtype):
                raise ImmError(f"'{name}' has another shape or type.")
            if not torch.equal(tensor, new[name]):
                error = ((tensor.double() - new[name].double()).norm() / tensor.double().norm()).item()
                if not 0 < error <= tolerance:
                    raise ImmError(f"'{name}' differs by {error:.1e} of its norm.")
                largest = max(largest, error)
    return largest
