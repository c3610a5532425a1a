"""Masked distillation: from some of the patches, predict what a frozen teacher, which sees them all, makes of them.

The teacher's blocks are shared out among the student's, so that a pipeline spreads both. Where the batch brings the
teacher's tokens along, the graph has no teacher.
"""

from __future__ import annotations

import functools
import math
from typing import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwork.core.methods.base import Method, Segment, Tensors, at_least_float32, embedding_modules, smooth_l1
from maskwork.core.models.initialise import initialise
from maskwork.core.models.spec import Architecture, ModelSpec
from maskwork.core.models.vit import Pick, VisionTransformer
from maskwork.geometry import kept_tokens


def targets_of(tokens: Tensor, teacher: Architecture, with_class: bool) -> Tensor:
    """Each of a teacher's output tokens with its own mean and spread taken out, and without the registers."""
    patches = tokens[:, teacher.class_token + teacher.registers :]
    wanted = at_least_float32(torch.cat([tokens[:, :1], patches], dim=1) if with_class else patches)
    return F.layer_norm(wanted, wanted.shape[-1:], eps=1e-5)


def compares_class_tokens(spec: ModelSpec) -> bool:
    return bool(spec.teacher and spec.teacher.encoder.class_token and spec.encoder.class_token)


class Distillation(Method):
    """With `runs_teacher`, the teacher is on the meta device until it is given its weights."""

    borrowed = ("teacher",)

    def __init__(self, spec: ModelSpec, runs_teacher: bool = True) -> None:
        super().__init__(spec)
        assert spec.teacher
        initialise(self.encoder, "xavier")
        self.projection = nn.Linear(spec.encoder.width, spec.teacher.encoder.width)
        self._runs_teacher, self._with_class = runs_teacher, compares_class_tokens(spec)
        self._teacher_depth = spec.teacher.encoder.depth if runs_teacher else 0
        if runs_teacher:
            with torch.device("meta"):
                self.teacher = VisionTransformer(spec.teacher.encoder).requires_grad_(False)
            self.carried = ("x", "teacher")

    def inputs(self, fields: Collection[str]) -> list[str]:
        return ["pixels", "ids_shuffle", *([] if self._runs_teacher else ["teacher_tokens"])]

    def segments(self) -> list[Segment]:
        depth = self.encoder.stack.depth
        blocks = [
            Segment(
                f"encoder.blocks.{i}",
                functools.partial(self._encode, i),
                (f"encoder.blocks.{i}", *(f"teacher.blocks.{j}" for j in self._beside(i))),
                i,
            )
            for i in range(depth)
        ]
        return [
            Segment("embed", self._embed, (*embedding_modules("encoder"), *embedding_modules("teacher")), 0),
            *blocks,
            Segment("loss", self._loss, ("encoder.norm", "projection", "teacher.norm"), depth - 1),
        ]

    def _beside(self, block: int) -> range:
        """The teacher's blocks that run with this one of the student's."""
        depth = self.encoder.stack.depth
        return range(block * self._teacher_depth // depth, (block + 1) * self._teacher_depth // depth)

    def _visible(self, batch: Tensors) -> Pick:
        return self.picker(batch["ids_shuffle"][:, : kept_tokens(math.prod(self.grid(batch)), self.spec.mask_ratio)])

    def _embed(self, batch: Tensors, carried: Tensors) -> Tensors:
        out = {"x": self.encoder.embed(batch["pixels"], self._visible(batch))}
        return {**out, "teacher": self.teacher.embed(batch["pixels"]).detach()} if self._runs_teacher else out

    def _encode(self, i: int, batch: Tensors, carried: Tensors) -> Tensors:
        grid, x = self.grid(batch), carried["x"]
        out = {**carried, "x": self.encoder.blocks[i](x, None, self.encoder.rotation(grid, x, self._visible(batch)))}
        for j in self._beside(i):  # a pipeline marks all that it receives as needing gradients
            seen = out["teacher"].detach()
            out["teacher"] = self.teacher.blocks[j](seen, None, self.teacher.rotation(grid, seen)).detach()
        return out

    def _loss(self, batch: Tensors, carried: Tensors) -> Tensors:
        x = carried["x"]
        if self.encoder.prefix != self._with_class:
            patches = x[:, self.encoder.prefix :]
            x = torch.cat([x[:, :1], patches], dim=1) if self._with_class else patches
        predicted = at_least_float32(self.projection(self.encoder.norm(x)))
        wanted = self._wanted(batch, carried) if self._runs_teacher else batch["teacher_tokens"].to(predicted.dtype)
        return {"output": smooth_l1((predicted - wanted).abs()).mean()}

    def _wanted(self, batch: Tensors, carried: Tensors) -> Tensor:
        tokens, prefix = self.teacher.norm(carried["teacher"].detach()), self.teacher.prefix
        seen = self._visible(batch)(tokens[:, prefix:]).to(tokens.dtype)
        seen = torch.cat([tokens[:, :prefix], seen], dim=1) if prefix else seen
        return targets_of(seen, self.teacher.architecture, self._with_class).detach()
