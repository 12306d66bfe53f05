"""The figures of a project's report. Updates are numbered as in its history."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from imm_flows.pages.panels import heat_map, panel, styles, with_legend

Series = Mapping[int, float]
"""A share from 0 to 1, by the update's number."""
MOST_TICKS = 10
LONGEST_NAME = 16


def over_updates(lines: Mapping[str, Series], y: str, turned_down: Sequence[int], *, from_zero: bool) -> Figure:
    """Updates that were turned down are crosses beside each line, so that the line shows only what was accepted."""
    figure, axes = panel("update", y)
    for (name, series), style in zip(lines.items(), styles(), strict=False):
        if kept := {number: 100 * share for number, share in series.items() if number not in turned_down}:
            axes.plot(list(kept), list(kept.values()), label=name, **style)
        if refused := {number: 100 * share for number, share in series.items() if number in turned_down}:
            axes.plot(list(refused), list(refused.values()), "x", color=style["color"], label=f"{name}, turned down")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    if from_zero:
        axes.set_ylim(0, max(5, 1.1 * axes.get_ylim()[1]))
    else:
        axes.set_ylim(min(95, axes.get_ylim()[0]), 101)
    return with_legend(figure)


def by_class(updates: Mapping[int, Mapping[str, float]], classes: Sequence[str]) -> Figure:
    shares = [[update.get(name, np.nan) for update in updates.values()] for name in classes]
    figure = heat_map(100 * np.array(shares), "update", "", "accuracy, %")
    axes, every = figure.axes[0], math.ceil(len(updates) / MOST_TICKS)
    axes.set_xticks(range(1, len(updates) + 1, every), map(str, list(updates)[::every]))
    names = [name if len(name) <= LONGEST_NAME else f"{name[:7]}…{name[-8:]}" for name in classes]
    axes.set_yticks(range(1, len(classes) + 1), names)
    figure.set_figheight(max(figure.get_figheight(), 0.7 + 0.19 * len(classes)))
    return figure
