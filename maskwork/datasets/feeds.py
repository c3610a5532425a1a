"""What back ends are fed with: tickets for each replica's share of the work, and a function that loads them."""

from __future__ import annotations

import copy
from typing import Iterable, Iterator, Sequence

import numpy as np
import torch

from maskwork.config.schema.tasks import FinetuneConfig, IjepaSettings, PretrainConfig, TrainConfig
from maskwork.datasets.bad_files import BadFiles
from maskwork.datasets.batches import Batch, Masker, Ticket, TrainingBatches, blank_pixels, stack_pixels
from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.draws import Draws
from maskwork.datasets.masks.mae import RandomMasker
from maskwork.datasets.masks.multiblock import MultiBlockMasker
from maskwork.datasets.masks.multiblock3d import MultiBlock3DMasker
from maskwork.datasets.planner import Step, StepPlan
from maskwork.datasets.sources.base import Source
from maskwork.datasets.transforms.augment import Augment
from maskwork.datasets.transforms.crops import Clips, evaluation_crop
from maskwork.datasets.transforms.regularise import mixes
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD, Shape


def make_masker(config: PretrainConfig, shape: Shape) -> Masker:
    assert config.patch_size is not None
    grid = shape.grid(config.patch_size, config.tubelet_size if shape.frames else None)
    if config.method == "ijepa":
        return MultiBlockMasker(grid, **{name: getattr(config, name) for name in IjepaSettings.model_fields})
    if config.method == "vjepa":
        return MultiBlock3DMasker(grid, [dict(mask) for mask in config.cfgs_mask])
    dtype = np.float16 if config.precision == "float16" else np.float32
    matrices = config.masking == "matmul" and not config.device_masks
    return RandomMasker(grid, config.mask_ratio, dtype if matrices else None)


class TrainingFeed:
    """`config` is resolved. `mean` and `std` are the encoder's, for the colours that augmentation fills with."""

    def __init__(
        self,
        config: TrainConfig,
        source: Source,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        assert config.gradient_accumulation_count is not None and config.replica is not None
        samples = len(source) * (config.num_clips if config.frames else 1)
        self._plan = StepPlan(config, samples, config.device_iterations if config.on_ipu else 1)
        self._micro_batches = config.gradient_accumulation_count * config.replica
        self._mixes = isinstance(config, FinetuneConfig) and mixes(config)
        self._scatter_seed = config.seed if self._mixes and config.num_repeats > 1 else None
        self.steps = self._plan.steps
        self.shapes = self._plan.shapes()
        self.fingerprint = source.fingerprint
        self.bad_files = BadFiles(source, config.max_bad_share, "Another sample stands in for it.")
        maskers = {s: make_masker(config, s) for s in self.shapes} if isinstance(config, PretrainConfig) else {}
        augment = Augment(config, mean, std) if isinstance(config, FinetuneConfig) else None
        self.collate = TrainingBatches(config, source, maskers, augment)

    def step(self, number: int) -> Step:
        return self._plan.step(number)

    def tickets(self, steps: Iterable[int], part: int = 0, parts: int = 1) -> Iterator[list[Ticket]]:
        """The micro-batches of each step that fall to one of `parts` equal parts of the replicas."""
        count = self._micro_batches // parts
        for number in steps:
            step = self._plan.step(number)
            yield from self._micro(
                number, step, self._plan.indices(step).tolist(), range(part * count, (part + 1) * count)
            )

    def holding(self, shape: Shape) -> TrainingFeed:
        """A feed that never ends and never leaves this shape, to measure with."""
        held = copy.copy(self)
        held._plan, held.steps, held.shapes = self._plan.holding(shape), 2**62, [shape]
        return held

    def example(self, shape: Shape) -> Batch:
        """One micro-batch of this shape, to trace or compile with."""
        step = Step(0, 0, shape, 0.0)
        return self.collate(next(self._micro(0, step, self._plan.indices(step).tolist(), [0])))

    def _micro(self, number: int, step: Step, samples: list[int], which: Iterable[int]) -> Iterator[list[Ticket]]:
        if self._scatter_seed is not None:  # repeats are neighbours, and a sample would be mixed with itself
            samples = [samples[at] for at in Draws(self._scatter_seed, "scatter", number).permutation(len(samples))[0]]
        size, last = step.shape.batch // self._micro_batches, step.shape.batch - 1
        for micro in which:
            tickets = [Ticket(number, step, at, samples[at]) for at in range(micro * size, (micro + 1) * size)]
            if self._mixes and size % 2:  # an odd micro-batch would split a pair, so each sample brings its partner
                partners = [t.offset ^ 1 if t.offset ^ 1 <= last else max(0, last - 1) for t in tickets]
                tickets = [ticket._replace(partner=(at, samples[at])) for ticket, at in zip(tickets, partners)]
            yield tickets


class EvaluationFeed:
    """Every sample once, in order, with `clips.per_video` clips of a video. A ticket is a number, or -1 for padding."""

    def __init__(
        self, source: Source, shape: Shape, clips: Clips | None = None, max_bad_share: float = 0.1, quiet: bool = False
    ) -> None:
        self.source, self._shape, self._clips = source, shape, clips or Clips()
        self.bad_files = BadFiles(source, max_bad_share, None if quiet else "It is left out.")

    def __len__(self) -> int:
        return len(self.source) * self._clips.per_video

    def tickets(self, size: int, part: int = 0, parts: int = 1, pad: bool = False) -> list[list[int]]:
        """One part's batches. With `pad`, all batches are full and all parts have equally many."""
        numbers = list(range(len(self))) + [-1] * (-len(self) % (size * parts) if pad else 0)
        return [numbers[start : start + size] for start in range(part * size, len(numbers), size * parts)]

    def collate(self, tickets: Sequence[int]) -> Batch:
        """`valid` is false for padding and for unreadable files, whose index is in `bad`."""
        index = np.array(tickets, np.int64) // self._clips.per_video
        pixels, bad = [blank_pixels(self._shape)] * len(tickets), np.full(len(tickets), -1)
        for row in np.flatnonzero(index >= 0).tolist():
            try:
                item = self.source.open(int(index[row]))
                pixels[row] = evaluation_crop(item, self._shape, self._clips, tickets[row] % self._clips.per_video)
            except BadFile:
                bad[row] = index[row]
        label = self.source.labels[index].astype(np.int64)
        fields = {"index": index, "label": label, "valid": (index >= 0) & (bad < 0), "bad": bad}
        return {"pixels": stack_pixels(pixels), **{name: torch.from_numpy(values) for name, values in fields.items()}}
