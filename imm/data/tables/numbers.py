"""The code of one number: a smoothly clipped standard score, and a piecewise-linear code over quantile bins.

The bins follow Gorishniy, Rubachev and Babenko, "On Embeddings for Numerical Features in Tabular Deep Learning".
"""

import math
from dataclasses import dataclass

import numpy as np

from imm.data.tables.values import Values

MIN_ROWS = 5
"""Nothing is stored that fewer rows than this stand behind."""
BINS = 30
CLIP = 3
_TAILS = np.array([1, 3, 9, 27])  # further bins, at these deviations beyond each end
FULL_WIDTH = 1 + BINS + 2 * len(_TAILS)
_SETTLED_ROWS = 100
_LARGEST = 1e150  # its square is finite


@dataclass(frozen=True)
class NumberCode:
    start: int
    """The slot of the standard score. A slot for each bin follows it."""
    centre: float
    scale: float
    edges: tuple[float, ...]
    rows: int = _SETTLED_ROWS
    """How many rows it was fitted on, up to 100, or 0 if they were too few or all alike."""
    part: str = ""
    """The weekday, month or hour, if it codes that part of a date."""

    @classmethod
    def fit(cls, values: Values, start: int, room: int) -> "NumberCode":
        """A code of at most `room` slots. No stored figure is one row's value."""
        values = np.sort(values[np.isfinite(values)].clip(-_LARGEST, _LARGEST))
        bins = min(BINS, room - 1 - 2 * len(_TAILS))
        if len(kept := _without_extremes(values)):
            scale = _rounded(kept.std(), kept.std() / 10) or 1.0
            centre = _rounded(kept.mean(), scale / 10)
            inner, rows = _edges(values, max(bins, 1)), min(len(values), _SETTLED_ROWS)
        else:
            size = np.median(np.abs(values)) if len(values) else 0
            centre, scale, inner, rows = 0.0, 10.0 ** round(math.log10(size or 1)), np.zeros(1), 0
        edges = np.unique(np.concatenate([inner[0] - scale * _TAILS, inner, inner[-1] + scale * _TAILS]))
        return cls(start, centre, scale, tuple(float(f"{edge:.15g}") for edge in edges) if bins > 0 else (), rows)

    @property
    def width(self) -> int:
        return max(1, len(self.edges))

    @property
    def is_settled(self) -> bool:
        return self.rows >= _SETTLED_ROWS

    def is_outgrown_by(self, values: Values) -> bool:
        """Whether these values would give a much better code than the few or constant ones behind this one."""
        enough = int(np.isfinite(values).sum()) >= (max(_SETTLED_ROWS, 2 * self.rows) if self.rows else 0)
        return not self.is_settled and enough and varies(values)

    def reaches(self, values: Values) -> np.ndarray:
        return np.asarray(np.abs(values - self.centre) <= _TAILS[-1] * self.scale)

    def position(self, values: Values | float) -> Values:
        """How many bins lie below each value, with a fraction for the bin that it is in."""
        return np.asarray(np.interp(values, self.edges or [0], np.arange(self.width)))

    def encode(self, values: Values) -> list[Values]:
        """The clipped score and the position. A blank counts as the centre, which leaves every slot at zero."""
        values = np.where(np.isnan(values), self.centre, values.clip(-_LARGEST, _LARGEST))
        return [CLIP * np.tanh((values - self.centre) / self.scale / CLIP), self.position(values)]


def varies(values: Values) -> bool:
    """Whether enough of these values differ to fit a code on."""
    return len(_without_extremes(np.sort(values[np.isfinite(values)]))) > 0


def _without_extremes(ordered: Values) -> Values:
    """The values with the outermost drawn in, so that a few wild cells set no scale. Nothing if no spread is left."""
    if len(ordered) >= 2 * MIN_ROWS:
        for cut in (2 + len(ordered) // 200, 2):
            if ordered[cut] < ordered[-1 - cut]:
                return ordered.clip(ordered[cut], ordered[-1 - cut])
    return ordered[:0]


def _edges(ordered: Values, bins: int) -> Values:
    distinct, counts = np.unique(ordered, return_counts=True)
    common = counts >= MIN_ROWS
    if 2 <= common.sum() <= bins + 1 and counts[common].sum() >= 0.95 * len(ordered):
        return distinct[common]
    # A value that fills most of the column counts as one bin's worth, or every edge would be that value.
    pool = distinct.repeat(np.minimum(counts, max(2 * MIN_ROWS, (len(ordered) - int(counts.max())) // bins)))
    pool = pool[2:-2]
    starts = np.linspace(0, len(pool) - MIN_ROWS, min(bins + 1, len(pool) // MIN_ROWS)).astype(int)
    edges = np.unique([pool[start : start + MIN_ROWS].mean() for start in starts])
    if len(edges) == 1:
        return np.array([_rounded(edges[0], np.ptp(pool) or abs(edges[0]) or 1)])
    gaps = np.diff(edges)
    nearest = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
    return np.unique([_rounded(edge, gap) for edge, gap in zip(edges, nearest, strict=True)])


def _rounded(value: float, precision: float) -> float:
    """Round to the power of ten at or below `precision`."""
    return round(float(value), -math.floor(math.log10(max(precision, 1 / _LARGEST)))) or 0.0
