"""timm's model folders, in both directions."""

from __future__ import annotations

import inspect
import logging
import math
from typing import Any, Callable

import torch
from torch import nn

from maskwork.core.interchange import dinov3, naming
from maskwork.core.interchange.folders import Folder
from maskwork.core.interchange.naming import Exported
from maskwork.core.methods.base import Tensors
from maskwork.core.models.spec import Architecture, ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.errors import UserError

log = logging.getLogger(__name__)

# An export's arguments replace all the sizes of these. Only a name can choose the gated MLP or the norms' epsilon.
_PLAIN, _GATED, _CLIP = "vit_base_patch16_224", "vit_giant_patch14_dinov2", "vit_base_patch16_clip_224"
_ACTIVATIONS = {"erf": "gelu", "tanh": "gelu_tanh", "quick": "quick_gelu"}
_GELU_FORMS: dict[str, Any] = {"GELU": "erf", "GELUTanh": "tanh", "QuickGELU": "quick"}  # by the class of the layer
_NEGLIGIBLE_EPS = 1e-9  # to imitate a smaller one would only make activations larger
_LAST_LAYERS = [f"{layer}.{leaf}" for layer in ("proj", "fc2", "norm_pre") for leaf in ("weight", "bias")]
_WRITE_TO_RESIDUAL = ("cls_token", "reg_token", "pos_embed", *_LAST_LAYERS)


def _change_eps(tensors: Tensors, old: float, new: float) -> Tensors:
    """Weights that compute the same function under another norm epsilon, which timm's config cannot state.

    Every norm reads the residual stream, and gives the same output if that is scaled by s and epsilon by s squared.
    """
    scale = math.sqrt(max(new, _NEGLIGIBLE_EPS) / max(old, _NEGLIGIBLE_EPS))
    return {name: tensor * scale if name.endswith(_WRITE_TO_RESIDUAL) else tensor for name, tensor in tensors.items()}


def to_timm(weights: Weights) -> Exported:
    spec, encoder = weights.spec, weights.spec.encoder
    if encoder.video or encoder.rotary:
        or_else = ", or for an encoder --format transformers" * encoder.positions.startswith("rotary_")
        raise UserError(
            f"timm's vision transformer takes still images and a position table, and {weights.origin} "
            f"{'takes video' if encoder.video else 'has rotary positions'}. Use --format onnx{or_else}."
        )
    classifier = spec.method == "classifier"
    pool = "token" if classifier and spec.pool == "cls" else "avg"
    norm_after_pool = classifier and pool == "avg"
    mean, std = naming.normalisation(encoder)
    notes: dict[str, Any] = {"resizing": encoder.resizing, **({"target": spec.target} if classifier else {})}
    first_layer = (1 + encoder.gated_mlp) * round(encoder.width * encoder.mlp_ratio)  # timm's ratio counts the gates
    name = _GATED if encoder.gated_mlp else _CLIP if encoder.pre_norm else _PLAIN
    config: dict[str, Any] = {
        "architecture": name,
        "num_classes": len(spec.outputs),
        "num_features": encoder.width,
        "global_pool": pool,
        "model_args": {
            "img_size": encoder.input_size,
            "patch_size": encoder.patch_size,
            "in_chans": encoder.channels,
            "embed_dim": encoder.width,
            "depth": encoder.depth,
            "num_heads": encoder.heads,
            "mlp_ratio": naming.floor_safe_ratio(encoder.width, first_layer / encoder.width),
            "class_token": encoder.class_token,
            "global_pool": pool,
            "fc_norm": norm_after_pool,
            **({} if encoder.gated_mlp else {"act_layer": _ACTIVATIONS[encoder.gelu]}),
            **({"pre_norm": True} if encoder.pre_norm else {}),
            **({"init_values": 1.0} if encoder.layer_scale else {}),
            **({"reg_tokens": encoder.registers} if encoder.registers else {}),
        },
        "pretrained_cfg": {
            "input_size": (encoder.channels, *encoder.input_size),
            "fixed_input_size": True,
            "interpolation": "bicubic",
            "crop_pct": 1.0 if encoder.resized_size == encoder.input_size else 0.875,
            "crop_mode": "squash" if encoder.eval_view == "whole" else "center",
            "mean": mean,
            "std": std,
            "num_classes": len(spec.outputs),
            "first_conv": "patch_embed.proj" if encoder.channels == 3 else [],  # or timm would take it for RGB's
            "classifier": "head",
        },
        **({"label_names": spec.outputs} if classifier else {}),
    }
    tensors = dict(naming.at_input_size(weights).tensors)
    if encoder.gated_mlp and not encoder.layer_scale:
        tensors.update(naming.neutral_layer_scales(encoder))
    if encoder.pre_norm:  # timm then has no bias in the patch embedding, so the patches' positions take it in
        table = tensors["encoder.pos_embed"] = tensors["encoder.pos_embed"].clone()
        table[:, int(encoder.class_token) :] += tensors.pop("encoder.patch_embed.proj.bias")
    if encoder.registers:  # timm's table has rows for them
        table, first = tensors["encoder.pos_embed"], int(encoder.class_token)
        zeros = torch.zeros_like(tensors["encoder.reg_token"])
        tensors["encoder.pos_embed"] = torch.cat([table[:, :first], zeros, table[:, first:]], dim=1)
    if encoder.norm_eps != (eps := 1e-5 if name == _CLIP else 1e-6):
        tensors = _change_eps(tensors, encoder.norm_eps, eps)
        notes["norm_eps"] = encoder.norm_eps
        log.warning(
            "timm's norm epsilon is %g and this model's is %g, so the residual stream is rescaled to give the "
            "same outputs. To train further or to run in float16, use --format transformers, which needs no scaling.",
            eps,
            encoder.norm_eps,
        )
    return Exported(
        naming.to_theirs(tensors, naming.timm_naming(norm_after_pool)),
        {"config.json": {**config, **naming.own_notes(encoder, **notes)}},
        "VisionTransformer",
        'timm.create_model("local-dir:{folder}", pretrained=True)',
    )


def from_timm(folder: Folder, config: dict[str, Any], read: Callable[[], Tensors]) -> Weights:
    data = config.get("pretrained_cfg", config)  # older folders keep these keys at the top
    model = _model_without_weights(folder.name, config, data)
    block, embedding = model.blocks[0], model.patch_embed
    has_gates_first = type(block.mlp).__name__ in ("GluMlp", "SwiGLU") and not getattr(block.mlp, "gate_last", False)
    gated = has_gates_first and isinstance(block.mlp.act, nn.SiLU)
    if (activation := "GELU" if gated else type(block.mlp.act).__name__) not in _GELU_FORMS:
        raise naming.not_gelu(folder.name, activation)
    tensors, notes = read(), config.get("maskwork", {})
    positions: dict[str, Any] = {"resizing": notes.get("resizing", "antialiased")}
    if _is_dinov3(model):
        periods = dinov3.periods_of(model.rope.temperature, block.attn.head_dim)
        tensors, positions = dinov3.with_plain_names(tensors), {"positions": "rotary_dinov3", "rotary_periods": periods}
    # timm saves a model that was made with in_chans under the config of its RGB original.
    channels = tensors.get("patch_embed.proj.weight", embedding.proj.weight).shape[1]
    processor = {**model.pretrained_cfg, **data}
    stated = {name: naming.per_channel(processor[name], channels) for name in ("mean", "std")}
    encoder = Architecture(
        width=model.embed_dim,
        depth=len(model.blocks),
        heads=block.attn.num_heads,
        mlp_ratio=block.mlp.fc2.in_features / model.embed_dim,
        gated_mlp=gated,
        layer_scale=any("gamma" in name for name in block.state_dict()),
        registers=model.num_prefix_tokens - (model.cls_token is not None),
        patch_size=embedding.patch_size[0],
        input_size=embedding.img_size,
        class_token=model.cls_token is not None,
        norm_eps=block.norm1.eps,
        pre_norm=isinstance(model.norm_pre, nn.LayerNorm),
        gelu="tanh" if getattr(block.mlp.act, "approximate", None) == "tanh" else _GELU_FORMS[activation],
        **{**positions, **stated, **naming.stored_profile(config)},
    )
    spec = ModelSpec(method="encoder", encoder=encoder)
    norm_after_pool = isinstance(model.fc_norm, nn.LayerNorm)
    averages_patches = model.global_pool == "avg" and not getattr(model, "pool_include_prefix", False)
    labels = config.get("label_names", data.get("label_names"))
    has_classes = model.num_classes and not naming.is_clips_projection(encoder, model.num_classes, labels)
    if has_classes and (model.global_pool == "token" or (averages_patches and norm_after_pool)):
        classes = naming.class_names(labels, model.num_classes)
        target = notes.get("target", "labels" if notes.get("multi_label") else "class")
        spec = spec.with_head(classes, "mean" if averages_patches else "cls", target)
    elif "img_size" not in (config.get("model_args") or {}):
        spec = spec.replace(encoder=naming.at_dinov2s_usual_input(encoder))

    if model.no_embed_class and encoder.class_token and "pos_embed" in tensors:
        tensors["pos_embed"] = nn.functional.pad(tensors["pos_embed"], (0, 0, 1, 0))
        log.info("Reading %s: the class token gets a position of zero.", folder.name)
    elif not model.no_embed_class:
        tensors = naming.registers_with_their_positions(tensors, encoder.class_token)
    if trained_eps := notes.get("norm_eps"):
        tensors = _change_eps(tensors, encoder.norm_eps, trained_eps)
        spec = spec.replace(encoder=spec.encoder.replace(norm_eps=trained_eps))
    has_bias = block.attn.qkv.bias is not None or getattr(block.attn, "q_bias", None) is not None
    zero = ("qkv.bias",) * (not has_bias) + ("patch_embed.proj.bias",) * (embedding.proj.bias is None)
    names = naming.timm_naming(norm_after_pool)._replace(zero=zero)
    return naming.to_ours(spec, tensors, names, folder.name, spare=("head.", "attn_pool."))


def _is_dinov3(model: Any) -> bool:
    """timm builds it with the class of EVA, whose other rotary positions we do not have."""
    rope, attention = getattr(model, "rope", None), model.blocks[0].attn
    if type(rope).__name__ != "RotaryEmbeddingDinoV3" or model.pos_embed is not None or attention.qkv is None:
        return False
    form = (model.rope.normalize_coords, model.rope.grid_indexing, model.rope.grid_offset, model.rope.rotate_half)
    return form == ("separate", "ij", 0, True) and attention.rotate_half


def _model_without_weights(origin: str, config: dict[str, Any], data: dict[str, Any]) -> Any:
    """The config gives only a name, and timm knows what that name stands for."""
    import timm
    from timm.models.eva import Eva, EvaBlock
    from timm.models.vision_transformer import Block, VisionTransformer

    name = config["architecture"]
    kind, kind_of_block = (Eva, EvaBlock) if name in timm.list_models(module="eva") else (VisionTransformer, Block)
    if name in timm.list_models(module=["vision_transformer", "deit", "eva"]):
        given: dict[str, Any] = {key: config[key] for key in ("num_classes", "global_pool") if key in config}
        if "input_size" in data:
            given.update(in_chans=data["input_size"][0], img_size=tuple(data["input_size"][1:]))
        given.update(config.get("model_args") or {})
        if unknown := sorted(set(given) - set(inspect.signature(kind).parameters)):
            raise UserError(f"{origin} sets {unknown[0]}, which this timm's vision transformer lacks. Upgrade timm.")
        try:
            with torch.random.fork_rng(devices=[]), torch.device("meta"):
                model = timm.create_model(name, **given)
        except (AssertionError, RuntimeError) as error:
            raise UserError(f"timm cannot build the model in the config.json of {origin}: {error!r}.") from None
        if (_is_dinov3(model) if kind is Eva else isinstance(model, kind)) and all(
            type(block) is kind_of_block and isinstance(block.norm1, nn.LayerNorm) for block in model.blocks
        ):
            return model
    raise UserError(f"{origin} is timm's {name}, which is not a plain ViT. Use a ViT, DINOv2, DINOv3, CLIP or SigLIP.")
