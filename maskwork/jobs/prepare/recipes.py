"""Which recipe a command gets when it names none. That, and what a recipe leaves open, follows the starting weights."""

from __future__ import annotations

import contextlib
import logging
import shlex
from pathlib import Path
from typing import Any, Dict, Mapping, NamedTuple, Optional, Tuple

from maskwork.config.loading.layers import DEFAULT_RECIPES
from maskwork.config.resolving.sizes import DECODER_SIZES
from maskwork.config.schema.tasks import DEFAULT_ENCODER, Config, FinetuneConfig, FitConfig
from maskwork.config.schema.training import LayoutSettings
from maskwork.core.backends import choose_device
from maskwork.core.models.spec import Architecture
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.splitting.division import divide
from maskwork.datasets.survey import Survey
from maskwork.errors import Problems, UserError
from maskwork.jobs.fit.encoder import usual_shape
from maskwork.jobs.methods import METHODS
from maskwork.jobs.models import method_of, open_model, settings_of, to_train_from
from maskwork.jobs.prepare import adaptation
from maskwork.jobs.prepare.pixels import tile_of
from maskwork.jobs.prepare.settings import load_config, methods_for, reading_of
from maskwork.jobs.training_record import TrainingRecord
from maskwork.notices import notices_off

log = logging.getLogger(__name__)

_BATCH_SETTINGS = {"global_batch_size", "gradient_accumulation_count"}
_ALTERNATIVES = ({"group_column", "group_pattern"},)
_STEPS_IN_AN_EPOCH = 32  # the fewest, where the batch is chosen for the data
_USUAL_BATCH, _SMALL_BATCH = 32, 16
_CONTINUING, _FITTED, _FITTED_MASKS = "mae_continue", "finetune_fitted", "finetune_masks"
_EXAMPLE_STARTS = {_CONTINUING: "facebook/vit-mae-base", adaptation.RECIPE: DEFAULT_ENCODER}
_FEW_LABELS = 20_000  # up to which released weights get the recipe for a fitted head
_TINY_ENCODER, _TINY_DECODER_WIDTH = (96, 4, 3), 64
_TINY_INPUTS = ((8, (64, 64)), (8, (32, 32)), (4, (28, 28)))  # the patch and the input of each tiny recipe
_TRAINED_FOR = ("input_size", *DECODER_SIZES, "norm_pix_loss")

Choice = Tuple[Optional[str], Dict[str, Any]]  # a recipe, and settings on top of it


class Recipe(NamedTuple):
    config: Config
    name: str  # a new run's folder is called after it
    start: Weights | None  # the starting weights, if they had to be opened to choose it


def load_recipe(
    task: str | None, source: str | Path | None, overrides: Mapping[str, Any], problems: Problems
) -> Recipe:
    start: Weights | None = None
    chosen: dict[str, Any] = {}
    if source in (None, adaptation.RECIPE):
        with notices_off():  # the user's own settings are looked at twice, and mistakes in them are reported later
            given = load_config(task, source, overrides, Problems())
        with contextlib.suppress(UserError):
            start = open_model(origin) if (origin := _weights_of(given)) else None
        choose = _for_finetuning if isinstance(given, FinetuneConfig) else _for_pretraining
        is_named = source is not None
        source, chosen = (_to_adapt if is_named else choose)(given, start and to_train_from(start), overrides)
        decided = {*overrides, *(["input_size"] if given.tile and "tile" in overrides else [])}
        chosen = {name: value for name, value in chosen.items() if name not in decided}
        flags = " ".join(_as_words(name, value) for name, value in chosen.items())
        if is_named and flags:
            log.info("For these weights, this data and this hardware, %s gets %s", source, flags)
        elif source and not is_named:
            log.info("No --config is given, so these weights get the recipe %s%s.", source, flags and f", with {flags}")
    config = load_config(task, source, {**chosen, **overrides}, problems)
    if source in _EXAMPLE_STARTS and not _weights_of(config):
        example = _EXAMPLE_STARTS[str(source)]
        problems.add(f"{source} goes on from trained weights. Name them, as in --init_from {example}.")
    return Recipe(config, Path(str(source or DEFAULT_RECIPES[config.task]).rpartition(":")[2]).stem, start)


def inherit_from_weights(config: Config, start: Weights | None) -> Config:
    """Where a configuration is silent about the method's targets, the starting weights decide."""
    own = _method_settings(config, start) if start else {}
    if start and isinstance(config, FinetuneConfig):
        is_fitted = start.spec.pool == "levels" or TrainingRecord.of(start.origin).is_fitted
        own.update({"pool": start.spec.pool} if is_fitted else {})
    return config.replace(**{name: value for name, value in own.items() if name not in config.model_fields_set})


def mention_contradictions(config: Config, start: Weights, overrides: Mapping[str, Any]) -> None:
    """What the user typed is meant. What a recipe brings along may not be."""
    own = {**settings_of(start.spec, METHODS[config.method]()), **_method_settings(config, start)}
    stated = config.model_fields_set - overrides.keys()
    differences = [
        f"{name} {_as_flag(getattr(config, name))}, where the weights have {_as_flag(own[name])}"
        for name in _TRAINED_FOR
        if name in own and name in stated and getattr(config, name) not in (None, own[name])
    ]
    if "_mini_" in config.model and not _is_small(start.spec.encoder) and not overrides.keys() & {"lr", "blr"}:
        differences.append("a learning rate that is meant for a far smaller model")
    if differences:
        log.warning(
            "The recipe contradicts the starting weights: it has %s. Without --config, their own settings are used.",
            "; ".join(differences),
        )


def _method_settings(config: Config, start: Weights) -> dict[str, Any]:
    entry = METHODS[config.method]
    return entry.settings_in(start.spec) if entry.stored_as == start.spec.method else {}


def _as_flag(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()


def _as_words(name: str, value: Any) -> str:
    """As one would type it."""
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no_{name}"
    return shlex.join([f"--{name}", *map(str, value if isinstance(value, (tuple, list)) else [value])])


def _is_small(encoder: Architecture) -> bool:
    """Whether the laptop recipes suit it."""
    return encoder.width * encoder.depth <= 192 * 6


def _is_of_a_tiny_recipe(weights: Weights) -> bool:
    spec, encoder = weights.spec, weights.spec.encoder
    if method_of(weights).reconstructs and not (
        spec.norm_pix_loss and spec.decoder and spec.decoder.width == _TINY_DECODER_WIDTH
    ):
        return False
    has_sizes = encoder.sizes == _TINY_ENCODER and (encoder.patch_size, encoder.input_size) in _TINY_INPUTS
    return has_sizes and not weights.is_foreign


def _weights_of(config: Config) -> str | None:
    if not isinstance(config, FinetuneConfig):
        return config.init_from
    return config.finetune


def _for_pretraining(given: Config, start: Weights | None, overrides: Mapping[str, Any]) -> Choice:
    is_taught = METHODS[given.method]().taught_by() or ("teacher" in overrides and "method" not in overrides)
    if is_taught and (start is None or (_is_small(start.spec.encoder) and not start.is_foreign)):
        return "distill_tiny", {"input_size": start.spec.encoder.input_size} if start else {}
    if start is None:
        return None, {}
    video = start.spec.encoder.video
    suited = [name for name, entry in methods_for("pretrain").items() if entry.video == video]
    # A new decoder would wreck a good encoder, so one that has none is adapted instead.
    others = (name for name in suited if video or METHODS[name].adapts)
    method = next((name for name in suited if METHODS[name].stored_as == start.spec.method), next(others))
    if not is_taught and METHODS[given.method if "method" in overrides else method].adapts:
        return _to_adapt(given, start, overrides)
    if _is_of_a_tiny_recipe(start):
        return None, {}
    chosen = _batch_for(given, video, overrides, most=4096)
    if is_taught:
        return _CONTINUING, {"method": "distill", "mask_ratio": 0.5, **chosen}
    return _CONTINUING, chosen if method == given.method else {"method": method, **chosen}


def _to_adapt(given: Config, start: Weights | None, overrides: Mapping[str, Any]) -> Choice:
    if start is None or start.spec.encoder.video:
        return adaptation.RECIPE, {}
    bearing = {name: value for name, value in overrides.items() if name in ("set_size", "device_iterations")}
    recipe = load_config("pretrain", adaptation.RECIPE, bearing, Problems())
    encoder, device, train = start.spec.encoder, _device_of(given), _training_split(given, video=False)
    if train and not tile_of(given, encoder):
        encoder = encoder.replace(input_size=usual_shape(Survey.of(train), encoder))
    length = adaptation.length_for(recipe, device, len(train) if train and not given.tile else None, given.replica or 1)
    if _BATCH_SETTINGS & overrides.keys():
        length = {"max_steps": length["max_steps"]}
    if "epochs" in overrides:
        del length["max_steps"]
    return adaptation.RECIPE, {"input_size": adaptation.input_size_for(encoder, device), **length}


def _device_of(given: Config) -> str:
    """A fault is reported when the job is prepared."""
    with contextlib.suppress(UserError):
        return choose_device(given) if given.device == "auto" else given.device
    return "cpu"


def _for_finetuning(given: Config, start: Weights | None, overrides: Mapping[str, Any]) -> Choice:
    """Graphcore's own on its hardware, as in its application. Elsewhere the paper's, with a batch for the data."""
    if start is None:
        return None, {}
    encoder = start.spec.encoder
    if (record := TrainingRecord.of(start.origin)).is_fitted or start.spec.pool == "levels":
        read = _as_it_read(record, given, overrides, encoder.video)
        recipe, more = _from_a_fitted_head(given.replace(**read), encoder, overrides)
        return recipe, {**more, **read}
    is_released = start.is_foreign or bool(start.spec.adapted_from)
    if _is_small(encoder) and not is_released:
        batch = _batch_for(given, encoder.video, overrides, most=_USUAL_BATCH)
        return ("finetune_tiny", batch) if batch.get("global_batch_size", _USUAL_BATCH) < _USUAL_BATCH else (None, {})
    size = {} if encoder.input_size == (224, 224) else {"input_size": encoder.input_size}
    if _device_of(given) == "ipu" and encoder.depth == 12 and not encoder.video:
        return "vit_base_finetune", {**size, **_accumulation_for(given, "vit_base_finetune", overrides)}
    train = _training_split(given, encoder.video)
    if is_released and train and len(train) <= _FEW_LABELS:
        recipe, more = _from_a_fitted_head(given, encoder, overrides, train)
        if not ("input_size" in overrides or given.tile):
            more["input_size"] = usual_shape(Survey.of(train), encoder, given.has_masks)
        if _has_trained_class_token(start) and not (given.has_masks or overrides.keys() & {"global_pool", "cls_token"}):
            more["pool"] = "cls"
        return recipe, more
    head = {"fit_head": True} if is_released and train else {}
    return "finetune_base", {**size, **head, **_batch_for(given, encoder.video, overrides, 1024, train)}


def _from_a_fitted_head(
    given: Config, encoder: Architecture, overrides: Mapping[str, Any], train: Source | None = None
) -> Choice:
    """Classes count the same, as they did for that head. Its sure answers are softened, or little would be learned."""
    if given.has_masks:
        return _FITTED_MASKS, {}
    of_classes = {"balance": True, "temperature": 2.5} if given.target_name == "class" else {}
    if "start_shuffling_from_epoch" in overrides:  # which balanced draws would overrule
        of_classes.pop("balance", None)
    given = given.replace(tile=tile_of(given, encoder))
    return _FITTED, {**of_classes, **_batch_for(given, encoder.video, overrides, 1024, train, _SMALL_BATCH)}


def _has_trained_class_token(weights: Weights) -> bool:
    spec = weights.spec
    return spec.encoder.class_token and (spec.pool == "cls" if spec.target else not method_of(weights).reconstructs)


def _as_it_read(record: TrainingRecord, given: Config, overrides: Mapping[str, Any], video: bool) -> dict[str, Any]:
    """A fitted run's target, and how it read its data. Other data is read with those of its columns that it has."""
    if not isinstance(fitted := record.config, FitConfig):
        return {}
    decided = {*overrides, *(name for pair in _ALTERNATIVES if overrides.keys() & pair for name in pair)}

    def own(*names: str) -> dict[str, Any]:
        values = {name: getattr(fitted, name) for name in (*names, "target", "balance")}
        return {n: v for n, v in values.items() if n not in decided and v != FitConfig.model_fields[n].default}

    if not (given.data_path or given.generated_data or given.synthetic_data):
        return own(*LayoutSettings.model_fields, "data_path", "generated_data")
    tries = (own(*names) for names in record.layouts(given.data_path, LayoutSettings()))
    return next((read for read in tries if read == own() or _training_split(given.replace(**read), video)), own())


def _training_split(given: Config, video: bool) -> Source | None:
    """None where that cannot be told here. The cause is reported when the data is opened for the run."""
    with contextlib.suppress(UserError), notices_off():
        if given.data_path and not getattr(given, "eval", False):
            share = getattr(given, "validation_share", None)
            return (
                divide(given.data_path, reading_of(given, video), labelled=bool(share), validation_share=share or 0)
                .splits()
                .train
            )
    return None


def _batch_for(
    given: Config,
    video: bool,
    overrides: Mapping[str, Any],
    most: int,
    train: Source | None = None,
    usual: int = _USUAL_BATCH,
) -> dict[str, Any]:
    if _BATCH_SETTINGS & overrides.keys() or getattr(given, "eval", False):
        return {}
    samples = usual if given.tile else len(train or _training_split(given, video) or ()) or usual
    batch = 2 ** (min(most, samples, max(usual, samples // _STEPS_IN_AN_EPOCH)).bit_length() - 1)
    micro = given.micro_batch or 1
    return {"global_batch_size": -(-batch // micro) * micro}


def _accumulation_for(given: Config, recipe: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Less than the recipe's, where the data would not fill one of its batches."""
    with notices_off():
        config = load_config(given.task, recipe, overrides, Problems())
    fits = len(_training_split(given, False) or ()) // ((config.micro_batch or 1) * (config.replica or 1))
    is_less = 0 < fits < (config.gradient_accumulation_count or 0) and not _BATCH_SETTINGS & overrides.keys()
    return {"gradient_accumulation_count": fits} if is_less else {}
