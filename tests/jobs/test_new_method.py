"""A method from outside the package: a model, and one entry in the table. docs/architecture.md shows the same."""

import json

import pytest
import torch
from torch import nn

import maskwork
from maskwork.config.schema.values import Share, setting
from maskwork.core.methods.base import Method, Segment, block_segments, embedding_modules
from maskwork.jobs.methods import METHODS, MethodConfig
from tests import runs


class GuessTheShade(Method):
    """From some of the patches, predict the whole picture's mean colour."""

    def __init__(self, spec):
        super().__init__(spec)
        self.guess = nn.Linear(spec.encoder.width, 3)

    def segments(self):
        depth = self.spec.encoder.depth
        return [
            Segment("embed", self.embed, embedding_modules("encoder"), 0),
            *block_segments(lambda i, _, carried: {"x": self.encoder.blocks[i](carried["x"])}, ("encoder",), depth),
            Segment("loss", self.loss, ("encoder.norm", "guess"), depth - 1),
        ]

    def embed(self, batch, carried):
        return {"x": self.encoder.embed(batch["pixels"], self.picker(batch["shown"]))}

    def loss(self, batch, carried):
        guessed = self.guess(self.encoder.norm(carried["x"]).mean(1))
        return {"output": (guessed - batch["pixels"].float().mean((2, 3)) / 255).square().mean()}


class Shade(MethodConfig):
    """Guessing the shade"""

    shown_share: Share = setting(0.5, "the share of the patches that is shown")
    stored_as = "shade"

    def build(self, spec):
        return GuessTheShade(spec)

    def masker(self, grid, execution):
        tokens = grid[0] * grid[1]
        return lambda step, samples: {"shown": samples.permutation(tokens)[:, : round(self.shown_share * tokens)]}


SETTINGS = {"method": "shade", "shown_share": 0.25, "max_steps": 30, "lr": 0.01, "checkpoint_steps": 20}


@pytest.fixture
def shade(monkeypatch):
    monkeypatch.setitem(METHODS, "shade", Shade)


def test_it_trains_resumes_and_goes_downstream(shade, cli, tmp_path):
    status, out, error = cli(*runs.command("mae", tmp_path / "run", **SETTINGS), "--eval_every", 15, "--json")
    summary = json.loads(out)
    assert status == 0 and summary["final_loss"] < 0.2 * summary["first_loss"] and "knn_top1" in summary
    assert "Not used by shade: decoder_embed_dim" in error
    assert runs.job("mae", **SETTINGS).feed.example(runs.job("mae").feed.shapes[0])["shown"].shape == (8, 4)

    unbroken = runs.losses(tmp_path / "run")
    (tmp_path / "run/checkpoints/step-00000030.safetensors").unlink()
    maskwork.pretrain(output=tmp_path / "run", resume=True)
    assert runs.losses(tmp_path / "run") == unbroken

    runs.train("classifier", tmp_path / "tuned", finetune=tmp_path / "run", max_steps=0)
    name = "encoder.blocks.1.mlp.fc1.weight"
    assert torch.equal(runs.weights(tmp_path / "tuned")[name], runs.weights(tmp_path / "run")[name])
    assert cli("export", tmp_path / "run", "--format", "timm", "--output", tmp_path / "timm")[0] == 0


def test_it_is_in_the_help_and_can_be_planned_for_a_pipeline(shade, cli, capsys):
    assert len(json.loads(cli("plan", "--method", "shade", "--ipus", 2, "--json")[1])["stages"]) == 2
    with pytest.raises(SystemExit):
        cli("pretrain", "--help_all")
    shown = capsys.readouterr().out
    assert "Guessing the shade:\n  --shown_share" in shown and "mae|ijepa|vjepa|distill|contrast|shade" in shown


def test_a_method_that_is_not_in_the_table_is_refused_by_name(shade, tmp_path):
    runs.train("mae", tmp_path / "run", **{**SETTINGS, "max_steps": 0})
    METHODS["shade"] = METHODS["classifier"]  # so that no pre-training has the name
    with pytest.raises(maskwork.UserError, match="method cannot be 'shade'"):
        runs.job("mae", method="shade")
    with pytest.raises(maskwork.UserError, match="method 'shade', which is unknown"):
        maskwork.load_encoder(tmp_path / "run")
