"""Dividing data again where an encoder's features show hidden families, for the commands that hold out one part."""

from __future__ import annotations

import logging

import numpy as np

from maskwork.config.schema.tasks import FitSettings
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.links.find import UNDO, with_sets
from maskwork.datasets.sources.split_names import TRAIN
from maskwork.datasets.sources.splitting.division import Division, Start, divide_labelled
from maskwork.jobs.fit.head import Head, SplitFeatures
from maskwork.jobs.prepare.pixels import seen_by
from maskwork.jobs.use.inference import Inference
from maskwork.notices import notices_off

log = logging.getLogger(__name__)

_FEWEST, _MOST = 24, 20_000  # samples


def with_families(
    inference: Inference,
    encoder: Weights,
    spec: ModelSpec,
    division: Division,
    how: Reading,
    share: float,
    start: Start,
    for_head: bool = True,
) -> Division | None:
    """None if there are none. `spec` describes the `encoder` with a head for the division's labels."""
    catalog, train, held, names = division
    if not (how.layout.find_links and _FEWEST <= len(train) + len(held) <= _MOST):
        return None
    own = held[catalog.splits[held] != TRAIN]
    rows = {"train": np.union1d(train, np.setdiff1d(held, own)), "validation": own}
    sources = {name: seen_by(spec.encoder, catalog.source(part, names)) for name, part in rows.items() if len(part)}
    if sources["train"].groups is not None and len(np.unique(sources["train"].groups)) == 1:
        return None
    features = SplitFeatures(inference, [encoder], sources, for_head)
    with notices_off():
        alike = Head(features, spec.replace(adapted=None), FitSettings()).link()
    if not alike.plain:
        return None
    log.info("The samples come in families that look alike, so the data is divided again, in whole ones. %s", UNDO)
    catalog = with_sets(catalog, np.concatenate(list(rows.values())), alike.sets)
    return divide_labelled(catalog, how, own, share, start)
