"""The parameter groups, the same on every back end."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from maskwork.core.methods.base import Method, embedding_modules
from maskwork.core.optim.schedule import Rates, Schedule


def _layer(name: str, depth: int) -> int:
    if name.startswith("encoder.blocks."):
        return int(name.split(".")[2]) + 1
    return 0 if name.startswith(embedding_modules("encoder")) else depth + 1


def parameter_groups(
    method: Method, schedule: Schedule, wanted: Callable[[str], bool] = lambda name: True
) -> list[dict[str, Any]]:
    """Each group has `lr_scale` and `decays`, which `apply_rates` turns into its rate and decay."""
    depth = method.spec.encoder.depth
    groups: dict[tuple[float, bool], list[Any]] = {}
    for name, parameter in method.named_parameters():
        if parameter.requires_grad and wanted(name):
            scale = schedule.layer_decay ** (depth + 1 - _layer(name, depth))
            scale *= 1 if name.startswith("encoder.") else schedule.head_lr_scale
            decays = parameter.ndim > 1 and not name.endswith(schedule.without_decay)
            groups.setdefault((scale, decays), []).append(parameter)
    return [{"params": members, "lr_scale": scale, "decays": decays} for (scale, decays), members in groups.items()]


def apply_rates(groups: Iterable[dict[str, Any]], rates: Rates) -> None:
    for group in groups:
        group["lr"] = rates.lr * group["lr_scale"]
        group["weight_decay"] = rates.weight_decay if group["decays"] else 0.0
