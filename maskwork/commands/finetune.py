"""`finetune`: train a classifier."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from maskwork.commands.evaluate import evaluate
from maskwork.config.schema.tasks import EvaluateConfig, FinetuneConfig
from maskwork.errors import UserError
from maskwork.jobs.training import load_training, train


def finetune(config: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Train a classifier, and return the run's summary. `settings` are the flags of `maskwork finetune`."""
    loaded, problems = load_training("finetune", config, settings)
    if not (isinstance(loaded, FinetuneConfig) and loaded.eval):
        return train(loaded, problems, config, settings)
    problems.raise_any()
    model = loaded.resume if isinstance(loaded.resume, str) else loaded.output if loaded.resume else loaded.finetune
    if not model:
        raise UserError("--eval needs a classifier: give --resume CHECKPOINT or --finetune MODEL.")
    return evaluate(model, **loaded.model_dump(include=set(EvaluateConfig.model_fields), exclude_unset=True))
