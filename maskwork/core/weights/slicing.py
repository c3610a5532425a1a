"""Slicing a narrower or shallower student from its teacher.

The student's residual stream is the teacher's, projected on its main directions. It has the teacher's first blocks, and
of each the heads and hidden units that add most to that stream. Each layer starts as the teacher's, with the norm
before it or the layer scale after it folded in. Ridge regression on a sample then makes up for what was left out.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwork.core.models.blocks import Attention, Block, GatedMlp, LayerScale, Mlp
from maskwork.core.models.spec import Architecture
from maskwork.core.models.vit import VisionTransformer, grid_of
from maskwork.core.weights.transfer import fit_positions

_RIDGE = 1.0  # what the teacher's own weights count for, in tokens for each input of a layer
_STREAM = 3.0  # its deviation; a smaller one changes more at each step, and did worse
_KIND = {"class_token", "registers", "gated_mlp", "gelu", "norm_eps", "pre_norm", "resizing", "rotary_periods"}


class _Branch(NamedTuple):
    """Half of a block: a norm, a layer into some units, and a layer from them back to the stream."""

    norm: nn.LayerNorm
    module: Attention | Mlp | GatedMlp
    first: nn.Linear
    last: nn.Linear
    scale: nn.Module

    @property
    def unit(self) -> int:
        """Inputs of the last layer that are kept or dropped together."""
        return self.last.in_features // self.module.heads if isinstance(self.module, Attention) else 1

    def units(self, x: Tensor, rotation: Tensor | None) -> Tensor:
        """The last layer's inputs."""
        seen: list[Tensor] = []
        with self.last.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            self.module(self.norm(x), *((None, rotation, 0) if isinstance(self.module, Attention) else ()))
        return seen[0]

    def after(self, x: Tensor, units: Tensor) -> Tensor:
        return x + self.scale(self.last(units))


def _branches(blocks: nn.ModuleList) -> Iterator[_Branch]:
    for block in blocks:
        assert isinstance(block, Block)
        yield _Branch(block.norm1, block.attn, block.attn.qkv, block.attn.proj, block.ls1)
        yield _Branch(block.norm2, block.mlp, block.mlp.fc1, block.mlp.fc2, block.ls2)


def as_slice_of(student: Architecture, teacher: Architecture) -> Architecture:
    """The student's sizes and input, with the teacher's kind of tokens, positions and blocks."""
    return student.replace(
        **teacher.model_dump(include=_KIND), positions=teacher.positions if teacher.rotary else "fixed"
    )


@torch.no_grad()
def slice_encoder(student: VisionTransformer, teacher: VisionTransformer, pixels: Tensor) -> None:
    """Set all weights of `student`, a new encoder that is `as_slice_of` the teacher and takes the same patches."""
    x = teacher.embed(pixels)
    rotation = teacher.rotation(grid_of(pixels, teacher.architecture), x)
    kept = list(_branches(teacher.blocks))[: 2 * student.stack.depth]
    basis, gain = _main_directions(kept, x, rotation, student.stack.width)
    projection = gain * basis
    if teacher.architecture.pre_norm:
        projection = _slice_first_norm(student.norm_pre, teacher.norm_pre, x, projection)
    _slice_embedding(student, teacher, projection)
    stream = student.embed(pixels)
    for own, source in zip(_branches(student.blocks), kept):
        units = source.units(x, rotation)
        after = source.after(x, units)
        to_stream = gain * basis * (source.scale.gamma[:, None] if isinstance(source.scale, LayerScale) else 1)
        outputs = to_stream.T @ source.last.weight
        shares = 1 / after.std(-1, keepdim=True)  # the next norm makes every token count the same
        columns = _strongest(units, shares, outputs, source.unit, own.last.in_features)
        parts = range(0, source.first.out_features, source.last.in_features)  # query, key and value; gate and value
        rows = torch.cat([columns + start for start in parts])

        inputs, bias = source.first.weight[rows], source.first.bias[rows]
        length = (_standardised(x) @ basis).square().mean(-1).sqrt().mean()  # which the student's norm makes 1
        _set(own.first, length * (inputs * source.norm.weight) @ basis, bias + inputs @ source.norm.bias)
        refit(own.first, own.norm(stream), F.linear(source.norm(x), inputs, bias))
        _set(own.last, outputs[:, columns], source.last.bias @ to_stream)
        own_units = own.units(stream, rotation)
        refit(own.last, own_units, after @ (gain * basis) - stream, shares)
        x, stream = after, own.after(stream, own_units)


@torch.no_grad()
def refit(layer: nn.Linear, inputs: Tensor, wanted: Tensor, shares: Tensor | None = None) -> None:
    """Move `layer` towards giving `wanted` for `inputs`, the further the more tokens there are."""
    weights = (torch.ones_like(inputs[..., :1]) if shares is None else shares.square()).reshape(-1, 1)
    weights = weights / weights.sum()
    inputs, errors = inputs.flatten(0, -2), (wanted - layer(inputs)).flatten(0, -2)
    centre = (weights * inputs).sum(0)
    weighted = weights * (inputs - centre)
    covariance = (weighted.T @ (inputs - centre)).double()
    covariance.diagonal().add_(_RIDGE * covariance.trace() / len(inputs) + 1e-12)
    change = torch.linalg.solve(covariance, (weighted.T @ errors).double()).T.to(inputs.dtype)
    _set(layer, layer.weight + change, layer.bias + (weights * errors).sum(0) - change @ centre)


def _main_directions(branches: list[_Branch], x: Tensor, rotation: Tensor | None, width: int) -> tuple[Tensor, float]:
    """The projection `[teacher's width, width]`, and a gain for the projected stream.

    Its channels add up to zero, so that the student's norms take nothing away. DINOv2's own stream is so small
    that, without the gain, one step of the usual size would wipe it out.
    """
    moments, deviations = x.new_zeros(x.shape[-1], x.shape[-1]), []
    for branch in branches:
        normed = _standardised(x).flatten(0, 1)
        moments += normed.T @ normed
        deviations.append(x.std(-1).median())
        x = branch.after(x, branch.units(x, rotation))
    allowed = _with_zero_sum(len(moments))
    directions = (
        allowed @ torch.linalg.eigh(allowed.T @ moments.double() @ allowed).eigenvectors.flip(1)[:, : width - 1]
    )
    return (directions @ _with_zero_sum(width).T).to(x.dtype), _STREAM / float(torch.stack(deviations).mean())


def _with_zero_sum(width: int) -> Tensor:
    """Orthonormal columns that span such vectors. Being cosines, each spreads over all channels."""
    places = torch.arange(width, dtype=torch.float64)
    return F.normalize(torch.cos(torch.pi / width * (places[:, None] + 0.5) * places[1:]), dim=0)


def _slice_first_norm(own: nn.LayerNorm, source: nn.LayerNorm, x: Tensor, projection: Tensor) -> Tensor:
    """Gives the projection of what goes into the norm, with the teacher's gains folded in. `x` came out of it."""
    own.weight.fill_(((x - source.bias) @ projection).square().mean(-1).sqrt().mean())
    own.bias.copy_(source.bias @ projection)
    scaled = source.weight[:, None] * projection
    return scaled - scaled.mean(0)


def _slice_embedding(student: VisionTransformer, teacher: VisionTransformer, projection: Tensor) -> None:
    new, old, source = student.architecture, teacher.architecture, teacher.patch_embed.proj
    assert source.bias is not None
    kernel = torch.einsum("oc...,ow->wc...", source.weight, projection)
    # The two may normalise their pixels differently.
    ratio = kernel.new_tensor(new.std) / kernel.new_tensor(old.std)
    shift = (kernel.new_tensor(new.mean) - kernel.new_tensor(old.mean)) / kernel.new_tensor(old.std)
    tensors = {name: t @ projection for name, t in teacher.state_dict().items() if "." not in name}
    if "pos_embed" in tensors:
        tensors["pos_embed"] = fit_positions(tensors["pos_embed"], old, new)
    tensors["patch_embed.proj.weight"] = torch.einsum("wc...,c->wc...", kernel, ratio)
    tensors["patch_embed.proj.bias"] = source.bias @ projection + kernel.flatten(2).sum(2) @ shift
    student.load_state_dict(tensors, strict=False)


def _strongest(units: Tensor, shares: Tensor, outputs: Tensor, size: int, count: int) -> Tensor:
    """The `count` columns, in groups of `size`, that move the stream most."""
    varying = ((units - units.mean((0, 1))) * shares).reshape(-1, units.shape[-1] // size, size)
    groups = outputs.reshape(len(outputs), -1, size)
    power = (torch.einsum("tgi,tgj->gij", varying, varying) * torch.einsum("wgi,wgj->gij", groups, groups)).sum((1, 2))
    return (power.topk(count // size).indices.sort().values[:, None] * size + torch.arange(size)).flatten()


def _standardised(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-12)


def _set(layer: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    layer.weight.copy_(weight)
    layer.bias.copy_(bias)
