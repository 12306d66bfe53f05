"""A project's re-merge: from the ledger to a history, and from the new state to a registered version."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from imm.errors import ImmError
from imm.evaluation.checks import ClassRecord
from imm.methods.auto.history import Contribution, outputs_of
from imm.methods.auto.method import sizes_in
from imm.methods.auto.replay import Changes, Replay, Replayed
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.projects.decision import LONGEST_REASON, drop_running_sums
from imm_flows.projects.ledger import Entry, Ledger, entries_named, storable
from imm_flows.projects.observation import Observation
from imm_flows.projects.package import Package
from imm_flows.projects.registry import Registry
from imm_flows.projects.update import Update, state_of
from imm_flows.steps.history import StoredContribution, base_of, contribution_of, start_of
from imm_flows.steps.replay import Request
from imm_flows.steps.task_runner import StoredState


@dataclass(frozen=True)
class Merged:
    version: int
    run_id: str
    notes: tuple[str, ...] = ()
    """Sentences on what remains of the batches that were left out."""
    is_new: bool = True
    """False if the champion already had all that was asked for."""


def merge_again(run: Dispatcher, registry: Registry, request: Request) -> Merged:
    store, ledger, project = run.store, registry.ledger, registry.project
    if (parent := ledger.champion) is None:
        raise ImmError(f"{project.name} has no champion yet. `imm update` makes one from the inbox.")
    number, champion = ledger.next_number, Update.model_validate(store.record(parent.run_id).step)
    before = state_of(run, ledger, parent)
    state, history = before.open(store), [link.open(store) for link in _history(run, ledger)]
    left_out = _left_out(ledger, history, request.without)
    known = state.statistics["moments"].classes
    changes = _still_to_do(request.changes(left_out, {*known, *ledger.renames}), ledger, known)
    if request.described() and changes == Changes() and request.inputs is None:
        store.check_all(champion.model_dump(mode="json"))
        return Merged(ledger.versions[parent.number], parent.run_id, is_new=False)

    method, network, label = project.learning(), champion.network_in(project), f"{project.name} · re-merged"
    replay = Replay(method, state, history, changes, request.inputs is not None)
    done = replay(request.runner(run, label, network, state.weights))
    notes = (*done.notes, *_notes(registry, done, left_out.values(), request))
    after, gone = StoredState.of(done.state), {entry.examples for entry in left_out.values()}
    records = _records(champion.records, [history[place] for place in left_out], changes.names, done)
    reason = storable(", ".join(request.described()) or "as it was")[:LONGEST_REASON]
    package = Package(label=f"model {label}", network=network, weights=after.model, on_cpu=project.device == "cpu")
    update = Update(
        label=f"{number}: merged",
        project=project.name,
        number=number,
        batch="",
        batch_digest="",
        verdict="merged",
        reason=reason,
        parent=parent.run_id,
        observation=_observed(done, records, notes, method.least_examples),
        network=network,
        weights=after.model,
        state=after,
        history=tuple(map(StoredContribution.of, done.history)),
        records=records,
        fingerprints={key: ref for key, ref in champion.fingerprints.items() if key not in gone},
        model=run(package).ref,
    )
    store.check_all(update.model_dump(mode="json"))
    entry = Entry(
        number=number,
        verdict="merged",
        parent=parent.number,
        run_id=run(update).ref.run_id,
        reason=reason,
        without=tuple(one.number for one in left_out.values()),
        renames=dict(changes.renames),
        drops=changes.drops,
    )
    entry = registry.commit(entry)
    drop_running_sums(store, before, after)
    assert entry.version
    return Merged(entry.version, entry.run_id, notes)


def _history(run: Dispatcher, ledger: Ledger) -> list[StoredContribution]:
    """What the last re-merge recorded, and then each batch that was absorbed since."""
    store, later = run.store, list[StoredContribution]()
    for entry in ledger.ancestry:
        update = Update.model_validate(store.record(entry.run_id).step)
        if update.history:
            return [*update.history, *reversed(later)]
        if update.state is None:
            # imm 0.1 kept only running sums, so its batches stand as one.
            state = state_of(run, ledger, entry)
            sums = {name: state.statistics[name] for name in ("moments", "calibration")}
            return [base_of(state.weights, **sums), *reversed(later)]
        later.append(contribution_of(store, entry.batch, state := update.state))
    return [start_of(store, state), *reversed(later)]


def _left_out(ledger: Ledger, history: Sequence[Contribution], names: Sequence[str]) -> dict[int, Entry]:
    """The named batches that are in the champion, by their places in the history."""
    lineage, found = ledger.lineage, {}
    places = [place for place, link in enumerate(history) if link.name and link.counts]
    separate = {entry.number: place for entry, place in zip(lineage, reversed(places), strict=False)}
    for name in names:
        if not (entries := entries_named(lineage, name)) and not entries_named(ledger.ancestry, name):
            raise ImmError(f"No batch '{name}' is in the champion. `imm status` lists those that were absorbed.")
        for entry in entries:
            if entry.number not in separate:
                raise ImmError(
                    f"{name} was absorbed by imm 0.1, which kept only running sums, so it cannot be taken out. "
                    "`imm rollback --to` goes back to a version before it, and --drop removes a class that it brought."
                )
            found[separate[entry.number]] = entry
    return found


def _still_to_do(changes: Changes, ledger: Ledger, known: Collection[str]) -> Changes:
    """A command that is repeated, as after a kill, must not fail on what it has done."""
    renamed, dropped = ledger.renames, {name for entry in ledger.ancestry for name in entry.drops}
    renames = {old: new for old, new in changes.renames.items() if old in known or renamed.get(old) != new}
    if ledger.champion and ledger.champion.renames == renames:
        renames = {}  # A second swap of two names would undo the first.
    drops = tuple(name for name in changes.drops if name in known or name not in dropped)
    return replace(changes, renames=renames, drops=drops)


def _notes(registry: Registry, done: Replayed, left_out: Collection[Entry], request: Request) -> list[str]:
    """Raises if the moments were carried worse than the gate allows."""
    project, notes = registry.project, []
    if any(entry.parent is None for entry in left_out):
        notes.append("The preprocessing and the choice of features were fitted on the first batch, and stay.")
    if request.decay not in (None, project.auto.decay):
        notes.append(f"Later batches come with the project file's auto.decay, which is {project.auto.decay:g}.")
    if "drift" in done.state.own:
        error, bound = done.state.own["drift"].details["carry_error"], project.gate.max_carry_error
        if error > bound:
            raise ImmError(
                f"These weights move the features too far: the error in carrying the class moments is {error:.2f}, "
                f"and gate.max_carry_error is {bound:g}. The champion is unchanged."
            )
        notes.append(f"The class moments were carried to the new weights with an error of {error:.3f}.")
    return notes


def _records(
    records: Mapping[str, ClassRecord],
    left_out: Sequence[Contribution],
    names: Mapping[str, str | None],
    done: Replayed,
) -> dict[str, ClassRecord]:
    """The gate's records that still hold. It starts the others again from its estimate."""
    stale = {name for link in left_out for name in outputs_of(link.own["moments"], link.names)}
    now = [names.get(name, name) for name in records]
    return {
        new: record
        for (old, record), new in zip(records.items(), now, strict=True)
        if new and new in done.state.statistics["moments"].classes and old not in stale and now.count(new) == 1
    }


def _observed(done: Replayed, records: Mapping[str, ClassRecord], notes: Sequence[str], least: int) -> Observation:
    sizes = sizes_in(done.state)
    # A mean over only some classes would pass for the model's accuracy.
    is_whole = all(name in records for name, size in sizes.items() if size >= least)
    return Observation(
        notes=tuple(notes),
        class_accuracy={name: record.accuracy for name, record in records.items() if is_whole},
        unserved_classes={name: size for name, size in sizes.items() if 0 < size < least},
    )
