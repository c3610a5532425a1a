"""Starting a new model from trained weights: what fits is taken, and whatever is adapted or dropped is logged."""

from __future__ import annotations

import logging

import torch

from maskwork.core.methods.base import Method, Tensors
from maskwork.core.models.positions import resize_table
from maskwork.core.models.spec import Architecture, ModelSpec
from maskwork.core.models.vit import VisionTransformer
from maskwork.core.weights.channels import channel_change, fit_channels
from maskwork.core.weights.model_file import Weights, load_strictly, with_prefix

log = logging.getLogger(__name__)


def fit_positions(table: torch.Tensor, old: Architecture, new: Architecture) -> torch.Tensor:
    patches = resize_table(table.float()[:, int(old.class_token) :], old.table_grid, new.table_grid, old.resizing)
    return torch.cat([table[:, : int(new.class_token)].float(), patches], dim=1)


def fit_patches(kernel: torch.Tensor, side: int) -> torch.Tensor:
    """A patch embedding for another `side`. It gives what `kernel` gives for the patch once that is resized."""
    old = kernel.shape[-1]
    resizing = resize_table(torch.eye(side)[None], (side,), (old,), "antialiased")[0]
    return resizing.T @ kernel @ resizing


def has_same_head(old: ModelSpec, new: ModelSpec) -> bool:
    names = "target", "outputs", "target_facts", "pool", "patch_memory"
    return all(getattr(old, name) == getattr(new, name) for name in names)


def start_from(method: Method, weights: Weights, downstream: Weights) -> None:
    """Take the encoder of `downstream`, and the decoder or head of `weights` where `method` has the same one."""
    old, new = weights.spec, method.spec
    changes = []

    def load(part: str, tensors: Tensors | None = None) -> None:
        tensors = with_prefix(weights.tensors, f"{part}.") if tensors is None else tensors
        if "pos_embed" in tensors:
            tensors = {**tensors, "pos_embed": fit_positions(tensors["pos_embed"], old.encoder, new.encoder)}
        tensors = fit_channels(tensors, old.encoder, new.encoder, method.predicts_pixels)
        load_strictly(method.get_submodule(part), tensors, weights.origin)

    for part, module in method.named_children():
        if isinstance(module, VisionTransformer) and part not in method.borrowed:  # JEPA's teacher is one too
            own = old.method == new.method
            encoder = with_prefix(weights.tensors, f"{part}.") if own else with_prefix(downstream.tensors, "encoder.")
            if new.target and new.pool == "mean" and not (old.target and old.pool == "mean"):
                encoder.update(module.norm.state_dict(prefix="norm."))
                changes.append("the last norm is new, since it now follows the pooling")
            load(part, encoder)
    if old.encoder.table_grid != new.encoder.table_grid and not new.encoder.rotary:
        before, after = ("x".join(map(str, spec.encoder.table_grid)) for spec in (old, new))
        changes.append(f"positions are resized from {before} to {after}")
    if change := channel_change(old.encoder, new.encoder):
        changes.append(change)
    if old.encoder.class_token and not new.encoder.class_token:
        changes.append("the class token is dropped")
    if old.encoder.registers and not new.encoder.registers:
        changes.append("the register tokens are dropped")
    if old.teacher and new.teacher and old.teacher.digest == new.teacher.digest:
        load("projection")
    if old.method == new.method and hasattr(method, "projector"):
        load("projector")
    if new.decoder and (old.method, old.decoder, old.mask_configs) == (new.method, new.decoder, new.mask_configs):
        load("decoder")
    elif old.decoder or new.decoder:
        changes.append("the decoder is new" if new.decoder else "the decoder is dropped")
    if new.target and has_same_head(old, new):
        load("head")
        if old.threshold:
            method.get_parameter("head.bias").data -= torch.tensor(old.threshold.offsets)
            changes.append("the threshold of --min_recall is dropped")
    elif old.target or new.target:
        changes.append("the head is new" if new.target else "the head is dropped")
    log.info("Starting from %s%s.", weights.origin, ": " + "; ".join(changes) if changes else "")
