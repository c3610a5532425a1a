"""The description of a model that is stored with its weights: all that is needed to rebuild and feed it."""

from __future__ import annotations

import math
from typing import Any, Dict, Literal, Optional, Sequence, Tuple, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from maskwork.geometry import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    MAX_TOKENS,
    Glass,
    Grid,
    Tiling,
    evaluation_resize,
    token_grid,
)
from maskwork.pixels import MAX_BANDS, Depth, Profile

SUPERVISED = "classifier"  # the `method` of every model that has a head
_Self = TypeVar("_Self", bound="_Spec")
# "bicubic_offset" is that of Meta's DINOv2, which takes its scale from a grid that is a tenth of a patch larger.
Resizing = Literal["bicubic", "bicubic_offset", "antialiased", "linear"]


class _Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def replace(self: _Self, **changes: Any) -> _Self:
        return type(self)(**{**dict(self), **changes})


class Stack(_Spec):
    """The sizes of a stack of transformer blocks."""

    width: int = Field(gt=0, le=2**14)
    depth: int = Field(gt=0, le=1000)
    heads: PositiveInt
    mlp_ratio: float = Field(default=4.0, gt=0, le=64)
    gated_mlp: bool = False  # SwiGLU, whose first layer has twice the hidden width: the gates, then the values
    layer_scale: bool = False

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Stack:
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.width}")
        return self

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.width, self.depth, self.heads


class Architecture(Stack):
    """An encoder, with the input that it was trained on."""

    patch_size: PositiveInt
    input_size: Tuple[PositiveInt, PositiveInt]
    class_token: bool = True
    registers: int = Field(default=0, ge=0, le=1024)  # tokens after the class token, with no position
    # "fixed" is a table that is not trained. "rotary_vjepa2" has the frequencies of V-JEPA 2's released weights.
    positions: Literal["fixed", "learned", "rotary", "rotary_vjepa2", "rotary_dinov3"] = "fixed"
    rotary_periods: Tuple[PositiveFloat, ...] = ()  # DINOv3's, where an image spans -1 to 1
    table_size: Optional[Tuple[PositiveInt, PositiveInt]] = None  # the input that the table is for, if it is another
    resizing: Resizing = "bicubic"  # of the table, to any other grid
    norm_eps: PositiveFloat = 1e-6
    pre_norm: bool = False  # a norm before the first block, as CLIP has
    gelu: Literal["erf", "tanh", "quick"] = "erf"
    # The pixel profile. There is a mean and a spread for each channel, on the scale of 0 to 1.
    mean: Tuple[FiniteFloat, ...] = Field(default=IMAGENET_MEAN, min_length=1, max_length=MAX_BANDS)
    std: Tuple[PositiveFloat, ...] = IMAGENET_STD
    bands: Optional[Tuple[NonNegativeInt, ...]] = None
    pixel_range: Optional[Tuple[Tuple[FiniteFloat, FiniteFloat], ...]] = None
    pixel_depth: Depth = "8_bit"
    # Unless there are one or three channels: the colour of a photograph that each stands for, or "-" for none.
    colours: Optional[str] = Field(default=None, pattern="^[rgb-]+$")
    eval_view: Literal["centre", "whole"] = "centre"  # what evaluation sees of an image
    tile: Optional[PositiveInt] = None  # or else it sees all of it in tiles, each of so many of its rows
    level: NonNegativeInt = 0  # these two as in Tiling
    glass: Optional[Glass] = None
    # Video encoders have a tubelet size. Their clips are `frames` long, taken at `fps`, or else at `frame_stride`.
    tubelet_size: Optional[PositiveInt] = None
    frames: int = Field(default=0, ge=0)
    frame_stride: PositiveInt = 4
    fps: Optional[PositiveFloat] = None

    @model_validator(mode="after")
    def _has_tokens(self) -> Architecture:
        if min(*self.grid, *self.table_grid) < 1:
            raise ValueError("the input is smaller than one patch")
        if max(math.prod(self.grid), math.prod(self.table_grid)) > MAX_TOKENS:
            raise ValueError(f"the input has more than {MAX_TOKENS:,} patches")
        return self

    @model_validator(mode="after")
    def _has_one_of_each_for_a_channel(self) -> Architecture:
        parts = self.std, self.bands, self.pixel_range, self.colours
        if any(len(part) != self.channels for part in parts if part is not None):
            raise ValueError("mean, std, bands, pixel_range and colours must have one entry for each channel")
        if any(low >= high for low, high in self.pixel_range or ()) or (
            self.pixel_depth == "deep" and not self.pixel_range
        ):
            raise ValueError("pixel_range must rise")
        return self

    @model_validator(mode="after")
    def _has_its_periods(self) -> Architecture:
        if 4 * self.heads * len(self.rotary_periods) != self.width * (self.positions == "rotary_dinov3"):
            raise ValueError("rotary_dinov3 positions, and no others, need a period for every four channels of a head")
        return self

    def with_learned_table(self) -> Architecture:
        """Rotary positions have no table, and stay as they are."""
        return self if self.rotary else self.replace(positions="learned")

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def profile(self) -> Profile:
        return Profile(self.channels, self.bands, self.pixel_range, self.pixel_depth)

    @property
    def resized_size(self) -> tuple[int, int]:
        """What evaluation resizes an image to, or to cover before it crops the centre."""
        return self.input_size if self.eval_view == "whole" else evaluation_resize(self.input_size)

    @property
    def zoom(self) -> float:
        """How many of an image's pixels lie along one of the input. 0 unless it works on tiles."""
        return (self.tile or 0) / self.input_size[0]

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.tile, self.level, self.glass)

    @property
    def video(self) -> bool:
        return self.tubelet_size is not None

    @property
    def rotary(self) -> bool:
        return self.positions.startswith("rotary")

    @property
    def patch_shape(self) -> tuple[int, ...]:
        side = self.patch_size
        return (self.tubelet_size, side, side) if self.tubelet_size else (side, side)

    @property
    def grid(self) -> Grid:
        return token_grid(self.input_size, self.patch_size, self.frames, self.tubelet_size)

    @property
    def table_grid(self) -> Grid:
        return token_grid(self.table_size or self.input_size, self.patch_size, self.frames, self.tubelet_size)


class Teacher(_Spec):
    """A frozen encoder, as it is fitted to its student. Its weights are not stored with the student's."""

    encoder: Architecture
    digest: str  # of the weights and their description
    is_fast: bool = False  # whether its stored features are computed at the precision `fastest`


class Adapted(_Spec):
    """A second encoder, which a head reads beside the first. The first's input is resized for it on the device."""

    encoder: Architecture
    windows: Tuple[PositiveInt, PositiveInt] = (1, 1)  # for masks: the rows and columns that the input is cut into


class Threshold(_Spec):
    """Of a classifier that was fitted for a least recall."""

    recall: float = Field(gt=0, lt=1)
    positives: Tuple[NonNegativeInt, ...]  # among the outputs
    offsets: Tuple[
        FiniteFloat, ...
    ]  # for each output. The head's bias includes them, and `logit_shift` takes them back


class ModelSpec(_Spec):
    """An encoder and what stands on it. The method "encoder" means nothing does: such weights come from elsewhere."""

    method: str
    encoder: Architecture
    decoder: Optional[Stack] = None  # MAE's decoder, or JEPA's predictor
    teacher: Optional[Teacher] = None
    adapted: Optional[Adapted] = None
    adapted_from: Optional[str] = None  # of a method that adapts an encoder: the MODEL that it began with
    # MAE, distillation and contrast
    mask_ratio: float = Field(default=0.75, gt=0, lt=1)
    norm_pix_loss: bool = False
    # JEPA
    mask_configs: int = Field(default=1, gt=0, le=1000)
    jepa_loss: Literal["smooth_l1", "l1"] = "smooth_l1"
    # With a head: its kind of target, what each output is called, and what else the task needs to know of its labels
    target: Optional[str] = None
    outputs: Tuple[str, ...] = ()
    target_facts: Dict[str, Any] = {}
    # A classifier's logits are its head's outputs times the scale. They decide; with the shift, they are probabilities.
    logit_scale: PositiveFloat = 1.0
    logit_shift: Tuple[FiniteFloat, ...] = ()
    threshold: Optional[Threshold] = None
    pool: Literal["mean", "cls", "levels"] = "mean"
    patch_memory: int = Field(default=0, ge=0, le=2**16)  # patches of training images, which a sample's are set against

    @model_validator(mode="after")
    def _is_complete(self) -> ModelSpec:
        if self.method in ("mae", "jepa") and self.decoder is None:
            raise ValueError(f"{self.method} needs a decoder")
        if (self.method == SUPERVISED) != bool(self.target and self.outputs):
            raise ValueError("a head needs a target and outputs")
        return self

    def with_head(self, outputs: Sequence[str], pool: str, target: str = "class") -> ModelSpec:
        return self.replace(method=SUPERVISED, target=target, outputs=outputs, pool=pool)
