"""How the data is to be read."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.classes import Classes
from maskwork.geometry import Tiling


class Reading(NamedTuple):
    video: bool = False
    cache_dir: str | Path | None = None
    layout: LayoutSettings = LayoutSettings()
    scratch: Path | None = None  # for a copy of what cannot be read in place
    known: Sequence[str] = ()  # the classes of a trained model that the labels are for
    ignored: Sequence[int] = ()  # kinds of file that are passed over in a folder
    as_written: bool = False  # whether cells and masks are taken as they stand, with no question and no tidying
    targets: type[Targets] = Classes
    tiling: Tiling = Tiling()  # by which a single image with a mask is cut into regions
