"""Finding the stored tensors that can be computed again from others."""

from collections.abc import Iterator
from time import time

from mlflow.entities import Run

from imm_flows.steps.tensors import is_own_derivation
from imm_flows.store.records import DROPPED_TAG, ERASED_TAG, refs_in
from imm_flows.store.store import DamagedError, Store, is_live
from imm_flows.store.upkeep import Garbage, Survey

# The large derivations of `auto`. Other kinds are too small to matter, or must come out the same to the bit.
KINDS = ("sum", "merge", "head")


def recomputable_in(store: Store, hours: float) -> list[Garbage]:
    """The tensors, older than `hours`, of needed steps whose inputs are whole and that no alias serves."""
    survey = Survey.of(store)
    served, before = set(_served_steps(store, survey)), 1000 * (time() - 3600 * hours)
    readable: set[str] = set()
    found = []
    # A step begins after its inputs have ended.
    for run in sorted((survey.runs[run_id] for run_id in survey.needed), key=lambda one: one.info.start_time):
        if not _is_whole(store, run):
            continue
        record, run_id, dropped = store.read_record(run), run.info.run_id, DROPPED_TAG in run.data.tags
        follows = is_own_derivation(record.step) and all(ref.run_id in readable for ref in refs_in(record.step))
        if follows or not dropped:
            readable.add(run_id)
        is_spare = record.ref.kind in KINDS and run_id not in served and run.info.start_time < before
        if follows and is_spare and not dropped:
            found.append(Garbage(f"the tensors of {record.name} ({run_id})", record.size, record.ref))
        store.drop_downloads()
    return found


def _is_whole(store: Store, run: Run) -> bool:
    if not is_live(run) or ERASED_TAG in run.data.tags:
        return False
    try:
        store.check(run)
    except DamagedError:
        return False
    return True


def _served_steps(store: Store, survey: Survey) -> Iterator[str]:
    """The next update and each `imm predict` would have to compute these again."""
    token = None
    while True:
        page = store.client.search_registered_models(page_token=token)
        for model in page:
            for version in model.aliases.values():
                update = store.client.get_model_version(model.name, str(version)).tags.get("update", "")
                if update in survey.runs and is_live(run := survey.runs[update]):
                    yield from (ref.run_id for ref in refs_in(store.read_record(run).step))
        if not (token := page.token):
            return
