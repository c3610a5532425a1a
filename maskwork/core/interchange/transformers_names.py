"""What transformers calls our weights and settings."""

from __future__ import annotations

from typing import Collection

from maskwork.core.interchange.naming import Naming

GELU_FORMS = {"gelu": "erf", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "gelu_fast": "tanh", "gelu_python": "erf"}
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
_LIVE_BLOCK = {**_NORMS, "attn.qkv": tuple(f"attention.{x}_proj" for x in "qkv"), "attn.proj": ("attention.o_proj",)}


def vjepa2_naming(prefix: str) -> Naming:
    parts = {"patch_embed": "embeddings.patch_embeddings", "blocks": "layer", "norm": "layernorm"}
    return Naming(
        {f"encoder.{ours}": f"{prefix}encoder.{theirs}" for ours, theirs in parts.items()},
        {"attn.qkv": tuple(f"attention.{part}" for part in _QKV), "attn.proj": ("attention.proj",)},
    )


def dinov2_naming(prefix: str, gated: bool, found: Collection[str] = ()) -> Naming:
    plain = vit_naming(prefix, found=found)
    block = {name: plain.block[name] for name in ("attn.qkv", "attn.proj")}
    block.update({f"ls{n}.gamma": (f"layer_scale{n}.lambda1",) for n in (1, 2)})
    if any(".gate_proj." in name for name in found):
        block.update({"mlp.fc1": ("mlp.gate_proj", "mlp.up_proj"), "mlp.fc2": ("mlp.down_proj",)})
    elif gated:
        block.update({"mlp.fc1": ("mlp.weights_in",), "mlp.fc2": ("mlp.weights_out",)})
    blocks = "layers" if any(name.startswith(f"{prefix}layers.") for name in found) else "encoder.layer"
    own = {"encoder.blocks": prefix + blocks, "encoder.reg_token": f"{prefix}embeddings.register_tokens"}
    return Naming({**plain.parts, **own}, block)


def dinov2_hidden_width(width: int, mlp_ratio: float, gated: bool) -> int:
    hidden = int(width * mlp_ratio)
    return (int(hidden * 2 / 3) + 7) // 8 * 8 if gated else hidden


def vit_naming(prefix: str, beit: bool = False, norm_in_pooler: bool = False, found: Collection[str] = ()) -> Naming:
    """For ViT, ViTMAE, I-JEPA and BEiT. Where releases of transformers differ, the names `found` decide.

    BEiT has no key bias. Such a bias adds the same to all of a query's scores, so attention is the same without it.
    """
    live = any(".q_proj." in name for name in found)  # from transformers 5's `state_dict()`, not `save_pretrained`
    decoder_layers = "encoder.layer" if any(".decoder_encoder." in name for name in found) else "layers"
    block = _LIVE_BLOCK if live else _SAVED_BLOCK
    parts = {
        "encoder.cls_token": f"{prefix}embeddings.cls_token",
        "encoder.pos_embed": f"{prefix}embeddings.position_embeddings",
        "encoder.patch_embed.proj": f"{prefix}embeddings.patch_embeddings.projection",
        "encoder.blocks": f"{prefix}layers" if live else f"{prefix}encoder.layer",
        "encoder.norm": f"{prefix}pooler.layernorm" if norm_in_pooler else f"{prefix}layernorm",
        **{f"decoder.{part}": f"decoder.decoder_{part}" for part in ("embed", "pos_embed", "norm", "pred")},
        "decoder.blocks": f"decoder.decoder_{decoder_layers}",
        "decoder.mask_token": "decoder.mask_token",
        "head": "classifier",
    }
    return Naming(parts, block, zero=(f"{block['attn.qkv'][1]}.bias",) if beit else ())
