"""The settings of each task, and its whole flat configuration. The table of methods adds theirs."""

from __future__ import annotations

from typing import ClassVar, Literal, Optional, Union

from maskwork.config.schema import training
from maskwork.config.schema.execution import (
    DeviceSettings,
    IpuInference,
    IpuSettings,
    RunSettings,
    StepSettings,
    TorchInference,
    TorchSettings,
)
from maskwork.config.schema.values import (
    Count,
    DataPath,
    Few,
    HeightWidth,
    PositiveShare,
    Settings,
    Share,
    ShareRange,
    Words,
    setting,
)

VALIDATION_SHARE, FALSE_ALARMS = 0.1, 0.05
SPLITS = ("train", "validation", "test", "all")
DEFAULT_ENCODER = "facebook/dinov2-small"
Pool = Literal["levels", "cls", "mean"]


class PretrainSettings(Settings):
    """Pre-training"""

    method: str = setting("mae", "what is predicted: pixels, a teacher's features, or which views show one image")
    init_from: Optional[str] = setting(None, "a MODEL whose weights pre-training continues from")
    decoder_embed_dim: Optional[int] = setting(
        None, "the decoder's width (512), or the predictor's (384)", gt=0, le=2**14
    )
    decoder_depth: Optional[int] = setting(None, "the decoder's blocks (8), or the predictor's (12)", gt=0, le=1000)
    decoder_num_heads: Optional[Count] = setting(None, "the decoder's heads (16), or the predictor's (the encoder's)")
    eval_samples: int = setting(2048, "the most samples of each split that a check of the features uses", ge=2)


class FinetuneSettings(Settings):
    """Fine-tuning"""

    finetune: Optional[str] = setting(None, "the MODEL to start from; from scratch if not given")
    generated_classes: int = setting(8, "the number of classes of generated images", ge=1, le=10**6)
    validation_share: float = setting(
        VALIDATION_SHARE, "the share held out where the data has no validation split", gt=0, lt=1
    )
    pool: Optional[Pool] = setting(
        None, "what the head reads; by default what a fitted head does, or else the mean patch"
    )
    fit_head: bool = setting(False, "start from a head that is fitted to the frozen encoder's features, as by `fit`")
    drop_path: float = setting(0.1, "the chance that the last block skips a branch", ge=0, lt=1)
    layer_decay: PositiveShare = setting(0.65, "each layer's learning rate, as a share of the next one's")
    smoothing: float = setting(0.1, "label smoothing", ge=0, lt=1)
    temperature: float = setting(
        1.0, "with one class for each sample, the loss divides the logits by this", ge=0.1, le=100
    )
    balance: bool = setting(False, "draw every class equally often, and give those with few samples a margin")
    best_by: str = setting("auto", "the metric that chooses best.safetensors; auto is the usual one of the target")


class AugmentSettings(Settings):
    """Augmentation"""

    shrink: float = setting(
        0.3, "each side shrinks by up to this share, and the image takes a random place; nothing is cut off", ge=0, lt=1
    )
    aa: Optional[str] = setting("rand-m9-mstd0.5-inc1", "timm's RandAugment, AutoAugment or AugMix policy, or none")
    color_jitter: Optional[Share] = setting(None, "how far brightness, contrast and saturation may change")
    reprob: Share = setting(0.25, "the chance of erasing")
    remode: Literal["pixel", "rand", "const"] = setting("pixel", "erase with noise, a random colour or the mean colour")
    recount: Few = setting(1, "erased regions")
    mixup: float = setting(0.0, "mixup's alpha; 0 for none", ge=0)
    cutmix: float = setting(0.0, "cutmix's alpha; 0 for none", ge=0)
    cutmix_minmax: Optional[ShareRange] = setting(None, "the range of a cutmix box's sides, in place of alpha")
    mixup_prob: Share = setting(1.0, "the chance of mixing at all")
    mixup_switch_prob: Share = setting(0.5, "the chance of cutmix, when both are on")
    mixup_mode: Literal["batch", "pair", "elem"] = setting("batch", "draw the mix once per step, pair or sample")

    @property
    def has_mixup_or_cutmix(self) -> bool:
        return bool(self.mixup or self.cutmix or self.cutmix_minmax)

    @property
    def mixes(self) -> bool:
        return self.has_mixup_or_cutmix and self.mixup_prob > 0


class ExecutionConfig(training.FileSettings, DeviceSettings, StepSettings, TorchSettings, IpuSettings):
    """What a back end needs to run a model."""


class InferenceSettings(training.BandSettings, training.FileSettings, DeviceSettings, TorchInference, IpuInference):
    """Video"""

    num_clips: Few = setting(1, "clips per video, whose outputs are averaged")


class EvaluateConfig(training.SourceSettings, InferenceSettings):
    """The settings of every command that runs a frozen model, and the data to run it on."""


class FitSettings(Settings):
    """Fitting a head"""

    output: Optional[str] = setting(None, "the run folder; a new one under runs/ if not given")
    unlabelled: DataPath = setting(None, "images without labels; a copy of the encoder is adapted to them first")
    max_steps: Optional[Count] = setting(None, "the steps of that; by default some minutes' worth")
    input_size: Optional[HeightWidth] = setting(
        None,
        "one side, or height and width; by default the data's usual shape, with as many patches as the model's own",
    )
    folds: Optional[int] = setting(
        None,
        "the folds of the cross-validation; by default 10, or 3 for masks; with many labels, a held-out fifth",
        ge=2,
        le=100,
    )
    pool: Pool = setting(
        "levels", "what the head reads: statistics of four blocks, or the last one's class token or mean patch"
    )
    balance: bool = setting(True, "let every class count the same, however many samples it has")
    min_recall: Optional[float] = setting(
        None, "set the threshold so that this share of the positive samples is found, such as 0.95", gt=0, lt=1
    )
    positive: Optional[Words] = setting(
        None, "the classes that must not be missed; by default every label, or all classes but one such as good"
    )
    false_alarms: Optional[float] = setting(
        None, f"with --target anomaly: the share of good samples to flag; {FALSE_ALARMS} if not given", gt=0, lt=1
    )
    against_start: bool = setting(False, "also score the weights that MODEL's own run began with, on the same folds")
    frames: Optional[Few] = setting(
        None, "read videos, and give an image encoder so many frames of each; 4 if not given"
    )
    seed: int = setting(0, "decides the folds, and the course of adapting", ge=0, lt=2**32)


class FitConfig(FitSettings, training.PixelSettings, EvaluateConfig):
    task: Literal["fit"] = "fit"
    encoder: str = setting(DEFAULT_ENCODER, "the MODEL whose features the head reads")
    method: ClassVar[str] = "classifier"


class TrainConfig(training.LearningSettings, RunSettings, training.SourceSettings, ExecutionConfig):
    """What both tasks have."""


class PretrainConfig(PretrainSettings, TrainConfig):
    task: Literal["pretrain"] = "pretrain"


class FinetuneConfig(FinetuneSettings, AugmentSettings, TrainConfig):
    task: Literal["finetune"] = "finetune"
    method: ClassVar[str] = "classifier"


Config = Union[PretrainConfig, FinetuneConfig]
RunConfig = Union[PretrainConfig, FinetuneConfig, FitConfig]  # in a run's folder

STARTING_WEIGHTS = {"pretrain": "init_from", "finetune": "finetune"}  # the setting that names them

# A crop may cut off what a label is about, and a flip may exchange two classes.
UNCUT = {"eval_view": "whole", "crop_scale": (1.0, 1.0), "crop_ratio": (1.0, 1.0), "hflip": 0.0}

# Where a task's default differs from that of the shared setting.
TASK_DEFAULTS: dict[str, dict[str, object]] = {
    "pretrain": {"betas": (0.9, 0.95)},
    "finetune": {**UNCUT, "min_lr": 1e-6},
    "fit": {"generated_length": 200, "precision": "fastest"},
}
