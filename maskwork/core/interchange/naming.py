"""Renaming weights between our layout and another. One table serves both directions."""

from __future__ import annotations

import logging
import math
from typing import Any, Mapping, NamedTuple, Sequence

import torch

from maskwork.core.methods.base import Method, Tensors
from maskwork.core.methods.classifier import Classifier
from maskwork.core.methods.mae import MAE
from maskwork.core.models.positions import sincos_table
from maskwork.core.models.spec import Architecture, ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.core.weights.transfer import fit_positions
from maskwork.errors import UserError
from maskwork.wording import abbreviate

log = logging.getLogger(__name__)

DINOV2_TABLE, DINOV2_INPUT = (518, 518), (224, 224)  # the released models' position table, and their usual input
CLIP_PIXELS = {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}
_CLIP_EMBEDDINGS = (512, 640, 768, 1024, 1280)  # the widths of the released models' spaces of images and texts


class Naming(NamedTuple):
    """Our names and theirs. What a table leaves out of `block` has the same name on both sides."""

    parts: Mapping[str, str]
    block: Mapping[str, tuple[str, ...]] = {}  # within a block; several names split our tensor evenly
    zero: tuple[str, ...] = ()  # the endings of the names that they do without, which is as if those were zero

    def theirs(self, name: str) -> list[str]:
        part = next(part for part in self.parts if f"{name}.".startswith(f"{part}."))
        rest = name[len(part) :]
        if not part.endswith(".blocks"):
            return [self.parts[part] + rest]
        _, number, *path, leaf = rest.split(".")
        module = ".".join(path)
        if whole := self.block.get(f"{module}.{leaf}"):
            return [f"{self.parts[part]}.{number}.{piece}" for piece in whole]
        return [f"{self.parts[part]}.{number}.{piece}.{leaf}" for piece in self.block.get(module, (module,))]


class Exported(NamedTuple):
    """The contents of a library's folder, and the line that loads it from `{folder}`."""

    tensors: Tensors
    json_files: dict[str, dict[str, Any]]
    model_class: str
    load: str


def timm_naming(norm_after_pool: bool) -> Naming:
    """timm's names, which the research code shares, with those of MAE's decoder."""
    return Naming(
        {
            **{f"encoder.{part}": part for part in ("cls_token", "reg_token", "pos_embed", "patch_embed", "blocks")},
            **{f"decoder.{part}": f"decoder_{part}" for part in ("embed", "pos_embed", "blocks", "norm", "pred")},
            "encoder.norm_pre": "norm_pre",
            "encoder.norm": "fc_norm" if norm_after_pool else "norm",
            "decoder.mask_token": "mask_token",
            "head": "head",
        }
    )


def is_clips_projection(encoder: Architecture, outputs: int, names: Any) -> bool:
    """timm keeps it as a head, though its outputs are no classes."""
    return encoder.pre_norm and outputs in _CLIP_EMBEDDINGS and not names


def to_theirs(tensors: Tensors, naming: Naming) -> Tensors:
    renamed: Tensors = {}
    for ours, tensor in tensors.items():
        names = naming.theirs(ours)
        renamed.update(zip(names, tensor.chunk(len(names))))
    return {name: tensor for name, tensor in renamed.items() if not name.endswith(naming.zero)}


def to_ours(spec: ModelSpec, source: Mapping[str, Any], naming: Naming, origin: str, spare: tuple[str, ...]) -> Weights:
    """Take every weight that `spec` needs, in float32. Only names that begin as one of `spare` may be left over."""
    with torch.device("meta"):
        wanted = {"mae": MAE, "classifier": Classifier, "encoder": Method}[spec.method](spec).state_dict()
    left = {name: tensor for name, tensor in source.items() if isinstance(tensor, torch.Tensor)}
    types = {str(tensor.dtype).replace("torch.", "") for tensor in left.values() if tensor.is_floating_point()}
    pieces: dict[str, list[torch.Tensor]] = {ours: [] for ours in wanted}
    faults = []
    for ours, like in wanted.items():
        names = naming.theirs(ours)
        shape = [len(like) // len(names), *like.shape[1:]]
        for name in names:
            tensor = left.pop(name, torch.zeros(shape) if name.endswith(naming.zero) else None)
            if tensor is None:
                faults.append(f"{name} is missing")
            elif [1] * (len(shape) - tensor.ndim) + list(tensor.shape) != shape:
                faults.append(f"{name} has shape {list(tensor.shape)}, not {shape}")
            elif not tensor.is_floating_point():
                faults.append(f"{name} holds {tensor.dtype}, not floating-point numbers")
            else:
                pieces[ours].append(tensor.reshape(shape))
    unknown = [f"{name} has no place in it" for name in left if not name.startswith(spare)]
    if listed := "; ".join(abbreviate(part, "; ") for part in (faults, unknown) if part):
        raise UserError(
            f"{origin} does not fit a plain vision transformer: {listed}. "
            "It is incomplete, or of an architecture that maskwork cannot build; use other weights."
        )

    changes = [f"{name} is converted to float32" for name in sorted(types - {"float32"})]
    changes += [f"{ending} is taken as zero" for ending in naming.zero]
    changes += [f"{part.rstrip('._')} is dropped" for part in spare if any(name.startswith(part) for name in left)]
    if spec.method != "classifier" and naming.parts["encoder.norm"].endswith(("fc_norm", "pooler.layernorm")):
        changes.append("the norm that followed the pooling becomes the encoder's last")
    if changes:
        log.info("Reading %s: %s.", origin, "; ".join(changes))
    tensors = {ours: torch.cat(parts).float() for ours, parts in pieces.items()}
    return Weights(_with_input_as_stored(spec, tensors, origin), tensors, origin, is_foreign=True)


def _with_input_as_stored(spec: ModelSpec, tensors: Tensors, origin: str) -> ModelSpec:
    """Drop a border that no patch covers, and tell a fixed position table from a learned one by its values."""
    encoder = spec.encoder
    size = tuple(side - side % encoder.patch_size for side in encoder.input_size)
    if size != encoder.input_size:
        log.info("Reading %s: the input size becomes %dx%d, a whole number of patches.", origin, *size)
        encoder = encoder.replace(input_size=size)
    if not encoder.rotary:
        table = sincos_table(encoder.table_grid, encoder.width, encoder.class_token)
        fixed = spec.method != "classifier" and torch.allclose(tensors["encoder.pos_embed"], table, atol=5e-3)
        encoder = encoder.replace(positions="fixed" if fixed else "learned")
    return spec.replace(encoder=encoder)


def at_input_size(weights: Weights, size: Sequence[int] | None = None) -> Weights:
    """With the position table made for the input itself, or for one of another `size`."""
    old = weights.spec.encoder
    new = old.replace(input_size=size or old.input_size, table_size=None)
    table = fit_positions(weights.tensors["encoder.pos_embed"], old, new)
    return weights._replace(
        spec=weights.spec.replace(encoder=new), tensors={**weights.tensors, "encoder.pos_embed": table}
    )


def at_dinov2s_usual_input(encoder: Architecture) -> Architecture:
    """Any other encoder stays as it is."""
    is_dinov2 = encoder.layer_scale and not encoder.rotary and encoder.input_size == DINOV2_TABLE
    return encoder.replace(input_size=DINOV2_INPUT, table_size=DINOV2_TABLE) if is_dinov2 else encoder


def neutral_layer_scales(encoder: Architecture) -> Tensors:
    """For a format that must have some."""
    return {f"encoder.blocks.{i}.ls{n}.gamma": torch.ones(encoder.width) for i in range(encoder.depth) for n in (1, 2)}


def registers_with_their_positions(tensors: Tensors, class_token: bool) -> Tensors:
    """From timm's names, where the table has rows for the registers."""
    if "reg_token" not in tensors or "pos_embed" not in tensors:
        return tensors
    table, registers = tensors["pos_embed"].float(), tensors["reg_token"]
    first, own, patches = table.tensor_split([int(class_token), class_token + registers.shape[1]], dim=1)
    return {**tensors, "reg_token": registers + own, "pos_embed": torch.cat([first, patches], dim=1)}


def floor_safe_ratio(width: int, mlp_ratio: float) -> float:
    """The ratio for a library that floors the width of the MLP, where we round it."""
    hidden = round(width * mlp_ratio)
    return mlp_ratio if math.floor(width * mlp_ratio) == hidden else (hidden + 0.25) / width


_PROFILE = {"mean", "std", "bands", "pixel_range", "pixel_depth", "colours", "eval_view"}


def own_notes(encoder: Architecture, **notes: Any) -> dict[str, Any]:
    """The entry of an export's config that has what the library's own settings cannot say."""
    if encoder.bands or encoder.pixel_range or encoder.eval_view != "centre":
        notes["pixels"] = encoder.model_dump(include=_PROFILE)
    return {"maskwork": notes} if notes else {}


def stored_profile(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.get("maskwork", {}).get("pixels", {}).items() if name in _PROFILE}


def normalisation(encoder: Architecture) -> tuple[list[float], list[float]]:
    """The mean and spread for an export. With a pixel range they are in the files' own units, and so apply it."""
    ranges = encoder.pixel_range or [(0.0, 1.0)] * encoder.channels
    if encoder.pixel_range:
        log.info("The export's mean and std are in the files' own units. Clip values to the pixel_range in its config.")
    if encoder.bands:
        log.info("The export takes the files' bands %s, in that order.", " ".join(map(str, encoder.bands)))
    mean = [low + value * (high - low) for value, (low, high) in zip(encoder.mean, ranges)]
    return mean, [value * (high - low) for value, (low, high) in zip(encoder.std, ranges)]


def not_gelu(origin: str, activation: str) -> UserError:
    return UserError(f"{origin} has the activation {activation}, and maskwork has GELU and SwiGLU. Use other weights.")


def per_channel(values: Any, channels: int) -> list[float]:
    """Configs often keep RGB's three values beside another number of channels."""
    listed = list(values) if isinstance(values, (list, tuple)) else [values]
    return listed if len(listed) == channels else [sum(listed) / len(listed)] * channels


def class_names(names: Any, count: int) -> tuple[str, ...]:
    """From a list, or a mapping from numbers. A class without a name is known by its number."""
    named = {str(key): name for key, name in (names.items() if isinstance(names, dict) else enumerate(names or ()))}
    return tuple(str(named.get(str(number), number)) for number in range(count))
