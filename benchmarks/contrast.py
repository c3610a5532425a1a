"""The method `contrast` against plain SimCLR, and training on a busy machine. It prints a table of docs/performance.md.

    python benchmarks/contrast.py --photos FOLDER_OF_JPEGS

Run nothing beside it. It takes about five minutes.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import contestants
import torch
import torch.nn.functional as F
from compare import row
from torch import nn
from turns import Timing, Work, take_turns

from maskwork.config.resolving.limits import usable_cores
from maskwork.core.backends import host_device
from maskwork.core.backends.pytorch.capabilities import native_precision
from maskwork.jobs.prepare.prepare_job import load_job

RECIPE, PARTS = "contrast_continue", ("step", "loader", "busy")


def simclr_step(model: str, device: str, precision: str, batch: int, size: tuple[int, int]) -> Work:
    """Two views with all their tokens, at the same size and batch, under a projector of the same size."""
    from transformers import AutoModel

    encoder = AutoModel.from_pretrained(model).to(device).train()
    layers = nn.Linear(2 * encoder.config.hidden_size, 2048), nn.BatchNorm1d(2048), nn.ReLU(), nn.Linear(2048, 128)
    projector = nn.Sequential(*layers).to(device)
    optimiser = torch.optim.AdamW([*encoder.parameters(), *projector.parameters()], lr=1e-5, fused=True)
    pixels, partners = torch.randn(2 * batch, 3, *size, device=device), torch.arange(2 * batch, device=device) ^ 1

    def work() -> float:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            tokens = encoder(pixels).last_hidden_state
            points = F.normalize(projector(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)))
            loss = F.cross_entropy((points @ points.T / 0.2).fill_diagonal_(-1e4), partners)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        float(loss.detach())
        return batch

    return work


def two_views(size: tuple[int, int], scale: tuple[float, float], with_colour: bool) -> Any:
    from torchvision import transforms

    crop = transforms.RandomResizedCrop(size, scale, interpolation=transforms.InterpolationMode.BICUBIC)
    colour = [
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
    ]
    floats = [transforms.ToTensor(), transforms.Normalize(contestants.IMAGENET_MEAN, contestants.IMAGENET_STD)]
    one = transforms.Compose([crop, transforms.RandomHorizontalFlip(), *colour * with_colour, *floats])
    return lambda image: torch.stack([one(image), one(image)])


def step(options: argparse.Namespace) -> None:
    device, start = host_device(), {"init_from": options.model}
    precision, job = native_precision(device), load_job(None, RECIPE, {**start, "synthetic_data": True})
    sizes = job.execution.batch.total, job.spec.encoder.input_size
    builders = {
        "ours": partial(contestants.our_step, RECIPE, start),
        "peer": partial(simclr_step, options.model, device, precision, *sizes),
        "products": partial(contestants.matrix_products, device, precision),
    }
    found = take_turns(builders, options.rounds, 4, 0.1 if device == "cpu" else None)
    row(f"Step, {precision}; SimCLR in transformers", found["ours"], found["peer"], ".1f")
    gigaflop = contestants.gigaflop(RECIPE, **start)
    achieved = Timing([rate * gigaflop for rate in found["ours"].rates], 0)
    row("The same, in GFLOP/s; matrix products alone", achieved, found["products"])


def loader(options: argparse.Namespace) -> None:
    job = load_job(None, RECIPE, {"init_from": options.model, "data_path": options.photos, "device": "cpu"})
    views = partial(two_views, job.spec.encoder.input_size, job.config.crop_scale)
    peers = {"torchvision": True, "torchvision without changes of colour": False}
    builders = {
        "ours": partial(
            contestants.our_loader, RECIPE, options.photos, init_from=options.model, set_size=contestants.LOADER_BATCH
        ),
        **{name: partial(contestants.peer_loader, options.photos, partial(views, on)) for name, on in peers.items()},
    }
    found = take_turns(builders, options.rounds, 1, 0.1, one_core=True)
    for name in peers:
        row(f"Loader of two views, one core; {name}", found["ours"], found[name])


def throughput(words: list[str], busy: int) -> float:
    """Of a whole command, beside so many programs that never rest."""
    with contextlib.ExitStack() as stack:
        for _ in range(busy):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        output = ["--output", stack.enter_context(tempfile.TemporaryDirectory()), "--device", "cpu", "--json"]
        command = [sys.executable, "-m", "maskwork", "pretrain", "--generated_data", *words, *output]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["samples_per_s"]


def busy(options: argparse.Namespace) -> None:
    runs = {"mae_tiny": ["--max_steps", "60"], RECIPE: ["--init_from", options.model, "--max_steps", "3"]}
    for name, words in runs.items():
        rates = [[throughput(words, count) for count in (usable_cores(), 0)] for _ in range(options.rounds)]
        row(f"`{name}` with a busy program on each core; alone", *(Timing(list(own), 0) for own in zip(*rates)), ".1f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True, help="a flat folder of JPEGs about 500 px wide")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Work; peer | maskwork | Peer | Ratio |\n|---|---|---|---|")
    for part in options.only:
        globals()[part](options)


if __name__ == "__main__":
    main()
