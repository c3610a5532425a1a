"""`finetune`: train a model on labels."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from maskwork.config.schema.tasks import EvaluateConfig, FinetuneConfig
from maskwork.errors import Problems, UserError
from maskwork.jobs.prepare.recipes import load_recipe
from maskwork.jobs.train.resume import stored_config
from maskwork.jobs.train.training import train
from maskwork.jobs.use.evaluate import evaluate_model
from maskwork.tasks import task_named

log = logging.getLogger(__name__)


def finetune(config: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Train a model on labels, and return the run's summary. `settings` are the flags of `maskwork finetune`."""
    result = for_terminal(config, **settings)
    return result if "status" in result else task_named(result["target"]).complete(result)


def for_terminal(config: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    problems = Problems()
    recipe = load_recipe("finetune", config or stored_config(settings), settings, problems)
    loaded = recipe.config
    if not (isinstance(loaded, FinetuneConfig) and loaded.eval):
        return train(recipe, problems, settings)
    problems.raise_any()
    model = loaded.resume if isinstance(loaded.resume, str) else loaded.output if loaded.resume else loaded.finetune
    if not model:
        raise UserError("--eval needs a classifier: give --resume CHECKPOINT or --finetune MODEL.")
    used = {*EvaluateConfig.model_fields, "eval", "resume", "finetune", "output", "print_freq", "half"}
    if unused := [name for name in settings if name not in used]:
        log.info("Not used with --eval: %s.", ", ".join(unused))
    given = loaded.model_dump(include=set(EvaluateConfig.model_fields), exclude_unset=True)
    return evaluate_model(model, None if loaded.resume else recipe.start, given, print_freq=loaded.print_freq)
