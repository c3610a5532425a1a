"""A method is a pure function from a flat batch to a loss, written as a list of segments that back ends can place."""

from __future__ import annotations

import functools
from typing import Callable, Collection, Dict, Iterable, NamedTuple

import torch
from torch import Tensor, nn

from maskwork.core.models.blocks import Attention, Mlp
from maskwork.core.models.forms import Attend, Select, gelu_erf, gelu_erf_spelled_out, select_by_gather
from maskwork.core.models.spec import ModelSpec
from maskwork.core.models.vit import Pick, VisionTransformer, grid_of
from maskwork.geometry import Grid

Tensors = Dict[str, Tensor]


class Segment(NamedTuple):
    """One step of a method. It reads the batch and the previous segment's tensors, and returns the next one's."""

    name: str
    run: Callable[[Tensors, Tensors], Tensors]
    modules: tuple[str, ...]  # the modules, parameters and buffers that this segment alone uses, by name
    block: int  # the block that it is placed with, counting through the encoder and then the decoder

    def owns(self, tensor_name: str) -> bool:
        return any(tensor_name == name or tensor_name.startswith(name + ".") for name in self.modules)


class Method(nn.Module):
    """The last segment returns `{"output": ...}`: the loss, or a classifier's logits in evaluation mode."""

    predicts_pixels = False  # whether its decoder's head has an output for each value of a patch
    is_dense = False  # whether its output belongs to the places in a view, so that those of tiles are not averaged
    highest_outputs = 0  # of so many first outputs, an image has the highest among its tiles, and not their mean
    borrowed: tuple[str, ...] = ()  # the modules whose weights come from elsewhere at each start, and are not stored

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.encoder = VisionTransformer(spec.encoder)
        self.select: Select = select_by_gather
        self.carried: tuple[str, ...] = ("x",)  # what passes from one segment to the next

    def segments(self) -> list[Segment]:
        """An encoder with nothing on it gives its pooled features."""
        return [Segment("features", self._features, ("encoder",), 0)]

    def _features(self, batch: Tensors, carried: Tensors) -> Tensors:
        return {"output": self.encoder.pool(self.encoder(batch["pixels"]), self.spec.pool)}

    def inputs(self, fields: Collection[str]) -> list[str]:
        """Which of a batch's fields the segments read; the others need not travel to the device."""
        return [name for name in fields if name not in ("index", "bad")] if self.training else ["pixels"]

    def forward(self, batch: Tensors) -> Tensor:
        return self.run(self.segments(), batch)["output"]

    @staticmethod
    def run(segments: Iterable[Segment], batch: Tensors, carried: Tensors | None = None) -> Tensors:
        carried = carried or {}
        for segment in segments:
            carried = segment.run(batch, carried)
        return carried

    def stored(self) -> Tensors:
        """The state dictionary, as a model file has it."""
        return {name: t for name, t in self.state_dict().items() if name.partition(".")[0] not in self.borrowed}

    def restore(self, stored: Tensors) -> None:
        self.load_state_dict({name: stored[name] for name in self.stored()}, strict=not self.borrowed)

    def teacher_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """(teacher, student) parameters, for the back end to keep the first a moving average of the second."""
        return []

    def use_forms(self, select: Select, attend: Attend, spell_out_gelu: bool = False) -> None:
        """Swap in the hardware's forms of token selection, attention and GELU."""
        self.select = select
        for module in self.modules():
            if isinstance(module, Attention):
                module.attend = attend
            elif isinstance(module, Mlp) and module.gelu in (gelu_erf, gelu_erf_spelled_out):
                module.gelu = gelu_erf_spelled_out if spell_out_gelu else gelu_erf

    def grid(self, batch: Tensors) -> Grid:
        return grid_of(batch["pixels"], self.spec.encoder)

    def picker(self, which: Tensor) -> Pick:
        return lambda tokens: self.select(tokens, which)


def block_segments(
    run: Callable[[int, Tensors, Tensors], Tensors], stacks: tuple[str, ...], depth: int, first_block: int = 0
) -> list[Segment]:
    """One segment for each depth, which holds that block of each of `stacks`."""
    return [
        Segment(
            f"{stacks[0]}.blocks.{i}",
            functools.partial(run, i),
            tuple(f"{stack}.blocks.{i}" for stack in stacks),
            first_block + i,
        )
        for i in range(depth)
    ]


def embedding_modules(stack: str) -> tuple[str, ...]:
    return tuple(f"{stack}.{part}" for part in ("patch_embed", "cls_token", "reg_token", "pos_embed", "norm_pre"))


def smooth_l1(error: Tensor) -> Tensor:
    """Of absolute errors. It is spelled out, since PopTorch takes the built-in for a final loss."""
    small = error.clamp(max=1.0)
    return small * (error - 0.5 * small)


def at_least_float32(x: Tensor) -> Tensor:
    """Targets and losses are never computed in half precision."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
