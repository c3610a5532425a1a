"""`train_pretrain.py` and `train_finetune.py`: the training commands, with Graphcore's and Meta's flags too."""

from __future__ import annotations

import logging
import sys
from typing import Any, Sequence

from maskwork import cli
from maskwork.cli.parser import parse
from maskwork.config.loading import graphcore
from maskwork.config.schema.tasks import EvaluateConfig, FinetuneConfig
from maskwork.errors import Problems, UserError
from maskwork.jobs.prepare.settings import load_config, run_to_resume
from maskwork.jobs.use.compiling import stops_once_compiled

log = logging.getLogger(__name__)

_IPU_RECIPE, _ITS_DEPTH = "vit_base_finetune", 12


def main(command: str, words: Sequence[str] | None = None) -> int:
    return cli.run(parse([command, *(sys.argv[1:] if words is None else words)], graphcore.SWITCHES), _call)


def _call(command: str, as_json: bool, settings: dict[str, Any]) -> dict[str, Any]:
    evaluates = command == "finetune" and graphcore.is_on("eval", settings.pop("eval", False))
    graphcore.translate(settings)
    return _evaluate(**settings) if evaluates else _train(command, **settings)


def _train(task: str, /, config: str | None = None, **settings: Any) -> dict[str, Any]:
    """Several of Graphcore's commands share the output of one configuration, and later ones read the newest run."""
    from maskwork.jobs.prepare.recipes import load_recipe
    from maskwork.jobs.train.training import train

    recipe = load_recipe(task, config or run_to_resume(settings), settings, problems := Problems())
    return train(recipe, problems, settings, replaces="output" not in settings)


@stops_once_compiled
def _evaluate(config: str | None = None, **settings: Any) -> dict[str, Any]:
    """The model is laid out on the hardware as the recipe that trains it would be."""
    from maskwork.core.backends import choose_device
    from maskwork.jobs.models import open_model
    from maskwork.jobs.use.evaluate import evaluate_model

    source, problems = config or run_to_resume(settings), Problems()
    given = load_config("finetune", source, settings, problems)
    problems.raise_any()
    assert isinstance(given, FinetuneConfig)
    model = given.resume if isinstance(given.resume, str) else given.output if given.resume else given.finetune
    if not model:
        raise UserError("--eval needs a classifier: give --resume CHECKPOINT or --finetune MODEL.")
    weights = open_model(model)
    if not source and weights.spec.encoder.depth == _ITS_DEPTH and choose_device(given) == "ipu":
        given = load_config("finetune", _IPU_RECIPE, settings, problems)
    used = EvaluateConfig.model_fields.keys()
    if unused := sorted(settings.keys() - used - {"resume", "finetune", "output", "print_freq", "half"}):
        log.info("Not used with --eval: %s.", ", ".join(unused))
    own = given.model_dump(include=used - ({"eval_view"} - settings.keys()), exclude_unset=True)  # a model has its view
    return evaluate_model(model, weights, own, None, given.print_freq)
