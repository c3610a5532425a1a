"""Setting models against the first on the same samples, and saying whether a difference is more than noise."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from maskwork.core.measure.intervals import Measure, difference_interval, for_folds, score_interval
from maskwork.tasks.base import Task
from maskwork.tasks.display import Metric, Table


def compare_measures(
    task: Task,
    key: str,
    names: Sequence[str],
    measures: Sequence[Measure],
    groups: np.ndarray | None,
    in_folds: bool = False,
) -> dict[str, Any]:
    metric, first = task.metric(key), measures[0]
    widened = for_folds if in_folds else lambda value, interval: interval
    models: list[dict[str, Any]] = [
        {
            "name": name,
            "score": one.value,
            "interval": metric.within_bounds(widened(one.value, score_interval(one, groups))),
        }
        for name, one in zip(names, measures)
    ]
    for model, measure in zip(models[1:], measures[1:]):
        difference, interval = model["score"] - models[0]["score"], difference_interval(measure, first, groups)
        verdict = f"{model['name']} {_verdict(metric, names[0], difference, interval)}"
        model.update(
            difference=difference, difference_interval=interval and list(map(float, interval)), verdict=verdict
        )
    return {"target": task.name, "metric": key, "count": first.count, "models": models}


def _verdict(metric: Metric, first: str, difference: float, interval: Sequence[float] | None) -> str:
    unit = " points" if metric.is_share else f" in {metric.title}"
    if interval is None:
        return f"cannot be judged against {first}: there are too few independent samples for a verdict."
    low, high = interval
    span = f"{unit} (95% interval {metric.show_change(low)} to {metric.show_change(high)})"
    if low <= 0 <= high:
        change = metric.show_change(difference)
        return f"differs from {first} by {change}{span}, which could be noise: these samples show no clear difference."
    word = "better" if (low > 0) == metric.higher_is_better else "worse"
    return f"is {word} than {first} by {metric.show_change(abs(difference))[1:]}{span}, which is more than noise."


def comparison_table(task: Task, result: Mapping[str, Any]) -> Table:
    metric = task.metric(result["metric"])
    rows: list[list[str]] = []
    for model in result["models"]:
        figures = [model["difference"], *(model["difference_interval"] or ())] if rows else []
        changes = list(map(metric.show_change, figures))
        own = [model.get("judged_by", task.noun), metric.show(model["score"]), metric.show_span(model["interval"])]
        rows.append([model["name"], *own, "".join(changes[:1]), " to ".join(changes[1:])])
    return Table("Comparison", ["model", "judged by", metric.title, "95% interval", "difference", "95% interval"], rows)


def gain_in_words(task: Task, adapted: Mapping[str, Any]) -> list[str]:
    """What a fit's summary says of its adapted encoder."""
    metric, (frozen, both) = task.metric(adapted["comparison"]["metric"]), adapted["comparison"]["models"]
    size = " x ".join(map(str, adapted["input_size"][::-1]))
    use = {
        0: "The adapted encoder earns nothing here, so the model has only the frozen one.",
        1: f"The frozen encoder adds nothing here, so the model has only the adapted one, at {size} px.",
    }.get(
        adapted["share"],
        f"The head reads both encoders. The adapted one, at {size} px, has a share of {adapted['share']:.0%}.",
    )
    return [f"The frozen encoder alone has {metric.show(frozen['score'])}. {both['verdict']}", use]
