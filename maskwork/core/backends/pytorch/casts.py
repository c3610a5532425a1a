"""Half precision. The weights are cast once a step, where autocast alone would cast them for every micro-batch."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch import nn

from maskwork.config.resolving.execution import Execution
from maskwork.core.methods.base import Method


def autocast(execution: Execution) -> ContextManager[Any]:
    if execution.precision == "float32":
        return contextlib.nullcontext()
    return torch.autocast(execution.device, getattr(torch, execution.precision))


def product_weights(method: Method, execution: Execution) -> dict[str, nn.Parameter]:
    """The parameters that autocast would cast, by name."""
    return {
        name: parameter
        for prefix, module in method.named_modules()
        if isinstance(module, (nn.Linear, nn.Conv2d, nn.Conv3d)) and execution.precision != "float32"
        for name, parameter in module.named_parameters(prefix)
    }


@contextlib.contextmanager
def cast_once(method: Method, execution: Execution, wanted: Callable[[str], bool]) -> Iterator[None]:
    """A module finds an attribute before a parameter of that name, so the parameters themselves stay as they are.

    A cast saves nothing for the backward pass, so every micro-batch's gradient can go back through the same one.
    """
    with contextlib.ExitStack() as stack:
        for name, parameter in product_weights(method, execution).items():
            if wanted(name):
                owner, _, attribute = name.rpartition(".")
                attributes = vars(method.get_submodule(owner))
                attributes[attribute] = parameter.to(getattr(torch, execution.precision))
                stack.callback(attributes.pop, attribute)
        yield
