"""The masked autoencoder: encode the visible patches, and predict the pixels of the hidden ones.

Attention does not care about order, so the decoder works on tokens in shuffled order, with its positions shuffled
to match. Nothing is put back in image order, and the last block and the head run on hidden patches only.
"""

from __future__ import annotations

import math
from typing import Collection

import torch
from torch import Tensor, nn

from maskwork.core.methods.base import Method, Segment, Tensors, at_least_float32, block_segments, embedding_modules
from maskwork.core.models.initialise import initialise
from maskwork.core.models.spec import ModelSpec
from maskwork.core.models.vit import Decoder, Pick, normalise, to_patches
from maskwork.geometry import kept_tokens


class MAE(Method):
    """`decode_ratio` below 1 decodes and scores only that share of the hidden patches."""

    predicts_pixels = True

    def __init__(self, spec: ModelSpec, decode_ratio: float = 1.0) -> None:
        super().__init__(spec)
        self.decode_ratio = decode_ratio
        self.decoder = Decoder(spec.decoder, spec.encoder, spec.encoder.channels * spec.encoder.patch_size**2)
        initialise(self.encoder, "xavier")
        initialise(self.decoder, "xavier")

    def inputs(self, fields: Collection[str]) -> list[str]:
        return ["pixels", "keep_mat", "restore_mat"] if "keep_mat" in fields else ["pixels", "ids_shuffle"]

    def segments(self) -> list[Segment]:
        depth, decoder_depth = self.encoder.stack.depth, self.decoder.stack.depth
        last = depth + decoder_depth - 1
        return [
            Segment("embed", self._embed, embedding_modules("encoder"), 0),
            *block_segments(self._encode, ("encoder",), depth),
            Segment("project", self._project, ("encoder.norm", "decoder.embed"), depth - 1),
            Segment("add_hidden", self._add_hidden, ("decoder.mask_token", "decoder.pos_embed"), depth),
            *block_segments(self._decode, ("decoder",), decoder_depth, first_block=depth),
            Segment("predict", self._predict, ("decoder.norm", "decoder.pred"), last),
            Segment("loss", self._loss, (), last),
        ]

    def predict(self, batch: Tensors) -> Tensor:
        """`[B, hidden, values]` for the hidden patches, in the order of `ids_shuffle` and the units of `targets`."""
        return self.run(self.segments()[:-1], batch)["x"]

    def targets(self, batch: Tensors) -> Tensor:
        """What `predict` should give, in float32."""
        patches = at_least_float32(self._hidden(batch)(to_patches(batch["pixels"], self.spec.encoder)))
        patches = normalise(patches, self.spec.encoder, patches.dtype)
        if not self.spec.norm_pix_loss:
            return patches
        centred = patches - patches.mean(-1, keepdim=True)
        variance = (centred * centred).sum(-1, keepdim=True) / (patches.shape[-1] - 1)
        return centred * (variance + 1e-6).rsqrt()

    def _counts(self, batch: Tensors) -> tuple[int, int]:
        """How many patches are visible, and how many are decoded."""
        tokens = math.prod(self.grid(batch))
        kept = kept_tokens(tokens, self.spec.mask_ratio)
        return kept, max(1, round((tokens - kept) * self.decode_ratio))

    def _visible(self, batch: Tensors) -> Pick:
        if "keep_mat" in batch:
            return self.picker(batch["keep_mat"].transpose(1, 2))
        return self.picker(batch["ids_shuffle"][:, : self._counts(batch)[0]])

    def _hidden(self, batch: Tensors) -> Pick:
        kept, decoded = self._counts(batch)
        if "restore_mat" in batch:  # its transpose restores image order, so the matrix itself shuffles
            return self.picker(batch["restore_mat"][:, kept : kept + decoded])
        return self.picker(batch["ids_shuffle"][:, kept : kept + decoded])

    def _embed(self, batch: Tensors, carried: Tensors) -> Tensors:
        return {"x": self.encoder.embed(batch["pixels"], self._visible(batch))}

    def _encode(self, i: int, batch: Tensors, carried: Tensors) -> Tensors:
        rotation = self.encoder.rotation(self.grid(batch), carried["x"], lambda table: self._visible(batch)(table))
        return {"x": self.encoder.blocks[i](carried["x"], None, rotation)}

    def _project(self, batch: Tensors, carried: Tensors) -> Tensors:
        return {"x": self.decoder.embed(self.encoder.norm(carried["x"]))}

    def _add_hidden(self, batch: Tensors, carried: Tensors) -> Tensors:
        x, decoder, grid = carried["x"], self.decoder, self.grid(batch)
        parts = [
            decoder.add_positions(x[:, decoder.prefix :], grid, self._visible(batch)),
            decoder.add_positions(decoder.mask_token, grid, self._hidden(batch)),
        ]
        if self.spec.encoder.registers:
            parts.insert(0, x[:, int(self.spec.encoder.class_token) : decoder.prefix])
        if self.spec.encoder.class_token:
            parts.insert(0, x[:, :1] + decoder.pos_embed[:, :1])
        return {"x": torch.cat(parts, dim=1)}

    def _decode(self, i: int, batch: Tensors, carried: Tensors) -> Tensors:
        last = i == self.decoder.stack.depth - 1
        start = self.decoder.prefix + self._counts(batch)[0] if last else 0
        return {"x": self.decoder.blocks[i](carried["x"], start=start)}

    def _predict(self, batch: Tensors, carried: Tensors) -> Tensors:
        return {"x": self.decoder.pred(self.decoder.norm(carried["x"]))}

    def _loss(self, batch: Tensors, carried: Tensors) -> Tensors:
        return {"output": nn.functional.mse_loss(at_least_float32(carried["x"]), self.targets(batch))}
