"""`predict`: what a classifier says of files, folders and lists."""

from __future__ import annotations

import csv
import itertools
import os
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from torch import Tensor

from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources import discover
from maskwork.datasets.sources.base import Chained, Source
from maskwork.datasets.sources.finding import is_one_sample
from maskwork.errors import UserError, printable
from maskwork.files import atomic_path, output_file
from maskwork.jobs.evaluation import Trained
from maskwork.jobs.inference import Inference
from maskwork.jobs.models import build, open_classifier
from maskwork.jobs.pixels import for_inference, seen_by
from maskwork.jobs.scoring import set_probability
from maskwork.spreadsheets import as_text

UNREADABLE = "(unreadable)"
_COLUMNS = ("path", "label", "probability")


class _Answer(NamedTuple):
    path: str
    labels: list[str] | None  # None if the file could not be read
    probability: float
    of_each_class: Tensor


def predict(
    model: str | Path,
    files: Any,
    *,
    top: int = 5,
    output: str | Path | None = None,
    all_classes: bool = False,
    split: str = "all",
    **settings: Any,
) -> dict[str, Any]:
    """The `top` likeliest classes of each sample in `files`: a file, a folder, a list, several of them, or a Dataset.

    With `output`, they go to that CSV file instead of the result. `all_classes` gives every class's probability.
    """
    predictions: list[dict[str, Any]] = []
    result = _predict(predictions.append, model, files, top, output, all_classes, split, **settings)
    return result if output is not None else {"predictions": predictions, **result}


def for_terminal(model: str | Path, files: Any, **settings: Any) -> dict[str, Any]:
    def show(found: dict[str, Any]) -> None:
        likeliest = ", ".join(f"{name} {p:.1%}" for name, p in found["probabilities"].items())
        print(printable(f"{found['path']}: {likeliest}"))

    result = _predict(show, model, files, **settings)
    return result if "output" in result else {"bad_files": result["bad_files"]}


def _predict(
    take: Callable[[dict[str, Any]], None],
    model: str | Path,
    files: Any,
    top: int = 5,
    output: str | Path | None = None,
    all_classes: bool = False,
    split: str = "all",
    **settings: Any,
) -> dict[str, Any]:
    if top < 1:
        raise UserError("top must be at least 1.")
    are_paths = isinstance(files, (list, tuple)) and all(map(_is_path, files))
    places = list(files) if are_paths or isinstance(files, Iterator) else [files]
    target = None if output is None else output_file(output, ".csv", inputs=filter(_is_path, places))
    options, weights = Inference.resolve({"max_bad_share": 1.0, **settings}), open_classifier(model)
    source = _source(model, weights.spec, places, split, options)
    weights, classes = for_inference(weights, source, options.settings), weights.spec.classes
    feed = options.feed(weights, seen_by(weights.spec.encoder, source))
    answers = _answers(options, weights, feed)
    if target:
        _write(target, answers, classes if all_classes else (), _is_ascii(source, classes))
    else:
        for answer in (answer for answer in answers if answer.labels is not None):
            take(_as_record(answer, weights.spec, len(classes) if all_classes else top))
    counted = {"count": len(source) - len(feed.bad_files.indices), "bad_files": feed.bad_files.names()}
    return {"output": str(target), **counted} if target else counted


def _is_path(place: Any) -> bool:
    return isinstance(place, (str, os.PathLike))


def _source(model: str | Path, spec: ModelSpec, places: list[Any], split: str, options: Inference) -> Source:
    run, sources = Trained.of(model), []
    for are_samples, group in itertools.groupby(places, lambda place: is_one_sample(place, spec.encoder.video)):
        if not are_samples:
            for place in group:
                how, seeded = run.reading(place, options.settings, spec)
                sources.append(discover.open_split(place, how, split, **seeded))
        elif split != "all":
            raise UserError(f"A single file such as {next(group)} has no splits. Leave out --split.")
        else:
            sources.append(discover.open_files(list(group), video=spec.encoder.video))
    if not sources:
        raise UserError("No files were given. Name at least one.")
    return Chained(sources)


def _answers(options: Inference, weights: Weights, feed: EvaluationFeed) -> Iterator[_Answer]:
    classes, several = weights.spec.classes, weights.spec.multi_label
    for part in options.parts(build(weights), feed, "Predicting"):
        logits = part.clips.mean(1)
        odds = logits.sigmoid() if several else logits.softmax(1)
        certainty = set_probability(logits) if several else odds.amax(1)
        for row, (index, readable) in enumerate(zip(part.indices.tolist(), part.readable.tolist())):
            chosen = (logits[row] > 0).nonzero()[:, 0].tolist() if several else [int(odds[row].argmax())]
            labels = [classes[number] for number in chosen] if readable else None
            yield _Answer(feed.source.name(index), labels, float(certainty[row]), odds[row])


def _as_record(answer: _Answer, spec: ModelSpec, top: int) -> dict[str, Any]:
    labels = answer.labels or []
    best = answer.of_each_class.topk(min(max(top, len(labels)), len(spec.classes)))
    return {
        "path": answer.path,
        **({"labels": labels} if spec.multi_label else {"class": labels[0]}),
        "probabilities": {spec.classes[c]: p for c, p in zip(best.indices.tolist(), best.values.tolist())},
    }


def _is_ascii(source: Source, classes: Sequence[str]) -> bool:
    return all(name.isascii() for name in itertools.chain(classes, map(source.name, range(len(source)))))


def _write(target: Path, answers: Iterator[_Answer], classes: Sequence[str], is_ascii: bool) -> None:
    """Excel reads anything beyond ASCII rightly only after a byte-order mark."""
    encoding = "utf-8" if is_ascii else "utf-8-sig"
    with atomic_path(target) as partial, open(
        partial, "w", encoding=encoding, errors="backslashreplace", newline=""
    ) as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([*_COLUMNS, *(f"{name} (class)" if name in _COLUMNS else as_text(name) for name in classes)])
        for path, labels, probability, of_each_class in answers:
            if labels is None:
                writer.writerow([as_text(path), UNREADABLE, *[""] * (1 + len(classes))])
            else:
                odds = [probability, *(of_each_class.tolist() if classes else ())]
                writer.writerow([as_text(path), as_text("|".join(labels)), *(round(p, 6) for p in odds)])
