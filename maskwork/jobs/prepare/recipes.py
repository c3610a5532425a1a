"""Which recipe a command gets when it names none. That, and what a recipe leaves open, follows the starting weights."""

from __future__ import annotations

import contextlib
import logging
import shlex
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence

from maskwork.config.loading.layers import RECIPES, read_config
from maskwork.config.loading.yaml_file import read_yaml
from maskwork.config.resolving.sizes import DECODER_SIZES
from maskwork.config.schema.tasks import (
    DEFAULT_ENCODER,
    STARTING_WEIGHTS,
    UNCUT,
    Config,
    FinetuneConfig,
    FitConfig,
)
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
from maskwork.jobs.models import open_model, settings_of, to_train_from
from maskwork.jobs.prepare import adaptation
from maskwork.jobs.prepare.pixels import tile_of, tiling_of
from maskwork.jobs.prepare.settings import load_config, methods_for, reading_of, schemas
from maskwork.jobs.training_record import TrainingRecord
from maskwork.notices import notices_off
from maskwork.tasks import task_for

log = logging.getLogger(__name__)

Values = Dict[str, Any]

_BATCH_SETTINGS = {"global_batch_size", "gradient_accumulation_count"}
_STEPS_IN_AN_EPOCH = 32  # the fewest, where the batch is chosen for the data
_FILLS_PIPELINE = 7  # micro-batches, on four IPUs
_FEW_LABELS, _POD_BATCH = 20_000, 8192
_TINY_DECODER_WIDTH = 64
_EXAMPLE_STARTS = {"mae_continue": "facebook/vit-mae-base", adaptation.RECIPE: DEFAULT_ENCODER}
_TRAINED_FOR = ("input_size", *DECODER_SIZES, "norm_pix_loss")
_ADAMW_SHARE = {"pretrain": 1 / 2, "finetune": 1 / 4}  # of Muon's best rate; docs/results.md has the trials


@dataclass
class _Case:
    """What is known before a recipe is chosen. A fault in it is reported later, when the job is prepared."""

    given: Config
    start: Weights | None
    typed: Mapping[str, Any]

    @property
    def encoder(self) -> Architecture:
        assert self.start
        return self.start.spec.encoder

    @cached_property
    def device(self) -> str:
        with contextlib.suppress(UserError):
            return choose_device(self.given) if self.given.device == "auto" else self.given.device
        return "cpu"

    @cached_property
    def train(self) -> Source | None:
        return _training_split(self.given, self.encoder)

    @cached_property
    def target(self) -> str:
        """The kind of labels or, in pre-training, the method. A new decoder would wreck a good encoder, so one that
        has none is adapted instead.
        """
        if isinstance(self.given, FinetuneConfig):
            return self.given.target_name
        if "teacher" in self.typed and "method" not in self.typed:
            return "distill"
        if "method" in self.typed or not self.start:
            return self.given.method
        suited = {name: entry for name, entry in methods_for("pretrain").items() if entry.video == self.encoder.video}
        own = (name for name, entry in suited.items() if entry.stored_as == self.start.spec.method)
        return next(own, next(name for name, entry in suited.items() if entry.video or entry.adapts))

    @cached_property
    def weights(self) -> set[str]:
        """The table's words that hold for them."""
        if not (start := self.start):
            return {"none"}
        spec, has_12_blocks = start.spec, self.encoder.depth == 12 and not self.encoder.video
        is_small = _is_small(self.encoder) and not start.is_foreign
        words = {
            "fitted": _has_fitted_head(start),
            "released": start.is_foreign or spec.adapted_from,
            "small": is_small and not spec.adapted_from,
            "tiny MAE": is_small and spec.norm_pix_loss and spec.decoder and spec.decoder.width == _TINY_DECODER_WIDTH,
            "12 blocks": has_12_blocks,
            "MAE of 12": has_12_blocks and spec.method == "mae",
        }
        return {word for word, holds in words.items() if holds}

    def suits(self, row: _Row) -> bool:
        """The data is opened only for a row that needs it."""
        return (
            row.command == self.given.task
            and row.weights in ("", *self.weights)
            and row.target in ("", self.target)
            and (row.labels != "few" or 0 < len(self.train or ()) <= _FEW_LABELS)
            and (row.hardware != "pod" or (self.device == "ipu" and self._fills_a_pod()))
        )

    def _fills_a_pod(self) -> bool:
        return bool(_BATCH_SETTINGS & self.typed.keys()) or not self.train or len(self.train) >= _POD_BATCH


def _own_input(case: _Case) -> Values:
    return {"input_size": case.encoder.input_size}


def _method(case: _Case) -> Values:
    return {"method": case.target, **({"mask_ratio": 0.5} if case.target == "distill" else {})}


def _batch(case: _Case, usual: int = 32, most: int = 1024) -> Values:
    if _BATCH_SETTINGS & case.typed.keys():
        return {}
    samples = usual if tile_of(case.given, case.encoder) else len(case.train or ()) or usual
    batch = 2 ** (min(most, samples, max(usual, samples // _STEPS_IN_AN_EPOCH)).bit_length() - 1)
    micro = case.given.micro_batch or 1
    return {"global_batch_size": -(-batch // micro) * micro}


def _data_shape(case: _Case) -> Values:
    if "input_size" in case.typed or tile_of(case.given, case.encoder) or not case.train:
        return {}
    return {"input_size": usual_shape(Survey.of(case.train), case.encoder, case.given.target)}


def _adapting(case: _Case) -> Values:
    if not case.start or case.encoder.video:
        return {}
    given, own = case.given, read_yaml(RECIPES / f"{adaptation.RECIPE}.yaml")
    recipe = given.replace(global_batch_size=own["global_batch_size"], max_steps=own["max_steps"])
    samples = len(case.train) if case.train and not given.tile else None
    length = adaptation.length_for(recipe, case.device, samples, given.replica or 1)
    if _BATCH_SETTINGS & case.typed.keys():
        length = {"max_steps": length["max_steps"]}
    if "epochs" in case.typed:
        del length["max_steps"]
    return {"input_size": adaptation.input_size_for(case.encoder.replace(**_data_shape(case)), case.device), **length}


def _from_a_fitted_head(case: _Case) -> Values:
    """Classes count the same, as they did for that head. Its sure answers are softened, or little would be learned."""
    of_classes = {"balance": True, "temperature": 2.5} if case.target == "class" else {}
    if "start_shuffling_from_epoch" in case.typed:  # which balanced draws would overrule
        of_classes.pop("balance", None)
    return {**of_classes, **_batch(case, usual=16)}


def _fit_head(case: _Case) -> Values:
    return {"fit_head": True} if case.train else {}


def _uncut(case: _Case) -> Values:
    """The paper's crops and flips suit ImageNet's classes, so only who names its recipe gets them."""
    usual = {**UNCUT, "shrink": FinetuneConfig().shrink}
    return {name: value for name, value in usual.items() if name not in task_for(case.given).defaults}


class _Row(NamedTuple):
    command: str
    weights: str
    target: str
    labels: str
    hardware: str
    recipe: str
    fillers: Sequence[Callable[[_Case], Values]] = ()  # of what the recipe leaves to the weights and the data


# The first row that suits is taken, and an empty cell suits anything. A pod is IPUs, with data for Graphcore's batch.
# fmt: off
_TABLE = [_Row(*row) for row in (
    # command    weights      target      labels hardware recipe
    ("pretrain", "none",      "distill",  "",    "",      "distill_slim"),
    ("pretrain", "none",      "",         "",    "",      "mae_tiny"),
    ("pretrain", "small",     "distill",  "",    "",      "distill_tiny",      [_own_input]),
    ("pretrain", "",          "contrast", "",    "",      "contrast_continue", [_adapting]),
    ("pretrain", "tiny MAE",  "",         "",    "",      "mae_tiny",          [_own_input]),
    ("pretrain", "",          "",         "",    "",      "mae_continue",      [_method, partial(_batch, most=4096)]),
    ("finetune", "none",      "",         "",    "",      "finetune_tiny"),
    ("finetune", "fitted",    "mask",     "",    "",      "finetune_masks"),
    ("finetune", "fitted",    "",         "",    "",      "finetune_fitted",   [_from_a_fitted_head]),
    ("finetune", "small",     "",         "",    "",      "finetune_tiny",     [partial(_batch, most=32)]),
    ("finetune", "released",  "mask",     "few", "",      "finetune_masks",    [_data_shape]),
    ("finetune", "MAE of 12", "",         "",    "pod",   "vit_base_finetune", [_own_input]),
    ("finetune", "released",  "",         "few", "",      "finetune_fitted",   [_from_a_fitted_head, _data_shape]),
    ("finetune", "12 blocks", "",         "",    "pod",   "vit_base_finetune", [_own_input]),
    ("finetune", "released",  "",         "",    "",      "finetune_base",     [_own_input, _fit_head, _batch, _uncut]),
    ("finetune", "",          "",         "",    "",      "finetune_base",     [_own_input, _batch, _uncut]),
)]
# fmt: on


class Recipe(NamedTuple):
    config: Config
    name: str  # a new run's folder is called after it
    start: Weights | None  # the starting weights, if they had to be opened to choose it


def load_recipe(
    task: str | None, source: str | Path | None, overrides: Mapping[str, Any], problems: Problems
) -> Recipe:
    start: Weights | None = None
    chosen: Values = {}
    if source is None or source == adaptation.RECIPE:
        with notices_off():  # mistakes are reported by the second reading
            given = read_config(schemas(), task, source, overrides, Problems())
        with contextlib.suppress(UserError):
            start = open_model(origin) if (origin := getattr(given, STARTING_WEIGHTS[given.task])) else None
        source, chosen = _choose(given, start and to_train_from(start), overrides, is_named=source is not None)
    wants_adamw = overrides.get("optimizer") == "adamw"  # put in afterwards, to see whether it replaces Muon
    others = {name: value for name, value in overrides.items() if not (wants_adamw and name == "optimizer")}
    config = load_config(task, source, {**chosen, **others}, problems)
    if source in _EXAMPLE_STARTS and not getattr(config, "init_from", None):
        example = _EXAMPLE_STARTS[str(source)]
        problems.add(f"{source} goes on from trained weights. Name them, as in --init_from {example}.")
    name = Path(str(source).rpartition(":")[2]).stem
    return Recipe(with_adamw(config, overrides) if wants_adamw else config, name, start)


def _choose(given: Config, start: Weights | None, typed: Mapping[str, Any], is_named: bool) -> tuple[str, Values]:
    """A recipe, and settings on top of it."""
    read = _as_it_read(start, given, typed) if start and given.task == "finetune" else {}
    case = _Case(given.replace(**read), start, typed)
    row = next(row for row in _TABLE if (row.recipe == adaptation.RECIPE if is_named else case.suits(row)))
    chosen = {**{name: value for fill in row.fillers for name, value in fill(case).items()}, **read}
    if start and given.task == "finetune" and case.device == "ipu" and row.hardware != "pod":
        batch = given.global_batch_size if "global_batch_size" in typed else chosen.get("global_batch_size")
        chosen.update(_over_ipus(case, batch or 1))
    decided = {*typed, *(["input_size"] if given.tile and "tile" in typed else [])}
    chosen = {name: value for name, value in chosen.items() if name not in decided}
    flags = " ".join(_as_words(name, value) for name, value in chosen.items())
    if is_named and flags:
        log.info("For these weights, this data and this hardware, %s gets %s", row.recipe, flags)
    elif not is_named and (start or row.target):
        log.info("No --config is given, so these weights get the recipe %s%s.", row.recipe, flags and f", with {flags}")
    return row.recipe, chosen


def _over_ipus(case: _Case, batch: int) -> Values:
    """A large encoder does not train on one. Where the batch would not fill a pipeline, the IPUs take turns."""
    if _is_small(case.encoder) or case.typed.keys() & {"pipeline", "ipus", "gradient_accumulation_count"}:
        return {}
    count = batch // ((case.given.micro_batch or 1) * (case.given.replica or 1))
    return {"pipeline": "auto", "batch_size": 1, **({"sharded": True} if count < _FILLS_PIPELINE else {})}


def with_adamw(config: Config, overrides: Mapping[str, Any]) -> Config:
    """In place of a recipe's Muon, at a rate that suits it unless the user gave one."""
    if config.optimizer != "muon":
        return config
    rate = "blr" if config.lr is None else "lr"
    share = 1 if overrides.keys() & {"lr", "blr"} else _ADAMW_SHARE[config.task]
    log.info("AdamW takes the place of Muon, with --%s %g.", rate, getattr(config, rate) * share)
    return config.replace(optimizer="adamw", **{rate: getattr(config, rate) * share})


def inherit_from_weights(config: Config, start: Weights | None) -> Config:
    """Where a configuration is silent about the method's targets or the head's features, the weights decide."""
    own = _method_settings(config, start) if start else {}
    if start and isinstance(config, FinetuneConfig) and (config.fit_head or _has_fitted_head(start)):
        own["pool"] = start.spec.pool if _has_fitted_head(start) else FitConfig().pool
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


def _method_settings(config: Config, start: Weights) -> Values:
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


def _has_fitted_head(start: Weights) -> bool:
    return start.spec.pool == "levels" or TrainingRecord.of(start.origin).is_fitted


def _as_it_read(start: Weights, given: Config, typed: Mapping[str, Any]) -> Values:
    """A fitted run's target, and how it read its data. Other data is read with those of its columns that it has."""
    record, grouping = TrainingRecord.of(start.origin), {"group_column", "group_pattern"}
    if not isinstance(fitted := record.config, FitConfig):
        return {}
    decided = {*typed, *(grouping if typed.keys() & grouping else ())}

    def own(*names: str) -> Values:
        values = {name: getattr(fitted, name) for name in (*names, "target", "balance")}
        return {n: v for n, v in values.items() if n not in decided and v != FitConfig.model_fields[n].default}

    if not (given.data_path or given.generated_data or given.synthetic_data):
        return own(*LayoutSettings.model_fields, "data_path", "generated_data")
    tries, encoder = (own(*names) for names in record.layouts(given.data_path, LayoutSettings())), start.spec.encoder
    return next((read for read in tries if read == own() or _training_split(given.replace(**read), encoder)), own())


def _training_split(given: Config, encoder: Architecture) -> Source | None:
    """None where that cannot be told here. The cause is reported when the data is opened for the run."""
    with contextlib.suppress(UserError), notices_off():
        if given.data_path:
            labels: Values = {}
            if isinstance(given, FinetuneConfig):
                labels = {"labelled": True, "validation_share": given.validation_share}
            how = reading_of(given, encoder.video)._replace(tiling=tiling_of(given, encoder))
            return divide(given.data_path, how, **labels).splits().train
    return None
