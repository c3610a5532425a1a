"""Ridge regression on frozen features. It has a closed form, so there is no rate, no seed and no stopping to tune."""

from __future__ import annotations

import functools
from typing import Callable, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

# Against features of unit length. It was chosen by cross-validation on the training splits of five data sets.
PENALTY = 0.2
# With more features than samples every sample is fitted closely, whatever its weight. So a sample's values are also
# multiplied by this power of its weight, which gives a rare class a wider margin. It was chosen likewise.
EMPHASIS = 0.3
_PENALTY_PER_SAMPLE = 1e-5  # the least, which keeps the equations of a million samples solvable in float32
_ROWS = 1024  # at a time
_LEAST_DEVIATION = 0.1  # of a feature, as a share of its part's usual one


class Aim(NamedTuple):
    """What least squares aims at."""

    values: Callable[[np.ndarray], np.ndarray]  # for some samples, `[samples, outputs]`
    known: np.ndarray | None = None  # for all samples, which values there are; None if all are

    def emphasised(self, rows: np.ndarray, weights: np.ndarray) -> Aim:
        """By the `weights` of the sorted `rows`, which are all that it is then asked for."""
        factors = (weights**EMPHASIS).astype(np.float32)[:, None]
        return self._replace(values=lambda part: self.values(part) * factors[rows.searchsorted(part)])


class Linear(NamedTuple):
    """On standardised features."""

    weight: Tensor  # `[outputs, features]`
    bias: Tensor

    def rescaled(self, scale: Tensor, shift: Tensor) -> Linear:
        return Linear(self.weight * scale[:, None], self.bias * scale + shift)


def in_parts(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _ROWS] for start in range(0, len(rows), _ROWS))


class Ridge:
    """`features` are standardised on the sorted `rows`, which are those that can be learned from. Each of
    their equally wide parts then gets its share of a `squared_length`. No label has a say in that.
    """

    def __init__(self, features: Tensor, rows: np.ndarray, parts: Sequence[float], squared_length: int = 1) -> None:
        self._features, self._rows = features, rows
        # Results go into tensors that exist already. Small new ones among the large temporaries would pin the heap.
        self.centre, squares = torch.zeros(features.shape[1]), torch.zeros(features.shape[1])
        for part in in_parts(rows):
            self.centre += features[part].float().sum(0) / len(rows)
        for part in in_parts(rows):
            squares += (features[part] - self.centre).square_().sum(0)
        deviations = (squares / len(rows)).sqrt().view(len(parts), -1)
        least = (_LEAST_DEVIATION * deviations.median(1, keepdim=True).values).clamp(min=1e-3)
        shares = squared_length * torch.tensor(parts)[:, None] / sum(parts) / deviations.shape[1]
        self.scale = (shares.sqrt() / deviations.maximum(least)).flatten()

    def standardised(self, rows: np.ndarray) -> Tensor:
        return (self._features[rows] - self.centre).mul_(self.scale)

    def apply(self, linear: Linear, rows: np.ndarray) -> Tensor:
        """On the last features, if it has fewer weights."""
        outputs, width = torch.empty(len(rows), len(linear.bias)), linear.weight.shape[1]
        for part, own in zip(in_parts(rows), outputs.split(_ROWS)):
            torch.addmm(linear.bias, self.standardised(part)[:, -width:], linear.weight.T, out=own)
        return outputs

    def solve(self, rows: np.ndarray, weights: np.ndarray, aim: Aim) -> Linear:
        """Each of `rows` counts by its weight. Outputs that are known for the same samples are solved together."""
        if aim.known is None:
            return self._solve(rows, weights, aim.values)
        patterns, which = np.unique(aim.known[rows], axis=1, return_inverse=True)
        which, count = which.ravel(), aim.known.shape[1]
        found = Linear(torch.zeros(count, len(self.centre)), torch.zeros(count))
        for number, is_known in enumerate(patterns.T):
            if is_known.any():
                own, solved = which == number, self._solve(rows[is_known], weights[is_known], aim.values)
                found.weight[own], found.bias[own] = solved.weight[own], solved.bias[own]
        return found

    def _solve(self, rows: np.ndarray, weights: np.ndarray, values: Callable[[np.ndarray], np.ndarray]) -> Linear:
        """A constant feature is added. The equations are over the samples or over the features, whichever are fewer."""
        roots, width = torch.from_numpy(weights).float().sqrt()[:, None], len(self.centre)
        parts = list(zip(in_parts(rows), roots.split(_ROWS)))

        def aims(part: np.ndarray) -> Tensor:
            return torch.from_numpy(values(part))

        mean = sum((aims(part) * root**2).sum(0) for part, root in parts) / roots.square().sum()

        def inputs(part: np.ndarray, root: Tensor) -> Tensor:
            return torch.nn.functional.pad(self.standardised(part), (0, 1), value=1.0).mul_(root)

        def outputs(part: np.ndarray, root: Tensor) -> Tensor:
            return (aims(part) - mean) * root

        if len(self._rows) <= width:
            at = torch.from_numpy(self._rows.searchsorted(rows))
            matrix = self._gram[at[:, None], at].mul_(roots).mul_(roots.T)
            duals = _solved(matrix, torch.cat([outputs(*part) for part in parts]), len(rows))
            solution = sum(inputs(*part).T @ dual for part, dual in zip(parts, duals.split(_ROWS)))
        else:
            matrix, right = torch.zeros(width + 1, width + 1), torch.zeros(width + 1, len(mean))
            for part in parts:
                own = inputs(*part)
                matrix.addmm_(own.T, own)
                right.addmm_(own.T, outputs(*part))
            solution = _solved(matrix, right, len(rows))
        assert isinstance(solution, Tensor)
        return Linear(solution[:-1].T.contiguous(), solution[-1] + mean)

    @functools.cached_property
    def _gram(self) -> Tensor:
        every = self.standardised(self._rows)
        return (every @ every.T).add_(1)


def _solved(matrix: Tensor, right: Tensor, samples: int) -> Tensor:
    matrix.diagonal().add_(max(PENALTY, _PENALTY_PER_SAMPLE * samples))
    return torch.cholesky_solve(right, torch.linalg.cholesky(matrix))
