"""Which of a batch's fields each stage computes with, as opposed to those whose shape it only looks at."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from maskwork.core.backends.ipu.placement import Stage
from maskwork.core.methods.base import Method, Tensors


class _Origins(TorchDispatchMode):
    """Follows the fields through every operation. It holds on to each tensor, so that no id is used twice."""

    def __init__(self, batch: Tensors) -> None:
        super().__init__()
        self._known = {id(tensor): (tensor, {name}) for name, tensor in batch.items()}

    def of(self, values: Any) -> set[str]:
        return {
            name for value in tree_flatten(values)[0] if id(value) in self._known for name in self._known[id(value)][1]
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, names = func(*args, **(kwargs or {})), self.of((args, kwargs))
        self._known.update({id(made): (made, names) for made in tree_flatten(result)[0] if isinstance(made, Tensor)})
        return result


def fields_by_stage(stages: Sequence[Stage], example: Tensors) -> list[list[str]]:
    """`stages` are those of a method on the meta device."""
    batch, fields = {name: tensor.to("meta") for name, tensor in example.items()}, []
    carried: Tensors = {}
    for stage in stages:
        with _Origins(batch) as origins:
            carried = Method.run(stage.segments, batch, carried)
        fields.append(sorted(origins.of(carried)))
    return fields
