"""What a fitted or fine-tuned model says can be taken at its word: probabilities, counts, and doubts about labels."""

import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import maskwork
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.numbers import Numbers
from maskwork.jobs.fit.review import WRONG_LABEL
from maskwork.jobs.models import open_model
from maskwork.tasks import TASKS
from maskwork.tasks.outputs import as_line
from tests.jobs.fit.pictures import as_list, fit
from tests.tasks.scoring import ENCODER, scorer_of
from tests.tasks.test_few_samples import doubted, label_sets, source_of


def plain_images(root, levels):
    generator = np.random.default_rng(0)
    for n, level in enumerate(levels):
        Image.fromarray((level + generator.normal(0, 3, (32, 32, 3))).clip(0, 255).astype(np.uint8)).save(
            root / f"{n}.png"
        )
    return [root / f"{n}.png" for n in range(len(levels))]


def test_a_rare_class_is_favoured_and_its_probability_is_true(tmp_path):
    is_sick = np.arange(600) % 10 == 0
    files = plain_images(tmp_path, 128 + np.random.default_rng(0).normal(18 * is_sick, 12))
    rows = [[file, "sick" if sick else "well"] for file, sick in zip(files[:300], is_sick)]
    fit(as_list(tmp_path / "list.csv", rows, "path,label"), tmp_path / "run")
    answers = maskwork.predict(tmp_path / "run", files[300:], num_workers=0)["predictions"]
    said = [(one, sick) for one, sick in zip(answers, is_sick[300:]) if one["class"] == "sick"]
    probability, truth = np.mean([[one["probability"], sick] for one, sick in said], 0)
    assert probability == pytest.approx(truth, abs=0.1) and truth * len(said) > 0.6 * 30

    first = next(one for one, _ in said if one["probability"] < 0.5)
    assert as_line({key: first[key] for key in ("class", "probabilities")}).startswith("sick, which is favoured")
    maskwork.export(tmp_path / "run", "onnx", tmp_path / "onnx")
    exported = runpy.run_path(str(tmp_path / "onnx/predict.py"))["predict"](first["path"])
    assert (exported["class"], exported["probability"]) == ("sick", pytest.approx(first["probability"], abs=0.01))

    settings = {"max_steps": 4, "warmup_epochs": 0, "validation_share": 0.3, "num_workers": 0, "device": "cpu"}
    maskwork.finetune(finetune=tmp_path / "run", output=tmp_path / "tuned", **settings)
    assert open_model(tmp_path / "tuned/best.safetensors").spec.logit_shift
    answers = maskwork.predict(tmp_path / "tuned", files[300:], num_workers=0)["predictions"]
    assert np.mean([one["probabilities"]["sick"] for one in answers]) == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("target", ["class", "labels"])
def test_validation_takes_back_a_temperature_and_balancing(target):
    generator, task = np.random.default_rng(0), TASKS[target]
    truth = generator.random(3000) < 0.1
    evidence = 2 * generator.normal(2 * truth - 1)  # the true log-odds, if both were equally common
    targets = Classes(["a", "b"], truth.astype(int)) if target == "class" else label_sets(truth[:, None])
    outputs = torch.tensor(2.5 * np.outer(evidence, [0, 1] if target == "class" else [1])).float()
    spec = task.calibrated(ENCODER.with_head(targets.names, "mean", target), outputs, targets, targets, True)
    found = [float(task.answer(spec, raw * spec.logit_scale)["probabilities"][-1]) for raw in outputs[:100]]
    assert found == pytest.approx(1 / (1 + 9 * np.exp(-evidence[:100])), abs=0.06)


@pytest.mark.parametrize("classes", [2, 6])
def test_planted_wrong_labels_are_found_and_a_model_at_chance_doubts_none(classes):
    generator, task = np.random.default_rng(0), TASKS["class"]
    truth, planted = np.arange(300) % classes, set(range(20))
    targets = Classes(list("abcdef")[:classes], np.where(np.arange(300) < 20, (truth + 1) % classes, truth))

    def found(lead):
        scores = torch.tensor(lead * np.eye(classes)[truth] + generator.normal(size=(300, classes))).float() / 8
        return doubted(
            scorer_of("class", source_of(targets), scores * task.calibration(scores, None, targets, np.arange(300))[0])
        )

    suspects = found({2: 1.81, 6: 2.71}[classes])  # right 90% of the time
    assert len(suspects & planted) >= {2: 12, 6: 16}[classes] and len(suspects) <= 30
    assert not found(0)


def test_counts_with_a_long_tail_are_never_negative_and_are_close(tmp_path):
    levels = np.random.default_rng(0).random(100)
    files = plain_images(tmp_path, np.outer(levels, [190, -190, 0]) + np.array([30, 220, 128]))
    counts = np.exp(8 * levels).astype(int) - 1
    data = as_list(tmp_path / "list.csv", zip(files, counts), "path,count")
    summary = fit(data, tmp_path / "run", target="number")
    assert summary["score"] < 0.45 * summary["mean_predictor_error"] and WRONG_LABEL not in summary["to_review"]
    settings = {"max_steps": 2, "warmup_epochs": 0, "num_workers": 0, "device": "cpu"}
    maskwork.finetune(finetune=tmp_path / "run", output=tmp_path / "tuned", **settings)
    for run in ("run", "tuned"):
        said = [one["values"]["count"] for one in maskwork.predict(tmp_path / run, files, num_workers=0)["predictions"]]
        assert min(said) >= 0 and np.median(abs(said - counts) / (counts + 3)) < 0.6
    maskwork.export(tmp_path / "tuned", "onnx", tmp_path / "onnx")
    exported = runpy.run_path(str(tmp_path / "onnx/predict.py"))["predict"](files[0])
    assert exported["values"]["count"] == pytest.approx(said[0], rel=0.01)


def test_only_a_column_that_is_never_negative_is_bounded():
    task, labels = TASKS["number"], Numbers(["count", "angle"], np.array([[0.0, -2], [4, 2]]))
    spec = ENCODER.with_head(labels.names, "mean", "number").replace(target_facts=task.facts(labels))
    assert task.method(spec).eval().prediction(torch.tensor([[-3.0, -3]])).tolist() == [[0, -6]]
    assert task.can_predict(spec, labels) and not task.can_predict(spec, Numbers(labels.names, labels.values - 1))


@pytest.mark.parametrize("asked", ["auto", "mean_absolute_error", "rmse"])
def test_several_columns_are_ranked_in_their_own_spreads(asked):
    task, truth = TASKS["number"], np.random.default_rng(0).normal(size=(50, 2)) * [1000, 0.01]
    source = source_of(Numbers(["grams", "share"], truth))
    metric = task.metric(task.deciding_metric(asked, source.targets))
    good, blind = (scorer_of("number", source, truth * own).result()[metric.key] for own in ([0.9, 0.9], [0.95, 0]))
    assert (good > blind) == metric.higher_is_better
