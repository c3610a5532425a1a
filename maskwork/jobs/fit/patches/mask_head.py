"""Training a small head for masks on a frozen encoder's tokens, and scoring it on images that it has not seen."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import zlib
from typing import ContextManager, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from maskwork.config.schema.tasks import FitSettings
from maskwork.core.methods.adapted import features_of
from maskwork.core.methods.pooled import level_blocks
from maskwork.core.methods.segmenter import MaskHead, mask_loss
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.decode.base import Box
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.splitting.folds import folds_of
from maskwork.datasets.tiles.listed import Tiles
from maskwork.datasets.tiles.viewed import Viewed
from maskwork.datasets.transforms.views import View, random_box
from maskwork.errors import UserError
from maskwork.geometry import IGNORED
from maskwork.jobs.familiar import familiar_tensors, mean_summaries
from maskwork.jobs.fit.head import Fitted, folds_for, gain_in
from maskwork.jobs.models import for_single_tiles, views_of
from maskwork.jobs.use.features import Records, stored_records
from maskwork.jobs.use.inference import Inference
from maskwork.tasks import task_of
from maskwork.tasks.scorer import Scorer

log = logging.getLogger(__name__)

_FOLDS, _MANY_IMAGES = 3, 200
_ENOUGH_VIEWS, _MOST_CROPS, _CROP_SCALE = 120, 3, (0.4, 0.9)
_BATCH, _WINDOW = 4, 16  # windows in a step, and their side in patches
_FEWEST_STEPS, _MOST_STEPS, _STEPS_PER_VIEW = 400, 4000, 2
_RATE, _DECAY, _WARM_UP = 1e-2, 0.05, 0.05
_STANDARDISED_ON = 64  # views


def fit_masks(
    inference: Inference,
    encoders: Sequence[Weights],
    spec: ModelSpec,
    sources: Mapping[str, Source],
    settings: FitSettings,
    folds: np.ndarray | None = None,
    find_links: bool = True,
) -> Fitted:
    """As `fit_linear`. Where no sample has a fold, nothing is cross-validated. Features link nothing here.

    The head weighs two encoders by itself, so the adapted one's share is a half or nothing.
    """
    with contextlib.ExitStack() as stack:
        splits = {
            name: _Split(stack, inference, encoders, spec, source, name)
            for name, source in sources.items()
            if name != "test"
        }
        train, source = splits["train"], sources["train"]
        groups = np.arange(len(source)) if source.groups is None else source.groups
        if folds is None:
            holds_out_a_part = not settings.folds and len(train.rows) > _MANY_IMAGES
            folds = folds_for(source, train.rows, groups, 5 if holds_out_a_part else settings.folds or _FOLDS, settings)
            folds = np.where(folds == 0, 0, -1) if holds_out_a_part else folds
        device = "cuda" if inference.execution.device == "cuda" else "cpu"

        def scorers() -> list[Scorer]:
            each = [task_of(spec).scorer(source, spec) for _ in encoders]
            for one in each:
                one.is_cross_validated = True
            return each

        def has_earned(rows: np.ndarray) -> bool:
            """Whether the adapted encoder helps on a part of those images, after learning from the others."""
            inner = folds_of(source.targets.strata(1 / _FOLDS)[rows], groups[rows], _FOLDS, settings.seed) == 0
            if inner.all():
                return False
            for count, scorer in enumerate(each := scorers(), 1):
                train.score(train.head(rows[~inner], count, settings.seed, device), rows[inner], scorer)
            return gain_in(each) > 0

        trial = scorers()  # of the frozen encoder alone, and of what each fold chooses
        for fold in range(folds.max() + 1):
            log.info("Training the head without fold %d of %d.", fold + 1, folds.max() + 1)
            learned, tested = train.rows[folds != fold], train.rows[folds == fold]
            train.score(head := train.head(learned, 1, settings.seed, device), tested, trial[0])
            if spec.adapted:
                head = train.head(learned, 2, settings.seed, device) if has_earned(learned) else head
                train.score(head, tested, trial[1])
        log.info("Training the head on all the masks.")
        reads_both = bool(spec.adapted) and gain_in(trial) > 0
        head, validation = train.head(train.rows, 1 + reads_both, settings.seed, device), None
        if held := splits.get("validation"):
            held.score(head, held.rows, validation := task_of(spec).scorer(sources["validation"], spec))
        tensors = {name: tensor.cpu().contiguous() for name, tensor in head.state_dict(prefix="head.").items()}
        tensors.update(familiar_tensors(train.summaries(len(source)), train.rows, source, settings.seed))
    bad_files = [name for split in splits.values() for name in split.bad_files]
    computed = sum(split.stored[-1].computed for split in splits.values())
    shares = reads_both / 2, trial if spec.adapted else []
    return Fitted(tensors, trial[reads_both], validation, train.rows, folds, None, bad_files, computed, *shares)


def _stored_views(inference: Inference, encoder: Weights, viewed: Viewed, split: str) -> ContextManager[list[Records]]:
    """Each view's tokens `[rows, columns, features]` and pixels `[H, W, C]`. They leave room for another encoder's."""
    encoder, inference = for_single_tiles(encoder), inference.exact() if encoder.spec.adapted else inference
    known, size = encoder.spec.encoder, encoder.spec.encoder.input_size
    shape = (*known.grid, len(level_blocks(known.depth)) * known.width)
    dtype = np.dtype([("tokens", "f2", shape), ("pixels", known.profile.dtype, (*size, known.channels))])

    def record_of(number: int, levels: Tensor) -> tuple[np.ndarray, ...]:
        tokens = levels[0].T.half().reshape(shape)
        if not math.isfinite(tokens.float().sum()):
            raise UserError(f"Some features of {encoder.origin} are not finite. Try --precision float32.")
        return tokens.numpy(), viewed.open(number).crop(Box(0, 0, *size), size)

    sources, method = {f"Features of the {split} split": viewed}, functools.partial(features_of, is_dense=True)
    return stored_records(inference, encoder, sources, method, dtype, record_of, share=0.5)


class _Split:
    """Its views are those of evaluation. If they are few, training images also get some crops. None is mirrored,
    since a class may be the left one of two.
    """

    def __init__(
        self,
        stack: contextlib.ExitStack,
        inference: Inference,
        encoders: Sequence[Weights],
        spec: ModelSpec,
        source: Source,
        name: str,
    ) -> None:
        self._spec, tiles = spec, Tiles(source, views_of(spec.encoder))
        crops = 0 if spec.encoder.tile or name != "train" else min(_MOST_CROPS, _ENOUGH_VIEWS // len(source) - 1)
        found = []
        for index, size in enumerate(map(tiles.size_of, range(len(source)))):
            found += [(index, tiles.view(index, nth), True) for nth in range(tiles.counts[index])]
            name_alone = os.path.basename(source.name(index))  # crops stay when the data moves, or other files join it
            for draws in Draws("mask crops", name_alone).uniform(max(0, crops), 22)[0].tolist():
                ratio = size[1] / size[0] * 3 / 4, size[1] / size[0] * 4 / 3
                view = View(random_box(size, _CROP_SCALE, ratio, draws), spec.encoder.input_size, exact=True)
                found.append((index, view, False))
        images, views, is_evaluated = zip(*found)
        self._images, self._is_evaluated = np.array(images), np.array(is_evaluated)
        viewed = Viewed(source, self._images, views)
        self.stored = [stack.enter_context(_stored_views(inference, one, viewed, name))[0] for one in encoders]
        unreadable = np.unique(self._images[~self.stored[-1].is_read])
        self.rows, self.bad_files = np.setdiff1d(self._images, unreadable), list(map(source.name, unreadable.tolist()))
        self._labels: list[bytes] = []
        self._has = np.zeros((len(views), IGNORED + 1), bool)  # for each view, its classes
        open_mask = functools.lru_cache(maxsize=1)(source.open_mask)  # an image's views follow one another
        for number, (index, view, _) in enumerate(found if name == "train" else ()):
            label = view.of(open_mask(index), IGNORED)
            self._has[number] = np.bincount(label.ravel(), minlength=IGNORED + 1)
            self._labels.append(zlib.compress(label.tobytes(), 1))

    def _get(self, number: int, encoders: int) -> tuple[Tensor, Tensor]:
        """The tokens of the last so many encoders, and the pixels."""
        tokens, pixels = zip(*(stored.get(number, "tokens", "pixels") for stored in self.stored[-encoders:]))
        return torch.cat(tokens, dim=-1) if encoders > 1 else tokens[0], pixels[-1]

    def summaries(self, count: int) -> Tensor:
        numbers = np.flatnonzero(np.isin(self._images, self.rows) & self._is_evaluated)
        levels = (self._get(number, 1)[0].flatten(0, 1).T[None] for number in numbers.tolist())
        return mean_summaries(levels, self._images[numbers], count)

    def head(self, images: np.ndarray, encoders: int, seed: int, device: str) -> MaskHead:
        """Trained on those. Views are drawn so that every class is in view about equally often."""
        numbers, generator = np.flatnonzero(np.isin(self._images, images)), np.random.default_rng(seed)
        has = self._has[numbers, : len(self._spec.outputs)]
        odds = (has / np.maximum(has.sum(0), 1)).sum(1) + 1e-12
        head = self._untrained(generator.permutation(numbers)[:_STANDARDISED_ON], encoders, seed).to(device)
        steps = min(_MOST_STEPS, max(_FEWEST_STEPS, _STEPS_PER_VIEW * len(numbers)))
        slow = head.tokens.in_features**-0.5 * 4  # a layer of many inputs moves far at each step
        groups = [{"params": own.parameters(), "share": slow if own is head.tokens else 1} for own in head.children()]
        optimiser = torch.optim.AdamW(groups, weight_decay=_DECAY)
        for step, drawn in enumerate(generator.choice(numbers, (steps, _BATCH), p=odds / odds.sum()).tolist()):
            for group in optimiser.param_groups:
                course = min((step + 1) / (_WARM_UP * steps), 0.5 + 0.5 * math.cos(math.pi * step / steps))
                group["lr"] = _RATE * group["share"] * course
            windows = zip(*(self._window(number, encoders, generator) for number in drawn))
            tokens, pixels, label = (torch.stack(own).to(device) for own in windows)
            optimiser.zero_grad()
            mask_loss(_logits(head, tokens, pixels), label).backward()
            optimiser.step()
        return head

    def _untrained(self, numbers: np.ndarray, encoders: int, seed: int) -> MaskHead:
        tokens = torch.cat([self._get(number, encoders)[0].flatten(0, 1)[::3] for number in numbers.tolist()]).float()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            head = MaskHead(self._spec.encoder, tokens.shape[1], len(self._spec.outputs))
        deviations = tokens.std(0, unbiased=False)
        head.tokens.centre = tokens.mean(0)
        head.tokens.scale = 1 / deviations.clamp(min=0.1 * deviations.median() + 1e-3)
        return head

    def _window(self, number: int, encoders: int, generator: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Some patches of a view, with their pixels and labels. The head's work follows the pixels."""
        (tokens, pixels), side = self._get(number, encoders), self._spec.encoder.patch_size
        label = torch.frombuffer(bytearray(zlib.decompress(self._labels[number])), dtype=torch.uint8)
        # A window may start outside, so that the edges are seen as often as the rest.
        drawn = [(int(generator.integers(-_WINDOW // 2, n - _WINDOW // 2 + 1)), n) for n in tokens.shape[:2]]
        starts = [max(0, min(start, count - _WINDOW)) for start, count in drawn]
        in_patches, in_pixels = (tuple(slice(at * n, (at + _WINDOW) * n) for at in starts) for n in (1, side))
        return tokens[in_patches], pixels[in_pixels], label.view(pixels.shape[:2])[in_pixels]

    @torch.no_grad()
    def score(self, head: MaskHead, images: np.ndarray, scorer: Scorer) -> None:
        encoders = head.tokens.in_features // self.stored[-1].dtype["tokens"].shape[-1]
        for number in np.flatnonzero(np.isin(self._images, images) & self._is_evaluated).tolist():
            tokens, pixels = (one[None].to(head.out.weight.device) for one in self._get(number, encoders))
            scorer.add(self._images[number : number + 1], _logits(head, tokens, pixels).cpu())


def _logits(head: MaskHead, tokens: Tensor, pixels: Tensor) -> Tensor:
    return head(tokens.flatten(1, 2).float().transpose(1, 2), pixels.permute(0, 3, 1, 2))
