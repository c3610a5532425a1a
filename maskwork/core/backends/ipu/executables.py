"""Compiled graphs. They take turns on the same IPUs, and weights and state pass between them through the host."""

from __future__ import annotations

import contextlib
import logging
import re
import time
from typing import Iterator, NamedTuple

import numpy as np
import poptorch
import torch
from torch import Tensor

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.base import Group
from maskwork.core.backends.ipu.graph import Graph
from maskwork.core.backends.ipu.options import inference_options, training_options
from maskwork.core.backends.ipu.placement import stages_of
from maskwork.core.methods.base import Method, Tensors
from maskwork.core.optim.parameter_groups import apply_rates, parameter_groups
from maskwork.core.optim.schedule import Rates, Schedule
from maskwork.errors import RunFailed, UserError
from maskwork.geometry import Shape

log = logging.getLogger(__name__)

_ITERATIONS_PER_STAGE = 4  # one would do, but the pipeline would be full for only a moment


class DeviceState(NamedTuple):
    """What training leaves on the device besides the weights. Before the first step there is none."""

    optimiser: Tensors
    random: Tensor | None = None


@contextlib.contextmanager
def _explaining(doing: str, name: str) -> Iterator[None]:
    try:
        yield
    except poptorch.Error as error:
        if re.search(r"out of memory|memory_allocation_error|exceeds? .*memory", str(error), re.IGNORECASE):
            of_training = " --rts and --optimizer_offchip help too, and `maskwork plan` estimates each IPU's memory."
            raise UserError(
                f"The IPUs ran out of memory while {doing} {name}: {error}\nLower --batch_size or --memory_proportion, "
                f"or use more IPUs, with --pipeline auto --ipus N.{of_training * name.startswith('training')}"
            ) from None
        raise RunFailed(
            f"PopTorch failed while {doing} {name}: {error}\nSee 'Finding faults' in docs/ipu.md."
        ) from None


class Executable:
    def __init__(self, name: str, graph: Graph, model: poptorch.PoplarExecutor) -> None:
        self.name, self._graph, self._model = name, graph, model

    def compile(self, inputs: Tensors) -> float:
        """Runs nothing, and takes the IPUs. Returns the seconds that it took: none, if it was done before."""
        if self._model.isCompiled():
            return 0.0
        log.info("Compiling the graph %s. That can take many minutes, unless it is cached.", self.name)
        started = time.perf_counter()
        with _explaining("compiling", self.name):
            self._model.compile(**self._graph.streams(inputs))
        return time.perf_counter() - started

    def send_weights(self, method: Method) -> None:
        """Take the IPUs if need be, and put the host's weights on them."""
        with _explaining("loading", self.name):
            self._model.load_state_dict(method.state_dict(prefix="method."))
            if not self._model.isAttachedToDevice():
                self._model.attachToDevice()

    def run(self, inputs: Tensors) -> Tensor:
        with _explaining("running", self.name):
            return self._model(**self._graph.streams(inputs)).float()

    def release(self) -> None:
        """Let another executable have the IPUs."""
        if self._model.isAttachedToDevice():
            self._model.detachFromDevice()

    def destroy(self) -> None:
        with contextlib.suppress(poptorch.Error):  # after a fault on the device, that fault is the one to report
            self._model.destroy()


class InferenceExecutable(Executable):
    def __init__(self, method: Method, execution: Execution, group: Group, example: Tensors) -> None:
        placement, batch = execution.placement, execution.batch
        filling = _ITERATIONS_PER_STAGE * len(stages_of(method, placement)) if placement.ipu_pipeline else 1
        iterations = max(batch.steps_per_call, filling)
        self.samples = batch.size * iterations * batch.replicas // group.size
        options = inference_options(method, execution, group, "validation", iterations)
        graph = Graph(method, execution, example, training=False)
        super().__init__("validation", graph, poptorch.inferenceModel(graph, options))


class TrainingExecutable(Executable):
    def __init__(
        self, method: Method, execution: Execution, schedule: Schedule, group: Group, shape: Shape, example: Tensors
    ) -> None:
        half, name = execution.precision == "float16", f"training-{shape}-batch{shape.batch}"
        graph = Graph(method, execution, example, training=True)
        self._optimiser = poptorch.optim.AdamW(
            parameter_groups(graph.method, schedule),
            lr=schedule.peak_lr,  # only what is passed here can change after compilation
            weight_decay=schedule.weight_decay[0],
            betas=schedule.betas,
            loss_scaling=execution.loss_scale if half else 1.0,
            max_grad_norm=schedule.clip_grad,
            accum_type=torch.float16 if half and execution.ipu.half_accumulation else torch.float32,
        )
        self._is_ahead = False  # of the host's weights
        options = training_options(method, execution, group, name)
        super().__init__(name, graph, poptorch.trainingModel(graph, options, self._optimiser))

    def step(self, inputs: Tensors, rates: Rates) -> Tensor:
        """The loss of each micro-batch, step by step."""
        apply_rates(self._optimiser.param_groups, rates)
        self._model.setOptimizer(self._optimiser)
        self._is_ahead = True
        return self.run(inputs)

    @torch.no_grad()
    def fetch_weights(self, method: Method) -> None:
        """Only what is trained comes back, so the host's tables and teacher never lose their precision."""
        if self._is_ahead:
            self._model.copyWeightsToHost()
            for own, trained in zip(method.parameters(), self._graph.method.parameters()):
                if own.requires_grad:
                    own.copy_(trained)
            self._is_ahead = False

    def fetch_state(self) -> DeviceState:
        random = np.array(self._model.rng_state, np.uint64).view(np.int64)
        return DeviceState(dict(self._optimiser.state_dict()["ipu_state"]), torch.from_numpy(random))

    def send_state(self, state: DeviceState) -> None:
        """The rates stay as they are: PopTorch would otherwise take the saved ones for those now in force."""
        if state.optimiser:
            current = self._optimiser.state_dict()
            _check_fits(state.optimiser, current["ipu_state"])
            self._optimiser.load_state_dict({**current, "ipu_state": state.optimiser})
            self._model.setOptimizer(self._optimiser)
        if state.random is not None:
            self._model.rng_state = state.random.numpy().view(np.uint64).tolist()


def _check_fits(saved: Tensors, wanted: Tensors) -> None:
    """PopTorch only warns of a missing tensor, and copies the others without a look at their size."""
    for name, tensor in wanted.items():
        if name not in saved or (saved[name].shape, saved[name].dtype) != (tensor.shape, tensor.dtype):
            raise UserError(
                f"The checkpoint's optimiser state does not fit this graph, which needs {name} as "
                f"{list(tensor.shape)}. Resume with the run's own IPU settings and SDK, or start a new run from its "
                "weights."
            )
