"""Each training command's whole configuration: the shared settings, and those of the methods in the table."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Mapping, TypeVar

import pydantic

from maskwork.config.loading import layers
from maskwork.config.loading.yaml_file import read_yaml
from maskwork.config.resolving.sizes import DECODER_SIZES
from maskwork.config.schema.tasks import Config, FinetuneConfig, FitConfig, PretrainConfig, RunConfig
from maskwork.config.schema.training import LayoutSettings
from maskwork.config.schema.values import Settings
from maskwork.errors import Problems
from maskwork.jobs.methods import METHODS, MethodConfig
from maskwork.notices import notices_off

if TYPE_CHECKING:
    from maskwork.datasets.sources.containers.options import Reading

_S = TypeVar("_S", bound=Settings)


def methods_for(task: str) -> dict[str, type[MethodConfig]]:
    return {name: entry for name, entry in METHODS.items() if entry.task == task}


def schemas() -> layers.Schemas:
    return {"pretrain": _with_methods(*methods_for("pretrain").items()), "finetune": FinetuneConfig}


@functools.lru_cache(maxsize=None)
def _with_methods(*entries: tuple[str, type[MethodConfig]]) -> type[PretrainConfig]:
    own: dict[str, Any] = {name: (f.annotation, f) for _, entry in entries for name, f in entry.model_fields.items()}
    own["method"] = Literal[tuple(name for name, _ in entries)], PretrainConfig.model_fields["method"]
    return pydantic.create_model("PretrainConfig", __base__=PretrainConfig, **own)


def of_other_methods(method: MethodConfig) -> list[str]:
    """The settings that cannot act with this one."""
    names = [name for entry in methods_for(method.task).values() for name in entry.model_fields]
    others = [name for name in dict.fromkeys(names) if name not in type(method).model_fields]
    others += ["ema_every"] if "ema" in others else []
    return others if method.usual_decoder else [*others, *DECODER_SIZES]


def load_config(task: str | None, source: str | Path | None, given: Mapping[str, Any], problems: Problems) -> Config:
    """A kind of target may have defaults of its own, which win over those of a named recipe."""
    with notices_off():
        first = layers.read_config(schemas(), task, source, given, Problems())
    own: Mapping[str, Any] = {}
    if first.target:
        from maskwork.tasks import task_for  # which imports torch

        with problems.collect():
            own = task_for(first).defaults if first.task == "finetune" else {}
    return layers.read_config(schemas(), task, source, given, problems, own)


def load_run_config(run: Path, problems: Problems) -> RunConfig:
    path = run / "config.yaml"
    if read_yaml(path).get("task") != "fit":
        return load_config(None, path, {}, problems)
    return layers.merge(schemas(), FitConfig, [layers.without_version(read_yaml(path), path)], problems)


def reading_of(settings: LayoutSettings, video: bool) -> Reading:
    from maskwork.datasets.sources.containers.options import Reading
    from maskwork.tasks import task_for

    layout, cache_dir = settings.part(LayoutSettings), getattr(settings, "cache_dir", None)
    return Reading(video, cache_dir, layout, targets=task_for(settings).targets)


def load_settings(kind: type[_S], given: Mapping[str, Any], problems: Problems) -> _S:
    """For a command that takes no --config."""
    return layers.merge(schemas(), kind, [given], problems)
