"""`fit --unlabelled`, and `fit` on a run that adapted an encoder."""

import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import maskwork
from maskwork.core.backends.base import Backend
from maskwork.core.measure import shares
from maskwork.core.measure.ridge import PENALTY
from maskwork.core.methods.segmenter import Segmenter
from maskwork.errors import UserError
from maskwork.jobs.fit import head
from maskwork.jobs.fit.patches import mask_head
from maskwork.jobs.models import open_model
from maskwork.jobs.prepare.prepare_job import load_job
from tests import runs
from tests.jobs.fit.pictures import COLOURS, as_list, coloured, fit, picture
from tests.tasks.masks import shapes


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    (root / "pool").mkdir()
    for n in range(40):
        picture(root / f"pool/{n}.png", list(COLOURS.values())[n % 3], 1000 + n)
    rows = coloured(root, 30, 9)
    as_list(root / "list.csv", rows)
    return root, rows


def adapt(root, output, table="list.csv", **settings):
    return fit(root / table, output, **{"unlabelled": root / "pool", "max_steps": 3, "folds": 3, **settings})


def with_share(monkeypatch, share, gain=1):
    monkeypatch.setattr(head, "best_share", lambda *arguments: share)
    monkeypatch.setattr(head, "gain_in", lambda trial: gain)


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_the_result_is_one_model_with_the_encoders_that_it_reads(share, data, tmp_path, monkeypatch, cli):
    (root, rows), run = data, tmp_path / "run"
    with_share(monkeypatch, share)
    summary, weights = adapt(root, run, input_size=48), open_model(run)
    low, high = summary["adapted"]["gain_interval"]
    assert low <= summary["adapted"]["gain"] <= high and summary["adapted"]["share"] == share
    assert bool(weights.spec.adapted) == (share == 0.5) == any(name.startswith("adapted.") for name in weights.tensors)
    start = open_model(runs.TEACHER).tensors["encoder.blocks.2.mlp.fc1.weight"]
    assert torch.equal(weights.tensors["encoder.blocks.2.mlp.fc1.weight"], start) == (share < 1)
    wrong = as_list(root / "wrong.csv", [[path, "red", split] for path, _, split in rows[30:]])
    alone = shutil.copy(run / "model.safetensors", tmp_path)  # which runs whole, and not from stored features
    stored, whole = (
        {m["path"]: m["probability"] for m in maskwork.evaluate(m, wrong)["mistakes"]} for m in (run, alone)
    )
    assert len(stored) == 6 and stored == pytest.approx(whole, abs=1e-4)
    assert maskwork.export(run, "onnx", tmp_path / "onnx")["largest_difference"] < 1e-3
    assert cli("report", run)[0] == 0 and "The frozen encoder alone has" in (run / "report.html").read_text()


@pytest.mark.parametrize(("share", "gain"), [(0.0, 1), (1.0, -1)])
def test_without_a_share_or_a_gain_it_is_plain_fit(share, gain, data, tmp_path, monkeypatch):
    with_share(monkeypatch, share, gain)
    ours, plain = adapt(data[0], tmp_path / "a"), fit(data[0] / "list.csv", tmp_path / "b", folds=3)
    assert (ours["score"], ours["interval"], ours["adapted"]["share"]) == (plain["score"], plain["interval"], 0)
    torch.testing.assert_close(runs.weights(tmp_path / "a"), runs.weights(tmp_path / "b"), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("pool", ["levels", "cls"])
def test_other_commands_go_on_from_the_adapted_encoder(pool, data, tmp_path, monkeypatch):
    with_share(monkeypatch, 0.5)
    size = adapt(data[0], tmp_path / "run", input_size=72, pool=pool)["adapted"]["input_size"]
    maskwork.finetune(finetune=tmp_path / "run", max_steps=0, output=tmp_path / "tuned", device="cpu")
    both, tuned = open_model(tmp_path / "run"), open_model(tmp_path / "tuned")
    name = "encoder.blocks.2.mlp.fc1.weight"
    assert size == [36, 36] == list(tuned.spec.encoder.input_size) and not tuned.spec.adapted
    assert torch.equal(tuned.tensors[name], both.tensors[f"adapted.{name}"])
    assert not torch.equal(tuned.tensors[name], both.tensors[name])
    assert maskwork.load_encoder(tmp_path / "run")[1](data[0] / "0.png").shape == (3, 36, 36)
    assert maskwork.evaluate(tmp_path / "run", data[0] / "list.csv")["top1"] > 0.8
    with pytest.raises(UserError, match="reads two encoders"):
        maskwork.export(tmp_path / "run", "timm", tmp_path / "timm")


def test_a_fold_has_no_say_in_its_own_share(data, tmp_path, monkeypatch):
    seen, best_share = [], head.best_share
    monkeypatch.setattr(head, "best_share", lambda *given: seen.append(len(given[0])) or best_share(*given))
    adapt(data[0], tmp_path / "run")
    assert sorted(seen) == [20, 20, 20, 30]


def test_the_closed_form_is_ridge_regression_without_each_fold():
    generator, folds = torch.Generator().manual_seed(0), np.arange(20) % 3
    features, aims, weights = (torch.rand(20, n, generator=generator).double() for n in (7, 2, 1))
    found = shares.held_out(features @ features.T, aims, weights[:, 0], folds)
    for fold in range(3):
        x, y, w = (values[folds != fold] for values in (features, aims, weights))
        solution = torch.linalg.solve(x.T @ (w * x) + PENALTY * torch.eye(7), x.T @ (w * y))
        torch.testing.assert_close(found[folds == fold], features[folds == fold] @ solution)


@pytest.mark.parametrize(("signals", "wanted"), [((0.3, 0), [0]), ((0, 0.3), [1]), ((0.25, 0.25), [0.25, 0.5, 0.75])])
@pytest.mark.parametrize("errors", [shares.squared_errors, shares.cross_entropies])
def test_an_encoder_that_earns_nothing_gets_no_share(signals, wanted, errors):
    generator, aims = torch.Generator().manual_seed(0), torch.eye(4).repeat(50, 1)
    noise, centres = (torch.randn(2, rows, 100, generator=generator) for rows in (200, 4))
    frozen, adapted = (
        x / x.norm(dim=1).mean() for x in noise + torch.tensor(signals)[:, None, None] * (aims @ centres)
    )
    assert shares.best_share(frozen, adapted, aims, torch.ones(200, 4), np.arange(200) // 20, errors) in wanted


def test_held_out_images_are_left_out_however_they_came(data, tmp_path):
    root, pool = data[0], shutil.copytree(data[0] / "pool", tmp_path / "pool")
    shutil.copy(root / "0.png", pool / "labelled.png")
    shutil.copy(root / "30.png", pool / "renamed.png")
    (pool / "linked.png").symlink_to(root / "31.png")
    Image.open(root / "32.png").save(pool / "saved_again.jpg", quality=85)
    Image.open(root / "33.png").resize((96, 72)).save(pool / "resized.png")
    ImageOps.mirror(Image.open(root / "34.png")).save(pool / "mirrored.png")
    (pool / "damaged.png").write_bytes(b"not an image")
    found = adapt(root, tmp_path / "run", unlabelled=pool)["adapted"]["unlabelled"]
    assert (found["found"], found["used"], list(found["left_out"].values())) == (47, 42, [5])


def test_the_list_itself_can_be_the_unlabelled_images_and_groups_stay_apart(data, tmp_path):
    root, rows = data
    labelled = [[*row, f"p{n}"] for n, row in enumerate(rows)]
    more = [[f"pool/{n}.png", "", "train", f"q{n}"] for n in range(20)]
    as_list(root / "all.csv", labelled + more, "path,label,split,patient")
    found = adapt(root, tmp_path / "a", "all.csv", unlabelled=root / "all.csv", group_column="patient")["adapted"]
    assert (found["unlabelled"]["used"], list(found["unlabelled"]["left_out"].values())) == (50, [9])
    pool = as_list(root / "pool.csv", [[f"pool/{n}.png", f"P{n}"] for n in range(40)], "path,patient")
    found = adapt(root, tmp_path / "b", "all.csv", unlabelled=pool, group_column="patient")["adapted"]
    assert found["unlabelled"]["used"] == 31
    found = adapt(root, tmp_path / "c", group_pattern=r"(\d+)\.png")["adapted"]
    assert found["unlabelled"]["used"] == 31
    as_list(root.parent / "above.csv", [[f"{root.name}/{path}", *rest] for path, *rest in rows])
    found = adapt(root, tmp_path / "d", "../above.csv", group_pattern=r"/(\d+)\.png")["adapted"]
    assert found["unlabelled"]["used"] == 31  # whose names within their own folder have no slash
    warnings = adapt(root, tmp_path / "e", "all.csv", group_column="patient")["warnings"]
    assert "The group of 40 unlabelled images is not known" in warnings[0]


def test_a_second_list_shares_the_image_root_and_a_column_without_a_heading(data, tmp_path):
    (root, rows), labelled, pool = data, tmp_path / "labelled.csv", tmp_path / "pool.csv"
    labelled.write_text("\n".join(f"{path},{label},{split},p{n}" for n, (path, label, split) in enumerate(rows)))
    pool.write_text("\n".join(f"pool/{n}.png,,train,p{n}" for n in range(40)))
    columns = {"image_root": root, "label_column": "2", "split_column": "3", "group_column": "4"}
    assert adapt(root, tmp_path / "run", labelled, unlabelled=pool, **columns)["adapted"]["unlabelled"]["used"] == 31


def test_many_copies_do_not_hide_each_other_and_only_what_is_needed_is_used(data, tmp_path):
    root, pool = data[0], shutil.copytree(data[0] / "pool", tmp_path / "pool")
    for quality in range(80, 95):
        Image.open(root / "32.png").save(pool / f"{quality}.jpg", quality=quality)
    assert adapt(root, tmp_path / "a", unlabelled=pool)["adapted"]["unlabelled"]["used"] == 40
    assert adapt(root, tmp_path / "b", max_steps=1)["adapted"]["unlabelled"]["used"] == 32


def test_a_few_large_scenes_are_many_tiles(data, tmp_path, caplog):
    caplog.set_level("INFO", "maskwork")
    scenes = shapes.folders(tmp_path, 2, height=200, width=200) / "images"
    assert adapt(data[0], tmp_path / "run", unlabelled=scenes, tile=24)["adapted"]["unlabelled"]["used"] == 2
    assert "3 steps of 32" in caplog.text


def test_the_same_command_goes_on_after_ctrl_c_and_new_labels_need_no_new_adapting(data, tmp_path, monkeypatch, cli):
    (root, rows), take, taken = data, Backend.next_batch, []

    def next_batch(backend, batches):
        taken.append(None)
        if len(taken) == 2:
            signal.raise_signal(signal.SIGINT)
        return take(backend, batches)

    with_share(monkeypatch, 0.5)
    adapt(root, tmp_path / "unbroken", max_steps=4, cache_dir=tmp_path / "other")
    monkeypatch.setattr(Backend, "next_batch", next_batch)
    words = ["fit", runs.TEACHER, "--unlabeled", root / "pool", "--max_steps", 4, "--folds", 3, "--device", "cpu"]
    words += ["--cache_dir", tmp_path / "cache", "--data_path"]
    status, printed, _ = cli(*words, root / "list.csv", "--output", tmp_path / "run")
    assert status == 130 and "Interrupted after 2 steps" in printed
    status, printed, _ = cli(*words, root / "list.csv", "--output", tmp_path / "run")
    assert status == 0 and "left" in printed and "95% interval" in printed and len(taken) == 4
    torch.testing.assert_close(runs.weights(tmp_path / "run"), runs.weights(tmp_path / "unbroken"))
    changed = as_list(root / "changed.csv", [[rows[0][0], "blue", "train"], *rows[1:]])
    assert cli(*words, changed, "--output", tmp_path / "again")[0] == 0 and len(taken) == 4
    assert [path.name for path in (tmp_path / "cache").rglob("*.safetensors")] == ["model.safetensors"]


def test_numbers(data, tmp_path, monkeypatch):
    root, rows = data
    with_share(monkeypatch, 0.5)
    as_list(
        root / "redness.csv", [[path, COLOURS[label][0] + n / 9, split] for n, (path, label, split) in enumerate(rows)]
    )
    summary = adapt(root, tmp_path / "run", "redness.csv", target="number")
    assert summary["adapted"]["comparison"]["metric"] == "mean_absolute_error"
    assert maskwork.evaluate(tmp_path / "run", root / "redness.csv")["r2"] > 0.5


@pytest.mark.parametrize("way", [{"input_size": (60, 84)}, {"tile": 24}])
def test_masks(way, tmp_path, monkeypatch):
    monkeypatch.setattr(mask_head, "_FEWEST_STEPS", 40)
    monkeypatch.setattr(mask_head, "_STEPS_PER_VIEW", 0)
    monkeypatch.setattr(mask_head, "gain_in", lambda scorers: 1)
    labelled, pool = shapes.with_splits(tmp_path / "data"), shapes.folders(tmp_path / "pool", 12, first=11) / "images"
    summary = shapes.fit(labelled, tmp_path / "run", unlabelled=pool, max_steps=2, folds=2, **way)
    assert summary["adapted"]["unlabelled"]["used"] == 10 and summary["adapted"]["share"] == 0.5
    assert open_model(tmp_path / "run").spec.adapted.windows == ((1, 1) if "tile" in way else (2, 2))
    assert maskwork.evaluate(tmp_path / "run", labelled)["mean_iou"] > 0.6
    assert maskwork.export(tmp_path / "run", "onnx", tmp_path / "onnx")["largest_difference"] < 1e-3
    assert maskwork.finetune(finetune=tmp_path / "run", max_steps=1, output=tmp_path / "tuned")["mean_iou"] > 0.4


def test_windows_keep_their_places():
    weights = open_model(runs.TEACHER)
    small = weights.spec.encoder.replace(input_size=(12, 18), table_size=None, positions="fixed")
    spec = weights.spec.with_head(["a", "b"], "levels", "mask").replace(
        encoder=small.replace(input_size=(24, 54)), adapted={"encoder": small, "windows": (2, 3)}
    )
    features, pixels = Segmenter(spec).adapted, torch.rand(2, 3, 24, 54, generator=torch.Generator().manual_seed(0))
    changed = pixels.clone()
    changed[1, :, 12:, 18:36] = 200
    differs = (features({"pixels": pixels}) - features({"pixels": changed})).abs().amax(1).view(2, 4, 9) > 1e-3
    assert differs[1, 2:, 3:6].all() and differs.sum() == 6


def test_an_encoder_without_a_decoder_is_adapted_and_fit_reads_it_beside_its_start(data, tmp_path, monkeypatch, caplog):
    root, start = data[0], shutil.copy(runs.TEACHER, tmp_path / "start.safetensors")
    given = {"init_from": str(start), "data_path": root / "pool", "device": "cpu"}
    assert load_job("pretrain", None, {**given, "method": "mae"}).spec.method == "mae"
    assert load_job("pretrain", None, given).spec == load_job("pretrain", "contrast_continue", given).spec
    summary = maskwork.pretrain(**given, max_steps=2, input_size=12, output=tmp_path / "first")
    assert " fit " in summary["next"]
    maskwork.pretrain(**{**given, "init_from": tmp_path / "first"}, max_steps=0, output=tmp_path / "second")
    torch.testing.assert_close(runs.weights(tmp_path / "second"), runs.weights(tmp_path / "first"))
    with_share(monkeypatch, 0.5)
    tuning = load_job("finetune", None, {"finetune": str(tmp_path / "first"), "data_path": root / "list.csv"})
    assert tuning.config.fit_head and tuning.spec.encoder.input_size == (12, 12)
    summary = fit(root / "list.csv", tmp_path / "fit", tmp_path / "second", against_start=True)
    assert summary["against_start"]["models"][1]["difference"] == summary["adapted"]["gain"]
    assert (summary["input_size"], summary["adapted"]["input_size"]) == ([18, 30], [12, 12])
    start.unlink()
    assert fit(root / "list.csv", tmp_path / "alone", tmp_path / "second")["input_size"] == [12, 12]
    assert "is used alone" in caplog.text


def test_test_images_that_a_run_was_adapted_to_get_a_warning(data, tmp_path):
    root, rows = data
    every = as_list(root / "every.csv", [[path] for path, *_ in rows[:35]], "path")
    maskwork.pretrain(init_from=runs.TEACHER, data_path=every, max_steps=1, device="cpu", output=tmp_path / "run")
    warnings = fit(root / "list.csv", tmp_path / "fit", tmp_path / "run")["warnings"]
    assert any("pre-trained on 5 of the validation and test" in warning for warning in warnings)


def test_a_gpu_and_ipus_get_more_of_the_same_sets():
    given = {"init_from": runs.TEACHER, "generated_data": True, "generated_length": 10**4}
    cpu, gpu, ipu = (
        load_job("pretrain", None, {**given, "device": device}, needs_hardware=False)
        for device in ("cpu", "cuda", "ipu")
    )
    assert cpu.method == gpu.method == ipu.method and ipu.execution.batch.size == cpu.method.set_size
    assert gpu.feed.steps > cpu.feed.steps and gpu.execution.batch.total > cpu.execution.batch.total


def test_mistakes_name_their_cause(data, tmp_path):
    root = data[0]
    (tmp_path / "only_test").mkdir()
    for n in range(30, 39):
        shutil.copy(root / f"{n}.png", tmp_path / "only_test")
    (tmp_path / "bands").mkdir()
    for number, values in enumerate(np.random.default_rng(0).integers(0, 255, (9, 24, 24, 5), np.uint8)):
        np.save(tmp_path / f"bands/{number}.npy", values)
    for settings, cause in [
        ({"unlabelled": tmp_path / "only_test"}, "0 images to adapt to, beside 9"),
        ({"unlabelled": tmp_path / "nowhere"}, "nowhere"),
        ({"unlabelled": tmp_path / "bands"}, "5 band"),
        ({"against_start": True}, "Leave out --against_start"),
        ({"unlabelled": None}, "Give --unlabelled"),
    ]:
        with pytest.raises(UserError, match=cause):
            adapt(root, tmp_path / "run", **settings)
