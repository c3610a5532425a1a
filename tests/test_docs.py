"""Runs the `bash` and `python` blocks of the README and the docs, shortened. `console` blocks need special hardware."""

import gzip
import itertools
import re
import runpy
import shlex
import shutil
from unittest import mock

import numpy as np
import pytest

from maskwork.cli import main
from maskwork.jobs.fit.patches import mask_head
from tests import runs
from tests.tasks.masks import annotated, shapes

pytestmark = pytest.mark.docs

PAGES = [runs.ROOT / "README.md", *sorted((runs.ROOT / "docs").rglob("*.md"))]
RUN_BY_CI = ("./setup.sh pytest", "source .venv/bin/activate")  # .ci/run does these, or their like
SHORT = ["--max_steps", 2, "--global_batch_size", 8, "--batch_size", 4, "--generated_length", 16]
SHORT_SCRIPTS = {
    "benchmarks/compare.py": ["--only", "loaders", "--rounds", 1],
    "benchmarks/recipes.py": ["--length", 0.001, "--seeds", 0],
    "benchmarks/accuracy/roads.py": ["--steps", 1, "--seeds", 0, "--jobs", 1],
    "benchmarks/scale.py": ["--files", 2000, "--folders", 10, "--reads", 10],
    "benchmarks/accuracy/few_labels.py": ["--model", "runs/mae", "--ways", "fit", "unlabelled"],
    "benchmarks/accuracy/segmentation.py": ["--model", "runs/mae", "--ways", "linear"],
    "benchmarks/annotations.py": ["--annotations", 200],
    "benchmarks/accuracy/chosen_labels.py": ["--model", "runs/mae", "--input_size", 32, "--counts", 10, "--seeds", 0],
    "benchmarks/pool.py": ["--model", "runs/mae", "--samples", 400, "--count", 5],
    "benchmarks/accuracy/unfamiliar.py": ["--model", "runs/mae"],
    "benchmarks/links.py": ["--samples", 300],
    "benchmarks/tiles.py": ["--sides", 1400, "--slide", 4000, "--reads", 0],
    "benchmarks/endurance.py": ["--steps", 20],
}


def name_of(page):
    return page.relative_to(runs.ROOT).as_posix()


def blocks_of(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def has_examples(page):
    return any(language in ("bash", "python") for language, _ in blocks_of(page))


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """What the pages take the reader to have."""
    root = tmp_path_factory.mktemp("reader")
    data = runs.make_classes(root / "my_images")
    shutil.copy(data / "train/red/0.jpg", root / "photo.jpg")
    runs.make_classes(root / "flowers", train=16)
    runs.make_pictures(root / "photos", 60)
    (root / "scans").mkdir()
    for number, values in enumerate(np.random.default_rng(0).integers(0, 4000, (32, 24, 24, 5), np.uint16)):
        np.save(root / f"scans/{number}.npy", values)
    runs.train("mae", root / "runs/mae", data_path=data)
    runs.train("classifier", root / "runs/classifier", data_path=data)
    shutil.copytree(root / "runs/mae", root / "facebook/vit-mae-base")  # a small stand-in, which needs no download
    shutil.copytree(root / "runs/mae", root / "facebook/dinov2-small")
    runs.make_pictures(root / "unlabelled", 40)
    files = [
        path
        for name, count in (("red", 16), ("blue", 5))
        for path in sorted(root.glob(f"flowers/train/{name}/*"))[:count]
    ]
    splits = itertools.cycle(["train", "validation", "train", "test", "train"])
    rows = [
        f"{path.relative_to(root)},{path.parent.name},{split}{n // 5},{split}"
        for n, (path, split) in enumerate(zip(files, splits))
    ]
    (root / "labels.csv").write_text("\n".join(["path,label,patient,split", *rows]))
    rows = [f"photos/{n}.jpg,{20 + n},{50 + n / 2 if n % 7 else ''},p{n // 2}" for n in range(60)]
    (root / "measurements.csv").write_text("\n".join(["path,age,weight,patient", *rows]))
    for n, path in enumerate(sorted(root.glob("flowers/train/*/*"))):
        (root / "slides" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / "slides" / path.parent.name / f"slide{n // 4}_{n}.jpg")
    shapes.with_splits(root / "leaves")
    annotated.coco(root / "facades")
    (root / "idx").mkdir()
    for prefix in ("train", "t10k"):
        (root / f"idx/{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes(range(10)) * 3))
        (root / f"idx/{prefix}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16) + np.random.default_rng(len(prefix)).bytes(28 * 28 * 30))
        )
    return root


def shortened(words):
    if words[0] == "benchmark":
        return [*words, *SHORT, "--seconds", 0.1, "--model", "vit_mini_patch16", "--decoder_depth", 1]
    if words[0] == "fit" and "--unlabelled" in words:
        return [*words, "--max_steps", 2]
    if "contrast" in words:
        return [*words, *SHORT, "--set_size", 4]
    if "distill_slim" in words:  # a slice of the stand-in teacher
        return [*words, *SHORT, "--embed_dim", 12, "--num_heads", 1, "--depth", 1]
    return [*words, *SHORT] if words[0] in ("pretrain", "finetune") else words


def run_line(line):
    words = shlex.split(line, comments=True)
    words = words[1:] if words[:1] == ["./setup.sh"] and line not in RUN_BY_CI else words
    if not words or line in RUN_BY_CI:
        return
    if words[0] == "python" and (script := re.fullmatch(r"train_(\w+)\.py", words[1])):
        words = ["maskwork", script[1], *words[2:]]
    if words[0] == "maskwork":
        assert main(list(map(str, shortened(words[1:])))) == 0, line
        return
    if words[0] == "torchrun":
        at = words.index("maskwork") + 1
        local = ["--master_addr", "127.0.0.1", "--master_port", runs.free_port()]
        words = ["-m", "torch.distributed.run", *local, *words[1:at], *shortened(words[at:])]
    else:
        assert words[0] == "python", f"no way to check: {line}"
        extra = [word for name, flags in SHORT_SCRIPTS.items() if name in words for word in flags]
        words = [runs.ROOT / word if word.startswith("benchmarks/") else word for word in words[1:]] + extra
        if "benchmarks/accuracy/" in line and "--jobs" not in line:  # these start no processes, and can share torch
            with mock.patch("sys.argv", list(map(str, words))):
                runpy.run_path(str(words[0]), run_name="__main__")
            return
    process = runs.start(words)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, f"{line}\n{output}"


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=name_of)
def test_the_examples_run(page, belongings, tmp_path, monkeypatch):
    text, namespace = page.read_text(), {}
    monkeypatch.setattr(mask_head, "_FEWEST_STEPS", 10)
    monkeypatch.chdir(shutil.copytree(belongings, tmp_path / "work"))
    for made_by_the_page in set(re.findall(r"--output (runs/(?:mae|classifier))\s", text)):
        shutil.rmtree(made_by_the_page)
    for language, code in blocks_of(page):
        if language == "python":
            exec(code, namespace)
        elif language == "yaml" and (name := re.match(r"# (\S+\.ya?ml)\n", code)):
            (tmp_path / "work" / name[1]).write_text(code)
        elif language == "bash":
            for line in code.replace("\\\n", " ").splitlines():
                run_line(line.strip())


def test_no_example_is_passed_over_for_its_language():
    languages = {language for page in PAGES for language, _ in blocks_of(page)}
    assert languages <= {"bash", "python", "yaml", "console", "text", "json", "csv"}


def test_the_tour_names_files_that_exist():
    named = re.findall(r"`((?:\w+/)+\w+\.py)`", (runs.ROOT / "docs/architecture.md").read_text())
    assert len(named) > 15
    assert [name for name in named if not any((runs.ROOT / top / name).exists() for top in ("", "maskwork"))] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [name for name in map(name_of, PAGES[1:]) if f"]({name})" not in readme] == []
