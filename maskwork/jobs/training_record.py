"""What a run remembers of its data, so that later commands read it in the same way and know what was trained on."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import numpy as np

from maskwork.config.schema.tasks import STARTING_WEIGHTS, Config, FinetuneConfig, FitConfig
from maskwork.config.schema.training import LayoutSettings
from maskwork.core.models.spec import ModelSpec
from maskwork.core.run import run_folder
from maskwork.core.run.checkpoints import newest_checkpoint
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.reading.together import absolute
from maskwork.datasets.sources.split_names import TEST, VALIDATION, named_split
from maskwork.datasets.sources.splitting.division import Division, Start
from maskwork.datasets.sources.splitting.manifest import Manifest
from maskwork.datasets.sources.splitting.select_splits import Selection
from maskwork.errors import Problems, UserError
from maskwork.jobs.prepare.settings import load_run_config, reading_of
from maskwork.notices import notices_once
from maskwork.upgrade.readers import recovered

_MEANINGS = ["uncertain", "missing_values", "mask_files", "ignore_value", "mask_threshold", "missing_masks"]
_MEANINGS += ["empty_labels", "spellings", "outliers", "fill_boxes", "good_label"]
_COLUMNS, _GROUPS = ["path_column", "label_column", "split_column", "mask_column"], ["group_column", "group_pattern"]


def manifest_of(model: str | Path) -> Manifest | None:
    run = run_folder.run_of(Path(model).expanduser())
    return Manifest.read(run / run_folder.SAMPLES) if run and (run / run_folder.SAMPLES).exists() else None


class TrainingRecord(NamedTuple):
    """It is empty for a model that does not lie in its run's folder. One without a head has no `config` here."""

    run: Path | None = None
    config: FinetuneConfig | FitConfig | None = None
    manifest: Manifest | None = None

    @classmethod
    def of(cls, model: str | Path) -> TrainingRecord:
        run = run_folder.run_of(Path(model).expanduser())
        config = run and load_run_config(run, Problems())
        return cls(run, config if isinstance(config, (FinetuneConfig, FitConfig)) else None, manifest_of(model))

    @property
    def is_fitted(self) -> bool:
        """Whether only the head has seen labels."""
        return isinstance(self.config, FitConfig)

    def is_at(self, data: Any) -> bool:
        own = self.config and self.config.data_path
        is_path = isinstance(data, (str, os.PathLike))
        return bool(own) and is_path and Path(str(own)).resolve() == Path(absolute(os.fspath(data))).resolve()

    @property
    def start(self) -> Start:
        """For a run that starts from this model. Under a fitted head, the encoder knows only what came before it."""
        if self.manifest is None:
            return Start()
        return Start(
            self.manifest, self.manifest.memory() if isinstance(self.config, FinetuneConfig) else self.manifest.earlier
        )

    def has_seen(self, division: Division) -> bool:
        """Whether the model may have learned the label of a held-out sample, or of one linked to it."""
        if self.manifest is None:
            return False
        catalog, held = division.catalog, division.held
        if catalog.regions and not len(held):  # a run's regions are taken over, so it has seen none that it held out
            own = self.manifest.regions_of(catalog, division.train)
            held = held if own and own.is_held.any() else division.train
        roles = self.manifest.roles_in(catalog, np.arange(len(catalog)))
        return not roles.are_known or bool(self.manifest.seen_in(catalog, roles.trained)[held].any())

    def layouts(self, data: Any, given: LayoutSettings) -> Iterator[dict[str, Any]]:
        """Which of the run's settings for reading may hold for `data`, in the order in which to try them.

        Other data may well have the same columns. What the user has `given` is not among them.
        """
        own = dict(self.config.part(LayoutSettings)) if self.config else {}
        headings = self.manifest.label_columns if self.manifest else []
        if headings and all(heading and "," not in heading for heading in headings):
            own["label_column"] = ",".join(headings)
        stated = {"target", *given.model_fields_set, *(_GROUPS if given.group_column or given.group_pattern else ())}
        own = {name: value for name, value in own.items() if name not in stated}
        if self.is_at(data):
            yield own
            return
        for names in ([*_COLUMNS, *_GROUPS], _COLUMNS, []):
            columns = [name for name in names if not (own.get(name) or "").isdecimal()]
            yield {name: own[name] for name in (*_MEANINGS, *columns) if name in own}

    def reading(self, given: LayoutSettings, spec: ModelSpec) -> Reading:
        """The labels are those of the model, if it has a head."""
        if spec.target and given.target not in (None, spec.target):
            raise UserError(f"This model was trained with --target {spec.target}. Leave out --target.")
        given = given.replace(target=spec.target or given.target)
        if self.config and not self.config.find_splits and any(map(named_split, spec.outputs)):
            given = given if "find_splits" in given.model_fields_set else given.replace(find_splits=False)
        return reading_of(given, spec.encoder.video)._replace(known=spec.outputs)

    @notices_once()
    def select(self, data: Any, given: LayoutSettings, spec: ModelSpec, labelled: bool = True) -> Selection:
        """Unless the labels are wanted, the samples are not looked up in the manifest either."""
        how, manifest = self.reading(given, spec), self.manifest if self.config else None
        if labelled and self.config and not (self.config.generated_data or (manifest and manifest.listed)):
            if own := self._recovered(data, how):
                return Selection.of(own.catalog, self._as_then(how, given, data), manifest or own.manifest())
            if manifest is None and (own := self._recovered(self.config.data_path, how)):
                manifest = own.manifest()
        catalog = self._read(data, how, given, labelled)
        if labelled and manifest is None and self.is_at(data):
            return Selection.of(catalog, how)._replace(is_lost=True)
        return Selection.of(catalog, self._as_then(how, given, data), manifest if labelled else None)

    def open_split(self, data: Any, given: LayoutSettings, spec: ModelSpec, split: str) -> Source:
        """One split, whether or not it has labels."""
        selection = self.select(data, given, spec, self.config is not None and split in ("train", "validation"))
        return selection.catalog.source(selection.rows(split))

    def _as_then(self, how: Reading, given: LayoutSettings, data: Any) -> Reading:
        """A run's own data has links only if it had them then."""
        own = next(self.layouts(data, given)).get("find_links", given.find_links)
        return how._replace(layout=how.layout.replace(find_links=own))

    def _read(self, data: Any, how: Reading, given: LayoutSettings, labelled: bool) -> Catalog:
        def read(own: dict[str, Any]) -> Catalog:
            layout = how.layout.model_construct(stated, **{**dict(how.layout), **own})
            return read_catalog(
                data, how._replace(layout=layout), labelled, self.manifest if is_as_then and self.config else None
            )

        stated = given.model_fields_set & LayoutSettings.model_fields.keys()
        is_as_then = all(getattr(given, name) == getattr(self.config, name, None) for name in stated)
        *others, last = self.layouts(data, given) if self.config else [{}]
        for own in others:
            with contextlib.suppress(UserError):
                return read(own)
        return read(last)

    def _recovered(self, data: Any, how: Reading) -> Division | None:
        """What a run without a manifest did with its data, if this is that data."""
        if not (self.run and isinstance(self.config, FinetuneConfig) and data is not None):
            return None
        trained = run_folder.read_summary(self.run).get("data_fingerprint")
        if trained is None and (checkpoint := newest_checkpoint(self.run)):
            trained = checkpoint.progress.fingerprint
        own = reading_of(self.config, how.video)._replace(cache_dir=how.cache_dir)
        return recovered(data, own, self.config.validation_share, trained, self.manifest)


def start_of(config: Config) -> Start:
    """Of the weights that a run starts from, or learns from."""
    origin = getattr(config, STARTING_WEIGHTS[config.task]) or getattr(config, "teacher", None)
    return TrainingRecord.of(origin).start if origin else Start()


def pre_trained_on(model: str | Path, catalog: Catalog) -> int:
    """How many of the validation and test samples the run of `model` saw without labels, by their paths."""
    rows = np.flatnonzero(np.isin(catalog.splits, (VALIDATION, TEST)))
    record = TrainingRecord.of(model)
    is_unlabelled = len(rows) and not record.config
    return int(record.manifest.roles_in(catalog, rows).trained.sum()) if record.manifest and is_unlabelled else 0
