"""From tickets, which say what to load, to the flat batch of tensors that a method takes."""

from __future__ import annotations

import contextlib
import functools
import itertools
from dataclasses import dataclass
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence, Tuple

import numpy as np
import torch
from torch.utils.data import default_collate

from maskwork.datasets.decode.base import BadFile, Picture, Video
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source
from maskwork.datasets.transforms.augment import Augment
from maskwork.datasets.transforms.regularise import drop_path_field, mix_fields
from maskwork.datasets.transforms.views import CROP_DRAWS, TrainingViews, View
from maskwork.geometry import IGNORED, Shape, Step
from maskwork.pixels import Profile

Batch = Dict[str, torch.Tensor]
Masker = Callable[[Draws, Draws], Dict[str, np.ndarray]]
Maskers = Mapping[Tuple[int, ...], Masker]  # by a shape's axes

_REPLACEMENT_TRIES = 32
_TILE_TRIES, _EMPTY_SHARE = 64, 0.03
_BLANK = 10  # levels of 255


class Ticket(NamedTuple):
    """One training sample. Tickets are small and picklable, and carry all that a worker needs to know."""

    number: int  # of the step
    step: Step
    offset: int  # in the step's global batch
    sample: int  # a source's index times the clips per video, plus the clip
    partner: tuple[int, int] | None = None  # the offset and sample to mix with, if it is not in the same micro-batch


class Wanted(NamedTuple):
    file: int  # the source's index
    clip: int
    shape: Shape
    crop_draws: list[float]
    draws: Callable[[], Draws]  # the sample's, which few need


class Loaded(NamedTuple):
    pixels: torch.Tensor
    used: np.ndarray
    bad: np.ndarray
    views: list[View | None]  # None where nothing could be read


def stack_pixels(samples: Sequence[np.ndarray]) -> torch.Tensor:
    """`[(T,) H, W, C]` arrays as `[B, C, (T,) H, W]`, still channels-last in memory, which is how patches are cut.

    This is the only copy: in a worker, `default_collate` stacks straight into shared memory.
    """
    tensors = [torch.from_numpy(pixels if pixels.flags.writeable else pixels.copy()) for pixels in samples]
    return default_collate(tensors).movedim(-1, 1)


@dataclass
class TrainingBatches:
    """A collate function. A sample's draws depend on the seed, the epoch and its position, and on nothing else.

    An unreadable file is replaced by another. The field `bad` holds its index, or -1; `index` holds the one that was
    used, or -1 if no replacement could be read either.
    """

    source: Source
    views: TrainingViews
    seed: int

    def __call__(self, tickets: Sequence[Ticket]) -> Batch:
        parts = [self._one_step(list(group)) for _, group in itertools.groupby(tickets, lambda t: t.number)]
        return parts[0] if len(parts) == 1 else {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _one_step(self, tickets: list[Ticket]) -> Batch:
        step = tickets[0].step
        draws = self._draws(step, np.array([ticket.offset for ticket in tickets]))
        loaded = self.load(step.shape, [ticket.sample for ticket in tickets], draws)
        fields = self.fields(tickets, loaded, Draws(self.seed, "step", tickets[0].number), draws)
        fields = {"pixels": loaded.pixels, "index": loaded.used, "bad": loaded.bad, **fields}
        return {name: torch.as_tensor(field) for name, field in fields.items()}

    def fields(self, tickets: list[Ticket], loaded: Loaded, step_draws: Draws, draws: Draws) -> Mapping[str, Any]:
        """What the method needs beside the pixels."""
        raise NotImplementedError

    def _blank(self, shape: Shape) -> np.ndarray:
        return blank_pixels(shape, self.source.profile)

    def _augmented(self, samples: list[np.ndarray], draws: Draws) -> list[np.ndarray]:
        return samples

    def _is_empty(self, index: int, view: View, pixels: np.ndarray) -> bool:
        """Whether a tile has nothing to learn from, as where there is no data, or the bare glass of a slide."""
        some = pixels[::2, ::2].reshape(-1, pixels.shape[2]).T
        return all(float(band.max()) - float(band.min()) < _BLANK for band in some)

    def _draws(self, step: Step, offsets: np.ndarray) -> Draws:
        return Draws(self.seed, "sample", step.epoch, step.position + offsets)

    def load(self, shape: Shape, samples: list[int], draws: Draws) -> Loaded:
        crop_draws, clips = draws.child("crop").uniform(CROP_DRAWS).tolist(), self.views.clips.per_video
        loaded, used, bad = [], np.array(samples) // clips, np.full(len(samples), -1)
        for row, sample in enumerate(samples):
            own = functools.partial(draws.rows, slice(row, row + 1))
            wanted = Wanted(*divmod(sample, clips), shape, crop_draws[row], own)
            seen: tuple[np.ndarray, View | None]
            try:
                seen = self._seen(wanted)
            except BadFile:
                bad[row] = wanted.file
                seen, used[row] = self._replacement(wanted)
            loaded.append(seen)
        pixels = self._augmented([pixels for pixels, _ in loaded], draws)
        return Loaded(stack_pixels(pixels), used, bad, [view for _, view in loaded])

    def _seen(self, wanted: Wanted) -> tuple[np.ndarray, View]:
        return self._one_view(wanted, self.source.open(wanted.file), self.views)

    def _one_view(self, wanted: Wanted, item: Picture | Video, views: TrainingViews) -> tuple[np.ndarray, View]:
        """An empty tile is drawn again, except for a few, since a model meets those too."""
        index, clip, shape, crop_draws, draws = wanted
        view = views.choose(item, shape, crop_draws, clip)
        pixels = view.of(item)
        can_move = views.zoom and view.box[2:] != (item.height, item.width)
        for attempt in range(_TILE_TRIES if can_move and crop_draws[4] >= _EMPTY_SHARE else 0):
            if not self._is_empty(index, view, pixels):
                break
            view = views.choose(item, shape, draws().child("tile", attempt).uniform(CROP_DRAWS)[0].tolist())
            pixels = view.of(item)
        return pixels, view

    def _replacement(self, wanted: Wanted) -> tuple[tuple[np.ndarray, View | None], int]:
        for u in wanted.draws().child("replace").uniform(_REPLACEMENT_TRIES)[0]:
            index = int(u * len(self.source))
            with contextlib.suppress(BadFile):
                return self._seen(wanted._replace(file=index, clip=0)), index
        return (self._blank(wanted.shape), None), -1


@dataclass
class MaskedBatches(TrainingBatches):
    maskers: Maskers

    def fields(self, tickets: list[Ticket], loaded: Loaded, step_draws: Draws, draws: Draws) -> Mapping[str, Any]:
        return self.masks(tickets, step_draws, draws)

    def masks(self, tickets: list[Ticket], step_draws: Draws, draws: Draws) -> Mapping[str, Any]:
        return self.maskers[tickets[0].step.shape.axes](step_draws, draws.child("mask"))


@dataclass
class LabelledBatches(TrainingBatches):
    augment: Augment
    drop_path: float
    depth: int
    constants: Mapping[str, np.ndarray]  # fields that are the same for every sample

    def fields(self, tickets: list[Ticket], loaded: Loaded, step_draws: Draws, draws: Draws) -> Mapping[str, Any]:
        step, index = tickets[0].step, loaded.used
        fields: dict[str, Any] = self.source.targets.batch(index)
        if self.drop_path:
            fields["drop_path"] = drop_path_field(self.drop_path, self.depth, draws)
        fields.update({name: np.tile(values, (len(index), 1)) for name, values in self.constants.items()})
        if self.augment.settings.mixes:
            offsets = np.array([ticket.offset for ticket in tickets])
            fields.update(mix_fields(self.augment.settings, step.shape, step_draws, offsets))
        if partners := [ticket.partner for ticket in tickets if ticket.partner]:
            offsets, samples = np.array(partners).T
            pixels, index, *_ = self.load(step.shape, samples.tolist(), self._draws(step, offsets))
            theirs = {"pixels": pixels, **self.source.targets.batch(index)}
            fields.update({f"partner_{name}": values for name, values in theirs.items()})
        return fields

    def _augmented(self, samples: list[np.ndarray], draws: Draws) -> list[np.ndarray]:
        return self.augment(samples, draws.child("augment"))


class SegmentationBatches(LabelledBatches):
    """A sample's label is its mask, in the same view as its pixels."""

    def fields(self, tickets: list[Ticket], loaded: Loaded, step_draws: Draws, draws: Draws) -> Mapping[str, Any]:
        nothing = np.full(tickets[0].step.shape.axes, IGNORED, np.uint8)
        masks = [self._mask(at, view) if view else nothing for at, view in zip(loaded.used, loaded.views)]
        return {**super().fields(tickets, loaded, step_draws, draws), "label": np.stack(masks)}

    def _is_empty(self, index: int, view: View, pixels: np.ndarray) -> bool:
        return super()._is_empty(index, view, pixels) or bool((self._mask(index, view) == IGNORED).all())

    def _mask(self, index: int, view: View) -> np.ndarray:
        return view.of(self.source.open_mask(int(index)), IGNORED)[:, :, 0]


def blank_pixels(shape: Shape, profile: Profile) -> np.ndarray:
    return np.zeros((*shape.axes, profile.channels), profile.dtype)
