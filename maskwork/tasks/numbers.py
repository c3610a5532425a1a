"""`--target number`: each sample has one or several numbers, such as an age or a count."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwork.core.measure.intervals import Measure
from maskwork.core.measure.ridge import Aim
from maskwork.core.methods.regressor import Regressor, scale_of
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.base import Source
from maskwork.datasets.targets.numbers import Numbers
from maskwork.tasks.base import WHOLE_AND_UNMIXED, Result, Task
from maskwork.tasks.display import Metric, Plot, Table, breakdown, show_number
from maskwork.tasks.scorer import Scorer

MAE = Metric("mean_absolute_error", "mean absolute error", higher_is_better=False, is_share=False, most=math.inf)
RMSE = Metric("rmse", "RMSE", higher_is_better=False, is_share=False, most=math.inf)
R2 = Metric("r2", "R²", is_share=False, least=-math.inf)
_OF_THE_MEAN = MAE._replace(key="mean_predictor_error", title="error of the mean")
_PLOTTED_COLUMNS, _PLOTTED_POINTS = 8, 1000


def _per_column(metric: str, errors: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """All are `[samples, columns]`, and an empty cell has no weight. NaN for a column that has no such metric."""
    with np.errstate(invalid="ignore", divide="ignore"):

        def mean(values: np.ndarray) -> np.ndarray:
            return (values * weights).sum(0) / weights.sum(0)

        if metric != R2.key:
            return mean(np.abs(errors)) if metric == MAE.key else np.sqrt(mean(errors**2))
        variance = mean((truth - mean(truth)) ** 2)
        return np.where(variance > 1e-24 * mean(truth**2), 1 - mean(errors**2) / variance, np.nan)


def _over_columns(values: np.ndarray) -> float:
    return float(np.nanmean(values)) if not np.isnan(values).all() else math.nan


def _or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


class NumberScores(Scorer):
    """Each metric is the mean of the columns' own, as in scikit-learn."""

    def __init__(self, source: Source, spec: ModelSpec) -> None:
        super().__init__(source, spec)
        assert isinstance(source.targets, Numbers)
        self._truth, self._known = np.nan_to_num(source.targets.values), source.targets.known()
        self._predicted = np.zeros_like(self._truth)

    def take_in(self, indices: np.ndarray, outputs: Tensor) -> None:
        self._predicted[indices] = outputs.numpy()

    def measure(self, metric: str, indices: np.ndarray) -> Measure:
        truth, known = self._truth[indices], self._known[indices]
        errors = self._predicted[indices] - truth
        measure = Measure(
            lambda times: _over_columns(_per_column(metric, errors, truth, known * times[:, None])), len(truth)
        )
        if metric != MAE.key:
            return measure
        counts = known.sum(0)
        shares = np.abs(errors) * known * len(truth) / np.maximum(counts, 1) / np.count_nonzero(counts)
        return measure._replace(values=shares.sum(1))

    def details(self) -> dict[str, Any]:
        names, indices = self.source.targets.names, np.flatnonzero(self.read)
        truth, known, predicted = self._truth[indices], self._known[indices], self._predicted[indices]
        own_means = (truth * known).sum(0) / np.maximum(known.sum(0), 1)
        columns = {m.key: _per_column(m.key, predicted - truth, truth, known) for m in (MAE, RMSE, R2)}
        means = self.spec.target_facts.get("mean", own_means)
        columns[_OF_THE_MEAN.key] = _per_column(MAE.key, means - truth, truth, known)
        beaten = [name for name, own, usual in zip(names, columns[MAE.key], columns[_OF_THE_MEAN.key]) if own >= usual]
        distances = np.nan_to_num(np.abs(predicted - truth) * known / scale_of(self.spec)[1]).max(1)
        shown = np.linspace(0, len(indices) - 1, min(len(indices), _PLOTTED_POINTS)).astype(int)
        return {
            **{key: _or_none(_over_columns(values)) for key, values in columns.items()},
            **self.with_interval(MAE),
            "per_column": {
                name: {"count": int(known[:, c].sum()), **{key: _or_none(values[c]) for key, values in columns.items()}}
                for c, name in enumerate(names)
            },
            "scatter": {
                name: [[truth[row, c], predicted[row, c]] for row in shown if known[row, c] and self.is_finite]
                for c, name in enumerate(names[:_PLOTTED_COLUMNS])
            },
            "mistakes": [
                self.mistake(int(indices[row]), ", ".join(map(show_number, predicted[row])))
                for row in np.argsort(-distances, kind="stable")[: self.listed]
            ],
            "warnings": [f"For {name!r} the model does no better than always predicting the mean." for name in beaten],
        }


class NumberTask(Task[Numbers]):
    name = "number"
    noun = "regressor"
    targets = Numbers
    method = Regressor
    scorer = NumberScores
    metrics = (MAE, RMSE, R2)
    compared_by = (MAE.key, RMSE.key, R2.key)
    loss_title = MAE.title
    summarised = (_OF_THE_MEAN.key,)
    # A crop changes a count or a size, a flip changes a position or an angle, and brightness may be the label itself.
    defaults = dict(WHOLE_AND_UNMIXED, color_jitter=None)  # noqa: RUF012
    unused_settings = ("smoothing", "temperature", "uncertain", "generated_classes")

    def facts(self, train: Numbers) -> dict[str, Any]:
        columns = [
            column[~np.isnan(column)] if not np.isnan(column).all() else np.zeros(1) for column in train.values.T
        ]
        return {"mean": [float(c.mean()) for c in columns], "std": [float(c.std()) or 1.0 for c in columns]}

    def chance_loss(self, train: Numbers, smoothing: float, is_balanced: bool) -> float | None:
        return float(np.nanmean(np.abs(train.values - self.facts(train)["mean"])))

    def aim(self, targets: Numbers, spec: ModelSpec) -> Aim:
        mean, std = scale_of(spec)
        values = np.nan_to_num((targets.values - mean) / std).astype(np.float32)
        return super().aim(targets, spec)._replace(values=values.__getitem__)

    def headline(self, result: Result) -> str:
        usual = show_number(result[_OF_THE_MEAN.key])
        return f"{super().headline(result)} Always predicting the mean has an error of {usual}."

    def tables(self, result: Result) -> list[Table]:
        return [breakdown("Columns", ["column", "count"], result["per_column"], [*self.metrics, _OF_THE_MEAN])]

    def plots(self, result: Result) -> list[Plot]:
        return [
            Plot(f"{name}: prediction against truth", "truth", "prediction", {name: points})
            for name, points in result["scatter"].items()
        ]

    def for_libraries(self, weights: Weights) -> Weights:
        mean, std = map(torch.tensor, scale_of(weights.spec))
        head = {
            "head.weight": weights.tensors["head.weight"] * std[:, None],
            "head.bias": weights.tensors["head.bias"] * std + mean,
        }
        return weights._replace(spec=weights.spec.replace(target_facts={}), tensors={**weights.tensors, **head})
