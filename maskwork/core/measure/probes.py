"""Judging frozen features: nearest neighbours, a linear classifier, and signs of collapse."""

from __future__ import annotations

from typing import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS = 20
_TEMPERATURE = 0.07
_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)
_SCORES_AT_ONCE = 2**23
_MIN_SPREAD = 1e-3
_MIN_RANK = 1.5


def knn_predict(train: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """The 20 nearest by cosine vote, each with the weight exp(similarity / 0.07)."""
    train, predictions = F.normalize(train), []
    for chunk in F.normalize(queries).split(256):
        similarity, nearest = (chunk @ train.T).topk(min(NEIGHBOURS, len(train)))
        votes = similarity.new_zeros(len(chunk), int(labels.max()) + 1)
        predictions.append(votes.scatter_add_(1, labels[nearest], (similarity / _TEMPERATURE).exp()).argmax(1))
    return torch.cat(predictions)


def _fit(features: Tensor, labels: Tensor, penalty: float, start: Tensor) -> Tensor:
    """Logistic regression by L-BFGS. The last row of the result is the bias, which is not penalised."""
    weights = start.clone().requires_grad_()
    solver = torch.optim.LBFGS([weights], max_iter=200, history_size=20, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        total = features.new_zeros(())
        for part, own in _in_parts(features, labels, weights):
            loss = F.cross_entropy(_scores(part, weights), own) + penalty / 2 * weights[:-1].square().sum()
            loss = loss * (len(own) / len(labels))
            loss.backward()
            total += loss.detach()
        return total

    solver.step(objective)
    return weights.detach()


def _in_parts(features: Tensor, labels: Tensor, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """So that the scores of all samples for all classes are never held at once."""
    rows = max(1, _SCORES_AT_ONCE // weights.shape[1])
    return zip(features.split(rows), labels.split(rows))


def _scores(features: Tensor, weights: Tensor) -> Tensor:
    return torch.addmm(weights[-1], features, weights[:-1])


def linear_predict(train: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Logistic regression on standardised features. Its penalty is chosen on a fifth of the training samples."""
    mean, std = train.mean(0), train.std(0, unbiased=False) + 1e-6
    train, queries = (train - mean).div_(std), (queries - mean).div_(std)
    held = (torch.randperm(len(train), generator=torch.Generator().manual_seed(0)) % 5 == 4).to(train.device)
    weights = train.new_zeros(train.shape[1] + 1, int(labels.max()) + 1)
    trials = []
    for penalty in _PENALTIES:
        weights = _fit(train[~held], labels[~held], penalty, weights)
        parts = _in_parts(train[held], labels[held], weights)
        loss = sum(float(F.cross_entropy(_scores(part, weights), own, reduction="sum")) for part, own in parts)
        trials.append((loss, penalty, weights))
    _, penalty, weights = min(trials, key=lambda trial: trial[0])
    weights = _fit(train, labels, penalty, weights)
    return torch.cat([_scores(part, weights).argmax(1) for part, _ in _in_parts(queries, queries, weights)])


def varies_in_one_way(pixels: Tensor) -> bool:
    """Whether most of the difference between these samples lies along one direction, as with two colours."""
    flat = pixels.flatten(1).float()
    flat = flat - flat.mean(0)
    variances = torch.linalg.eigvalsh((flat @ flat.T).double())
    return bool(variances[-1] > variances.sum() / 2 > 0)


def feature_health(features: Tensor, one_way: bool = False) -> dict[str, float | bool]:
    """`effective_rank` is the exponential of the entropy of the centred features' singular values. `spread` is how
    much the features differ between samples, as a share of their size. Collapse is the loss of either, though data
    that varies in only `one_way` needs no more rank than that.
    """
    features = features.double().nan_to_num(0, 0, 0)
    centred = features - features.mean(0)
    spread = float(centred.norm() / features.norm().clamp(min=1e-30))
    values = torch.linalg.svdvals(centred)
    rank = float(torch.special.entr(values / values.sum()).sum().exp()) if spread > 1e-6 else 0.0
    collapsed = spread < _MIN_SPREAD or (rank < _MIN_RANK and len(features) > 8 and not one_way)
    return {"effective_rank": rank, "spread": spread, "collapsed": collapsed}
