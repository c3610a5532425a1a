"""One random data set, written in every container, has the same samples, labels and splits in each."""

import csv
import hashlib
import io
import json
import logging
import random
import re

import numpy as np
import pytest
from PIL import Image

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.split_names import SPLIT_NAMES
from maskwork.jobs.prepare.settings import reading_of
from tests.datasets.sample_files import whole
from tests.datasets.sources.cases import picture, write, write_parquet, write_tar, write_zip

CLASSES = ["cat", "big dog", "café", "test_tube", "7", "10", "007", "a.b", "=x", "Größe", "n01440764", "train", "犬"]
STEMS = [
    "{}",
    "img {}",
    "scan_1.5T_{}",
    "a.b.{}",
    "é{}",
    "#{}",
    "x,{}",
    "{}.jpg",
    "-{}",
    "mask{}",
    "IMG_{} (1)",
    "'{}'",
]
LITTER = {".DS_Store": b"", "README.md": b"x", "__MACOSX/._a.png": b"x"}


def random_samples(rng, several):
    """Each is a split, its labels or None, a file name and its bytes."""
    classes = rng.sample(CLASSES, rng.randint(2, 4))
    samples = []
    for split in ["train", *rng.sample(["validation", "test"], rng.randint(1, 2))]:
        for n in range(rng.randint(len(classes) + 1, 9)):
            labels = (
                sorted(rng.sample(classes, rng.randint(1, 2))) if several and n > 3 else [classes[n % len(classes)]]
            )
            is_gap, is_repeat = n > 3 and rng.random() < 0.3, n > 3 and rng.random() < 0.3
            content = rng.choice(samples)[3] if is_repeat else picture(rng.randrange(10**6))
            samples.append((split, None if is_gap else labels, f"{rng.choice(STEMS).format(n)}.png", content))
    return samples


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def containers(root, samples, rng, several):
    def cell(labels):
        return None if labels is None else labels if several else labels[0]

    def text(labels):
        return (
            rng.choice(["NA", "nan"] + [""] * (not several))
            if labels is None
            else json.dumps(labels)
            if several
            else labels[0]
        )

    splits = {split: [sample for sample in samples if sample[0] == split] for split, *_ in samples}
    flat = {f"{split}/{name}": content for split, _, name, content in samples}
    for split, own in splits.items():
        rows = [json.dumps({"file_name": name, "label": cell(labels)}) for _, labels, name, _ in own if labels]
        flat[f"{split}/metadata.jsonl"] = "\n".join(rows).encode()
        shard = []
        for _, labels, name, content in own:  # whose keys come again
            key = name[:-4] if rng.random() < 0.7 else "again"
            record = [(f"{key}.json", json.dumps({"label": cell(labels)}).encode())] if labels else []
            shard += [*rng.sample([(f"{key}.png", content), *record], 1 + len(record)), ("notes.txt", b"")]
        write_tar(root / f"shards/x-{split}-000.tar", shard)
        columns = {"image": [s[3] for s in own], "label": [cell(s[1]) if s[1] or not several else ["NA"] for s in own]}
        write_parquet(root / f"parquet/{split}-00000-of-00001.parquet", columns)
    trees = {"metadata": flat}
    if not several:
        trees["classes"] = {
            "/".join([split, *(labels or []), name]): content for split, labels, name, content in samples
        }
    for kind, files in trees.items():
        for name, content in {**files, **LITTER}.items():
            write(root / kind / name, content)
        yield root / kind
        shuffled = dict(rng.sample(list({**files, **LITTER}.items()), len(files) + len(LITTER)))
        yield write_tar(root / f"{kind}.tar", {f"./wrapper/{name}": content for name, content in shuffled.items()})
        yield write_zip(root / f"{kind}.zip", shuffled)
        for split in splits:
            inner = {
                name[len(split) + 1 :]: content for name, content in shuffled.items() if name.startswith(f"{split}/")
            }
            write_zip(root / f"{kind}-zips/{split}.zip", inner)
        yield root / f"{kind}-zips"
    rows = [(f"metadata/{split}/{name}", text(labels), split) for split, labels, name, _ in samples]
    yield write(root / "list.csv", as_csv([("path", "label", "split"), *rows]))
    yield from (root / "shards", root / "parquet")
    items = {split: [(Image.open(io.BytesIO(s[3])), cell(s[1]) or "NA") for s in own] for split, own in splits.items()}
    yield items


def pixels(values):
    return hashlib.sha256(np.asarray(values).tobytes()).hexdigest()[:8]


@pytest.mark.parametrize("seed", range(24))
def test_every_container_gives_the_same_data(seed, tmp_path, caplog):
    caplog.set_level(logging.INFO, "maskwork")
    rng, several = random.Random(seed), seed % 3 == 2
    samples = random_samples(rng, several)
    wanted = sorted(
        (split, "|".join(labels or ["?"]), pixels(Image.open(io.BytesIO(data)))) for split, labels, _, data in samples
    )
    for data in containers(tmp_path, samples, rng, several):
        caplog.clear()
        catalog = read_catalog(data, reading_of(LayoutSettings(target="labels" if several else None), video=False))
        source, targets = catalog.source(np.arange(len(catalog))), catalog.targets
        found = [
            (
                SPLIT_NAMES[catalog.splits[n]],
                targets.text(n) if targets.labelled()[n] else "?",
                pixels(whole(source.open(n))),
            )
            for n in range(len(catalog))
        ]
        assert sorted(found) == wanted, data
        total, rest = re.search(r"Found (\d+) \w+: (.*)", caplog.text).groups()
        assert sum(int(part.split()[0]) for part in rest.split("; ")) == int(total) >= len(samples)
