"""Making a frozen encoder suit the data: its shape, its bands and values, and video."""

from __future__ import annotations

import contextlib
import logging
import math
import statistics
from typing import Any, cast

import numpy as np
import torch

from maskwork import __version__
from maskwork.config.schema.tasks import FitConfig, FitSettings
from maskwork.config.schema.training import PixelSettings
from maskwork.core.models.spec import Architecture
from maskwork.core.weights.channels import channel_change, fit_channels
from maskwork.core.weights.model_file import Weights
from maskwork.core.weights.transfer import fit_positions
from maskwork.datasets.decode.base import BadFile, Video
from maskwork.datasets.feature_store import FeatureStore, key_of
from maskwork.datasets.sources.base import Source
from maskwork.datasets.survey import Survey
from maskwork.errors import Problems, UserError
from maskwork.geometry import MAX_TOKENS, Size
from maskwork.jobs.prepare.pixel_warnings import warn_of_view
from maskwork.jobs.prepare.pixels import for_training, tile_of
from maskwork.jobs.prepare.settings import load_settings
from maskwork.jobs.use.features import some_files

log = logging.getLogger(__name__)

_ASPECTS = (1, 4 / 3, 16 / 9, 2.5, 4, 8)  # few, so that adding samples does not change the shape and so the features
_DETAILED = ("mask", "anomaly")  # the targets that need more patches
_MOST_FOR_MASKS = 32  # patches along a side
_FRAMES, _VIDEOS_LOOKED_AT = 4, 16
_FEW_CHOSEN = 0.2  # of the samples; with no more, the others decide the input
_ALIKE = 0.15  # of a pixel range, or of a channel's standard deviation


def usual_shape(survey: Survey, encoder: Architecture, target: str | None = None) -> Size:
    """That of most samples, with about as many patches as the encoder's own input, unless it sees whole images.

    Masks need more detail, and get up to twice as many patches along each side if the samples have the pixels. An
    anomaly may be a few pixels, so there the size is rounded up.
    """
    if encoder.eval_view == "whole" or not survey.sizes:
        return encoder.input_size
    aspect = statistics.median(math.log(width / height) for height, width in survey.sizes)
    stretch = min((a**sign for a in _ASPECTS for sign in (1, -1)), key=lambda a: abs(math.log(a) - aspect)) ** 0.5
    side, patch = math.sqrt(math.prod(encoder.grid[-2:])), encoder.patch_size
    if target in _DETAILED:
        own = math.sqrt(statistics.median(map(math.prod, survey.sizes))) / patch + (target == "anomaly") * 0.49 * side
        side *= max(factor for factor in (1, 1.5, 2) if factor == 1 or factor * side <= min(own, _MOST_FOR_MASKS))
    return max(1, round(side / stretch)) * patch, max(1, round(side * stretch)) * patch


def architecture_for(
    old: Architecture, train: Source, survey: Survey, config: FitConfig, video: bool, store: FeatureStore
) -> Architecture:
    tile, frames = tile_of(config, old, video), (config.frames or _FRAMES) if video else 1
    size = config.input_size or (old.input_size if tile else usual_shape(survey, old, config.target))
    _check_size("tile" if size == (config.tile,) * 2 else "input_size", size, old, frames)
    pixels = for_training(survey, config.replace(eval_view=config.eval_view or "whole"), old)
    changes = dict(pixels.fields)
    if video and not old.video:
        changes.update(tubelet_size=1, frames=frames, frame_stride=max(1, _usual_length(train) // frames), fps=None)
        log.info("The model is an image encoder, so it sees %d frames of each video, and not their order.", frames)
    elif config.frames not in (None, old.frames):
        raise UserError(f"This video encoder takes {old.frames} frames. Leave out --frames.")
    new = as_fitted(old, size).replace(**changes)
    if noted := _as_for_the_pool(old, train, config, store):
        if noted != new:
            log.info("The input's shape and pixel profile are those that `select` found for the whole pool.")
        new = noted
    elif not (new.profile.is_photographic or config.mean or config.std or isinstance(config.pixel_range, list)):
        new = _as_last_time(new, store, key_of("profile", str(config.data_path), old.model_dump_json()))
    if change := channel_change(old, new):
        log.info("For this data, %s.", change)
    warn_of_view(survey, new, can_grow=True)
    return new


def as_fitted(old: Architecture, size: Size) -> Architecture:
    """Described as in fine-tuning, which then finds the same stored features."""
    return old.replace(input_size=size, table_size=None, positions=old.positions if old.rotary else "learned")


def note_input(old: Architecture, new: Architecture, chosen: Source, config: FitConfig, store: FeatureStore) -> None:
    """What was measured on a pool holds for the samples that were `chosen` from it, so that their features stay."""
    with contextlib.suppress(OSError):
        for file in filter(None, map(chosen.identity, range(len(chosen)) if store.limit else ())):
            store.put(key_of(_asked_for(old, config), file), new.model_dump_json().encode())


def _as_for_the_pool(old: Architecture, train: Source, config: FitConfig, store: FeatureStore) -> Architecture | None:
    files, asked = some_files(train), _asked_for(old, config)
    notes = [bytes(note) for file in files if (note := store.get(key_of(asked, file)))]
    if len(notes) <= _FEW_CHOSEN * len(files):
        return None
    return Architecture.model_validate_json(statistics.mode(notes))


def _asked_for(old: Architecture, config: FitConfig) -> str:
    given = config.model_dump_json(include={*PixelSettings.model_fields, "input_size", "frames"})
    return f"input {__version__} {old.model_dump_json()} {given} {config.target in _DETAILED and config.target}"


def _check_size(name: str, size: Size, old: Architecture, frames: int = 1) -> None:
    """`frames` are those that an image encoder is given."""
    patch = old.patch_size
    if size[0] % patch or size[1] % patch:
        near = " ".join(str(max(1, round(side / patch)) * patch) for side in size[: 1 if name == "tile" else 2])
        raise UserError(f"{name} must be a multiple of the model's patch, {patch} px. Try --{name} {near}.")
    if math.prod(size) // patch**2 * (old.grid[0] if old.video else frames) > MAX_TOKENS:
        raise UserError(f"That input has more than {MAX_TOKENS:,} patches. Give a smaller --input_size.")


def at_input_size(encoder: Weights, given: Any) -> Weights:
    size = load_settings(FitSettings, {"input_size": given}, problems := Problems()).input_size
    problems.raise_any()
    old = encoder.spec.encoder
    _check_size("input_size", size := size or old.input_size, old)
    return for_input(encoder, old.replace(input_size=size, table_size=None), encoder.spec.pool)


def _usual_length(videos: Source) -> int:
    lengths = []
    for index in range(0, len(videos), len(videos) // _VIDEOS_LOOKED_AT + 1):
        with contextlib.suppress(BadFile):
            lengths.append(cast(Video, videos.open(index)).frame_count)
    return 2 ** int(math.log2(statistics.median(lengths or [1])))


def _as_last_time(new: Architecture, store: FeatureStore, key: str) -> Architecture:
    """What is measured on a sample of the files moves a little with each file that is added. Following it would
    throw all stored features away.
    """
    measured = ("mean", "std", "pixel_range")
    last = (stored := store.get(key)) and Architecture.model_validate_json(bytes(stored))
    if last and last.model_dump(exclude=set(measured)) == new.model_dump(exclude=set(measured)):
        then, now = (np.array(one.pixel_range or [(0, 255)]) for one in (last, new))
        moved = abs(np.array([last.mean, last.std]) - [new.mean, new.std])
        if (abs(then - now) <= _ALIKE * np.diff(now)).all() and (moved <= _ALIKE * np.array(new.std)).all():
            if last != new:
                log.info("That is close to what the last fit of this data measured, so its values and features stay.")
            return last
    with contextlib.suppress(OSError):
        store.put(key, new.model_dump_json().encode())
    return new


def for_input(encoder: Weights, new: Architecture, pool: str) -> Weights:
    old, tensors = encoder.spec.encoder, fit_channels(encoder.tensors, encoder.spec.encoder, new)
    gains_time = new.video and not old.video
    if (table := tensors.get("encoder.pos_embed")) is not None:
        table, first = fit_positions(table, old, new.replace(tubelet_size=old.tubelet_size)), int(new.class_token)
        tensors["encoder.pos_embed"] = torch.cat([table, *[table[:, first:]] * (new.frames - 1) * gains_time], dim=1)
    if gains_time:
        tensors["encoder.patch_embed.proj.weight"] = tensors["encoder.patch_embed.proj.weight"].unsqueeze(2)
    return encoder._replace(spec=encoder.spec.replace(encoder=new, pool=pool), tensors=tensors)
