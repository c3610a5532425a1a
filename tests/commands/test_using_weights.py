"""From a folder of pictures to a classifier, and all that can be done with the weights on the way."""

import html.parser
import importlib.util
import json
import shutil
import time

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import maskwork
from maskwork.commands.benchmark import benchmark
from maskwork.core.interchange.opening import open_weights
from maskwork.core.methods.mae import MAE
from maskwork.core.weights.model_file import write_model_file
from maskwork.datasets import batches
from maskwork.datasets.decode import images
from maskwork.datasets.decode.jpeg.picture import JpegPicture
from maskwork.datasets.masks.mae import RandomMasker
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD
from maskwork.jobs import models
from maskwork.jobs.use.reconstruction import fill_in
from tests import runs

MARKUP = "<img src=x onerror=alert(1)>[bold]&\"'"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    data = runs.make_classes(root / "data", classes=(MARKUP, "red"))
    runs.make_pictures(data / "validation/red", 1, 99, (40, 60, 210))  # a sure mistake
    runs.train("mae", root / "mae", data_path=data, eval_every=3)
    gentle = {"aa": None, "mixup": 0, "cutmix": 0, "lr": 0.01, "max_steps": 20}
    runs.train("classifier", root / "classifier", data_path=data, finetune=root / "mae", **gentle)
    return root


def test_embed_takes_another_input_size(made):
    encoder, _ = maskwork.load_encoder(made / "classifier")
    image = made / "data/validation/red/0.jpg"
    small = maskwork.embed(made / "classifier", image, input_size=[16, 24], eval_view="whole")["features"]
    pixels = torch.tensor(np.array(Image.open(image).resize((24, 16), Image.BICUBIC))).movedim(2, 0) / 255
    wanted = encoder(torchvision.transforms.functional.normalize(pixels, IMAGENET_MEAN, IMAGENET_STD)[None])
    np.testing.assert_allclose(small, wanted.detach(), atol=0.02)
    with pytest.raises(maskwork.UserError, match="Try --input_size 16 16"):
        maskwork.embed(made / "classifier", image, input_size=17)


def test_evaluate(made, cli, script):
    result = json.loads(
        cli("evaluate", made / "classifier", "--data_path", made / "data", "--batch_size", 4, "--json")[1]
    )
    assert (result["top1"], result["count"]) == (10 / 11, 11)
    assert result["confusion_cells"] == [[0, 0, 6], [1, 0, 1], [1, 1, 4]]
    assert result["per_class"]["red"] == {"count": 5, "recall": 0.8, "precision": 1.0}
    assert [mistake["path"] for mistake in result["mistakes"]] == [str(made / "data/validation/red/0.jpg")]
    assert MARKUP in cli("evaluate", made / "classifier", "--data_path", made / "data")[1]
    assert "90.9%" in script("finetune", "--eval", "--resume", made / "classifier", "--data_path", made / "data")[1]
    assert "not a classifier" in cli("evaluate", made / "mae", "--data_path", made / "data")[2]


def test_a_class_that_validation_lacks_shifts_nothing(made, tmp_path):
    data = shutil.copytree(made / "data", tmp_path / "data")
    shutil.rmtree(data / "validation" / MARKUP)
    assert maskwork.evaluate(made / "classifier", data)["confusion_cells"] == [[1, 0, 1], [1, 1, 4]]


def test_evaluate_uses_the_runs_own_held_out_samples(tmp_path):
    data = runs.make_classes(tmp_path / "data", validation=None) / "train"
    summary = runs.train("classifier", tmp_path / "run", data_path=data, validation_share=0.25)
    assert summary["count"] == maskwork.evaluate(tmp_path / "run", data)["count"] == 6
    copy = shutil.copytree(data, tmp_path / "copy")
    assert maskwork.evaluate(tmp_path / "run/checkpoints/step-00000006.safetensors", copy)["count"] == 6
    for seed, name in enumerate(("blue", "red"), 7):  # other pictures under the same names
        runs.make_pictures(tmp_path / "other" / name, 12, seed)
    assert maskwork.evaluate(tmp_path / "run", tmp_path / "other")["count"] == 24


def test_predict(made, cli):
    files = [made / "data/train/red/1.jpg", made / "data/train" / MARKUP / "1.jpg"]
    found = json.loads(cli("predict", made / "classifier", *files, "--json")[1])["predictions"]
    assert [(each["path"], each["class"]) for each in found] == [(str(files[0]), "red"), (str(files[1]), MARKUP)]
    assert sum(found[0]["probabilities"].values()) == pytest.approx(1)


@pytest.mark.parametrize("pool", ["mean", "cls"])
def test_embed_and_load_encoder_give_the_same_features_each_time(pool, made, cli, tmp_path):
    for size in (3, 32):
        words = [
            "--data_path",
            made / "data",
            "--output",
            tmp_path / f"{size}.npz",
            "--pool",
            pool,
            "--batch_size",
            size,
        ]
        assert cli("embed", made / "mae", *words)[0] == 0
    first, second = np.load(tmp_path / "3.npz"), np.load(tmp_path / "32.npz")
    assert first["features"].shape == (35, 24) and first["features"] == pytest.approx(second["features"], abs=1e-5)
    encoder, transform = maskwork.load_encoder(made / "mae", pool=pool)
    inputs = torch.stack([transform(first["paths"][0]), transform(Image.open(first["paths"][1]))])
    assert encoder(inputs).detach().numpy() == pytest.approx(first["features"][:2], abs=1e-4)
    assert encoder.forward_features(torch.zeros(1, 3, 16, 48)).shape == (1, 13, 24)


def test_probe(made):
    result = maskwork.probe(made / "mae", made / "data")
    assert (result["knn_top1"], result["linear_top1"], result["count"]) == (10 / 11, 10 / 11, 11)


@pytest.mark.parametrize("norm_pix_loss", [False, True])
def test_a_perfect_prediction_is_drawn_as_the_original(norm_pix_loss, made, monkeypatch):
    weights = open_weights(made / "mae")
    method = models.build(weights._replace(spec=weights.spec.replace(norm_pix_loss=norm_pix_loss)))
    pixels, order = (
        torch.from_numpy(np.random.default_rng(0).integers(0, 256, (3, 32, 32), np.uint8)),
        torch.arange(16).flip(0),
    )
    assert not np.array_equal(fill_in(method, pixels, order), pixels.permute(1, 2, 0))
    monkeypatch.setattr(MAE, "predict", MAE.targets)
    assert np.array_equal(fill_in(method, pixels, order), pixels.permute(1, 2, 0))


def test_reconstruct(made, cli, tmp_path):
    status, out, _ = cli("reconstruct", made / "mae", made / "data/train/red/1.jpg", "--output", tmp_path / "r.png")
    assert status == 0 and "borrows" in out and Image.open(tmp_path / "r.png").width >= 3 * 128
    assert "no MAE decoder" in cli("reconstruct", made / "classifier", "x.jpg", "--output", tmp_path / "r.png")[2]


def test_a_constant_encoder_is_called_collapsed_and_a_healthy_one_is_not(made, tmp_path, caplog):
    healthy = runs.records(made / "mae", "evaluations.jsonl")
    assert [record["collapsed"] for record in healthy] == [False, False] and "untrained_knn_top1" in healthy[0]
    weights = open_weights(made / "mae")
    weights.tensors["encoder.norm.weight"].zero_()
    write_model_file(tmp_path / "constant.safetensors", weights)
    summary = runs.train("mae", tmp_path / "run", init_from=tmp_path / "constant.safetensors", lr=0, eval_every=6)
    assert summary["collapsed"] and "have collapsed" in caplog.text


def test_a_report_is_self_contained_and_keeps_text_as_text(made, cli, tmp_path):
    assert cli("report", made / "mae", made / "classifier", "--output", tmp_path / "r.html")[0] == 0
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "r.html").read_text())
    assert [attributes["src"][:11] for tag, attributes in tags if tag == "img"] == ["data:image/"] * 12
    assert not any(tag == "script" or "onerror" in attributes or "href" in attributes for tag, attributes in tags)
    assert sum(tag == "svg" for tag, _ in tags) == 10
    assert MARKUP in texts and "max_steps" in texts and "seed" not in texts
    assert "not a run folder" in cli("report", tmp_path)[2]


def test_a_report_has_the_recall_that_an_earlier_run_called_top1_and_names_a_damaged_run(cli, tmp_path):
    run = shutil.copytree(runs.ROOT / "tests/fixtures/runs-v3/fit-class", tmp_path / "run")
    stored = json.loads((run / "validation.json").read_text())
    stored["per_class"]["red"]["top1"] = 0.123
    (run / "validation.json").write_text(json.dumps(stored))
    assert cli("report", run)[0] == 0 and "<td>12.3%</td>" in (run / "report.html").read_text()
    (run / "validation.json").write_text(json.dumps({**stored, "mistakes": [{}]}))
    assert "A JSON file of run is not as maskwork wrote it" in cli("report", run)[2]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (
            "mae",
            {"ids_shuffle": (16,), "mask": (16,), "keep_mat": (16, 4), "restore_mat": (16, 16), "pixels": (3, 32, 32)},
        ),
        ("vjepa", {"pixels": (3, 8, 32, 32), "index": ()}),
        ("ijepa", {"target_0": (4, 9), "target_valid_0": (4, 9)}),
        ("classifier", {"label": (), "drop_path": (2, 2), "mix_box": (4,)}),
    ],
)
def test_inspect_cycles_through_little_data(kind, fields, cli, tmp_path):
    extra = {"target_budget": 9} if kind == "ijepa" else {}
    words = runs.flags(runs.settings_of(kind, generated_length=3, masking="matmul", **extra))
    for name in ("x.npz", "x.png"):
        assert cli("inspect", *words, "--batches", 2, "--output", tmp_path / name)[0] == 0
    arrays = np.load(tmp_path / "x.npz")
    assert {name: arrays[f"1.{name}"].shape for name in fields} == {name: (8, *shape) for name, shape in fields.items()}
    assert np.asarray(Image.open(tmp_path / "x.png")).std() > 20


@pytest.mark.parametrize(
    ("kind", "changes"), [("ijepa", {"input_size": (24, 40)}), ("vjepa", {"num_clips": 2, "input_size": None})]
)
def test_jepa_encoders_are_fine_tuned_and_probed(kind, changes, plain_run, tmp_path):
    summary = runs.train(
        "classifier",
        tmp_path,
        finetune=plain_run(kind),
        global_batch_size=5,
        max_steps=2,
        generated_length=8,
        **changes,
    )
    assert summary["count"] == maskwork.evaluate(tmp_path, generated_data=True)["count"] == 32
    assert maskwork.probe(plain_run(kind), generated_data=True, generated_length=16)["count"] == 64


@pytest.mark.parametrize("what", ["data", "step"])
def test_benchmark(what, made, cli):
    words = runs.flags(runs.settings_of("multiscale", data_path=made / "data"))
    result = json.loads(cli("benchmark", what, *words, "--seconds", 0.1, "--json")[1])
    assert result["samples_per_s"] == result[f"{what}_samples_per_s"] > 0
    assert {"data": {"decoding", "resizing", "reading files", "masks"}, "step": {"matrix products"}}[what] <= set(
        result["time_shares"]
    )
    assert result["limit"] == ("host" if result["data_samples_per_s"] < result["step_samples_per_s"] else "device")


def test_benchmark_step_gives_the_share_of_the_matrix_rate(monkeypatch):
    job = runs.job("mae", attention="matmul")
    with pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
        job.build_method()(job.feed.example(job.feed.shapes[0])).backward()
    monkeypatch.setattr("maskwork.commands.benchmark.matrix_rate", lambda device, precision: 1e12)
    result = benchmark("step", seconds=0.05, **runs.settings_of("mae"))
    reached = result["samples_per_s"] * counter.get_total_flops() / 8
    assert result["matrix_rate_share"] == pytest.approx(reached / 1e12, rel=0.1)


@pytest.mark.parametrize(
    ("stage", "owner", "name"),
    [
        ("reading files", images, "_read"),
        ("decoding", JpegPicture, "_decode"),
        ("masks", RandomMasker, "__call__"),
        ("flipping and stacking", batches, "default_collate"),
    ],
)
def test_a_slow_stage_of_the_loader_gets_the_blame(stage, owner, name, made, cli, monkeypatch):
    quick = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: time.sleep(0.1) or quick(*given))
    words = runs.flags(runs.settings_of("mae", data_path=made / "data", global_batch_size=1))
    shares = json.loads(cli("benchmark", "data", *words, "--seconds", 0.01, "--json")[1])["time_shares"]
    assert max(shares, key=shares.get) == stage


def test_synthetic_data_saves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    summary = runs.train("views", None, generated_data=False, synthetic_data=True)
    assert summary["samples_per_s"] > 0 and summary["data_wait"] == 0 and "final_loss" not in summary
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tracker", "files"), [("tensorboard", "tensorboard/events*"), ("wandb", "wandb/offline*/*.wandb")]
)
def test_trackers(tracker, files, tmp_path):
    if not importlib.util.find_spec(tracker):
        pytest.skip(f"{tracker} is an optional extra")
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONFIG_DIR": str(tmp_path)}
    process = runs.start(["-m", "maskwork", *runs.command("mae", tmp_path / "run", **{tracker: True})], env=quiet)
    assert "Finished" in process.communicate(timeout=200)[0]
    assert next((tmp_path / "run").glob(files)).read_bytes().count(b"data_wait") >= 6


@pytest.mark.parametrize(("kind", "folder"), [("views", "video"), ("multiscale", "formats"), ("ijepa", "flowers")])
def test_tiny_recipes_train_on_real_files(kind, folder, real_data, tmp_path):
    clips = {"num_clips": 3} if kind == "views" else {}
    summary = runs.train(kind, tmp_path, data_path=real_data / folder, max_steps=3, **clips)
    assert summary["bad_files"] == summary["skipped_steps"] == [] and len(set(runs.losses(tmp_path))) == 3
