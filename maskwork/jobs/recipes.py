"""Which recipe a command gets when it names none. That depends on the weights that it starts from."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from maskwork.config.loading.layers import DEFAULT_RECIPES
from maskwork.config.schema.tasks import Config, FinetuneConfig
from maskwork.core.backends import choose_device
from maskwork.core.models.spec import Architecture
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.finding import Reading, read_catalog
from maskwork.datasets.sources.splits import TRAIN
from maskwork.errors import Problems, UserError, notices_off
from maskwork.jobs.models import open_model
from maskwork.jobs.settings import load_config

log = logging.getLogger(__name__)

_BATCH_SETTINGS = {"global_batch_size", "gradient_accumulation_count"}
_STEPS_IN_AN_EPOCH = 32  # the fewest, where the batch is chosen for the data
_SMALLEST_BATCH = 32


def is_tiny(encoder: Architecture) -> bool:
    """Whether the laptop recipes suit it."""
    return encoder.width * encoder.depth <= 192 * 6


class Recipe(NamedTuple):
    config: Config
    name: str  # a new run's folder is called after it
    start: Weights | None  # the starting weights, if they had to be opened to choose it


def load_recipe(task: str | None, source: str | Path | None, typed: Mapping[str, Any], problems: Problems) -> Recipe:
    start: Weights | None = None
    chosen: dict[str, int] = {}
    if source is None:
        with notices_off():  # the user's own settings are looked at twice, and mistakes in them are reported later
            given = load_config(task, None, typed, Problems())
        with contextlib.suppress(UserError):
            start = open_model(origin) if (origin := _weights_of(given)) else None
        if start and not is_tiny(start.spec.encoder):
            source, chosen = _finetuning_recipe(given, start.spec.encoder, typed)
            batch = "".join(f" and --{name} {value}" for name, value in chosen.items())
            log.info("No --config is given, so for these weights it is %s%s.", source, batch)
    config = load_config(task, source, {**chosen, **typed}, problems)
    return Recipe(config, Path(str(source or DEFAULT_RECIPES[config.task]).rpartition(":")[2]).stem, start)


def classifier_to_evaluate(config: FinetuneConfig) -> str | None:
    return config.resume if isinstance(config.resume, str) else config.output if config.resume else config.finetune


def _weights_of(config: Config) -> str | None:
    if not isinstance(config, FinetuneConfig):
        return None
    return classifier_to_evaluate(config) if config.eval else config.finetune


def _finetuning_recipe(given: Config, encoder: Architecture, typed: Mapping[str, Any]) -> tuple[str, dict[str, int]]:
    """Graphcore's own on its hardware, as in its application. Elsewhere the paper's, with a batch for the data."""
    try:
        on_ipus = given.device == "ipu" or choose_device(given) == "ipu"
    except UserError:
        on_ipus = False
    if on_ipus and encoder.depth == 12 and not encoder.video:
        return "vit_base_finetune", {}
    if _BATCH_SETTINGS & typed.keys() or getattr(given, "eval", False):
        return "finetune_base", {}
    samples = 0
    with contextlib.suppress(UserError), notices_off():
        if given.data_path:
            samples = len(read_catalog(given.data_path, Reading.of(given, encoder.video), False).rows(TRAIN))
    batch = min(1024, 2 ** (max(_SMALLEST_BATCH, samples // _STEPS_IN_AN_EPOCH).bit_length() - 1))
    micro = given.micro_batch or 1
    return "finetune_base", {"global_batch_size": -(-batch // micro) * micro}
