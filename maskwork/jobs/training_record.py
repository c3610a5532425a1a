"""What a run remembers of its data, so that later commands read it in the same way and know what was trained on."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskwork.config.schema.tasks import FinetuneConfig, FitConfig
from maskwork.config.schema.training import LayoutSettings
from maskwork.core.models.spec import ModelSpec
from maskwork.core.run import run_folder
from maskwork.core.run.checkpoints import newest_checkpoint
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.containers.options import READER, Reading
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.split_names import TEST, VALIDATION, named_split
from maskwork.datasets.sources.splitting.copies import digests_of, sizes_of
from maskwork.datasets.sources.splitting.division import divide_labelled
from maskwork.datasets.sources.splitting.record import SampleRecord
from maskwork.datasets.sources.splitting.select_splits import Selection
from maskwork.errors import Problems, UserError
from maskwork.jobs.prepare.settings import load_run_config, reading_of
from maskwork.notices import notices_off, notices_once

_MEANINGS = (
    "uncertain",
    "missing_values",
    "mask_files",
    "ignore_value",
    "mask_threshold",
    "missing_masks",
)  # which hold for any data
_COLUMNS = ("path_column", "label_column", "split_column", "group_column", "group_pattern", "mask_column")


class TrainingRecord(NamedTuple):
    """It is empty for a model that has no head, or does not lie in its run's folder."""

    run: Path | None = None
    config: FinetuneConfig | FitConfig | None = None
    samples: SampleRecord | None = None  # runs of formats 1 and 2 have none

    @classmethod
    def of(cls, model: str | Path) -> TrainingRecord:
        run = run_folder.run_of(Path(model).expanduser())
        config = run and load_run_config(run, Problems())
        if not (run and isinstance(config, (FinetuneConfig, FitConfig))):
            return cls()
        path = run / run_folder.SAMPLES
        return cls(run, config, SampleRecord.read(path) if path.exists() else None)

    @property
    def is_fitted(self) -> bool:
        """Whether only the head has seen labels."""
        return isinstance(self.config, FitConfig)

    def taught_the_encoder(self, catalog: Catalog, rows: np.ndarray) -> np.ndarray:
        """For each row, whether its label did. Under a fitted head, only what came before the fit did."""
        if not (self.samples and len(rows)):
            return np.zeros(len(rows), bool)
        if not self.is_fitted:
            return self.samples.roles_in(catalog, rows).trained
        earlier = self.samples.earlier[self.samples.earlier != 0]
        return np.isin(digests_of(catalog.listing, rows), earlier) if len(earlier) else np.zeros(len(rows), bool)

    def for_other_data(self) -> list[list[str]]:
        """Which of the run's settings for reading may hold elsewhere too, in the order in which to try them."""
        columns = [name for name in _COLUMNS if not (getattr(self.config, name) or "").isdecimal()]
        ungrouped = [name for name in columns if not name.startswith("group")]
        return [[*_MEANINGS, *names] for names in (columns, ungrouped, [])]

    def reading(self, given: LayoutSettings, spec: ModelSpec) -> Reading:
        """For data other than the run's own. The labels are those of the model, if it has a head."""
        if spec.target:
            if given.target_name not in (spec.target, "class") or given.target not in (None, spec.target):
                flag = "--target" if given.target else "--multi_label"
                raise UserError(f"This model was trained with --target {spec.target}. Leave out {flag}.")
            given = given.replace(target=spec.target, multi_label=spec.target == "labels")
        own = {name: getattr(self.config, name) for name in _MEANINGS if self.config}
        return reading_of(_unless_given(given, own), spec.encoder.video)._replace(known=spec.outputs)

    @notices_once()
    def select(self, data: Any, given: LayoutSettings, spec: ModelSpec, labelled: bool = True) -> Selection:
        """Unless the labels are wanted, the samples are not looked up in the record either."""
        how = self.reading(given, spec)
        if self.config is None:
            return Selection.of(read_catalog(data, how, labelled))
        catalog, samples = self._read(data, how, given, labelled)
        if not labelled:
            return Selection.of(catalog)
        if samples is None and self.config.data_path and self.is_at(data):
            return Selection.of(catalog)._replace(is_lost=True)
        return Selection.of(catalog, samples)

    def open_split(self, data: Any, given: LayoutSettings, spec: ModelSpec, split: str) -> Source:
        """One split, whether or not it has labels."""
        selection = self.select(
            data, given, spec, labelled=self.config is not None and split in ("train", "validation")
        )
        return selection.catalog.source(selection.rows(split))

    def _read(
        self, data: Any, how: Reading, given: LayoutSettings, labelled: bool
    ) -> tuple[Catalog, SampleRecord | None]:
        own, samples, is_own = self._own_reading(how, given), self.samples, self.is_at(data)
        if own.reader < READER and labelled:
            catalog, found = self._as_it_was(data, own)
            if catalog and (found or is_own):
                return catalog, samples or found
            samples = samples or (
                self._as_it_was(self.config.data_path, own)[1] if self.config and self.config.data_path else None
            )
        elif is_own:
            return read_catalog(data, own, labelled), samples
        # Other data may well have the same columns.
        columns = {
            name: value for name in _COLUMNS if not (value := getattr(own.layout, name) or "").isdecimal() and value
        }
        if not own.layout.find_splits and any(map(named_split, how.known)):
            columns["find_splits"] = False
        for tried in (columns, {name: value for name, value in columns.items() if not name.startswith("group")}):
            with contextlib.suppress(UserError):
                return read_catalog(
                    data, how._replace(layout=_unless_given(how.layout, tried, given)), labelled
                ), samples
        return read_catalog(data, how, labelled), samples

    def _own_reading(self, how: Reading, given: LayoutSettings) -> Reading:
        assert self.run and self.config
        own = {name: value for name, value in self.config.part(LayoutSettings) if name not in ("target", "multi_label")}
        headings = self.samples.label_columns if self.samples else []
        if headings and all(heading and "," not in heading for heading in headings):
            own["label_column"] = ",".join(headings)
        reader = self.samples.reader if self.samples else min(run_folder.config_version(self.run), READER)
        return how._replace(layout=_unless_given(how.layout, own, given), reader=reader)

    def _as_it_was(self, data: Any, how: Reading) -> tuple[Catalog | None, SampleRecord | None]:
        """The data as an earlier release read it and, if that gives what the run was trained on, its record."""
        assert self.run and isinstance(self.config, FinetuneConfig)
        catalog, trained = None, run_folder.read_record(self.run / run_folder.SUMMARY).get("data_fingerprint")
        if trained is None and (checkpoint := newest_checkpoint(self.run)):
            trained = checkpoint.progress.fingerprint
        with contextlib.suppress(UserError), notices_off():
            catalog = read_catalog(data, how)
            division = divide_labelled(catalog, how, catalog.rows(VALIDATION), self.config.validation_share)
            if division.splits().train.fingerprint == trained:
                return catalog, division._replace(sizes=sizes_of(catalog.listing, np.arange(len(catalog)))).record()
        return catalog, None

    def is_at(self, data: Any) -> bool:
        own = self.config and self.config.data_path
        return (
            bool(own)
            and isinstance(data, (str, os.PathLike))
            and Path(str(own)).resolve() == Path(data).expanduser().resolve()
        )


def pre_trained_on(model: str | Path, catalog: Catalog) -> int:
    """How many of the validation and test samples the run of `model` saw without labels, by their paths."""
    run, rows = run_folder.run_of(Path(model).expanduser()), np.flatnonzero(np.isin(catalog.splits, (VALIDATION, TEST)))
    if not (run and len(rows) and (run / run_folder.SAMPLES).exists()) or TrainingRecord.of(model).config:
        return 0
    return int(SampleRecord.read(run / run_folder.SAMPLES).roles_in(catalog, rows).trained.sum())


def _unless_given(
    layout: LayoutSettings, values: dict[str, Any], given: LayoutSettings | None = None
) -> LayoutSettings:
    """`layout` with those of `values` that the user has not `given`. They still count as not given."""
    stated = set((given or layout).model_fields_set)
    stated |= {"group_column", "group_pattern"} if layout.group_column or layout.group_pattern else set()
    taken = {name: value for name, value in values.items() if name not in stated}
    return layout.model_construct(layout.model_fields_set - set(taken), **dict(layout.replace(**taken)))
