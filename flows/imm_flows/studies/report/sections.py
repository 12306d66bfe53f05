"""The chapters that say what a study found."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from imm_flows.pages.page import Chapter, omitted
from imm_flows.store.records import Record
from imm_flows.store.store import Store
from imm_flows.studies.comparison import paired_differences
from imm_flows.studies.frames import summary
from imm_flows.studies.names import row_name
from imm_flows.studies.report import figures, glossary

MOST_PANELS = 24
MOST_LEARNERS = 4
MOST_OVERLAPS = 10
Analyses = Mapping[str, Mapping[str, Any]]
"""For each kind of analysis, its values by panel title."""


def results(frame: pd.DataFrame) -> Chapter:
    table = summary(frame)
    spread = " A figure with ± is the mean over seeds and its standard deviation." * (frame["seed"].nunique() > 1)
    text = f"Each row is one way to learn the tasks.{spread}"
    return Chapter("Results", text, table, glossary.explained(table.columns, glossary.COLUMNS))


def differences(frame: pd.DataFrame) -> Chapter:
    reference, found = paired_differences(frame)
    intervals = [
        "needs two seeds" if np.isnan(low) else f"{low:+.2f} to {high:+.2f}"
        for low, high in zip(found["low"], found["high"], strict=True)
    ]
    table = {"method": found["method"], "difference": found["difference"].map("{:+.2f}".format)}
    return Chapter(
        "Paired differences",
        f"Each row gives the points of accuracy above {reference}, the best method here that uses no old data, "
        "compared seed by seed. A difference whose interval includes zero may be chance. The intervals are "
        "Student's t, with no correction for the number of comparisons.",
        pd.DataFrame(table | {"95% interval": intervals}) if len(found) else None,
        left_out=[] if len(found) else ["the study has one method"],
    )


def curves(store: Store, results: Sequence[Record]) -> Iterator[Chapter]:
    methods: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    for result in results:
        methods[tuple(result.step[key] for key in ("learner", "merge", "tuned", "variant"))].append(result)
    arrivals: dict[str, dict[str, Any]] = defaultdict(dict)
    matrices, sweeps, final_only = {}, {}, []
    for (learner, merge, tuned, variant), seeds in methods.items():
        name, rows = row_name(learner, merge, tuned, variant), [seed.values["matrix"] for seed in seeds]
        if len(rows[0]) > 1:
            by_stage = np.array([[fmean(row) for row in matrix] for matrix in rows])
            arrivals[row_name(learner, "none", False, variant)][row_name(merge, "none", tuned)] = by_stage
            matrices[name] = [np.mean(stage, 0).tolist() for stage in zip(*rows, strict=True)]
        else:
            final_only.append(name)
        if seeds[0].step["sweep"] and not tuned:
            found = [store.record(seed.step["sweep"]["run_id"]).values for seed in seeds]
            sweeps[name] = (found[0]["alphas"], np.mean([one["accuracy"] for one in found], 0))
    unmeasured = omitted(final_only, "only the final model was evaluated")
    yield Chapter(
        "As tasks arrive",
        "Each panel is a learner, and each line a merge. It shows the mean test accuracy on the tasks so far, with a "
        "band of one standard deviation over seeds.",
        panels=figures.arrivals(_few(arrivals)),
        left_out=[unmeasured, _surplus(arrivals)],
    )
    yield Chapter(
        "Accuracy on each task",
        "A row is the model after one task, and a column is the task that it is tested on. A column that darkens "
        "downwards is a task being forgotten. Each figure is a mean over seeds.",
        panels={
            name: figures.triangle(one, "task", "after task", "accuracy, %") for name, one in _few(matrices).items()
        },
        left_out=[unmeasured, _surplus(matrices)],
    )
    yield _mixing(sweeps)


def _mixing(sweeps: Mapping[str, figures.Sweep]) -> Chapter:
    panels = figures.on_one_scale({name: figures.alpha_curve(sweep) for name, sweep in _few(sweeps).items()})
    tasks = max((accuracy.shape[1] for _, accuracy in sweeps.values()), default=0)
    if several := {name: sweep for name, sweep in _few(sweeps).items() if sweep[1].shape[1] > 1}:
        panels["The last task against the earlier ones"] = figures.trade_off(several)
    return Chapter(
        "The mixing weight α",
        "α is the share of a merge that the last task gets, and the others divide the rest. The panels show each "
        "task's validation accuracy as α grows, and then what the last task's gain costs the earlier ones.",
        panels=panels,
        left_out=[
            _surplus(sweeps) if sweeps else "it needs `tune: [alpha]` or `alpha_sweep` in a study with merges",
            f"the lines of all but the last {figures.MOST_TASK_LINES} tasks" * (tasks > figures.MOST_TASK_LINES),
        ],
    )


def explanations(frame: pd.DataFrame, analyses: Analyses, reasons: Mapping[str, str]) -> Iterator[Chapter]:
    planes, overlaps, merges = (analyses.get(kind, {}) for kind in ("plane", "overlap", "reliability"))
    learners = dict.fromkeys(
        row_name(one, "none", False, variant) for one, variant in frame[["learner", "variant"]].values
    )
    others = omitted(
        (name for name in learners if name not in {*overlaps, *planes}),
        f"this is drawn only for learners that the study's merges apply to, and for at most {MOST_LEARNERS} of those",
    )
    yield Chapter(
        "The loss between tasks",
        "The colour is the validation loss of the networks in the plane through the starting weights and those after "
        "tasks 1 and 2, μ₁ and μ₂, for the first seed. Merging works where the way from μ₁ to μ₂ stays light. The "
        "merges here weigh both tasks equally. Only the mean lies in the plane, so the others are drawn at their "
        "nearest point, and the legend gives each one's own loss.",
        panels=figures.loss_planes(planes),
        left_out=[reasons.get("plane", ""), others if planes else ""],
    )
    mass = figures.on_one_scale(
        {f"{name}: by layer": figures.fisher_mass(one["mass"]) for name, one in overlaps.items()}
    )
    shared = {
        f"{name}: overlap": figures.triangle(one["overlap"], "task", "task", "overlap, %")
        for name, one in overlaps.items()
    }
    yield Chapter(
        "Which weights each task depends on",
        "The Fisher information measures how much a task's predictions depend on each weight. The first panels show "
        "how it is spread over the layers, for the first seed. The others show how far two tasks depend on the same "
        "weights: Σ √(F₁F₂), with each Fisher scaled to sum to 1. Mode-IMM has to compromise only where they overlap.",
        panels=mass | shared,
        left_out=[
            reasons.get("overlap", ""),
            others if overlaps else "",
            f"the tasks after the first {MOST_OVERLAPS}" if overlaps and frame["task"].max() > MOST_OVERLAPS else "",
        ],
    )
    yield Chapter(
        "Calibration",
        "A calibrated model is right as often as it is confident, and so follows the diagonal. The expected "
        "calibration error (ECE) is its mean distance from it. One line is the merged network, and the other is the "
        "average of networks drawn from the merged posterior, whose prior precision τ is chosen on validation data. "
        "Both are for the first seed and one merge of each learner. Bins with under ten examples are not drawn.",
        panels={name: figures.reliability(found) for name, found in merges.items()},
        left_out=[reasons.get("reliability", ""), others if merges else ""],
    )


def _few(panels: Mapping[str, Any]) -> dict[str, Any]:
    return dict(list(panels.items())[:MOST_PANELS])


def _surplus(panels: Mapping[str, Any]) -> str:
    return omitted(list(panels)[MOST_PANELS:], f"a chapter has at most {MOST_PANELS} panels")
