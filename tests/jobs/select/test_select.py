"""`select` as a user meets it: choose, fill in, fit, and go on."""

import csv
import html
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import maskwork
from maskwork import UserError
from maskwork.core.backends.pytorch.capabilities import fastest_precision
from maskwork.core.run.run_folder import read_summary
from maskwork.core.weights.model_file import write_model_file
from maskwork.jobs.models import open_model
from tests import runs
from tests.jobs.fit.pictures import COLOURS, as_list, fit, picture
from tests.tasks.masks import annotated, shapes

QUIET = {"device": "cpu", "num_workers": 0}


def make_pool(folder, count=36, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for n in range(first, first + count):
        picture(folder / f"{n}.png", list(COLOURS.values())[n % 3], n)
    return folder


def label_of(path):
    return list(COLOURS)[int(Path(path).stem) % 3]


def select(data, count, output=None, model=runs.TEACHER, **settings):
    return maskwork.select(model, data, count, output, **QUIET, **settings)


def rows_of(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def filled(listed, saved=None, most=None, delimiter=",", encoding="utf-8"):
    header, *rows = rows_of(listed)
    rows = [[path, label_of(path) if at < (most or len(rows)) else ""] for at, (path, _) in enumerate(rows)]
    with open(saved or listed, "w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])
    return saved or listed


def test_two_rounds_by_the_printed_commands_encode_the_pool_once(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_pool(tmp_path / "my pool/day 1", 18), make_pool(tmp_path / "my pool/día 2", 18, first=18)
    model, chosen, flags = runs.TEACHER, [], ["--input_size", 18]
    for number in (1, 2):
        listed = Path(f"round{number}.csv")
        words = ["select", model, "--data_path", "my pool", "--count", 12, "--output", listed, *flags]
        status, printed, _ = cli(*words, "--num_workers", 0)
        header, *rows = rows_of(listed)
        assert status == 0 and header == ["path", "label"] and [label for _, label in rows] == [""] * 12
        chosen += [path for path, _ in rows]
        filled(listed, **({"delimiter": ";", "encoding": "cp1252"} if number == 1 else {"encoding": "utf-16"}))
        model, flags = f"run{number}", []
        assert cli(*shlex.split(printed.splitlines()[-1])[1:], "--output", model)[0] == 0
        summary = read_summary(Path(model))
        assert (summary["train_count"], summary["computed"], summary["input_size"]) == (12 * number, 0, [18, 18])
    last = select("my pool", 20, model="run2")
    assert (last["computed"], last["labelled"], len({*chosen, *last["paths"]})) == (0, 24, 36)
    assert "no more" in last["warnings"][0]
    assert maskwork.evaluate("run2", "round1.csv,round2.csv", split="all", **QUIET)["count"] == 24


def test_a_list_is_read_wherever_it_is_saved_and_when_partly_filled(tmp_path):
    select(make_pool(tmp_path / "pool"), 15, tmp_path / "next.csv")
    (tmp_path / "elsewhere").mkdir()
    saved = filled(tmp_path / "next.csv", tmp_path / "elsewhere/a.csv", 10, "\t", "utf-8-sig")
    assert fit(saved, tmp_path / "run")["train_count"] == 10
    with open(tmp_path / "german.csv", "w", newline="") as file:  # opened as one column, and labelled in the next
        cells = [[f'{path},""', label] for path, label in rows_of(filled(tmp_path / "next.csv", most=7))[1:]]
        csv.writer(file, delimiter=";").writerows([['path,"label"', ""], *cells])
    assert fit(tmp_path / "german.csv", tmp_path / "german")["train_count"] == 7
    again = select(f"{tmp_path / 'pool'},{saved}", 26, tmp_path / "more.csv")
    assert again["labelled"] == 10 and f"{saved},{tmp_path / 'more.csv'}" in again["next"]
    assert not {*again["paths"]} & {path for path, _ in rows_of(tmp_path / "next.csv")[1:11]}


def test_nobodys_labels_or_page_are_overwritten(tmp_path):
    pool, listed = make_pool(tmp_path / "pool", 9), tmp_path / "next.csv"
    assert [select(pool, count, listed)["count"] for count in (3, 4)] == [3, 4]
    for content in (filled(listed, most=1, delimiter=";").read_bytes(), b"path,label\ngone.png,red\n", b"\0notes"):
        listed.write_bytes(content)
        with pytest.raises(UserError, match="so it is not overwritten"):
            select(pool, 3, listed)
        assert listed.read_bytes() == content
    (tmp_path / "own.html").write_text("mine")
    with pytest.raises(UserError, match="is another page"):
        select(pool, 3, tmp_path / "own.csv")


def test_the_page_shows_each_image_with_its_name_as_text(tmp_path):
    pool = make_pool(tmp_path / "pool", 12)
    (pool / "0.png").rename(pool / '<b>&"0.png')
    (pool / "broken.png").write_bytes(b"no image")
    result = select(pool, 13, tmp_path / "next.csv")
    page = Path(result["page"]).read_text()
    shown = re.findall(r"<figcaption><b>(\d+)</b> ([^<>]*)</figcaption>", page)
    assert [(int(row), html.unescape(name)) for row, name in shown] == [
        (row, Path(path).name) for row, path in enumerate(result["paths"], 2)
    ]
    assert page.count("base64,/9j/") == result["count"] == 12 and len(result["bad_files"]) == 1


def test_nothing_is_offered_that_is_held_out_or_linked(tmp_path):
    make_pool(tmp_path, 30)
    for copy, original in ((30, 0), (31, 3), (32, 5), (33, 10)):  # of labelled, test, validation and free samples
        Image.open(tmp_path / f"{original}.png").resize((60, 45)).save(tmp_path / f"{copy}.png")
    splits, patients = {3: "test", 4: "test", 5: "validation"}, {6: 1, 7: 4, 9: 8}
    rows = [
        [f"{n}.png", label_of(f"{n}") * (n < 4), splits.get(n, "train"), f"p{patients.get(n, n)}"] for n in range(34)
    ]
    listed = as_list(tmp_path / "pool.csv", rows, "path,label,split,patient")
    result = select(listed, 30)
    numbers = {int(Path(path).stem) for path in result["paths"]}
    assert numbers <= {*range(8, 30), 33} and len(numbers & {8, 9}) == len(numbers & {10, 33}) == 1
    assert result["labelled"] == 3 and "--no_find_links" in result["warnings"][0]
    assert select(listed, 30, find_links=False)["count"] == 28


def test_a_run_keeps_its_labelled_and_test_samples_and_their_groups_out_of_any_pool(tmp_path):
    make_pool(tmp_path / "old", 14), make_pool(tmp_path / "new", 8, first=20)
    rows = [[f"old/{n}.png", label_of(f"{n}"), "train" if n < 12 else "test", f"k{n}"] for n in range(14)]
    listed = as_list(tmp_path / "labels.csv", rows, "file,colour,split,owner")
    fit(listed, run := tmp_path / "run", group_column="owner", label_column="colour")
    shutil.copy(tmp_path / "old/0.png", tmp_path / "new/30.png")
    owners = {20: "k1", 21: "k13"}
    rows = [*([f"new/{n}.png", owners.get(n, f"k{n}")] for n in (*range(20, 28), 30)), ["old/12.png", ""]]
    pool = as_list(tmp_path / "pool.csv", rows, "file,owner")
    result = select(pool, 10, tmp_path / "next.csv", run)
    assert sorted(Path(path).stem for path in result["paths"]) == list(map(str, range(22, 28)))
    filled(tmp_path / "next.csv")
    assert f"{listed},{tmp_path / 'next.csv'} --label_column colour --group_column owner" in result["next"]
    both = fit(f"{listed},{result['output']}", tmp_path / "both", run, group_column="owner", label_column="colour")
    assert (both["train_count"], both["groups"], both["nb_classes"]) == (18, 18, 3)
    listed.unlink()
    assert not {"0", "12", "20", "30"} & {Path(path).stem for path in select(pool, 10, model=run)["paths"]}


def test_class_folders_join_a_list_with_their_splits(tmp_path):
    for n in range(15):
        make_pool(tmp_path / "old" / ("train" if n < 12 else "test") / label_of(f"{n}"), 1, first=n)
    assert all("/train/" in path for path in select(tmp_path / "old", 15)["paths"])
    select(make_pool(tmp_path / "new", 6, first=20), 6, tmp_path / "next.csv")
    result = fit(data := f"{tmp_path / 'old'},{filled(tmp_path / 'next.csv')}", tmp_path / "run")
    assert (result["train_count"], result["nb_classes"]) == (18, 3)
    assert maskwork.evaluate(tmp_path / "run", data, split="test", **QUIET)["count"] == 3
    with pytest.raises(UserError, match="nothing left to label: 18 samples with labels, and 3 of a"):
        select(tmp_path / "new", 1, model=tmp_path / "run")


def test_fit_and_embed_find_the_features_whatever_the_chosen_samples_would_decide(tmp_path, monkeypatch):
    """The labelled samples have another shape than most, and are enough for a faster precision."""
    monkeypatch.setattr("maskwork.core.backends.pytorch.frozen.check._FEWEST", 8)
    pool = make_pool(tmp_path / "pool", 30)
    for path in (pool / f"{n}.png" for n in range(12)):
        Image.open(path).resize((30, 90)).save(path)
    weights, model = open_model(runs.TEACHER), tmp_path / "model.safetensors"
    known = weights.spec.encoder.replace(pixel_depth="full_scale")  # as a released encoder's is
    write_model_file(model, weights._replace(spec=weights.spec.replace(encoder=known)))
    chosen = select(pool, 30, model=model)
    listed = as_list(tmp_path / "a.csv", [[f"pool/{n}.png", label_of(f"{n}")] for n in range(12)], "path,label")
    result, alone = (
        fit(listed, tmp_path / "run", model),
        fit(listed, tmp_path / "alone", model, cache_size=0, cache_dir=tmp_path / "none"),
    )
    assert (result["computed"], result["precision"]) == (0, "float32")
    assert result["input_size"] == chosen["input_size"] != alone["input_size"]
    for kind in ("mean", "cls"):
        plain = maskwork.embed(tmp_path / "run", pool, pool=kind, cache_size=0, cache_dir=tmp_path / "none", **QUIET)
        with monkeypatch.context() as patch:
            patch.setattr("maskwork.jobs.use.inference.Inference.chunks", None)
            stored = maskwork.embed(tmp_path / "run", pool, pool=kind, **QUIET)
            maskwork.embed(model, pool, input_size=chosen["input_size"], eval_view="whole", **QUIET)
        np.testing.assert_allclose(stored["features"], plain["features"], atol=1e-5)


@pytest.mark.skipif(fastest_precision("cpu") == "float32", reason="this machine has no faster precision")
def test_a_few_labels_keep_the_faster_precision_of_their_pool(tmp_path, monkeypatch):
    monkeypatch.setattr("maskwork.core.backends.pytorch.frozen.check._FEWEST", 20)
    monkeypatch.setattr("maskwork.core.backends.pytorch.frozen.check._MOST_ERROR", 3)
    select(make_pool(tmp_path / "pool", 24), 9, tmp_path / "next.csv", precision="fastest")
    result = fit(filled(tmp_path / "next.csv"), tmp_path / "run")
    assert (result["computed"], result["precision"]) == (0, fastest_precision("cpu"))


def test_an_adapted_encoder_has_a_say_and_both_are_encoded_once(tmp_path):
    pool, short = make_pool(tmp_path / "pool", 16), {"max_steps": 1, "global_batch_size": 8, "set_size": 4}
    maskwork.pretrain(
        "contrast_continue", init_from=runs.TEACHER, data_path=pool, output=tmp_path / "a", **short, **QUIET
    )
    assert select(pool, 9, tmp_path / "next.csv", tmp_path / "a")["computed"] == 2 * 16
    assert fit(filled(tmp_path / "next.csv"), tmp_path / "run", tmp_path / "a")["computed"] == 0


def test_what_cannot_be_done_is_refused_with_the_cause(tmp_path):
    pool = make_pool(tmp_path / "pool", 1)
    assert select(pool, 1)["count"] == 1
    with zipfile.ZipFile(tmp_path / "pool.zip", "w") as file:
        file.write(pool / "0.png", "0.png")
    for data, count, cause in ((pool, 0, "count must"), (None, 1, "--data_path"), (tmp_path / "pool.zip", 1, "Unpack")):
        with pytest.raises(UserError, match=cause):
            select(data, count)


@pytest.mark.parametrize("annotate", [shapes.folders, annotated.coco])
def test_an_image_that_has_a_mask_is_not_offered(annotate, tmp_path):
    annotate(tmp_path / "pool")
    drawn = [path for path in (tmp_path / "pool").rglob("*.png") if path.parent.name != "masks"]
    bare = [str(shapes.save(drawn[0].with_name(f"new{n}.png"), shapes.scene(50 + n)[0])) for n in range(5)]
    found = select(tmp_path / "pool", 9, target="mask", find_links=False)
    assert sorted(found["paths"]) == bare and found["labelled"] == len(drawn)
    assert select(make_pool(tmp_path / "bare", 6), 4, target="mask")["labelled"] == 0
