"""Changes of colour, as a few numbers for each view. The device applies them, and only to the patches that it keeps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from maskwork.datasets.draws import Draws

_CHANGED, _GREY = 0.8, 0.2  # the chances
_TO_GREY = np.outer([0.299, 0.587, 0.114], np.ones(3))
_QUARTER_TURN = np.array([[0, 1, -1], [-1, 0, 1], [1, -1, 0]]) / np.sqrt(3)  # about the axis of the greys


class ColourChanges(NamedTuple):
    """Brightness and contrast change by up to `strength`, saturation by half of it, and hue by a quarter of it, in
    whole turns. Some views become grey.
    """

    strength: float

    def __call__(self, draws: Draws) -> dict[str, np.ndarray]:
        """`colour_gains` has the factors of brightness and contrast. A row of red, green and blue times `colour_mix` is
        the new colour.
        """
        drawn = draws.child("colour").uniform(6)
        changes = (2 * drawn[:, :4] - 1) * self.strength * (drawn[:, 4:5] < _CHANGED)
        keeps_colour = (drawn[:, 5] >= _GREY) | (self.strength == 0)
        saturation, angle = (1 + changes[:, 2] / 2) * keeps_colour, 2 * np.pi * changes[:, 3] / 4
        turn = np.multiply.outer(np.cos(angle), np.eye(3)) + np.multiply.outer(np.sin(angle), _QUARTER_TURN)
        mix = _TO_GREY + saturation[:, None, None] * (turn @ (np.eye(3) - _TO_GREY))
        return {"colour_gains": (1 + changes[:, :2]).astype(np.float32), "colour_mix": mix.astype(np.float32)}
