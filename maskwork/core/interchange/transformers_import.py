"""Reading transformers' folders. transformers itself is not needed."""

from __future__ import annotations

import logging
from typing import Any, Callable

from maskwork.core.interchange import dinov3, naming, transformers_names
from maskwork.core.interchange.folders import Folder
from maskwork.core.interchange.transformers_names import CLIP, DINOV3, GELU_FORMS, PROBLEM_TYPES, SETTINGS, SIGLIP
from maskwork.core.methods.base import Tensors
from maskwork.core.models.spec import Architecture, ModelSpec, Stack
from maskwork.core.weights.model_file import Weights
from maskwork.errors import UserError
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD

log = logging.getLogger(__name__)

# A config may leave out a setting that has its default value.
_IMAGE_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "image_size": 224,
    "patch_size": 16,
    "qkv_bias": True,
}
_DINOV2_DEFAULTS = {**_IMAGE_DEFAULTS, "layer_norm_eps": 1e-6, "mlp_ratio": 4, "use_swiglu_ffn": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "dinov2": {**_DINOV2_DEFAULTS, "patch_size": 14},
    "dinov2_with_registers": {**_DINOV2_DEFAULTS, "num_register_tokens": 4},
    DINOV3: {
        **_IMAGE_DEFAULTS,
        "hidden_size": 384,
        "num_attention_heads": 6,
        "intermediate_size": 1536,
        "layer_norm_eps": 1e-5,
        "rope_theta": dinov3.BASE,
        "use_gated_mlp": False,
        "num_register_tokens": 0,
    },
    CLIP: {**_IMAGE_DEFAULTS, "patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    SIGLIP: {**_IMAGE_DEFAULTS, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
    "vit": _IMAGE_DEFAULTS,
    "ijepa": _IMAGE_DEFAULTS,
    "beit": {**_IMAGE_DEFAULTS, "use_mean_pooling": True},
    "vit_mae": {
        **_IMAGE_DEFAULTS,
        "decoder_hidden_size": 512,
        "decoder_num_hidden_layers": 8,
        "decoder_num_attention_heads": 16,
        "decoder_intermediate_size": 2048,
        "mask_ratio": 0.75,
        "norm_pix_loss": False,
    },
    "vjepa2": {
        **_IMAGE_DEFAULTS,
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "layer_norm_eps": 1e-6,
        "mlp_ratio": 4.0,
        "crop_size": 256,
        "frames_per_clip": 64,
        "tubelet_size": 2,
    },
}
_WITH_TEXT = {"clip": CLIP, "siglip": SIGLIP}  # whole models, and the kind of their image encoder
_BESIDE_THE_IMAGE_ENCODER = ("text_model.", "text_projection.", "visual_projection.", "logit_scale", "logit_bias")
_BASES = {"vit_mae": "vit", CLIP: "vision_model", SIGLIP: "vision_model"}
_USUAL_PIXELS = {**dict.fromkeys(("vit", "beit", SIGLIP), (0.5, 0.5)), CLIP: tuple(naming.CLIP_PIXELS.values())}


def from_transformers(folder: Folder, config: dict[str, Any], read: Callable[[], Tensors]) -> Weights:
    if (kind := config["model_type"]) in _WITH_TEXT:
        kind = _WITH_TEXT[kind]
        config = {**(config.get("vision_config_dict") or config.get("vision_config") or {}), "model_type": kind}
    if kind not in _DEFAULTS:
        kinds = ", ".join(sorted([*_DEFAULTS, *_WITH_TEXT]))
        raise UserError(f"{folder.name} is a {kind} model. Of transformers' kinds, use one of {kinds}.")
    config = {**_DEFAULTS[kind], **config}
    spec = ModelSpec(method="encoder", encoder=_encoder(folder, config))
    tensors = read()

    base = f"{_BASES.get(kind, kind)}."  # a model with a head holds its encoder under this name
    prefix = base if any(name.startswith(base) for name in tensors) else ""
    if kind == "vit_mae" and any(name.startswith("decoder.") for name in tensors):
        width, depth, heads = (config[f"decoder_{SETTINGS[name]}"] for name in ("width", "depth", "heads"))
        decoder = Stack(width=width, depth=depth, heads=heads, mlp_ratio=config["decoder_intermediate_size"] / width)
        spec = spec.replace(
            method="mae", decoder=decoder, mask_ratio=config["mask_ratio"], norm_pix_loss=config["norm_pix_loss"]
        )
    elif kind in ("vit", "beit") and "classifier.weight" in tensors:  # the other kinds pool in ways that we do not
        classes = naming.class_names(config.get("id2label"), len(tensors["classifier.weight"]))
        target = next((name for name, kind in PROBLEM_TYPES.items() if kind == config.get("problem_type")), "class")
        spec = spec.with_head(classes, "mean" if kind == "beit" and config["use_mean_pooling"] else "cls", target)
    spare: tuple[str, ...] = ("classifier.", "decoder.", "pooler.", f"{prefix}pooler.dense.", f"{prefix}predictor.")
    unused = ("mask_token", *(["register_tokens"] if config.get("num_register_tokens") == 0 else []))
    spare += tuple(f"{prefix}embeddings.{name}" for name in unused)
    if kind in (CLIP, SIGLIP):
        spare += (*_BESIDE_THE_IMAGE_ENCODER, f"{prefix}head.", f"{prefix}embeddings.position_ids")
    weights = naming.to_ours(spec, tensors, transformers_names.naming_of(config, prefix, tensors), folder.name, spare)
    size = config.get("maskwork", {}).get("input_size")
    return naming.at_input_size(weights, size) if size else weights


def _pair(size: Any) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


def _encoder(folder: Folder, config: dict[str, Any]) -> Architecture:
    kind, width = config["model_type"], config["hidden_size"]
    gated = kind == DINOV3 and config["use_gated_mlp"]
    if not (gelu := ({"silu": "erf", "swish": "erf"} if gated else GELU_FORMS).get(config["hidden_act"])):
        raise naming.not_gelu(folder.name, config["hidden_act"])
    fields = {ours: config[theirs] for ours, theirs in SETTINGS.items()}
    channels = config.get(transformers_names.channels_key(kind), 3)
    fields.update(naming.stored_profile(config) or _normalisation(folder, kind, channels))
    fields.update(patch_size=_pair(config["patch_size"])[0], gelu=gelu, pre_norm=kind == CLIP)
    fields.update(class_token=kind not in ("ijepa", "vjepa2", SIGLIP))
    if kind == DINOV3:
        periods = dinov3.periods_of(config["rope_theta"], width // fields["heads"])
        fields.update(positions="rotary_dinov3", rotary_periods=periods, layer_scale=True, gated_mlp=gated)
        fields.update(registers=config["num_register_tokens"])
    if kind.startswith("dinov2"):
        return Architecture(**fields, **_dinov2_fields(folder, config))
    if kind != "vjepa2":
        fields.update(input_size=_pair(config["image_size"]), mlp_ratio=config["intermediate_size"] / width)
        return Architecture(**fields)
    sampling = config.get("maskwork", {"fps": 4.0})
    return Architecture(
        **fields,
        **{name: sampling[name] for name in ("fps", "frame_stride") if name in sampling},
        input_size=(config["crop_size"], config["crop_size"]),
        mlp_ratio=int(width * config["mlp_ratio"]) / width,
        positions="rotary_vjepa2",
        tubelet_size=config["tubelet_size"],
        frames=config["frames_per_clip"],
    )


def _dinov2_fields(folder: Folder, config: dict[str, Any]) -> dict[str, Any]:
    """Its table is for 518 px, and its processor crops to 224."""
    width, gated, table = config["hidden_size"], config["use_swiglu_ffn"], _pair(config["image_size"])
    usual = naming.DINOV2_INPUT if table == naming.DINOV2_TABLE else table
    crop = folder.json("preprocessor_config.json").get("crop_size") or usual
    size = (crop["height"], crop["width"]) if isinstance(crop, dict) else _pair(crop)
    has_registers = config["model_type"] != "dinov2"
    return {
        "input_size": size,
        "table_size": None if size == table else table,
        "resizing": "antialiased" if has_registers else "bicubic",
        "registers": config["num_register_tokens"] if has_registers else 0,
        "mlp_ratio": transformers_names.dinov2_hidden_width(width, config["mlp_ratio"], gated) / width,
        "gated_mlp": gated,
        "layer_scale": True,
    }


def _normalisation(folder: Folder, kind: str, channels: int) -> dict[str, Any]:
    """The mean and spread of pixels from 0 to 1 that have the effect of the folder's processor."""
    processor = folder.json("video_preprocessor_config.json") if kind == "vjepa2" else {}
    processor = processor or folder.json("preprocessor_config.json")
    usual = _USUAL_PIXELS.get(kind, (IMAGENET_MEAN, IMAGENET_STD))
    mean, std = processor.get("image_mean", usual[0]), processor.get("image_std", usual[1])
    if not processor.get("do_normalize", True):
        mean, std = 0.0, 1.0
    elif "image_mean" not in processor:
        log.warning("%s does not say how to normalise pixels, so mean %s and std %s are assumed.", folder.name, *usual)
    top = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    mean, std = ([one / top for one in naming.per_channel(values, channels)] for values in (mean, std))
    return {"mean": mean, "std": std}
