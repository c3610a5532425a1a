"""Starting a new model from trained weights: what fits is taken, and whatever is adapted or dropped is logged."""

from __future__ import annotations

import logging

import torch

from maskwork.core.methods.base import Method, Tensors
from maskwork.core.models.positions import resize_table
from maskwork.core.models.spec import Architecture
from maskwork.core.weights.model_file import Weights, check_complete, with_prefix

log = logging.getLogger(__name__)


def _fit_positions(tensors: Tensors, old: Architecture, new: Architecture) -> Tensors:
    if "pos_embed" not in tensors:
        return tensors
    table, prefix = tensors["pos_embed"].float(), int(old.class_token)
    patches = resize_table(table[:, prefix:], old.grid, new.grid)
    return {**tensors, "pos_embed": torch.cat([table[:, : int(new.class_token)], patches], dim=1)}


def start_from(method: Method, weights: Weights) -> None:
    """Load the encoder of `weights` into `method`, and its decoder or head where `method` has the same one."""
    old, new = weights.spec, method.spec
    changes = []

    def load(part: str, tensors: Tensors) -> None:
        module = method.get_submodule(part)
        tensors = _fit_positions(tensors, old.encoder, new.encoder)
        check_complete(module, tensors, weights.origin)
        module.load_state_dict({name: tensors[name] for name in module.state_dict()})

    encoder = weights.encoder_tensors()
    if new.method == "classifier" and new.pool == "mean" and (old.method, old.pool) != ("classifier", "mean"):
        encoder.update(method.encoder.norm.state_dict(prefix="norm."))
        changes.append("the last norm is new, since it now follows the pooling")
    if new.method == "jepa":
        load("teacher", encoder)
    load("encoder", with_prefix(weights.tensors, "encoder.") if old.method == new.method == "jepa" else encoder)

    if old.encoder.grid != new.encoder.grid and not new.encoder.rotary:
        before, after = ("x".join(map(str, spec.encoder.grid)) for spec in (old, new))
        changes.append(f"positions are resized from {before} to {after}")
    if old.encoder.class_token and not new.encoder.class_token:
        changes.append("the class token is dropped")
    if new.decoder and (old.method, old.decoder, old.mask_configs) == (new.method, new.decoder, new.mask_configs):
        load("decoder", with_prefix(weights.tensors, "decoder."))
    elif old.decoder or new.decoder:
        changes.append("the decoder is new" if new.decoder else "the decoder is dropped")
    if new.classes and (old.classes, old.pool) == (new.classes, new.pool):
        load("head", with_prefix(weights.tensors, "head."))
    elif old.classes or new.classes:
        changes.append("the head is new" if new.classes else "the head is dropped")
    log.info("Starting from %s%s.", weights.origin, ": " * bool(changes) + "; ".join(changes))
