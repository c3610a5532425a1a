"""Each training command's whole configuration: the shared settings, and those of the methods in the table."""

from __future__ import annotations

import functools
import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Mapping, TypeVar

import pydantic

from maskwork.config.loading import layers
from maskwork.config.resolving.sizes import DECODER_SIZES
from maskwork.config.schema.execution import DeviceSettings, IpuSettings, StepSettings, TorchSettings
from maskwork.config.schema.tasks import Config, FinetuneConfig, FitConfig, PretrainConfig, RunConfig
from maskwork.config.schema.training import LayoutSettings
from maskwork.config.schema.values import Settings
from maskwork.errors import Problems, UserError
from maskwork.jobs.methods import METHODS, MethodConfig
from maskwork.notices import notices_off

if TYPE_CHECKING:
    from maskwork.datasets.sources.containers.options import Reading

log = logging.getLogger(__name__)

_S = TypeVar("_S", bound=Settings)

# They say where and how a run executes, so a resumed run may have others than it began with.
_NUMERICS = {"precision", "device_iterations", "ema_every", "stochastic_rounding", "half_partials", "half_accumulation"}
_GROUPS = (DeviceSettings, StepSettings, TorchSettings, IpuSettings)
OF_THE_MACHINE = {name for group in _GROUPS for name in group.model_fields} - _NUMERICS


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
    """A named recipe gives way to the defaults of the kind of target, and to a run that is resumed."""
    with notices_off():
        first = layers.read_config(schemas(), task, source, given, Problems())
    over_recipes = []
    if first.target and first.task == "finetune":
        from maskwork.tasks import task_for  # which imports torch

        with problems.collect():
            over_recipes.append(task_for(first).defaults)
    if (stored := run_to_resume(dict(first))) and (own := layers.stored_settings(stored)).get("task") == first.task:
        over_recipes.append({name: value for name, value in own.items() if name not in OF_THE_MACHINE})
        if source != stored:
            log.info("The run keeps its own settings wherever a named recipe has others.")
    return layers.read_config(schemas(), task, source, given, problems, over_recipes)


def run_to_resume(settings: Mapping[str, Any]) -> Path | None:
    """Its config.yaml."""
    resume = settings.get("resume")
    if str(resume).lower() in ("none", "false", "no", "off", "0"):
        return None
    from maskwork.core.run import run_folder  # which imports torch

    named = run_folder.as_graphcore_names_it(Path(resume).expanduser()) if isinstance(resume, (str, Path)) else None
    place = named if named and named.exists() else settings.get("output")
    run = run_folder.run_of(Path(place).expanduser()) if place else None
    if run and run_folder.task_in(run) == "fit":
        raise UserError(
            f"{run} was made by `fit`, so there is nothing to resume. To go on from it, run `maskwork finetune "
            f"--finetune {shlex.quote(str(run))}`."
        )
    return run / run_folder.CONFIG if run else None


def load_run_config(run: Path, problems: Problems) -> RunConfig:
    values = layers.stored_settings(path := run / "config.yaml")
    if values.get("task") != "fit":
        return load_config(None, path, {}, problems)
    return load_settings(FitConfig, values, problems)


def reading_of(settings: LayoutSettings, video: bool) -> Reading:
    from maskwork.datasets.sources.containers.options import Reading
    from maskwork.tasks import task_for

    layout, cache_dir = settings.part(LayoutSettings), getattr(settings, "cache_dir", None)
    return Reading(video, cache_dir, layout, targets=task_for(settings).targets)


def load_settings(kind: type[_S], given: Mapping[str, Any], problems: Problems, **defaults: Any) -> _S:
    """For a command that takes no --config."""
    return layers.merge(schemas(), kind, [defaults, given], problems)
