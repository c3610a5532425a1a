"""Line charts as inline SVG, so that a report needs no script and no network."""

from __future__ import annotations

import math
from html import escape
from typing import NamedTuple, Sequence

import numpy as np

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


def line_chart(title: str, lines: Sequence[Line], percent: bool = False) -> str:
    """A figure, or nothing if there are no points."""
    drawn = [(line, _thinned(line.points)) for line in lines if line.points]
    if not drawn:
        return ""
    every = np.concatenate([points for _, points in drawn])
    xs, ys = _ticks(0, every[:, 0].max(), whole=True), _ticks(every[:, 1].min(), every[:, 1].max())

    def x_of(value: float) -> float:
        return round(_LEFT + value / xs[-1] * (_WIDTH - _LEFT - _RIGHT), 1)

    def y_of(value: float) -> float:
        return round(_TOP + (ys[-1] - value) / (ys[-1] - ys[0]) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [f'<text x="{x_of(xs[-1] / 2)}" y="{_HEIGHT - 2}" text-anchor="middle">step</text>']
    for y in ys:
        label = f"{100 * y:.3g}%" if percent else f"{y:,.5g}"
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y_of(y)}" y2="{y_of(y)}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y_of(y) + 4}" text-anchor="end">{label}</text>')
    parts += [f'<text x="{x_of(x)}" y="{_HEIGHT - 18}" text-anchor="middle">{x:,.0f}</text>' for x in xs]
    for line, points in drawn:
        path = " ".join(f"{x_of(x)},{y_of(y)}" for x, y in points)
        dashes = ' stroke-dasharray="5 4"' if line.dashed else ""
        parts.append(
            f'<polyline points="{path}" stroke="{line.colour}"{dashes}><title>{escape(line.name)}</title></polyline>'
        )
        if len(points) < 20:
            parts += [f'<circle cx="{x_of(x)}" cy="{y_of(y)}" r="2.5" fill="{line.colour}"/>' for x, y in points]
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>"
