"""What is trained: MAE, JEPA and classification."""

from __future__ import annotations

import torch

from maskwork.core.methods.base import Method
from maskwork.core.methods.classifier import Classifier
from maskwork.core.methods.jepa import JEPA
from maskwork.core.methods.mae import MAE
from maskwork.core.models.spec import ModelSpec


def build_method(
    spec: ModelSpec,
    seed: int = 0,
    *,
    decode_ratio: float = 1.0,
    init: str = "normal",
    rescale_blocks: bool = False,
    smoothing: float = 0.0,
) -> Method:
    """A method with starting weights that depend on `seed` alone. Global random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if spec.method == "mae":
            return MAE(spec, decode_ratio)
        if spec.method == "jepa":
            return JEPA(spec, init, rescale_blocks)
        return Classifier(spec, smoothing) if spec.method == "classifier" else Method(spec)
