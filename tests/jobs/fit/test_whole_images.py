"""With default settings, a model loses nothing that a label may be about: bands, brightness, borders or sides."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

import maskwork
from maskwork.commands.pack import pack
from maskwork.errors import Problems, UserError
from maskwork.jobs.models import open_model
from maskwork.jobs.prepare.prepare_job import load_job
from maskwork.jobs.prepare.settings import load_config
from tests import runs
from tests.datasets.sample_files import scene, tiff, whole
from tests.jobs.fit.pictures import fit

QUICK = {"device": "cpu", "num_workers": 0, "precision": "float32"}
KERNEL = "encoder.patch_embed.proj.weight"
UNNAMED = {"photometric": "minisblack", "planarconfig": "contig"}
GDALS = "".join(
    f'<Item name="COLORINTERP" sample="{band}" role="colorinterp">{name}</Item>'
    for band, name in ((1, "Blue"), (2, "Green"), (3, "Red"))
)


def two_classes(root, make, count=24, **tags):
    """`make` gets the class and a grey scene from 0 to 255. Without TIFF's `tags`, the files are PNGs."""
    for number in range(count):
        values = make(number % 2, np.asarray(scene(24, 24, number))[:, :, 0].astype(float))
        (folder := root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        if tags:
            (folder / f"{number}.tif").write_bytes(tiff(values, **tags))
        else:
            Image.fromarray(values).save(folder / f"{number}.png")
    return root


def red_or_green(label, grey, bands=4):
    values = np.dstack([grey * 0.4 + 20] * bands)
    values[:, :, label] += 100
    return values.astype(np.uint8)


def advised(error):
    return [float(word) for word in re.search(r"--pixel_range ([-\d. ]*\d)", str(error.value))[1].split()]


@pytest.mark.parametrize(
    "tags", [{"photometric": "rgb", "extrasamples": [0]}, {"photometric": "rgb", "extrasamples": [2]}, UNNAMED, {}]
)
def test_colours_keep_their_weights_beside_a_fourth_band_whatever_its_tag(tags, tmp_path):
    data = two_classes(tmp_path / "data", red_or_green, **tags)
    assert fit(data, tmp_path / "fit")["top1"] == 1
    new, old = open_model(tmp_path / "fit").tensors[KERNEL], open_model(runs.TEACHER).tensors[KERNEL]
    torch.testing.assert_close(new, torch.cat([old, old.mean(1, keepdim=True)], 1))


def test_colours_keep_their_weights_in_training_in_a_teacher_and_on_the_way_back(tmp_path):
    tags = {**UNNAMED, "extratags": [(42112, "s", 0, f"<GDALMetadata>{GDALS}</GDALMetadata>")]}
    data = two_classes(tmp_path / "data", lambda label, grey: red_or_green(label, grey, 5), **tags)
    old = open_model(runs.TEACHER).tensors[KERNEL]
    for job in (
        load_job("finetune", None, {"finetune": runs.TEACHER, "data_path": data, **QUICK}),
        load_job("pretrain", None, {"init_from": runs.TEACHER, "data_path": data, **QUICK}),
    ):
        torch.testing.assert_close(job.build_method().state_dict()[KERNEL][:, [3, 2, 1]], old)
    teacher = runs.job("distill", data_path=data, patch_size=6, input_size=24).teacher
    torch.testing.assert_close(teacher.tensors[KERNEL][:, [3, 2, 1]], old)
    fit(data, tmp_path / "five")
    fit(two_classes(tmp_path / "rgb", lambda *a: red_or_green(*a, 3)), tmp_path / "three", tmp_path / "five")
    torch.testing.assert_close(open_model(tmp_path / "three").tensors[KERNEL], old * 5 / 3)


def test_many_unnamed_bands_become_false_colours(tmp_path):
    def slope(label, grey):
        return (grey[:, :, None] * 4 + np.linspace(0, 900, 13)[:: 1 - 2 * label]).astype(np.uint16)

    assert fit(two_classes(tmp_path / "data", slope, **UNNAMED), tmp_path / "fit")["top1"] == 1
    assert open_model(tmp_path / "fit").spec.encoder.colours == "bbbbbggggrrrr"


@pytest.mark.parametrize(
    ("alpha", "settings", "channels"),
    [
        (lambda grey: np.clip((np.indices(grey.shape)[1] - 10) * 85, 0, 255), {}, 3),
        (lambda grey: np.full_like(grey, 128), {}, 3),
        (lambda grey: grey * 0.8, {"in_chans": 3}, 3),
        (lambda grey: grey * 0.8 * (np.indices(grey.shape)[1] > 16), {}, 4),
    ],
    ids=["cut-out", "veil", "asked for", "data with a collar"],
)
def test_only_transparency_is_laid_over_white(alpha, settings, channels, tmp_path):
    data = two_classes(tmp_path / "data", lambda _, grey: np.dstack([0 * grey] * 3 + [alpha(grey)]).astype(np.uint8), 8)
    for source in (data, pack(data, tmp_path / "pack", short_side=16)["output"])[: 2 - bool(settings)]:
        seen = whole(runs.job("mae", data_path=source, **settings).splits.train.open(0))
        assert seen.shape[2] == channels and (seen[:, 0, 0].min() > 50) == (channels == 3)


@pytest.fixture(scope="module")
def depths(tmp_path_factory):
    """Dark against bright. The dark files of 12 bits would fit in 10."""
    root = tmp_path_factory.mktemp("depths")
    for name, gain, kind in (("8", 1, np.uint8), ("12", 16, np.uint16), ("16", 257, np.uint16)):
        levels = (50 + 30 * (name == "16"), 200)
        two_classes(root / name, lambda label, grey: ((levels[label] + grey / 50) * gain).astype(kind))  # noqa: B023
    for name in ("8", "12"):
        fit(root / name, root / f"fit-{name}")
    return root


@pytest.mark.parametrize(("model", "data"), [("8", "12"), ("12", "8")])
def test_files_of_another_depth_stop_with_a_range_that_works(model, data, depths):
    arguments = depths / f"fit-{model}", depths / data
    with pytest.raises(UserError) as error:
        maskwork.evaluate(*arguments, split="all")
    assert maskwork.evaluate(*arguments, split="all", pixel_range=advised(error))["top1"] == 1
    own = maskwork.embed(arguments[0], depths / model)["features"]
    np.testing.assert_allclose(maskwork.embed(*arguments, pixel_range=advised(error))["features"], own, atol=0.1)


def test_no_deep_file_is_scaled_by_a_guess(depths):
    assert maskwork.evaluate(depths / "fit-8", depths / "16", split="all")["top1"] == 1
    for use in (
        lambda: maskwork.predict(depths / "fit-8", depths / "12/a/0.png"),
        lambda: maskwork.load_encoder(depths / "fit-8")[1](depths / "12/a/0.png"),
        lambda: maskwork.embed(runs.TEACHER, depths / "12"),
    ):
        with pytest.raises(UserError, match="--pixel_range 0 "):
            use()


@pytest.mark.parametrize("start", ["none", "small", "large"])
def test_every_view_of_fine_tuning_shows_a_defect_at_the_edge_on_its_own_side(start, tmp_path):
    def chipped(label, grey):
        return np.where(np.indices(grey.shape)[1] < 2 * label, 0, 200).astype(np.uint8)

    settings = {"data_path": two_classes(tmp_path / "data", chipped, 40), "aa": None, "reprob": 0, **QUICK}
    settings["global_batch_size"] = 16
    if start == "large":
        runs.train("mae", tmp_path / "large", embed_dim=600, mlp_ratio=1, max_steps=0)
    starts = {"none": {}, "small": {"finetune": runs.TEACHER}, "large": {"finetune": tmp_path / "large"}}
    job = load_job("finetune", None, {**settings, **starts[start], "find_links": False})
    batch = job.feed.example(job.feed.shapes[0])
    assert job.spec.encoder.eval_view == "whole" and batch["pixels"][..., -1].min() > 150
    assert torch.equal(batch["pixels"][:, 0, :, 0].amax(1) < 100, batch["label"] == 1)


@pytest.mark.parametrize("recipe", ["finetune_base", "vit_base_finetune"])
def test_only_the_papers_recipes_crop_and_flip_and_never_for_masks(recipe):
    classes, masks = (load_config("finetune", recipe, {"target": t}, Problems()) for t in ("class", "mask"))
    assert (classes.eval_view, classes.crop_scale, classes.hflip, classes.shrink) == ("centre", (0.08, 1), 0.5, 0)
    assert (masks.eval_view, masks.hflip, masks.shrink) == ("whole", 0, 0)


@pytest.mark.slow
def test_masks_of_left_and_right_keep_their_sides(tmp_path):
    mask = np.zeros((24, 24), np.uint8)
    mask[:, :12], mask[:, 12:] = 1, 2
    for number in range(12):
        for folder, image in (("images", scene(24, 24, number)), ("masks", Image.fromarray(mask))):
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / "data" / folder / f"{number}.png")
    fit(tmp_path / "data", tmp_path / "fit", target="mask")
    feed = load_job("finetune", None, {"finetune": tmp_path / "fit", "global_batch_size": 8, **QUICK}).feed
    labels = feed.example(feed.shapes[0])["label"]
    assert (labels[..., 0] < labels[..., -1]).all()
