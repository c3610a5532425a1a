"""What transformers calls our weights and settings."""

from __future__ import annotations

from typing import Any, Collection, Mapping

from maskwork.core.interchange.naming import Naming

GELU_FORMS = {"gelu": "erf", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "gelu_fast": "tanh", "gelu_python": "erf"}
GELU_FORMS["quick_gelu"] = "quick"
CLIP, SIGLIP, DINOV3 = "clip_vision_model", "siglip_vision_model", "dinov3_vit"
PROBLEM_TYPES = {"labels": "multi_label_classification", "number": "regression"}  # by target
SETTINGS = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "patch_size": "patch_size",
    "norm_eps": "layer_norm_eps",
}

_QKV = ("query", "key", "value")
_NORMS = {"norm1": ("layernorm_before",), "norm2": ("layernorm_after",)}
_SAVED_BLOCK = {
    **_NORMS,
    "attn.qkv": tuple(f"attention.attention.{part}" for part in _QKV),
    "attn.proj": ("attention.output.dense",),
    "mlp.fc1": ("intermediate.dense",),
    "mlp.fc2": ("output.dense",),
}
# From transformers 5's `state_dict()`, and not its `save_pretrained`.
_LIVE_BLOCK = {**_NORMS, "attn.qkv": tuple(f"attention.{x}_proj" for x in "qkv"), "attn.proj": ("attention.o_proj",)}
_VJEPA2_BLOCK = {"attn.qkv": tuple(f"attention.{part}" for part in _QKV), "attn.proj": ("attention.proj",)}
_LAYER_SCALES = {f"ls{n}.gamma": (f"layer_scale{n}.lambda1",) for n in (1, 2)}
_GATED_MLP = {"mlp.fc1": ("mlp.gate_proj", "mlp.up_proj"), "mlp.fc2": ("mlp.down_proj",)}
_DINOV3_PARTS = {
    "cls_token": "embeddings.cls_token",
    "reg_token": "embeddings.register_tokens",
    "patch_embed.proj": "embeddings.patch_embeddings",
    "norm": "norm",
}
_DINOV3_BIASES = {"query": ["q"], "key": ["k"], "value": ["v"], "proj": ["o"], "mlp": ["gate", "up", "down"]}
_CLIP_PARTS = {
    "cls_token": "embeddings.class_embedding",
    "pos_embed": "embeddings.position_embedding.weight",
    "patch_embed.proj": "embeddings.patch_embedding",
    "norm_pre": "pre_layrnorm",
    "blocks": "encoder.layers",
    "norm": "post_layernorm",
}
_CLIP_BLOCK = {
    **{f"norm{n}": (f"layer_norm{n}",) for n in (1, 2)},
    "attn.qkv": tuple(f"self_attn.{x}_proj" for x in "qkv"),
    "attn.proj": ("self_attn.out_proj",),
}


def channels_key(kind: str) -> str:
    return "in_chans" if kind == "vjepa2" else "num_channels"


def dinov2_hidden_width(width: int, mlp_ratio: float, gated: bool) -> int:
    hidden = int(width * mlp_ratio)
    return (int(hidden * 2 / 3) + 7) // 8 * 8 if gated else hidden


def naming_of(config: Mapping[str, Any], prefix: str, found: Collection[str] = ()) -> Naming:
    """Of the model that `config` describes. Where releases of transformers differ, the names `found` decide.

    BEiT has no key bias. Such a bias adds the same to all of a query's scores, so attention is the same without it.
    """
    kind = config["model_type"]
    if kind in (CLIP, SIGLIP):
        return Naming(_under(prefix, _CLIP_PARTS), _CLIP_BLOCK, zero=("patch_embedding.bias",) * (kind == CLIP))
    if kind == DINOV3:
        return _dinov3_naming(config, prefix, found)
    if kind == "vjepa2":
        parts = {"patch_embed": "embeddings.patch_embeddings", "blocks": "layer", "norm": "layernorm"}
        parts = _under(f"{prefix}encoder.", parts)
        block = _VJEPA2_BLOCK
    else:
        parts = _image_parts(prefix, kind == "beit" and config["use_mean_pooling"], found)
        block = _LIVE_BLOCK if any(".q_proj." in name for name in found) else _SAVED_BLOCK
    if kind.startswith("dinov2"):
        block = {name: block[name] for name in ("attn.qkv", "attn.proj")}
        block.update(_LAYER_SCALES)
        if any(".gate_proj." in name for name in found):
            block.update(_GATED_MLP)
        elif config["use_swiglu_ffn"]:
            block.update({"mlp.fc1": ("mlp.weights_in",), "mlp.fc2": ("mlp.weights_out",)})
    biases = tuple(f"{part}.bias" for part in block["attn.qkv"])
    return Naming(parts, block, zero=biases if not config["qkv_bias"] else biases[1:2] if kind == "beit" else ())


def _under(prefix: str, parts: Mapping[str, str]) -> dict[str, str]:
    return {f"encoder.{ours}": prefix + theirs for ours, theirs in parts.items()}


def _dinov3_naming(config: Mapping[str, Any], prefix: str, found: Collection[str]) -> Naming:
    blocks = "model.layer" if any(name.startswith(f"{prefix}model.layer.") for name in found) else "layer"
    block = {**{name: _LIVE_BLOCK[name] for name in ("attn.qkv", "attn.proj")}, **_LAYER_SCALES, **_GATED_MLP}
    if not config["use_gated_mlp"]:
        block["mlp.fc1"] = ("mlp.up_proj",)
    without = [layers for part, layers in _DINOV3_BIASES.items() if not config.get(f"{part}_bias", part != "key")]
    zero = tuple(f"{layer}_proj.bias" for layers in without for layer in layers)
    return Naming(_under(prefix, {**_DINOV3_PARTS, "blocks": blocks}), block, zero)


def _image_parts(prefix: str, norm_in_pooler: bool, found: Collection[str]) -> dict[str, str]:
    blocks = "layers" if any(name.startswith(f"{prefix}layers.") for name in found) else "encoder.layer"
    decoder_blocks = "encoder.layer" if any(".decoder_encoder." in name for name in found) else "layers"
    return {
        "encoder.cls_token": f"{prefix}embeddings.cls_token",
        "encoder.reg_token": f"{prefix}embeddings.register_tokens",
        "encoder.pos_embed": f"{prefix}embeddings.position_embeddings",
        "encoder.patch_embed.proj": f"{prefix}embeddings.patch_embeddings.projection",
        "encoder.blocks": prefix + blocks,
        "encoder.norm": f"{prefix}pooler.layernorm" if norm_in_pooler else f"{prefix}layernorm",
        **{f"decoder.{part}": f"decoder.decoder_{part}" for part in ("embed", "pos_embed", "norm", "pred")},
        "decoder.blocks": f"decoder.decoder_{decoder_blocks}",
        "decoder.mask_token": "decoder.mask_token",
        "head": "classifier",
    }
