"""Seeded fuzzing of the index, pack and list readers: damage ends in the right result or a clear error."""

import contextlib
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.packs.reader import INDEX_NAME
from maskwork.errors import UserError
from tests.datasets.sample_files import listed, make_files, open_all, whole

ROUNDS = 200


def damage(data, rng, alphabet=range(256)):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, new = rng.randrange(len(data) + 1), bytes(rng.choices(alphabet, k=rng.randint(1, 4)))
        data[at : at + rng.choice([0, len(new), len(new), len(new), 20, len(data)])] = new
    return bytes(data)


def read_everything(path):
    source = open_all(path)
    for index in range(len(source)):
        with contextlib.suppress(BadFile):
            whole(source.open(index))
    return listed(source, path)


@pytest.fixture
def pack(tmp_path):
    return Path(shutil.copytree(Path(__file__).parents[2] / "fixtures" / "pack-v1", tmp_path / "pack"))


def test_a_damaged_file_index_only_costs_a_scan(tmp_path):
    rng, root = random.Random(0), make_files(tmp_path / "data", ["a/1.jpg", "a/2.jpg", "b/3.jpg"])
    expected = listed(open_all(root, Reading(cache_dir=tmp_path)), root)
    (cache,) = tmp_path.glob("index-*")
    for _ in range(ROUNDS // 2):
        cache.write_bytes(damage(cache.read_bytes(), rng))
        assert listed(open_all(root, Reading(cache_dir=tmp_path)), root) == expected


@pytest.mark.parametrize("name", [INDEX_NAME, "train-000000.tar"])
def test_a_damaged_pack(name, pack):
    rng, expected, sound, refused = random.Random(0), read_everything(pack), (pack / name).read_bytes(), 0
    for _ in range(ROUNDS):
        (pack / name).write_bytes(damage(sound, rng))
        try:
            assert read_everything(pack) == expected
        except UserError as error:
            assert str(pack) in str(error)
            refused += 1
    assert refused


def test_a_pack_index_with_sound_checksums_and_wrong_values(pack):
    rng, refused = random.Random(0), 0
    with np.load(pack / INDEX_NAME) as file:
        sound = dict(file)
    for _ in range(ROUNDS):
        arrays, header = dict(sound), json.loads(sound["header"].tobytes())
        if rng.random() < 0.5:
            entry = rng.choice([header, header["shards"][0]])
            entry[rng.choice(list(entry))] = rng.choice([None, -1, 1e400, 10**30, "../x", "\0", [], [0], {}, {"0": 0}])
            arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        else:
            name, array = rng.choice(list(sound.items()))
            arrays[name] = rng.choice([array[1:], array + 1, array - 2, array * 0, array[None], array.astype(float)])
        np.savez(pack / INDEX_NAME, **arrays)
        try:
            read_everything(pack)
        except UserError as error:
            assert str(pack) in str(error)
            refused += 1
    assert refused > ROUNDS // 2


@pytest.mark.parametrize("video", [False, True])
def test_a_damaged_list(video, tmp_path):
    rng, path, outcomes = random.Random(0), tmp_path / "list.csv", set()
    names = ["a.mp4", "b c", "é.mp4"] if video else ["a.jpg", "b c/1.jpg", "é.png"]
    make_files(tmp_path, [names[0], "b c/1.jpg", names[2]])
    sound = "path,label,split\n{},x,train\n{},y,val\n{},1.0,test\n".format(*names).encode()
    for _ in range(ROUNDS):
        path.write_bytes(damage(sound, rng, rng.choice([range(256), b',;"\n\r\t #\\/.'])))
        try:
            source = open_all(path, Reading(video=video))
            assert len(source) > 0 and source.targets.numbers.max() < len(source.targets.names)
            outcomes.add("read")
        except UserError as error:
            assert str(path) in str(error)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
