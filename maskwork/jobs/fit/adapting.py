"""An adapted encoder beside the frozen one: trained here on unlabelled images, or taken from a run that adapted it."""

from __future__ import annotations

import json
import logging
import os
import re
import shlex
import shutil
import statistics
from typing import Any, Mapping

from maskwork import __version__
from maskwork.config.schema.execution import IpuSettings, TorchSettings
from maskwork.config.schema.tasks import FitConfig
from maskwork.core.models.spec import Adapted, Architecture
from maskwork.core.run import checkpoints, run_folder
from maskwork.core.weights.model_file import Weights, digest
from maskwork.datasets.feature_store import ADAPTED, key_of
from maskwork.datasets.sources.base import Source
from maskwork.datasets.survey import Survey
from maskwork.errors import Interrupted, Problems, RunFailed, UserError
from maskwork.jobs.fit.data import FitData
from maskwork.jobs.fit.encoder import for_input
from maskwork.jobs.fit.head import Fitted, fit_linear
from maskwork.jobs.fit.unlabelled import choose_unlabelled
from maskwork.jobs.models import encoder_of, method_of, open_model, to_train_from
from maskwork.jobs.prepare import adaptation
from maskwork.jobs.prepare.pixels import pixels_of
from maskwork.jobs.prepare.recipes import Recipe
from maskwork.jobs.prepare.settings import load_config
from maskwork.jobs.train.training import train
from maskwork.jobs.use.compiling import Compiled
from maskwork.jobs.use.features import without_head
from maskwork.jobs.use.inference import Inference

log = logging.getLogger(__name__)

_OF_THE_MACHINE = {"num_workers", "replica", "pipeline", "ipus", "cache_dir", "cache_size", "max_bad_share"}
_OF_THE_MACHINE |= {*IpuSettings.model_fields, *TorchSettings.model_fields, "loss_scale"}


def encoders_in(model: Weights, pool: str) -> tuple[Weights, Weights | None]:
    """The frozen one, and any adapted one. The first takes over the second's pixel profile, since both get the same."""
    own, origin = encoder_of(model, pool), model.spec.adapted_from
    if model.spec.adapted:
        return encoder_of(model._replace(spec=model.spec.replace(adapted=None)), pool), own
    if not (origin and method_of(model).adapts):
        return own, None
    try:
        start = encoder_of(open_model(origin), pool)
        if start.spec.encoder.sizes != own.spec.encoder.sizes:
            raise UserError("It holds another model now.")
    except UserError as error:
        log.warning("%s is used alone, which may score lower, without %s beside it. %s", model.origin, origin, error)
        return own, None
    return _with_pixels(start, own.spec.encoder, pool, eval_view=start.spec.encoder.eval_view), own


def beside(model: Weights, adapted: Weights, survey: Survey, is_dense: bool) -> Weights:
    """`model` with a second encoder. For masks, one that was adapted to tiles sees windows of their size."""
    frozen, own, rows, columns = model.spec.encoder, adapted.spec.encoder, 1, 1
    if frozen.video:
        raise UserError(
            f"{adapted.origin} was adapted to images, and this data is video. Give the encoder that it began with."
        )
    if is_dense and own.tile:
        spans = zip(_span(frozen, survey), own.input_size, frozen.input_size)
        rows, columns = (max(1, round(min(span / own.zoom, 1.5 * most) / side)) for span, side, most in spans)
    second = _with_pixels(adapted, frozen, model.spec.pool, tile=own.tile if is_dense and own.tile else frozen.tile)
    spec = model.spec.replace(adapted=Adapted(encoder=second.spec.encoder, windows=(rows, columns)))
    tensors = {f"adapted.{name}": tensor for name, tensor in second.tensors.items()}
    return model._replace(spec=spec, tensors={**model.tensors, **tensors})


def _with_pixels(encoder: Weights, other: Architecture, pool: str, **changes: Any) -> Weights:
    """Shown what the `other` is shown, at its own input size."""
    return for_input(encoder, encoder.spec.encoder.replace(**{**pixels_of(other), **changes}), pool)


def _span(known: Architecture, survey: Survey) -> list[float]:
    """The rows and columns of an image that the input usually covers."""
    if known.tile or not survey.sizes:
        return [side * (known.zoom or 1) for side in known.input_size]
    return [statistics.median(sides) for sides in zip(*survey.sizes)]


def adapt(
    config: FitConfig, start: Weights, known: Architecture, data: FitData, survey: Survey, inference: Inference
) -> tuple[Weights, dict[str, Any], list[str]]:
    """Also gives facts for the summary, and warnings. The run is kept in the cache under a name for all that it depends
    on, so the same command continues it, and a fit with other labels finds it finished.
    """
    if known.video:
        raise UserError("--unlabelled adapts an encoder to images, and not to video. Leave it out.")
    execution, group = inference.execution, inference.group
    settings = _settings(config, known, survey, inference)
    usual = load_config("pretrain", adaptation.RECIPE, settings, Problems())
    parts = execution.batch.replicas * execution.placement.least_accumulation
    length = adaptation.length_for(usual, execution.device, None, parts)
    steps = config.max_steps or length["max_steps"]
    images = choose_unlabelled(config, data, steps * length["global_batch_size"], settings["tile"])
    count = len(images.division.train)
    settings.update(adaptation.length_for(usual, execution.device, images.samples, parts))
    settings.update({"max_steps": config.max_steps} if config.max_steps else {})
    problems = Problems()
    loaded = load_config("pretrain", adaptation.RECIPE, settings, problems)
    result = loaded.model_dump(exclude={*_OF_THE_MACHINE, "data_path", "init_from"}, warnings=False)
    start = _with_pixels(start, known, "mean")
    name = key_of(__version__, digest(start), images.identity, json.dumps(result, sort_keys=True))
    run = group.gather(execution.cache_dir / ADAPTED / name)[0]
    if group.on_writer((run / run_folder.MODEL).exists):
        log.info("The encoder has been adapted to these images before, and is taken from %s.", run)
    else:
        log.info("Adapting the encoder to %s images. After Ctrl-C, the same command goes on.", f"{count:,}")
        recipe = Recipe(loaded.replace(output=str(run), resume=True), name, start)
        try:
            if (summary := train(recipe, problems, {}, images.division))["status"] == "compiled":
                raise Compiled({**summary, "task": "fit"})
        except (UserError, RunFailed) as error:
            if set(re.findall(r" --(\w+)", str(error))) <= FitConfig.model_fields.keys() - {"batch_size"}:
                raise
            own_run = shlex.join(["maskwork", "pretrain", "--init_from", config.encoder, "--data_path"])
            error.args = (f"{error} Those flags are for `{own_run} IMAGES`, whose run `fit` takes as its MODEL.",)
            raise
        except Interrupted as stop:
            raise Interrupted(stop.signal, {**stop.summary, "task": "fit", "output": None, "next": None}) from None
        group.on_writer(lambda: shutil.rmtree(run / checkpoints.FOLDER))
    os.utime(run / run_folder.MODEL)  # what was used longest ago leaves the cache first
    facts = {"found": images.found, "used": count, "left_out": images.left_out, "steps": settings["max_steps"]}
    return encoder_of(open_model(run)), facts, images.warnings


def _settings(config: FitConfig, known: Architecture, survey: Survey, inference: Inference) -> dict[str, Any]:
    """Masks need the detail that the frozen encoder sees, so for them it adapts to windows of that encoder's input."""
    device = inference.execution.device
    size, tile = adaptation.input_size_for(known, device, square=bool(config.has_masks or known.tile)), known.tile
    if config.has_masks:
        tile = max(1, round(size[0] * _span(known, survey)[0] / known.input_size[0]))
    return {
        **config.model_dump(include=_OF_THE_MACHINE, exclude_unset=True),
        "data_path": config.unlabelled,
        "init_from": config.encoder,
        "device": device,
        "precision": "auto" if config.precision == "fastest" else config.precision,
        "seed": config.seed,
        "in_chans": known.channels,
        "input_size": size,
        "tile": tile or 0,
        **({"level": known.level, "glass": known.glass} if known.tile else {}),
    }


def without_unused_encoder(
    weights: Weights, fitted: Fitted, inference: Inference, sources: Mapping[str, Source], config: FitConfig
) -> tuple[Weights, Fitted]:
    """Left alone, the adapted encoder gets its pixels straight from the files, so its head is fitted again."""
    if 0 < fitted.share < 1:
        return weights, fitted
    encoder = to_train_from(weights) if fitted.share else without_head(weights)[-1]
    spec = weights.spec.replace(encoder=encoder.spec.encoder, adapted=None)
    if fitted.share:
        learned = {name: source for name, source in sources.items() if name != "test"}
        again = fit_linear(inference.exact(), [encoder], spec, learned, config, fitted.folds, tries_patches=False)
        fitted = fitted._replace(tensors=again.tensors, validation=again.validation, stored=again.stored)
    return encoder._replace(spec=spec), fitted
