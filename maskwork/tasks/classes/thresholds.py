"""`--min_recall` for classifiers: which samples are the positives, where the threshold lies, and how well it does.

With one class for each sample there is one threshold, between the positive classes and the others. With several labels,
each positive label has its own.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, Mapping, Sequence

import numpy as np

from maskwork.config.schema.tasks import FitSettings
from maskwork.core.measure.intervals import Measure
from maskwork.core.measure.thresholds import positives_needed, threshold_for_recall
from maskwork.core.models.spec import ModelSpec, Threshold
from maskwork.datasets.targets.base import Labels, Targets
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.columns import ANSWERS, class_name
from maskwork.errors import UserError
from maskwork.tasks.display import Metric, percent
from maskwork.wording import abbreviate, pluralise

if TYPE_CHECKING:
    from maskwork.tasks.scorer import Scorer

RECALL, SPECIFICITY = Metric("recall", "recall"), Metric("specificity", "specificity")
_NEGATIVE = re.compile(r"good|ok|pass|normal|healthy?|benign|neg|negative|(no|not|non)[\W_].+", re.IGNORECASE)
_AT_THE_THRESHOLD = 1e-4  # a logit, so that a score which equals the threshold is flagged
_SHOWN = 10  # thresholds


def positives_in(targets: Targets, settings: FitSettings) -> list[int]:
    """The positive classes of these training labels, once it is known that they have enough samples."""
    assert settings.min_recall and isinstance(targets, Labels)
    names, given = targets.names, [class_name(name) for name in settings.positive or ()]
    listed = abbreviate([repr(name) for name in names])
    if unknown := [name for name in given if name not in names]:
        raise UserError(f"--positive is {unknown[0]!r}, but the classes are {listed}. Name one of those.")
    if isinstance(targets, Classes):
        given = given or _all_but_the_negative(names)
        if not given or set(given) == set(names):
            raise UserError(
                f"--min_recall needs to know which of {listed} must not be missed. Name that class, or several but "
                "not all, with --positive CLASS."
            )
    positives = [at for at, name in enumerate(names) if not given or name in given]
    sizes = targets.sizes()[positives]
    sizes = sizes.sum(keepdims=True) if isinstance(targets, Classes) else sizes
    if (fewest := int(sizes.min())) < (needed := positives_needed(settings.min_recall)):
        cures = ["Label more", *[f"give --min_recall {100 * fewest // (fewest + 1) / 100}"] * bool(fewest)]
        cures += ["name only the labels that have enough with --positive"] * bool(sizes.max() >= needed)
        raise UserError(
            f"--min_recall {settings.min_recall} needs at least {pluralise(needed, 'positive sample')} to choose a "
            f"threshold on, and {_titles(targets, positives)[sizes.argmin()]!r} has {fewest:,}. {', or '.join(cures)}."
        )
    return positives


def _all_but_the_negative(names: Sequence[str]) -> list[str]:
    """Empty unless the names leave no doubt."""
    answers = [ANSWERS.get(name.lower()) for name in names]
    if len(names) == 2 and set(answers) == {False, True}:
        return [names[answers.index(True)]]
    others = [name for name in names if not _NEGATIVE.fullmatch(name)]
    return others if len(others) == len(names) - 1 else []


def _titles(targets: Targets, positives: Sequence[int]) -> list[str]:
    names = [targets.names[at] for at in positives]
    return ["|".join(names)] if isinstance(targets, Classes) else names


def _sides(targets: Targets, positives: Sequence[int], logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both `[samples, thresholds]`: a margin, above 0 where it is flagged; and 1, 0 or -1 for yes, no or not known."""
    is_positive = np.isin(np.arange(len(targets.names)), positives)
    if isinstance(targets, Classes):
        margins = logits[:, is_positive].max(1) - logits[:, ~is_positive].max(1)
        return margins[:, None], is_positive[targets.numbers, None].astype(np.int8)
    fields = targets.batch(np.arange(len(logits)))
    truth = np.where(fields.get("label_weight", 1) > 0, fields["label"], -1).astype(np.int8)
    return logits[:, is_positive], truth[:, is_positive]


def with_threshold(
    spec: ModelSpec, recall: float, positives: Sequence[int], logits: np.ndarray, targets: Targets
) -> ModelSpec:
    """From the `logits` of samples that their heads had not seen. The probabilities stay as they are.

    The recall is a minimum, so a threshold is not raised past the last negative: that would lose positives for nothing.
    """
    found = []
    for margins, truth in zip(*(one.T for one in _sides(targets, positives, logits))):
        highest = threshold_for_recall(margins[truth == 1], recall) if (truth == 1).any() else 0.0
        found.append(min(highest - _AT_THE_THRESHOLD, margins[truth == 0].max(initial=0.0) + _AT_THE_THRESHOLD))
    offsets = np.zeros(len(spec.outputs))
    offsets[list(positives)] = np.negative(found)
    threshold = Threshold(recall=recall, positives=tuple(positives), offsets=tuple(offsets.tolist()))
    return spec.replace(threshold=threshold, logit_shift=(np.array(spec.logit_shift or 0) - offsets).tolist())


class ThresholdScores:
    """What a scorer keeps for a model that has a threshold."""

    def __init__(self, scorer: Scorer, targets: Targets, threshold: Threshold) -> None:
        self._scorer, self._targets, self._threshold = scorer, targets, threshold
        self.titles = _titles(targets, threshold.positives)
        self._flagged = np.zeros((len(scorer.source), len(self.titles)), bool)
        self._truth = np.full(self._flagged.shape, -1, np.int8)

    def take_in(self, indices: np.ndarray, logits: np.ndarray) -> None:
        margins, self._truth[indices] = _sides(self._targets.take(indices), self._threshold.positives, logits)
        self._flagged[indices] = margins > 0

    def rates(self, number: int, indices: np.ndarray, singly: bool = False) -> dict[str, Any]:
        """Of one threshold, on those samples."""
        found: dict[str, Any] = {}
        for metric, side in ((RECALL, 1), (SPECIFICITY, 0)):
            own = indices[self._truth[indices, number] == side]
            measure = Measure.mean_of(self._flagged[own, number] == side) if len(own) else None
            found.update(self._scorer.entries(metric, measure, own, singly) if measure else {metric.key: None})
        return found

    def details(self) -> tuple[dict[str, Any], list[str]]:
        """A result's `min_recall`, and warnings."""
        scorer, recall, each = self._scorer, self._threshold.recall, {}
        for number, (title, probability) in enumerate(zip(self.titles, self._probabilities())):
            positives = np.flatnonzero(self._truth[:, number] == 1)
            rates = self.rates(number, np.flatnonzero(scorer.read))
            each[title] = {**scorer.counts(positives), "threshold": probability, **rates}
        few = [
            f"{title!r} ({pluralise(own['groups'], 'group')})"
            for title, own in each.items()
            if scorer.is_cross_validated and own.get("groups", np.inf) < positives_needed(recall)
        ]
        warning = f"The threshold rests on the positives of few groups, so new ones may get less than {recall:.1%}"
        return {"asked": recall, "positives": each}, [f"{warning}: {abbreviate(few)}."] * bool(few)

    def _probabilities(self) -> list[float | None]:
        """The least that is flagged. Among more than two classes, that depends on which of the others leads."""
        shift, positives = np.array(self._scorer.spec.logit_shift), list(self._threshold.positives)
        if isinstance(self._targets, Classes):
            if len(shift) > 2:
                return [None]
            shift = shift - shift[::-1]
        return np.exp(-np.logaddexp(0, -shift[positives])).tolist()


def in_words(found: Mapping[str, Any]) -> list[str]:
    """Of a result's `min_recall`."""
    lines = []
    for title, own in list(found["positives"].items())[:_SHOWN]:
        start = "" if own["threshold"] is None else f" from a probability of {own['threshold']:.3g}"
        rates = ", ".join(metric.in_words(own) for metric in (RECALL, SPECIFICITY))
        lines.append(
            f"For a recall of {percent(found['asked'])}, {title!r} is flagged{start}: {rates}, with "
            f"{pluralise(own['count'], 'positive')}."
        )
    more = len(found["positives"]) - len(lines)
    return lines + [f"--json has {pluralise(more, 'more label')}."] * bool(more)
