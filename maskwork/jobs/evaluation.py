"""Evaluating a stored classifier, on any back end."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Any, Mapping

import torch.nn.functional as F

from maskwork.config.resolving.execution import resolve_execution
from maskwork.config.resolving.unused import mention_unused
from maskwork.config.schema.tasks import EvaluateConfig, FinetuneConfig
from maskwork.config.schema.training import LayoutSettings
from maskwork.core.backends import choose_device, describe_machine, join_group, open_backend
from maskwork.core.backends.base import Backend
from maskwork.core.backends.pytorch.capabilities import check_capabilities
from maskwork.core.methods.base import Tensors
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
from maskwork.jobs.inference import input_of, outputs_of
from maskwork.jobs.models import build, open_classifier
from maskwork.jobs.pixels import for_inference, seen_by
from maskwork.jobs.scoring import score
from maskwork.jobs.settings import load_config, load_settings

_IPU_LAYOUT = ("pipeline", "batch_size", "precision", "memory_proportion")


def evaluate_model(
    model: str | Path, opened: Weights | None, settings: Mapping[str, Any], print_freq: int | None = None
) -> dict[str, Any]:
    """`opened` has the model's weights, if they are at hand. With `print_freq`, progress is logged as in training."""
    problems, weights = Problems(), open_classifier(model, opened)
    spec, run = weights.spec, run_folder.run_of(Path(model).expanduser())
    trained = load_config(None, run / run_folder.CONFIG, {}, Problems()) if run else None
    fingerprint = run_folder.read_record(run / run_folder.SUMMARY).get("data_fingerprint") if run else None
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
        source = _validation_source(
            config, weights, trained if isinstance(trained, FinetuneConfig) else None, fingerprint
        )
        weights = for_inference(weights, source if config.data_path else None, config)
        source = seen_by(weights.spec.encoder, source, generated=not config.data_path)
        feed = EvaluationFeed(source, *input_of(spec.encoder, config.num_clips), config.max_bad_share)
        with contextlib.closing(open_backend(build(weights), execution, group)) as backend:
            report = _Lines(backend, print_freq) if print_freq and group.is_writer else None
            found = outputs_of(backend, feed, report=report)
            if report:
                report.show()
            return score(found, source.classes, source)


class _Lines:
    """The mean loss so far and the speed, of one process's samples, after the first batch and every so many."""

    def __init__(self, backend: Backend, every: int) -> None:
        self._backend, self._every, self._started = backend, every, time.perf_counter()
        self._batches, self._samples, self._loss = 0, 0, 0.0

    def __call__(self, batch: Tensors) -> None:
        valid = batch["valid"]
        self._loss += float(F.cross_entropy(batch["output"][valid].float(), batch["label"][valid], reduction="sum"))
        self._batches, self._samples = self._batches + 1, self._samples + int(valid.sum())
        if self._batches == 1 or self._batches % self._every == 0:
            self.show()

    def show(self) -> None:
        seconds = time.perf_counter() - self._started - self._backend.compile_seconds
        loss, rate = self._loss / max(1, self._samples), self._samples * self._backend.group.size / seconds
        print(f"batch {self._batches}  loss {loss:.4f}  throughput {rate:.1f} samples/s", flush=True)


def _validation_source(
    config: EvaluateConfig, weights: Weights, trained: FinetuneConfig | None, fingerprint: str | None
) -> Source:
    spec = weights.spec
    if not config.data_path:
        source = generated_splits(config.generated_length, spec.encoder.video, len(spec.classes)).validation
        if source is None or tuple(source.classes) != spec.classes:
            raise UserError(f"{weights.origin} was not trained on generated data. Give --data_path instead.")
        return source
    path = Path(config.data_path).expanduser() if isinstance(config.data_path, str) else None
    same_place = trained and trained.data_path and path and Path(trained.data_path).resolve() == path.resolve()
    if trained and same_place:  # it is read as it was for training
        config = config.replace(**{n: v for n, v in trained.part(LayoutSettings) if n not in config.model_fields_set})
    return discover.open_validation(
        path or config.data_path,
        Reading.of(config, spec.encoder.video),
        classes=spec.classes,
        unnamed=weights.is_foreign and spec.classes == tuple(map(str, range(len(spec.classes)))),
        validation_share=trained.validation_share if trained and (same_place or fingerprint) else None,
        trained_on=None if same_place else fingerprint,
    )
