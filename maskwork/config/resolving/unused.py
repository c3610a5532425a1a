"""No setting is silently ignored: one that cannot act in this run gets a notice."""

from __future__ import annotations

import logging
from typing import Collection, Iterable

from maskwork.config.resolving.execution import Execution
from maskwork.config.schema.execution import IpuSettings, TorchSettings
from maskwork.config.schema.tasks import ExecutionConfig, FinetuneConfig, PretrainConfig, TrainConfig
from maskwork.config.schema.training import (
    LayoutSettings,
    MultiScaleSettings,
    RisingSettings,
    VideoSettings,
    ViewSettings,
)

log = logging.getLogger(__name__)

_OF_MASKS = ("mask_column", "mask_root", "ignore_value", "mask_threshold", "missing_masks", "fill_boxes")
_LONG_HOLD = 100  # steps


def mention_unused(
    config: ExecutionConfig,
    execution: Execution,
    frames: Collection[int] = (),
    overrides: Collection[str] = (),
    of_other_methods: Iterable[str] = (),
) -> None:
    """Settings that a recipe has in case they are wanted are mentioned only if they are `overrides`."""
    mentioned: set[str] = set()

    def only(needed: bool, reason: str, names: Iterable[str]) -> None:
        fields = type(config).model_fields
        changed = [n for n in names if n not in mentioned and getattr(config, n) != fields[n].default]
        if changed and not needed:
            mentioned.update(changed)
            log.info("Not used %s: %s.", reason, ", ".join(changed))

    only(execution.on_ipu, "off the IPU", IpuSettings.model_fields)
    only(not execution.on_ipu, "on an IPU", TorchSettings.model_fields)
    only(execution.device == "cuda", "off a GPU", ["cuda_graphs"])
    only(execution.precision == "float16", f"in {execution.precision}", ["loss_scale"])
    only(execution.masking == "matmul", "with gather masking", ["device_masks"])
    if not isinstance(config, TrainConfig):
        only(not (execution.fastest and execution.torch.compile), "with --compile", ["precision"])
        return
    only(not config.data_path, "with --data_path", {"generated_length", "generated_classes"} & {*overrides})
    only(config.lr_decay != "none", "with --lr_decay none", {"min_lr"} & {*overrides})
    only(bool(config.data_path), "without --data_path", sorted(LayoutSettings.model_fields.keys() - {"target"}))
    only(config.has_masks, "without --target mask", _OF_MASKS)
    only(not config.tile, "with --tile", {"crop_scale", "crop_ratio", "memory_cache", "eval_view"} & {*overrides})
    only(config.lr is None, "with lr", {"blr"} & {*overrides})
    only(config.sampler == "multiscale", "without --sampler multiscale", MultiScaleSettings.model_fields)
    only(config.sampler == "views", "without --sampler views", ViewSettings.model_fields)
    only(config.sampler == "rising", "without --sampler rising", RisingSettings.model_fields)
    only(config.sampler != "fixed" or len(frames) > 1, "with one shape", ["shape_steps"])
    only(config.scale_inc, "without --scale_inc", ["ep_intervals", "min_scale_inc_factor", "max_scale_inc_factor"])
    only(bool(frames), "on still images", VideoSettings.model_fields)
    only(bool(config.data_path) and not frames, "without image files", ["memory_cache"])
    only(config.clip_grad is not None, "without --clip_grad", ["clip_in_warmup"])
    only(config.wandb, "without --wandb", ["wandb_project_name", "wandb_run_name"])
    if isinstance(config, PretrainConfig):
        only(False, "in pre-training", ["group_column", "group_pattern"])
        only(config.eval_every > 0, "without --eval_every", ["eval_samples"])
        only(False, f"by {config.method}", of_other_methods)
        if hasattr(config, "teacher"):
            only(not config.init_from, "with --init_from", ["slice_teacher"])
    elif isinstance(config, FinetuneConfig):
        only(False, f"with --target {config.target_name}", of_other_methods)
        only(False, "in fine-tuning", ["device_masks", "ema_every", *{"masking"} & {*overrides}])
        only(config.has_mixup_or_cutmix, "without mixup or cutmix", ["mixup_prob", "mixup_switch_prob", "mixup_mode"])
        only(not config.balance, "with --balance", ["start_shuffling_from_epoch"])
        only(not config.tile, "with --tile", {"shrink"} & {*overrides})
        only(config.reprob > 0, "without erasing", ["remode", "recount"])
    if execution.on_ipu and config.clip_grad and not config.clip_in_warmup:
        log.info("Gradients are clipped during warm-up too: on an IPU the limit is compiled into the graph.")
    if execution.on_ipu and config.rts and execution.batch.replicas == 1:
        log.info("rts is not used: there is only one replica to hold the optimiser's state.")
    draws_shapes = config.sampler in ("multiscale", "views") or len(frames) > 1
    if draws_shapes and execution.device == "ipu" and config.shape_steps < _LONG_HOLD:
        log.warning(
            "Each change of shape reloads the IPUs and restarts the loader, so use --shape_steps %d or more.",
            _LONG_HOLD,
        )
