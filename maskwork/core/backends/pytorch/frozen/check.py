"""What the precision `fastest` comes to: the machine's fastest, if that is close to float32 on a few of the samples."""

from __future__ import annotations

import logging
import math

import torch
from torch import Tensor

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.pytorch.capabilities import fastest_precision, has_exact_int8
from maskwork.core.backends.pytorch.frozen.model import FrozenModel, Run
from maskwork.core.models.vit import VisionTransformer

log = logging.getLogger(__name__)

_CHECKED = 8
_FEWEST = 128  # views; for fewer, packing and checking take longer than they save
_MOST_ERROR = 0.3  # of the differences between the samples


def has_choice(execution: Execution) -> bool:
    return execution.fastest and not execution.torch.compile and fastest_precision(execution.device) != "float32"


def views_to_check(execution: Execution, count: int) -> list[int]:
    """Spread over all `count`. There are none where float32 is to be used anyway."""
    is_checked = has_choice(execution) and count >= _FEWEST
    return [(2 * part + 1) * count // (2 * _CHECKED) for part in range(_CHECKED) if is_checked]


def checked_precision(run: Run, encoder: VisionTransformer, execution: Execution, pixels: Tensor) -> str:
    """`run` computes in float32."""
    if len(pixels) < 2:
        return "float32"
    fast = fastest_precision(execution.device)
    exact, found = (
        torch.cat([model(part.to(execution.device)) for part in pixels.split(execution.batch.size)])
        for model in (FrozenModel(run, encoder, precision) for precision in ("float32", fast))
    )
    error = relative_error(found, exact)
    is_close = error <= _MOST_ERROR
    log.info(
        "On %d samples, %s is off by %.0f%% of the differences between them, so %s is used.",
        *(len(pixels), fast, 100 * error, "it" if is_close else "float32"),
    )
    return fast if is_close else "float32"


def relative_error(found: Tensor, exact: Tensor) -> float:
    """Each output's error counts against how much that output varies over the samples, as it does for a head."""
    errors, spreads = (found.float() - exact).square().mean(0), exact.float().var(0)
    shares = (errors / spreads.clamp(min=1e-30)).sqrt().clamp(max=3)  # an output may hardly vary at all
    return float(shares.mean()) if errors.isfinite().all() else math.inf


def arithmetic_of(execution: Execution) -> str:
    """Outputs that are stored under different names must not be mixed: a head could learn which is which."""
    assert not execution.fastest, "it has yet to be settled"
    if execution.products == execution.precision:
        return execution.precision
    return f"products in {'int7' if execution.products == 'int8' and not has_exact_int8() else execution.products}"
