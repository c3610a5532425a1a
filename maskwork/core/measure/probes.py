"""Judging frozen features: nearest neighbours, a linear classifier, and signs of collapse."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS = 20
_TEMPERATURE = 0.07
_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)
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
        loss = F.cross_entropy(_scores(features, weights), labels) + penalty / 2 * weights[:-1].square().sum()
        loss.backward()
        return loss

    solver.step(objective)
    return weights.detach()


def _scores(features: Tensor, weights: Tensor) -> Tensor:
    return torch.addmm(weights[-1], features, weights[:-1])


def linear_predict(train: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Logistic regression on standardised features. Its penalty is chosen on a fifth of the training samples."""
    mean, std = train.mean(0), train.std(0, unbiased=False) + 1e-6
    train, queries = (train - mean) / std, (queries - mean) / std
    held = (torch.randperm(len(train), generator=torch.Generator().manual_seed(0)) % 5 == 4).to(train.device)
    weights = train.new_zeros(train.shape[1] + 1, int(labels.max()) + 1)
    trials = []
    for penalty in _PENALTIES:
        weights = _fit(train[~held], labels[~held], penalty, weights)
        trials.append(
            (float(F.cross_entropy(_scores(train[held], weights), labels[held], reduction="sum")), penalty, weights)
        )
    _, penalty, weights = min(trials, key=lambda trial: trial[0])
    return _scores(queries, _fit(train, labels, penalty, weights)).argmax(1)


def accuracy(predictions: Tensor, labels: Tensor) -> float:
    return int((predictions == labels).sum()) / len(labels)


def feature_health(features: Tensor) -> dict[str, float | bool]:
    """`effective_rank` is the exponential of the entropy of the centred features' singular values. `spread` is how
    much the features differ between samples, as a share of their size. Collapse is the loss of either.
    """
    features = features.double().nan_to_num(0, 0, 0)
    centred = features - features.mean(0)
    spread = float(centred.norm() / features.norm().clamp(min=1e-30))
    values = torch.linalg.svdvals(centred)
    rank = float(torch.special.entr(values / values.sum()).sum().exp()) if spread > 1e-6 else 0.0
    collapsed = spread < _MIN_SPREAD or (rank < _MIN_RANK and len(features) > 8)
    return {"effective_rank": rank, "spread": spread, "collapsed": collapsed}
