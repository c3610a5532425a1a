"""Saying what the model will see of the data, and warning where that is next to nothing."""

from __future__ import annotations

import logging
import math
import statistics

from maskwork.core.models.spec import Architecture
from maskwork.datasets.decode.profiles import USUAL_TOPS, bands_of
from maskwork.datasets.decode.raster import FEW_LEVELS
from maskwork.datasets.survey import Survey
from maskwork.jobs.models import views_of
from maskwork.pixels import Profile
from maskwork.wording import abbreviate, pluralise

log = logging.getLogger(__name__)

_TINY_SHARE = 1 / 16  # of an image's pixels
_MOSTLY = 0.9  # of the values


def describe_pixels(survey: Survey, profile: Profile) -> None:
    if not survey.files:
        return
    types = " and ".join(sorted({file.values.dtype.name for file in survey.files}))
    chosen = f" (bands {' '.join(map(str, profile.bands))})" if profile.bands else ""
    if profile.ranges:
        distinct = profile.ranges[:1] if len(set(profile.ranges)) == 1 else profile.ranges
        scale = f"from {abbreviate([f'{low:.6g} to {high:.6g}' for low, high in distinct])}"
    else:
        by = "each by its own values" if profile.depth == "8_bit" else "by their type's range"
        scale = by if survey.is_deep else "from 0 to 255"
    bands, channels = pluralise(survey.bands(profile), "band"), pluralise(profile.channels, "channel")
    log.info("Pixels: %s of %s, as %s%s, %s.", bands, types, channels, chosen, scale)


def warn_of_pixels(survey: Survey, profile: Profile) -> bool:
    """Returns whether the whole sample is blank."""
    for note in dict.fromkeys(file.note for file in survey.files if file.note):
        log.info("%s", note)
    laid = [file for file in survey.files if bands_of(file, profile) < file.values.shape[2]]
    if laid and survey.with_alpha_as_data() is not survey:
        colours = "0 1 2" if laid[0].values.shape[2] > profile.channels == 3 else " ".join("0" * profile.channels)
        log.warning(
            f"The model takes an alpha band for transparency, but that of {laid[0].name} is no cut-out. "
            f"--bands {colours} leaves it out."
        )
    levels = survey.levels(profile)
    odd = [file for file in survey.files if not profile.takes(bands_of(file, profile))]
    if odd and profile.depth != "high_byte":
        name, bands = odd[0].name, odd[0].values.shape[2]
        log.warning("%s has other bands than most files (%d), and such files count as unreadable.", name, bands)
    is_stretched = profile.depth == "deep" and any(low or high not in USUAL_TOPS for low, high in profile.ranges or ())
    if is_stretched and (plain := [file.name for file in survey.files if not file.is_deep]):
        log.warning("The pixel range is for deep files. Those of 8 bits, such as %s, keep their own levels.", plain[0])
    if not levels:
        return False
    low, high = min(float(seen.min()) for seen in levels.values()), max(float(seen.max()) for seen in levels.values())
    is_deep = survey.is_deep or profile.ranges
    cure = "Give --pixel_range LOW HIGH, or --pixel_range auto to measure it"
    if high - low < FEW_LEVELS:
        how = "black" if high < FEW_LEVELS else "white" if low > 255 - FEW_LEVELS else "constant"
        by_high_byte = is_deep and profile.depth == "high_byte"
        why = " The model reads a 16-bit sample's high byte, as it did when it was made." if by_high_byte else ""
        log.warning(
            f"The images are nearly {how}: the model sees levels {low:.0f} to {high:.0f} of 255.{why} {cure}, "
            "or check the files."
        )
        return True
    flat = [name for name, seen in levels.items() if seen.max() - seen.min() < FEW_LEVELS]
    if is_deep and 10 * len(flat) > len(levels):
        log.warning(
            f"{len(flat)} of {len(levels)} sampled files, such as {flat[0]}, span under {FEW_LEVELS} levels of 255. "
            "If their units differ from the others', convert them. --pixel_range sets another range for all."
        )
    elif (
        profile.ranges and statistics.fmean(((seen == 0) | (seen == 255)).mean() for seen in levels.values()) > _MOSTLY
    ):
        log.warning(f"Most values lie at the ends of the pixel range or beyond, and so are black or white. {cure}.")
    return False


def warn_of_view(survey: Survey, encoder: Architecture, is_evaluated: bool = True, can_grow: bool = False) -> None:
    """Say so where the crop of evaluation, or the size of the input, discards most of a typical image."""
    if not survey.sizes or encoder.tile:
        return
    height, width = size = sorted(survey.sizes, key=math.prod)[len(survey.sizes) // 2]
    views = views_of(encoder)
    in_view = statistics.median(views.for_size(own).share_of(own) for own in survey.sizes)
    if is_evaluated and in_view < 0.5:
        log.warning(
            f"Evaluation crops the centre, which is only {in_view:.0%} of these images. If what matters can lie near "
            "their edges, give --eval_view whole."
        )
    kept = math.prod(encoder.input_size) / (math.prod(size) * views.for_size(size).share_of(size))
    if can_grow and kept < 0.5:
        log.log(
            logging.WARNING if kept < _TINY_SHARE else logging.INFO,
            f"Images of about {width} x {height} px are reduced to {encoder.input_size[1]} x {encoder.input_size[0]}, "
            f"which keeps {100 * kept:.2g}% of their pixels. If fine detail matters, raise --input_size"
            + ("." if encoder.video else ", or give --tile N to work at their own resolution."),
        )
