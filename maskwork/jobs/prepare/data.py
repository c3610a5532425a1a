"""Opening the data that a configuration names."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

from maskwork.config.schema.tasks import VALIDATION_SHARE, Config, FinetuneConfig
from maskwork.config.schema.training import SourceSettings
from maskwork.core.models.spec import Architecture
from maskwork.core.run.checkpoints import Checkpoint
from maskwork.datasets.decode import native
from maskwork.datasets.feature_store import FeatureStore
from maskwork.datasets.sources.base import Splits
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.generated import generated_splits
from maskwork.datasets.sources.memory import MemoryCached
from maskwork.datasets.sources.reading.together import absolute
from maskwork.datasets.sources.splitting.division import Division, divide
from maskwork.datasets.survey import Survey
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.tiles.source import Tiled
from maskwork.errors import UserError
from maskwork.files import cache_folder
from maskwork.jobs.prepare.pixels import Pixels, for_generated, for_training, tile_of, tiling_of
from maskwork.jobs.prepare.settings import reading_of
from maskwork.jobs.training_record import manifest_of, start_of
from maskwork.tasks import task_for
from maskwork.upgrade.readers import recovered

log = logging.getLogger(__name__)


def check_one_source(data_path: Any, generated: bool, flag: str = "generated_data") -> None:
    if (data_path not in (None, "")) == generated:
        raise UserError(f"Give {'only one' if generated else 'one'} of --data_path FOLDER and --{flag}.")


def absolute_paths(config: SourceSettings) -> dict[str, str]:
    paths = {name: getattr(config, name, None) for name in ("data_path", "image_root", "mask_root", "unlabelled")}
    return {name: absolute(path) for name, path in paths.items() if path and isinstance(path, str)}


class Data(NamedTuple):
    splits: Splits  # seen through the profile
    division: Division | None  # None for generated data
    survey: Survey
    pixels: Pixels
    decided: dict[str, Any]  # settings


def open_data(
    config: Config,
    video: bool,
    generated_length: int,
    start: Architecture | None,
    resumed: Checkpoint | None,
    division: Division | None = None,
) -> Data:
    """`start` is the starting or resumed encoder. `division` is that of the data, if it has been made already."""
    labelled = isinstance(config, FinetuneConfig)
    decided: dict[str, Any] = {"generated_length": generated_length}
    made_up = config.generated_data or config.synthetic_data or (config.compile_only and not config.data_path)
    check_one_source(config.data_path, made_up, "synthetic_data" if config.synthetic_data else "generated_data")
    survey, tile, tiling = Survey([]), tile_of(config, start, video), tiling_of(config, start, not resumed)
    if config.data_path:
        decided.update(absolute_paths(config))
        how = reading_of(config, video)._replace(tiling=tiling)
        division = division or _division(config, decided.get("data_path", config.data_path), how, resumed)
        splits = division.splits()
        survey = Survey.of(splits.train, bool(tile))
        pixels = for_training(survey, config, start, bool(resumed))
        if tile:
            store, held = FeatureStore.in_cache(cache_folder(config.cache_dir), config.cache_size), splits.validation
            train = Tiled(splits.train, pixels.profile, tiling, store)
            splits = Splits(train, held and Tiled(held, pixels.profile, tiling))
        else:
            splits = splits.through(pixels.profile)
        if not native.cut_jpeg:
            log.info("The loader's C kernels are not built, so loading is slower. %s", native.CURE)
        if config.memory_cache and not (video or tile):
            splits = splits._replace(train=MemoryCached(splits.train))
    else:
        pixels = for_training(survey, config, start, bool(resumed))
        targets = task_for(config).targets if labelled else Classes
        splits = generated_splits(generated_length, video, getattr(config, "generated_classes", None), targets)
        splits = splits.through(for_generated(pixels.profile))
        if video and labelled and config.hflip:
            log.info("hflip is off, since a flip would change a generated video's label.")
            decided["hflip"] = 0.0
    if not pixels.profile.has_hue:  # for ordinary colour they stay unset, so that a run's config also suits other data
        decided.update({name: pixels.fields[name] for name in ("bands", "pixel_range", "mean", "std")})
        decided["in_chans"] = pixels.profile.channels
    return Data(splits, division, survey, pixels, decided)


def _division(config: Config, data: Any, how: Reading, resumed: Checkpoint | None) -> Division:
    share, manifest, start = getattr(config, "validation_share", None), None, start_of(config)
    if resumed:
        manifest, progress = manifest_of(resumed.weights.origin), resumed.progress
        if not (manifest and manifest.listed) and (
            found := recovered(data, how, share, progress.fingerprint, manifest)
        ):
            return found
        if any(progress.settings.get(name, value) != value for name, value in how.layout):
            manifest = None
        # A manifest does not hold masks, and an earlier release may have read them in another way.
        if manifest and how.layout.has_masks and (found := recovered(data, how, share, progress.fingerprint, manifest)):
            return found
    return divide(
        data, how, labelled=bool(share), validation_share=share or VALIDATION_SHARE, manifest=manifest, start=start
    )
