"""The flow that builds a report from stored runs."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from imm.errors import ImmError
from imm.merging.rules import MERGES
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.flows.hosting import flow_store, hosted_flow
from imm_flows.steps.evaluate import Scoring
from imm_flows.steps.step import Step
from imm_flows.store.records import Ref
from imm_flows.store.store import UnreachableError
from imm_flows.studies.frames import latest_results
from imm_flows.studies.names import row_name
from imm_flows.studies.report.analysis import LossPlane, MergeReliability, Overlap
from imm_flows.studies.report.sections import MOST_LEARNERS, MOST_OVERLAPS
from imm_flows.studies.report.step import CSV, LATEX, PAGE, Report
from imm_flows.studies.result import Result

NEEDS = {
    "plane": "it needs a learner with at least two tasks of its own, and a merge",
    "overlap": "it needs a study with merges, which stores Fishers",
    "reliability": "it needs a mean or mode merge",
}


@hosted_flow("imm-report")
def build_report(study: str | None = None, out: str = PAGE, run_code: bool = False) -> list[Path]:
    """Write a page about a study's latest run, with CSV and LaTeX tables beside it, and log all to MLflow.

    The loss plane and calibration need the data, and `run_code` if the study names the user's own code.
    """
    with flow_store() as store:
        name, run_ids = latest_results(store, study)
        records = [store.record(run_id) for run_id in run_ids]
        first_seed = [one.step for one in records if one.step["seed"] == records[0].step["seed"]]
        run = Dispatcher(store, records[0].step.get("device", "auto"))
        analyses: dict[str, dict[str, Ref]] = defaultdict(dict)
        failures = {}
        for title, step, result in _analyses([Result.model_validate(one) for one in first_seed]):
            try:
                if isinstance(step, Scoring):
                    result.allow_code(run_code)
                analyses[step.kind][title] = run(step.model_copy(update={"label": f"{step.kind} of {title}"})).ref
            except UnreachableError:
                raise
            except ImmError as error:
                failures[step.kind] = str(error).rstrip(".")
        reasons = {kind: need for kind, need in NEEDS.items() if kind not in analyses} | failures
        refs = tuple(record.ref for record in records)
        made = run(Report(label=f"report on {name}", study=name, results=refs, analyses=analyses, reasons=reasons))
        page = Path(out)
        targets = {
            PAGE: page,
            CSV: page.with_name(f"{page.stem}-results.csv"),
            LATEX: page.with_name(f"{page.stem}-results.tex"),
        }
        for file, target in targets.items():
            shutil.copyfile(store.file(store.resolve(made.ref), file), target)
    return list(targets.values())


def _analyses(results: Sequence[Result]) -> Iterator[tuple[str, Step, Result]]:
    learners: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if result.merge in MERGES and not result.tuned and len(result.posteriors) > 1:
            learners[row_name(result.learner, "none", False, result.variant)].append(result)
    for title, merges in list(learners.items())[:MOST_LEARNERS]:
        one = merges[0]
        scoring: dict[str, Any] = {"network": one.network, "task_identity": one.task_identity}
        yield title, Overlap(inputs=one.posteriors[:MOST_OVERLAPS]), one
        if all(source[0] not in one.start for source in one.posteriors):
            methods = {merge.merge: merge.rule_options for merge in merges}
            inputs = (one.posteriors[0], one.posteriors[1])
            yield (
                title,
                LossPlane(
                    **scoring,
                    splits=one.validation[:2],
                    start=one.start,
                    inputs=inputs,
                    methods=methods,
                    scale=one.settings.get("scale"),
                ),
                one,
            )
            if best := next((merge for name in ("mode", "mean") for merge in merges if merge.merge == name), None):
                step = MergeReliability(
                    **scoring,
                    splits=one.test,
                    validation=one.validation,
                    inputs=one.posteriors,
                    method=best.merge,
                    alpha=best.alpha,
                )
                yield row_name(one.learner, best.merge, False, one.variant), step, one
