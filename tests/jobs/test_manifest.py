"""A run stores what it read, so no later change to the rules of reading can change what it means."""

import shutil

import numpy as np
import pytest

import maskwork
from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.reading import read_catalog as reading
from maskwork.datasets.sources.splitting import division
from maskwork.datasets.sources.splitting.manifest import Manifest
from maskwork.jobs.prepare.settings import reading_of
from tests import runs
from tests.datasets.sources.cases import picture, write

QUICK = {"max_steps": 4, "checkpoint_steps": 2, "aa": None, "reprob": 0}


def meaning(catalog):
    cells = [(one.heading, one.per_row(one.values, "").tolist()) for one in catalog.listing.columns]
    named = [[one.heading for one in columns] for columns in (catalog.label_columns, catalog.spare_columns)]
    groups = catalog.groups and catalog.groups.per_row(catalog.groups.values, "").tolist()
    source = catalog.source(np.arange(len(catalog)))
    files = [(source.name(row), source.encoded(row), source.targets.text(row)) for row in range(len(source))]
    return files, source.fingerprint, catalog.splits.tolist(), groups, cells, named


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("class_called_test", {"find_splits": False}),
        ("patients/labels.csv", {"group_column": "patient_id"}),
        ("lists/missing.csv", {}),  # some labels are absent
        ("lists/long.csv", {"target": "labels"}),  # rows are merged
        ("lists/phases.csv", {}),
    ],
)
def test_a_manifest_gives_back_the_catalog(name, layout, cases, tmp_path, monkeypatch):
    how = reading_of(LayoutSettings(**layout), video=False)
    first = division.divide(cases / name, how, labelled=True)
    first.manifest().write(tmp_path / "samples.npz")
    monkeypatch.delattr(reading, "catalog_of")
    monkeypatch.delattr(division, "hold_out")
    again = division.divide(cases / name, how, labelled=True, manifest=Manifest.read(tmp_path / "samples.npz"))
    assert meaning(again.catalog) == meaning(first.catalog)
    assert (again.train.tolist(), again.held.tolist()) == (first.train.tolist(), first.held.tolist())


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        (lambda n: f"{'ab'[n % 2]},x", {"label_column": "y"}),
        (lambda n: f"{n / 2},{n % 3 or ''}", {"target": "number", "label_column": "y,z"}),
        (lambda n: f"{n % 2},{n % 3 - 1}", {"target": "labels", "uncertain": "ignore"}),
    ],
)
def test_later_commands_do_not_read_the_labels_again(cells, settings, tmp_path, monkeypatch):
    rows = [f"{write(tmp_path / f'data/{n}.png', picture(n)).name},{cells(n)}" for n in range(24)]
    data, run = write(tmp_path / "data/list.csv", ["path,y,z", *rows]), tmp_path / "run"
    runs.train("classifier", run, data_path=data, validation_share=0.25, **settings, **QUICK)
    losses, result = runs.losses(run), maskwork.evaluate(run, data)
    for name in ("model.safetensors", "checkpoints/step-00000004.safetensors"):
        (run / name).unlink()
    monkeypatch.delattr(reading, "catalog_of")
    monkeypatch.delattr(division, "hold_out")
    maskwork.finetune(output=run, resume=True)
    assert runs.losses(run) == losses and maskwork.evaluate(run, data) == result
    assert maskwork.evaluate(run, shutil.copytree(data.parent, tmp_path / "moved") / "list.csv")["count"] == 6


def test_a_label_that_is_only_held_out_does_not_stop_a_run_from_resuming(tmp_path):
    rows = [f"{write(tmp_path / f'{n}.png', picture(n)).name},{'ab'[n % 2]}|rare{n}" for n in range(20)]
    data, how = write(tmp_path / "list.csv", ["path,label", *rows]), reading_of(LayoutSettings(target="labels"), False)
    first = division.divide(data, how, labelled=True)
    again = division.divide(data, how, labelled=True, manifest=first.manifest())
    assert [source.fingerprint for source in again.splits()] == [source.fingerprint for source in first.splits()]


def test_corrected_labels_and_other_columns_are_read(tmp_path):
    def listed(labels):
        rows = (f"{n}.png,{labels[n % 2]},{'ba'[n % 2]},{'train' if n < 16 else 'val'}" for n in range(21))
        return write(tmp_path / "list.csv", ["path,label,other,split", *rows])

    for n in range(21):
        write(tmp_path / f"{n}.png", picture(n))
    runs.train("classifier", tmp_path / "run", data_path=listed("ab"), **QUICK)
    for labels, given, count in (("ab", {}, 3), ("ab", {"label_column": "other"}, 2), ("ba", {}, 2)):
        assert maskwork.evaluate(tmp_path / "run", listed(labels), **given)["per_class"]["a"]["count"] == count
