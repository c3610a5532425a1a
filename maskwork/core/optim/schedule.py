"""The learning rate, weight decay and teacher's momentum, as functions of the share of the samples seen."""

from __future__ import annotations

import math
from typing import NamedTuple

from maskwork.config.schema.tasks import PretrainConfig, TrainConfig


class Rates(NamedTuple):
    lr: float
    weight_decay: float
    momentum: float  # of a teacher, for one step
    clip_grad: float | None


def _half_cosine(start: float, end: float, along: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * along)) / 2


def rates_at(config: TrainConfig, progress: float) -> Rates:
    """`progress` runs from 0 to 1. The stretch lengthens every schedule but the warm-up."""
    assert config.lr is not None
    warmup, along = config.warmup_epochs / config.epochs, progress / config.schedule_stretch
    floor = min(config.min_lr, config.lr)
    if progress < warmup:
        lr = config.start_lr + (config.lr - config.start_lr) * progress / warmup
    else:
        decayed = (progress - warmup) / (config.schedule_stretch - warmup)
        courses = {
            "cosine": _half_cosine(config.lr, floor, decayed),
            "linear": config.lr + (floor - config.lr) * decayed,
        }
        lr = courses.get(config.lr_decay, config.lr)
    last_decay = config.weight_decay if config.final_weight_decay is None else config.final_weight_decay
    first, last = config.ema if isinstance(config, PretrainConfig) else (1.0, 1.0)
    clip = config.clip_grad if config.clip_in_warmup or progress >= warmup else None
    return Rates(lr, _half_cosine(config.weight_decay, last_decay, along), first + (last - first) * along, clip)
