"""What the report says, section by section."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from imm_flows.store.records import Record
from imm_flows.store.store import Store
from imm_flows.studies.comparison import paired_differences
from imm_flows.studies.frames import summary
from imm_flows.studies.names import row_name
from imm_flows.studies.report import figures

MOST_PANELS = 16
Analyses = Mapping[str, Mapping[str, Any]]
"""For each kind of analysis, its values by panel title."""


@dataclass(frozen=True)
class Chapter:
    title: str
    text: str
    figures: Sequence[Figure] = ()
    table: pd.DataFrame | None = None
    missing: str = ""


def tables(frame: pd.DataFrame) -> Iterator[Chapter]:
    yield Chapter(
        "Results",
        "Test accuracy of the final model as a mean over tasks, with the mean ± deviation over seeds. A tuned row "
        "chose a setting on earlier tasks' validation data, which someone who may not keep old data cannot do.",
        table=summary(frame),
    )
    reference, differences = paired_differences(frame)
    table = pd.DataFrame(
        {
            "method": differences["method"],
            "difference": differences["difference"].map("{:+.2f}".format),
            "95% interval": [
                "needs two seeds" if np.isnan(low) else f"{low:+.2f} to {high:+.2f}"
                for low, high in zip(differences["low"], differences["high"], strict=True)
            ],
        }
    )
    yield Chapter(
        "Paired differences",
        f"Points of accuracy above {reference}, the best method here that uses no old data, seed by seed. "
        "The intervals are Student's t, with no correction for the number of comparisons.",
        table=table if len(table) else None,
        missing="" if len(table) else "the study has one method",
    )


def curves(store: Store, results: Sequence[Record]) -> Iterator[Chapter]:
    methods: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    for result in results:
        methods[tuple(result.step[key] for key in ("learner", "merge", "tuned", "variant"))].append(result)
    arrivals: dict[str, dict[str, Any]] = defaultdict(dict)
    matrices, sweeps = {}, {}
    for (learner, merge, tuned, variant), seeds in methods.items():
        name, rows = row_name(learner, merge, tuned, variant), [seed.values["matrix"] for seed in seeds]
        if len(rows[0]) > 1:
            by_stage = np.array([[fmean(row) for row in matrix] for matrix in rows])
            arrivals[row_name(learner, "none", False, variant)][row_name(merge, "none", tuned)] = by_stage
            if not tuned:
                matrices[name] = [np.mean(stage, 0).tolist() for stage in zip(*rows, strict=True)]
        if seeds[0].step["sweep"] and not tuned:
            found = [store.record(seed.step["sweep"]["run_id"]).values for seed in seeds]
            sweeps[name] = (found[0]["alphas"], np.mean([one["accuracy"] for one in found], 0))
    grids = [figures.triangles(_few(matrices), "task", "after task", "accuracy, %")] if matrices else []
    yield Chapter(
        "As tasks arrive",
        "Mean test accuracy on the tasks so far, with a band of one deviation over seeds. "
        "Then each task's accuracy after each stage.",
        [figures.arrival(_few(arrivals)), *grids] if arrivals else [],
        missing="" if arrivals else "only final models were evaluated",
    )
    several = {name: sweep for name, sweep in _few(sweeps).items() if sweep[1].shape[1] > 1}
    yield Chapter(
        "The mixing weight α",
        "Each task's accuracy as the last task's weight grows and the others share the rest. "
        "Then the same points, as the price of the new task in accuracy on the old.",
        [figures.alpha_curves(_few(sweeps)), *([figures.trade_off(several)] if several else [])] if sweeps else [],
        missing="" if sweeps else "add `tune: [alpha]` or `alpha_sweep` to a study with merges",
    )


def explanations(analyses: Analyses, reasons: Mapping[str, str]) -> Iterator[Chapter]:
    planes, overlaps, merges = (analyses.get(kind, {}) for kind in ("plane", "overlap", "reliability"))
    yield Chapter(
        "The loss between tasks",
        "Validation loss over the plane through the starting weights and those after tasks 1 and 2, for the first "
        "seed. Merging works where the way from μ₁ to μ₂ stays low. Merges here weigh both equally. Only the mean "
        "lies in the plane; the others are drawn at their nearest point, and the legend gives each one's own loss.",
        [figures.loss_planes(planes)] if planes else [],
        missing=reasons.get("plane", ""),
    )
    mass, shared = ({name: one[key] for name, one in overlaps.items()} for key in ("mass", "overlap"))
    yield Chapter(
        "What each task rests on",
        "The Fisher's mass by layer, for the first seed. Then the overlap Σ √(F₁F₂) of tasks' Fishers, each scaled "
        "to sum to 1. Mode-IMM has to compromise only on weights that several tasks rest on.",
        [figures.fisher_mass(mass), figures.triangles(shared, "task", "task", "overlap, %")] if overlaps else [],
        missing=reasons.get("overlap", ""),
    )
    yield Chapter(
        "Calibration",
        "Accuracy against confidence on test examples, for the first seed: of the merged mean, and of the average "
        "of networks drawn from the merged posterior. Its prior precision τ is chosen on validation data. "
        "ECE is the expected calibration error. Bins with under ten examples are not drawn.",
        [figures.reliability(merges)] if merges else [],
        missing=reasons.get("reliability", ""),
    )


def _few(panels: Mapping[str, Any]) -> dict[str, Any]:
    return dict(list(panels.items())[:MOST_PANELS])
