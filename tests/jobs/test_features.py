"""The store of features: what is kept is used again, checked when it is read, and bounded."""

import itertools
import logging
import os
import signal

import numpy as np
import pytest

import maskwork
from maskwork.core.backends.base import Backend
from maskwork.core.backends.pytorch.frozen.model import FrozenModel
from maskwork.core.measure import attentive
from maskwork.datasets.feature_store import FeatureStore, key_of, room_for
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.jobs.fit.patches import mask_head
from maskwork.jobs.use.features import Records
from tests import runs
from tests.tasks.masks import shapes


def entries(cache):
    return sorted(cache.glob("features/*/*"))


@pytest.fixture
def loaded(monkeypatch):
    """The samples that models are run on."""
    numbers, collate = [], EvaluationFeed.collate
    monkeypatch.setattr(EvaluationFeed, "collate", lambda self, own: numbers.extend(own) or collate(self, own))
    return numbers


def test_the_entries_used_longest_ago_go_first(tmp_path):
    store, keys = FeatureStore(tmp_path / "features", room_for(4, 10)), [key_of(str(n)) for n in range(4)]
    for age, key in enumerate(keys):
        store.put(key, bytes(10))
        os.utime(store._path(key), (age, age))
    assert store.get(keys[0]) == bytes(10)
    store.make_room(room_for(2, 10))
    assert [store.get(key) is not None for key in keys] == [True, False, False, True]


def test_only_new_changed_and_damaged_samples_are_computed_again(plain_run, tmp_path, loaded):
    data, model = runs.make_classes(tmp_path / "data"), plain_run("mae")

    def embedded(model=model, **settings):
        loaded.clear()
        return maskwork.embed(model, data, **{"cache_dir": tmp_path, "num_workers": 0, **settings})["features"], len(
            loaded
        )

    (first, count), (again, none) = embedded(), embedded()
    assert (count, none) == (35, 0) and np.array_equal(first, again)
    maskwork.probe(model, data, cache_dir=tmp_path, num_workers=0)
    assert not loaded
    entries(tmp_path)[0].write_bytes(bytes(entries(tmp_path)[0].stat().st_size))
    runs.make_pictures(data / "train/red", 1, seed=5)
    changed, count = embedded()
    assert count in (1, 2) and (np.abs(changed - first).max(1) > 1e-4).sum() == 1
    assert [
        embedded(**other)[1] for other in ({"eval_view": "whole"}, {"pool": "cls"}, {"model": plain_run("ijepa")})
    ] == [35] * 3
    assert embedded(cache_dir=tmp_path / "small", cache_size=1e-5)[1] == 35 and not entries(tmp_path / "small")


def test_tokens_are_kept_for_the_next_probe_if_they_fit(plain_run, tmp_path, loaded):
    data, found = runs.make_classes(tmp_path / "data"), []
    for size in (0, 1, 1):
        loaded.clear()
        result = maskwork.probe(
            plain_run("mae"),
            data,
            pool="attentive",
            cache_dir=tmp_path,
            cache_size=size,
            num_workers=0,
            find_links=False,
        )
        found.append((len(loaded), len(entries(tmp_path)), result["attentive_top1"]))
    assert found == [(35, 0, 1), (35, 35, 1), (0, 35, 1)]


def test_the_teachers_pass_stops_within_a_batch_and_its_features_are_checked(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    data, batches, tokens = runs.make_pictures(tmp_path / "data", 100), [], FrozenModel.__call__

    def counting(self, *given):
        batches.append(1)
        if len(batches) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return tokens(self, *given)

    def train(name, **changes):
        return runs.train("stored", tmp_path / name, data_path=data, cache_dir=tmp_path, **changes)

    monkeypatch.setattr(FrozenModel, "__call__", counting)
    with pytest.raises(KeyboardInterrupt):
        train("stopped")
    assert (len(batches), len(entries(tmp_path))) == (2, 64)
    train("stopped", resume=True)
    assert len(batches) == 4

    for path in entries(tmp_path)[::2]:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2].ljust(path.stat().st_size, b"\0"))
    train("mended")
    runs.assert_identical(tmp_path / "mended", tmp_path / "stopped")

    runs.make_pictures(data, 1, seed=5)
    train("edited")
    assert len(entries(tmp_path)) == 101
    limit = room_for(120, entries(tmp_path)[0].stat().st_size) / 2**30
    train("other crops", crop_scale=[0.5, 0.6], cache_size=limit)
    assert 100 <= len(entries(tmp_path)) <= 120


def losing_entries(monkeypatch, owner, name, cache, at):
    """Another job empties the store just before that call of the method."""
    method, calls = getattr(owner, name), itertools.count()

    def after_the_other_job(*arguments):
        if next(calls) == at:
            FeatureStore(cache / "features", 0).make_room(0)
            assert not entries(cache)
        return method(*arguments)

    monkeypatch.setattr(owner, name, after_the_other_job)
    return calls


@pytest.mark.parametrize("command", ["fit", "probe"])
def test_tokens_that_another_job_removed_are_computed_again(command, plain_run, tmp_path, monkeypatch):
    monkeypatch.setattr(mask_head, "_FEWEST_STEPS", 10)
    monkeypatch.setattr(attentive, "_LEAST_STEPS", 10)
    settings = {"cache_dir": tmp_path / "cache", "num_workers": 0}
    data = shapes.folders(tmp_path / "data", 6) if command == "fit" else runs.make_classes(tmp_path / "data")

    def result(name):
        if command == "probe":
            return maskwork.probe(plain_run("mae"), data, pool="attentive", **settings)["effective_rank"]
        return maskwork.fit(runs.TEACHER, data, target="mask", output=tmp_path / name, **settings)["score"]

    undisturbed = result("first")
    calls = losing_entries(monkeypatch, Records, "get", tmp_path / "cache", at=5)
    assert result("second") == pytest.approx(undisturbed) and next(calls) > 5
    assert not list((tmp_path / "cache").glob(".*"))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_teachers_features_that_another_job_removed_are_computed_again(workers, plain_run, tmp_path, monkeypatch):
    undisturbed = plain_run("stored")
    calls = losing_entries(monkeypatch, Backend, "next_batch", tmp_path, at=1)
    runs.train("stored", tmp_path / "run", cache_dir=tmp_path, num_workers=workers)
    runs.assert_identical(tmp_path / "run", undisturbed)
    assert next(calls) > 1 and entries(tmp_path)
