"""The flow that merges stored posteriors again."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from imm.errors import ImmError
from imm.factories import resolve_file
from imm.merging.alpha import Alpha, mixing_weights
from imm.merging.rules import MERGES, merge_rule, rule_class
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.flows.hosting import flow_store, hosted_flow
from imm_flows.steps.evaluate import Evaluate
from imm_flows.steps.merge import Import, Merge
from imm_flows.steps.recipes import options_of, rebuild
from imm_flows.steps.replay import Request
from imm_flows.steps.start import File
from imm_flows.steps.tensors import open_posterior
from imm_flows.store.records import Ref
from imm_flows.store.store import UnreachableError
from imm_flows.studies.config import short_name
from imm_flows.studies.frames import results_frame
from imm_flows.studies.options import option_names
from imm_flows.studies.replay import replayed_result
from imm_flows.studies.result import Result, stored_result
from imm_flows.studies.sequence import STATISTICS
from imm_flows.studies.view import show_study

FILES_EXPERIMENT = "merged-files"


@hosted_flow("imm-merge")
def remerge(
    source: str | list[str],
    method: str | None = None,
    alpha: list[float] | float | None = None,
    tasks: list[int] | None = None,
    scale: float | None = None,
    out: str | None = None,
    run_code: bool = False,
    without: list[str] | None = None,
    rename: list[str] | None = None,
    drop: list[str] | None = None,
    decay: float | None = None,
    inputs: str | None = None,
) -> pd.DataFrame:
    """Merge a stored run's posteriors, or saved posterior files, and evaluate if the data is at hand.

    `tasks` picks some of them, numbered from 1. `out` gets the merged state dict. A run may name the user's
    own model or Dataset code, which is imported only with `run_code`. The options after that are those of
    `merge_project`, for a run of auto. `attrs` has the new `run_id`, `notes` on what remains of tasks that were
    left out, and under `not_evaluated` the reason if there are no accuracies.
    """
    sources = [str(one) for one in ([source] if isinstance(source, str | Path) else source)]
    request = Request(without or (), rename or (), drop or (), decay, method, alpha, inputs)
    with flow_store() as store:
        found = None if are_files(sources) else stored_result(store, sources[0])
        run = Dispatcher(store, found.device if found else "auto")
        stored = found or _imported(run, sources)
        evaluations: tuple[Ref, ...] = ()
        reason = None
        with run.trail() as trail:
            if stored.states:
                if scale:
                    raise ImmError(f"--scale is for task vectors, which {stored.learner} does not use.")
                merged, notes = replayed_result(run, stored, request, tasks, run_code)
            elif replace(request, method=None, alpha=None) != Request():
                raise ImmError("--without, --rename, --drop, --decay and --inputs are for a project or a run of auto.")
            else:
                merged, notes = _merged(run, stored, merge_step(stored, method, alpha, tasks, scale, run_code)), ()
            if out:
                open_posterior(store, merged.weights).export(out)
            try:
                evaluations = (_evaluate(run, merged, run_code),)
            except UnreachableError:
                raise
            except ImmError as error:
                reason = str(error)
            steps = (*merged.steps, *(one.ref for one in trail.values()))
        subset = f"tasks={','.join(map(str, tasks))}" if tasks else ""
        variant = [stored.variant.partition("re-merged")[0].rstrip(", "), "re-merged", subset]
        changes = {
            "variant": ", ".join(filter(None, [*variant, *(request.described() if stored.states else ())])),
            "settings": merged.settings | ({"scale": scale} if scale else {}),
            "evaluations": evaluations,
            "sweep": None,
            "steps": steps,
            "source": sources[0] if found else "",
        }
        result = run(merged.model_copy(update=changes).named())
        frame = results_frame(store, stored.study, [result.ref.run_id])
        show_study(store, stored.study)
    frame.attrs = {"run_id": result.ref.run_id, "alpha": merged.alpha, "not_evaluated": reason, "notes": notes}
    return frame


def _merged(run: Dispatcher, stored: Result, step: Merge) -> Result:
    changes = {
        "merge": short_name(step.method),
        "rule": step.method,
        "rule_options": step.options,
        "alpha": step.alpha,
        "tuned": stored.tuned and (step.alpha == stored.alpha or "tuned_strength" in stored.settings),
        "weights": (run(step).ref,),
        "steps": tuple(ref for source in step.inputs for ref in source),
    }
    return stored.model_copy(update=changes)


def are_files(sources: Sequence[str]) -> bool:
    return len(sources) > 1 or Path(sources[0]).is_file() or sources[0].endswith(".safetensors")


def merge_step(
    stored: Result,
    method: str | None,
    alpha: Alpha,
    tasks: Sequence[int] | None,
    scale: float | None,
    run_code: bool = False,
) -> Merge:
    """The merge that is asked for. What is not given stays as the stored run had it."""
    if not stored.posteriors:
        raise ImmError(f"{stored.learner} does not leave weights for each task, so there is nothing to merge.")
    own = stored.rule or (stored.merge if stored.merge in MERGES else "mode")
    if not method and own not in MERGES and not run_code:
        raise ImmError(f"The merge {stored.merge} is Python code that the run names; import it with --run-code.")
    method = resolve_file(method) if method else own
    options = stored.rule_options if method == own else {}
    scale = scale or options.get("scale") or stored.settings.get("scale")
    if scale and "scale" in option_names(rule_class(method)):
        options = options | {"scale": scale}
    chosen, count = merge_rule(method, **rebuild(options)), len(stored.posteriors)
    if tasks and (len(set(tasks)) < len(tasks) or not all(1 <= task <= count for task in tasks)):
        raise ImmError(f"Tasks are numbered from 1 to {count}, each at most once, not {list(tasks)}.")
    if alpha is None and not tasks and len(stored.alpha) == count:
        alpha = stored.alpha
    unused = set(STATISTICS) - set(chosen.needs)
    inputs = [
        tuple(ref for ref in stored.posteriors[task - 1] if ref.kind not in unused)
        for task in tasks or range(1, count + 1)
    ]
    for need in chosen.needs:
        if not all(any(ref.kind in (need, "import") for ref in source) for source in inputs):
            raise ImmError(f"That run stored no {need}, which {method} needs. Run its study with {method} in `merges`.")
    if chosen.from_base and not stored.start:
        raise ImmError(f"{method} needs the starting weights, which files lack. Use imm.merge(..., base=...).")
    return Merge(
        label=f"merge {stored.learner} → {short_name(method)}",
        inputs=tuple(inputs),
        method=method,
        options=options_of(chosen),
        alpha=tuple(mixing_weights(alpha, len(inputs))),
        base=stored.start if chosen.from_base else (),
    )


def _imported(run: Dispatcher, paths: Sequence[str]) -> Result:
    files = [File.at(Path(path)) for path in paths]
    posteriors = tuple((run(Import(label=f"import {file.path.name}", file=file)).ref,) for file in files)
    return Result(study=FILES_EXPERIMENT, learner="files", merge="mode", weights=(), posteriors=posteriors)


def _evaluate(run: Dispatcher, stored: Result, run_code: bool) -> Ref:
    if any(new for link in stored.history for _, new in link.names):
        raise ImmError("its classes were renamed, and the test data has the old names")
    stored.allow_code(run_code)
    assert stored.network
    step = Evaluate(
        label=f"evaluate {stored.learner}",
        network=stored.network,
        splits=stored.test,
        task_identity=stored.task_identity,
        weights=stored.weights,
    )
    return run(step).ref
