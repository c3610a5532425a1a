"""Filling in and checking the model's sizes and the input's geometry."""

from __future__ import annotations

import logging
import re
from typing import Any, Collection, Mapping, TypeVar

from maskwork.config.loading.layers import nearest
from maskwork.config.schema.tasks import PretrainConfig, TrainConfig
from maskwork.errors import Problems
from maskwork.geometry import MAX_TOKENS

log = logging.getLogger(__name__)

_C = TypeVar("_C", bound=TrainConfig)

# Width, depth, heads, MLP ratio and input size.
SIZES = {
    "mini": (96, 4, 3, 4.0, 64),
    "tiny": (192, 12, 3, 4.0, 224),
    "small": (384, 12, 6, 4.0, 224),
    "base": (768, 12, 12, 4.0, 224),
    "large": (1024, 24, 16, 4.0, 224),
    "huge": (1280, 32, 16, 4.0, 224),
    "giant": (1408, 40, 22, 48 / 11, 224),
}
_FROM_WEIGHTS_UNLESS_SET = ("input_size", "frames", "frame_stride", "fps")


def _named_sizes(name: str, problems: Problems) -> dict[str, Any]:
    match = re.fullmatch(r"(?:mae_)?vit_([a-z]+)_patch([1-9]\d{0,2})", name)
    if not match or match[1] not in SIZES:
        examples = [f"vit_{size}_patch16" for size in SIZES]
        problems.add(
            f"model cannot be {name!r}: give vit_SIZE_patchN, with one of {', '.join(SIZES)}.{nearest(name, examples)}"
        )
        return _named_sizes("vit_base_patch16", problems)
    width, depth, heads, ratio, side = SIZES[match[1]]
    sizes = {"embed_dim": width, "depth": depth, "num_heads": heads, "mlp_ratio": ratio}
    return {**sizes, "patch_size": int(match[2]), "input_size": (side, side)}


def resolve_sizes(config: _C, start: Mapping[str, Any], typed: Collection[str], problems: Problems) -> _C:
    """`start` has the settings that describe the starting weights, if any; `typed` names what the user gave directly.

    The weights win over a recipe, but contradicting them directly is a mistake.
    """
    named = _named_sizes(config.model, problems)
    sizes = {name: getattr(config, name) or value for name, value in named.items()}
    replaced = []
    for name, value in start.items():
        own = sizes.get(name, getattr(config, name))
        if name in _FROM_WEIGHTS_UNLESS_SET or name.startswith("decoder_"):
            chosen = name in config.model_fields_set and getattr(config, name)
            sizes[name] = own if chosen or (name == "fps" and "frame_stride" in typed) else value
            continue
        if own != value and (name in typed or (name in named and "model" in typed)):
            problems.add(f"{name} is {own}, but the starting weights have {value}. Leave it out: theirs is used.")
        elif own != value:
            replaced.append(f"{name} {value}")
        sizes[name] = value
    if replaced:
        log.info("The starting weights decide the architecture: %s.", ", ".join(replaced))
    if start and config.frames and not start.get("frames"):
        problems.add("The starting weights are an image encoder's, which cannot read video. Leave out frames.")
    config = config.model_copy(update=sizes)
    if isinstance(config, PretrainConfig):
        defaults = (512, 8, 16) if config.method == "mae" else (384, 12, config.num_heads)
        names = ("decoder_embed_dim", "decoder_depth", "decoder_num_heads")
        config = config.model_copy(update={n: getattr(config, n) or value for n, value in zip(names, defaults)})
    return config


def check_geometry(config: TrainConfig, problems: Problems) -> None:
    """`config` has its sizes resolved."""
    assert config.patch_size and config.input_size
    for prefix in ("", "decoder_") if isinstance(config, PretrainConfig) else ("",):
        width, heads = getattr(config, f"{prefix}embed_dim"), getattr(config, f"{prefix}num_heads")
        if width % heads:
            fits = max(n for n in range(1, min(heads, width) + 1) if width % n == 0)
            problems.add(f"{prefix}num_heads {heads} does not divide {prefix}embed_dim {width}; {fits} would.")
        elif config.rotary and config.frames and (width // heads < 6 or width // heads % 2):
            problems.add(
                f"rotary needs an even head width of 6 or more, and {prefix}num_heads leaves {width // heads}."
            )

    sizes = [("input_size", config.input_size)]
    sizes += [("resolutions", size) for size in config.resolutions if config.sampler == "views"]
    for name, (height, width) in sizes:
        if height % config.patch_size or width % config.patch_size:
            near = "x".join(
                str(max(1, round(side / config.patch_size)) * config.patch_size) for side in (height, width)
            )
            problems.add(f"{name} {height}x{width} is not a multiple of patch_size {config.patch_size}; {near} is.")
        if (
            height * width // config.patch_size**2 * max(1, max(config.frames, default=0) // config.tubelet_size)
            > MAX_TOKENS
        ):
            problems.add(f"{name} {height}x{width} gives more than {MAX_TOKENS:,} patches. Use a larger patch_size.")
    if config.sampler == "multiscale" and config.check_scale % config.patch_size:
        problems.add(f"check_scale {config.check_scale} must be a multiple of patch_size {config.patch_size}.")
    if config.sampler == "views" and not config.resolutions:
        problems.add("sampler views needs resolutions, as in --resolutions 224x224 192x256.")
    if config.sampler == "views" and config.ratio_weights and len(config.ratio_weights) != len(config.resolutions):
        problems.add(f"ratio_weights needs one weight for each of the {len(config.resolutions)} resolutions.")
    if odd := [length for length in config.frames if length % config.tubelet_size]:
        problems.add(f"frames {odd[0]} is not a multiple of tubelet_size {config.tubelet_size}.")
    if isinstance(config, PretrainConfig) and bool(config.frames) != (config.method == "vjepa"):
        wanted = "needs frames, as in --frames 16" if config.method == "vjepa" else "takes images; for video use vjepa"
        problems.add(f"method {config.method} {wanted}.")
    if max(config.betas) >= 1:
        problems.add("betas must both be below 1.")
