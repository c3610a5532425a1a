"""The table of methods. Nothing else in a job depends on which method it has.

An entry's fields are the method's own settings, and its docstring is their title in `--help`. Models and maskers are
imported where they are built, so that `--help` does not wait for torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Literal, Optional, Tuple

from maskwork.config.schema import values
from maskwork.config.schema.tasks import FinetuneSettings
from maskwork.config.schema.training import LayoutSettings
from maskwork.config.schema.values import Count, MaskConfig, Settings, ShareRange, setting

if TYPE_CHECKING:
    from maskwork.config.resolving.execution import Execution
    from maskwork.core.methods.base import Method
    from maskwork.core.models.spec import Architecture, ModelSpec
    from maskwork.datasets.batches import Masker
    from maskwork.geometry import Grid

_TOKENS_AND_POSITIONS = ("cls_token", "reg_token", "pos_embed")


class MethodConfig(Settings):
    """By itself it stands for weights from elsewhere, which are an encoder and nothing more."""

    task: ClassVar[str] = "pretrain"
    stored_as: ClassVar[str] = "encoder"  # the `method` of its model files
    downstream: ClassVar[str] = "encoder"  # the part of its model that is fine-tuned, probed and exported
    video: ClassVar[Optional[bool]] = False  # None if it takes pictures or clips
    may_collapse: ClassVar[bool] = False  # if so, its features are checked without being asked
    reconstructs: ClassVar[bool] = False  # whether its model predicts pixels, as MAE's does
    adapts: ClassVar[bool] = False  # whether `fit` reads its encoder beside the one that it started from
    usual_decoder: ClassVar[Tuple[Optional[int], ...]] = ()  # width, depth and heads; None for as many as the encoder

    def taught_by(self) -> tuple[str, int] | None:
        """The MODEL of a frozen teacher, and for how many crops of a sample its features are stored."""
        return None

    @classmethod
    def settings_in(cls, spec: ModelSpec) -> dict[str, Any]:
        """Those of its settings that weights of its own kind were trained with."""
        return {}

    def describe(self, encoder: Architecture) -> dict[str, Any]:
        """What it adds to the ModelSpec, or changes in it."""
        return {}

    def build(self, spec: ModelSpec) -> Method:
        from maskwork.core.methods.base import Method

        return Method(spec)

    def masker(self, grid: Grid, execution: Execution) -> Masker:
        raise NotImplementedError

    def view_count(self) -> int:
        """Of each sample. With several, the fields of a batch have them as their second axis."""
        return 1

    def samples_together(self, global_batch: int) -> int:
        """How many its loss compares, and so no micro-batch may part."""
        return 1

    def optimisation(self) -> dict[str, Any]:
        """What it adds to the Schedule."""
        return {}


class RandomlyMasked(MethodConfig):
    """MAE, distillation and contrast"""

    mask_ratio: float = setting(0.75, "the share of the patches that is hidden", gt=0, lt=1)


class Mae(RandomlyMasked):
    """MAE"""

    norm_pix_loss: bool = setting(True, "predict each patch with its own mean and variance taken out")
    decode_ratio: values.PositiveShare = setting(1.0, "the share of the hidden patches that is decoded")

    stored_as = "mae"
    reconstructs = True
    usual_decoder = (512, 8, 16)

    @classmethod
    def settings_in(cls, spec: ModelSpec) -> dict[str, Any]:
        return {"mask_ratio": spec.mask_ratio, "norm_pix_loss": spec.norm_pix_loss}

    def describe(self, encoder: Architecture) -> dict[str, Any]:
        return {"mask_ratio": self.mask_ratio, "norm_pix_loss": self.norm_pix_loss}

    def build(self, spec: ModelSpec) -> Method:
        from maskwork.core.methods.mae import MAE

        return MAE(spec, self.decode_ratio)

    def masker(self, grid: Grid, execution: Execution) -> Masker:
        from maskwork.datasets.masks.mae import RandomMasker

        dtype = "float16" if execution.precision == "float16" else "float32"
        matrices = execution.masking == "matmul" and not execution.device_masks
        return RandomMasker(grid, self.mask_ratio, dtype if matrices else None)


class Distill(RandomlyMasked):
    """Distillation"""

    teacher: Optional[str] = setting(None, "the frozen MODEL whose features are predicted")
    teacher_crops: int = setting(
        0, "store the teacher's features for this many fixed crops of each sample; 0 runs it at each step", ge=0, le=100
    )
    slice_teacher: bool = setting(False, "start the student as a slice of the teacher, and not from random weights")

    stored_as = "distill"
    video = None

    def taught_by(self) -> tuple[str, int]:
        return self.teacher or "", self.teacher_crops

    def describe(self, encoder: Architecture) -> dict[str, Any]:
        return {"mask_ratio": self.mask_ratio}

    def build(self, spec: ModelSpec) -> Method:
        from maskwork.core.methods.distillation import Distillation

        return Distillation(spec, runs_teacher=not self.teacher_crops)

    def masker(self, grid: Grid, execution: Execution) -> Masker:
        from maskwork.datasets.masks.mae import RandomMasker

        return RandomMasker(grid, self.mask_ratio)


class Contrast(RandomlyMasked):
    """Contrast"""

    views_per_sample: int = setting(2, "the crops of an image that must find each other", ge=2, le=64)
    set_size: int = setting(32, "they are sought among so many samples; a micro-batch holds whole sets", ge=2, le=8192)
    contrast_temperature: float = setting(0.2, "the loss divides the views' cosines by this", ge=0.01, le=10)
    colour_change: float = setting(
        0.4, "how far a view's brightness and contrast, and less so its hue, vary", ge=0, lt=1
    )
    detail_preference: float = setting(
        3.0, "a patch's odds of being kept are this power of its contrast; 0 for equal odds", ge=0, le=20
    )
    block_lr_decay: values.PositiveShare = setting(1.0, "each block's learning rate, as a share of the next one's")
    projector_lr_scale: values.Positive = setting(1.0, "the projector's learning rate, as a multiple of the encoder's")

    stored_as = "contrast"
    adapts = True

    def describe(self, encoder: Architecture) -> dict[str, Any]:
        return {"mask_ratio": self.mask_ratio, "encoder": encoder.with_learned_table()}

    def build(self, spec: ModelSpec) -> Method:
        from maskwork.core.methods import contrast

        return contrast.Contrast(spec, self.set_size, self.contrast_temperature)

    def masker(self, grid: Grid, execution: Execution) -> Masker:
        from maskwork.datasets.masks.detail import DetailMasker
        from maskwork.datasets.several_views import ViewMasker
        from maskwork.datasets.transforms.colours import ColourChanges

        masks = DetailMasker(grid, self.detail_preference)
        return ViewMasker(self.views_per_sample, masks, ColourChanges(self.colour_change))

    def view_count(self) -> int:
        return self.views_per_sample

    def samples_together(self, global_batch: int) -> int:
        return min(self.set_size, global_batch)

    def optimisation(self) -> dict[str, Any]:
        rates = {"layer_decay": self.block_lr_decay, "head_lr_scale": self.projector_lr_scale}
        return {**rates, "without_decay": _TOKENS_AND_POSITIONS}


class Jepa(MethodConfig):
    """I-JEPA and V-JEPA"""

    ema: values.SharePair = setting((0.996, 1.0), "the teacher's momentum at the start and at the end")
    init: Literal["normal", "xavier"] = setting(
        "normal",
        "the papers' deviation of 0.02, or Xavier's; in a narrow model the first lets positions drown the pixels",
    )
    rescale_blocks: bool = setting(False, "start deeper blocks with smaller outputs, as V-JEPA 2 does")

    stored_as = "jepa"
    downstream = "teacher"
    may_collapse = True
    usual_decoder = (384, 12, None)

    def describe(self, encoder: Architecture) -> dict[str, Any]:
        return {"encoder": encoder.replace(class_token=False, registers=0)}

    def build(self, spec: ModelSpec) -> Method:
        from maskwork.core.methods.jepa import JEPA

        return JEPA(spec, self.init, self.rescale_blocks)

    def optimisation(self) -> dict[str, Any]:
        return {"ema": self.ema}


class Ijepa(Jepa):
    """I-JEPA's masks"""

    enc_mask_scale: ShareRange = setting(
        (0.85, 1.0), "a context block's share of the image, before targets are cut out"
    )
    pred_mask_scale: ShareRange = setting((0.15, 0.2), "a target block's share of the image")
    aspect_ratio: values.Range = setting((0.75, 1.5), "a target block's height over its width")
    nenc: Count = setting(1, "context blocks per image")
    npred: Count = setting(4, "target blocks per image")
    min_keep: int = setting(10, "a block has more tokens than this", ge=0)
    allow_overlap: bool = setting(False, "leave target tokens in the context")
    context_budget: Optional[Count] = setting(
        None, "the fixed length of a context; from the mask settings if not given"
    )
    target_budget: Optional[Count] = setting(None, "the fixed length of a target; from the mask settings if not given")

    def masker(self, grid: Grid, execution: Execution) -> Masker:
        from maskwork.datasets.masks.multiblock import MultiBlockMasker

        return MultiBlockMasker(grid, **self.model_dump(exclude=set(Jepa.model_fields)))


class Vjepa(Jepa):
    """V-JEPA's masks"""

    cfgs_mask: values.MaskConfigs = setting(
        [
            MaskConfig(spatial_scale=(0.15, 0.15), aspect_ratio=(0.75, 1.5), num_blocks=8),
            MaskConfig(spatial_scale=(0.7, 0.7), aspect_ratio=(0.75, 1.5), num_blocks=2),
        ],
        "a YAML list of mask configs; by default the short-range and the long-range one",
        min_length=1,
    )

    video = True

    def describe(self, encoder: Architecture) -> dict[str, Any]:
        return {**super().describe(encoder), "mask_configs": len(self.cfgs_mask), "jepa_loss": "l1"}

    def masker(self, grid: Grid, execution: Execution) -> Masker:
        from maskwork.datasets.masks.multiblock3d import MultiBlock3DMasker

        return MultiBlock3DMasker(grid, [dict(mask) for mask in self.cfgs_mask])


class Supervision(MethodConfig, FinetuneSettings, LayoutSettings):
    task = "finetune"
    stored_as = "classifier"

    def describe(self, encoder: Architecture) -> dict[str, Any]:
        pool = "levels" if self.has_masks else self.pool or "mean"
        return {"encoder": encoder.with_learned_table(), "pool": pool}

    def build(self, spec: ModelSpec) -> Method:
        from maskwork.tasks import task_of

        method = task_of(spec).method(spec, self.smoothing)
        method.temperature = self.temperature
        return method

    def optimisation(self) -> dict[str, Any]:
        return {"layer_decay": self.layer_decay, "without_decay": _TOKENS_AND_POSITIONS}


METHODS: dict[str, type[MethodConfig]] = {
    "mae": Mae,
    "ijepa": Ijepa,
    "vjepa": Vjepa,
    "distill": Distill,
    "contrast": Contrast,
    "classifier": Supervision,
}
