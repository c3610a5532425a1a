"""Choosing a model's pixel profile, from the settings, the weights that it starts from, and a look at the data."""

from __future__ import annotations

import logging
import statistics
from typing import Any, NamedTuple, Sequence, TypeVar

import numpy as np

from maskwork.config.schema.training import BandSettings, PixelSettings
from maskwork.core.models.spec import Architecture
from maskwork.core.weights.channels import channel_change, fit_channels
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.decode.profiles import USUAL_TOPS, has_open_scale, own_range
from maskwork.datasets.sources.base import Profiled, Source
from maskwork.datasets.survey import Survey
from maskwork.datasets.tiles.source import Tiled
from maskwork.errors import UserError
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD, Tiling
from maskwork.jobs.prepare.pixel_warnings import describe_pixels, warn_of_pixels, warn_of_view
from maskwork.pixels import Profile, Range
from maskwork.tasks import task_of
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_LEAST_SPREAD = 0.01
_PILLOWS_BANDS = 4
_STRAY = 0.1  # the share of deep files among 8-bit ones up to which each counts by itself, as a bad file does


class Pixels(NamedTuple):
    profile: Profile
    fields: dict[str, Any]  # of an Architecture
    is_blank: bool  # whether the model would see next to nothing of the data


def pixels_of(encoder: Architecture) -> dict[str, Any]:
    """The fields that say what it is shown."""
    names = {"mean", "std", "bands", "pixel_range", "pixel_depth", "colours", "eval_view", *Tiling._fields}
    return encoder.model_dump(include=names)


def _as_fields(profile: Profile, given: BandSettings, start: Architecture | None, is_new: bool) -> dict[str, Any]:
    view: dict[str, Any] = tiling_of(given, start, is_new)._asdict()
    view["eval_view"] = given.eval_view or (start.eval_view if start else "centre")
    return {"bands": profile.bands, "pixel_range": profile.ranges, "pixel_depth": profile.depth, **view}


def for_training(survey: Survey, given: PixelSettings, start: Architecture | None, resumes: bool = False) -> Pixels:
    """A new model keeps what suits the data of the `start`'s profile. A resumed one keeps all of it."""
    old = None if start is None else start.profile if resumes else start.profile.for_learning()
    if not (resumes or given.in_chans):
        survey = _with_alpha_decided(survey, given)
    profile = _with_channels(survey, given.bands, given.in_chans, old, keeps=resumes)
    same = old is not None and old[:2] == profile[:2]
    is_deep = survey.is_deep or _lacks_scale(survey, profile)
    if isinstance(given.pixel_range, list):
        profile = _with_given(profile, given.pixel_range, survey.is_deep or not survey.files)
        profile = profile._replace(depth=old.depth) if old and old.ranges and resumes else profile
    elif old and same and (resumes or not (given.pixel_range or (survey.files and (old.depth == "deep") != is_deep))):
        profile = old
    elif is_deep:
        ranges, has_8_bits = survey.deep_part.ranges(profile), not all(file.is_deep for file in survey.files)
        usual = _usual_range(ranges) if has_8_bits else None
        profile = _with_ranges(profile, [usual] if usual else ranges, deep=True)
    elif survey.files and given.pixel_range:
        profile = _with_ranges(profile, survey.ranges(profile), deep=False)
    profile = profile if resumes else profile.for_learning()
    fields = {**_as_fields(profile, given, start, not resumes), **_normalisation(profile, survey, given, start)}
    fields["colours"] = start.colours if start and same and (resumes or start.colours) else survey.colours(profile)
    describe_pixels(survey, profile)
    return Pixels(profile, fields, warn_of_pixels(survey, profile))


def for_inference(weights: Weights, source: Source | None, given: BandSettings, learns: bool = False) -> Weights:
    """The weights, with the profile to read this data through. It is their own wherever they have one for such data.

    Nothing is measured on the data, so that no file's answer depends on the others, unless `--pixel_range auto` asks
    for that or something `learns` from this data, as a probe does.
    """
    encoder = weights.spec.encoder
    is_new = learns or (weights.is_foreign and encoder.pixel_depth == "8_bit")
    old = encoder.profile.for_learning() if is_new else encoder.profile
    if weights.spec.target:
        task_of(weights.spec).check_settings(given)
    tile = tile_of(given, encoder, encoder.video)
    survey = Survey.of(source, bool(tile)) if source else Survey([])
    adapts = old.is_photographic and weights.spec.method == "encoder"
    if adapts and old.depth == "full_scale":
        survey = _with_alpha_decided(survey, given)
    profile = _with_channels(survey, given.bands, None if adapts else old.channels, old, keeps=not adapts)
    has_deep_range = old.channels == profile.channels and old.depth == "deep"
    is_deep = survey.is_deep or _lacks_scale(survey, profile)
    measures = bool(survey.files and given.pixel_range) or (learns and is_deep and not has_deep_range)
    if isinstance(given.pixel_range, list):
        profile = _with_given(profile, given.pixel_range)
    elif measures:
        ranges = (survey.deep_part if is_deep else survey).ranges(profile)
        usual = None if weights.is_foreign or given.pixel_range else _usual_range(ranges)
        profile = _with_ranges(profile, [usual] if usual else ranges, is_deep)
    elif profile.channels == old.channels:
        profile = old._replace(bands=profile.bands)
    profile = profile.for_learning() if old.depth == "full_scale" else profile
    if not (learns or given.pixel_range):
        _check_deep_files(survey, profile)
        _check_8_bit_files(survey, profile)
    if profile != old or survey.is_deep:
        describe_pixels(survey, profile)
    warn_of_pixels(survey, profile)
    fields = _as_fields(profile, given, encoder, learns)
    if profile.channels != old.channels:
        fields["colours"] = survey.colours(profile)
        fields.update(_normalisation(profile, survey if measures or learns else Survey([]), PixelSettings(), encoder))
    new, tensors = encoder.replace(**fields), weights.tensors
    warn_of_view(survey, new)
    if new.channels != encoder.channels:
        log.info("For this data, %s. --bands would choose three instead.", channel_change(encoder, new))
        tensors = fit_channels(tensors, encoder, new)
    return weights._replace(spec=weights.spec.replace(encoder=new), tensors=tensors)


def for_generated(profile: Profile) -> Profile:
    """Generated data is 8-bit colour, whose three bands are repeated for a model of more."""
    bands = None if profile.channels in (1, 3) else tuple(channel % 3 for channel in range(profile.channels))
    return profile._replace(bands=bands, depth="deep" if profile.ranges else profile.depth)


def seen_by(encoder: Architecture, source: Source, generated: bool = False) -> Source:
    profile = for_generated(encoder.profile) if generated else encoder.profile
    return Tiled(source, profile, encoder.tiling) if encoder.tile else Profiled(source, profile)


def tile_of(given: BandSettings, start: Architecture | None, video: bool = False) -> int | None:
    if given.tile and video:
        raise UserError("--tile is for images, and not for video. Leave it out.")
    return start.tile if start and given.tile is None else given.tile or None


def tiling_of(given: BandSettings, start: Architecture | None, is_new: bool = True) -> Tiling:
    """Unless a model `is_new`, it goes on keeping glass if it was trained on tiles with all of it."""
    if not (tile := tile_of(given, start)):
        if given.level or given.glass == "skip":
            raise UserError(f"--{'level' if given.level else 'glass'} is for tiles. Give --tile too, as in --tile 224.")
        return Tiling()
    own = start.tiling if start else Tiling()
    glass = given.glass or own.glass or ("auto" if is_new or not own.tile else None)
    return Tiling(tile, own.level if given.level is None else given.level, glass)


def _with_alpha_decided(survey: Survey, given: BandSettings) -> Survey:
    decided = survey if given.bands else survey.with_alpha_as_data()
    if decided is not survey:
        log.info("The band that is marked as alpha is no cut-out, so it is read as data. --bands would leave it out.")
    return decided


def _lacks_scale(survey: Survey, profile: Profile) -> bool:
    """Whether there are more than stray deep files, and some do not say what white is."""
    deep = survey.deep_part.readable(profile)
    return len(deep) > _STRAY * len(survey.files) and any(has_open_scale(file, profile) for file in deep)


def _check_deep_files(survey: Survey, profile: Profile) -> None:
    """A model that scales each file by itself is stopped only where that would lose their brightness."""
    if not (profile.looks_at_values and _lacks_scale(survey, profile)):
        return
    deep = survey.deep_part.readable(profile)
    lows, highs = zip(*{own_range(file, profile) for file in deep})
    if profile.depth == "full_scale" or (survey.is_deep and len(lows) > 1):
        raise UserError(
            f"The model is one of 8-bit images, and files such as {deep[0].name} are {deep[0].values.dtype.name}. Give "
            f"their values of black and white: --pixel_range {min(lows):.7g} {max(highs):.7g} holds those that were "
            "looked at. Or give --pixel_range auto, which stretches the values of these files."
        )


def _check_8_bit_files(survey: Survey, profile: Profile) -> None:
    """Their levels are right as they are only if the model's range is all of a usual scale."""
    if not (profile.depth == "deep" and profile.ranges and survey.files) or survey.is_deep:
        return
    usual, name = _usual_range(profile.ranges), next(file.name for file in survey.files if not file.is_deep)
    if set(profile.ranges) == {usual}:
        return
    cure = "Give deep files"
    if usual:
        ranges = profile.ranges[:1] if len(set(profile.ranges)) == 1 else profile.ranges
        lows, highs = np.array(ranges).T * 255 / usual[1]
        ends = " ".join(f"{low:.5g} {high:.5g}" for low, high in zip(lows.clip(max=254), highs.clip(1.01, 255)))
        cure = f"If their 255 is {usual[1]:g} there, give --pixel_range {ends}"
    raise UserError(
        f"The model was trained on deep files, and files such as {name} have 8 bits. {cure}. "
        "To take their levels as they are, give --pixel_range 0 255."
    )


def _usual_range(ranges: Sequence[Range]) -> Range | None:
    """A model of 8-bit images gets them back exactly where they were only saved on another of the usual scales."""
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    return next(((0.0, top) for top in USUAL_TOPS if low >= 0 and top / 4 < high <= 1.05 * top), None)


def _with_channels(
    survey: Survey, bands: Sequence[int] | None, channels: int | None, old: Profile | None, keeps: bool
) -> Profile:
    """With `keeps`, the `old` channels are not given up for the data's."""
    if bands and channels is not None and channels != len(bands):
        raise UserError(
            f"The model has {pluralise(channels, 'channel')}, and --bands names {len(bands)}. Name one for each."
        )
    if bands:
        profile = Profile(len(bands), tuple(bands))
    elif old and channels in (None, old.channels) and (keeps or not survey.files or _takes(old, survey)):
        profile = Profile(old.channels, old.bands)
    else:
        count = survey.bands(Profile()) if survey.files else 3
        profile = Profile(channels or (3 if count == 1 else count))
    if survey.files and not _takes(old if old and old[:2] == profile[:2] else profile, survey):
        count, name = survey.bands(profile), survey.files[0].name
        wanted = pluralise(profile.channels, "channel")
        if profile.bands:
            wanted = f"the bands {' '.join(map(str, profile.bands))}"
        choose = f"Choose {profile.channels} of 0 to {count - 1} with --bands"
        cure = choose if count >= profile.channels else "Give other files"
        raise UserError(f"Files such as {name} have {count} band(s), and the model takes {wanted}. {cure}.")
    return profile


def _takes(profile: Profile, survey: Survey) -> bool:
    """A model that takes the high byte reads an RGB image with a further band as RGB."""
    count = survey.bands(profile)
    return profile.takes(count) or (profile.depth == "high_byte" and count == _PILLOWS_BANDS)


def _for_each(values: Sequence[_T], channels: int, name: str) -> tuple[_T, ...]:
    if len(values) not in (1, channels):
        raise UserError(f"{name} has {len(values)} entries. Give one, or one for each of the {channels} channels.")
    return tuple(values) * (channels // len(values))


def _with_ranges(profile: Profile, ranges: Sequence[Range], deep: bool) -> Profile:
    ranges = _for_each(ranges, profile.channels, "pixel_range")
    return profile._replace(ranges=ranges, depth="deep" if deep else "8_bit")


def _with_given(profile: Profile, ranges: Sequence[Range], only_deep: bool = False) -> Profile:
    """A range that could be one of 8-bit files applies to those too."""
    suits_8_bits = not only_deep and all(low >= 0 and 1 < high <= 255 for low, high in ranges)
    return _with_ranges(profile, ranges, deep=True)._replace(depth="any" if suits_8_bits else "deep")


def _normalisation(
    profile: Profile, survey: Survey, given: PixelSettings, start: Architecture | None
) -> dict[str, Any]:
    mean, std = (start.mean, start.std) if start else (IMAGENET_MEAN, IMAGENET_STD)
    trained_so = start and start.channels == profile.channels and (start.bands == profile.bands or not start.bands)
    if not (trained_so or profile.is_photographic) and survey.files:
        levels = np.concatenate(list(survey.levels(profile).values())).astype(np.float64) / 255
        mean, std = levels.mean(0).round(4).tolist(), levels.std(0).clip(_LEAST_SPREAD).round(4).tolist()
    elif len(mean) != profile.channels:
        mean, std = ((round(statistics.mean(values), 4),) for values in (mean, std))
    channels = profile.channels
    return {
        "mean": _for_each(given.mean or mean, channels, "mean"),
        "std": _for_each(given.std or std, channels, "std"),
    }
