"""Writing transformers' folders: each of our models goes to the class that computes the same function."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
import torch

from maskwork.core.interchange import dinov3, naming, transformers_names
from maskwork.core.interchange.naming import Exported
from maskwork.core.interchange.transformers_names import DINOV3, GELU_FORMS, PROBLEM_TYPES, SETTINGS
from maskwork.core.methods.base import Tensors
from maskwork.core.models.positions import resize_table
from maskwork.core.models.spec import Architecture, Resizing
from maskwork.core.weights.model_file import Weights
from maskwork.errors import UserError

log = logging.getLogger(__name__)

_BICUBIC = 3  # Pillow's number for it
_PLAIN_BEIT = {
    "use_absolute_position_embeddings": True,
    "use_relative_position_bias": False,
    "use_shared_relative_position_bias": False,
    "layer_scale_init_value": 0.0,
    "drop_path_rate": 0.0,
    "use_mean_pooling": True,
}


def to_transformers(weights: Weights) -> Exported:
    spec, encoder = weights.spec, weights.spec.encoder
    if encoder.rotary_periods:
        return _to_dinov3(weights._replace(tensors={**naming.neutral_layer_scales(encoder), **weights.tensors}))
    if encoder.video or encoder.rotary:
        return _to_vjepa2(weights)
    if encoder.pre_norm:
        raise UserError(f"{weights.origin} has CLIP's norm before its first block. Use --format timm or --format onnx.")
    is_like_dinov2 = encoder.layer_scale or encoder.registers or encoder.gated_mlp
    if is_like_dinov2 and encoder.class_token and spec.method != "classifier":
        return _to_dinov2(weights._replace(tensors={**naming.neutral_layer_scales(encoder), **weights.tensors}))
    if encoder.registers or encoder.gated_mlp:
        raise UserError(
            f"{weights.origin} has registers or a gated MLP, which transformers has only in DINOv2's encoder, with its "
            "class token and no head. Use --format timm."
        )
    weights = weights._replace(tensors=_without_layer_scale(naming.at_input_size(weights).tensors))
    config: dict[str, Any] = {
        "intermediate_size": round(encoder.width * encoder.mlp_ratio),
        "image_size": encoder.input_size[0] if _is_square(encoder) else encoder.input_size,
    }
    if spec.method != "classifier":
        kind, model_class = ("vit", "ViTModel") if encoder.class_token else ("ijepa", "IJepaModel")
        return _folder(weights, kind, model_class, config)
    if not encoder.class_token:
        raise UserError(
            f"{weights.origin} averages its patches before the last norm and has no class token, and transformers "
            "has no such classifier. Use --format timm."
        )
    config.update(id2label=dict(enumerate(spec.outputs)), label2id={name: i for i, name in enumerate(spec.outputs)})
    if spec.target in PROBLEM_TYPES:
        config["problem_type"] = PROBLEM_TYPES[spec.target]
    if spec.pool == "cls":
        return _folder(weights, "vit", "ViTForImageClassification", config)
    config.update(_PLAIN_BEIT, image_size=max(encoder.input_size))
    weights = weights._replace(spec=spec.replace(encoder=encoder.replace(table_size=None)))
    return _with_a_square_table(weights, "beit", "BeitForImageClassification", config, "bicubic")


def _folder(weights: Weights, kind: str, model_class: str, settings: dict[str, Any], **notes: Any) -> Exported:
    """`settings` are those of that kind alone."""
    encoder = weights.spec.encoder
    config = {
        "model_type": kind,
        "architectures": [model_class],
        **{theirs: getattr(encoder, ours) for ours, theirs in SETTINGS.items()},
        "hidden_act": next(name for name, form in GELU_FORMS.items() if form == encoder.gelu),
        "qkv_bias": True,
        transformers_names.channels_key(kind): encoder.channels,
        **settings,
        **naming.own_notes(encoder, **notes),
    }
    # ViT's own processor squeezes the whole image into the input. BiT's resizes and then crops, as we do.
    file, processor = "preprocessor_config.json", {"image_processor_type": "BitImageProcessor"}
    if encoder.video:
        file, processor = "video_preprocessor_config.json", {"video_processor_type": "VJEPA2VideoProcessor"}
    names = transformers_names.naming_of(config, f"{kind}." if weights.spec.outputs else "")
    arguments = ", add_pooling_layer=False" if model_class in ("ViTModel", "IJepaModel") else ""
    files = {"config.json": config, file: {**processor, **_processor(encoder)}}
    load = f'transformers.{model_class}.from_pretrained("{{folder}}"{arguments})'
    return Exported(naming.to_theirs(weights.tensors, names), files, model_class, load)


def _without_layer_scale(tensors: Tensors) -> Tensors:
    """A branch's last layer takes the scale in."""
    plain = dict(tensors)
    for name in (name for name in tensors if name.endswith(".gamma")):
        scale, layer = plain.pop(name), name.replace("ls1.gamma", "attn.proj").replace("ls2.gamma", "mlp.fc2")
        plain[f"{layer}.weight"] = plain[f"{layer}.weight"] * scale[:, None]
        plain[f"{layer}.bias"] = plain[f"{layer}.bias"] * scale
    return plain


def _to_dinov2(weights: Weights) -> Exported:
    encoder = weights.spec.encoder
    hidden, gated = round(encoder.width * encoder.mlp_ratio), encoder.gated_mlp
    ratios = (n for n in range(1, 97) if transformers_names.dinov2_hidden_width(encoder.width, n, gated) == hidden)
    if (ratio := next(ratios, None)) is None:
        raise UserError(f"transformers' DINOv2 cannot have an MLP of {hidden} at this width. Use --format timm.")
    resizing: Resizing = "antialiased" if encoder.registers else "bicubic"
    if encoder.resizing != resizing or encoder.table_grid[0] != encoder.table_grid[1]:
        log.warning(
            "transformers' DINOv2 resizes positions in another way than this model, so the export gives the model's "
            "outputs only for inputs of %dx%d.",
            *encoder.input_size,
        )
        weights = naming.at_input_size(weights)
    side = max(weights.spec.encoder.table_size or encoder.input_size)
    kind, model_class = "dinov2", "Dinov2Model"
    config = {"mlp_ratio": ratio, "use_swiglu_ffn": gated, "image_size": side}
    if encoder.registers:
        kind, model_class = "dinov2_with_registers", "Dinov2WithRegistersModel"
        config["num_register_tokens"] = encoder.registers
    exported = _with_a_square_table(weights, kind, model_class, config, resizing)
    exported.tensors["embeddings.mask_token"] = torch.zeros(1, encoder.width)
    return exported


def _to_dinov3(weights: Weights) -> Exported:
    encoder, periods = weights.spec.encoder, weights.spec.encoder.rotary_periods
    base = round(periods[1] ** len(periods), 6) if periods[1:] else dinov3.BASE
    obstacles = {
        "takes video": encoder.video,
        "has a head": weights.spec.method == "classifier",
        "has no class token": not encoder.class_token,
        "has rounded periods, as Meta's files do": not np.allclose(periods, dinov3.periods_of(base, 4 * len(periods))),
    }
    _refuse(weights, obstacles, "DINOv3 is an image encoder with a class token and exact rotary periods")
    config = {
        "intermediate_size": round(encoder.width * encoder.mlp_ratio),
        "image_size": encoder.input_size[0] if _is_square(encoder) else encoder.input_size,
        "rope_theta": base,
        "key_bias": True,  # which training moves from zero
        "num_register_tokens": encoder.registers,
        "use_gated_mlp": encoder.gated_mlp,
        **({"hidden_act": "silu"} if encoder.gated_mlp else {}),
    }
    exported = _folder(weights, DINOV3, "DINOv3ViTModel", config)
    exported.tensors["embeddings.mask_token"] = torch.zeros(1, 1, encoder.width)
    exported.tensors.setdefault("embeddings.register_tokens", torch.zeros(1, 0, encoder.width))
    return exported


def _refuse(weights: Weights, obstacles: dict[str, bool], what_it_is: str) -> None:
    if found := " and ".join(what for what, is_so in obstacles.items() if is_so):
        raise UserError(f"transformers' {what_it_is}, and {weights.origin} {found}. Use --format onnx.")


def _to_vjepa2(weights: Weights) -> Exported:
    encoder = weights.spec.encoder
    obstacles = {
        "takes still images": not encoder.video,
        "is a classifier": weights.spec.method == "classifier",
        f"has {encoder.positions} positions": encoder.positions != "rotary_vjepa2",
        "has frames that are not square": not _is_square(encoder),
    }
    _refuse(weights, obstacles, "V-JEPA 2 is a video encoder with square frames and rotary_vjepa2 positions")
    config = {
        "mlp_ratio": naming.floor_safe_ratio(encoder.width, encoder.mlp_ratio),
        "crop_size": encoder.input_size[0],
        "frames_per_clip": encoder.frames,
        "tubelet_size": encoder.tubelet_size,
        "pred_num_hidden_layers": 0,
    }
    log.info("The export has no predictor, so call the model with skip_predictor=True.")
    return _folder(weights, "vjepa2", "VJEPA2Model", config, fps=encoder.fps, frame_stride=encoder.frame_stride)


def _is_square(encoder: Architecture) -> bool:
    return encoder.input_size[0] == encoder.input_size[1]


def _with_a_square_table(weights: Weights, kind: str, name: str, settings: dict[str, Any], how: Resizing) -> Exported:
    """BEiT and DINOv2 hold a square table and resize it to the input. They get one that resizes to ours."""
    encoder, table = weights.spec.encoder, weights.tensors["encoder.pos_embed"]
    if (side := max(encoder.table_grid)) == min(encoder.table_grid):
        return _folder(weights, kind, name, settings)
    resizing = (resize_table(torch.eye(side, dtype=torch.float64)[None], (side,), (n,), how)[0] for n in encoder.grid)
    rows, columns = map(torch.linalg.pinv, resizing)
    square = torch.einsum("ir,jc,rcd->ijd", rows, columns, table[0, 1:].double().unflatten(0, encoder.grid))
    tensors = {**weights.tensors, "encoder.pos_embed": torch.cat([table[:, :1], square.float().flatten(0, 1)[None]], 1)}
    return _folder(weights._replace(tensors=tensors), kind, name, settings, input_size=encoder.input_size)


def _processor(encoder: Architecture) -> dict[str, Any]:
    height, width = encoder.resized_size
    stretches = encoder.eval_view == "whole" or not _is_square(encoder)
    if stretches and encoder.eval_view != "whole":
        log.warning("transformers stretches an image of other proportions to %dx%d, where we crop it.", height, width)
    mean, std = naming.normalisation(encoder)
    return {
        "do_convert_rgb": encoder.channels == 3 and encoder.profile.is_photographic,
        "do_resize": True,
        "size": {"height": height, "width": width} if stretches else {"shortest_edge": height},
        "resample": _BICUBIC,
        "do_center_crop": True,
        "crop_size": dict(zip(("height", "width"), encoder.input_size)),
        "do_rescale": not encoder.pixel_range,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": mean,
        "image_std": std,
    }
