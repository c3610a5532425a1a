"""`--target number`, from the cells to the report and the exports."""

import csv
import json
import logging
import runpy

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics

import maskwork
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.generated import GeneratedImages
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.targets.numbers import Numbers
from maskwork.errors import UserError
from tests import runs
from tests.datasets.sources.cases import write
from tests.tasks.scoring import scorer_of

NUMBERS = {"target": "number", "label_column": "grams,share"}
NOTHING_ASKED = {
    name: value
    for name, value in runs.settings_of("classifier", data_path="").items()
    if name not in runs.FULL_AUGMENTATION
}


def train(output, data, **changes):
    return maskwork.finetune(**{**NOTHING_ASKED, **NUMBERS, "data_path": data, "output": output, **changes})


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """The red and the blue of a wide picture's left edge are its numbers, on unlike scales. Some cells are empty."""
    root, generator = tmp_path_factory.mktemp("measured"), np.random.default_rng(0)
    levels, rows = generator.uniform(20, 235, (96, 2)), []
    for n, (red, blue) in enumerate(levels):
        pixels = generator.normal(120, 5, (32, 96, 3))
        pixels[:, :24, 0], pixels[:, :24, 2] = red, blue
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{n}.png")
        rows.append(f"{n}.png,{5000 + 100 * red:.1f},{'' if n % 5 == 0 else f'{blue / 1000:.4f}'}")
    data = write(root / "list.csv", ["path,grams,share", *rows])
    return data, root / "run", train(root / "run", data, max_steps=150, lr=3e-3, eval_every=50, validation_share=0.25)


def test_both_columns_are_learned_and_all_figures_are_in_their_units(measured, cli):
    data, run, summary = measured
    result = maskwork.evaluate(run, data)
    assert result["count"] == summary["count"] > 15
    assert result["mean_absolute_error"] == pytest.approx(summary["mean_absolute_error"], rel=1e-6)
    for own in result["per_column"].values():
        assert own["mean_absolute_error"] < 0.4 * own["mean_predictor_error"]
    assert summary["first_loss"] > 1000 > summary["final_loss"] and result["warnings"] == []
    assert summary["best_score"] == min(line["scaled_error"] for line in runs.records(run, "evaluations.jsonl"))
    assert "Always predicting the mean has an error of" in cli("evaluate", run, "--data_path", data)[1]
    assert maskwork.evaluate(run, data, eval_view="centre")["r2"] < 0.5 < result["r2"]


def test_the_csv_onnx_and_the_libraries_give_the_same_numbers(measured, tmp_path):
    run, file = measured[1], measured[0].parent / "1.png"
    wanted = maskwork.predict(run, file)["predictions"][0]["values"]
    assert list(wanted) == ["grams", "share"] and 5000 < wanted["grams"] < 30_000
    maskwork.predict(run, file, output=tmp_path / "out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert {name: float(row[name]) for name in wanted} == pytest.approx(wanted, rel=1e-6)
    maskwork.export(run, "onnx", tmp_path / "onnx")
    assert runpy.run_path(str(tmp_path / "onnx/predict.py"))["predict"](file)["values"] == pytest.approx(
        wanted, rel=1e-3
    )
    for format in ("timm", "transformers"):
        maskwork.export(run, format, tmp_path / format)
        assert maskwork.predict(tmp_path / format, file)["predictions"][0]["values"] == pytest.approx(wanted, rel=1e-3)


def test_the_report_plots_prediction_against_truth_and_compares(measured, tmp_path, cli):
    data, run, _ = measured
    assert (
        "no better than always predicting the mean"
        in train(tmp_path / "idle", data, lr=0, min_lr=0, validation_share=0.25)["warnings"][0]
    )
    assert cli("report", tmp_path / "idle", run, "--output", tmp_path / "r.html")[0] == 0
    page = (tmp_path / "r.html").read_text()
    assert "grams: prediction against truth" in page and "run is better than idle by" in page
    for metric in ("auto", "r2"):
        assert (
            "is better than" in maskwork.compare([tmp_path / "idle", run], data, metric=metric)["models"][1]["verdict"]
        )


def test_nothing_that_changes_a_number_is_on_unless_it_is_asked_for(measured, tmp_path):
    def job(config, **asked):
        return runs.load_job(
            "finetune",
            config,
            {**NUMBERS, "data_path": measured[0], "global_batch_size": 8, "model": "vit_mini_patch8", **asked},
        )

    for recipe in ("finetune_tiny", "finetune_base"):
        feed = job(recipe, input_size=32).feed
        batch = feed.example(feed.shapes[0])
        whole = [
            np.asarray(Image.open(feed.collate.source.name(index)).resize((32, 32), Image.BICUBIC))
            for index in batch["index"]
        ]
        assert (
            np.abs(batch["pixels"].permute(0, 2, 3, 1).numpy().astype(int) - whole).max() <= 2
            and "mix_weight" not in batch
        )
    assert job("finetune_tiny", hflip=0.5).config.hflip == 0.5
    assert job(write(tmp_path / "own.yaml", ["extends: finetune_tiny", "mixup: 0.3"])).config.mixup == 0.3


def test_empty_cells_stay_out_of_the_loss_and_the_unit_does_not_change_the_gradient(measured):
    job = runs.job("classifier", data_path=measured[0], **NUMBERS, mixup=0, cutmix=0, drop_path=0, global_batch_size=32)
    batch, method = job.feed.example(job.feed.shapes[0]), job.build_method()
    is_empty = batch["label_weight"] == 0
    assert is_empty.any() and method(batch) == method({**batch, "label": batch["label"] + 99 * is_empty})
    facts = {name: [1000 * value for value in values] for name, values in job.spec.target_facts.items()}
    other = job._replace(spec=job.spec.replace(target_facts=facts)).build_method()
    losses = [method(batch), other({**batch, "label": 1000 * batch["label"]})]
    torch.autograd.backward(losses)
    assert losses[1].item() == pytest.approx(1000 * losses[0].item(), rel=1e-4)
    torch.testing.assert_close(other.head.weight.grad, method.head.weight.grad, atol=1e-5, rtol=1e-3)


def test_micro_batches_mixing_and_a_resume_leave_the_result(measured, tmp_path):
    settings = {"mixup": 0.5, "checkpoint_steps": 3}
    for name, size in (("whole", 8), ("odd", 1), ("resumed", 8)):
        train(tmp_path / name, measured[0], batch_size=size, **settings)
    (tmp_path / "resumed/checkpoints/step-00000006.safetensors").unlink()
    maskwork.finetune(output=tmp_path / "resumed", resume=True)
    runs.assert_identical(tmp_path / "resumed", tmp_path / "whole")
    assert runs.losses(tmp_path / "odd") == pytest.approx(runs.losses(tmp_path / "whole"), rel=1e-4)


def test_the_metrics_are_scikit_learns():
    generator, source = np.random.default_rng(0), GeneratedImages(200, ["a"], "validation")
    truth = generator.normal([50, -3], [10, 0.1], (200, 2))
    said = (truth + generator.normal(0, [4, 0.2], (200, 2))).astype(np.float32)
    known = generator.random((200, 2)) < [1, 0.7]
    source.targets = Numbers(["a", "b"], np.where(known, truth, np.nan))
    scorer = scorer_of("number", source, said, unreadable=[0], mean=[40, 0])
    known[0], result = False, scorer.result()
    columns = [(t[k], s[k]) for t, s, k in zip(truth.T, said.T, known.T)]
    theirs = {"mean_absolute_error": metrics.mean_absolute_error, "r2": metrics.r2_score}
    for key, metric in {**theirs, "rmse": lambda *pair: metrics.mean_squared_error(*pair) ** 0.5}.items():
        assert result[key] == pytest.approx(np.mean([metric(*column) for column in columns]))
    assert result["per_column"]["a"]["mean_predictor_error"] == pytest.approx(np.abs(truth[1:, 0] - 40).mean())
    assert scorer.measure("mean_absolute_error", np.arange(1, 200)).values.mean() == pytest.approx(
        result["mean_absolute_error"]
    )
    json.dumps(result, allow_nan=False)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "-1", "", "NA", "2e3"], [[1.5], [-1], [None], [None], [2000]]),
        (['"1,5"', '"12,25"', "3"], [[1.5], [12.25], [3]]),
        (['"[1, 2]"', '"[3, null]"', ""], [[1, 2], [3, None], [None, None]]),
        (["1", "2 mm"], "line 3: the column 'y' has '2 mm', which is not a number"),
        (["1", "inf"], "not a number"),
    ],
)
def test_cells(cells, expected, cases, tmp_path):
    rows = (f"{cases}/lists/i/{n}.png,{cell},00{n}" for n, cell in enumerate(cells))
    catalog = read_catalog(write(tmp_path / "list.csv", ["path,y,exam", *rows]), Reading(targets=Numbers))
    if isinstance(expected, str):
        assert expected in catalog.fault + catalog.unlabelled
    else:
        np.testing.assert_array_equal(catalog.targets.values, np.array(expected, float))


def test_settings_of_classes_are_named(cases, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    data = write(tmp_path / "list.csv", [f"{cases}/lists/i/{n}.png,{n}" for n in range(40)])
    runs.job("classifier", data_path=data, target="number", smoothing=0.2)
    assert "Not used with --target number: smoothing" in caplog.text
    for wrong, message in (
        ({"balance": True}, "has none"),
        ({"best_by": "top1"}, "best_by cannot be"),
        ({"multi_label": True}, "Use --target labels"),
    ):
        with pytest.raises(UserError, match=message):
            runs.job("classifier", data_path=data, target="number", **wrong)


def test_generated_data_and_a_plan_need_no_files(tmp_path, cli):
    assert (
        runs.train("classifier", tmp_path, target="number")["rmse"]
        == maskwork.evaluate(tmp_path, generated_data=True)["rmse"]
    )
    assert cli("plan", "--config", "finetune_tiny_ipu", "--target", "number")[0] == 0
