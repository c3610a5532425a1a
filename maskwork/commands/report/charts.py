"""The scales of a report's charts. They are drawn as inline SVG, so that a page needs no script and no network."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import numpy as np

from maskwork.tasks.display import Plot

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b5b95", "#555555")
_MAX_POINTS = 400


class Series(NamedTuple):
    name: str
    colour: str
    points: np.ndarray
    dashed: bool = False


class Chart(NamedTuple):
    title: str
    series: Sequence[Series]
    xs: list[float]  # the ticks
    ys: list[float]
    plot: Plot | None = None  # or else it is over the steps
    is_share: bool = False
    width: int = 360  # between the outer ticks
    height: int = 196

    def x(self, value: float) -> float:
        return round(self.width * (value - self.xs[0]) / (self.xs[-1] - self.xs[0]), 1)

    def y(self, value: float) -> float:
        return round(self.height * (self.ys[-1] - value) / (self.ys[-1] - self.ys[0]), 1)


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """Round numbers that enclose the range."""
    span = high - low if high - low > 1e-9 * abs(high) else abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    step = max(next(unit * n for n in (1, 2, 5, 10) if span / (unit * n) <= 6), whole)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _thinned(points: np.ndarray) -> np.ndarray:
    """A long run's points, averaged in groups."""
    return np.array([group.mean(0) for group in np.array_split(points, min(len(points), _MAX_POINTS))])


def over_steps(title: str, series: Sequence[Series], is_share: bool = False) -> Chart | None:
    """None if there are no points."""
    if not (series := [one._replace(points=_thinned(one.points)) for one in series if len(one.points)]):
        return None
    steps, values = np.concatenate([one.points for one in series]).T
    return Chart(title, series, _ticks(0, steps.max(), whole=True), _ticks(values.min(), values.max()), None, is_share)


def against_diagonal(plot: Plot) -> Chart | None:
    """Both axes have one scale."""
    series = [Series(name, colour, np.array(own, float)) for (name, own), colour in zip(plot.series.items(), COLOURS)]
    if not (series := [one for one in series if len(one.points)]):
        return None
    every = np.concatenate([one.points for one in series])
    ticks = _ticks(every.min(), every.max())
    return Chart(plot.title, series, ticks, ticks, plot, height=360)
