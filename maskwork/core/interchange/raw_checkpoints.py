"""Checkpoints that come without a config: Meta's MAE, JEPAs and DINOs, Graphcore's MAE, and timm state dictionaries.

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

from maskwork.core.interchange import dinov3, naming
from maskwork.core.interchange.folders import read_tensors
from maskwork.core.methods.base import Tensors
from maskwork.core.models.spec import Architecture, ModelSpec, Resizing, Stack
from maskwork.core.weights.model_file import Weights, with_prefix
from maskwork.errors import UserError
from maskwork.files import read_json
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD
from maskwork.wording import abbreviate

log = logging.getLogger(__name__)

# Where the weights may be, and of several encoders in one file, which to take. A moving average comes first.
_TEACHERS = ("target_encoder", "ema_encoder", "teacher", "teacher_backbone")
_ENTRIES = (*_TEACHERS, "model", "state_dict", "model_state_dict", "module", "net", "encoder", "backbone")
_MARK = "patch_embed.proj.weight"
_OTHER_NAMES = {r"\.w12\.": ".fc1.", r"\.w3\.": ".fc2.", r"^blocks\.\d+\.(?=\d)": "blocks."}
_STANDARD_HEADS = {
    "heads": {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16, 1408: 16, 1536: 24, 1664: 16},
    "decoder_heads": {512: 16},
}
_DINOV3_HEADS = {1280: 20, 4096: 32}  # where they are not the standard ones
_VJEPA_TABLES = ((1, 1568, 1024), (1, 1568, 1280), (1, 4608, 1280))  # of the three released models
_VJEPA2_TABLES = [
    (1, slices * side**2, width)
    for slices in (8, 32)
    for side in (16, 24)
    for width in (1024, 1280, 1408)
    if (slices, side, width) != (8, 24, 1280)
]
_VJEPA2_FILES = {"vitl": 256, "vith": 256, "vitg": 256, "vitg-384": 384}  # the released ones, with their input sizes
_VIDEO_FACTS = ("frames", "frame_stride", "fps")
_ENCODER_FACTS = ("input_size", "resizing", "positions", "norm_eps", "gelu", "mean", "std", *_VIDEO_FACTS)
_MAE_FACTS = ("mask_ratio", "norm_pix_loss")
_FACTS = (*_STANDARD_HEADS, *_ENCODER_FACTS, *_MAE_FACTS, "classes")


def read_bare(path: Path) -> Weights:
    contents = read_tensors(path)
    entry = next((entry for entry in _ENTRIES if isinstance(contents.get(entry), dict)), None)
    tensors = _unwrapped(path, _flat(contents[entry] if entry else contents))
    if not any(name.startswith("blocks.") for name in tensors):
        raise UserError(
            f"{path} holds no vision transformer with timm's names (blocks.0.attn.qkv.weight and so on). "
            "Weights from transformers need their config.json beside them, and a whole pickled model is not read: "
            "save its state_dict()."
        )
    if entry and len(contents) > 1:
        others = ", ".join(key for key in contents if key != entry)
        log.info("Reading %s: the weights are its entry %s; not loaded: %s.", path, entry, others)
    reader = _Dinov3File if dinov3.is_in(tensors) else _BareFile
    return reader(path, tensors, _recorded_facts(contents)).weights()


def _flat(contents: dict[str, Any], depth: int = 3) -> Tensors:
    tensors = {str(name): value for name, value in contents.items() if isinstance(value, torch.Tensor)}
    for entry in (entry for entry in _ENTRIES if depth and isinstance(contents.get(entry), dict)):
        tensors.update({f"{entry}.{name}": tensor for name, tensor in _flat(contents[entry], depth - 1).items()})
    return tensors


def _unwrapped(path: Path, tensors: Tensors) -> Tensors:
    """Whatever stands before the patch embedding's name is a wrapper's, such as `module.` or Lightning's `model.`."""
    tensors = {re.sub(r"(^|(?<=\.))((module|_orig_mod)\.)+", "", name): tensor for name, tensor in tensors.items()}
    prefixes = [name[: -len(_MARK)] for name in tensors if f".{name}".endswith(f".{_MARK}")]
    teachers = [prefix for prefix in prefixes if set(prefix.split(".")) & set(_TEACHERS)]
    if len(choices := teachers or prefixes or [""]) > 1:
        raise UserError(
            f"{path} holds several encoders, under {abbreviate([c[:-1] for c in choices])}. Save one by itself."
        )
    prefix = choices[0]
    if outside := sorted({name.rpartition(".")[0] or name for name in tensors if not name.startswith(prefix)}):
        log.info("Reading %s: the weights are those under %s; not loaded: %s.", path, prefix[:-1], abbreviate(outside))
    tensors = with_prefix(tensors, prefix)
    for theirs, ours in _OTHER_NAMES.items():
        tensors = {re.sub(theirs, ours, name): tensor for name, tensor in tensors.items()}
    return tensors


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
        self.path, self._has_timms_registers = path, "reg_token" in tensors
        self.tensors = {name.replace("register_tokens", "reg_token"): tensor for name, tensor in tensors.items()}
        self.facts_path = path.with_name(f"{path.name}.json")
        self.stated = read_json(self.facts_path) if self.facts_path.is_file() else {}
        if unknown := sorted(set(self.stated) - set(_FACTS)):
            raise UserError(f"{self.facts_path} has the unknown key {unknown[0]}. Its keys are {', '.join(_FACTS)}.")
        self.facts = {**recorded, **self.stated}

    def weights(self) -> Weights:
        spec = ModelSpec(method="encoder", encoder=self._encoder())
        averages = "fc_norm.weight" in self.tensors and "norm.weight" not in self.tensors
        if any(name.startswith("decoder_blocks.") for name in self.tensors):
            mae = {name: self.facts[name] for name in _MAE_FACTS if name in self.facts}
            spec = spec.replace(method="mae", decoder=self._stack("decoder_", "decoder_heads"), **mae)
        elif "head.weight" in self.tensors and (averages or self._classifies_its_class_token(spec.encoder)):
            classes = naming.class_names(self.facts.get("classes"), self._shape("head.weight", 2)[0])
            spec = spec.with_head(classes, "mean" if averages else "cls")
        spare: tuple[str, ...] = ("head.",) if spec.decoder else ("head.", "decoder_", "mask_token")
        spare += ("pos_embed", "local_cls_norm.") if spec.encoder.rotary else ()  # that norm serves only training
        tensors = self._with_one_row_before_the_patches(spec.encoder)
        optional = {"patch_embed.proj.bias": spec.encoder.pre_norm, "qkv.bias": spec.encoder.rotary_periods}
        zero = tuple(end for end, may in optional.items() if may and not any(name.endswith(end) for name in tensors))
        weights = naming.to_ours(spec, tensors, naming.timm_naming(averages)._replace(zero=zero), str(self.path), spare)
        self._log_assumptions(weights.spec)
        return weights

    def _classifies_its_class_token(self, encoder: Architecture) -> bool:
        """timm's DINOv3 averages after the last norm by default, and its weights do not show whether it did."""
        is_projection = naming.is_clips_projection(encoder, self._shape("head.weight", 2)[0], self.facts.get("classes"))
        return encoder.class_token and not encoder.rotary_periods and not is_projection

    def _rows_before_the_patches(self, tokens: int) -> int:
        """timm's table has rows for all the tokens before them, or for none. Meta's has one for the class token."""
        has_class, registers = "cls_token" in self.tensors, self._registers()
        if has_class and not self._has_timms_registers:
            return 1
        size, side = self.facts.get("input_size"), self._shape(_MARK, 4)[-1]
        patches = size and math.prod(n // side for n in ((size, size) if isinstance(size, int) else size))
        # Without a class token, room for one counts too, so that a lost token is reported.
        counts = (0, 1 + registers) if has_class else (registers, 0, *([] if size else [1]))
        fitting = (n for n in counts if (tokens - n == patches if size else _square_side(tokens - n)))
        return next(fitting, int(has_class))

    def _with_one_row_before_the_patches(self, encoder: Architecture) -> Tensors:
        if encoder.video or encoder.rotary:
            return self.tensors
        table = self.tensors["pos_embed"]
        rows = self._rows_before_the_patches(table.shape[1])
        if rows > encoder.class_token and encoder.registers:
            return naming.registers_with_their_positions(self.tensors, encoder.class_token)
        padded = torch.nn.functional.pad(table, (0, 0, max(0, encoder.class_token - rows), 0))
        return {**self.tensors, "pos_embed": padded}

    def _registers(self) -> int:
        return self._shape("reg_token", 3)[1] if "reg_token" in self.tensors else 0

    def _usual_resizing(self, layer_scale: bool) -> Resizing:
        """Meta's DINOv2 is known by its mask token, which timm's copy of it does not have."""
        if self._registers():
            return "antialiased"
        mask_token = self.tensors.get("mask_token")
        return "bicubic_offset" if layer_scale and mask_token is not None and mask_token.ndim == 2 else "bicubic"

    def _log_assumptions(self, spec: ModelSpec) -> None:
        shown = ["heads", "gelu", "norm_eps", "mean", "std"]
        shown += ["positions", "frames"] * spec.encoder.video
        if spec.encoder.video or spec.encoder.rotary:
            shown.append("input_size")
        elif spec.encoder.layer_scale:
            shown.append("resizing")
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
        first, width = self._shape(f"{prefix}blocks.0.mlp.fc1.weight", 2)
        gated = first == 2 * self._shape(f"{prefix}blocks.0.mlp.fc2.weight", 2)[1]
        numbers = [int(match[1]) for name in self.tensors if (match := re.match(rf"{prefix}blocks\.(\d+)\.", name))]
        heads = self.facts.get(heads_key, _STANDARD_HEADS[heads_key].get(width))
        if heads is None:
            what = f"how many attention heads its {prefix}blocks have, and {width} is not a standard width"
            raise self._ask(what, f'"{heads_key}": 4')
        return Stack(
            width=width,
            depth=max(numbers) + 1,
            heads=heads,
            mlp_ratio=first / (1 + gated) / width,
            gated_mlp=gated,
            layer_scale=f"{prefix}blocks.0.ls1.gamma" in self.tensors,
        )

    def _encoder(self) -> Architecture:
        kernel = self._shape("patch_embed.proj.weight", 4, 5)
        fields: dict[str, Any] = {"patch_size": kernel[-1], "registers": self._registers()}
        if len(kernel) == 5:
            fields.update(self._video_fields(), tubelet_size=kernel[2], class_token=False)
        fields.update(self._stack("", "heads"))
        fields.update(self._family_fields(fields["width"] // fields["heads"]))
        fields.update({name: self.facts[name] for name in _ENCODER_FACTS if name in self.facts})
        for name, usual in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            fields[name] = naming.per_channel(fields.get(name, usual), kernel[1])
        if isinstance(fields.get("input_size"), int):
            fields["input_size"] = (fields["input_size"],) * 2
        if not fields.get("positions", "").startswith("rotary"):
            tokens = self._shape("pos_embed", 3)[1]
            if len(kernel) == 5:
                tokens //= fields["frames"] // kernel[2]
            else:
                rows = self._rows_before_the_patches(tokens)
                tokens -= rows
                fields["class_token"] = "cls_token" in self.tensors or (rows == 1 and not fields["registers"])
                fields.setdefault("resizing", self._usual_resizing(fields["layer_scale"]))
            if "input_size" not in fields:
                side = _square_side(tokens)
                if side is None:
                    raise self._ask("its input size, and pos_embed fits no square one", '"input_size": [224, 320]')
                return naming.at_dinov2s_usual_input(Architecture(**fields, input_size=(side * kernel[-1],) * 2))
        return Architecture(**fields)

    def _family_fields(self, head_width: int) -> dict[str, Any]:
        """Where the released models of its kind differ from a plain ViT."""
        if "norm_pre.weight" not in self.tensors:
            return {}
        if "gelu" not in self.facts:
            raise self._ask('which GELU it has: OpenAI\'s CLIP has "quick", and most others "erf"', '"gelu": "quick"')
        return {"pre_norm": True, "norm_eps": 1e-5, "resizing": "antialiased", **naming.CLIP_PIXELS}

    def _video_fields(self) -> dict[str, Any]:
        """V-JEPA 2 may store a position table that it never uses, so a table alone does not make a file V-JEPA's."""
        table = self.tensors.get("pos_embed")
        released = _VJEPA2_FILES.get(self.path.stem)
        is_unused = released or table is None or not table.any() or tuple(table.shape) in _VJEPA2_TABLES
        usual = "rotary_vjepa2" if is_unused else "fixed" if self._shape("pos_embed", 3) in _VJEPA_TABLES else None
        positions = self.facts.get("positions", usual)
        if positions is None:
            what = 'whether its positions are V-JEPA\'s ("fixed") or V-JEPA 2\'s ("rotary_vjepa2")'
            raise self._ask(what, '"positions": "rotary_vjepa2"')
        if not positions.startswith("rotary"):
            return {"frames": 16, "resizing": "linear"}
        if self._shape(_MARK, 5)[0] == 1408 and "heads" not in self.facts:
            if not released:
                raise self._ask("how many attention heads it has, and V-JEPA 2's ViT-g has 22 or 16", '"heads": 22')
            self.facts["heads"] = 22
        is_384 = re.search(r"(?<!\d)384(?!\d)", self.path.stem) or (table is not None and table.shape[1] % 24**2 == 0)
        side = released or (384 if is_384 else 256)
        return {"positions": positions, "frames": 16, "fps": 4.0, "input_size": (side, side)}


class _Dinov3File(_BareFile):
    def __init__(self, path: Path, tensors: Tensors, recorded: dict[str, Any]) -> None:
        super().__init__(path, dinov3.with_plain_names(tensors), recorded)
        self._periods = tuple(self.tensors.pop(dinov3.PERIODS, torch.empty(0)).tolist())
        self._width = self._shape(_MARK, 4)[0]
        if heads := self._width // (4 * len(self._periods)) if self._periods else _DINOV3_HEADS.get(self._width):
            self.facts.setdefault("heads", heads)

    def _family_fields(self, head_width: int) -> dict[str, Any]:
        """Of the released ViT-Ls, only the one for satellite images has a norm for local crops."""
        is_satellite = "sat493m" in self.path.name or (self._width == 1024 and "local_cls_norm.weight" in self.tensors)
        return {
            "positions": "rotary_dinov3",
            "rotary_periods": self._periods or dinov3.periods_of(dinov3.BASE, head_width),
            "input_size": 224,
            "norm_eps": 1e-5,
            **(dinov3.SATELLITE if is_satellite else {}),
        }


def _square_side(count: int) -> int | None:
    side = math.isqrt(max(count, 0))
    return side if side and side * side == count else None
