"""Recomputing a stored merge from its recorded inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from imm.errors import ImmError
from imm.models.adapters import adapter_pairs
from imm.posterior import GROUPS, Posterior
from imm_flows.display import progress_bar
from imm_flows.steps.merge import Derived
from imm_flows.steps.method import Derive
from imm_flows.steps.migration import derived_step
from imm_flows.steps.tensors import inputs_first, open_posterior
from imm_flows.store.records import Ref, refs_in
from imm_flows.store.store import Store


@dataclass
class Verification:
    recomputed: int = 0
    """How many steps were computed again."""
    largest_error: float = 0.0
    """The largest relative error of a tensor, or 0 where all bits agree."""
    checked: set[str] = field(default_factory=set)
    """The runs whose artifacts match their digests."""


def verify(run_id: str, run_code: bool = False) -> Verification:
    """Recompute a run's merge, and each merge that it builds on. Raises `ImmError` unless all agree.

    It follows recorded run ids, digests and recipes, and needs no data, model code or Prefect server.
    A merge that the user wrote is imported only with `run_code`.
    """
    found = Verification()
    with Store() as store, progress_bar("Verifying") as bar:
        steps: dict[Ref, Derived | None] = {}

        def inputs_of(ref: Ref) -> Iterator[Ref]:
            store.check(store.resolve(ref))
            found.checked.add(ref.run_id)
            settings = store.follow(ref).step
            if "derivation" in settings:
                steps[ref] = Derive.model_validate(settings)
            else:
                steps[ref] = None if "measurement" in settings else derived_step(ref.kind, settings)
            if ref.kind in ("result", "update"):
                return refs_in([settings.get(name) for name in ("weights", "state", "states")])
            return refs_in(settings if steps[ref] else [])

        order = list(inputs_first(store.record(run_id).ref, inputs_of))
        for done, ref in enumerate(order):
            bar(done, len(order))
            if step := steps[ref]:
                if step.is_users_code and not run_code:
                    raise ImmError(f"The {ref.kind} run {ref.run_id} names Python code; import it with --run-code.")
                found.largest_error = max(found.largest_error, _recompute(store, ref, step))
                found.recomputed += 1
    return found


def _recompute(store: Store, ref: Ref, step: Derived) -> float:
    again, stored = step.derive(store), open_posterior(store, (ref,))
    exact = step.exact and not adapter_pairs(stored.mean)  # merged adapters are factorised by a solver
    try:
        return _largest_error(stored, again, 0 if exact else step.tolerance)
    except ImmError as error:
        raise ImmError(f"The {ref.kind} run {ref.run_id} does not agree: {error}") from error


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
