"""`--target number`: each sample has one or several numbers, such as an age or a count."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from maskwork.core.measure.intervals import Measure
from maskwork.core.measure.ridge import Aim
from maskwork.core.methods.regressor import Regressor, bounds_of, in_head_units, scale_of
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.base import Source
from maskwork.datasets.targets.numbers import Numbers
from maskwork.errors import UserError
from maskwork.tasks.base import WHOLE_AND_UNMIXED, Result, Task
from maskwork.tasks.display import Metric, Plot, Table, breakdown, show_number
from maskwork.tasks.scorer import GROSS, Scorer, named_cells, usual_error

MAE = Metric("mean_absolute_error", "mean absolute error", higher_is_better=False, is_share=False, most=math.inf)
RMSE = Metric("rmse", "RMSE", higher_is_better=False, is_share=False, most=math.inf)
R2 = Metric("r2", "R²", is_share=False, least=-math.inf)
SCALED = MAE._replace(key="scaled_error", title="error in standard deviations")
_OF_THE_MEAN = MAE._replace(key="mean_predictor_error", title="error of the mean")
_PLOTTED_COLUMNS, _PLOTTED_POINTS = 8, 1000
_LONG_TAIL = 1  # a skewness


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


def _columns(targets: Numbers) -> list[np.ndarray]:
    """The known labels of each, or a 0."""
    return [column[~np.isnan(column)] if not np.isnan(column).all() else np.zeros(1) for column in targets.values.T]


def _log_offset(labels: np.ndarray) -> float:
    """What is added to labels before their logarithm is taken, since some may be 0. It is 0 if they can have none."""
    return float(np.quantile(labels[labels > 0], 0.1)) if labels.min() >= 0 < labels.max() else 0.0


def _outlying(labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Each error, as a multiple of the largest that noise explains. One that is small beside the labels' own spread
    is never more. The median stands in for a model that is worse, as one is that has learned a gross error.
    """
    plain = np.abs(labels - np.median(labels))
    errors = min(np.abs(labels - predicted), plain, key=usual_error)
    return errors / (max(GROSS * usual_error(errors), usual_error(plain) / 2) or math.inf)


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
        if metric == SCALED.key:  # by the spread of these samples, which is the same for every model
            means = (truth * known).sum(0) / np.maximum(known.sum(0), 1)
            spreads = _per_column(RMSE.key, truth - means, truth, known)
            metric, errors = MAE.key, errors / np.where(spreads > 1e-12 * abs(means), spreads, scale_of(self.spec)[1])
        measure = Measure(
            lambda times: _over_columns(_per_column(metric, errors, truth, known * times[:, None])),
            len(truth),
            best=float(metric == R2.key),
        )
        if metric != MAE.key:
            return measure
        counts = known.sum(0)
        shares = np.abs(errors) * known * len(truth) / np.maximum(counts, 1) / np.count_nonzero(counts)
        return measure._replace(values=shares.sum(1))

    def cells(self, index: int) -> dict[str, str | float]:
        names, truth = self.source.targets.names, np.where(self._known[index], self._truth[index], np.nan)
        return {**named_cells("true", names, truth), **named_cells("predicted", names, self._predicted[index])}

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
            **(self.with_interval(SCALED) if len(names) > 1 else {}),
            "per_column": {
                name: {"count": int(known[:, c].sum()), **{key: _or_none(values[c]) for key, values in columns.items()}}
                for c, name in enumerate(names)
            },
            "scatter": {
                name: [[truth[row, c], predicted[row, c]] for row in shown if known[row, c] and self.is_finite]
                for c, name in enumerate(names[:_PLOTTED_COLUMNS])
            },
            "mistakes": self._listed(indices[np.argsort(-distances, kind="stable")]),
            "warnings": [f"For {name!r} the model does no better than always predicting the mean." for name in beaten],
        }

    def suspects(self, details: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Errors may grow with the labels, so one that is too large must also be too large as a factor."""
        worst = np.zeros(len(self.source))
        for column, is_known in enumerate((self._known & self.read[:, None]).T):
            labels, predicted = self._truth[is_known, column], self._predicted[is_known, column]
            if len(labels):
                found = _outlying(labels, predicted)
                if offset := _log_offset(labels):
                    found *= _outlying(np.log(labels + offset), np.log(predicted.clip(0) + offset)) > 0.5
                worst[is_known] = np.maximum(worst[is_known], found)
        return self._listed(np.argsort(-worst, kind="stable")[: np.count_nonzero(worst > 1)])

    def _listed(self, indices: np.ndarray) -> list[dict[str, Any]]:
        shown = indices[: self.listed].tolist()
        return [self.mistake(index, ", ".join(map(show_number, self._predicted[index]))) for index in shown]


class NumberTask(Task[Numbers]):
    name = "number"
    noun = "regressor"
    targets = Numbers
    method = Regressor
    scorer = NumberScores
    metrics = (MAE, RMSE, R2, SCALED)
    compared_by = (MAE.key, RMSE.key, R2.key, SCALED.key)
    loss_title = MAE.title
    summarised = (_OF_THE_MEAN.key,)
    # A crop changes a count or a size, a flip changes a position or an angle, and brightness may be the label itself.
    defaults = dict(WHOLE_AND_UNMIXED, color_jitter=None)  # noqa: RUF012
    unused_settings = ("smoothing", "temperature", "uncertain", "generated_classes")

    def facts(self, train: Numbers) -> dict[str, Any]:
        columns = _columns(train)
        facts = {name: [float(getattr(column, name)()) for column in columns] for name in ("mean", "min", "max")}
        return {**facts, "std": [float(column.std()) or 1.0 for column in columns]}

    def can_predict(self, spec: ModelSpec, train: Numbers) -> bool:
        least, most = bounds_of(spec)
        return not ((train.values < least) | (train.values > most)).any()

    def chance_loss(self, train: Numbers, smoothing: float, is_balanced: bool) -> float | None:
        return float(np.nanmean(np.abs(train.values - self.facts(train)["mean"])))

    def aim(self, targets: Numbers, spec: ModelSpec) -> Aim:
        values = in_head_units(torch.from_numpy(targets.values), spec).nan_to_num().float().numpy()
        return super().aim(targets, spec)._replace(values=values.__getitem__)

    def other_scale(self, spec: ModelSpec, targets: Numbers) -> ModelSpec | None:
        """Logarithms for the columns with a long tail, whose few large labels would decide a straight line."""
        units = []
        for labels, mean, std in zip(_columns(targets), *scale_of(spec)):
            if (((labels - mean) / std) ** 3).mean() > _LONG_TAIL and (offset := _log_offset(labels)):
                logs = np.log(labels + offset)
                units.append([offset, float(logs.mean()), float(logs.std())])
            else:
                units.append([0.0, mean, std])
        has_any = any(offset for offset, _, _ in units)
        return spec.replace(target_facts={**spec.target_facts, "log_scale": units}) if has_any else None

    def usual_metric(self, targets: Numbers) -> str:
        return SCALED.key if len(targets.names) > 1 else MAE.key

    def deciding_metric(self, asked: str, targets: Numbers) -> str:
        """Errors in different units cannot be added up. R² is the squared error in each column's own spread."""
        if len(targets.names) > 1:
            return R2.key if asked in (RMSE.key, R2.key) else SCALED.key
        return MAE.key if asked in ("auto", SCALED.key) else asked

    def metrics_by_value(self) -> Sequence[Metric]:
        """The others depend on the spread of each value's own labels."""
        return MAE, RMSE

    def headline(self, result: Result) -> str:
        usual = show_number(result[_OF_THE_MEAN.key])
        return f"{super().headline(result)} Always predicting the mean has an error of {usual}."

    def tables(self, result: Result) -> list[Table]:
        return [breakdown("Columns", ["column", "count"], result["per_column"], [MAE, RMSE, R2, _OF_THE_MEAN])]

    def plots(self, result: Result) -> list[Plot]:
        return [
            Plot(f"{name}: prediction against truth", "truth", "prediction", {name: points})
            for name, points in result["scatter"].items()
        ]

    def for_libraries(self, weights: Weights) -> Weights:
        if "log_scale" in weights.spec.target_facts:
            raise UserError("This head works on a log scale, which timm and transformers lack. Give --format onnx.")
        mean, std = map(torch.tensor, scale_of(weights.spec))
        head = {
            "head.weight": weights.tensors["head.weight"] * std[:, None],
            "head.bias": weights.tensors["head.bias"] * std + mean,
        }
        return weights._replace(spec=weights.spec.replace(target_facts={}), tensors={**weights.tensors, **head})
