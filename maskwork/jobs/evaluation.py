"""Evaluating a stored classifier, on any back end."""

from __future__ import annotations

import contextlib
import math
import os
import time
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import torch
import torch.nn.functional as F

from maskwork.config.resolving.execution import resolve_execution
from maskwork.config.resolving.unused import mention_unused
from maskwork.config.schema.tasks import EvaluateConfig, FinetuneConfig
from maskwork.config.schema.training import LayoutSettings
from maskwork.core.backends import choose_device, describe_machine, join_group, open_backend
from maskwork.core.backends.base import Backend
from maskwork.core.backends.pytorch.capabilities import check_capabilities
from maskwork.core.methods.base import Tensors
from maskwork.core.models.spec import ModelSpec
from maskwork.core.run import run_folder
from maskwork.core.run.failures import explaining_failures
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources import discover
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.finding import Reading
from maskwork.datasets.sources.generated import generated_splits
from maskwork.errors import Problems, UserError
from maskwork.jobs.data import check_one_source
from maskwork.jobs.inference import input_of, parts_of
from maskwork.jobs.models import build, open_classifier
from maskwork.jobs.pixels import for_inference, seen_by
from maskwork.jobs.scoring import Scores
from maskwork.jobs.settings import load_config, load_settings

_IPU_LAYOUT = ("pipeline", "batch_size", "precision", "memory_proportion")


class Trained(NamedTuple):
    """What a classifier's run says of its data, if the classifier is a run's."""

    config: FinetuneConfig | None
    fingerprint: str | None

    @classmethod
    def of(cls, model: str | Path) -> Trained:
        if not (run := run_folder.run_of(Path(model).expanduser())):
            return cls(None, None)
        config = load_config(None, run / run_folder.CONFIG, {}, Problems())
        fingerprint = run_folder.read_record(run / run_folder.SUMMARY).get("data_fingerprint")
        return cls(config if isinstance(config, FinetuneConfig) else None, fingerprint)

    def reading(self, data: Any, given: LayoutSettings, spec: ModelSpec) -> tuple[Reading, dict[str, Any]]:
        """The run's own data is read as it was for training. The second result is for finding what it held out."""
        if given.multi_label and not spec.multi_label:
            raise UserError("This classifier gives one label a sample. Leave out --multi_label.")
        own = self.config.data_path if self.config else None
        is_path = isinstance(data, (str, os.PathLike))
        same_place = own and is_path and Path(own).resolve() == Path(data).expanduser().resolve()
        if self.config and same_place:
            layout = self.config.part(LayoutSettings)
            given = given.replace(**{name: value for name, value in layout if name not in given.model_fields_set})
        seeded = {
            "classes": spec.classes,
            "validation_share": self.config.validation_share
            if self.config and (same_place or self.fingerprint)
            else None,
            "trained_on": None if same_place else self.fingerprint,
        }
        return Reading.of(given.replace(multi_label=spec.multi_label), spec.encoder.video), seeded


def evaluate_model(
    model: str | Path,
    opened: Weights | None,
    settings: Mapping[str, Any],
    split: str | None = None,
    print_freq: int | None = None,
) -> dict[str, Any]:
    """`opened` has the model's weights, if they are at hand. With `print_freq`, progress is logged as in training."""
    problems, weights = Problems(), open_classifier(model, opened)
    spec, run = weights.spec, Trained.of(model)
    trained = run.config
    config = load_settings(EvaluateConfig, settings, problems)
    with problems.collect():
        check_one_source(config.data_path, config.generated_data)
    with problems.collect():
        device = choose_device(config)
    problems.raise_any()
    on_ipu = device.startswith("ipu")
    if trained:
        inherited = {"num_clips", "generated_length", *(_IPU_LAYOUT if trained.on_ipu and on_ipu else ())}
        config = config.replace(**{name: getattr(trained, name) for name in inherited - config.model_fields_set})

    with contextlib.closing(join_group(device)) as group, explaining_failures():
        machine = describe_machine(device, group)
        if not on_ipu:
            machine = machine._replace(precision="float32")  # so that the figures do not depend on the machine
        execution = resolve_execution(config, [spec.encoder.depth], machine, problems)
        check_capabilities(execution, problems)
        problems.raise_any()
        mention_unused(config, execution)
        source = (
            labelled_source(config.data_path, config, weights, run, split)
            if config.data_path
            else _generated(config, weights, split)
        )
        weights = for_inference(weights, source if config.data_path else None, config)
        source = seen_by(weights.spec.encoder, source, generated=not config.data_path)
        feed = EvaluationFeed(source, *input_of(spec.encoder, config.num_clips), config.max_bad_share)
        with contextlib.closing(open_backend(build(weights), execution, group)) as backend:
            report = _Lines(backend, source, print_freq) if print_freq and group.is_writer else None
            scores = Scores(
                source, parts_of(backend, feed, None if print_freq or group.size > 1 else "Evaluating", report)
            )
            if report:
                report.show()
            return {**scores.result(), "bad_files": feed.bad_files.names()}


class _Lines:
    """The mean loss so far and the speed, of one process's samples, after the first batch and every so many."""

    def __init__(self, backend: Backend, source: Source, every: int) -> None:
        self._source = source
        self._backend, self._every, self._started = backend, every, time.perf_counter()
        self._batches, self._samples, self._loss = 0, 0, 0.0

    def __call__(self, batch: Tensors) -> None:
        valid = batch["valid"]
        logits, targets = batch["output"][valid].float(), self._source.targets(batch["index"][valid].numpy())
        loss = F.binary_cross_entropy_with_logits if self._source.tags else F.cross_entropy
        self._loss += float(loss(logits, torch.from_numpy(targets), reduction="sum")) / math.prod(targets.shape[1:])
        self._batches, self._samples = self._batches + 1, self._samples + int(valid.sum())
        if self._batches == 1 or self._batches % self._every == 0:
            self.show()

    def show(self) -> None:
        seconds = time.perf_counter() - self._started - self._backend.compile_seconds
        loss, rate = self._loss / max(1, self._samples), self._samples * self._backend.group.size / seconds
        print(f"batch {self._batches}  loss {loss:.4f}  throughput {rate:.1f} samples/s", flush=True)


def labelled_source(data: Any, given: LayoutSettings, weights: Weights, run: Trained, split: str | None) -> Source:
    classes = weights.spec.classes
    how, seeded = run.reading(data, given, weights.spec)
    unnamed = weights.is_foreign and classes == tuple(map(str, range(len(classes))))
    return discover.open_validation(data, how, unnamed=unnamed, split=split, **seeded)


def _generated(config: EvaluateConfig, weights: Weights, split: str | None) -> Source:
    spec = weights.spec
    splits = generated_splits(config.generated_length, spec.encoder.video, len(spec.classes))
    if tuple(splits.train.classes) != spec.classes:
        raise UserError(f"{weights.origin} was not trained on generated data. Give --data_path instead.")
    if split not in (None, *splits._fields):
        raise UserError(f"Generated data has no split {split!r}. Give --split train or validation.")
    return getattr(splits, split or "validation")
