"""From tickets, which say what to load, to the flat batch of tensors that a method takes."""

from __future__ import annotations

import itertools
from typing import Callable, Dict, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch.utils.data import default_collate

from maskwork.config.schema.tasks import FinetuneConfig, TrainConfig
from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.draws import Draws
from maskwork.datasets.planner import Step
from maskwork.datasets.sources.base import Source
from maskwork.datasets.transforms.augment import Augment
from maskwork.datasets.transforms.crops import CROP_DRAWS, Clips, TrainingCrop
from maskwork.datasets.transforms.regularise import drop_path_field, mix_fields, mixes
from maskwork.geometry import Shape

Batch = Dict[str, torch.Tensor]
Masker = Callable[[Draws, Draws], Dict[str, np.ndarray]]

_REPLACEMENT_TRIES = 32


class Ticket(NamedTuple):
    """One training sample. Tickets are small and picklable, and carry all that a worker needs to know."""

    number: int  # of the step
    step: Step
    offset: int  # in the step's global batch
    sample: int  # a source's index times the clips per video, plus the clip
    partner: tuple[int, int] | None = None  # the offset and sample to mix with, if it is not in the same micro-batch


def stack_pixels(samples: Sequence[np.ndarray]) -> torch.Tensor:
    """`[(T,) H, W, 3]` arrays as `[B, 3, (T,) H, W]`, still channels-last in memory, which is how patches are cut.

    This is the only copy: in a worker, `default_collate` stacks straight into shared memory.
    """
    tensors = [torch.from_numpy(pixels if pixels.flags.writeable else pixels.copy()) for pixels in samples]
    return default_collate(tensors).movedim(-1, 1)


class TrainingBatches:
    """A collate function. A sample's draws depend on the seed, the epoch and its position, and on nothing else.

    An unreadable file is replaced by another. The field `bad` holds its index, or -1; `index` holds the one that was
    used, or -1 if no replacement could be read either.
    """

    def __init__(
        self, config: TrainConfig, source: Source, maskers: Mapping[Shape, Masker], augment: Augment | None
    ) -> None:
        self._config, self._source, self._maskers, self._augment = config, source, maskers, augment
        self._clips = config.num_clips if config.frames else 1
        clips = Clips(config.frame_stride, config.fps, self._clips)
        self._crop = TrainingCrop(config.crop_scale, config.crop_ratio, config.hflip, clips)

    def __call__(self, tickets: Sequence[Ticket]) -> Batch:
        parts = [self._one_step(list(group)) for _, group in itertools.groupby(tickets, lambda t: t.number)]
        return parts[0] if len(parts) == 1 else {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _one_step(self, tickets: list[Ticket]) -> Batch:
        config, step = self._config, tickets[0].step
        offsets = np.array([ticket.offset for ticket in tickets])
        step_draws, draws = Draws(config.seed, "step", tickets[0].number), self._draws(step, offsets)
        pixels, index, bad = self._load(step.shape, [ticket.sample for ticket in tickets], draws)
        batch, fields = {"pixels": pixels}, {"index": index, "bad": bad}
        if isinstance(config, FinetuneConfig):
            assert config.depth is not None
            fields["label"] = self._source.labels[index].astype(np.int64)
            if config.drop_path:
                fields["drop_path"] = drop_path_field(config.drop_path, config.depth, draws)
            if mixes(config):
                fields.update(mix_fields(config, step.shape, step_draws, offsets))
            if partners := [ticket.partner for ticket in tickets if ticket.partner]:
                offsets, samples = np.array(partners).T
                batch["partner_pixels"], index, _ = self._load(step.shape, samples.tolist(), self._draws(step, offsets))
                fields["partner_label"] = self._source.labels[index].astype(np.int64)
        else:
            fields.update(self._maskers[step.shape](step_draws, draws.child("mask")))
        return {**batch, **{name: torch.from_numpy(values) for name, values in fields.items()}}

    def _draws(self, step: Step, offsets: np.ndarray) -> Draws:
        return Draws(self._config.seed, "sample", step.epoch, step.position + offsets)

    def _load(self, shape: Shape, samples: list[int], draws: Draws) -> tuple[torch.Tensor, np.ndarray, np.ndarray]:
        crop_draws = draws.child("crop").uniform(CROP_DRAWS).tolist()
        loaded, used, bad = [], np.array(samples) // self._clips, np.full(len(samples), -1)
        for row, sample in enumerate(samples):
            index, clip = divmod(sample, self._clips)
            try:
                pixels = self._crop(self._source.open(index), shape, crop_draws[row], clip)
            except BadFile:
                bad[row] = index
                pixels, used[row] = self._replacement(shape, crop_draws[row], draws.rows(slice(row, row + 1)))
            loaded.append(pixels)
        if self._augment:
            loaded = self._augment(loaded, draws.child("augment"))
        return stack_pixels(loaded), used, bad

    def _replacement(self, shape: Shape, crop_draws: list[float], draws: Draws) -> tuple[np.ndarray, int]:
        for u in draws.child("replace").uniform(_REPLACEMENT_TRIES)[0]:
            index = int(u * len(self._source))
            try:
                return self._crop(self._source.open(index), shape, crop_draws), index
            except BadFile:
                continue
        return blank_pixels(shape), -1


def blank_pixels(shape: Shape) -> np.ndarray:
    return np.zeros((*[shape.frames] * bool(shape.frames), shape.height, shape.width, 3), np.uint8)
