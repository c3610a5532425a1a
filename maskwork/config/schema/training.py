"""Settings that pre-training and fine-tuning share: data, model, schedule and batch shapes."""

from __future__ import annotations

from typing import Literal, Optional, Union

from maskwork.config.schema import values
from maskwork.config.schema.values import Count, Positive, Settings, Share, setting
from maskwork.geometry import Glass
from maskwork.pixels import MAX_BANDS


class LayoutSettings(Settings):
    """Lists, tables and splits"""

    path_column: Optional[str] = setting(None, "the column of paths or images, by its heading or its number from 1")
    label_column: Optional[str] = setting(None, "the column of labels; in shards, a member's ending or a JSON key")
    split_column: Optional[str] = setting(None, "the column of splits")
    group_column: Optional[str] = setting(None, "the column of the patient, slide or part; each stays on one side")
    group_pattern: values.Pattern = setting(
        None, "the same by a regular expression, whose first capture in a path it is"
    )
    image_root: Optional[str] = setting(
        None, "where a list's files lie; an id without an ending is matched by its stem"
    )
    find_splits: bool = setting(True, "take folders, files and columns with names such as train and test for splits")
    find_links: bool = setting(
        True, "keep copies, and samples that a column, folder or name puts in one group, on one side of every split"
    )
    target: Optional[str] = setting(
        None,
        "what the labels are: class, labels (several, as in cat|wet), number, mask or anomaly. By default class",
    )
    good_label: Optional[values.Words] = setting(
        None, "with --target anomaly: the labels of good samples, or all; by default good, normal or ok"
    )
    uncertain: Optional[Literal["positive", "negative", "ignore"]] = setting(
        None, "what -1 or NA means in a column of 0 and 1"
    )
    missing_values: Optional[values.Words] = setting(
        None, "the cells that mean no label, besides empty ones; by default NA, NaN, null, -1 and the like"
    )
    empty_labels: Optional[Literal["skip", "none"]] = setting(
        None, "with --target labels: whether a row with empty cells is left out, or has none of the labels"
    )
    spellings: Optional[Literal["merge", "keep"]] = setting(
        None, "whether labels that differ only in case or spacing are one class; by default yes, but for a and A"
    )
    decimal_mark: Optional[Literal["point", "comma", "both"]] = setting(
        None, "in a column of numbers, where the other mark separates thousands; by default judged from the list"
    )
    outliers: Optional[Literal["skip", "keep"]] = setting(
        None, "whether numbers far from all others, such as -999, are taken as unknown, or are true values"
    )
    mask_files: Literal["auto", "skip", "keep"] = setting(
        "auto", "masks among the images: auto refuses them where classes are learned; keep takes them for samples"
    )
    mask_column: Optional[str] = setting(None, "with --target mask: the column of masks, or how their names end")
    mask_root: Optional[str] = setting(None, "the folder of the masks, if it is not beside that of the images")
    ignore_value: values.MaskValue = setting(
        None, "the value, colour or classes of a mask's pixels that have no label, such as 255 or '#e0e0c0'; or nothing"
    )
    mask_threshold: Union[Literal["nothing"], float, None] = setting(
        None, "read a mask's values from this one up as one class, and the others as its background; or nothing"
    )
    missing_masks: Optional[Literal["skip", "empty"]] = setting(
        None, "whether an image without a mask is left out, or shows only the class 0"
    )
    fill_boxes: bool = setting(False, "take the boxes among annotations for masks of that shape")

    @property
    def has_masks(self) -> bool:
        return self.target == "mask"

    @property
    def target_name(self) -> str:
        return self.target or "class"


class BandSettings(Settings):
    """What the model sees"""

    eval_view: Optional[Literal["centre", "whole"]] = setting(
        None, "whether evaluation crops the centre or stretches the whole image; a stored model has its own"
    )
    tile: Optional[int] = setting(
        None,
        "work on tiles of so many pixels a side, at the images' own resolution unless input_size differs; 0 for none",
        ge=0,
        le=8192,
    )
    level: Optional[int] = setting(
        None, "take the tiles from this level of a slide or pyramid, where 0 is the full resolution", ge=0
    )
    glass: Optional[Glass] = setting(
        None, "whether tiles of empty glass are skipped; auto does that only in files that are marked as slides"
    )
    bands: Optional[values.Bands] = setting(None, "which of the files' bands to take, in this order, counted from 0")
    pixel_range: Optional[values.PixelRanges] = setting(
        None, "LOW HIGH, the values that become 0 and 255, for all channels or for each; auto measures them"
    )


class PixelSettings(BandSettings):
    """Channels"""

    in_chans: Optional[int] = setting(
        None, "the model's channels; by default the files' bands, or 3 for grey", gt=0, le=MAX_BANDS
    )
    mean: Optional[values.Means] = setting(
        None, "each channel's, from 0 to 1; measured unless the data is 8-bit colour or grey"
    )
    std: Optional[values.Spreads] = setting(None, "each channel's standard deviation, likewise")


class CacheSettings(Settings):
    """Cache"""

    cache_dir: Optional[str] = setting(
        None, "where file indexes, features and executables are kept; ~/.cache/maskwork if not given"
    )
    cache_size: float = setting(
        16.0, "the GiB of features that are kept there; those used longest ago go first", ge=0, le=1e9
    )


class FileSettings(LayoutSettings, CacheSettings):
    """Files"""

    max_bad_share: Share = setting(0.1, "stop when more than this share of the files is unreadable")


class SourceSettings(FileSettings):
    """Data"""

    data_path: values.DataPath = setting(
        None, "a folder of images or videos, a list, a zip file, shards, Parquet or a pack; A,B joins folders and lists"
    )
    generated_data: bool = setting(False, "use data that the host generates, with labels that can be learned")
    generated_length: int = setting(1_000_000, "generated samples in an epoch", gt=0, le=10**8)


class SampleSettings(Settings):
    """Samples"""

    synthetic_data: bool = setting(False, "measure throughput without loading: no data is needed and nothing is saved")
    memory_cache: bool = setting(False, "keep a small data set's decoded images in memory")
    crop_scale: values.ShareRange = setting((0.2, 1.0), "the random crop's area, as a share of the image")
    crop_ratio: values.AspectRange = setting((3 / 4, 4 / 3), "the random crop's aspect ratio, relative to the input's")
    hflip: Share = setting(0.5, "the chance of a horizontal flip")
    vflip: Share = setting(0.0, "the chance of a vertical flip, for images that have no up")
    rot90: Share = setting(0.0, "the chance of a quarter turn, likewise")


class ModelSettings(Settings):
    """Encoder"""

    model: str = setting(
        "vit_base_patch16", "[mae_]vit_SIZE_patchN, where SIZE is mini, tiny, small, base, large, huge or giant"
    )
    input_size: Optional[values.HeightWidth] = setting(
        None, "one side, or height and width; by default that of the starting weights, or 224 (64 for mini)"
    )
    patch_size: Optional[Count] = setting(None, "overrides the model's patch size")
    embed_dim: Optional[int] = setting(None, "overrides the model's width", gt=0, le=2**14)
    depth: Optional[int] = setting(None, "overrides the model's number of blocks", gt=0, le=1000)
    num_heads: Optional[Count] = setting(None, "overrides the model's number of heads")
    mlp_ratio: Optional[float] = setting(None, "overrides the model's MLP ratio", ge=1, le=64)
    gelu_type: Literal["erf", "tanh", "quick"] = setting("erf", "the form of GELU; it is stored with the weights")


class VideoSettings(Settings):
    """Video"""

    frames: values.Counts = setting([], "clip lengths, or view counts; each step takes one. Empty for still images")
    tubelet_size: Count = setting(2, "frames in one token")
    frame_stride: Count = setting(
        4, "a clip spans this many times --frames, and its frames are spread evenly over that"
    )
    fps: Optional[float] = setting(
        None, "take about this many frames a second instead, by their timestamps", ge=1e-3, le=1e4
    )
    num_clips: values.Few = setting(1, "clips per video, each from its own part of it")
    rotary: bool = setting(False, "3D rotary attention in place of a position table")


class ScheduleSettings(Settings):
    """Length and optimiser"""

    seed: int = setting(0, "decides the starting weights, the order, the crops and the masks", ge=0, lt=2**32)
    epochs: Count = setting(100, "passes over the data")
    max_steps: Optional[int] = setting(None, "the length in steps, in place of epochs; warm-up keeps its share", ge=0)
    global_batch_size: Optional[Count] = setting(None, "samples per step, over all replicas")
    optimizer: Literal["adamw", "muon"] = setting(
        "adamw", "muon takes the blocks' matrices and leaves the rest to AdamW; not on an IPU"
    )
    blr: Positive = setting(1e-3, "the peak learning rate for a global batch of 256; it is scaled in proportion")
    lr: Optional[float] = setting(None, "the peak learning rate itself, in place of blr", ge=0)
    start_lr: float = setting(0.0, "the learning rate that warm-up starts from", ge=0)
    min_lr: float = setting(0.0, "the learning rate at the end", ge=0)
    warmup_epochs: float = setting(5.0, "epochs of linear warm-up", ge=0)
    lr_decay: Literal["cosine", "linear", "none"] = setting("cosine", "how the learning rate falls after warm-up")
    schedule_stretch: float = setting(1.0, "lay the schedules out over this many times the run's length", ge=1)
    weight_decay: float = setting(0.05, "the weights' decay; 1-D parameters have none", ge=0)
    final_weight_decay: Optional[float] = setting(None, "the decay moves to this along a cosine", ge=0)
    betas: values.Betas = setting((0.9, 0.999), "AdamW's two averaging factors")
    clip_grad: Optional[Positive] = setting(None, "the limit on the gradient's norm")
    clip_in_warmup: bool = setting(True, "apply that limit during warm-up too; an IPU always does")


class ShapeSettings(Settings):
    """Order and batch shapes"""

    sampler: Literal["fixed", "multiscale", "views", "rising"] = setting("fixed", "how the shape changes between steps")
    shape_steps: Count = setting(1, "steps for which a shape is held; make it long on an IPU")
    num_repeats: values.Few = setting(1, "use each sample this many times in a row, with different crops")
    truncated_repeat_aug_sampler: bool = setting(False, "cut an epoch with repeats back to the data's length")
    start_shuffling_from_epoch: int = setting(0, "earlier epochs keep the data's order", ge=0)


class MultiScaleSettings(Settings):
    """With --sampler multiscale"""

    min_crop_size: values.HeightWidth = setting((160, 160), "the smallest input")
    max_crop_size: values.HeightWidth = setting((320, 320), "the largest input")
    max_n_scales: int = setting(5, "sizes across that range", gt=0, le=1000)
    check_scale: Count = setting(32, "every side is a multiple of this")
    batch_multiple: Count = setting(8, "every global batch is a multiple of this, so that it can be split")
    scale_inc: bool = setting(False, "grow the range during the run")
    ep_intervals: values.Counts = setting([40], "the epochs at which it grows")
    min_scale_inc_factor: float = setting(1.0, "the share by which the smallest size grows", ge=0)
    max_scale_inc_factor: float = setting(1.0, "the share by which the largest size grows", ge=0)


class ViewSettings(Settings):
    """With --sampler views"""

    resolutions: values.Resolutions = setting(
        [], "one HEIGHTxWIDTH per aspect ratio; each step takes one, and one of --frames"
    )
    ratio_weights: Optional[values.Positives] = setting(
        None, "their odds; by default the first half has twice the rest's"
    )


class RisingSettings(Settings):
    """With --sampler rising"""

    rising_scales: values.Shares = setting(
        [0.5, 0.75], "shares of input_size for equal parts of the run; it ends at full size"
    )


class SamplerSettings(ShapeSettings, MultiScaleSettings, ViewSettings, RisingSettings):
    """All that decides the shape of a step."""


class LearningSettings(ScheduleSettings, ModelSettings, PixelSettings, SampleSettings, VideoSettings, SamplerSettings):
    """All that decides what is learned."""
