"""Very small jobs, and ways to run and compare them."""

import json
import signal

import pytest
import torch

from maskwork import finetune, pretrain
from maskwork.core.backends.base import Backend
from maskwork.core.run.checkpoints import newest_checkpoint
from maskwork.errors import Interrupted
from tests.runs import TEACHER

_COMMON = {
    "model": "vit_mini_patch4",
    "embed_dim": 16,
    "depth": 2,
    "num_heads": 2,
    "input_size": 16,
    "device": "ipu",
    "precision": "float32",
    "batch_size": 2,
    "gradient_accumulation_count": 1,
    "generated_data": True,
    "generated_length": 13,
    "max_steps": 4,
    "epochs": 4,
    "warmup_epochs": 1,
    "start_lr": 1e-3,
    "optimizer": "adamw",
    "lr": 1e-2,
    "num_workers": 0,
    "print_freq": 1,
}
MAE = {**_COMMON, "task": "pretrain", "decoder_embed_dim": 16, "decoder_depth": 2, "decoder_num_heads": 2}
IJEPA = {**MAE, "method": "ijepa", "input_size": 32, "min_keep": 2, "npred": 2, "ema": (0.5, 0.9)}
VJEPA = {**MAE, "method": "vjepa", "input_size": 32, "patch_size": 8, "frames": [4], "ema": (0.5, 0.9)}
DISTILL = {
    **_COMMON,
    "task": "pretrain",
    "method": "distill",
    "teacher": TEACHER,
    "teacher_crops": 0,
}
CONTRAST = {**_COMMON, "task": "pretrain", "method": "contrast", "set_size": 2, "projector_lr_scale": 3}
CLASSIFIER = {**_COMMON, "task": "finetune", "mixup": 0.8, "cutmix": 1.0, "drop_path": 0.2, "aa": None}
SEGMENTER = {**CLASSIFIER, "target": "mask", "mixup": 0, "cutmix": 0}
LOOPED = {"pipeline": [1, 1, 1, 1], "batch_size": 1, "gradient_accumulation_count": 7}
STRAIGHT = {"pipeline": [1, 1], "gradient_accumulation_count": 3}
SHAPES = {"sampler": "views", "resolutions": ["16x16", "16x24"], "ratio_weights": [1, 1]}


def train(output, job, **changes):
    settings = {**job, **changes, "output": output}
    return (pretrain if settings.pop("task") == "pretrain" else finetune)(**settings)


def on_cpu(output, job, **changes):
    """The same steps through the PyTorch back end."""
    return train(output, {**job, **changes, "device": "cpu", "precision": "float32", "pipeline": None})


def train_in_two_parts(output, job, stop, **changes):
    """Interrupt the run once `stop` batches have been loaded, then resume it with `changes`."""
    take, taken = Backend.next_batch, []

    def next_batch(backend, batches):
        taken.append(None)
        if len(taken) == stop:
            signal.raise_signal(signal.SIGTERM)
        return take(backend, batches)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Backend, "next_batch", next_batch)
        train(output, job)
    return train(output, job, resume=True, **changes)


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(run):
    return newest_checkpoint(run).weights.tensors


def assert_identical(run, other):
    assert losses(run) == losses(other)
    ours, theirs = newest_checkpoint(run), newest_checkpoint(other)
    torch.testing.assert_close(ours.weights.tensors, theirs.weights.tensors, rtol=0, atol=0)
    torch.testing.assert_close(ours.state, theirs.state, rtol=0, atol=0)
