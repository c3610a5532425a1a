"""`predict`: what a model says of files, folders and lists."""

from __future__ import annotations

import functools
import itertools
import os
from pathlib import Path
from typing import Any, Callable, Iterator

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
from maskwork.jobs.models import open_with_head
from maskwork.jobs.prepare.pixels import for_inference, seen_by
from maskwork.jobs.training_record import TrainingRecord
from maskwork.jobs.use.compiling import stops_once_compiled
from maskwork.jobs.use.inference import Inference
from maskwork.jobs.use.predictions import Answer, Predictions, unfamiliar_warning
from maskwork.jobs.use.writing.annotation_output import AnnotationOutput, annotation_output
from maskwork.jobs.use.writing.heat_maps import check_heat_maps, write_heat_maps
from maskwork.jobs.use.writing.mask_folder import MaskFolder
from maskwork.jobs.use.writing.predict_masks import predicted_areas
from maskwork.spreadsheets import write_csv
from maskwork.tasks import task_of
from maskwork.tasks.outputs import as_columns, as_line, as_record
from maskwork.wording import printable


@stops_once_compiled
def predict(
    model: str | Path,
    files: Any,
    *,
    top: int = 5,
    output: str | Path | None = None,
    format: str | None = None,
    heat_maps: str | Path | None = None,
    all_classes: bool = False,
    split: str = "all",
    each: Callable[[dict[str, Any]], None] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """The prediction for each sample in `files`: a file, a folder, a list, several of them, images or a Dataset.

    They go into the result, or else to the CSV file `output`, or one by one to the function `each`. A classifier gives
    its `top` likeliest classes, or with `all_classes` every class's probability. A model of masks gives each class's
    area and, if `output` is a folder, writes the masks and `areas.csv` there. It writes COCO to a `.json` file, and
    with `format="labelme"` a folder for LabelMe.

    A prediction is `unfamiliar` if its sample is unlike the training samples, and the result counts those. The folder
    `heat_maps` gets an image for each sample, which shows where the evidence for its class or its anomaly lies.
    """
    if top < 1:
        raise UserError("top must be at least 1.")
    are_paths = isinstance(files, (list, tuple)) and all(map(_is_path, files))
    places = list(files) if are_paths or isinstance(files, Iterator) else [files]
    weights = open_with_head(model)
    options = Inference.resolve({"max_bad_share": 1.0, **settings}, weights)
    wants_masks = output is not None and task_of(weights.spec).is_dense and Path(output).suffix.lower() != ".csv"
    annotations = annotation_output(output, format, task_of(weights.spec).is_dense)
    folder = Path(output or "").expanduser() if wants_masks or annotations else None
    target = None if output is None or folder else output_file(output, ".csv", inputs=filter(_is_path, places))
    heat_folder = None if heat_maps is None else check_heat_maps(weights.spec, heat_maps)
    source = _source(record := TrainingRecord.of(model), weights.spec, places, split, options)
    weights, spec, task = for_inference(weights, source, options.settings), weights.spec, task_of(weights.spec)
    if annotations and weights.spec.encoder.level:
        raise UserError("Annotations are for an image's full size. Give --level 0, or a folder as --output for masks.")
    masks: MaskFolder | AnnotationOutput | None = None
    if folder:
        masks = (
            annotations(folder, source, spec.outputs)
            if annotations
            else MaskFolder(folder, source, digest(weights), spec)
        )
    source, rest = (masks.source, masks.rest) if masks else (source, source)
    found = Predictions(options, weights, seen := seen_by(weights.spec.encoder, rest), record.is_fitted)
    answers = predicted_areas(found, weights.spec, rest, masks) if task.is_dense else found.answers()
    explained: list[Tensor | None] = []
    unfamiliar = 0

    def noted(answers: Iterator[Answer]) -> Iterator[Answer]:
        nonlocal unfamiliar
        for answer in answers:
            unfamiliar += bool(answer.unfamiliar)
            if heat_folder:
                explained.append(None if answer.raw is None else task.explained(answer.raw))
            yield answer

    write = functools.partial(_write, spec=spec, source=source, all_classes=all_classes, flags=found.flags_samples)
    result: dict[str, Any] = {"predictions": []}
    if isinstance(masks, AnnotationOutput):
        masks.finish(noted(answers))
        result = {"output": str(folder)}
    elif masks:
        with masks.finishing(answers) as (table, every):
            write(table, noted(every))
        result = {"output": str(folder)}
    elif target:
        write(target, noted(answers))
        result = {"output": str(target)}
    else:
        take, top = each or result["predictions"].append, len(spec.outputs) if all_classes else top
        for answer in noted(answers):
            if answer.raw is not None:
                take({"path": answer.path, **as_record(answer.outputs(spec), spec.outputs, top)})
    if heat_folder:
        write_heat_maps(heat_folder, options, weights, seen, explained)
        result["heat_maps"] = str(heat_folder)
    result.update(count=len(source) - len(found.bad_files), bad_files=found.bad_files)
    if found.flags_samples:
        result["unfamiliar"] = unfamiliar
    return {**result, "warnings": unfamiliar_warning(unfamiliar, result["count"])}


def for_terminal(model: str | Path, files: Any, **settings: Any) -> dict[str, Any]:
    result = predict(model, files, each=lambda one: print(printable(f"{one.pop('path')}: {as_line(one)}")), **settings)
    if "predictions" not in result:
        return result
    shown = ("bad_files", "heat_maps", "warnings", *["unfamiliar"] * (result["count"] > 1))
    return {key: result[key] for key in shown if result.get(key)}


def _is_path(place: Any) -> bool:
    return isinstance(place, (str, os.PathLike))


def _source(record: TrainingRecord, spec: ModelSpec, places: list[Any], split: str, options: Inference) -> Source:
    sources = []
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


def _write(
    target: Path, answers: Iterator[Answer], spec: ModelSpec, source: Source, all_classes: bool, flags: bool
) -> None:
    def columns(answer: Answer) -> list[tuple[Any, ...]]:
        return list(zip(*as_columns(answer.outputs(spec), spec.outputs, all_classes)))

    header = columns(Answer("", torch.ones(len(spec.outputs)), False if flags else None))[0]
    unreadable = [UNREADABLE, *[""] * (len(header) - 1)]
    rows = ([one.path, *(unreadable if one.raw is None else columns(one)[1])] for one in answers)
    names = itertools.chain(spec.outputs, map(source.name, range(len(source))))
    write_csv(target, ["path", *header], rows, all(map(str.isascii, names)))
