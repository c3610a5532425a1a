"""Some heat maps for a run's report. They are drawn when it is written, from the data where the run had it."""

from __future__ import annotations

import base64
import io
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwork.core.run import run_folder
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source, Subset
from maskwork.datasets.tiles.listed import Tiles
from maskwork.errors import UserError
from maskwork.jobs.models import open_model, views_of
from maskwork.jobs.prepare.pixels import seen_by
from maskwork.jobs.training_record import TrainingRecord
from maskwork.jobs.use.inference import Inference
from maskwork.jobs.use.predictions import Predictions
from maskwork.jobs.use.writing.heat_maps import has_heat_maps, heat_maps
from maskwork.notices import notices_off
from maskwork.tasks import task_of
from maskwork.tasks.outputs import as_line, as_record

log = logging.getLogger(__name__)

_SHOWN, _MOST_VIEWS, _SIDE = 10, 200, 384


class Example(NamedTuple):
    path: str
    label: str
    split: str
    answer: str
    image: str  # a JPEG in base64


def heat_map_examples(run: Path) -> list[Example]:
    record = TrainingRecord.of(run)
    if not (record.config and record.config.data_path and (run / run_folder.MODEL).exists()):
        return []
    try:
        with notices_off():
            return _drawn(run, record)
    except UserError as error:
        log.info("The report has no heat maps of %s. %s", run, error)
        return []


def _drawn(run: Path, record: TrainingRecord) -> list[Example]:
    assert record.config
    if not has_heat_maps(spec := (weights := open_model(run)).spec):
        return []
    given = {"device": "cpu", "num_workers": 0, "max_bad_share": 1.0, "cache_dir": record.config.cache_dir}
    inference = Inference.resolve(given, weights)
    selection = record.select(record.config.data_path, inference.settings, spec)
    split = next(name for name in ("validation", "test", "train", "all") if len(selection.splits[name]))
    source = _some(seen_by(spec.encoder, selection.catalog.source(selection.splits[split])))
    views = Tiles(source, views_of(spec.encoder), quiet=True).counts
    if not len(source := Subset(source, np.flatnonzero(views.cumsum() <= _MOST_VIEWS))):
        raise UserError("Its images have many tiles. `maskwork predict --heat_maps DIR` draws them.")
    answers, examples = list(Predictions(inference, weights, source, record.is_fitted).answers()), []
    explained = [None if one.raw is None else task_of(spec).explained(one.raw) for one in answers]
    for index, image in heat_maps(inference, weights, source, explained, _SIDE):
        image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
        said = as_line(as_record(answers[index].outputs(spec), spec.outputs, 1))
        encoded = base64.b64encode(jpeg.getvalue()).decode()
        examples.append(Example(answers[index].path, source.targets.text(index), split, said, encoded))
    return examples


def _some(source: Source) -> Source:
    """At random, with the labels taking turns."""
    order = Draws("heat maps").permutation(len(source))[0]
    strata = source.targets.strata(0.1)[order]
    by_label = np.argsort(strata, kind="stable")
    turns = np.arange(len(order)) - strata[by_label].searchsorted(strata[by_label])
    return Subset(source, order[by_label[np.sort(np.argsort(turns, kind="stable")[:_SHOWN])]])
