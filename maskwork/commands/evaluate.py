"""`evaluate`: a classifier's accuracy, on any back end."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from maskwork.config.resolving.execution import resolve_execution
from maskwork.config.resolving.unused import mention_unused
from maskwork.config.schema.tasks import EvaluateConfig, FinetuneConfig
from maskwork.core.backends import choose_device, describe_machine, join_group, open_backend
from maskwork.core.backends.pytorch.capabilities import check_capabilities
from maskwork.core.run import run_folder
from maskwork.core.run.failures import explaining_failures
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources import discover
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.generated import generated_splits
from maskwork.errors import Problems, UserError
from maskwork.jobs.data import check_one_source
from maskwork.jobs.inference import input_of, outputs_of
from maskwork.jobs.models import build, open_classifier
from maskwork.jobs.scoring import score
from maskwork.jobs.settings import load_config, load_settings

_IPU_LAYOUT = ("pipeline", "batch_size", "precision", "memory_proportion")


def evaluate(model: str | Path, data_path: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """A classifier's accuracy on the validation split of `data_path`, or on all of it if it has no splits.

    For the data that a run was fine-tuned on, that run's own held-out samples are used.
    """
    problems, weights = Problems(), open_classifier(model)
    spec, run = weights.spec, run_folder.run_of(Path(model).expanduser())
    trained = load_config(None, run / run_folder.CONFIG, {}, Problems()) if run else None
    fingerprint = run_folder.read_record(run / run_folder.SUMMARY).get("data_fingerprint") if run else None
    config = load_settings(EvaluateConfig, {**settings, "data_path": data_path}, problems)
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
        feed = EvaluationFeed(source, *input_of(spec.encoder, config.num_clips), config.max_bad_share)
        with contextlib.closing(open_backend(build(weights), execution, group)) as backend:
            return score(outputs_of(backend, feed), spec.classes, source)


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
        cache_dir=config.cache_dir,
        validation_share=trained.validation_share if trained and (same_place or fingerprint) else None,
        trained_on=None if same_place else fingerprint,
    )
