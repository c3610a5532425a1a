"""From settings to a model's description, and from a description or stored weights to the model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Callable, Mapping

import torch

from maskwork.config.resolving.sizes import DECODER_SIZES, Sizes
from maskwork.core.interchange.opening import open_weights
from maskwork.core.methods.base import Method
from maskwork.core.models.spec import Architecture, ModelSpec, Stack
from maskwork.core.weights.model_file import Weights, WrongChecksum, load_strictly, with_prefix
from maskwork.datasets.transforms.clips import Clips
from maskwork.datasets.transforms.views import EvaluationViews
from maskwork.errors import UserError
from maskwork.geometry import Shape
from maskwork.jobs.methods import METHODS, MethodConfig

_SETTING_OF = {
    "width": "embed_dim",
    "depth": "depth",
    "heads": "num_heads",
    "mlp_ratio": "mlp_ratio",
    "patch_size": "patch_size",
    "input_size": "input_size",
    "gelu": "gelu_type",
}
_VIDEO_SETTINGS = ("tubelet_size", "frame_stride", "fps")
_STACK = ("width", "depth", "heads")


def settings_of(spec: ModelSpec, method: MethodConfig) -> dict[str, Any]:
    """The settings that describe starting weights, as far as they bear on this method."""
    encoder = spec.encoder
    settings = {setting: getattr(encoder, name) for name, setting in _SETTING_OF.items()}
    if encoder.video:
        settings.update({name: getattr(encoder, name) for name in _VIDEO_SETTINGS})
        settings.update(rotary=encoder.rotary, frames=[encoder.frames])
    if spec.decoder and spec.method == method.stored_as:
        settings.update(zip(DECODER_SIZES, spec.decoder.sizes))
    return settings


def spec_of(
    method: MethodConfig, sizes: Sizes, head: Mapping[str, Any], start: Weights | None, pixels: Mapping[str, Any]
) -> ModelSpec:
    """What no setting covers is taken over from the starting weights."""
    fields = {**(dict(start.spec.encoder) if start else {}), **pixels, "table_size": None}
    fields.update({name: getattr(sizes, setting) for name, setting in _SETTING_OF.items()})
    if sizes.frames:
        fields.update({name: getattr(sizes, name) for name in _VIDEO_SETTINGS}, frames=max(sizes.frames))
    if not (start and start.spec.encoder.rotary):
        is_rotary = sizes.frames and sizes.rotary
        fields.update({"positions": "rotary", "class_token": False} if is_rotary else {"positions": "fixed"})
    encoder = Architecture(**fields)
    decoder = Stack.model_validate(dict(zip(_STACK, sizes.decoder))) if sizes.decoder else None
    if start and (own := start.spec.decoder) and sizes.decoder == own.sizes and start.spec.method == method.stored_as:
        decoder = own  # with its own kind of MLP
    usual = {"method": method.stored_as, "encoder": encoder, "decoder": decoder, **head}
    if start and method.adapts:
        usual["adapted_from"] = _first_start(start)
    return ModelSpec.model_validate({**usual, **method.describe(encoder)})


def _first_start(start: Weights) -> str | None:
    if method_of(start).adapts:
        return start.spec.adapted_from
    return os.path.abspath(start.origin) if os.path.exists(start.origin) else start.origin


def untrained(method: MethodConfig, spec: ModelSpec, seed: int = 0) -> Method:
    """The starting weights depend on `seed` alone. Global random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return method.build(spec)


def method_of(weights: Weights) -> MethodConfig:
    entries: list[type[MethodConfig]] = [*METHODS.values(), MethodConfig]
    for entry in entries:
        if entry.stored_as == weights.spec.method:
            return entry()
    raise UserError(f"{weights.origin} is of the method {weights.spec.method!r}, which is unknown. Upgrade maskwork.")


def open_model(model: str | Path) -> Weights:
    try:
        return open_weights(model)
    except WrongChecksum as error:
        build(error.weights)  # names the weight, where one is missing
        raise


def build(weights: Weights, kind: Callable[[ModelSpec], Method] | None = None) -> Method:
    """The method, or that `kind` of one, with these weights: on the CPU, in float32 and in evaluation mode."""
    with torch.device("meta"):  # starting weights would only be thrown away
        method = (kind or method_of(weights).build)(weights.spec)
    load_strictly(method.to_empty(device="cpu"), weights.tensors, weights.origin)
    return method.eval()


def to_train_from(weights: Weights) -> Weights:
    """Of a model with two encoders, training goes on with the adapted one, under a new head."""
    if not weights.spec.adapted:
        return weights
    spec = ModelSpec(method=MethodConfig.stored_as, encoder=weights.spec.adapted.encoder, pool=weights.spec.pool)
    return weights._replace(spec=spec, tensors=with_prefix(weights.tensors, "adapted."))


def encoder_of(weights: Weights, pool: Any = "mean") -> Weights:
    """The one encoder that goes downstream."""
    weights = to_train_from(weights)
    if pool not in ("mean", "cls"):
        raise UserError(f"pool cannot be {pool!r}: it is mean or cls.")
    if pool == "cls" and not weights.spec.encoder.class_token:
        raise UserError("This encoder has no class token. Use the pool mean.")
    kept = with_prefix(weights.tensors, f"{method_of(weights).downstream}.")
    spec = ModelSpec(method=MethodConfig.stored_as, encoder=weights.spec.encoder, pool=pool)
    return weights._replace(spec=spec, tensors={f"encoder.{name}": tensor for name, tensor in kept.items()})


def for_single_tiles(weights: Weights) -> Weights:
    """For samples that are each one tile, at the size of the input."""
    if not weights.spec.encoder.tile:
        return weights
    encoder = weights.spec.encoder.replace(tile=None, glass=None, eval_view="whole")
    return weights._replace(spec=weights.spec.replace(encoder=encoder))


def open_with_head(model: str | Path, opened: Weights | None = None) -> Weights:
    weights = opened or open_model(model)
    if not weights.spec.target:
        raise UserError(
            f"{model} is not a classifier, and has no other head. Fine-tune it first, or judge its features with "
            "`maskwork probe`."
        )
    return weights


def clips_of(encoder: Architecture, num_clips: int = 1) -> Clips:
    return Clips(encoder.frame_stride, encoder.fps, num_clips if encoder.video else 1)


def views_of(encoder: Architecture, num_clips: int = 1) -> EvaluationViews:
    """What the encoder is shown in evaluation."""
    shape = Shape(*encoder.input_size, encoder.frames, 1)
    return EvaluationViews(shape, clips_of(encoder, num_clips), encoder.eval_view == "whole", encoder.zoom)
