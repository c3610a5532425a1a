"""Fitting a head to a frozen encoder's features, and scoring it on samples that it has not seen."""

from __future__ import annotations

import copy
import functools
import logging
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from maskwork.config.resolving.limits import machine_memory
from maskwork.config.schema.tasks import FitConfig, FitSettings
from maskwork.core.measure.calibration import Calibration
from maskwork.core.measure.near_duplicates import Pairs, near_duplicates, projection
from maskwork.core.measure.ridge import Linear, Ridge, in_parts
from maskwork.core.measure.shares import best_share, squared_length
from maskwork.core.methods.base import Tensors
from maskwork.core.methods.pooled import feature_parts
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.splitting.folds import folds_of
from maskwork.errors import UserError
from maskwork.jobs.fit.review import Duplicate, duplicates_that_matter
from maskwork.jobs.use.features import Features
from maskwork.jobs.use.inference import Inference
from maskwork.tasks import task_of
from maskwork.tasks.base import aimed_at
from maskwork.tasks.scorer import Scorer

log = logging.getLogger(__name__)

_FOLDS, _MANY_LABELS, _FOLDS_HELD_OUT = 10, 5000, 2
_ENOUGH_TO_CHOOSE = 1000  # samples, for the encoders' shares


class Fitted(NamedTuple):
    tensors: Tensors  # of the head that has learned from all the training samples
    scorer: Scorer  # of the cross-validation
    validation: Scorer | None
    rows: np.ndarray  # the training samples that could be read
    folds: np.ndarray  # for each of those its fold, or -1 if it is only learned from
    duplicates: list[Duplicate]
    warnings: list[str]
    bad_files: list[str]
    computed: int  # samples or views that the store did not have
    share: float = 0.0  # of an adapted encoder. At 0 the head does not read it
    trial: Sequence[Scorer] = ()  # where there is one, the cross-validation without it and with it
    stored: Mapping[str, Any] = {}  # the fields of the model's spec that go with the `tensors`


def fit_linear(
    inference: Inference,
    encoders: Sequence[Weights],
    spec: ModelSpec,
    sources: Mapping[str, Source],
    settings: FitSettings,
    folds: np.ndarray | None = None,
) -> Fitted:
    """`sources` begin with the training split, and `spec` describes the whole model. `folds` are an earlier fit's.

    `encoders` are those of `without_head`.
    """
    features = SplitFeatures(inference, encoders, sources)
    head, duplicates = Head(features, spec, settings), []
    if folds is None:
        pairs = head.near_duplicates()
        folds, duplicates = head.folds(pairs), list(duplicates_that_matter(sources, pairs))
    (calibration, scorer), share, trial = head.cross_validate(folds, lambda rows: 0.0), 0.0, []
    # Fine-tuning has fixed its units by now, and the other pools are for libraries that have no other scale.
    if isinstance(settings, FitConfig) and spec.pool == "levels" and (other := head.on_other_scale()):
        tried = other.cross_validate(folds, lambda rows: 0.0)
        if gain_in([scorer, tried[1]]) > 0:
            head, (calibration, scorer) = other, tried
    if spec.adapted:
        tried = head.cross_validate(folds, head.share_for)
        trial = [scorer, tried[1]]
        if gain_in(trial) >= 0 and (share := head.share_for(head.rows)):
            calibration, scorer = tried
    linear = head.solve(head.rows, share).rescaled(*calibration)
    held = head.validated(linear, share, scorer.spec) if "validation" in sources else None
    findings = duplicates, head.warnings, features.bad_files, features.computed
    stored = scorer.spec.model_dump(include={"target_facts", "logit_shift"})
    return Fitted(head.tensors(linear, share), scorer, held, head.rows, folds, *findings, share, trial, stored)


def gain_in(trial: Sequence[Scorer]) -> float:
    """How much better the second is than the first, by the metric of `fit`."""
    task = task_of(trial[0].spec)
    metric = task.metric(task.fit_metric(trial[0].source.targets))
    first, second = (one.measure(metric.key, np.flatnonzero(one.read)).value for one in trial)
    return second - first if metric.higher_is_better else first - second


def folds_for(source: Source, rows: np.ndarray, groups: np.ndarray, count: int, settings: FitSettings) -> np.ndarray:
    folds = folds_of(source.targets.strata(1 / count)[rows], groups[rows], count, settings.seed)
    if not folds.any():
        raise UserError(
            "There is only one training sample or group, so none could test the head. Add others, or cut a single "
            "large image and its mask into several."
        )
    return folds


class SplitFeatures:
    """The `values` of several splits, one after another, and of each encoder side by side.

    The test split is only searched for copies, by the frozen encoder. It is not sped up, so that `evaluate` finds its
    features, and nor is an adapted encoder, which is quick.
    """

    def __init__(self, inference: Inference, encoders: Sequence[Weights], sources: Mapping[str, Source]) -> None:
        lengths, encoder = list(map(len, sources.values())), encoders[-1]
        width = len(feature_parts(encoder.spec)) * encoder.spec.encoder.width
        _check_memory(sum(lengths), len(encoders) * width)
        self.sources, self.values = sources, torch.zeros(sum(lengths), len(encoders) * width, dtype=torch.float16)
        self.read, self.rows, each = {}, {}, []  # each split's readable samples: their indices, and their rows
        for (name, source), first in zip(sources.items(), np.cumsum([0, *lengths]).tolist()):
            part, title = self.values[first : first + len(source)], f"Features of the {name} split"
            each.append(Features(inference.exact() if name == "test" else inference, encoder, source, for_head=True))
            try:
                self.read[name] = each[-1].fill(part[:, -width:], title)
                if len(encoders) > 1 and name != "test":
                    Features(inference.exact(), encoders[0], source, for_head=True).fill(part[:, :width], title)
            except UserError as error:
                raise UserError(f"In the {name} split: {error}") from None
            self.rows[name] = first + self.read[name]
        if not all(chunk.float().isfinite().all() for chunk in self.values.split(1024)):
            raise UserError(f"Some features of {encoder.origin} are not finite. Try --precision float32.")
        self.bad_files = [name for one in each for name in one.bad_files]
        self.computed = sum(one.computed for one in each)


class Head:
    """`spec` describes the whole model."""

    def __init__(self, features: SplitFeatures, spec: ModelSpec, settings: FitSettings) -> None:
        self.features, self.spec, self.settings = features, spec, settings
        self.task, self.source, self.rows = task_of(spec), features.sources["train"], features.read["train"]
        self.warnings: list[str] = []
        self._last_ridge: dict[float, Ridge] = {}
        self._groups = np.arange(len(self.source)) if self.source.groups is None else self.source.groups
        self._aim_for(spec)

    def _aim_for(self, spec: ModelSpec) -> Head:
        self.spec, self._aim = spec, self.task.aim(self.source.targets, spec)
        with torch.device("meta"):
            self._prediction = self.task.method(spec).eval().prediction
        return self

    def on_other_scale(self) -> Head | None:
        spec = self.task.other_scale(self.spec, self.source.targets)
        return copy.copy(self)._aim_for(spec) if spec else None

    def _ridge(self, share: float) -> Ridge:
        """Only the last is kept, since each holds a matrix of samples by samples."""
        if share not in self._last_ridge:
            self._last_ridge = {share: self._new_ridge(share)}
        return self._last_ridge[share]

    def _new_ridge(self, share: float) -> Ridge:
        shares = [share, 1 - share] if self.spec.adapted else [1]
        parts = [own * part for own in shares for part in feature_parts(self.spec)]
        return Ridge(self.features.values, self.rows, parts, squared_length(share))

    @functools.cached_property
    def _even(self) -> Ridge:
        return self._new_ridge(0.5)

    def near_duplicates(self) -> Pairs:
        """Rows of the features. The last block decides, since early ones see every change of sharpness."""
        rows = np.concatenate(list(self.features.rows.values()))
        columns = (4 + self.spec.encoder.class_token if self.spec.pool == "levels" else 1) * self.spec.encoder.width
        onto = projection(columns)
        sketches = self._ridge(0.0).apply(Linear(onto.T, torch.zeros(onto.shape[1])), rows)
        return Pairs(*(rows[side] for side in near_duplicates(sketches)))

    def folds(self, pairs: Pairs) -> np.ndarray:
        """For each readable sample its fold, or -1 if it is only learned from. Near-duplicates stay together."""
        source, count = self.source, self.settings.folds or _FOLDS
        self._groups = self._clusters(pairs) if source.groups is None else source.groups
        folds = folds_for(source, self.rows, self._groups, count, self.settings)
        holds_out_a_part = not self.settings.folds and len(self.rows) > _MANY_LABELS and folds.max() == count - 1
        return np.where(folds < _FOLDS_HELD_OUT, folds, -1) if holds_out_a_part else folds

    def _clusters(self, pairs: Pairs) -> np.ndarray:
        """One as large as half a class could be the class itself, which no other fold could then teach."""
        clusters = pairs.clusters(len(self.source))
        sizes = np.bincount(clusters)[clusters]
        is_large = sizes > max(1, len(self.rows) / (2 * len(self.spec.outputs)))
        if kept := np.count_nonzero((sizes > 1) & ~is_large):
            log.info("%d training samples are near-duplicates of others. Each set of them stays in one fold.", kept)
        if is_large.any():
            self.warnings.append(
                f"{is_large.sum():,} training samples, such as {self.source.name(int(is_large.argmax()))}, are so "
                "alike that they may be copies, but too many for one fold. If they are, the score is too high."
            )
        return np.where(is_large, np.arange(len(clusters)), clusters)

    def share_for(self, rows: np.ndarray) -> float:
        """That of an adapted encoder, from the labels of those samples and of no others."""
        seed = self.settings.seed
        rows = np.sort(rows[Draws(seed, "shares").permutation(len(rows))[0][:_ENOUGH_TO_CHOOSE]])
        folds = folds_of(self.source.targets.strata(1 / _FOLDS)[rows], self._groups[rows], _FOLDS, seed)
        adapted, frozen = self._even.standardised(rows).chunk(2, dim=1)
        aims, known = aimed_at(self._aim, rows)
        counts = known * torch.from_numpy(self._weights(rows))[:, None]
        return best_share(frozen, adapted, aims, counts, folds, self.task.fit_errors)

    def cross_validate(self, folds: np.ndarray, share_for: Callable[[np.ndarray], float]) -> tuple[Calibration, Scorer]:
        """The calibration for a head of all the labels, and the score of such heads on the folds.

        The scorer's `spec` has what the model must store beside that head.
        """
        is_tested = folds >= 0
        rows, own = self.rows[is_tested], folds[is_tested]
        outputs = torch.zeros(len(rows), len(self.spec.outputs))
        for held in [folds == fold for fold in range(folds.max() + 1)] if is_tested.all() else [is_tested]:
            share = share_for(self.rows[~held])
            found = self._ridge(share).apply(self.solve(self.rows[~held], share), self.rows[held])
            outputs[torch.from_numpy(held[is_tested])] = found
        whole, spec = self.task.calibration(outputs, self._aim, self.source.targets, rows), self.spec
        if favours_rare := self.settings.balance and self.task.favours_rare and bool(whole[1].any()):
            whole, spec = (whole[0], 0 * whole[1]), spec.replace(logit_shift=whole[1].tolist())
        scorer = self.task.scorer(self.source, spec)
        scorer.is_cross_validated, scorer.listed = True, min(1000, max(30, len(rows) // 10))
        for half in (own % 2 == 0, own % 2 == 1):  # no sample's label takes part in its own calibration
            scale, shift = self.task.calibration(outputs[~half], self._aim, self.source.targets, rows[~half])
            for part in in_parts(np.flatnonzero(half)):
                scorer.add(rows[part], self._prediction(outputs[part] * scale + (0 if favours_rare else shift)))
        return whole, scorer

    def solve(self, rows: np.ndarray, share: float) -> Linear:
        """The emphasis is that of all the labels. A fold's own would favour the classes that were held out."""
        aim = self._aim.emphasised(self.rows, self._weights(self.rows))
        return self._ridge(share).solve(rows, self._weights(rows), aim)

    def _weights(self, rows: np.ndarray) -> np.ndarray:
        return self.task.sample_weights(self.source.targets, rows) if self.settings.balance else np.ones(len(rows))

    def validated(self, linear: Linear, share: float, spec: ModelSpec) -> Scorer:
        features = self.features
        scorer = self.task.scorer(features.sources["validation"], spec)
        for indices, rows in zip(in_parts(features.read["validation"]), in_parts(features.rows["validation"])):
            scorer.add(indices, self._prediction(self._ridge(share).apply(linear, rows)))
        return scorer

    def tensors(self, linear: Linear, share: float) -> Tensors:
        ridge = self._ridge(share)
        first = len(ridge.centre) // 2 if self.spec.adapted and not share else 0
        centre, scale, weight = ridge.centre[first:], ridge.scale[first:], linear.weight[:, first:]
        if self.spec.pool == "levels":
            return {"head.weight": weight, "head.bias": linear.bias, "head.centre": centre, "head.scale": scale}
        return {"head.weight": weight * scale, "head.bias": linear.bias - weight @ (centre * scale)}


def _check_memory(samples: int, width: int) -> None:
    needed = 2 * samples * width + 3 * 4 * min(samples, width) ** 2
    if needed > (memory := machine_memory()) * 0.8:
        raise UserError(
            f"The features of {samples:,} samples need {needed / 2**30:,.0f} GiB, and this machine has "
            f"{memory / 2**30:,.0f}. Give --pool cls, which needs a twentieth, or use `maskwork finetune`."
        )
