"""What back ends are fed with: tickets for each replica's share of the work, and a function that loads them."""

from __future__ import annotations

from typing import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from maskwork.datasets.bad_files import BadFiles
from maskwork.datasets.batches import Batch, LabelledBatches, Ticket, TrainingBatches, blank_pixels, stack_pixels
from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.draws import Draws
from maskwork.datasets.planner import StepPlan
from maskwork.datasets.sources.base import Source
from maskwork.datasets.tiles.listed import Tiles
from maskwork.datasets.transforms.views import EvaluationViews
from maskwork.geometry import Shape, Size, Step


class TrainingFeed:
    """Cuts each step of a plan into so many `micro_batches`, over all replicas."""

    def __init__(self, plan: StepPlan, collate: TrainingBatches, micro_batches: int, max_bad_share: float) -> None:
        self.plan, self.collate, self.micro_batches = plan, collate, micro_batches
        self.steps, self.shapes = plan.steps, plan.shapes()
        self.bad_files = BadFiles(collate.source, max_bad_share, "Another sample stands in for it.")

    def step(self, number: int) -> Step:
        return self.plan.step(number)

    def prepare(self, first: int, steps_per_call: int, stop: Callable[[], object] = bool) -> int:
        """Make whatever the steps from `first` on need. Returns the step at which it must be called again.

        That is `first` itself if `stop` asked for an end before it was done.
        """
        return self.steps

    def mend(self) -> bool:
        """Make again whatever is gone of that. False if there is nothing that could be."""
        return False

    def tickets(self, steps: Iterable[int], part: int = 0, parts: int = 1) -> Iterator[list[Ticket]]:
        """The micro-batches of each step that fall to one of `parts` equal parts of the replicas."""
        count = self.micro_batches // parts
        for number in steps:
            yield from self._cut(number, self.step(number), range(part * count, (part + 1) * count))

    def example(self, shape: Shape) -> Batch:
        """One micro-batch of this shape, to trace or compile with."""
        return self.collate(next(self._cut(0, Step(0, 0, shape, 0.0), [0])))

    def _cut(self, number: int, step: Step, which: Iterable[int]) -> Iterator[list[Ticket]]:
        samples = self.plan.indices(step).tolist()
        mixes = isinstance(self.collate, LabelledBatches) and self.collate.augment.settings.mixes
        if mixes and self.plan.menu.settings.num_repeats > 1:  # or a sample would be mixed with its own repeat
            samples = [samples[at] for at in Draws(self.plan.seed, "scatter", number).permutation(len(samples))[0]]
        size, last = step.shape.batch // self.micro_batches, step.shape.batch - 1
        for micro in which:
            tickets = [Ticket(number, step, at, samples[at]) for at in range(micro * size, (micro + 1) * size)]
            if mixes and size % 2:  # an odd micro-batch would split a pair, so each sample brings its partner
                partners = [t.offset ^ 1 if t.offset ^ 1 <= last else max(0, last - 1) for t in tickets]
                tickets = [ticket._replace(partner=(at, samples[at])) for ticket, at in zip(tickets, partners)]
            yield tickets


class SteadyFeed(TrainingFeed):
    """To measure with: it never ends, and every step has so many `samples` of one of the run's shapes."""

    def __init__(self, feed: TrainingFeed, shape: Shape, samples: int, micro_batches: int) -> None:
        super().__init__(feed.plan, feed.collate, micro_batches, 1.0)
        self.steps, self.shapes = 2**62, [shape._replace(batch=samples)]

    def step(self, number: int) -> Step:
        return Step(0, number * self.shapes[0].batch, self.shapes[0], 0.0)

    def example(self, shape: Shape) -> Batch:
        """A few samples over and over, since thousands would take long to load."""
        size = shape.batch // self.micro_batches
        few = super().example(shape._replace(batch=self.micro_batches * min(size, 8 + size % 2)))
        return {name: field[torch.arange(size) % len(field)] for name, field in few.items()}


class EvaluationFeed:
    """Every sample once, in order, with all its tiles or `clips.per_video` clips. Those go by number; -1 is padding."""

    def __init__(self, source: Source, views: EvaluationViews, max_bad_share: float = 0.1, quiet: bool = False) -> None:
        self.source, self.views, self._shape = source, views, views.shape
        self.bad_files = BadFiles(source, max_bad_share, None if quiet else "It is left out.")
        self._tiles = tiles = Tiles(source, views, quiet) if views.zoom else None
        self.counts = tiles.counts if tiles else np.full(len(source), views.clips.per_video)  # of each sample's views
        self.starts = np.concatenate([[0], self.counts.cumsum()])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def size_of(self, index: int) -> Size:
        if self._tiles:
            return self._tiles.size_of(index)
        item = self.source.open(index)
        return item.height, item.width

    def batches(self, size: int, part: int = 0, parts: int = 1, pad: bool = False) -> list[list[int]]:
        """One part's batches. With `pad`, all batches are full and all parts have equally many."""
        numbers = list(range(len(self))) + [-1] * (-len(self) % (size * parts) if pad else 0)
        return [numbers[start : start + size] for start in range(part * size, len(numbers), size * parts)]

    def collate(self, numbers: Sequence[int]) -> Batch:
        """`valid` is false for padding and for unreadable files, whose index is in `bad`."""
        index = self.starts.searchsorted(numbers, "right") - 1
        pixels, bad = [blank_pixels(self._shape, self.source.profile)] * len(numbers), np.full(len(numbers), -1)
        for row in np.flatnonzero(index >= 0).tolist():
            try:
                item, nth = self.source.open(at := int(index[row])), int(numbers[row] - self.starts[index[row]])
                pixels[row] = self.views.choose(item, self._tiles.number(at, nth) if self._tiles else nth).of(item)
            except BadFile:
                bad[row] = index[row]
        fields = {"index": index, "valid": (index >= 0) & (bad < 0), "bad": bad}
        if self.views.zoom:
            fields["number"] = np.array(numbers)
        return {"pixels": stack_pixels(pixels), **{name: torch.from_numpy(values) for name, values in fields.items()}}
