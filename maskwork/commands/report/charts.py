"""Charts as inline SVG, so that a report needs no script and no network."""

from __future__ import annotations

import math
from html import escape
from typing import NamedTuple, Sequence

import numpy as np

from maskwork.tasks.display import Plot

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b5b95", "#555555")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 240, 58, 22, 10, 34
_MAX_POINTS = 400


class Line(NamedTuple):
    name: str
    colour: str
    points: Sequence[tuple[float, float]]
    dashed: bool = False


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """Round numbers that enclose the range."""
    span = high - low if high - low > 1e-9 * abs(high) else abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    step = max(next(unit * n for n in (1, 2, 5, 10) if span / (unit * n) <= 6), whole)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _thinned(points: Sequence[tuple[float, float]]) -> np.ndarray:
    """A long run's points, averaged in groups."""
    return np.array([group.mean(0) for group in np.array_split(np.array(points, float), min(len(points), _MAX_POINTS))])


class _Axes(NamedTuple):
    xs: list[float]  # the ticks
    ys: list[float]
    height: int = _HEIGHT

    def place(self, x: float, y: float) -> tuple[float, float]:
        across, down = (x - self.xs[0]) / (self.xs[-1] - self.xs[0]), (self.ys[-1] - y) / (self.ys[-1] - self.ys[0])
        return round(_LEFT + across * (_WIDTH - _LEFT - _RIGHT), 1), round(
            _TOP + down * (self.height - _TOP - _BOTTOM), 1
        )

    def line(self, points: np.ndarray, name: str, colour: str, dashed: bool = False) -> str:
        path = " ".join("{},{}".format(*self.place(x, y)) for x, y in points)
        dashes = ' stroke-dasharray="5 4"' if dashed else ""
        return f'<polyline points="{path}" stroke="{colour}"{dashes}><title>{escape(name)}</title></polyline>'

    def dots(self, points: np.ndarray, colour: str, opacity: float = 1) -> str:
        circles = "".join('<circle cx="{}" cy="{}" r="2.5"/>'.format(*self.place(x, y)) for x, y in points)
        return f'<g fill="{colour}" fill-opacity="{opacity}">{circles}</g>'

    def figure(self, title: str, x_title: str, drawn: Sequence[str], percent: bool = False, below: str = "") -> str:
        middle = (_LEFT + _WIDTH - _RIGHT) / 2
        parts = [f'<text x="{middle}" y="{self.height - 2}" text-anchor="middle">{escape(x_title)}</text>']
        for y in self.ys:
            label, at = f"{100 * y:.3g}%" if percent else f"{y:,.5g}", self.place(self.xs[0], y)[1]
            parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{at}" y2="{at}"/>')
            parts.append(f'<text x="{_LEFT - 6}" y="{at + 4}" text-anchor="end">{label}</text>')
        for x in self.xs:
            parts.append(
                f'<text x="{self.place(x, self.ys[0])[0]}" y="{self.height - 18}" text-anchor="middle">{x:,.10g}</text>'
            )
        body = "".join([*parts, *drawn])
        svg = f'<svg viewBox="0 0 {_WIDTH} {self.height}" role="img" aria-label="{escape(title)}">{body}</svg>'
        return f"<figure><figcaption>{escape(title)}</figcaption>{svg}{below}</figure>"


def line_chart(title: str, lines: Sequence[Line], percent: bool = False) -> str:
    """A figure over the steps, or nothing if there are no points."""
    drawn = [(line, _thinned(line.points)) for line in lines if line.points]
    if not drawn:
        return ""
    every = np.concatenate([points for _, points in drawn])
    axes = _Axes(_ticks(0, every[:, 0].max(), whole=True), _ticks(every[:, 1].min(), every[:, 1].max()))
    parts = [axes.line(points, line.name, line.colour, line.dashed) for line, points in drawn]
    parts += [axes.dots(points, line.colour) for line, points in drawn if len(points) < 20]
    return axes.figure(title, "step", parts, percent)


def xy_chart(plot: Plot) -> str:
    """Both axes have one scale, and the diagonal is drawn."""
    series = [
        (name, np.array(points, float), colour)
        for (name, points), colour in zip(plot.series.items(), COLOURS)
        if len(points)
    ]
    if not series:
        return ""
    every = np.concatenate([points for _, points, _ in series])
    ticks = _ticks(every.min(), every.max())
    axes = _Axes(ticks, ticks, _WIDTH - _LEFT - _RIGHT + _TOP + _BOTTOM)
    ends = (*axes.place(ticks[0], ticks[0]), *axes.place(ticks[-1], ticks[-1]))
    parts = ['<line class="diagonal" x1="{}" y1="{}" x2="{}" y2="{}"/>'.format(*ends)]
    parts.append(
        f'<text transform="rotate(-90)" x="{-_WIDTH / 2}" y="12" text-anchor="middle">{escape(plot.y_title)}</text>'
    )
    parts += [
        axes.line(points, name, colour) if plot.joined else axes.dots(points, colour, 0.6)
        for name, points, colour in series
    ]
    keys = " ".join(
        f'<small><span class="key" style="background:{colour}"></span>{escape(name)}</small>'
        for name, _, colour in series
    )
    return axes.figure(plot.title, plot.x_title, parts, below=f'<p class="note">{keys}</p>' if len(series) > 1 else "")
