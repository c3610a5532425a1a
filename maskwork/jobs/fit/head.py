"""Fitting a head to a frozen encoder's features, and scoring it on samples that it has not seen."""

from __future__ import annotations

import copy
import functools
import logging
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from maskwork.config.resolving.limits import machine_memory
from maskwork.config.schema.tasks import FitConfig, FitSettings
from maskwork.core.measure.calibration import Calibration
from maskwork.core.measure.ridge import Linear, Ridge, in_parts
from maskwork.core.measure.shares import best_share, squared_length
from maskwork.core.methods.base import Tensors
from maskwork.core.methods.pooled import feature_parts
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source, Wrapped
from maskwork.datasets.sources.links.find import UNDO
from maskwork.datasets.sources.links.sets import sets_of
from maskwork.datasets.sources.splitting.folds import folds_of
from maskwork.datasets.sources.splitting.hold_out import BY_REGIONS
from maskwork.errors import UserError
from maskwork.jobs.familiar import familiar_tensors
from maskwork.jobs.fit.families import Alike, find_alike, last_block_sketch
from maskwork.jobs.fit.patches.odd_ones import odd_ones
from maskwork.jobs.fit.patches.stored import Drawn
from maskwork.jobs.use.features import Features
from maskwork.jobs.use.inference import Inference
from maskwork.notices import notices_off
from maskwork.tasks import task_of
from maskwork.tasks.base import aimed_at
from maskwork.tasks.classes.thresholds import positives_in, with_threshold
from maskwork.tasks.scorer import Scorer

log = logging.getLogger(__name__)

_FOLDS, _MANY_LABELS, _FOLDS_HELD_OUT = 10, 5000, 2
_ENOUGH_TO_CHOOSE = 1000  # samples, for the encoders' shares
_WEAK, _FEWEST_FOR_PATCHES = 0.85, 150  # a score, and the labels that could show a gain


class Fitted(NamedTuple):
    tensors: Tensors  # of the head that has learned from all the training samples
    scorer: Scorer  # of the cross-validation
    validation: Scorer | None
    rows: np.ndarray  # the training samples that could be read
    folds: np.ndarray  # for each of those its fold, or -1 if it is only learned from
    alike: Alike | None
    bad_files: list[str]
    computed: int  # samples or views that the store did not have
    share: float = 0.0  # of an adapted encoder, or else of the oddest patches. At 0 the head does not read them
    trial: Sequence[Scorer] = ()  # where there is either, the cross-validation without it and with it
    stored: Mapping[str, Any] = {}  # the fields of the model's spec that go with the `tensors`


class CrossValidation(NamedTuple):
    calibration: Calibration  # for a head of all the labels
    scorer: Scorer  # whose `spec` has what the model must store beside that head
    rows: np.ndarray  # the samples that were scored
    outputs: Tensor  # for each of those, before calibration
    parts: np.ndarray  # for each its fold or, if there is only one, its half of that
    halves: Sequence[Calibration]  # for the even and the odd parts, each from the others


def fit_linear(
    inference: Inference,
    encoders: Sequence[Weights],
    spec: ModelSpec,
    sources: Mapping[str, Source],
    settings: FitSettings,
    folds: np.ndarray | None = None,
    find_links: bool = True,
    tries_patches: bool = True,
) -> Fitted:
    """`sources` begin with the training split, and `spec` describes the whole model. `folds` are an earlier fit's.

    `encoders` are those of `without_head`. Unless the `settings` are a whole FitConfig, the head serves another
    command, and the folds only calibrate it.
    """
    features = SplitFeatures(inference, encoders, sources)
    head = Head(features, spec, settings)
    alike = head.link() if find_links and folds is None else None
    folds = head.folds() if folds is None else folds
    found, share, trial = head.cross_validate(folds, lambda rows: 0.0), 0.0, []
    # Fine-tuning has fixed its units by now, and the other pools are for libraries that have no other scale.
    if head.is_scored and spec.pool == "levels" and (other := head.on_other_scale()):
        tried = other.cross_validate(folds, lambda rows: 0.0)
        if gain_in([found.scorer, tried.scorer]) > 0:
            head, found = other, tried
    tries_patches = tries_patches and head.may_miss_small_things(found.scorer)
    odd = head.add_odd_patches(inference, encoders[-1]) if tries_patches else None
    if spec.adapted or odd:
        tried = head.cross_validate(folds, head.share_for)
        trial = [found.scorer, tried.scorer]
        if gain_in(trial) >= 0 and (share := head.share_for(head.rows)):
            found = tried
    calibration, scorer = head.at_threshold(found) if settings.min_recall else (found.calibration, found.scorer)
    linear = head.solve(head.rows, share).rescaled(*calibration)
    held = head.validated(linear, share, scorer.spec) if len(features.read.get("validation", ())) else None
    findings, tensors = (alike, features.bad_files, features.computed), head.tensors(linear, share)
    stored = scorer.spec.model_dump(include={"target_facts", "logit_shift", "threshold"})
    if odd and share:
        tensors.update(odd.tensors())
        stored["patch_memory"] = len(odd.samples)
    if head.is_scored:
        own = features.values[:, -features.width :]
        tensors.update(familiar_tensors(own, head.rows, head.source, settings.seed, feature_parts(spec)))
    return Fitted(tensors, scorer, held, head.rows, folds, *findings, share, trial, stored)


def gain_in(trial: Sequence[Scorer]) -> float:
    """How much better the second is than the first, by the metric of `fit`."""
    task = task_of(trial[0].spec)
    metric = task.metric(task.fit_metric(trial[0].source.targets))
    first, second = (one.measure(metric.key, np.flatnonzero(one.read)).value for one in trial)
    return second - first if metric.higher_is_better else first - second


def folds_for(source: Source, rows: np.ndarray, groups: np.ndarray, count: int, settings: FitSettings) -> np.ndarray:
    """Samples whose labels the encoder has learned get -1: they are only learned from."""
    folds, is_new = np.full(len(rows), -1), np.ones(len(rows), bool) if source.seen is None else ~source.seen[rows]
    if not len(own := rows[is_new]):
        raise UserError(
            "The encoder was fine-tuned on all the training samples, so none could test the head. Add new ones, start "
            "from other weights, or give --no_find_links to score these all the same."
        )
    folds[is_new] = folds_of(source.targets.strata(1 / count)[own], groups[own], count, settings.seed)
    if not folds.any():
        raise UserError(
            "There is only one training sample or group, so none could test the head. Add others."
            + (f" Samples that are linked count as one group. {UNDO}" if len(rows) > 1 else BY_REGIONS)
        )
    return folds


class SplitFeatures:
    """The `values` of several splits, one after another, and of each encoder side by side.

    The test split is only searched for copies, by the frozen encoder. It is not sped up, so that `evaluate` finds its
    features, and nor is an adapted encoder, which is quick.
    """

    def __init__(
        self, inference: Inference, encoders: Sequence[Weights], sources: Mapping[str, Source], for_head: bool = True
    ) -> None:
        lengths, encoder = list(map(len, sources.values())), encoders[-1]
        self.width = width = len(feature_parts(encoder.spec)) * encoder.spec.encoder.width
        _check_memory(sum(lengths), len(encoders) * width)
        self.sources, self.values = sources, torch.zeros(sum(lengths), len(encoders) * width, dtype=torch.float16)
        self.read, self.rows, each = {}, {}, []  # each split's readable samples: their indices, and their rows
        for (name, source), first in zip(sources.items(), np.cumsum([0, *lengths]).tolist()):
            part, title = self.values[first : first + len(source)], f"Features of the {name} split"
            each.append(Features(inference.exact() if name == "test" else inference, encoder, source, for_head))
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
        self.is_scored = isinstance(settings, FitConfig)
        if not self.is_scored:  # then any sample may be held out, even from the only group
            self.source, groups = Wrapped(self.source), self.source.groups
            self.source.seen, self.source.groups = None, groups if groups is not None and np.ptp(groups) else None
        self._last_ridge: dict[float, Ridge] = {}
        self._groups = sets_of(self.source.groups, len(self.source))
        self._first_parts = feature_parts(spec) if spec.adapted else []  # those before the frozen encoder's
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
        blocks = (share, self._first_parts), (1 - share, feature_parts(self.spec))
        parts = [own * part / sum(block) for own, block in blocks for part in block]
        return Ridge(self.features.values, self.rows, parts, squared_length(share))

    @functools.cached_property
    def _even(self) -> Ridge:
        return self._new_ridge(0.5)

    def link(self) -> Alike:
        """From now on, what the features link stays in one fold, and is not validated on if it is learned from."""
        features, source = self.features, self.source
        onto, every = last_block_sketch(self.spec), np.arange(len(features.values))
        sketches = self._ridge(0.0).apply(Linear(onto, torch.zeros(len(onto))), every).numpy()

        def keep_whole(sets: np.ndarray) -> None:
            self._groups, self.source = sets, Wrapped(source)
            self.source.groups = sets if len(np.unique(sets)) < len(sets) else source.groups

        def score(sets: np.ndarray) -> Scorer:
            keep_whole(sets)
            return self.cross_validate(self.folds(), lambda rows: 0.0).scorer

        alike = find_alike(sketches, np.concatenate(list(features.rows.values())), source, score)
        keep_whole(alike.sets[: len(source)])
        if "validation" in features.rows:
            is_apart = alike.sets[features.rows["validation"]] >= len(source)
            for own in (features.read, features.rows):
                own["validation"] = own["validation"][is_apart]
        return alike

    def may_miss_small_things(self, scorer: Scorer) -> bool:
        """Whether the oddest patches are worth a second pass over the images."""
        known, metric = self.spec.encoder, self.task.fit_metric(self.source.targets)
        if not (self.is_scored and self.spec.pool == "levels") or self.spec.adapted or known.video or known.tile:
            return False
        is_weak = (
            self.task.metric(metric).is_share and scorer.measure(metric, np.flatnonzero(scorer.read)).value < _WEAK
        )
        return is_weak and _FEWEST_FOR_PATCHES <= len(self.rows) <= _MANY_LABELS

    def add_odd_patches(self, inference: Inference, encoder: Weights) -> Drawn:
        log.info("The score is low, so the patches that are unlike those of other images are tried too.")
        with notices_off():  # the first pass has named the unreadable files
            odd = odd_ones(inference, encoder, self.features.sources, self._groups, self.settings.seed)
        self.features.values = torch.cat([odd.values, self.features.values], dim=1)
        self._first_parts, self._last_ridge = [1] * len(odd.drawn.memory.scale), {}
        return odd.drawn

    def folds(self) -> np.ndarray:
        """For each readable sample its fold, or -1 if it is only learned from."""
        count = self.settings.folds or _FOLDS
        folds = folds_for(self.source, self.rows, self._groups, count, self.settings)
        wants_all = self.settings.folds or self.settings.min_recall  # a threshold needs every positive
        holds_out_a_part = not wants_all and (folds >= 0).sum() > _MANY_LABELS and folds.max() == count - 1
        return np.where(np.isin(folds, range(_FOLDS_HELD_OUT)), 0, -1) if holds_out_a_part else folds

    def share_for(self, rows: np.ndarray) -> float:
        """That of the first features, from the labels of those samples and of no others."""
        seed = self.settings.seed
        rows = np.sort(rows[Draws(seed, "shares").permutation(len(rows))[0][:_ENOUGH_TO_CHOOSE]])
        folds = folds_of(self.source.targets.strata(1 / _FOLDS)[rows], self._groups[rows], _FOLDS, seed)
        first, frozen = self._even.standardised(rows).tensor_split([-self.features.width], dim=1)
        aims, known = aimed_at(self._aim, rows)
        counts = known * torch.from_numpy(self._weights(rows))[:, None]
        return best_share(frozen, first, aims, counts, folds, self.task.fit_errors)

    def cross_validate(self, folds: np.ndarray, share_for: Callable[[np.ndarray], float]) -> CrossValidation:
        is_tested, targets = folds >= 0, self.source.targets
        rows, parts = self.rows[is_tested], folds[is_tested]
        outputs = torch.zeros(len(rows), len(self.spec.outputs))
        for held in (folds == fold for fold in range(folds.max() + 1)):
            share = share_for(self.rows[~held])
            found = self._ridge(share).apply(self.solve(self.rows[~held], share), self.rows[held])
            outputs[torch.from_numpy(held[is_tested])] = found
        if not parts.any():
            parts = folds_of(targets.strata(1 / _FOLDS)[rows], self._groups[rows], 2, self.settings.seed)
        # No sample's label takes part in its own calibration.
        everything, odd, even = np.ones(len(rows), bool), parts % 2 == 1, parts % 2 == 0
        whole, *halves = (
            self.task.calibration(outputs[own], self._aim, targets, rows[own]) for own in (everything, odd, even)
        )
        spec = self.spec
        if self.settings.balance and self.task.favours_rare and whole[1].any():
            spec = spec.replace(logit_shift=whole[1].tolist())
            whole, *halves = ((scale, 0 * shift) for scale, shift in (whole, *halves))
        scorer = self._scorer(spec, len(rows))
        for half, (scale, shift) in zip((even, odd), halves):
            for part in in_parts(np.flatnonzero(half)):
                scorer.add(rows[part], self._prediction(outputs[part] * scale + shift))
        return CrossValidation(whole, scorer, rows, outputs, parts, halves)

    def at_threshold(self, plain: CrossValidation) -> tuple[Calibration, Scorer]:
        """Those of `plain`, for --min_recall. Each part is scored with the threshold that the other parts give."""
        rows, outputs, parts = plain.rows, plain.outputs, plain.parts
        targets, recall = self.source.targets.take(rows), self.settings.min_recall or 0
        positives = positives_in(targets, self.settings)

        def moved(scale: Tensor, shift: Tensor, among: np.ndarray) -> tuple[ModelSpec, Calibration]:
            logits = (outputs[among] * scale + shift).numpy()
            spec = with_threshold(plain.scorer.spec, recall, positives, logits, targets.take(among))
            assert spec.threshold
            return spec, (scale, shift + torch.tensor(spec.threshold.offsets))

        spec, whole = moved(*plain.calibration, np.arange(len(rows)))
        scorer = self._scorer(spec, len(rows))
        for number in range(parts.max() + 1):
            scorer.spec, (scale, shift) = moved(*plain.halves[number % 2], np.flatnonzero(parts != number))
            for part in in_parts(np.flatnonzero(parts == number)):
                scorer.add(rows[part], self._prediction(outputs[part] * scale + shift))
        scorer.spec, scorer.plain = spec, plain.scorer
        return whole, scorer

    def _scorer(self, spec: ModelSpec, count: int) -> Scorer:
        scorer = self.task.scorer(self.source, spec)
        scorer.is_cross_validated, scorer.listed = True, min(1000, max(30, count // 10))
        return scorer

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
        first = 0 if share else -self.features.width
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
