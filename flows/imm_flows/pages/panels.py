"""Small figures with one plot each. Colours are Okabe and Ito's or viridis, and lines also differ by their markers."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
MARKERS = "os^Dv"
# A panel this wide fits a phone's screen without shrinking its text.
WIDTH_INCHES, HEIGHT_INCHES, LINE_INCHES = 3.6, 2.8, 0.19
MOST_ANNOTATED = 10


@contextmanager
def house_style() -> Iterator[None]:
    style: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def styles() -> Iterator[dict[str, Any]]:
    for colour, marker in zip(cycle(COLOURS), cycle(MARKERS)):
        yield {"color": colour, "marker": marker, "markersize": 4}


def panel(x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(WIDTH_INCHES, HEIGHT_INCHES), layout="constrained")
    return figure, figure.add_subplot(xlabel=x, ylabel=y)


def with_legend(figure: Figure) -> Figure:
    """Make the figure taller by a legend below its plot, where it can cover no data."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = max(1, min(3, 36 // (max(map(len, labels)) + 4)))
    labels = [textwrap.fill(label, 42) for label in labels]
    lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    figure.set_figheight(HEIGHT_INCHES + LINE_INCHES * lines)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1)
    return figure


def heat_map(percentages: NDArray[Any], x: str, y: str, unit: str) -> Figure:
    """Rows and columns are numbered from 1, and a NaN is left blank."""
    figure, axes = panel(x, y)
    rows, columns = percentages.shape
    extent = (0.5, columns + 0.5, rows + 0.5, 0.5)
    figure.colorbar(axes.imshow(percentages, vmin=0, vmax=100, extent=extent, aspect="auto"), label=unit)
    for row, column in np.argwhere(np.isfinite(percentages)).tolist() if columns <= MOST_ANNOTATED else ():
        value = percentages[row, column]
        colour, points = "black" if value > 60 else "white", 9 if columns < 7 else 7
        axes.text(column + 1, row + 1, f"{value:.0f}", ha="center", va="center", color=colour, size=points)
    axes.locator_params(integer=True, min_n_ticks=1)
    return figure


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160)
    return buffer.getvalue()
