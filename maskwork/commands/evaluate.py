"""`evaluate` and `predict`: what a classifier says, and how often it is right."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Sequence

import torch

from maskwork.config.loading.layers import load_config, merge
from maskwork.config.resolving import layout
from maskwork.config.resolving.unused import mention_unused
from maskwork.config.schema.tasks import EvaluateConfig, FinetuneConfig
from maskwork.core.backends import choose_device, describe_machine, join_group, open_backend
from maskwork.core.backends.base import Backend
from maskwork.core.backends.pytorch.capabilities import check_capabilities
from maskwork.core.interchange import open_weights
from maskwork.core.run import run_folder
from maskwork.core.run.failures import explaining_failures
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources import discover
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.generated import generated_splits
from maskwork.errors import Problems, UserError
from maskwork.jobs.data import cache_path, check_one_source
from maskwork.jobs.inference import Outputs, inference_settings, per_sample, run_on_host
from maskwork.jobs.specs import input_of

_MISTAKES = 24
_IPU_LAYOUT = ("pipeline", "batch_size", "precision", "memory_proportion")


def open_classifier(model: str | Path) -> Weights:
    weights = open_weights(model)
    if weights.spec.method != "classifier":
        raise UserError(
            f"{model} is not a classifier. Fine-tune it first, or judge its features with `maskwork probe`."
        )
    return weights


def classify(backend: Backend, feed: EvaluationFeed) -> Outputs:
    """Logits for the whole feed, in every process."""
    return per_sample(feed, [batch for part in backend.group.gather(backend.predict(feed)) for batch in part])


def score(found: Outputs, classes: Sequence[str], source: Source) -> dict[str, Any]:
    """`confusion[i][j]` counts the samples of class i that were taken for class j."""
    labels, count = found.labels, len(found.labels)
    confidence, predicted = found.values.softmax(1).max(1)
    in_top5 = (found.values.topk(min(5, len(classes))).indices == labels[:, None]).any(1)
    confusion = torch.bincount(labels * len(classes) + predicted, minlength=len(classes) ** 2).view(len(classes), -1)
    right, totals, guesses = confusion.diag().tolist(), confusion.sum(1).tolist(), confusion.sum(0).tolist()
    wrong = (predicted != labels).nonzero()[:, 0]
    return {
        "top1": sum(right) / count,
        "top5": int(in_top5.sum()) / count,
        "count": count,
        "classes": list(classes),
        "per_class": {
            name: {"count": n, "top1": hits / n if n else None, "precision": hits / said if said else None}
            for name, hits, n, said in zip(classes, right, totals, guesses)
        },
        "confusion": confusion.tolist(),
        "mistakes": [
            {
                "index": int(found.indices[row]),
                "path": source.name(int(found.indices[row])),
                "label": classes[int(labels[row])],
                "predicted": classes[int(predicted[row])],
                "probability": float(confidence[row]),
            }
            for row in wrong[confidence[wrong].argsort(descending=True)[:_MISTAKES]]
        ],
        "bad_files": found.bad_files,
    }


def evaluate(model: str | Path, data_path: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """A classifier's accuracy on the validation split of `data_path`, or on all of it if it has no splits.

    For the data that a run was fine-tuned on, that run's own held-out samples are used.
    """
    problems, weights = Problems(), open_classifier(model)
    spec, run = weights.spec, run_folder.run_of(Path(model).expanduser())
    trained = load_config(None, run / run_folder.CONFIG, {}, Problems()) if run else None
    fingerprint = run_folder.read_json(run / run_folder.SUMMARY).get("data_fingerprint") if run else None
    given = {**settings, "data_path": data_path}
    config = merge(EvaluateConfig, [given], problems)
    with problems.collect():
        check_one_source(config.data_path, config.generated_data)
    with problems.collect():
        device = choose_device(config)
    problems.raise_any()
    if trained:
        inherited = ["num_clips", "generated_length", *_IPU_LAYOUT * (trained.on_ipu and device.startswith("ipu"))]
        config = config.model_copy(
            update={name: getattr(trained, name) for name in inherited if name not in config.model_fields_set}
        )
    if config.precision == "auto" and not device.startswith("ipu"):
        config = config.model_copy(update={"precision": "float32"})  # so that the figures do not depend on the machine

    with contextlib.closing(join_group(device)) as group, explaining_failures():
        machine = describe_machine(device, group)
        config = layout.resolve_placement(
            layout.resolve_device_settings(config, machine), [spec.encoder.depth], machine
        )
        if not config.on_ipu:
            check_capabilities(config, problems)
            problems.raise_any()
        mention_unused(config)
        source = _validation_source(
            config, weights, trained if isinstance(trained, FinetuneConfig) else None, fingerprint
        )
        feed = EvaluationFeed(source, *input_of(spec.encoder, config.num_clips), config.max_bad_share)
        with contextlib.closing(open_backend(weights.build(), config, group)) as backend:
            return score(classify(backend, feed), spec.classes, source)


def _validation_source(
    config: EvaluateConfig, weights: Weights, trained: FinetuneConfig | None, fingerprint: str | None
) -> Source:
    spec = weights.spec
    if not config.data_path:
        source = generated_splits(config.generated_length, spec.encoder.video, len(spec.classes)).validation
        if source is None or tuple(source.classes) != spec.classes:
            raise UserError(f"{weights.origin} was not trained on generated data. Give --data_path instead.")
        return source
    path = Path(config.data_path).expanduser()
    same_place = trained and trained.data_path and Path(trained.data_path).resolve() == path.resolve()
    return discover.open_validation(
        path,
        classes=spec.classes,
        video=spec.encoder.video,
        cache_dir=cache_path(config.cache_dir),
        validation_share=trained.validation_share if trained and (same_place or fingerprint) else None,
        trained_on=None if same_place else fingerprint,
    )


def evaluate_instead(config: FinetuneConfig) -> dict[str, Any]:
    """Graphcore's `--eval`: the fine-tuning command only validates."""
    model = config.resume if isinstance(config.resume, str) else config.output if config.resume else config.finetune
    if not model:
        raise UserError("--eval needs a classifier: give --resume CHECKPOINT or --finetune MODEL.")
    return evaluate(
        model, **{name: getattr(config, name) for name in config.model_fields_set & EvaluateConfig.model_fields.keys()}
    )


def predict(model: str | Path, files: Sequence[str | Path], *, top: int = 5, **settings: Any) -> dict[str, Any]:
    """The `top` likeliest classes of each file, with their probabilities."""
    if top < 1:
        raise UserError("top must be at least 1.")
    options, weights = inference_settings({"max_bad_share": 1.0, **settings}), open_classifier(model)
    classifier, classes = weights.build().to(options.device), weights.spec.classes
    source = discover.open_files([str(file) for file in files], video=weights.spec.encoder.video)
    found = run_on_host(
        lambda pixels: classifier({"pixels": pixels}), weights.spec.encoder, source, options, "Predicting"
    )
    best = found.values.softmax(1).topk(min(top, len(classes)))
    predictions = [
        {
            "path": source.name(index),
            "class": classes[labels[0]],
            "probabilities": {classes[c]: p for c, p in zip(labels, odds)},
        }
        for index, labels, odds in zip(found.indices.tolist(), best.indices.tolist(), best.values.tolist())
    ]
    return {"predictions": predictions, "bad_files": found.bad_files}
