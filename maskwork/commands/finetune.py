"""`finetune`: train a classifier."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from maskwork.config.schema.tasks import EvaluateConfig, FinetuneConfig
from maskwork.errors import Problems, UserError
from maskwork.jobs.evaluation import evaluate_model
from maskwork.jobs.recipes import classifier_to_evaluate, load_recipe
from maskwork.jobs.resume import stored_config
from maskwork.jobs.scoring import with_dense_confusion
from maskwork.jobs.training import train

log = logging.getLogger(__name__)


def finetune(config: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Train a classifier, and return the run's summary. `settings` are the flags of `maskwork finetune`."""
    return with_dense_confusion(for_terminal(config, **settings))


def for_terminal(config: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    problems = Problems()
    recipe = load_recipe("finetune", config or stored_config(settings), settings, problems)
    loaded = recipe.config
    if not (isinstance(loaded, FinetuneConfig) and loaded.eval):
        return train(recipe, problems, settings)
    problems.raise_any()
    model = classifier_to_evaluate(loaded)
    if not model:
        raise UserError("--eval needs a classifier: give --resume CHECKPOINT or --finetune MODEL.")
    used = {*EvaluateConfig.model_fields, "eval", "resume", "finetune", "output", "print_freq", "half"}
    if unused := [name for name in settings if name not in used]:
        log.info("Not used with --eval: %s.", ", ".join(unused))
    given = loaded.model_dump(include=set(EvaluateConfig.model_fields), exclude_unset=True)
    return evaluate_model(model, recipe.start, given, print_freq=loaded.print_freq)
