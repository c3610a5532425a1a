"""The pixel profile, from the files through training to every use of the weights."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import maskwork
from maskwork.commands.embed import embed
from maskwork.commands.export import export
from maskwork.commands.inspect import inspect
from maskwork.commands.pack import pack
from maskwork.commands.predict import predict
from maskwork.commands.reconstruct import reconstruct
from maskwork.datasets.decode import raster
from maskwork.errors import UserError
from maskwork.jobs.models import open_model
from maskwork.jobs.prepare.prepare_job import load_job
from tests import runs
from tests.core.interchange.small import transformers_class
from tests.datasets.sample_files import scene, tiff, whole

V1 = runs.ROOT / "tests/fixtures/runs-v1/mae"
BANDS = {"photometric": "minisblack", "planarconfig": "contig"}


@pytest.fixture(autouse=True)
def notices(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "maskwork")
    monkeypatch.setattr(raster, "_named", set())


def save(folder, arrays):
    for number, values in enumerate(arrays):
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        (folder / "ab"[number % 2] / f"{number}.tif").write_bytes(tiff(values, **(BANDS if values.ndim > 2 else {})))
    return folder


def ramp(low, high, dtype):
    return np.tile(np.linspace(low, high, 64), (64, 1)).astype(dtype)


@pytest.fixture(scope="module")
def satellite(tmp_path_factory):
    """Five bands on unlike scales, with holes. The class shows only in the last."""
    arrays = []
    for number in range(24):
        values = np.dstack([np.asarray(scene(40, 40, number)), np.asarray(scene(40, 40, 99 - number))[:, :, :2]])
        values = values.astype(np.float32) * [1, 10, 100, 0.001, 1] + [0, 0, 0, -5, 900 * (number % 2)]
        values[:2, :5], values[5, :9] = np.nan, -9999
        arrays.append(values.astype(np.float32))
    root = tmp_path_factory.mktemp("satellite")
    data = save(root / "data", arrays)
    runs.train("mae", root / "mae", data_path=data, eval_every=6)
    runs.train(
        "classifier", root / "tuned", data_path=data, finetune=root / "mae", max_steps=30, lr=3e-3, mixup=0, cutmix=0
    )
    return root


@pytest.mark.parametrize(
    "ends",
    [(0, 4095, np.uint16), (0, 255, np.uint16), (-30, -2, np.float32), (0, 1, np.float32), (-900, 900, np.int16)],
)
def test_any_ramp_reaches_the_model_from_0_to_255(ends, tmp_path):
    arrays = [ramp(*ends) for _ in range(8)]
    arrays[0][0, 0] = ends[1] * 1.02 if ends[1] > 0 else 0
    source = runs.job("mae", data_path=save(tmp_path, arrays)).splits.train
    for index in range(8):
        assert np.abs(whole(source.open(index))[1:, :, 0] - ramp(0, 255, float)[1:]).max() < 1.1


def test_the_range_is_one_for_all_files_and_can_be_given(tmp_path):
    data = save(tmp_path, [ramp(0, 1000 * (1 + number % 2), np.uint16) for number in range(8)])
    for settings, tops in (({}, [127.5, 255]), ({"pixel_range": [0, 4000]}, [63.75, 127.5])):
        source = runs.job("mae", data_path=data, **settings).splits.train
        assert [whole(source.open(index)).max() for index in (0, 7)] == tops


def test_five_bands_are_learned_from_and_used_by_every_command(satellite, tmp_path, cli):
    data, tuned = satellite / "data", satellite / "tuned"
    encoder = open_model(tuned).spec.encoder
    assert encoder.profile == open_model(satellite / "mae").spec.encoder.profile and encoder.channels == 5
    assert (
        -5.01 < encoder.pixel_range[3][0] < encoder.pixel_range[3][1] < -4.7 and np.isfinite(runs.losses(tuned)).all()
    )
    files = sorted(data.glob("*/*"))
    assert [found["class"] for found in predict(tuned, files)["predictions"]] == [file.parent.name for file in files]
    assert (
        maskwork.evaluate(tuned, data)["top1"] == 1
        and cli("report", tuned, satellite / "mae", "--output", tmp_path / "r.html")[0] == 0
    )
    reconstruct(satellite / "mae", files[:1], tmp_path / "r.png")
    embed(tuned, data, tmp_path / "f.npz")
    module, transform = maskwork.load_encoder(tuned)
    assert (
        np.abs(module(transform(files[0])[None])[0].detach().numpy() - np.load(tmp_path / "f.npz")["features"][0]).max()
        < 1e-4
    )
    with pytest.raises(UserError, match=r"have 3 band\(s\), and the model takes 5"):
        predict(tuned, list(runs.make_pictures(tmp_path / "rgb", 1).iterdir()))


@pytest.mark.parametrize("how", ["memory cache", "pack", "resume", "workers"])
def test_deep_training_is_the_same(how, satellite, tmp_path):
    data = pack(satellite / "data", tmp_path / "pack")["output"] if how == "pack" else satellite / "data"
    settings = {"data_path": data, "memory_cache": how == "memory cache", "num_workers": int(how == "workers")}
    runs.train("mae", tmp_path / "run", **settings, checkpoint_steps=3)
    if how == "resume":
        (tmp_path / "run/checkpoints/step-00000006.safetensors").unlink()
        with pytest.raises(UserError, match="pixel_range was"):
            runs.train("mae", tmp_path / "run", **settings, resume=True, pixel_range=[0, 9])
        maskwork.pretrain(output=tmp_path / "run", resume=True)
    runs.assert_identical(tmp_path / "run", satellite / "mae")


def test_a_smaller_pack_keeps_the_bands_their_units_and_the_holes(satellite, tmp_path):
    packed = pack(satellite / "data", tmp_path / "pack", short_side=20)["output"]
    ranges = open_model(satellite / "mae").spec.encoder.pixel_range
    small, large = (
        runs.job("mae", data_path=d, pixel_range=ranges).splits.train.open(0) for d in (packed, satellite / "data")
    )
    assert whole(small).shape == (20, 20, 5) and not whole(small)[0, 0].any()
    assert np.abs(whole(small)[6:, 8:].mean((0, 1), float) - whole(large)[12:, 16:].mean((0, 1), float)).max() < 1


@pytest.mark.parametrize("format", ["timm", "transformers"])
def test_an_export_applies_the_profile_and_comes_back_with_it(format, satellite, tmp_path):
    import timm

    export(satellite / "tuned", format, tmp_path / "out")
    ours = open_model(satellite / "tuned").spec.encoder
    assert open_model(tmp_path / "out").spec.encoder.profile == ours.profile
    if format == "timm":
        model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
        mean, std = (model.pretrained_cfg[name] for name in ("mean", "std"))
    else:
        model = transformers_class("BeitForImageClassification").from_pretrained(tmp_path / "out").eval()
        processor = json.loads((tmp_path / "out/preprocessor_config.json").read_text())
        mean, std = processor["image_mean"], processor["image_std"]
    low, high = np.array(ours.pixel_range).T
    raw = np.ones((32, 32, 5)) * (low + (high - low) * np.linspace(0.2, 0.8, 5))
    logits = model(torch.tensor((raw - mean) / std).float().permute(2, 0, 1)[None])
    wanted = predict(satellite / "tuned", list(save(tmp_path / "one", [raw]).glob("a/*")))["predictions"][0]
    logits, odds = getattr(logits, "logits", logits)[0], wanted["probabilities"]
    assert (logits[0] - logits[1]).item() == pytest.approx(np.log(odds["a"] / odds["b"]), abs=5e-3)


@pytest.mark.parametrize("channels", [1, 5])
def test_weights_are_adapted_so_that_grey_gives_what_it_gave(channels, plain_run, caplog):
    settings = {"init_from": plain_run("mae"), "mean": [0.5], "std": [0.2]}
    rgb, other = (runs.job("mae", **settings, in_chans=count) for count in (3, channels))
    batch = rgb.feed.example(rgb.feed.shapes[0])
    assert other.feed.example(other.feed.shapes[0])["pixels"].shape[1] == channels
    before, after = (
        job.build_method()
        .predict({**batch, "pixels": batch["pixels"][:, :1].expand(-1, count, -1, -1)})
        .unflatten(2, (-1, count))
        for job, count in ((rgb, 3), (other, channels))
    )
    torch.testing.assert_close(after, before.mean(3, keepdim=True).expand_as(after), atol=1e-5, rtol=0)
    assert f"from 3 to {channels} channels" in caplog.text


def test_chosen_bands_keep_their_own_weights(satellite):
    job = runs.job("classifier", data_path=satellite / "data", finetune=satellite / "mae", bands=[4, 0])
    old = open_model(satellite / "mae").tensors["encoder.patch_embed.proj.weight"]
    torch.testing.assert_close(job.build_method().encoder.patch_embed.proj.weight.data, old[:, [4, 0]] * 2.5)
    with pytest.raises(UserError, match="Choose 1 of 0 to 4 with --bands"):
        runs.job("mae", data_path=satellite / "data", bands=[5])


@pytest.mark.parametrize("channels", [1, 4])
def test_timms_weights_of_other_channels_open(channels, tmp_path):
    import timm
    from timm.models._hub import save_for_hf

    sizes = {"img_size": 32, "embed_dim": 192, "depth": 1, "in_chans": channels}
    theirs = timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes).eval()
    save_for_hf(theirs, tmp_path, model_args=sizes, safe_serialization=True)
    torch.save(theirs.state_dict(), tmp_path / "bare.pth")
    x = torch.randn(1, channels, 32, 32)
    for model in (tmp_path, tmp_path / "bare.pth"):
        torch.testing.assert_close(maskwork.load_encoder(model, pool="cls")[0](x), theirs(x), atol=1e-4, rtol=0)


def test_a_model_of_8_bits_reads_other_scales_alike_and_format_1_keeps_its_rule(plain_run, tmp_path, caplog):
    pictures = [np.asarray(scene(seed=number)) for number in range(8)]
    scales = {
        "8": (1, np.uint8),
        "12": (4095 / 255, np.uint16),
        "float": (1 / 255, np.float32),
        "high": (1 / 16, np.uint8),
    }
    folders = {
        name: save(tmp_path / name, [(p * float(by)).astype(kind) for p in pictures])
        for name, (by, kind) in scales.items()
    }

    def features(model, name, **settings):
        embed(model, folders[name], tmp_path / "f.npz", **settings)
        return np.load(tmp_path / "f.npz")["features"]

    for name, settings in (("12", {"pixel_range": [0, 4095]}), ("float", {})):
        assert np.abs(features(plain_run("mae"), name, **settings) - features(plain_run("mae"), "8")).max() < 0.02
    assert "nearly black" not in caplog.text
    assert np.array_equal(features(V1, "12"), features(V1, "high")) and "high byte" in caplog.text
    assert np.abs(features(V1, "12", pixel_range=[0, 4095]) - features(V1, "8")).max() < 0.02


def test_a_run_of_format_1_resumes_with_its_own_rule_only(tmp_path):
    run = shutil.copytree(V1, tmp_path / "run")
    for change in ({"vflip": 0.5}, {"in_chans": 1}):
        with pytest.raises(UserError, match="would alter the result"):
            maskwork.pretrain(output=run, resume=True, **change)
    maskwork.pretrain(output=run, resume=True)
    assert open_model(run).spec.encoder.pixel_depth == "high_byte"


def test_a_new_run_from_such_a_model_measures_the_range(tmp_path):
    data = save(tmp_path, [ramp(0, 4095, np.uint16)] * 8)
    job = load_job("pretrain", None, {"init_from": V1, "data_path": data})
    assert job.spec.encoder.pixel_depth == "deep" and whole(job.splits.train.open(0)).max() == 255


def test_deep_files_among_8_bit_ones_share_one_scale_and_a_stray_one_is_refused(tmp_path):
    deep = [ramp(0, 4095, np.uint16), ramp(0, 819, np.uint16)]
    source = runs.job("mae", data_path=save(tmp_path / "some", [*[ramp(0, 255, np.uint8)] * 6, *deep])).splits.train
    assert [whole(source.open(index)).max() for index in (0, 3, 7)] == [255, 255, 51]
    data = save(tmp_path / "stray", [deep[0], *[ramp(0, 255, np.uint8)] * 11])
    with pytest.raises(UserError, match="--pixel_range 0 4095"):
        runs.job("mae", data_path=data).splits.train.open(0)
    source = runs.job("mae", data_path=data, pixel_range=[0, 4095]).splits.train
    assert [whole(source.open(index)).max() for index in (0, 1)] == [255, 255]


@pytest.mark.parametrize("settings", [{}, {"pixel_range": [0, 200]}, {"pixel_range": [0, 4095]}])
def test_a_files_answer_does_not_depend_on_the_other_files(settings, plain_run, tmp_path):
    kinds = [
        (0, 60000, np.uint16),
        *([(0, 4000, np.uint16), (-900, 300, np.int16)] if settings else []),
        (0, 0.5, np.float32),
        (0, 99, np.uint8),
    ]
    model = plain_run("classifier")
    encoder, transform = maskwork.load_encoder(model, **settings)
    for number, own in enumerate(kinds):
        answers = []
        for others in (kinds[0], kinds[-1]):
            data = save(tmp_path / f"{number}-{others[1]}", [ramp(*own), *[ramp(*others)] * 3])
            file = data / "a/0.tif"
            answers += [predict(model, files, top=8, **settings)["predictions"][0] for files in ([file], data)]
            features = embed(model, data, **settings)["features"][0]
            np.testing.assert_allclose(features, encoder(transform(file)[None])[0].detach(), atol=1e-4)
        assert all(one["probabilities"] == pytest.approx(answers[0]["probabilities"], abs=1e-6) for one in answers)


@pytest.mark.parametrize(("level", "word"), [(0, "black"), (255, "white"), (90, "constant")])
def test_blank_input_is_named_and_the_rate_is_not_blamed(level, word, tmp_path, caplog):
    data = save(tmp_path / "data", [np.full((32, 32), level, np.uint8)] * 8)
    runs.train("mae", tmp_path / "run", data_path=data, eval_every=6)
    assert f"nearly {word}" in caplog.text and "collapsed" in caplog.text and "--lr" not in caplog.text
    assert f"nearly {word}" in " ".join(inspect(data_path=data, output=tmp_path / "a.png")["look"])


def test_colour_changes_are_left_out_of_other_pixels_and_warps_are_not(satellite, caplog):
    def first(**settings):
        job = runs.job("classifier", data_path=satellite / "data", reprob=0, **settings)
        return job.feed.example(job.feed.shapes[0])["pixels"]

    plain, changed = first(aa=None), first(aa="rand-m9-n1", color_jitter=0.4)
    same = [torch.equal(a, b) for a, b in zip(plain, changed)]
    assert any(same) and not all(same) and "color_jitter and RandAugment's changes of colour" in caplog.text


def test_flips_and_turns(tmp_path):
    scene(32, 32).save(tmp_path / "a.png")
    settings = {"data_path": tmp_path, "global_batch_size": 1, "crop_scale": [1, 1], "crop_ratio": [1, 1], "hflip": 0}
    for change, expected in (({"vflip": 1}, Image.FLIP_TOP_BOTTOM), ({"rot90": 1}, Image.ROTATE_90)):
        feed = runs.job("mae", **settings, **change).feed
        assert np.array_equal(
            feed.example(feed.shapes[0])["pixels"][0].permute(1, 2, 0), scene(32, 32).transpose(expected)
        )
    feed = runs.job("mae", **settings, rot90=1, input_size=[16, 32]).feed
    assert feed.example(feed.shapes[0])["pixels"].shape == (1, 3, 16, 32)


@pytest.mark.parametrize("kind", ["ijepa", "vjepa"])
def test_jepa_takes_deep_pictures_and_folders_of_deep_frames(kind, tmp_path):
    for number in range(8):
        save(tmp_path / f"data/{number}", [np.asarray(scene(seed=number))[:, :, :2].astype(np.uint16) * 9] * 4)
    assert np.isfinite(runs.train(kind, tmp_path / "run", data_path=tmp_path / "data", max_steps=2)["final_loss"])
    encoder = open_model(tmp_path / "run").spec.encoder
    assert encoder.channels == 2 and 2000 < encoder.pixel_range[0][1] <= 255 * 9


@pytest.mark.parametrize(
    ("folder", "channels"),
    [("eurosat", 13), ("microscopy", 3), ("dicom", 3), ("parquet", 3), ("webdataset/captioned", 3)],
)
def test_the_real_files(folder, channels, real_data):
    job = runs.job("mae", data_path=real_data / folder, global_batch_size=2)
    shapes = {whole(job.splits.train.open(index)).shape[2] for index in range(len(job.splits.train))}
    assert shapes == {channels} and not job.is_blank


def test_the_whole_view_is_stored_and_used_and_a_crop_that_discards_most_is_named(tmp_path, caplog):
    data = save(tmp_path / "data", [np.asarray(scene(100, 300, seed)) for seed in range(12)])
    runs.job("classifier", data_path=data, eval_view="centre")
    assert "only 26% of these images" in caplog.text and "--eval_view whole" in caplog.text
    caplog.clear()
    runs.train("classifier", tmp_path / "run", data_path=data, max_steps=0)
    assert "--eval_view" not in caplog.text and "reduced to 32 x 32, which keeps 3.4% of their pixels" in caplog.text
    known, transform = open_model(tmp_path / "run").spec.encoder, maskwork.load_encoder(tmp_path / "run")[1]
    seen = 255 * (transform(data / "a/0.tif").permute(1, 2, 0).numpy() * known.std + known.mean)
    assert np.abs(seen - np.asarray(scene(100, 300, 0).resize((32, 32), Image.BICUBIC))).max() < 2.1
    assert open_model(V1).spec.encoder.eval_view == "centre"
