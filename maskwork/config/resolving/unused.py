"""No setting is silently ignored: one that cannot act in this run gets a notice."""

from __future__ import annotations

import logging
from typing import Collection, Iterable

from maskwork.config.schema.execution import IpuSettings, TorchSettings
from maskwork.config.schema.tasks import (
    ExecutionConfig,
    FinetuneConfig,
    IjepaSettings,
    JepaSettings,
    MaeSettings,
    PretrainConfig,
    TrainConfig,
    VjepaSettings,
)
from maskwork.config.schema.training import MultiScaleSettings, RisingSettings, VideoSettings, ViewSettings

log = logging.getLogger(__name__)


def mention_unused(config: ExecutionConfig, typed: Collection[str] = ()) -> None:
    """`config` is resolved: no `auto` is left. `typed` names the settings that the user gave directly.

    Those that a recipe sets in case they are wanted are mentioned only if they are typed.
    """
    mentioned: set[str] = set()

    def only(needed: bool, reason: str, names: Iterable[str]) -> None:
        fields = type(config).model_fields
        changed = [n for n in names if n not in mentioned and getattr(config, n) != fields[n].default]
        if changed and not needed:
            mentioned.update(changed)
            log.info("Not used %s: %s.", reason, ", ".join(changed))

    only(config.on_ipu, "off the IPU", IpuSettings.model_fields)
    only(not config.on_ipu, "on an IPU", TorchSettings.model_fields)
    only(config.precision == "float16", f"in {config.precision}", ["loss_scale"])
    only(config.masking == "matmul", "with gather masking", ["device_masks"])
    if not isinstance(config, TrainConfig):
        return
    only(not config.data_path, "with --data_path", {"generated_length"} & {*typed})
    only(config.lr == config.blr * (config.global_batch_size or 0) / 256, "with lr", {"blr"} & {*typed})
    only(config.sampler == "multiscale", "without --sampler multiscale", MultiScaleSettings.model_fields)
    only(config.sampler == "views", "without --sampler views", ViewSettings.model_fields)
    only(config.sampler == "rising", "without --sampler rising", RisingSettings.model_fields)
    only(config.sampler != "fixed" or len(config.frames) > 1, "with one shape", ["shape_steps"])
    only(config.scale_inc, "without --scale_inc", ["ep_intervals", "min_scale_inc_factor", "max_scale_inc_factor"])
    only(bool(config.frames), "on still images", VideoSettings.model_fields)
    only(bool(config.data_path) and not config.frames, "without image files", ["memory_cache"])
    only(config.clip_grad is not None, "without --clip_grad", ["clip_in_warmup"])
    only(config.wandb, "without --wandb", ["wandb_project_name", "wandb_run_name"])
    if isinstance(config, PretrainConfig):
        only(config.eval_every > 0, "without --eval_every", ["eval_samples"])
        by_method = f"by {config.method}"
        only(config.method == "mae", by_method, MaeSettings.model_fields)
        only(config.method != "mae", by_method, [*JepaSettings.model_fields, "ema_every"])
        only(config.method == "ijepa", by_method, IjepaSettings.model_fields)
        only(config.method == "vjepa", by_method, VjepaSettings.model_fields)
    elif isinstance(config, FinetuneConfig):
        only(False, "in fine-tuning", ["device_masks", "ema_every", *{"masking"} & {*typed}])
        only(config.has_mixup_or_cutmix, "without mixup or cutmix", ["mixup_prob", "mixup_switch_prob", "mixup_mode"])
        only(config.reprob > 0, "without erasing", ["remode", "recount"])
