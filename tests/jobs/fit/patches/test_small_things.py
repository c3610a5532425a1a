"""The head over a sample's oddest patches, and the heat maps of classifiers."""

import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import maskwork
from maskwork.core.methods.adapted import AllPatches
from maskwork.core.weights.model_file import Weights
from maskwork.errors import UserError
from maskwork.jobs.fit import head
from maskwork.jobs.fit.patches import odd_ones
from maskwork.jobs.models import build, open_model
from maskwork.tasks import task_of
from tests.core.interchange.small import small_weights
from tests.jobs.fit.patches.parts import hottest, part
from tests.jobs.fit.pictures import as_list, fit

HERE = {"device": "cpu", "num_workers": 0}
SETTINGS = {"input_size": 48, "precision": "float32", "find_links": False}


@pytest.fixture(scope="module")
def spotted(tmp_path_factory):
    root, labels = tmp_path_factory.mktemp("spots"), ["red", "blue", "plain"] * 40
    places = [part(root / f"{n}.png", n, label != "plain" and label, side=3) for n, label in enumerate(labels)]
    rows = [[f"{n}.png", label, "train" if n < 90 else "validation"] for n, label in enumerate(labels)]
    return as_list(root / "list.csv", rows), places


def test_a_weak_head_gets_the_oddest_patches_and_every_command_reads_them(spotted, tmp_path, monkeypatch):
    data = spotted[0]
    monkeypatch.setattr(head, "_FEWEST_FOR_PATCHES", 50)
    monkeypatch.setattr(odd_ones, "_PATCHES", 60)  # as small a share of these few patches as usual
    summary = fit(data, tmp_path / "run", **SETTINGS)
    plain, both = summary["patches"]["comparison"]["models"]
    assert summary["patches"]["share"] > 0
    assert summary["score"] == both["score"] > plain["score"]
    result = maskwork.evaluate(tmp_path / "run", data, **HERE)
    assert result["auc"] == pytest.approx(summary["validation"]["auc"], abs=0.01)
    maskwork.export(tmp_path / "run", "onnx", tmp_path / "export")
    (ours,) = maskwork.predict(tmp_path / "run", data.with_name("100.png"), **HERE)["predictions"]
    theirs = runpy.run_path(str(tmp_path / "export/predict.py"))["predict"](ours["path"])
    assert theirs["probabilities"] == pytest.approx(ours["probabilities"], abs=1e-4)
    tuned = maskwork.finetune(finetune=tmp_path / "run", output=tmp_path / "tuned", max_steps=1, **HERE)
    assert tuned["balanced_accuracy"] > 0.4


def test_labels_that_are_noise_stay_at_chance_with_the_oddest_patches(spotted, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_FEWEST_FOR_PATCHES", 50)
    labels = np.random.default_rng(0).permutation(120) % 2
    rows = [[spotted[0].with_name(f"{n}.png"), "ab"[label], "train"] for n, label in enumerate(labels)]
    summary = fit(as_list(tmp_path / "noise.csv", rows), tmp_path / "run", **SETTINGS)
    assert "patches" in summary
    assert summary["score"] < 0.62


def test_a_classifier_s_heat_lies_on_the_spot(tmp_path):
    places = [part(tmp_path / f"data/{('a', 'b')[n % 2]}/{n}.png", n, ("red", None)[n % 2]) for n in range(40)]
    fit(tmp_path / "data", tmp_path / "run", **SETTINGS)
    maskwork.predict(tmp_path / "run", tmp_path / "data/a", heat_maps=tmp_path / "heat", **HERE)
    errors = [abs(hottest(tmp_path / f"heat/{n}.heat-map.jpg", (48, 48)) - places[n]).max() for n in range(0, 40, 2)]
    assert np.median(errors) < 5
    numbers = fit(None, tmp_path / "numbers", target="number", generated_data=True, generated_length=20)
    with pytest.raises(UserError, match="not for --target number"):
        maskwork.predict(numbers["output"], tmp_path / "data/a", heat_maps=tmp_path / "heat")


@pytest.mark.parametrize("memory", [0, 9])
def test_the_evidence_of_all_patches_adds_up_to_the_logit(memory):
    torch.manual_seed(0)
    encoder = small_weights(class_token=False).spec
    spec = encoder.with_head(["a", "b"], "levels").replace(patch_memory=memory)
    method = task_of(spec).method(spec).eval()
    for tensor in (*method.head.state_dict().values(), *([method.memory.patches] if memory else [])):
        tensor.copy_(torch.randn_like(tensor))
    batch, direction = {"pixels": 255 * torch.rand(1, 3, *spec.encoder.input_size)}, torch.tensor([1.0, -1.0])
    levels = build(Weights(spec, method.stored()), AllPatches)(batch)[0]
    expected = (method(batch)[0] - method.head.bias) @ direction
    assert method.evidence(levels, direction).sum().item() == pytest.approx(expected.item(), rel=1e-3)


def test_a_fine_tuned_classifier_has_heat_maps_of_the_whole_image(plain_run, tmp_path):
    part(tmp_path / "wide.png", 0, size=(100, 400))
    assert open_model(plain_run("classifier")).spec.pool == "mean"
    maskwork.predict(plain_run("classifier"), tmp_path / "wide.png", heat_maps=tmp_path / "heat", **HERE)
    assert Image.open(tmp_path / "heat/wide.heat-map.jpg").size == (400, 100)
