"""Results as the terminal and the report both show them. All text is plain, and is escaped where it is shown."""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple, Sequence

_MOST_LISTED, _WORST = 100, 30  # rows


class Metric(NamedTuple):
    key: str  # in results
    title: str
    higher_is_better: bool = True
    is_share: bool = True  # and so shown in per cent
    least: float = 0.0
    most: float = 1.0

    def show(self, value: float | None) -> str:
        return percent(value) if self.is_share else show_number(value)

    def show_span(self, interval: Sequence[float] | None) -> str:
        return " to ".join(map(self.show, interval or ()))

    def in_words(self, result: Mapping[str, Any]) -> str:
        interval = result.get(f"{self.key}_interval")
        span = f" (95% interval {self.show_span(interval)})" if interval else ""
        return f"{self.title} {self.show(result[self.key])}{span}"

    def show_change(self, value: float) -> str:
        return f"{100 * value:+.1f}" if self.is_share else "+" * (value >= 0) + show_number(value)

    def within_bounds(self, interval: Sequence[float] | None) -> list[float] | None:
        return [min(max(float(value), self.least), self.most) for value in interval] if interval else None


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    shades: Sequence[Sequence[float]] = ()  # for each cell: from -1 for bad to 1 for good


class Plot(NamedTuple):
    title: str
    x_title: str
    y_title: str
    series: dict[str, Sequence[Sequence[float]]]  # points, by name
    joined: bool = False  # whether the points of a series make a line


def breakdown(title: str, header: Sequence[str], parts: Mapping[str, Any], metrics: Sequence[Metric]) -> Table:
    """A row for each class or column. `header` has the titles of its name and its count."""
    titles, rows = list(header), [[name, f"{own['count']:,}"] for name, own in parts.items()]
    if any("groups" in own for own in parts.values()):
        titles, rows = [*titles, "groups"], [[*row, f"{own['groups']:,}"] for row, own in zip(rows, parts.values())]
    for metric in metrics:
        interval = f"{metric.key}_interval"
        has_interval = any(interval in own for own in parts.values())
        titles += [metric.title, *["95% interval"] * has_interval]
        for row, own in zip(rows, parts.values()):
            row += [metric.show(own.get(metric.key)), *[metric.show_span(own.get(interval))] * has_interval]
    return Table(title, titles, rows)


def only_the_worst(parts: Mapping[str, Any], metric: Metric, noun: str) -> tuple[Mapping[str, Any], str]:
    """Of too many rows for a `breakdown`, with a note that says so."""
    if len(parts) <= _MOST_LISTED:
        return parts, ""
    sign, scored = 1 if metric.higher_is_better else -1, [name for name in parts if parts[name][metric.key] is not None]
    worst = sorted(scored, key=lambda name: (sign * parts[name][metric.key], -parts[name]["count"]))[:_WORST]
    return {name: parts[name] for name in worst}, f"The {len(worst)} worst of {len(parts):,} {noun}; --json has all."


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def show_number(value: float | None) -> str:
    """Three or four figures, and never an exponent for a large number."""
    if value is None or not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"
