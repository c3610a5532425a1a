"""Reading transformers' folders. transformers itself is not needed."""

from __future__ import annotations

import logging
from typing import Any, Callable

import torch

from maskwork.core.interchange.folders import Folder
from maskwork.core.interchange.naming import class_names, per_channel, stored_profile, to_ours
from maskwork.core.interchange.transformers_names import GELU_FORMS, SETTINGS, vit_naming, vjepa2_naming
from maskwork.core.methods.base import Tensors
from maskwork.core.models.positions import resize_table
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
_DEFAULTS: dict[str, dict[str, Any]] = {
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


def from_transformers(folder: Folder, config: dict[str, Any], read: Callable[[], Tensors]) -> Weights:
    kind = config["model_type"]
    if kind not in _DEFAULTS:
        raise UserError(f"{folder.name} is a {kind} model. Of transformers' kinds, use one of {', '.join(_DEFAULTS)}.")
    config = {**_DEFAULTS[kind], **config}
    spec = ModelSpec(method="encoder", encoder=_encoder(folder, config))
    tensors = read()

    base = "vit." if kind == "vit_mae" else f"{kind}."  # a model with a head holds its encoder under this name
    prefix = base if any(name.startswith(base) for name in tensors) else ""
    averages = kind == "beit" and config["use_mean_pooling"]
    naming = vjepa2_naming(prefix) if kind == "vjepa2" else vit_naming(prefix, kind == "beit", averages, tensors)
    if not config["qkv_bias"]:
        naming = naming._replace(zero=tuple(f"{part}.bias" for part in naming.block["attn.qkv"]))

    if kind == "vit_mae" and any(name.startswith("decoder.") for name in tensors):
        width, depth, heads = (config[f"decoder_{SETTINGS[name]}"] for name in ("width", "depth", "heads"))
        decoder = Stack(width=width, depth=depth, heads=heads, mlp_ratio=config["decoder_intermediate_size"] / width)
        spec = spec.replace(
            method="mae", decoder=decoder, mask_ratio=config["mask_ratio"], norm_pix_loss=config["norm_pix_loss"]
        )
    elif kind in ("vit", "beit") and "classifier.weight" in tensors:  # the other kinds pool in ways that we do not
        classes = class_names(config.get("id2label"), len(tensors["classifier.weight"]))
        spec = spec.replace(method="classifier", classes=classes, pool="mean" if averages else "cls")
    spare = ("classifier.", "decoder.", "pooler.", *(prefix + part for part in ("pooler.dense.", "predictor.")))
    weights = to_ours(spec, tensors, naming, folder.name, (*spare, f"{prefix}embeddings.mask_token"))
    size = config.get("maskwork", {}).get("input_size")
    return _at_input_size(weights, size) if size else weights


def _at_input_size(weights: Weights, size: list[int]) -> Weights:
    """Resize BEiT's square position table to a rectangular input, as BEiT does on every call."""
    old, table = weights.spec.encoder, weights.tensors["encoder.pos_embed"]
    new = old.replace(input_size=size)
    table = torch.cat([table[:, :1], resize_table(table[:, 1:], old.grid, new.grid)], dim=1)
    return weights._replace(
        spec=weights.spec.replace(encoder=new), tensors={**weights.tensors, "encoder.pos_embed": table}
    )


def _pair(size: Any) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


def _encoder(folder: Folder, config: dict[str, Any]) -> Architecture:
    kind, width = config["model_type"], config["hidden_size"]
    if config["hidden_act"] not in GELU_FORMS:
        raise UserError(
            f"{folder.name} has the activation {config['hidden_act']}, and maskwork builds only GELU. "
            "Use other weights."
        )
    fields = {ours: config[theirs] for ours, theirs in SETTINGS.items()}
    channels = config.get("in_chans" if kind == "vjepa2" else "num_channels", 3)
    fields.update(
        stored_profile(config) or _normalisation(folder, kind, channels), gelu=GELU_FORMS[config["hidden_act"]]
    )
    fields.update(patch_size=_pair(config["patch_size"])[0], class_token="jepa" not in kind)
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


def _normalisation(folder: Folder, kind: str, channels: int) -> dict[str, Any]:
    """The mean and spread of pixels from 0 to 1 that have the effect of the folder's processor."""
    processor = folder.json("video_preprocessor_config.json") if kind == "vjepa2" else {}
    processor = processor or folder.json("preprocessor_config.json")
    usual = (0.5, 0.5) if kind in ("vit", "beit") else (IMAGENET_MEAN, IMAGENET_STD)
    mean, std = processor.get("image_mean", usual[0]), processor.get("image_std", usual[1])
    if not processor.get("do_normalize", True):
        mean, std = 0.0, 1.0
    elif "image_mean" not in processor:
        log.warning("%s does not say how to normalise pixels, so mean %s and std %s are assumed.", folder.name, *usual)
    top = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    return {name: [one / top for one in per_channel(value, channels)] for name, value in (("mean", mean), ("std", std))}
