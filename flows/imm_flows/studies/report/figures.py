"""The figures of a study's report. Panels that are compared with each other share their scales."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from imm_flows.pages.panels import COLOURS, heat_map, panel, styles, with_legend

LEAST_IN_BIN = 10
MOST_TASK_LINES = 10
Named = Mapping[str, Any]
Sweep = tuple[Sequence[float], Any]
"""Values of α, and an array of accuracy by α and task."""


def arrivals(learners: Mapping[str, Named]) -> dict[str, Figure]:
    """For each learner and merge, an array of accuracy by seed and by the number of tasks so far."""
    style = dict(zip(dict.fromkeys(name for one in learners.values() for name in one), styles(), strict=False))
    figures = {}
    for learner, merges in learners.items():
        figure, axes = panel("tasks so far", "accuracy on them, %")
        for name, accuracy in merges.items():
            tasks, mean = np.arange(accuracy.shape[1]) + 1, 100 * accuracy.mean(0)
            spread = 100 * accuracy.std(0, ddof=1) if len(accuracy) > 1 else 0
            axes.plot(tasks, mean, label=name, **style[name])
            axes.fill_between(tasks, mean - spread, mean + spread, color=style[name]["color"], alpha=0.15, lw=0)
        axes.locator_params("x", integer=True)
        figures[learner] = with_legend(figure)
    return on_one_scale(figures)


def on_one_scale(figures: dict[str, Figure]) -> dict[str, Figure]:
    limits = [limit for figure in figures.values() for limit in figure.axes[0].get_ylim()]
    for figure in figures.values():
        figure.axes[0].set_ylim(min(limits), max(limits))
    return figures


def triangle(rows: Sequence[Sequence[float]], x: str, y: str, unit: str) -> Figure:
    """A lower-triangular matrix of shares from 0 to 1."""
    return heat_map(100 * np.array([[*row, *[np.nan] * (len(rows) - len(row))] for row in rows]), x, y, unit)


def alpha_curve(sweep: Sweep) -> Figure:
    alphas, accuracy = sweep
    figure, axes = panel("α of the last task", "validation accuracy, %")
    tasks = list(enumerate(100 * accuracy.T, 1))[-MOST_TASK_LINES:]
    for (task, curve), style in zip(tasks, styles(), strict=False):
        axes.plot(alphas, curve, label=f"task {task}", **style)
    axes.plot(alphas, 100 * accuracy.mean(1), "--", color="grey", label="mean")
    return with_legend(figure)


def trade_off(sweeps: Mapping[str, Sweep]) -> Figure:
    figure, axes = panel("accuracy on the earlier tasks, %", "on the last task, %")
    for (name, (_, accuracy)), style in zip(sweeps.items(), styles(), strict=False):
        axes.plot(100 * accuracy[:, :-1].mean(1), 100 * accuracy[:, -1], label=name, **style)
    # The curves differ only near their corner, and far from it one task is lost anyway.
    corners = [100 * np.minimum(one[:, :-1].mean(1), one[:, -1]).max() for _, one in sweeps.values()]
    shown = (max(0, min(corners) - 2 * (101 - min(corners))), 101)
    axes.set(xlim=shown, ylim=shown)
    return with_legend(figure)


def loss_planes(planes: Named) -> dict[str, Figure]:
    losses = np.clip([plane["loss"] for plane in planes.values()], 1e-3, 1e3)
    figures = {}
    for (title, plane), loss in zip(planes.items(), losses, strict=True):
        figure, axes = panel("distance towards μ₁", "distance across")
        levels = np.geomspace(losses.min(), losses.max() * 1.01, 16)
        filled = axes.contourf(plane["x"], plane["y"], loss, levels=levels, norm=LogNorm(), cmap="viridis_r")
        outline: dict[str, Any] = {"markeredgecolor": "black", "linestyle": ""}
        for name, (x, y) in zip(("start", "μ₁", "μ₂"), plane["corners"], strict=True):
            axes.plot(x, y, "o", color="white", **outline)
            box = {"facecolor": "white", "alpha": 0.8, "pad": 1, "linewidth": 0}
            axes.annotate(name, (x, y), (6, 5), textcoords="offset points", bbox=box)
        for (name, (x, y, own)), marker, colour in zip(plane["merges"].items(), cycle("s^DvP"), cycle(COLOURS[3:6])):
            axes.plot(x, y, marker, color=colour, label=f"{name}: {own:.2f}", **outline)
        figure.colorbar(filled, label="mean loss of both tasks", format="%.3g", ticks=levels[::3]).minorticks_off()
        figures[title] = with_legend(figure)
    return figures


def fisher_mass(tasks: Sequence[Mapping[str, float]]) -> Figure:
    figure, axes = panel("layer", "share of the Fisher, %")
    layers = list(tasks[0])
    for (number, mass), style in zip(enumerate(tasks, 1), styles(), strict=False):
        axes.plot(100 * np.array(list(mass.values())) / (sum(mass.values()) or 1), label=f"task {number}", **style)
    every = math.ceil(len(layers) / 10)
    axes.set_xticks(range(0, len(layers), every), [name[-16:] for name in layers[::every]], rotation=45, ha="right")
    axes.set_ylim(bottom=0, auto=None)
    return with_legend(figure)


def reliability(found: Named) -> Figure:
    figure, axes = panel("confidence", "test accuracy")
    axes.plot([0, 1], [0, 1], ":", color="grey")
    names = {"mean": "merged weights", "sampled": f"draws, τ = {found['prior']:g}"}
    for (key, name), style in zip(names.items(), styles(), strict=False):
        least = min(LEAST_IN_BIN, max(count for *_, count in found[key]["curve"]))
        confidence, accuracy, _ = zip(*(one for one in found[key]["curve"] if one[2] >= least), strict=True)
        axes.plot(confidence, accuracy, label=f"{name}: ECE {100 * found[key]['error']:.1f}%", **style)
    return with_legend(figure)
