"""Opening stored tensors, and computing again those that were dropped to save space."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from imm.errors import ImmError
from imm.methods.runner import derived
from imm.posterior import Posterior
from imm_flows.steps.recipes import classes_in, is_users, rebuild
from imm_flows.store.records import TENSORS_FILE, Ref, Refs, file_digest, refs_in
from imm_flows.store.store import DamagedError, Store

MOST_REMEMBERED = 4
_recomputed: WeakKeyDictionary[Store, dict[Ref, Posterior]] = WeakKeyDictionary()
# `dataclasses.replace` calls `__class__`, and what it makes is no longer the stored posterior.
_FORWARDED = {"__class__", *(one.name for one in fields(Posterior))}


class StoredPosterior(Posterior):
    """A posterior that knows its steps, and opens their files only once something is read from it."""

    refs: Refs
    _store: Store

    def __init__(self, store: Store, refs: Refs) -> None:
        vars(self).update(_store=store, refs=refs)

    def __getattribute__(self, name: str) -> Any:
        if name not in _FORWARDED:
            return object.__getattribute__(self, name)
        if name == "__class__":
            return Posterior
        if "opened" not in vars(self):
            vars(self)["opened"] = open_posterior(self._store, self.refs)
        return getattr(vars(self)["opened"], name)

    def __or__(self, other: Posterior) -> Posterior:
        if isinstance(other, StoredPosterior):
            return StoredPosterior(self._store, self.refs + other.refs)
        return super().__or__(other)


def refs_of(posterior: Posterior) -> Refs:
    if not isinstance(posterior, StoredPosterior):
        raise ImmError("A step's inputs and a state's parts must come from the runner. Make this one in a step.")
    return posterior.refs


def open_posterior(store: Store, source: Refs) -> Posterior:
    parts = [Posterior.load(path) if (path := store.tensors(ref)) else _recompute(store, ref) for ref in source]
    return reduce(or_, parts) if parts else Posterior({})


def is_own_derivation(step: Mapping[str, Any]) -> bool:
    return "derivation" in step and not any(map(is_users, classes_in(step["derivation"])))


def drop_tensors(store: Store, ref: Ref) -> None:
    """Free the space of a derivation's tensors. They are computed again from its inputs when they are next read."""
    if not is_own_derivation(store.follow(ref).step):
        raise ImmError(f"The {ref.kind} run {ref.run_id} is not a derivation of imm's own, so its tensors must stay.")
    store.drop_tensors(ref)


def inputs_first(last: Ref, inputs_of: Callable[[Ref], Iterable[Ref]]) -> Iterator[Ref]:
    """Each step that `last` rests on, once and after its own inputs. A chain can be too long for recursion."""
    seen, pending = {last}, [(last, iter(inputs_of(last)))]
    while pending:
        if (ref := next((one for one in pending[-1][1] if one not in seen), None)) is None:
            yield pending.pop()[0]
        else:
            seen.add(ref)
            pending.append((ref, iter(inputs_of(ref))))


def _recompute(store: Store, wanted: Ref) -> Posterior:
    remembered = _recomputed.setdefault(store, {})
    ready = dict(remembered)
    steps: dict[Ref, Mapping[str, Any]] = {}
    uses: Counter[Ref] = Counter()

    def dropped_inputs(ref: Ref) -> list[Ref]:
        steps[ref] = store.follow(ref).step
        uses.update(inputs := list(refs_in(steps[ref]["inputs"])))
        return [one for one in inputs if one not in ready and not store.tensors(one)]

    def take(ref: Ref) -> Posterior:
        uses[ref] -= 1
        if ref in ready:
            return ready[ref] if uses[ref] else ready.pop(ref)
        if path := store.tensors(ref):
            return Posterior.load(path)
        raise DamagedError(f"The tensors of the {ref.kind} run {ref.run_id} were dropped, and its inputs are gone.")

    for ref in [] if wanted in ready else list(inputs_first(wanted, dropped_inputs)):
        inputs = [reduce(or_, map(take, refs_in(source))) for source in steps[ref]["inputs"]]
        ready[ref] = _derive_again(ref, steps[ref]["derivation"], inputs)
    remembered[wanted] = ready[wanted]
    for old in list(remembered)[:-MOST_REMEMBERED]:
        remembered.pop(old, None)
    return ready[wanted]


def _derive_again(ref: Ref, described: Mapping[str, Any], inputs: list[Posterior]) -> Posterior:
    if any(map(is_users, classes_in(described))):
        raise DamagedError(f"The tensors of the {ref.kind} run {ref.run_id} are missing.")
    recipe = rebuild(described)
    with tempfile.TemporaryDirectory(prefix="imm-") as folder:
        derived(recipe, inputs).save(path := Path(folder, TENSORS_FILE))
        if recipe.exact and file_digest(path) != ref.digest:
            raise DamagedError(f"The {ref.kind} run {ref.run_id} does not agree: its inputs now give other tensors.")
        return Posterior.load(path)
