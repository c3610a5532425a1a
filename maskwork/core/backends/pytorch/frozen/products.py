"""A frozen linear layer, with its weights cast and packed once for the library that runs it."""

from __future__ import annotations

import functools
from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.core.backends.pytorch.capabilities import HAS_PACKED_PRODUCTS, has_exact_int8, prefers_onednn

Product = Callable[[Tensor], Tensor]

_USUAL_ROWS = 1024


def floating_product(weight: Tensor, bias: Tensor, precision: str) -> Product:
    dtype = getattr(torch, precision)
    weight, bias = weight.to(dtype), bias.to(dtype)
    if weight.device.type == "cpu" and prefers_onednn(precision):
        return onednn_product(weight, bias)
    return lambda x: F.linear(x.to(dtype), weight, bias)


def onednn_product(weight: Tensor, bias: Tensor) -> Product:
    dtype, packed = weight.dtype, torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(dtype), packed, bias, "none", [], "")


def square_products(device: str, precision: str, side: int) -> list[Callable[[], Tensor]]:
    """The square of a matrix with that side, in each library that can run it."""
    matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(device, getattr(torch, precision))
    products: list[Product] = [matrix.mm]
    if device == "cpu" and HAS_PACKED_PRODUCTS and (precision == "float32" or prefers_onednn(precision)):
        products.append(onednn_product(matrix, matrix[0]))
    return [functools.partial(product, matrix) for product in products]


class Int8Product:
    """Each token is rounded on a scale of its own, so a sample's result does not depend on the rest of its batch.

    `typical` are some inputs. Their mean is taken out before rounding, and a channel that is far larger than the others
    passes some of its size on to the weights, as in SmoothQuant.
    """

    def __init__(self, weight: Tensor, bias: Tensor, typical: Tensor) -> None:
        typical = typical.flatten(0, -2)
        centre = typical.mean(0)
        sizes = (typical - centre).abs().amax(0), weight.abs().amax(0)
        inputs, weights = (size.clamp(min=1e-3 * float(size.max()) + 1e-20) for size in sizes)
        self._gain = (weights / inputs).sqrt()
        self._shift = -centre * self._gain
        smoothed = weight / self._gain
        # Without VNNI two products are added in 16 bits, which weights of 8 bits could overflow.
        self._steps = smoothed.abs().amax(1).clamp(min=1e-20) / (127 if has_exact_int8() else 63)
        rounded = (smoothed / self._steps[:, None]).round()
        self._packed = torch.ops.onednn.qlinear_prepack(rounded.to(torch.int8), [_USUAL_ROWS, weight.shape[1]])
        self._zeros = torch.zeros(len(weight), dtype=torch.int64)
        self._bias, self._sums = bias + weight @ centre, rounded.sum(1) * self._steps

    def __call__(self, x: Tensor) -> Tensor:
        rows = torch.addcmul(self._shift, x.flatten(0, -2), self._gain)
        low = rows.amin(1, keepdim=True)
        step = (rows.amax(1, keepdim=True) - low).clamp_(min=1e-20) / 255
        zero = low / step
        rounded = rows.mul_(1 / step).add_(0.5 - zero).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise(
            rounded, 1.0, 0, self._packed, self._steps, self._zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        product.addcmul_(zero, self._sums)
        return torch.addcmul(self._bias, product, step, out=product).view(*x.shape[:-1], -1)
