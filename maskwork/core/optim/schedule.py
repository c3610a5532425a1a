"""How a run is optimised. Rate, decay and a teacher's momentum are functions of the share of the samples seen."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from maskwork.config.schema.training import ScheduleSettings


class Rates(NamedTuple):
    lr: float
    weight_decay: float
    momentum: float  # of a teacher, for one step
    clip_grad: float | None


def _half_cosine(start: float, end: float, along: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * along)) / 2


class Schedule(NamedTuple):
    start_lr: float
    peak_lr: float
    last_lr: float
    warmup: float  # a share of the run
    lr_decay: str
    stretch: float  # lengthens every schedule but the warm-up
    weight_decay: tuple[float, float]  # at the start and at the end
    betas: tuple[float, float]
    clip_grad: float | None
    clip_in_warmup: bool
    optimizer: str = "adamw"
    ema: tuple[float, float] = (1.0, 1.0)
    layer_decay: float = 1.0
    head_lr_scale: float = 1.0  # for all that is not the encoder
    without_decay: tuple[str, ...] = ()  # the endings of parameters' names

    def at(self, progress: float) -> Rates:
        """`progress` runs from 0 to 1."""
        peak, last, along = self.peak_lr, self.last_lr, progress / self.stretch
        if progress < self.warmup:
            lr = self.start_lr + (peak - self.start_lr) * progress / self.warmup
        else:
            decayed = (progress - self.warmup) / (self.stretch - self.warmup)
            courses = {"cosine": _half_cosine(peak, last, decayed), "linear": peak + (last - peak) * decayed}
            lr = courses.get(self.lr_decay, peak)
        clip = self.clip_grad if self.clip_in_warmup or progress >= self.warmup else None
        momentum = self.ema[0] + (self.ema[1] - self.ema[0]) * along
        return Rates(lr, _half_cosine(*self.weight_decay, along), momentum, clip)


def resolve_schedule(given: ScheduleSettings, global_batch: int, **of_the_method: Any) -> Schedule:
    peak = given.blr * global_batch / 256 if given.lr is None else given.lr
    last_decay = given.weight_decay if given.final_weight_decay is None else given.final_weight_decay
    return Schedule(
        start_lr=given.start_lr,
        peak_lr=peak,
        last_lr=min(given.min_lr, peak),
        warmup=given.warmup_epochs / given.epochs,
        lr_decay=given.lr_decay,
        stretch=given.schedule_stretch,
        weight_decay=(given.weight_decay, last_decay),
        betas=given.betas,
        clip_grad=given.clip_grad,
        clip_in_warmup=given.clip_in_warmup,
        optimizer=given.optimizer,
        **of_the_method,
    )
