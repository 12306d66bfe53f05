"""The flow that merges stored posteriors again."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from imm.errors import ImmError
from imm.factories import resolve_file
from imm.merging.alpha import Alpha, mixing_weights
from imm.merging.rules import MERGES, merge_rule, rule_class
from imm_flows.execution.runner import Runner
from imm_flows.flows.hosting import flow_store, hosted_flow
from imm_flows.steps.evaluate import Evaluate
from imm_flows.steps.merge import Import, Merge
from imm_flows.steps.recipes import options_of, rebuild
from imm_flows.steps.start import File
from imm_flows.steps.tensors import open_posterior
from imm_flows.store.records import Ref, Refs
from imm_flows.store.store import UnreachableError
from imm_flows.studies.config import short_name
from imm_flows.studies.frames import results_frame
from imm_flows.studies.options import option_names
from imm_flows.studies.result import Result, stored_result
from imm_flows.studies.sequence import STATISTICS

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
) -> pd.DataFrame:
    """Merge a stored run's posteriors, or saved posterior files, and evaluate if the data is at hand.

    `tasks` picks some of them, numbered from 1. `out` gets the merged state dict. A run may name the user's
    own model or Dataset code, which is imported only with `run_code`. `attrs` has the new `run_id`, and
    under `not_evaluated` the reason if there are no accuracies.
    """
    sources = [str(one) for one in ([source] if isinstance(source, str | Path) else source)]
    with flow_store() as store:
        found = None if are_files(sources) else stored_result(store, sources[0])
        run = Runner(store, found.device if found else "auto")
        stored = found or _imported(run, sources)
        step = merge_step(stored, method, alpha, tasks, scale, run_code)
        evaluations: tuple[Ref, ...] = ()
        reason = None
        with run.trail() as trail:
            weights = (run(step).ref,)
            if out:
                open_posterior(store, weights).export(out)
            try:
                evaluations = (_evaluate(run, stored, weights, run_code),)
            except UnreachableError:
                raise
            except ImmError as error:
                reason = str(error)
            steps = (*(ref for source in step.inputs for ref in source), *(one.ref for one in trail.values()))
        subset = f"tasks={','.join(map(str, tasks))}" if tasks else ""
        changes = {
            "merge": short_name(step.method),
            "rule": step.method,
            "rule_options": step.options,
            "alpha": step.alpha,
            "tuned": stored.tuned and (step.alpha == stored.alpha or "tuned_strength" in stored.settings),
            "variant": ", ".join(
                filter(None, [stored.variant.partition("re-merged")[0].rstrip(", "), "re-merged", subset])
            ),
            "settings": stored.settings | ({"scale": scale} if scale else {}),
            "weights": weights,
            "evaluations": evaluations,
            "sweep": None,
            "steps": steps,
        }
        result = run(stored.model_copy(update=changes).named())
        frame = results_frame(store, stored.study, [result.ref.run_id])
    frame.attrs = {"run_id": result.ref.run_id, "alpha": step.alpha, "not_evaluated": reason}
    return frame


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


def _imported(run: Runner, paths: Sequence[str]) -> Result:
    files = [File.at(Path(path)) for path in paths]
    posteriors = tuple((run(Import(label=f"import {file.path.name}", file=file)).ref,) for file in files)
    return Result(study=FILES_EXPERIMENT, learner="files", merge="mode", weights=(), posteriors=posteriors)


def _evaluate(run: Runner, stored: Result, weights: Refs, run_code: bool) -> Ref:
    stored.allow_code(run_code)
    assert stored.network
    step = Evaluate(
        label=f"evaluate {stored.learner}",
        network=stored.network,
        splits=stored.test,
        task_identity=stored.task_identity,
        weights=weights,
    )
    return run(step).ref
