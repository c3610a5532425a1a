"""Very small runs, for tests of the whole path."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image

import maskwork
from maskwork.jobs.prepare.prepare_job import load_job

ROOT = Path(__file__).parents[1]
SMALL = {
    "embed_dim": 24,
    "depth": 2,
    "num_heads": 2,
    "global_batch_size": 8,
    "max_steps": 6,
    "print_freq": 1,
    "eval_every": 0,
}
DECODER = {"decoder_embed_dim": 16, "decoder_depth": 2, "decoder_num_heads": 2}
WHOLE_MAE = {**DECODER, "decode_ratio": 1, "epochs": 70}  # as in fixtures/losses.json
FULL_AUGMENTATION = {"mixup": 0.8, "cutmix": 1.0, "drop_path": 0.3, "aa": "rand-m9-mstd0.5-inc1", "reprob": 0.5}
FULL_AUGMENTATION.update(crop_scale=[0.2, 1], crop_ratio=[3 / 4, 4 / 3], hflip=0.5, shrink=0)
# Three blocks of width 16, with patches of 6, registers, layer scale and a gated MLP.
TEACHER = str(ROOT / "tests/fixtures/teacher.safetensors")
STUDENT = {"config": "distill_tiny", "teacher": TEACHER, "patch_size": 8, "input_size": 32, "precision": "float32"}

# Every method and every sampler.
KINDS = {
    "mae": {"config": "mae_tiny", "mask_ratio": 0.75, "input_size": 32, **WHOLE_MAE},
    "multiscale": {
        "config": "mae_tiny_multiscale",
        "input_size": 32,
        "min_crop_size": 24,
        "max_crop_size": 40,
        "batch_multiple": 4,
        **WHOLE_MAE,
    },
    "fast": {
        "config": "mae_tiny",
        "input_size": 32,
        "warmup_epochs": 3.75,
        "sampler": "rising",
        "rising_scales": [0.5, 0.75],
        **DECODER,
    },
    "ijepa": {"config": "ijepa_tiny", **DECODER},
    "vjepa": {"config": "vjepa_tiny", "rotary": True, **DECODER},
    "views": {"config": "vjepa_tiny_views", **DECODER},
    "distill": {**STUDENT, "teacher_crops": 0, "optimizer": "adamw", "lr": 4e-3},
    "stored": {**STUDENT, "optimizer": "muon", "lr": 1e-3},
    "contrast": {"config": "mae_tiny", "method": "contrast", "input_size": 32, "set_size": 2, "lr": 1e-3},
    "classifier": {
        "config": "finetune_tiny",
        "optimizer": "adamw",
        "input_size": 32,
        "clip_grad": 0.5,
        **FULL_AUGMENTATION,
    },
}


def task_of(kind):
    return "finetune" if kind == "classifier" else "pretrain"


def settings_of(kind, **changes):
    data = {} if "data_path" in changes else {"generated_data": True, "generated_length": 32}
    return {**SMALL, "device": "cpu", "num_workers": 0, **KINDS[kind], **data, **changes}


def job(kind, **changes):
    settings = settings_of(kind, **changes)
    return load_job(None, settings.pop("config"), settings)


def train(kind, output, **changes):
    return getattr(maskwork, task_of(kind))(**settings_of(kind, output=output, **changes))


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", *map(str, np.ravel(value)))]


def command(kind, output, **changes):
    return [task_of(kind), *flags(settings_of(kind, output=output, **changes))]


def start(words, **options):
    """`python WORDS` in a session of its own, so that it can be signalled together with its workers."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **options.pop("env", {})}
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def records(run, name="metrics.jsonl"):
    return [json.loads(line) for line in (Path(run) / name).read_text().splitlines()]


def losses(run):
    return [record["loss"] for record in records(run)]


def weights(run):
    return safetensors.torch.load_file(Path(run) / "model.safetensors")


def assert_identical(run, other):
    assert losses(run) == losses(other)
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0)


def make_pictures(folder, count, seed=0, colour=(128, 128, 128)):
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(seed)
    for number in range(count):
        coarse = (np.array(colour) + generator.normal(0, 30, (6, 7, 3))).clip(0, 255).astype(np.uint8)
        Image.fromarray(coarse).resize((56, 48), Image.BICUBIC).save(folder / f"{number}.jpg")
    return folder


def make_classes(root, classes=("blue", "red"), train=12, validation=(6, 5)):
    for number, name in enumerate(classes):
        colour = (40 + 170 * number, 60, 210 - 170 * number)
        make_pictures(root / "train" / name, train, number, colour)
        if validation:
            make_pictures(root / "validation" / name, validation[number], 10 + number, colour)
    return root
