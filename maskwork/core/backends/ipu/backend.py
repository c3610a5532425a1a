"""Training and prediction on IPUs.

`method` stays on the host in float32, and is brought up to date only when it is needed. Each shape has an executable,
and so has validation. One at a time holds the IPUs; the others stay compiled.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any, Generator, Iterator

import torch
from torch import Tensor

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.base import Backend, FeedsEvaluation, FeedsTraining, Group, Steps
from maskwork.core.backends.ipu.checks import check_ipus
from maskwork.core.backends.ipu.executables import DeviceState, InferenceExecutable, TrainingExecutable
from maskwork.core.backends.ipu.loader import load_calls, micro_batches_per_call, stretches
from maskwork.core.backends.ipu.options import executable_cache
from maskwork.core.backends.ipu.teacher import TeacherAverage
from maskwork.core.methods.base import Method, Tensors
from maskwork.core.optim.schedule import Rates, Schedule
from maskwork.core.weights.model_file import with_prefix
from maskwork.geometry import Shape

_OPTIMISER = "popart/"


class IpuBackend(Backend):
    skips_bad_steps = False

    def __init__(self, method: Method, execution: Execution, group: Group, schedule: Schedule | None) -> None:
        super().__init__(method, execution, group, schedule)
        check_ipus(method, execution, group)
        self._teacher = TeacherAverage(method, execution.ipu.ema_every)
        if execution.synthetic and method.teacher_pairs():
            self.left_out = (
                "With synthetic data an IPU skips the transfers of weights, so the speed leaves out the teacher's "
                "updates, which may be the main cost. `pretrain --generated_data` measures them."
            )
        self._trainers: dict[Shape, TrainingExecutable] = {}
        self._validator: InferenceExecutable | None = None
        self._active: TrainingExecutable | None = None  # holds the IPUs, and the newest weights and state
        self._host_state = DeviceState({})  # the newest state while none does
        self._calls: Generator[tuple[TrainingExecutable, Tensors], None, None] | None = None

    def begin(self, feed: FeedsTraining, steps: Steps) -> None:
        self.method.train()
        self._calls = self._each_call(feed, steps)

    def step(self, rates: Rates) -> Tensor:
        assert self._calls is not None
        trainer, inputs = next(self._calls)
        self._activate(trainer, inputs)
        losses = trainer.step(inputs, rates).reshape(self.steps_per_call, -1).mean(1)
        self._teacher.count(self.steps_per_call, rates.momentum)
        if self._teacher.is_due:
            trainer.fetch_weights(self.method)
            self._teacher.update()
            trainer.send_weights(self.method)
        return torch.stack(self.group.gather(losses)).mean(0)

    def end(self) -> None:
        if self._calls is not None:
            self._calls.close()

    def weights(self) -> Tensors:
        if self._active:
            self._active.fetch_weights(self.method)
        return {name: tensor.clone() for name, tensor in self.method.stored().items()}

    def state(self) -> Tensors:
        device = self._active.fetch_state() if self._active else self._host_state
        optimiser = {_OPTIMISER + name: tensor.clone() for name, tensor in device.optimiser.items()}
        random = {self._random_name(rank): own for rank, own in enumerate(self.group.gather(device.random))}
        return {**optimiser, **{name: own for name, own in random.items() if own is not None}, **self._teacher.state()}

    def restore(self, weights: Tensors, state: Tensors) -> None:
        self._move_to_host()
        self.method.restore(weights)
        self._teacher.restore(state)
        self._host_state = DeviceState(with_prefix(state, _OPTIMISER), state.get(self._random_name(self.group.rank)))
        if not self._host_state.optimiser:  # only a new executable has the state from before the first step
            self._destroy_trainers()

    def predict(self, feed: FeedsEvaluation) -> Iterator[Tensors]:
        self._move_to_host()
        validator = self._validator_for(feed)
        self.compile_seconds += validator.compile(_padding(feed, validator.samples))
        validator.send_weights(self.method)
        yield from self._predictions(feed, validator.samples, True, lambda batch: validator.run(_pixels(batch)))
        validator.release()

    def compile_all(self, feed: FeedsTraining | None, validation: FeedsEvaluation | None) -> dict[str, Any]:
        seconds = {}
        for shape, example in ((shape, self._example(feed, shape)) for shape in feed.shapes) if feed else ():
            trainer = self._trainer_for(shape, example)
            seconds[trainer.name] = trainer.compile(self._whole_call(example))
            self._destroy_trainers()
        if validation is not None:
            validator = self._validator_for(validation)
            seconds[validator.name] = validator.compile(_padding(validation, validator.samples))
        self.compile_seconds += sum(seconds.values())
        cache = executable_cache(self.execution)
        return {"graphs": seconds, "compile_seconds": self.compile_seconds, "cache": str(cache) if cache else None}

    def close(self) -> None:
        self.end()
        self._destroy_trainers()
        if self._validator:
            self._validator.destroy()

    def _each_call(
        self, feed: FeedsTraining, steps: Steps
    ) -> Generator[tuple[TrainingExecutable, Tensors], None, None]:
        """Each stretch of one shape has its own loader, since the first batch fixes the size of a loader's buffers."""
        for shape, stretch in stretches(feed, steps):
            example = self._example(feed, shape)
            trainer, calls = self._trainer_for(shape, example), itertools.islice(stretch, 0, None, self.steps_per_call)
            if self.execution.synthetic:  # PopTorch wants arguments, though it reads none
                inputs = self._whole_call(example)
                yield from ((trainer, inputs) for _ in calls)
                continue
            load = functools.partial(load_calls, feed, stretch, shape, list(example), self.execution, self.group)
            with contextlib.closing(self._mending(feed, load)) as loaded:
                yield from ((trainer, self.next_batch(loaded)) for _ in calls)

    def _example(self, feed: FeedsTraining, shape: Shape) -> Tensors:
        """A micro-batch of the fields that go to the device."""
        batch = feed.example(shape)
        return {name: batch[name].contiguous() for name in self.method.inputs(batch)}

    def _whole_call(self, example: Tensors) -> Tensors:
        count = micro_batches_per_call(self.execution, self.group)
        return {name: torch.cat([tensor] * count) for name, tensor in example.items()}

    def _trainer_for(self, shape: Shape, example: Tensors) -> TrainingExecutable:
        if shape not in self._trainers:
            assert self.schedule
            self._trainers[shape] = TrainingExecutable(
                self.method, self.execution, self.schedule, self.group, shape, example
            )
        return self._trainers[shape]

    def _validator_for(self, feed: FeedsEvaluation) -> InferenceExecutable:
        if self._validator is None:
            self._validator = InferenceExecutable(self.method, self.execution, self.group, _padding(feed, 1))
        return self._validator

    def _activate(self, trainer: TrainingExecutable, inputs: Tensors) -> None:
        if trainer is not self._active:
            self._move_to_host()
            self.compile_seconds += trainer.compile(inputs)
            trainer.send_weights(self.method)
            trainer.send_state(self._host_state)
            self._active, self._host_state = trainer, DeviceState({})

    def _move_to_host(self) -> None:
        """Bring everything to the host, and free the IPUs."""
        if self._active:
            self._active.fetch_weights(self.method)
            self._host_state = self._active.fetch_state()
            self._active.release()
            self._active = None

    def _destroy_trainers(self) -> None:
        for trainer in self._trainers.values():
            trainer.destroy()
        self._trainers, self._active = {}, None

    def _random_name(self, rank: int) -> str:
        """Every tile has a generator, so on another set of IPUs the state does not fit, and the seed starts again."""
        ipus = f"{self.execution.placement.devices}x{self.execution.batch.replicas}"
        return f"random/{self.execution.device}-{ipus}/{rank}-of-{self.group.size}"


def _padding(feed: FeedsEvaluation, samples: int) -> Tensors:
    return _pixels(feed.collate([-1] * samples))


def _pixels(batch: Tensors) -> Tensors:
    return {"pixels": batch["pixels"].contiguous()}
