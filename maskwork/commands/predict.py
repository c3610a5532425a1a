"""`predict`: what a model says of files, folders and lists."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import Any, Callable, Iterator, Optional, Tuple

import torch
from torch import Tensor

from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import digest
from maskwork.datasets.sources.base import Chained, Source
from maskwork.datasets.sources.containers.any_container import is_one_sample
from maskwork.datasets.sources.containers.torch_dataset import as_samples
from maskwork.datasets.sources.reading.predictions import UNREADABLE
from maskwork.datasets.sources.splitting.select_splits import open_files
from maskwork.errors import UserError
from maskwork.files import output_file
from maskwork.jobs.models import build, open_with_head
from maskwork.jobs.prepare.pixels import for_inference, seen_by
from maskwork.jobs.training_record import TrainingRecord
from maskwork.jobs.use.compiling import stops_once_compiled
from maskwork.jobs.use.inference import Inference, OutputChunk
from maskwork.jobs.use.mask_folder import MaskFolder
from maskwork.jobs.use.predict_masks import predicted_areas
from maskwork.spreadsheets import write_csv
from maskwork.tasks import task_of
from maskwork.tasks.outputs import as_columns, as_line, as_record
from maskwork.wording import printable

Answer = Tuple[str, Optional[Tensor]]  # a sample's path, and the model's output unless it could not be read


@stops_once_compiled
def predict(
    model: str | Path,
    files: Any,
    *,
    top: int = 5,
    output: str | Path | None = None,
    all_classes: bool = False,
    split: str = "all",
    each: Callable[[dict[str, Any]], None] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """The prediction for each sample in `files`: a file, a folder, a list, several of them, images or a Dataset.

    They go into the result, or else to the CSV file `output`, or one by one to the function `each`. A classifier gives
    its `top` likeliest classes, or with `all_classes` every class's probability. A model of masks gives each class's
    area and, if `output` is a folder, writes the masks and `areas.csv` there.
    """
    if top < 1:
        raise UserError("top must be at least 1.")
    are_paths = isinstance(files, (list, tuple)) and all(map(_is_path, files))
    places = list(files) if are_paths or isinstance(files, Iterator) else [files]
    weights = open_with_head(model)
    options = Inference.resolve({"max_bad_share": 1.0, **settings}, weights)
    wants_masks = output is not None and task_of(weights.spec).is_dense and Path(output).suffix.lower() != ".csv"
    folder = Path(output or "").expanduser() if wants_masks else None
    target = None if output is None or folder else output_file(output, ".csv", inputs=filter(_is_path, places))
    source = _source(model, weights.spec, places, split, options)
    weights, spec, task = for_inference(weights, source, options.settings), weights.spec, task_of(weights.spec)
    masks = MaskFolder(folder, source, digest(weights)) if folder else None
    source, rest = (masks.source, masks.rest) if masks else (source, source)
    feed = options.feed(weights, seen_by(weights.spec.encoder, rest))
    parts = options.chunks(build(weights), feed, "Predicting")
    answers = predicted_areas(parts, feed, spec, rest, masks) if task.is_dense else _answers(parts, source)
    result: dict[str, Any] = {"predictions": []}
    if masks:
        with masks.finishing(answers) as (table, every):
            _write(table, every, spec, source, all_classes)
        result = {"output": str(folder)}
    elif target:
        _write(target, answers, spec, source, all_classes)
        result = {"output": str(target)}
    else:
        take, top = each or result["predictions"].append, len(spec.outputs) if all_classes else top
        for path, raw in answers:
            if raw is not None:
                take({"path": path, **as_record(task.answer(spec, raw), spec.outputs, top)})
    return {**result, "count": len(source) - len(feed.bad_files.indices), "bad_files": feed.bad_files.names()}


def for_terminal(model: str | Path, files: Any, **settings: Any) -> dict[str, Any]:
    result = predict(model, files, each=lambda one: print(printable(f"{one.pop('path')}: {as_line(one)}")), **settings)
    return {"bad_files": result["bad_files"]} if "predictions" in result else result


def _is_path(place: Any) -> bool:
    return isinstance(place, (str, os.PathLike))


def _source(model: str | Path, spec: ModelSpec, places: list[Any], split: str, options: Inference) -> Source:
    record, sources = TrainingRecord.of(model), []
    places = [as_samples(place, spec.encoder.profile) for place in places]
    for are_samples, group in itertools.groupby(places, lambda place: is_one_sample(place, spec.encoder.video)):
        if not are_samples:
            sources += [record.open_split(place, options.settings, spec, split) for place in group]
        elif split != "all":
            raise UserError(f"A single file such as {next(group)} has no splits. Leave out --split.")
        else:
            sources.append(open_files(list(group), video=spec.encoder.video))
    if not sources:
        raise UserError("No files were given. Name at least one.")
    return Chained(sources)


def _answers(parts: Iterator[OutputChunk], source: Source) -> Iterator[Answer]:
    for part in parts:
        for index, readable, output in zip(part.indices.tolist(), part.readable.tolist(), part.clips.mean(1)):
            yield source.name(index), output if readable else None


def _write(target: Path, answers: Iterator[Answer], spec: ModelSpec, source: Source, all_classes: bool) -> None:
    def columns(raw: Tensor) -> list[tuple[Any, ...]]:
        return list(zip(*as_columns(task_of(spec).answer(spec, raw), spec.outputs, all_classes)))

    header = columns(torch.ones(len(spec.outputs)))[0]
    unreadable = [UNREADABLE, *[""] * (len(header) - 1)]
    rows = ([path, *(unreadable if raw is None else columns(raw)[1])] for path, raw in answers)
    names = itertools.chain(spec.outputs, map(source.name, range(len(source))))
    write_csv(target, ["path", *header], rows, all(map(str.isascii, names)))
