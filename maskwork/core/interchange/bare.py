"""Checkpoints that come without a config: Meta's MAE, I-JEPA and V-JEPA, Graphcore's MAE, and timm state dictionaries.

Sizes are read from the shapes. What shapes cannot tell is taken from the standard models, unless a JSON file beside
the checkpoint states it.
"""

from __future__ import annotations

import logging
import math
import re
from pathlib import Path
from typing import Any

import torch

from maskwork.core.interchange.folders import read_tensors
from maskwork.core.interchange.naming import class_names, per_channel, timm_naming, to_ours
from maskwork.core.methods.base import Tensors
from maskwork.core.models.spec import Architecture, ModelSpec, Stack
from maskwork.core.weights.model_file import Weights
from maskwork.errors import UserError
from maskwork.files import read_json
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD

log = logging.getLogger(__name__)

_ENTRIES = ("target_encoder", "model", "state_dict", "encoder")  # where the weights may be; JEPA's teacher comes first
_STANDARD_HEADS = {
    "heads": {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16, 1408: 16, 1664: 16},
    "decoder_heads": {512: 16},
}
_VJEPA_TABLES = ((1, 1568, 1024), (1, 1568, 1280), (1, 4608, 1280))  # of the three released models
_ENCODER_FACTS = ("input_size", "positions", "norm_eps", "gelu", "mean", "std", "frames", "frame_stride", "fps")
_MAE_FACTS = ("mask_ratio", "norm_pix_loss")
_FACTS = (*_STANDARD_HEADS, *_ENCODER_FACTS, *_MAE_FACTS, "classes")


def read_bare(path: Path) -> Weights:
    contents = read_tensors(path)
    entry = next((entry for entry in _ENTRIES if isinstance(contents.get(entry), dict)), None)
    tensors = {
        re.sub(r"^((module|_orig_mod|backbone)\.)+", "", name): tensor
        for name, tensor in (contents[entry] if entry else contents).items()
        if isinstance(tensor, torch.Tensor)
    }
    if not any(name.startswith("blocks.") for name in tensors):
        raise UserError(
            f"{path} holds no vision transformer with timm's names (blocks.0.attn.qkv.weight and so on). "
            "Weights from transformers need their config.json beside them, and a whole pickled model is not read: "
            "save its state_dict()."
        )
    if entry and len(contents) > 1:
        others = ", ".join(key for key in contents if key != entry)
        log.info("Reading %s: the weights are its entry %s; not loaded: %s.", path, entry, others)
    return _BareFile(path, tensors, _recorded_facts(contents)).weights()


def _recorded_facts(contents: dict[str, Any]) -> dict[str, Any]:
    """What the rest of a training checkpoint says about its model."""
    optimiser, arguments = contents.get("optimizer"), contents.get("args")
    if isinstance(optimiser, dict) and "ipu_state" in optimiser:
        # PopTorch wrote this. It computes nn.GELU in the tanh form, and Graphcore's recipes normalise their targets.
        return {"gelu": "tanh", "norm_pix_loss": True}
    if isinstance(arguments, dict):
        return {name: arguments[name] for name in _MAE_FACTS if isinstance(arguments.get(name), (bool, float))}
    return {}


class _BareFile:
    def __init__(self, path: Path, tensors: Tensors, recorded: dict[str, Any]) -> None:
        self.path, self.tensors = path, tensors
        self.facts_path = path.with_name(f"{path.name}.json")
        self.stated = read_json(self.facts_path) if self.facts_path.is_file() else {}
        if unknown := sorted(set(self.stated) - set(_FACTS)):
            raise UserError(f"{self.facts_path} has the unknown key {unknown[0]}. Its keys are {', '.join(_FACTS)}.")
        self.facts = {**recorded, **self.stated}

    def weights(self) -> Weights:
        spec = ModelSpec(method="encoder", encoder=self._encoder())
        norm = "fc_norm" if "fc_norm.weight" in self.tensors and "norm.weight" not in self.tensors else "norm"
        if any(name.startswith("decoder_blocks.") for name in self.tensors):
            mae = {name: self.facts[name] for name in _MAE_FACTS if name in self.facts}
            spec = spec.replace(method="mae", decoder=self._stack("decoder_", "decoder_heads"), **mae)
        elif "head.weight" in self.tensors and (norm == "fc_norm" or spec.encoder.class_token):
            classes = class_names(self.facts.get("classes"), self._shape("head.weight", 2)[0])
            spec = spec.replace(method="classifier", classes=classes, pool="mean" if norm == "fc_norm" else "cls")
        spare: tuple[str, ...] = ("head.",) if spec.decoder else ("head.", "decoder_", "mask_token")
        spare += ("pos_embed",) if spec.encoder.rotary else ()
        weights = to_ours(spec, self.tensors, timm_naming(norm), str(self.path), spare)
        self._log_assumptions(weights.spec)
        return weights

    def _log_assumptions(self, spec: ModelSpec) -> None:
        shown = ("heads", "gelu", "norm_eps", "mean", "std", *(("positions", "frames") if spec.encoder.video else ()))
        assumed = {name: getattr(spec.encoder, name) for name in shown}
        if spec.decoder:
            assumed.update(decoder_heads=spec.decoder.heads, norm_pix_loss=spec.norm_pix_loss)
        if listed := ", ".join(f"{name} {value}" for name, value in assumed.items() if name not in self.stated):
            log.info("Reading %s with %s. If that is wrong, say so in %s.", self.path, listed, self.facts_path)

    def _shape(self, name: str, *ranks: int) -> tuple[int, ...]:
        tensor = self.tensors.get(name)
        if tensor is None or tensor.ndim not in ranks:
            fault = "is missing" if tensor is None else f"has the impossible shape {list(tensor.shape)}"
            raise UserError(f"{self.path} does not hold a whole vision transformer: {name} {fault}. Use other weights.")
        return tuple(tensor.shape)

    def _ask(self, what: str, example: str) -> UserError:
        return UserError(f"{self.path} does not say {what}. State it in {self.facts_path}, for example {{{example}}}.")

    def _stack(self, prefix: str, heads_key: str) -> Stack:
        hidden, width = self._shape(f"{prefix}blocks.0.mlp.fc1.weight", 2)
        numbers = [int(match[1]) for name in self.tensors if (match := re.match(rf"{prefix}blocks\.(\d+)\.", name))]
        heads = self.facts.get(heads_key, _STANDARD_HEADS[heads_key].get(width))
        if heads is None:
            what = f"how many attention heads its {prefix}blocks have, and {width} is not a standard width"
            raise self._ask(what, f'"{heads_key}": 4')
        return Stack(width=width, depth=max(numbers) + 1, heads=heads, mlp_ratio=hidden / width)

    def _encoder(self) -> Architecture:
        kernel = self._shape("patch_embed.proj.weight", 4, 5)
        fields = {**dict(self._stack("", "heads")), "patch_size": kernel[-1]}
        if len(kernel) == 5:
            fields.update(self._video_fields(), tubelet_size=kernel[2], class_token=False)
        fields.update({name: self.facts[name] for name in _ENCODER_FACTS if name in self.facts})
        for name, usual in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            fields[name] = per_channel(fields.get(name, usual), kernel[1])
        if isinstance(fields.get("input_size"), int):
            fields["input_size"] = (fields["input_size"],) * 2
        if not fields.get("positions", "").startswith("rotary"):
            tokens = self._shape("pos_embed", 3)[1]
            if len(kernel) == 5:
                tokens //= fields["frames"] // kernel[2]
            else:  # a table with room for a class token counts too, so that a lost token is reported
                spare_row = "input_size" not in fields and _square_side(tokens - 1) is not None
                fields["class_token"] = "cls_token" in self.tensors or spare_row
            if "input_size" not in fields:
                side = _square_side(tokens - fields["class_token"])
                if side is None:
                    raise self._ask("its input size, and pos_embed fits no square one", '"input_size": [224, 320]')
                fields["input_size"] = (side * kernel[-1],) * 2
        return Architecture(**fields)

    def _video_fields(self) -> dict[str, Any]:
        """V-JEPA 2 may store a position table that it never uses, so a table alone does not make a file V-JEPA's."""
        table = self.tensors.get("pos_embed")
        usual = "rotary_vjepa2" if table is None else "fixed" if tuple(table.shape) in _VJEPA_TABLES else None
        positions = self.facts.get("positions", usual)
        if positions is None:
            what = 'whether its positions are V-JEPA\'s ("fixed") or V-JEPA 2\'s ("rotary_vjepa2")'
            raise self._ask(what, '"positions": "rotary_vjepa2"')
        if not positions.startswith("rotary"):
            return {"frames": 16}
        if self._shape("patch_embed.proj.weight", 5)[0] == 1408 and "heads" not in self.facts:
            raise self._ask("how many attention heads it has, and V-JEPA 2's ViT-g has 22 or 16", '"heads": 22')
        return {"positions": positions, "frames": 16, "fps": 4.0, "input_size": (256, 256)}


def _square_side(count: int) -> int | None:
    side = math.isqrt(max(count, 0))
    return side if side and side * side == count else None
