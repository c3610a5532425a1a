"""Links that only an encoder's features show: near-duplicates, and families such as the photographs of one part."""

from __future__ import annotations

import logging
from typing import Callable, NamedTuple

import numpy as np
import torch

from maskwork.core.measure.intervals import difference_interval
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.links.find import UNDO
from maskwork.datasets.sources.links.neighbours import are_crowded, close_pairs, clusters, nearest, pairs_within
from maskwork.datasets.sources.links.sets import NO_PAIRS, joined, pairs_of, sets_of
from maskwork.datasets.targets.classes import Classes
from maskwork.tasks import task_of
from maskwork.tasks.scorer import Scorer
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

_SKETCH = 256  # dimensions that features are projected to, which keeps distances to within about 5%
_RELATED, _COPY = 0.75, 0.42  # shares of the usual distance between neighbours
_FAMILY = 6  # samples
_FAR_BELOW = 0.15
_MOST_OF_A_CLASS = 0.4


class Alike(NamedTuple):
    """The samples of all splits are numbered one after another, with the training split first."""

    sets: np.ndarray
    copies: np.ndarray  # `[2, pairs]`
    plain: Scorer | None  # if the sets are hidden families, the cross-validation without them


def last_block_sketch(spec: ModelSpec) -> torch.Tensor:
    """A projection of the last of a head's features. Earlier blocks see every change of sharpness."""
    width = (4 + spec.encoder.class_token if spec.pool == "levels" else 1) * spec.encoder.width
    if width <= _SKETCH:
        return torch.eye(width)
    return torch.randn(_SKETCH, width, generator=torch.Generator().manual_seed(0))


def related(sketches: np.ndarray) -> np.ndarray:
    """`[2, pairs]` that their features link, whatever their labels."""
    return close_pairs(*nearest(sketches), _RELATED) if len(sketches) > 1 else NO_PAIRS


def find_alike(
    sketches: np.ndarray, read: np.ndarray, source: Source, score: Callable[[np.ndarray], Scorer] | None
) -> Alike:
    """Among the samples that were `read`. `score` cross-validates the training `source` with some sets kept whole.

    Without it, crowded samples are taken for families, and are linked more readily across splits. The other splits
    have no say in the training samples' sets.
    """
    count, train = len(source), read[read < len(source)]
    known, around = sets_of(source.groups, count), nearest(sketches[train])
    sets, plain = _grown(known, train[close_pairs(*around, _RELATED)], source), None
    if found := int(np.isin(sets, sets[sets != known]).sum()):
        log.info("Linked by their features, and so kept in one fold: %s. %s", pluralise(found, "sample"), UNDO)
    if are_crowded(around[1]):  # or else clusters would only cut up a continuum, which also lowers the score
        ward = clusters(sketches[train], sets_of(sets[train], len(train)), _FAMILY)
        families = _grown(sets, train[pairs_of(ward)], source)
        if score is None:
            log.info("The samples fall into %d families that look alike. %s", len(np.unique(sets := families)), UNDO)
        elif (families != sets).any() and _is_far_below(score(families), usual := score(sets), families):
            sets, plain = families, usual
    around = around if len(read) == len(train) else nearest(sketches[read])
    links = copies = read[close_pairs(*around, _COPY)]
    if plain and len(read) > len(train):
        links = np.hstack([copies, read[pairs_of(clusters(sketches[read], np.arange(len(read)), _FAMILY))]])
    elif score is None and are_crowded(around[1]):
        links = read[pairs_within(*around, _RELATED)]
    first, second = links[:, (links[0] < count) & (links[1] >= count)]
    sets = np.r_[sets, count : len(sketches)]
    sets[second] = sets[first]
    return Alike(sets, copies, plain)


def _grown(sets: np.ndarray, pairs: np.ndarray, source: Source) -> np.ndarray:
    """A set with much of a class could be the class itself, which no other fold could then teach. It is not formed."""
    grown, targets = joined(sets, pairs), source.targets
    classes = targets.numbers if isinstance(targets, Classes) else np.zeros(len(sets), np.int64)
    (own, of_class), counts = np.unique([grown, classes], axis=1, return_counts=True)
    is_large = counts > np.maximum(1, _MOST_OF_A_CLASS * np.bincount(classes)[of_class])
    return np.where(np.isin(grown, own[is_large]), sets, grown)


def _is_far_below(scorer: Scorer, usual: Scorer, families: np.ndarray) -> bool:
    """By 15 points, and by more than noise. For numbers they are points of R²."""
    task, rows = task_of(usual.spec), np.flatnonzero(usual.read & scorer.read)
    keys = task.fit_metric(usual.source.targets), *task.compared_by
    key = next((key for key in keys if task.metric(key).higher_is_better), None)
    if key is None or len(rows) < 2 * _FAMILY:
        return False
    first, second = (one.measure(key, rows) for one in (usual, scorer))
    interval = first.value - second.value > _FAR_BELOW and difference_interval(first, second, families[rows])
    return bool(interval and interval[0] > 0)
