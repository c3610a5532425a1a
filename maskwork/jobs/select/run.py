"""`select` from start to end."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from maskwork.config.schema.tasks import DEFAULT_ENCODER, FitConfig
from maskwork.config.schema.training import BandSettings, FileSettings, LayoutSettings
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.base import Subset
from maskwork.datasets.sources.links.find import UNDO
from maskwork.datasets.sources.links.sets import joined, linked_to
from maskwork.datasets.survey import Survey
from maskwork.errors import UserError
from maskwork.jobs.fit.adapting import beside, encoders_in
from maskwork.jobs.fit.encoder import architecture_for, for_input, note_input
from maskwork.jobs.fit.families import related
from maskwork.jobs.prepare.pixels import seen_by, tile_of
from maskwork.jobs.select.choose import choose
from maskwork.jobs.select.pool import Pool, open_pool
from maskwork.jobs.select.sheet import page_of, write_sheet
from maskwork.jobs.select.sketches import sketches_of
from maskwork.jobs.train.summary import command_line, run_word
from maskwork.jobs.training_record import TrainingRecord
from maskwork.jobs.use.features import settled_for_head, without_head
from maskwork.jobs.use.inference import Inference
from maskwork.wording import pluralise

_PASSED_ON = {*FileSettings.model_fields, *BandSettings.model_fields, "input_size", "num_clips", "device", "precision"}


def select_run(
    config: FitConfig, model: Weights, inference: Inference, count: int, target: Path | None
) -> dict[str, Any]:
    """The encoders and their input are those that `fit` takes with that `config`, so that it finds their features."""
    record, (frozen, adapted) = TrainingRecord.of(config.encoder), encoders_in(model, "mean")
    pool, old = open_pool(config, record, frozen.spec.encoder.video), frozen.spec.encoder
    _check_some_are_free(pool, pool.is_free)
    files = pool.catalog.source(pool.rows)
    offered = Subset(files, np.flatnonzero(pool.is_free))
    survey = Survey.of(offered, bool(tile_of(config, old, pool.video)))
    known = architecture_for(old, offered, survey, config, pool.video, inference.store())
    weights = for_input(frozen, known, "levels")
    *others, encoder = without_head(beside(weights, adapted, survey, is_dense=False) if adapted else weights)
    source = seen_by(known, files)
    found = sketches_of(settled_for_head(inference, encoder, source), encoder, source)
    each = [found, *(sketches_of(inference.exact(), other, source) for other in others)]

    read, sets = np.flatnonzero(found.is_read), pool.sets
    if config.find_links:
        sets = joined(sets, read[related(found.last_block[read].numpy())])
    is_free = pool.is_free & found.is_read & ~linked_to(~pool.is_free, sets)
    _check_some_are_free(pool, is_free)
    rows = np.flatnonzero(found.is_read & ~pool.is_held)
    vectors = torch.cat([F.normalize(one.whole[rows]) for one in each], dim=1)
    chosen = rows[choose(vectors, sets[rows], is_free[rows], pool.is_labelled[rows], count, config.seed)]
    note_input(old, known, Subset(files, chosen), config, inference.store())

    paths = [os.path.abspath(files.name(index)) for index in chosen.tolist()]
    warnings = []
    if len(paths) < count:
        others_are_linked = (found.is_read & ~pool.is_labelled & ~pool.is_held).sum() > len(paths)
        why = f"The others are linked to these, or to labelled or held-out samples. {UNDO}"
        warnings.append(f"Only {len(paths):,} could be chosen. {why if others_are_linked else 'There are no more.'}")
    if record.config and not pool.is_labelled.any():
        warnings.append(f"The labelled files of {config.encoder} were not found, so similar ones may be chosen.")
    result = {
        "count": len(paths),
        "paths": paths,
        "candidates": int(is_free.sum()),
        "labelled": int(pool.is_labelled.sum()),
        "input_size": list(known.input_size),
        "computed": sum(one.computed for one in each),
        "warnings": warnings,
        "bad_files": found.bad_files,
    }
    if target is None:
        return result
    write_sheet(target, Subset(source, chosen), paths, pool.video)
    step = None if config.has_masks else _next_step(config, record, [*pool.labels_in, str(target)])
    if record.config and "all" in (record.config.good_label or ()):
        warnings.append(
            "When you fit again, give --good_label the good labels by name: `all` would ignore the new ones."
        )
        step = None
    return {**result, "output": str(target), "page": str(page_of(target)), "next": step}


def _check_some_are_free(pool: Pool, is_free: np.ndarray) -> None:
    if not is_free.any():
        labelled, held = int(pool.is_labelled.sum()), int(pool.is_held.sum())
        linked = f" The others are linked to those. {UNDO}" * (labelled + held < len(is_free))
        raise UserError(
            f"{pool.catalog.listing.origin} has nothing left to label: {pluralise(labelled, 'sample')} with labels, "
            f"and {held:,} of a validation or test split. Give images without labels as --data_path.{linked}"
        )


def _next_step(config: FitConfig, record: TrainingRecord, data: list[str]) -> str:
    """With the settings that decide how the data is read and seen."""
    of_the_run = LayoutSettings.model_fields.keys() - {"find_links"}  # earlier releases found none
    settings = record.config.model_dump(include=of_the_run) if record.config else {}
    settings.update(config.model_dump(include=_PASSED_ON & config.model_fields_set))
    if len(data) == 1:  # the new list has no other columns
        settings.update(dict.fromkeys(["path_column", "label_column", "split_column", "group_column", "image_root"]))
    words = [] if config.encoder == DEFAULT_ENCODER else [run_word(Path(config.encoder))]
    words += ["--data_path", ",".join(data)]
    for name, value in settings.items():
        if value not in (None, FitConfig.model_fields[name].default) and (name, value) != ("target", "class"):
            words += [f"--{name}", *map(str, np.ravel(value))]
    return command_line("fit", *words)
