"""Filling in and checking the model's sizes and the input's geometry."""

from __future__ import annotations

import logging
import math
import re
from typing import Any, Collection, Mapping, NamedTuple, Sequence

from maskwork.config.loading.layers import nearest
from maskwork.config.schema.tasks import TrainConfig
from maskwork.config.schema.training import SamplerSettings
from maskwork.errors import Problems, UserError
from maskwork.geometry import MAX_TOKENS, Grid, Shape, Size, token_grid

log = logging.getLogger(__name__)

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
_MAX_MATMUL_TOKENS = 2**14
DECODER_SIZES = ("decoder_embed_dim", "decoder_depth", "decoder_num_heads")


class Sizes(NamedTuple):
    """Under the settings' own names. `frames` is empty for still images, and `decoder` for a classifier."""

    embed_dim: int
    depth: int
    num_heads: int
    mlp_ratio: float
    patch_size: int
    input_size: Size
    gelu_type: str
    frames: list[int]
    tubelet_size: int
    frame_stride: int
    fps: float | None
    rotary: bool
    decoder: tuple[int, ...] = ()  # width, depth and heads

    @property
    def depths(self) -> list[int]:
        return [self.depth, *self.decoder[1:2]]

    def grid(self, shape: Shape) -> Grid:
        return token_grid(shape[:2], self.patch_size, shape.frames, self.tubelet_size if shape.frames else None)

    def as_settings(self) -> dict[str, Any]:
        return {**dict(zip(self._fields[:-1], self)), **dict(zip(DECODER_SIZES, self.decoder))}


def _named_sizes(name: str, problems: Problems) -> dict[str, Any]:
    match = re.fullmatch(r"(?:mae_)?vit_([a-z]+)_patch([1-9]\d{0,2})", name)
    if not match or match[1] not in SIZES:
        hint = nearest(name, [f"vit_{size}_patch16" for size in SIZES])
        problems.add(f"model cannot be {name!r}: give vit_SIZE_patchN, with one of {', '.join(SIZES)}.{hint}")
        return _named_sizes("vit_base_patch16", problems)
    width, depth, heads, ratio, side = SIZES[match[1]]
    sizes = {"embed_dim": width, "depth": depth, "num_heads": heads, "mlp_ratio": ratio}
    return {**sizes, "patch_size": int(match[2]), "input_size": (side, side)}


def resolve_sizes(
    config: TrainConfig,
    start: Mapping[str, Any],
    usual_decoder: Sequence[int | None],
    overrides: Collection[str],
    problems: Problems,
) -> Sizes:
    """`start` has the settings that describe any starting weights; `overrides` names what the user gave directly.

    The weights win over a recipe, but contradicting them directly is a mistake.
    """
    named = _named_sizes(config.model, problems)
    sizes = {**dict(config), **{name: getattr(config, name) or value for name, value in named.items()}}
    replaced = []
    for name, value in start.items():
        own = sizes[name]
        if name in _FROM_WEIGHTS_UNLESS_SET or name in DECODER_SIZES:
            chosen = name in config.model_fields_set and getattr(config, name)
            sizes[name] = own if chosen or (name == "fps" and "frame_stride" in overrides) else value
            continue
        if own != value and (name in overrides or (name in named and "model" in overrides)):
            problems.add(f"{name} is {own}, but the starting weights have {value}. Leave it out: theirs is used.")
        elif own != value:
            replaced.append(f"{name} {value}")
        sizes[name] = value
    if replaced:
        log.info("The starting weights decide the architecture: %s.", ", ".join(replaced))
    if start and config.frames and not start.get("frames"):
        problems.add("The starting weights are an image encoder's, which cannot read video. Leave out frames.")
    decoder = tuple(sizes[name] or usual or sizes["num_heads"] for name, usual in zip(DECODER_SIZES, usual_decoder))
    return Sizes._make([*(sizes[name] for name in Sizes._fields[:-1]), decoder])


def check_masking(masking: str, grids: Sequence[Grid]) -> None:
    tokens = max(map(math.prod, grids), default=0)
    if masking == "matmul" and tokens > _MAX_MATMUL_TOKENS:
        raise UserError(
            f"Masking by products needs a matrix of tokens by tokens, so its limit is {_MAX_MATMUL_TOKENS:,} tokens, "
            f"and this input has {tokens:,}. Use --masking gather, a smaller input or a larger patch_size."
        )


def check_geometry(sizes: Sizes, sampler: SamplerSettings, problems: Problems) -> bool:
    """Whether it is sound."""
    known, patch = len(problems.messages), sizes.patch_size
    for prefix, stack in (("", sizes[:3]), ("decoder_", sizes.decoder))[: len(sizes.depths)]:
        width, _, heads = stack
        if width % heads:
            fits = max(n for n in range(1, min(heads, width) + 1) if width % n == 0)
            problems.add(f"{prefix}num_heads {heads} does not divide {prefix}embed_dim {width}; {fits} would.")
        elif sizes.rotary and sizes.frames and (width // heads < 6 or width // heads % 2):
            problems.add(
                f"rotary needs an even head width of 6 or more, and {prefix}num_heads leaves {width // heads}."
            )
    views = sampler.resolutions if sampler.sampler == "views" else []
    slices = max(1, max(sizes.frames, default=0) // sizes.tubelet_size)
    for name, (height, width) in [("input_size", sizes.input_size), *(("resolutions", size) for size in views)]:
        if height % patch or width % patch:
            near = "x".join(str(max(1, round(side / patch)) * patch) for side in (height, width))
            given = f"{name} {height}x{width}"
            if name == "input_size" and height == width == getattr(sampler, "tile", None):
                given, near = f"tile {height}", near.partition("x")[0]
            problems.add(f"{given} is not a multiple of patch_size {patch}; {near} is.")
        if height * width // patch**2 * slices > MAX_TOKENS:
            problems.add(f"{name} {height}x{width} gives more than {MAX_TOKENS:,} patches. Use a larger patch_size.")
    if sampler.sampler == "multiscale" and sampler.check_scale % patch:
        problems.add(f"check_scale {sampler.check_scale} must be a multiple of patch_size {patch}.")
    if sampler.sampler == "views" and not views:
        problems.add("sampler views needs resolutions, as in --resolutions 224x224 192x256.")
    if sampler.sampler == "views" and sampler.ratio_weights and len(sampler.ratio_weights) != len(views):
        problems.add(f"ratio_weights needs one weight for each of the {len(views)} resolutions.")
    if odd := [length for length in sizes.frames if length % sizes.tubelet_size]:
        problems.add(f"frames {odd[0]} is not a multiple of tubelet_size {sizes.tubelet_size}.")
    return len(problems.messages) == known
