"""JEPA's moving average, on the host: the device would need a custom operator, and half precision would lose it."""

from __future__ import annotations

import torch

from maskwork.core.methods.base import Method, Tensors


class TeacherAverage:
    """Makes one update for every `every` steps, with the product of their momenta."""

    def __init__(self, method: Method, every: int) -> None:
        self._pairs, self._every = method.teacher_pairs(), every
        self._steps, self._momentum = 0, 1.0

    @property
    def is_due(self) -> bool:
        return bool(self._pairs) and self._steps >= self._every

    def count(self, steps: int, momentum: float) -> None:
        self._steps += steps
        self._momentum *= momentum**steps

    @torch.no_grad()
    def update(self) -> None:
        """The method's student must be up to date."""
        for teacher, student in self._pairs:
            teacher.lerp_(student, 1 - self._momentum)
        self._steps, self._momentum = 0, 1.0

    def state(self) -> Tensors:
        return {"teacher": torch.tensor([self._steps, self._momentum], dtype=torch.float64)} if self._pairs else {}

    def restore(self, state: Tensors) -> None:
        if self._pairs:
            steps, self._momentum = state["teacher"].tolist()
            self._steps = int(steps)
