"""Fitting a head to a frozen encoder's features, and scoring it on samples that it has not seen."""

from __future__ import annotations

import copy
import functools
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import torch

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
from maskwork.errors import UserError
from maskwork.jobs.fit.families import Alike, find_alike, last_block_sketch
from maskwork.jobs.use.features import Features
from maskwork.jobs.use.inference import Inference
from maskwork.tasks import task_of
from maskwork.tasks.base import aimed_at
from maskwork.tasks.scorer import Scorer

_FOLDS, _MANY_LABELS, _FOLDS_HELD_OUT = 10, 5000, 2
_ENOUGH_TO_CHOOSE = 1000  # samples, for the encoders' shares


class Fitted(NamedTuple):
    tensors: Tensors  # of the head that has learned from all the training samples
    scorer: Scorer  # of the cross-validation
    validation: Scorer | None
    rows: np.ndarray  # the training samples that could be read
    folds: np.ndarray  # for each of those its fold, or -1 if it is only learned from
    alike: Alike | None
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
    find_links: bool = True,
) -> Fitted:
    """`sources` begin with the training split, and `spec` describes the whole model. `folds` are an earlier fit's.

    `encoders` are those of `without_head`.
    """
    features = SplitFeatures(inference, encoders, sources)
    head = Head(features, spec, settings)
    alike = head.link() if find_links and folds is None else None
    folds = head.folds() if folds is None else folds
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
    held = head.validated(linear, share, scorer.spec) if len(features.read.get("validation", ())) else None
    findings = alike, features.bad_files, features.computed
    stored = scorer.spec.model_dump(include={"target_facts", "logit_shift"})
    return Fitted(head.tensors(linear, share), scorer, held, head.rows, folds, *findings, share, trial, stored)


def gain_in(trial: Sequence[Scorer]) -> float:
    """How much better the second is than the first, by the metric of `fit`."""
    task = task_of(trial[0].spec)
    metric = task.metric(task.fit_metric(trial[0].source.targets))
    first, second = (one.measure(metric.key, np.flatnonzero(one.read)).value for one in trial)
    return second - first if metric.higher_is_better else first - second


def folds_for(source: Source, rows: np.ndarray, groups: np.ndarray, count: int, settings: FitSettings) -> np.ndarray:
    """Samples whose labels the encoder has learned get -1: they are only learned from."""
    folds, is_new = np.full(len(rows), -1), np.ones(len(rows), bool) if source.seen is None else ~source.seen[rows]
    if is_new.any():
        own = rows[is_new]
        folds[is_new] = folds_of(source.targets.strata(1 / count)[own], groups[own], count, settings.seed)
    if folds.max() < 0 or not folds.any():
        raise UserError(
            "There is only one training sample or group, so none could test the head. Add others, or cut a single "
            "large image and its mask into several."
            + f" Samples that are linked count as one group. {UNDO}"
            * (len(rows) > 1)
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
        width = len(feature_parts(encoder.spec)) * encoder.spec.encoder.width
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
        self._last_ridge: dict[float, Ridge] = {}
        self._groups = sets_of(self.source.groups, len(self.source))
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
            return self.cross_validate(self.folds(), lambda rows: 0.0)[1]

        alike = find_alike(sketches, np.concatenate(list(features.rows.values())), source, score)
        keep_whole(alike.sets[: len(source)])
        if "validation" in features.rows:
            is_apart = alike.sets[features.rows["validation"]] >= len(source)
            for own in (features.read, features.rows):
                own["validation"] = own["validation"][is_apart]
        return alike

    def folds(self) -> np.ndarray:
        """For each readable sample its fold, or -1 if it is only learned from."""
        count = self.settings.folds or _FOLDS
        folds = folds_for(self.source, self.rows, self._groups, count, self.settings)
        holds_out_a_part = not self.settings.folds and (folds >= 0).sum() > _MANY_LABELS and folds.max() == count - 1
        return np.where(folds < _FOLDS_HELD_OUT, folds, -1) if holds_out_a_part else folds

    def share_for(self, rows: np.ndarray) -> float:
        """That of an adapted encoder, from the labels of those samples and of no others."""
        seed = self.settings.seed
        rows = np.sort(rows[Draws(seed, "shares").permutation(len(rows))[0][:_ENOUGH_TO_CHOOSE]])
        folds = folds_of(self.source.targets.strata(1 / _FOLDS)[rows], self._groups[rows], _FOLDS, seed)
        adapted, frozen = self._even.standardised(rows).chunk(2, dim=1)
        aims, known = aimed_at(self._aim, rows)
        counts = known * torch.from_numpy(self._weights(rows))[:, None]
        return best_share(frozen, adapted, aims, counts, folds, self.task.fit_errors)

    def parts(self, folds: np.ndarray) -> list[np.ndarray]:
        """What each head of a cross-validation is scored on. Of many labels, one head is scored on all the folds."""
        is_many = len(self.rows) > _MANY_LABELS and not self.settings.folds
        if is_many and folds.min() < 0 < folds.max() < _FOLDS_HELD_OUT:
            return [folds >= 0]
        return [folds == fold for fold in range(folds.max() + 1)]

    def cross_validate(self, folds: np.ndarray, share_for: Callable[[np.ndarray], float]) -> tuple[Calibration, Scorer]:
        """The calibration for a head of all the labels, and the score of such heads on the folds.

        The scorer's `spec` has what the model must store beside that head.
        """
        is_tested = folds >= 0
        rows, own = self.rows[is_tested], folds[is_tested]
        outputs = torch.zeros(len(rows), len(self.spec.outputs))
        for held in self.parts(folds):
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
