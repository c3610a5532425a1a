"""A kind of target that the package knows nothing of: an angle, where 359 lies beside 1."""

import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import maskwork
from maskwork.core.measure.intervals import Measure
from maskwork.core.methods.supervised import Supervised
from maskwork.datasets.targets.numbers import Numbers
from maskwork.tasks import TASKS
from maskwork.tasks.base import Task
from maskwork.tasks.display import Metric
from maskwork.tasks.scorer import Scorer
from tests import runs
from tests.datasets.sources.cases import write

ERROR = Metric("degrees_off", "degrees off", higher_is_better=False, is_share=False, most=180)


class Angles(Numbers):
    @classmethod
    def read(cls, cells):
        radians = np.radians(Numbers.read(cells).values)
        return Numbers(["cos", "sin"], np.hstack([np.cos(radians), np.sin(radians)]))


class Pointer(Supervised):
    def loss(self, predicted, batch):
        return (predicted - batch["label"]).square().mean()


class AngleScores(Scorer):
    def __init__(self, source, spec):
        super().__init__(source, spec)
        self.errors = np.zeros(len(source))

    def take_in(self, indices, outputs):
        truth = torch.from_numpy(self.source.targets.values[indices])
        self.errors[indices] = torch.cosine_similarity(outputs.double(), truth).clamp(-1, 1).acos().rad2deg()

    def measure(self, metric, indices):
        return Measure.mean_of(self.errors[indices])

    def details(self):
        return self.with_interval(ERROR)


class AngleTask(Task):
    name, targets, method, scorer = "angle", Angles, Pointer, AngleScores
    metrics, compared_by = [ERROR], [ERROR.key]
    defaults = {"hflip": 0, "mixup": 0}

    def named_outputs(self, raw):
        return {"degrees": (raw[0] / raw.norm()).acos() * raw[1].sign() * 180 / np.pi, "unsure": raw.norm() < 0.1}


def test_it_trains_resumes_and_is_evaluated_compared_predicted_reported_and_exported(monkeypatch, tmp_path, cli):
    monkeypatch.setitem(TASKS, "angle", AngleTask())
    angles = np.linspace(0, 360, 48, endpoint=False)
    for n, angle in enumerate(np.radians(angles)):
        Image.new("RGB", (32, 32), (int(128 + 100 * np.cos(angle)), int(128 + 100 * np.sin(angle)), 0)).save(
            tmp_path / f"{n}.png"
        )
    data = write(tmp_path / "list.csv", ["path,angle", *(f"{n}.png,{angle}" for n, angle in enumerate(angles))])
    plain = {k: v for k, v in runs.settings_of("classifier", data_path=data).items() if k not in runs.FULL_AUGMENTATION}
    run, idle, settings = tmp_path / "run", tmp_path / "idle", {**plain, "target": "angle", "validation_share": 0.25}
    maskwork.finetune(**{**settings, "max_steps": 0}, output=idle)
    summary = maskwork.finetune(**{**settings, "max_steps": 40}, lr=5e-3, checkpoint_steps=20, output=run)
    assert summary["degrees_off"] == summary["best_score"] < 25

    unbroken = runs.losses(run)
    (run / "checkpoints/step-00000040.safetensors").unlink()
    assert "Best degrees off" in cli("finetune", "--output", run, "--resume")[1] and runs.losses(run) == unbroken

    out = cli("evaluate", run, "--data_path", data, "--by", "folder")[1]
    assert "Degrees off" in out and "folder  count  degrees off" in out
    assert "is better than" in cli("compare", idle, run, "--data_path", data)[1]
    assert cli("report", idle, run, "--output", tmp_path / "r.html")[0] == 0
    assert "is better than" in (tmp_path / "r.html").read_text()
    assert maskwork.export(run, "onnx", tmp_path / "onnx")["largest_difference"] < 1e-4
    file = str(tmp_path / "12.png")
    answer = runpy.run_path(str(tmp_path / "onnx/predict.py"))["predict"](file)
    assert answer == {"degrees": pytest.approx(90, abs=45), "unsure": False, "unfamiliar": False}
    assert maskwork.predict(run, file)["predictions"] == [pytest.approx({"path": file, **answer}, abs=0.01)]
    assert cli("predict", run, file)[1].endswith(", unsure False\n")
    maskwork.predict(run, file, output=tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith('"path","degrees","unsure"')

    assert maskwork.fit(runs.TEACHER, data, target="angle", output=tmp_path / "fit")["score"] < 10

    monkeypatch.undo()
    with pytest.raises(maskwork.UserError, match="target cannot be 'angle'"):
        maskwork.evaluate(run, data)
