"""AdamW and Muon with loss scaling, clipping and the skipping of non-finite steps, with no wait for the device."""

from __future__ import annotations

from typing import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.pytorch.capabilities import HAS_FUSED_CPU_OPTIMISER
from maskwork.core.backends.pytorch.muon import Muon, is_for_muon
from maskwork.core.methods.base import Method, Tensors
from maskwork.core.optim.parameter_groups import apply_rates, parameter_groups
from maskwork.core.optim.schedule import Rates, Schedule

_GROWTH_INTERVAL = 2000
_SLOTS = ("step", "exp_avg", "exp_avg_sq")


class Optimiser:
    """Updates the parameters that this process `owns`. `stages` is the group over which a pipeline spreads the rest."""

    def __init__(
        self,
        method: Method,
        schedule: Schedule,
        execution: Execution,
        device: torch.device,
        owns: Callable[[str], bool],
        stages: dist.ProcessGroup | None = None,
    ) -> None:
        self._stages = stages
        self._fused = device.type == "cuda" or HAS_FUSED_CPU_OPTIMISER
        self._named = {name: p for name, p in method.named_parameters() if p.requires_grad and owns(name)}
        names = {parameter: name for name, parameter in method.named_parameters()}
        for_muon = {name for name, p in self._named.items() if schedule.optimizer == "muon" and is_for_muon(name, p)}
        self._adamw = torch.optim.AdamW(
            parameter_groups(method, schedule, (self._named.keys() - for_muon).__contains__),
            betas=schedule.betas,
            fused=self._fused or None,
        )
        dtype = torch.bfloat16 if execution.precision == "bfloat16" else torch.float32
        self._muon = Muon(parameter_groups(method, schedule, for_muon.__contains__), names, dtype)
        self._parameters = {names[p]: p for group in self._adamw.param_groups for p in group["params"]}
        self._matrices = [p for group in self._muon.groups for p in group["params"]]
        self._teacher_pairs = [pair for pair in method.teacher_pairs() if owns(names[pair[0]])]  # type: ignore[index]
        self._scales_loss = execution.precision == "float16"
        self.loss_scale = torch.tensor(execution.loss_scale if self._scales_loss else 1.0, device=device)
        self._good_steps = torch.zeros((), device=device)

    @torch.no_grad()
    def step(self, loss: Tensor, rates: Rates) -> Tensor:
        """Apply the gradients of `loss` times `loss_scale`. Returns the loss, or NaN if the step had to be skipped."""
        gradients = [p.grad for p in (*self._parameters.values(), *self._matrices) if p.grad is not None]
        squares = torch.stack(torch._foreach_norm(gradients)).square().sum()
        if self._stages is not None:
            dist.all_reduce(squares, group=self._stages)
        norm = squares.sqrt() / self.loss_scale
        finite = (norm + loss).isfinite()
        clipping = ((norm + 1e-6) / rates.clip_grad).clamp(min=1) if rates.clip_grad else 1
        divisor = self.loss_scale * clipping

        apply_rates([*self._adamw.param_groups, *self._muon.groups], rates)
        if loss.is_cuda or finite:  # on a CPU, looking costs nothing
            self._muon.step(divisor, finite)
            self._update(gradients, divisor if self._scales_loss or rates.clip_grad else None, finite)
            if self._teacher_pairs:
                teacher, student = (list(side) for side in zip(*self._teacher_pairs))
                share = 1 - rates.momentum
                torch._foreach_lerp_(teacher, student, [finite * share] * len(teacher) if loss.is_cuda else share)
        for parameter in self._named.values():
            parameter.grad = None
        if self._scales_loss:  # an overflow is only the search for the scale, until the scale has nowhere to go
            excused = self.loss_scale > 1
            self._adjust_scale(finite)
            finite = finite | excused
        return torch.where(finite, loss, torch.nan)

    def _update(self, gradients: list[Tensor], divisor: Tensor | None, finite: Tensor) -> None:
        if self._fused:  # the two attributes through which torch's GradScaler talks to a fused optimiser
            vars(self._adamw).update(grad_scale=divisor, found_inf=(~finite).float())
        elif divisor is not None:
            torch._foreach_div_(gradients, float(divisor))
        self._adamw.step()

    def _adjust_scale(self, finite: Tensor) -> None:
        self._good_steps = (self._good_steps + 1) * finite
        grown = torch.where(self._good_steps % _GROWTH_INTERVAL == 0, self.loss_scale * 2, self.loss_scale)
        self.loss_scale = torch.where(finite, grown, (self.loss_scale / 2).clamp(min=1))

    def state(self) -> Tensors:
        """Keyed by parameter name, so that it fits any other pipeline."""
        slots = {
            f"adamw/{name}/{slot}": value
            for name, parameter in self._parameters.items()
            for slot, value in self._adamw.state.get(parameter, {}).items()
        }
        state = {**slots, **self._muon.state, "loss_scale": self.loss_scale, "good_steps": self._good_steps}
        return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def restore(self, state: Tensors) -> None:
        slots = {
            number: {slot: state[f"adamw/{name}/{slot}"].to(self.loss_scale.device, copy=True) for slot in _SLOTS}
            for number, name in enumerate(self._parameters)
            if f"adamw/{name}/step" in state
        }
        self._adamw.load_state_dict({**self._adamw.state_dict(), "state": slots})
        for name, momentum in self._muon.state.items():
            momentum.copy_(state[name])
        self.loss_scale.copy_(state["loss_scale"])
        self._good_steps.copy_(state["good_steps"])
