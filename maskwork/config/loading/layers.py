"""From a recipe or file, and the user's overrides, to one validated configuration."""

from __future__ import annotations

import contextlib
import difflib
import logging
import math
import os
import reprlib
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence, Type, TypeVar

import pydantic
import yaml

from maskwork.config.loading import graphcore
from maskwork.config.loading.yaml_file import read_yaml
from maskwork.config.schema.tasks import TASK_DEFAULTS, Config
from maskwork.config.schema.values import Settings
from maskwork.errors import Problems, UserError
from maskwork.upgrade.configs import CONFIG, REPLACED, opened_config

log = logging.getLogger(__name__)

RECIPES = Path(__file__).parents[2] / "configs"
DEFAULT_RECIPES = {"pretrain": "mae_tiny", "finetune": "finetune_tiny"}
SIZE_OVERRIDES = ("patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio")
_SOURCES = ("data_path", "generated_data", "synthetic_data")
_MAX_EXTENDS = 16
_TAKE_NONE = ("lr_decay", "missing_values", "empty_labels", "positive")  # as a word of their own

# Giving a setting withdraws these from the layers below, where they would otherwise win over it.
_WITHDRAWS = {
    "blr": ("lr",),
    "epochs": ("max_steps",),
    "global_batch_size": ("gradient_accumulation_count",),
    "model": SIZE_OVERRIDES,
    "pipeline": ("ipus",),
    "frame_stride": ("fps",),
    **dict.fromkeys(_SOURCES, _SOURCES),
}

_S = TypeVar("_S", bound=Settings)
Values = Mapping[str, Any]
Schemas = Mapping[str, Type[Config]]  # by task
_UNDER_GRAPHCORES: Values = {}  # stands for the layer under an entry of Graphcore's file, until the task is known


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def nearest(name: str, valid: Iterable[str]) -> str:
    """A sentence that suggests the closest valid name, or nothing."""
    matches = difflib.get_close_matches(name.lower().replace("-", "_")[:100], list(valid), n=1, cutoff=0.5)
    return f" Did you mean {matches[0]}?" if matches else ""


def read_config(
    schemas: Schemas,
    task: str | None,
    source: str | Path | None,
    overrides: Values,
    problems: Problems,
    over_recipes: Sequence[Values] = (),
) -> Config:
    """`source` is a recipe's name, a YAML file or FILE:NAME. Without `task`, the source says which it is.

    The layers in `over_recipes` win over a named recipe's, but not over the user's own.

    Mistakes go to `problems` and their settings keep the value below, so that later checks can still report theirs.
    """
    layers = [*_layers(str(source or DEFAULT_RECIPES[task or _task_of(schemas, overrides)]), Path.cwd()), overrides]
    task = task or _task_of(schemas, {name: value for layer in layers for name, value in layer.items()})
    layers = [_NamedRecipe(graphcore.DEFAULTS[task]) if layer is _UNDER_GRAPHCORES else layer for layer in layers]
    for layer in layers:
        if layer.get("task", task) != task:
            raise UserError(f"{source} is a configuration for {reprlib.repr(layer['task'])}, not for {task}.")
    named = sum(isinstance(layer, _NamedRecipe) for layer in layers)  # they come first
    layers[named:named] = over_recipes
    return merge(schemas, schemas[task], [TASK_DEFAULTS[task], *layers], problems)


def merge(schemas: Schemas, kind: type[_S], layers: Iterable[Values], problems: Problems) -> _S:
    """Validate each layer and put it over the ones before."""
    merged: dict[str, Any] = {}
    for layer in layers:
        values = _validated(schemas, kind, _without_half(dict(layer), problems), problems)
        if values.get("tile") and "input_size" in kind.model_fields and not values.get("input_size"):
            values["input_size"] = (values["tile"],) * 2
        _drop_overridden(merged, values)
        merged.update(values)
    return kind.model_construct(**merged)


def _without_half(values: dict[str, Any], problems: Problems) -> dict[str, Any]:
    """The switch `half` is short for a precision."""
    if "half" in values:
        with problems.collect():
            if not graphcore.is_on("half", values.pop("half")):
                values.setdefault("precision", "float32")
            elif values.get("precision", "auto") in ("auto", "float16"):
                values["precision"] = "float16"
            else:
                problems.add(f"half means precision float16, but precision is {values['precision']}. Give only one.")
    return values


def _drop_overridden(below: dict[str, Any], above: Values) -> None:
    """Take from the lower layers whatever would defeat the purpose of the upper one."""
    for name, value in above.items():
        if value is not None and value is not False:
            for other in _WITHDRAWS.get(name, ()):
                below.pop(other, None)
    size = below["batch_size"] if isinstance(below.get("batch_size"), int) else 0
    if (above.get("global_batch_size") or math.inf) < size:
        del below["batch_size"]
    if above.get("batch_size") == "auto" and size:  # the global batch that it decided, and so the result, stays
        count = below.pop("gradient_accumulation_count", None)
        if count or not below.get("global_batch_size"):
            below["global_batch_size"] = size * (count or 1) * ({**below, **above}.get("replica") or 1)
    warmup = below.get("warmup_epochs", 0)
    if "warmup_epochs" not in above and above.get("epochs", math.inf) <= warmup < below.get("epochs", 0):
        below["warmup_epochs"] = warmup * above["epochs"] / below["epochs"]
        log.info("Warm-up would fill the run, so it keeps its share instead: %.3g epochs.", below["warmup_epochs"])


def _validated(schemas: Schemas, kind: type[Settings], layer: Values, problems: Problems) -> dict[str, Any]:
    values = {}
    for name, value in layer.items():
        if name in kind.model_fields:
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            says_none = isinstance(layer[name], str) and value.strip().lower() in ("none", "null", "")
            values[name] = None if says_none and name not in _TAKE_NONE else value
        elif name in REPLACED:
            problems.add(f"{name} is not a setting. Use {REPLACED[name]}.")
        elif owners := [task for task, other in schemas.items() if name in other.model_fields]:
            problems.add(f"{name} is a setting of {' and '.join(owners)}, not of this command.")
        else:
            problems.add(f"{name[:100]} is not a setting.{nearest(name, kind.model_fields)}")
    try:
        valid = kind.model_validate(values)
    except pydantic.ValidationError as failure:
        for name, error in {str(error["loc"][0]): error for error in failure.errors()}.items():
            inner = f" ({error['loc'][-1]})" if error["type"] == "extra_forbidden" else ""
            reason = "it takes two values" if error["type"] == "missing" else error["msg"].replace("Value error, ", "")
            problems.add(f"{name} cannot be {reprlib.repr(values.pop(name))}: {reason[0].lower()}{reason[1:]}{inner}.")
        valid = kind.model_validate(values)
    return {name: getattr(valid, name) for name in values}


def _task_of(schemas: Schemas, values: Values) -> str:
    if str(values.get("task")) in schemas:
        return str(values["task"])
    only_finetuning = schemas["finetune"].model_fields.keys() - schemas["pretrain"].model_fields
    return "finetune" if only_finetuning & values.keys() else "pretrain"


class _NamedRecipe(dict):
    """A layer that comes with the package."""


def _layers(source: str, folder: Path, depth: int = 0) -> list[Values]:
    """The settings in `source`, after those of whatever it extends. Paths are relative to `folder`."""
    if depth > _MAX_EXTENDS:
        raise UserError(f"{source} extends itself.")
    path = folder / os.path.expanduser(source)
    file, _, entry = source.rpartition(":")
    local = folder / "configs.yml"
    if source.isidentifier() and depth == 0 and os.path.isfile(local) and source in read_yaml(local):
        log.info("Using %s from %s.", source, local)
        return [_UNDER_GRAPHCORES, _entry(local, source)]
    if source in recipe_names():
        path = RECIPES / f"{source}.yaml"
    elif os.path.isfile(path / "config.yaml"):
        path /= "config.yaml"
    elif file and not os.path.isfile(path):
        return [_UNDER_GRAPHCORES, _entry(folder / os.path.expanduser(file), entry)]
    elif not os.path.exists(path):
        hint, names = nearest(source, recipe_names()), ", ".join(recipe_names())
        raise UserError(f"{source} is neither a file nor a recipe.{hint} Recipes: {names}.")
    values = read_yaml(path)
    if values and all(isinstance(value, dict) for value in values.values()) and "popart_options" not in values:
        raise UserError(
            f"{path} holds several configurations. Choose one, as in --config {source}:{next(iter(values))}"
        )
    values = stored_settings(path) if CONFIG.is_stamped(values) else opened_config(values, path)
    below = _layers(str(parent), path.parent, depth + 1) if (parent := values.pop("extends", None)) else []
    return [*below, _NamedRecipe(values) if path.parent == RECIPES else values]


def _entry(path: Path, name: str) -> Values:
    entries = read_yaml(path)
    if not isinstance(entries.get(name), dict):
        raise UserError(f"{path} has no configuration called {name}. It has: {', '.join(list(entries)[:20])}.")
    return opened_config({str(key): value for key, value in entries[name].items()}, path)


def stored_settings(path: Path) -> dict[str, Any]:
    """A run's config.yaml shows what was derived. Unless it was edited it is derived again, so that overrides work."""
    values = CONFIG.opened(read_yaml(path), path)
    with contextlib.suppress(KeyError, TypeError, ValueError):
        total = int(values["global_batch_size"])
        if values["lr"] is not None and math.isclose(float(values["lr"]), float(values["blr"]) * total / 256):
            del values["lr"]
        if math.prod(int(values[name]) for name in ("batch_size", "gradient_accumulation_count", "replica")) == total:
            if values.pop("gradient_accumulation_count") == "1":
                del values["batch_size"]
            if not values["device"].startswith("ipu"):
                del values["replica"]
    return values


def dump_config(settings: Values) -> str:
    """YAML that is valid as --config. It names no output, so that using it never aims at the same run."""
    values = {name: settings[name] for name in sorted(settings.keys() - {"output", "resume"})}
    ordered = CONFIG.stamped({"task": settings["task"], **values})
    return yaml.safe_dump(ordered, sort_keys=False, default_flow_style=None, allow_unicode=True)
