"""The report's figures. Colours are Okabe and Ito's or viridis, and lines also differ by their markers."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
MARKERS = "os^Dv"
MOST_ANNOTATED = 10
LEAST_IN_BIN = 10
Named = Mapping[str, Any]


def _styles() -> Iterator[dict[str, Any]]:
    return (
        {"color": colour, "marker": marker, "markersize": 4} for colour, marker in zip(cycle(COLOURS), cycle(MARKERS))
    )


@contextmanager
def house_style() -> Iterator[None]:
    style: Any = {"text.parse_math": False, "font.size": 9, "axes.titlesize": 10, "legend.fontsize": 8}
    with matplotlib.rc_context(style | {"axes.spines.top": False, "axes.spines.right": False}):
        yield


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return buffer.getvalue()


def _panels(titles: Sequence[str], x: str, y: str, *, share: bool = False) -> tuple[Figure, list[Axes]]:
    columns = min(len(titles), 4)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(3.1 * columns + 0.8, 2.9 * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, sharey=share).flat)
    for panel, title in zip(panels, titles, strict=False):
        panel.set(title=title, xlabel=x)
    for panel in panels[::columns]:
        panel.set_ylabel(y)
    for panel in panels[len(titles) :]:
        panel.set_axis_off()
    return figure, panels[: len(titles)]


def arrival(learners: Mapping[str, Named]) -> Figure:
    """For each learner and merge, an array of accuracy by seed and by the number of tasks so far."""
    figure, panels = _panels(list(learners), "tasks so far", "accuracy on them, %", share=True)
    styles = dict(zip(dict.fromkeys(name for one in learners.values() for name in one), _styles(), strict=False))
    for panel, merges in zip(panels, learners.values(), strict=True):
        for name, accuracy in merges.items():
            tasks, mean = np.arange(accuracy.shape[1]) + 1, 100 * accuracy.mean(0)
            spread = 100 * accuracy.std(0, ddof=1) if len(accuracy) > 1 else 0
            panel.plot(tasks, mean, label=name, **styles[name])
            panel.fill_between(tasks, mean - spread, mean + spread, color=styles[name]["color"], alpha=0.15, lw=0)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.legend(frameon=False)
    return figure


def triangles(matrices: Named, x: str, y: str, unit: str) -> Figure:
    """Lower-triangular matrices of shares from 0 to 1, shown as percentages."""
    figure, panels = _panels(list(matrices), x, y)
    for panel, rows in zip(panels, matrices.values(), strict=True):
        size = len(rows)
        square = 100 * np.array([[*row, *[np.nan] * (size - len(row))] for row in rows])
        image = panel.imshow(square, vmin=0, vmax=100, extent=(0.5, size + 0.5, size + 0.5, 0.5))
        for row, column in np.argwhere(np.isfinite(square)) if size <= MOST_ANNOTATED else ():
            value = square[row, column]
            colour, points = "black" if value > 60 else "white", 9 if size < 7 else 6
            panel.text(column + 1, row + 1, f"{value:.0f}", ha="center", va="center", color=colour, size=points)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, ax=panels, label=unit, shrink=min(1, 5 / len(panels)))
    return figure


def alpha_curves(sweeps: Mapping[str, tuple[Sequence[float], Any]]) -> Figure:
    """For each method, its α values and an array of accuracy by α and task."""
    figure, panels = _panels(list(sweeps), "α of the last task", "validation accuracy, %", share=True)
    for panel, (alphas, accuracy) in zip(panels, sweeps.values(), strict=True):
        for (task, curve), style in zip(enumerate(100 * accuracy.T, 1), _styles(), strict=False):
            panel.plot(alphas, curve, label=f"task {task}", **style)
        panel.plot(alphas, 100 * accuracy.mean(1), "--", color="grey", label="mean")
    panels[0].legend(frameon=False)
    return figure


def trade_off(sweeps: Mapping[str, tuple[Sequence[float], Any]]) -> Figure:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    panel = figure.subplots()
    for (name, (_, accuracy)), style in zip(sweeps.items(), _styles(), strict=False):
        panel.plot(100 * accuracy[:, :-1].mean(1), 100 * accuracy[:, -1], label=name, **style)
    # The curves differ only near their corner, and far from it one task is lost anyway.
    corners = [100 * np.minimum(one[:, :-1].mean(1), one[:, -1]).max() for _, one in sweeps.values()]
    shown = (max(0, min(corners) - 2 * (101 - min(corners))), 100.5)
    panel.set(xlim=shown, ylim=shown)
    panel.set(xlabel="validation accuracy on the earlier tasks, %", ylabel="on the last task, %")
    figure.legend(frameon=False, loc="outside right upper")
    return figure


def loss_planes(planes: Named) -> Figure:
    figure, panels = _panels(list(planes), "distance towards μ₁", "distance across")
    losses = np.clip([plane["loss"] for plane in planes.values()], 1e-3, 1e3)
    levels = np.geomspace(losses.min(), losses.max() * 1.01, 16)
    for panel, plane, loss in zip(panels, planes.values(), losses, strict=True):
        filled = panel.contourf(plane["x"], plane["y"], loss, levels=levels, norm=LogNorm(), cmap="viridis_r")
        outline: dict[str, Any] = {"markeredgecolor": "black", "linestyle": ""}
        for name, (x, y) in zip(("start", "μ₁", "μ₂"), plane["corners"], strict=True):
            panel.plot(x, y, "o", color="white", **outline)
            box = {"facecolor": "white", "alpha": 0.8, "pad": 1, "linewidth": 0}
            panel.annotate(name, (x, y), (6, 5), textcoords="offset points", bbox=box)
        for (name, (x, y, own)), marker, colour in zip(plane["merges"].items(), cycle("s^DvP"), cycle(COLOURS[3:6])):
            panel.plot(x, y, marker, color=colour, label=f"{name}: {own:.2f}", **outline)
        panel.legend(loc="upper left", framealpha=0.85)
    figure.colorbar(
        filled, ax=panels, label="mean loss of both tasks", format="%.3g", ticks=levels[::3]
    ).minorticks_off()
    return figure


def fisher_mass(learners: Named) -> Figure:
    figure, panels = _panels(list(learners), "layer", "share of the Fisher, %", share=True)
    for panel, tasks in zip(panels, learners.values(), strict=True):
        layers = list(tasks[0])
        for (number, mass), style in zip(enumerate(tasks, 1), _styles(), strict=False):
            shares = 100 * np.array(list(mass.values())) / (sum(mass.values()) or 1)
            panel.plot(shares, label=f"task {number}", **style)
        every = math.ceil(len(layers) / 10)
        panel.set_xticks(range(0, len(layers), every), layers[::every], rotation=45, ha="right")
        panel.set_ylim(bottom=0, auto=None)
    panels[0].legend(frameon=False)
    return figure


def reliability(merges: Named) -> Figure:
    figure, panels = _panels(list(merges), "confidence", "test accuracy", share=True)
    for panel, found in zip(panels, merges.values(), strict=True):
        panel.plot([0, 1], [0, 1], ":", color="grey")
        names = {"mean": "mean", "sampled": f"draws, τ = {found['prior']:g}"}
        for (key, name), style in zip(names.items(), _styles(), strict=False):
            least = min(LEAST_IN_BIN, max(count for *_, count in found[key]["curve"]))
            confidence, accuracy, _ = zip(*(one for one in found[key]["curve"] if one[2] >= least), strict=True)
            panel.plot(confidence, accuracy, label=f"{name}: ECE {100 * found[key]['error']:.1f}%", **style)
        panel.legend(frameon=False, loc="lower right")
    return figure
