"""`fit`: a head on a frozen encoder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from maskwork.config.schema.tasks import DEFAULT_ENCODER, TASK_DEFAULTS, FitConfig
from maskwork.core.backends import choose_device
from maskwork.errors import Problems
from maskwork.jobs.fit.run import check_output, fit_run
from maskwork.jobs.models import open_model
from maskwork.jobs.prepare.data import absolute_paths, check_one_source
from maskwork.jobs.prepare.settings import load_settings
from maskwork.jobs.use.compiling import for_each_model, stops_once_compiled
from maskwork.jobs.use.inference import Inference
from maskwork.tasks import task_for


@stops_once_compiled
def fit(model: str | Path = DEFAULT_ENCODER, data_path: Any = None, **settings: Any) -> dict[str, Any]:
    """Fit a head to the frozen features of `model`, and store both as a run. `settings` are the command's flags.

    The summary has the cross-validated `score` of its `metric`, with a 95% `interval`. With `unlabelled`
    images, `adapted` has their `gain` and its `gain_interval`.
    """
    problems = Problems()
    settings = {"unlabelled" if name == "unlabeled" else name: value for name, value in settings.items()}
    given = {"encoder": os.fspath(model), **settings, "data_path": data_path}
    config = load_settings(FitConfig, given, problems, **TASK_DEFAULTS["fit"])
    with problems.collect():
        check_one_source(config.data_path, config.generated_data)
    with problems.collect():
        task_for(config).check_settings(config)
        check_output(config.output)
        if config.min_recall and not task_for(config).has_threshold:
            problems.add(f"min_recall sets a threshold, and --target {config.target_name} has none. Leave it out.")
    with problems.collect():
        choose_device(config)
    if config.max_steps and not config.unlabelled:
        problems.add("max_steps is the length of adapting. Give --unlabelled DIR too, or leave it out.")
    if config.positive and not config.min_recall:
        problems.add("positive names the classes that a threshold must find. Give --min_recall R too, or leave it out.")
    if own := [name for name in ("false_alarms", "good_label") if getattr(config, name)]:
        if config.target != "anomaly":
            problems.add(f"{own[0]} is for --target anomaly. Give that too, or leave it out.")
        elif config.false_alarms and config.min_recall:
            problems.add("false_alarms and min_recall both set the threshold. Give one of them.")
    if config.against_start and config.unlabelled:
        problems.add("With --unlabelled, the gain over MODEL alone is given anyway. Leave out --against_start.")
    problems.raise_any()
    config, weights = config.replace(**absolute_paths(config)), open_model(config.encoder)
    with Inference.together(config, weights.spec.encoder.depth) as inference:
        frozen_too = [config.replace(unlabelled=None)] if config.compile_only and config.unlabelled else []
        return for_each_model(lambda own: fit_run(own, weights, inference), [config, *frozen_too])[0]
