"""Erasing a batch that is no longer in the champion: its tensors, and every version and sum that holds them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mlflow.entities import Run, RunTag, ViewType
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from imm.errors import ImmError
from imm_flows.projects.config import read_project
from imm_flows.projects.ledger import MAKES_MODEL, Entry, Ledger, entries_named
from imm_flows.projects.ownership import check_inbox
from imm_flows.projects.registry import open_project
from imm_flows.projects.status import project_lock_name
from imm_flows.projects.versions import Versions
from imm_flows.store.records import DIGEST_TAG, ERASED_TAG, KEY_TAG, KIND_TAG, RECLAIMED_TAG, RECORD_FILE, refs_in
from imm_flows.store.store import Store

_HOLDERS = ("update", "result")
_STAYS = {
    "moments": "Its class moments stay, since another project or a study has learnt the same batch in the same way.",
    "trained": "The weights trained on it stay, since the champion is merged from them. "
    "To erase them too, run `imm merge` with --inputs, and then this command again.",
    "drift": "The drift that was fitted on its inputs stays, since earlier batches' moments are carried by it.",
}


def erase(project: str | Path, batch: str, *, confirmed: bool = False) -> list[str]:
    """Return sentences on what goes and what stays. Nothing is changed unless it is `confirmed`.

    If it is cut short, calling it again finishes the work.
    """
    settings = read_project(project)
    with Store() as store, store.workspace.lock(project_lock_name(settings)):
        registry = open_project(store, settings)
        registry.check_champion_is_ours()
        check_inbox(registry)
        ledger = registry.ledger
        entries = _entries_of(ledger, batch)
        if ledger.champion:
            # The versions that go could be the only way back from a damaged champion.
            store.check_all(store.record(ledger.champion.run_id).step)
        plan = _Erasure(ledger, entries)
        makers = [one.number for one in ledger.entries if one.verdict in MAKES_MODEL and one.run_id in plan.updates]
        _refuse_losing_others(ledger, entries, makers)
        versions = sorted(number for number, maker in ledger.makers.items() if maker.number in makers)
        listed = f"version{'s' * (len(versions) > 1)} {', '.join(map(str, versions))}" if versions else "no version"
        what = f"{entries[-1].batch}: the tensors of {plan.files} steps, and {listed}."
        if not confirmed:
            return [f"Would erase {what}", *plan.stays, "This cannot be undone. Add --yes to do it."]
        # The ledger comes first, so that no rollback goes to a version that is partly gone.
        numbers = tuple(one.number for one in entries)
        entry = next((one for one in reversed(ledger.entries) if one.verdict == "erased"), None)
        if entry is None or (entry.without, entry.erased) != (numbers, tuple(makers)):
            reason = f"`imm erase` erased {entries[-1].batch}, and {listed}."[:1000]
            entry = Entry(number=ledger.next_number, verdict="erased", parent=None, reason=reason, without=numbers)
            entry = registry.commit(entry.model_copy(update={"erased": tuple(makers)}))
        for number, version in Versions(ledger).listed.items():
            if number in versions or version.run_id in plan.runs:
                store.client.delete_model_version(settings.name, str(number))
        for run in plan.runs.values():
            _erase_files(store, run)
        ledger.set_progress(f"{ERASED_TAG}.{entry.number}", entry.number)
    return [f"Erased {what}", *plan.stays]


def _entries_of(ledger: Ledger, batch: str) -> list[Entry]:
    """Every attempt at the batch."""
    served = {entry.digest for entry in ledger.lineage}
    learnt = [one for one in ledger.entries if one.verdict in ("absorbed", "held", "rejected")]
    named = entries_named([one for one in learnt if one.digest not in served], batch)
    if any(batch in (one.batch, one.run_id) for one in learnt if one.digest in served):
        other = f" To erase only the other batch of that name, give its run id: {named[-1].run_id}." if named else ""
        raise ImmError(f"{batch} is in the champion. Take it out first, with `imm merge` and --without.{other}")
    if not named:
        raise ImmError(f"Nothing was learnt from a batch '{batch}'. `imm status` lists the batches.")
    entries = [one for one in learnt if one.digest == named[0].digest]
    old = [one for one in entries if one.unread is None]
    if old == entries or any(one.verdict == "absorbed" for one in old):
        raise ImmError(f"{batch} was learnt by imm 0.1, whose running sums cannot be erased batch by batch.")
    return entries


def _refuse_losing_others(ledger: Ledger, entries: Sequence[Entry], makers: Sequence[int]) -> None:
    """A batch that was rolled back lives on only in its version, and its data may be deleted."""
    accounted = {one.digest for one in (*entries, *ledger.ancestry)}
    others = [ledger.entries[number - 1] for number in makers if number not in ledger.erased]
    if lost := [one for one in others if one.verdict == "absorbed" and one.digest not in accounted]:
        raise ImmError(
            f"{lost[-1].batch} was rolled back and is built on {entries[-1].batch}, so it would be lost too. Erase it "
            f"first, or keep it by `imm rollback --to {lost[-1].version}` and then `imm merge` with --without."
        )


class _Erasure:
    """Steps are told apart by their digests, so that a copy of some tensors goes or stays with them."""

    def __init__(self, ledger: Ledger, entries: Sequence[Entry]) -> None:
        store, everywhere = ledger.store, [one.experiment_id for one in ledger.store.experiments(ViewType.ALL)]
        found = store.search(
            everywhere, f"tags.`{KEY_TAG}` != '' and attributes.status = 'FINISHED'", view=ViewType.ALL
        )
        runs = [run for run in found if RECLAIMED_TAG not in run.data.tags]
        made_from, used_by = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        steps = {run.info.run_id: store.read_record(run).step for run in runs}
        for run in runs:
            step, kind = steps[run.info.run_id], run.data.tags[KIND_TAG]
            # What was measured on data or judged holds nothing of its inputs' tensors.
            if "measurement" not in step and kind not in ("gate", "evaluate", "study", "report"):
                for ref in refs_in(step):
                    made_from[_node(run)].add(ref.digest)
                    used_by[ref.digest].add(_node(run))
        own = defaultdict[str, set[str]](set)
        for entry in entries:
            for part, refs in (steps.get(entry.run_id, {}).get("state") or {"own": {}})["own"].items():
                own[part] |= {ref.digest for ref in refs_in(refs)}
        served = _reached([ledger.champion.run_id] if ledger.champion else [], made_from)
        if own["moments"] & served:
            raise ImmError("The champion holds the same examples, from another batch. Take that out first.")
        holding = _reached(set().union(*own.values()) - served, used_by)
        holders = {run.info.run_id: run for run in runs if run.data.tags[KIND_TAG] in _HOLDERS}
        self.updates = {one for one in holders.keys() & holding if steps[one].get("project") == ledger.project}
        others = (one for one, run in holders.items() if one not in self.updates and ERASED_TAG not in run.data.tags)
        kept = _reached(others, made_from)
        gone = _reached(_reached(holding, made_from) - kept, used_by)
        self.runs = {run.info.run_id: run for run in runs if _node(run) in gone and run.data.tags[KIND_TAG] != "gate"}
        self.files = len(self.runs.keys() - holders.keys())
        self.stays = [sentence for part, sentence in _STAYS.items() if own[part] & kept]
        if any(entry.unread is None for entry in entries):
            self.stays.append("The candidate that imm 0.1 made from it and rejected stays.")


def _node(run: Run) -> str:
    return str(run.info.run_id if run.data.tags[KIND_TAG] in _HOLDERS else run.data.tags[DIGEST_TAG])


def _reached(first: Iterable[str], edges: Mapping[str, set[str]]) -> set[str]:
    reached = set(first)
    pending = list(reached)
    while pending:
        new = edges.get(pending.pop(), set()) - reached
        reached |= new
        pending += new
    return reached


def _erase_files(store: Store, run: Run) -> None:
    """Its record stays, since the history refers to it. Without its key, it is never reused."""
    client, run_id = store.client, run.info.run_id
    if ERASED_TAG not in run.data.tags:
        if is_deleted := run.info.lifecycle_stage != "active":
            client.restore_run(run_id)  # only an active run takes a tag
        client.log_batch(run_id, tags=[RunTag(ERASED_TAG, "true"), RunTag(KEY_TAG, "erased")])
        if is_deleted:
            client.delete_run(run_id)
    for listed in client.list_artifacts(run_id):
        if listed.path != RECORD_FILE:
            get_artifact_repository(run.info.artifact_uri, store.uri).delete_artifacts(listed.path)
