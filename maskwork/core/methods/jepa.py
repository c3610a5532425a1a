"""I-JEPA and V-JEPA: from a context, predict a moving-average teacher's features at the targets.

Masks are padded to fixed lengths. Padding is shut out of attention as keys and out of the loss, so it changes nothing.
For each mask config m, a sample's context blocks are separate sequences in the encoder (`x_m`), and so is each pair
of a context and a target block in the predictor.
"""

from __future__ import annotations

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwork.core.methods.base import (
    Method,
    Segment,
    Tensors,
    at_least_float32,
    block_segments,
    embedding_modules,
    smooth_l1,
)
from maskwork.core.models.initialise import initialise
from maskwork.core.models.spec import ModelSpec
from maskwork.core.models.vit import Decoder, Pick


def _key_bias(valid: Tensor, like: Tensor) -> Tensor:
    """`[..., K]` flags to `[sequences, 1, 1, K]`. The value is finite, since an IPU's half precision needs that."""
    return ((valid.to(like.dtype) - 1) * 1e4).reshape(-1, 1, 1, valid.shape[-1])


def _pair_up(context: Tensor, target: Tensor) -> Tensor:
    """`[B, contexts, Kc, ...]` and `[B, targets, Kt, ...]` to `[B, contexts * targets, Kc + Kt, ...]`."""
    pairs = (len(context), context.shape[1], target.shape[1])
    context = context[:, :, None].expand(*pairs, *context.shape[2:])
    return torch.cat([context, target[:, None].expand(*pairs, *target.shape[2:])], dim=3).flatten(1, 2)


class JEPA(Method):
    def __init__(self, spec: ModelSpec, init: str = "normal", rescale_blocks: bool = False) -> None:
        super().__init__(spec)
        self.decoder = Decoder(spec.decoder, spec.encoder, spec.encoder.width, spec.mask_configs)
        initialise(self.encoder, init, rescale_blocks)
        initialise(self.decoder, init, rescale_blocks)
        if spec.encoder.video:
            nn.init.zeros_(self.decoder.mask_token)
        self.teacher = copy.deepcopy(self.encoder).requires_grad_(False)
        self._configs = range(spec.mask_configs)
        self.carried = (*(f"x_{m}" for m in self._configs), "teacher")

    def teacher_pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.teacher.parameters(), self.encoder.parameters()))

    def segments(self) -> list[Segment]:
        depth, predictor_depth = self.encoder.stack.depth, self.decoder.stack.depth
        return [
            Segment("embed", self._embed, (*embedding_modules("encoder"), *embedding_modules("teacher")), 0),
            *block_segments(self._encode, ("encoder", "teacher"), depth),
            Segment("project", self._project, ("encoder.norm", "teacher.norm", "decoder.embed"), depth - 1),
            Segment("add_targets", self._add_targets, ("decoder.mask_token", "decoder.pos_embed"), depth),
            *block_segments(self._decode, ("decoder",), predictor_depth, first_block=depth),
            Segment("loss", self._loss, ("decoder.norm", "decoder.pred"), depth + predictor_depth - 1),
        ]

    def _blocks(self, ids: Tensor) -> Pick:
        """Picks `ids` `[B, blocks, K]` as `[B * blocks, K, D]`."""
        pick = self.picker(ids.flatten(1))
        return lambda tokens: pick(tokens).reshape(-1, ids.shape[2], tokens.shape[2])

    def _embed(self, batch: Tensors, carried: Tensors) -> Tensors:
        pixels = batch["pixels"]
        out = {f"x_{m}": self.encoder.embed(pixels, self._blocks(batch[f"context_{m}"])) for m in self._configs}
        return {**out, "teacher": self.teacher.embed(pixels).detach()}

    def _encode(self, i: int, batch: Tensors, carried: Tensors) -> Tensors:
        # A pipeline marks all that it receives as needing gradients, so the teacher's input is detached as well.
        grid, seen = self.grid(batch), carried["teacher"].detach()
        out = {}
        for m in self._configs:
            x = carried[f"x_{m}"]
            rotation = self.encoder.rotation(grid, x, self._blocks(batch[f"context_{m}"]))
            out[f"x_{m}"] = self.encoder.blocks[i](x, _key_bias(batch[f"context_valid_{m}"], x), rotation)
        return {**out, "teacher": self.teacher.blocks[i](seen, None, self.teacher.rotation(grid, seen)).detach()}

    def _project(self, batch: Tensors, carried: Tensors) -> Tensors:
        out = {f"x_{m}": self.decoder.embed(self.encoder.norm(carried[f"x_{m}"])) for m in self._configs}
        return {**out, "teacher": self.teacher.norm(carried["teacher"].detach()).detach()}

    def _add_targets(self, batch: Tensors, carried: Tensors) -> Tensors:
        grid, out = self.grid(batch), dict(carried)
        for m in self._configs:
            context_ids, target_ids = batch[f"context_{m}"], batch[f"target_{m}"]
            context = self.decoder.add_positions(carried[f"x_{m}"], grid, self._blocks(context_ids))
            token = self.decoder.mask_token[m].expand(
                target_ids.shape[0] * target_ids.shape[1], target_ids.shape[2], -1
            )
            target = self.decoder.add_positions(token, grid, self._blocks(target_ids))
            pairs = _pair_up(context.reshape(*context_ids.shape, -1), target.reshape(*target_ids.shape, -1))
            out[f"x_{m}"] = pairs.flatten(0, 1)
        return out

    def _decode(self, i: int, batch: Tensors, carried: Tensors) -> Tensors:
        out = dict(carried)
        for m in self._configs:
            x, context_ids = carried[f"x_{m}"], batch[f"context_{m}"]
            valid = _pair_up(batch[f"context_valid_{m}"], batch[f"target_valid_{m}"])
            rotation = self.decoder.rotation(
                self.grid(batch), x, self._blocks(_pair_up(context_ids, batch[f"target_{m}"]))
            )
            start = context_ids.shape[2] if i == self.decoder.stack.depth - 1 else 0
            out[f"x_{m}"] = self.decoder.blocks[i](x, _key_bias(valid, x), rotation, start=start)
        return out

    def _loss(self, batch: Tensors, carried: Tensors) -> Tensors:
        losses = []
        for m in self._configs:
            ids = batch[f"target_{m}"]
            wanted = at_least_float32(self._blocks(ids)(carried["teacher"].detach()))
            wanted = F.layer_norm(wanted, wanted.shape[-1:], eps=1e-5).reshape(len(ids), 1, -1, wanted.shape[-1])
            predicted = at_least_float32(self.decoder.pred(self.decoder.norm(carried[f"x_{m}"])))
            error = (predicted.reshape(len(ids), -1, *wanted.shape[2:]) - wanted).abs()
            if self.spec.jepa_loss == "smooth_l1":
                error = smooth_l1(error)
            valid = batch[f"target_valid_{m}"].flatten(1).to(error.dtype)
            losses.append(((error.mean(3).mean(1) * valid).sum(1) / valid.sum(1)).mean())
        return {"output": torch.stack(losses).mean()}
