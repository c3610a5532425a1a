"""Between a configuration, which has flat settings, and a model's description, which is stored with its weights."""

from __future__ import annotations

from typing import Any, Sequence

from maskwork.config.schema.tasks import Config, FinetuneConfig, PretrainConfig
from maskwork.core.methods import build_method
from maskwork.core.methods.base import Method
from maskwork.core.models.spec import Architecture, ModelSpec, Stack
from maskwork.datasets.transforms.crops import Clips
from maskwork.geometry import Shape

_SETTING_OF = {
    "width": "embed_dim",
    "depth": "depth",
    "heads": "num_heads",
    "mlp_ratio": "mlp_ratio",
    "patch_size": "patch_size",
    "input_size": "input_size",
    "gelu": "gelu_type",
}
_VIDEO_SETTINGS = ("tubelet_size", "frame_stride", "fps")


def settings_of(spec: ModelSpec, config: Config) -> dict[str, Any]:
    """The settings that describe starting weights, as far as they bear on this configuration."""
    encoder = spec.encoder
    settings = {setting: getattr(encoder, name) for name, setting in _SETTING_OF.items()}
    if encoder.video:
        settings.update(
            {name: getattr(encoder, name) for name in _VIDEO_SETTINGS}, frames=[encoder.frames], rotary=encoder.rotary
        )
    if isinstance(config, PretrainConfig) and spec.decoder and (spec.method == "mae") == (config.method == "mae"):
        settings.update(
            {f"decoder_{_SETTING_OF[name]}": getattr(spec.decoder, name) for name in ("width", "depth", "heads")}
        )
    return settings


def spec_of(config: Config, classes: Sequence[str], start: ModelSpec | None) -> ModelSpec:
    """`config` has its sizes resolved. What no setting covers is taken over from the starting weights."""
    fields = {**(dict(start.encoder) if start else {}), **{name: getattr(config, s) for name, s in _SETTING_OF.items()}}
    if config.frames:
        fields.update({name: getattr(config, name) for name in _VIDEO_SETTINGS}, frames=max(config.frames))
    if not (config.frames and config.rotary):
        fields["positions"] = "learned" if config.task == "finetune" else "fixed"
    elif not start:
        fields["positions"] = "rotary"

    if isinstance(config, FinetuneConfig):
        fields.setdefault("class_token", fields["positions"] == "learned")
        pool: Any = "mean" if config.global_pool else "cls"
        return ModelSpec(method="classifier", encoder=Architecture(**fields), classes=tuple(classes), pool=pool)
    assert config.decoder_embed_dim and config.decoder_depth and config.decoder_num_heads
    decoder = Stack(width=config.decoder_embed_dim, depth=config.decoder_depth, heads=config.decoder_num_heads)
    if config.method == "mae":
        options = {"mask_ratio": config.mask_ratio, "norm_pix_loss": config.norm_pix_loss}
        return ModelSpec.model_validate({"method": "mae", "encoder": fields, "decoder": decoder, **options})
    return ModelSpec(
        method="jepa",
        encoder=Architecture(**{**fields, "class_token": False}),
        decoder=decoder,
        mask_configs=len(config.cfgs_mask) if config.method == "vjepa" else 1,
        jepa_loss="l1" if config.method == "vjepa" else "smooth_l1",
    )


def untrained_method(config: Config, spec: ModelSpec) -> Method:
    if isinstance(config, FinetuneConfig):
        return build_method(spec, config.seed, smoothing=config.smoothing)
    return build_method(
        spec, config.seed, decode_ratio=config.decode_ratio, init=config.init, rescale_blocks=config.rescale_blocks
    )


def input_of(encoder: Architecture, num_clips: int = 1) -> tuple[Shape, Clips]:
    """What the encoder is shown in evaluation."""
    clips = Clips(encoder.frame_stride, encoder.fps, num_clips if encoder.video else 1)
    return Shape(*encoder.input_size, encoder.frames, 1), clips
