"""Merging again the row of a learner that brings its own merge."""

from collections.abc import Sequence

from imm.errors import ImmError
from imm.methods.auto.method import Auto
from imm.methods.auto.replay import Replay
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.steps.history import StoredContribution, contribution_of, start_of
from imm_flows.steps.recipes import classes_in, is_users, rebuild
from imm_flows.steps.replay import Request
from imm_flows.steps.task_runner import StoredState
from imm_flows.studies.result import Result


def replayed_result(
    run: Dispatcher, stored: Result, request: Request, tasks: Sequence[int] | None, run_code: bool
) -> tuple[Result, tuple[str, ...]]:
    """The row with its new model, not yet evaluated, and notes on what remains of the tasks that were left out."""
    store, names = run.store, [split.name for split in stored.test]
    if any(map(is_users, classes_in(stored.method))) and not run_code:
        raise ImmError(f"The learner {stored.learner} is Python code that the run names; import it with --run-code.")
    if not isinstance(method := rebuild(stored.method), Auto):
        raise ImmError(f"{stored.learner} brings its own merge, which imm cannot repeat.")
    if stored.task_identity and (request.rename or request.drop):
        raise ImmError("With a head for each task, classes cannot be renamed or dropped.")
    if request.inputs:
        stored.allow_code(run_code)
    if tasks and not all(1 <= task <= len(names) for task in tasks):
        raise ImmError(f"Tasks are numbered from 1 to {len(names)}, not {list(tasks)}.")
    if unknown := set(request.without) - set(names):
        raise ImmError(f"There is no task '{min(unknown)}'. The tasks are {', '.join(names)}.")
    left_out = {*request.without, *(name for task, name in enumerate(names, 1) if tasks and task not in tasks)}
    links = stored.history or (
        start_of(store, stored.states[0]),
        *(contribution_of(store, name, state) for name, state in zip(names, stored.states, strict=True)),
    )
    history, state = [link.open(store) for link in links], stored.states[-1].open(store)
    places = [place for place, link in enumerate(history) if link.counts and link.name in left_out]
    changes = request.changes(places, state.statistics["moments"].classes)
    assert stored.network
    replay = Replay(method, state, history, changes, request.inputs is not None)
    done = replay(request.runner(run, f"{stored.learner} · re-merged", stored.network, state.weights))
    merged = StoredState.of(done.state)
    fields = {
        "weights": merged.model,
        "states": (merged,),
        "history": tuple(map(StoredContribution.of, done.history)),
        "settings": stored.settings | ({} if request.decay is None else {"decay": request.decay}),
        "steps": tuple(dict.fromkeys(ref for link in links for refs in link.own.values() for ref in refs)),
    }
    return stored.model_copy(update=fields), done.notes
