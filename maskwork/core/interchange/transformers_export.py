"""Writing transformers' folders: each of our models goes to the class that computes the same function."""

from __future__ import annotations

import logging
from typing import Any

import torch

from maskwork.core.interchange.naming import (
    Exported,
    at_input_size,
    floor_safe_ratio,
    neutral_layer_scales,
    normalisation,
    own_notes,
    to_theirs,
)
from maskwork.core.interchange.transformers_names import (
    GELU_FORMS,
    PROBLEM_TYPES,
    SETTINGS,
    dinov2_hidden_width,
    dinov2_naming,
    vit_naming,
    vjepa2_naming,
)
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
    if encoder.video or encoder.rotary:
        return _to_vjepa2(weights)
    is_like_dinov2 = encoder.layer_scale or encoder.registers or encoder.gated_mlp
    if is_like_dinov2 and encoder.class_token and spec.method != "classifier":
        return _to_dinov2(weights._replace(tensors={**neutral_layer_scales(encoder), **weights.tensors}))
    if encoder.registers or encoder.gated_mlp:
        raise UserError(
            f"{weights.origin} has registers or a gated MLP, which transformers has only in DINOv2's encoder, with its "
            "class token and no head. Use --format timm."
        )
    tensors = _without_layer_scale(at_input_size(weights).tensors)
    config = {
        **_common_settings(encoder),
        "intermediate_size": round(encoder.width * encoder.mlp_ratio),
        "image_size": encoder.input_size[0] if _is_square(encoder) else encoder.input_size,
        **({"num_channels": encoder.channels} if encoder.channels != 3 else {}),
        **own_notes(encoder),
    }
    arguments = ""
    if spec.method != "classifier":
        kind, model_class = ("vit", "ViTModel") if encoder.class_token else ("ijepa", "IJepaModel")
        naming, arguments = vit_naming(""), ", add_pooling_layer=False"
    elif not encoder.class_token:
        raise UserError(
            f"{weights.origin} averages its patches before the last norm and has no class token, and transformers "
            "has no such classifier. Use --format timm."
        )
    elif spec.pool == "cls":
        kind, model_class, naming = "vit", "ViTForImageClassification", vit_naming("vit.")
    else:
        kind, model_class = "beit", "BeitForImageClassification"
        naming = vit_naming("beit.", beit=True, norm_in_pooler=True)
        config.update(_PLAIN_BEIT)
        if not _is_square(encoder):
            tensors["encoder.pos_embed"] = _square_table(tensors["encoder.pos_embed"], encoder.replace(table_size=None))
            config.update(image_size=max(encoder.input_size), **own_notes(encoder, input_size=encoder.input_size))
    if spec.outputs:
        config.update(id2label=dict(enumerate(spec.outputs)), label2id={name: i for i, name in enumerate(spec.outputs)})
    if spec.target in PROBLEM_TYPES:
        config["problem_type"] = PROBLEM_TYPES[spec.target]
    return _folder(to_theirs(tensors, naming), kind, model_class, config, encoder, arguments)


def _folder(
    tensors: Tensors, kind: str, model_class: str, config: dict[str, Any], encoder: Architecture, arguments: str = ""
) -> Exported:
    # ViT's own processor squeezes the whole picture into the input. BiT's resizes and then crops, as we do.
    processor = {"image_processor_type": "BitImageProcessor", **_processor(encoder)}
    return Exported(
        tensors,
        {
            "config.json": {"model_type": kind, "architectures": [model_class], **config},
            "preprocessor_config.json": processor,
        },
        model_class,
        f'transformers.{model_class}.from_pretrained("{{folder}}"{arguments})',
    )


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
    ratio = next((n for n in range(1, 97) if dinov2_hidden_width(encoder.width, n, gated) == hidden), None)
    if ratio is None:
        raise UserError(f"transformers' DINOv2 cannot have an MLP of {hidden} at this width. Use --format timm.")
    kind, model_class = (
        ("dinov2_with_registers", "Dinov2WithRegistersModel") if encoder.registers else ("dinov2", "Dinov2Model")
    )
    resizing: Resizing = "antialiased" if encoder.registers else "bicubic"
    notes: dict[str, Any] = {}
    if encoder.resizing != resizing or encoder.table_grid[0] != encoder.table_grid[1]:
        log.warning(
            "transformers' DINOv2 resizes positions in another way than this model, so the export gives the model's "
            "outputs only for inputs of %dx%d.",
            *encoder.input_size,
        )
        weights = at_input_size(weights)
        encoder, notes = weights.spec.encoder, {} if _is_square(encoder) else {"input_size": encoder.input_size}
    tensors = {
        **weights.tensors,
        "encoder.pos_embed": _square_table(weights.tensors["encoder.pos_embed"], encoder, resizing),
    }
    config = {
        **_common_settings(encoder),
        "mlp_ratio": ratio,
        "use_swiglu_ffn": gated,
        "image_size": max(encoder.table_size or encoder.input_size),
        "num_channels": encoder.channels,
        **({"num_register_tokens": encoder.registers} if encoder.registers else {}),
        **own_notes(encoder, **notes),
    }
    theirs = {**to_theirs(tensors, dinov2_naming("", gated)), "embeddings.mask_token": torch.zeros(1, encoder.width)}
    return _folder(theirs, kind, model_class, config, encoder)


def _to_vjepa2(weights: Weights) -> Exported:
    encoder = weights.spec.encoder
    obstacles = {
        "takes still images": not encoder.video,
        "is a classifier": weights.spec.method == "classifier",
        f"has {encoder.positions} positions": encoder.positions != "rotary_vjepa2",
        "has frames that are not square": not _is_square(encoder),
    }
    if any(obstacles.values()):
        raise UserError(
            "transformers' V-JEPA 2 is a video encoder with square frames and rotary_vjepa2 positions, and "
            f"{weights.origin} {' and '.join(what for what, found in obstacles.items() if found)}. "
            "Use it through maskwork.load_encoder or maskwork predict."
        )
    config = {
        "model_type": "vjepa2",
        "architectures": ["VJEPA2Model"],
        **_common_settings(encoder),
        "mlp_ratio": floor_safe_ratio(encoder.width, encoder.mlp_ratio),
        "crop_size": encoder.input_size[0],
        "frames_per_clip": encoder.frames,
        "tubelet_size": encoder.tubelet_size,
        "pred_num_hidden_layers": 0,
        **({"in_chans": encoder.channels} if encoder.channels != 3 else {}),
        **own_notes(encoder, fps=encoder.fps, frame_stride=encoder.frame_stride),
    }
    log.info("The export has no predictor, so call the model with skip_predictor=True.")
    processor = {"video_processor_type": "VJEPA2VideoProcessor", **_processor(encoder)}
    return Exported(
        to_theirs(dict(weights.tensors), vjepa2_naming("")),
        {"config.json": config, "video_preprocessor_config.json": processor},
        "VJEPA2Model",
        'transformers.VJEPA2Model.from_pretrained("{folder}")',
    )


def _is_square(encoder: Architecture) -> bool:
    return encoder.input_size[0] == encoder.input_size[1]


def _common_settings(encoder: Architecture) -> dict[str, Any]:
    return {
        **{theirs: getattr(encoder, ours) for ours, theirs in SETTINGS.items()},
        "hidden_act": next(name for name, form in GELU_FORMS.items() if form == encoder.gelu),
        "qkv_bias": True,
    }


def _square_table(table: torch.Tensor, encoder: Architecture, how: Resizing = "bicubic") -> torch.Tensor:
    """BEiT and DINOv2 hold a square table and resize it to the input. This is one that resizes to `table`."""
    side = max(encoder.table_grid)
    if side == min(encoder.table_grid):
        return table
    resizing = (resize_table(torch.eye(side, dtype=torch.float64)[None], (side,), (n,), how)[0] for n in encoder.grid)
    rows, columns = map(torch.linalg.pinv, resizing)
    square = torch.einsum("ir,jc,rcd->ijd", rows, columns, table[0, 1:].double().unflatten(0, encoder.grid))
    return torch.cat([table[:, :1], square.float().flatten(0, 1)[None]], dim=1)


def _processor(encoder: Architecture) -> dict[str, Any]:
    height, width = encoder.resized_size
    stretches = encoder.eval_view == "whole" or not _is_square(encoder)
    if stretches and encoder.eval_view != "whole":
        log.warning("transformers stretches an image of other proportions to %dx%d, where we crop it.", height, width)
    mean, std = normalisation(encoder)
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
