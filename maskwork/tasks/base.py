"""What a task says about its kind of target."""

from __future__ import annotations

from typing import Any, ClassVar, Generic, Mapping, Sequence, TypeVar

import numpy as np
import torch
from torch import Tensor

from maskwork.config.schema.tasks import UNCUT
from maskwork.config.schema.values import Settings
from maskwork.core.measure.calibration import Calibration, slope
from maskwork.core.measure.ridge import Aim
from maskwork.core.measure.shares import squared_errors
from maskwork.core.methods.supervised import Supervised
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.samplers.order import Balance
from maskwork.datasets.targets.base import Targets
from maskwork.errors import UserError
from maskwork.geometry import Shape
from maskwork.tasks.display import Metric, Plot, Table, breakdown, only_the_worst
from maskwork.tasks.scorer import Scorer
from maskwork.wording import pluralise

Result = Mapping[str, Any]
T = TypeVar("T", bound=Targets)

# Defaults for labels that say where or how much: the model sees all of an image, with nothing blended in or erased.
WHOLE_AND_UNMIXED = {**UNCUT, "shrink": 0, "aa": None, "reprob": 0, "mixup": 0, "cutmix": 0, "mixup_prob": 1}


def aimed_at(aim: Aim, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    """The values, and 1 where they are known."""
    values = torch.from_numpy(aim.values(rows))
    return values, torch.ones_like(values) if aim.known is None else torch.from_numpy(aim.known[rows]).float()


class Task(Generic[T]):
    name: ClassVar[str]  # as in --target, and in model files
    noun: ClassVar[str] = "model"  # what a trained one is called
    targets: ClassVar[type[Targets]]  # reads, splits and loads the labels
    method: ClassVar[type[Supervised]]  # the head and the loss
    scorer: ClassVar[type[Scorer]]
    metrics: ClassVar[Sequence[Metric]]
    compared_by: ClassVar[Sequence[str]]  # the metrics that the scorer can `measure`; the first is the usual one
    loss_title: ClassVar[str] = "loss"
    summarised: ClassVar[Sequence[str]] = ()  # the keys of a result, beyond its metrics, that a run's summary keeps
    favours_rare: ClassVar[bool] = False  # whether a balanced fit decides without the shift of its calibration
    has_threshold: ClassVar[bool] = False  # whether `fit` takes --min_recall
    takes_video: ClassVar[bool] = True
    has_heat_maps: ClassVar[bool] = False
    heat_range: ClassVar[tuple[float, float] | None] = None  # of the evidence, if images are not each scaled alone
    raw_output: ClassVar[str] = "values"  # what the model itself gives, and its name in ONNX
    defaults: ClassVar[Mapping[str, Any]] = {}  # settings that win over a named recipe's
    unused_settings: ClassVar[Sequence[str]] = ()

    @property
    def is_dense(self) -> bool:
        """Whether the model gives a value for each pixel."""
        return self.method.is_dense

    # Training

    def check_settings(self, settings: Settings) -> None:
        """Of any command that makes or runs such a model."""

    def facts(self, train: T) -> dict[str, Any]:
        """What the model stores about its training labels."""
        return {}

    def can_predict(self, spec: ModelSpec, train: T) -> bool:
        """Whether a head with the facts of `spec` can go on to learn these labels."""
        return True

    def calibrated(self, spec: ModelSpec, outputs: Tensor, held: T, train: T, is_balanced: bool) -> ModelSpec:
        """Of a trained model, from its `outputs` for samples that were `held` out."""
        return spec

    def example_fields(self, spec: ModelSpec, shape: Shape) -> dict[str, np.ndarray]:
        """The label fields of a batch of one, for finding costs."""
        return dict.fromkeys(("label", "label_weight"), np.zeros((1, len(spec.outputs)), np.float32))

    def chance_loss(self, train: T, smoothing: float, is_balanced: bool) -> float | None:
        """Of a model that ignores the samples."""
        return None

    def balance(self, train: T, clips: int) -> tuple[Balance, dict[str, np.ndarray]]:
        """For --balance: how samples are drawn, and fields that every sample gets."""
        raise UserError(f"--balance draws classes equally often, and --target {self.name} has none. Leave it out.")

    # Fitting a head to frozen features

    def aim(self, targets: T, spec: ModelSpec) -> Aim:
        """The labels, in the units of the head's outputs."""
        fields = targets.batch(np.arange(len(targets.labelled())))
        known = fields["label_weight"] > 0 if "label_weight" in fields else None
        return Aim(fields["label"].astype(np.float32).__getitem__, None if known is None or known.all() else known)

    def other_scale(self, spec: ModelSpec, targets: T) -> ModelSpec | None:
        """A model whose head works in other units, if these labels make one worth trying."""
        return None

    def sample_weights(self, targets: T, rows: np.ndarray) -> np.ndarray:
        """For --balance."""
        return np.ones(len(rows))

    def calibration(self, outputs: Tensor, aim: Aim, targets: T, rows: np.ndarray) -> Calibration:
        """From the `outputs` for those rows of heads that had not seen them."""
        return slope(outputs, *aimed_at(aim, rows))

    def fit_errors(self, outputs: Tensor, aims: Tensor, counts: Tensor) -> Tensor:
        """For each sample, before calibration. They decide the shares of two encoders."""
        return squared_errors(outputs, aims, counts)

    def fit_metric(self, targets: T) -> str:
        return self.usual_metric(targets)

    # Metrics

    def metric(self, key: str) -> Metric:
        return next(metric for metric in self.metrics if metric.key == key)

    def usual_metric(self, targets: T) -> str:
        return self.compared_by[0]

    def deciding_metric(self, asked: str, targets: T) -> str:
        """The one that ranks models, where `asked` is a metric or auto."""
        return self.usual_metric(targets) if asked == "auto" else asked

    def check_metric(self, setting: str, key: str, allowed: Sequence[str]) -> None:
        if key not in ("auto", *allowed):
            raise UserError(
                f"{setting} cannot be {key!r} for --target {self.name}: it is auto or {' or '.join(allowed)}."
            )

    def metrics_by_value(self) -> Sequence[Metric]:
        """Those of `evaluate --by`."""
        return list(map(self.metric, self.compared_by))

    def shown_metrics(self, result: Result) -> list[Metric]:
        return [metric for metric in self.metrics if result.get(metric.key) is not None]

    def summary(self, result: Result) -> dict[str, Any]:
        """What a run's summary keeps of its last validation."""
        scores = [metric.key + end for metric in self.metrics for end in ("", "_interval")]
        return {key: result[key] for key in ("target", "count", "groups", *scores, *self.summarised) if key in result}

    # Showing a result

    def headline(self, result: Result) -> str:
        scores = ", ".join(metric.in_words(result) for metric in self.shown_metrics(result))
        groups = f" of {pluralise(result['groups'], 'group')}" if result.get("groups") else ""
        return f"{scores}, on {pluralise(result['count'], 'sample')}{groups}."

    def tables(self, result: Result) -> list[Table]:
        return []

    def table_by(self, by: Result, more: Sequence[Metric] = ()) -> Table:
        """Of a result's `by`, whose values may have `more` metrics."""
        parts, metrics = {value or "(empty)": own for value, own in by["values"].items()}, self.metrics_by_value()
        shown, note = only_the_worst(parts, metrics[0], "values")
        return breakdown(by["column"], [by["column"], "count"], shown, [*metrics, *more])._replace(note=note)

    def plots(self, result: Result) -> list[Plot]:
        return []

    # Predicting and exporting

    def answer(self, spec: ModelSpec, raw: Tensor) -> dict[str, Tensor]:
        """The `named_outputs` of that model."""
        return self.named_outputs(raw)

    def named_outputs(self, raw: Tensor) -> dict[str, Tensor]:
        """What a prediction says, from the model's output for one sample. The first is the answer itself.

        `tasks/outputs.py` writes them down. They are also traced for ONNX, so only tensor operations may make them.
        """
        return {self.raw_output: raw}

    def explained(self, raw: Tensor) -> Tensor:
        """What a heat map shows the evidence for, as a weight for each of the head's outputs."""
        return raw

    def for_libraries(self, weights: Weights) -> Weights:
        """With a head that timm and transformers can run."""
        raise UserError(f"timm and transformers have no model for --target {self.name}. Give --format onnx.")
