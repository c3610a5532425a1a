"""Few masks: `maskwork fit --target mask`, fine-tuning from it and tiles, beside a linear head on the same encoder.

DATA has images and masks with a training and a test split. Every model starts with an empty feature cache, except
that fine-tuning goes on from the fitted one. Seconds cover learning, and not scoring the test split.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import maskwork
from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.split_names import TEST, TRAIN
from maskwork.geometry import IGNORED
from maskwork.jobs.models import open_model, views_of
from maskwork.jobs.prepare.settings import reading_of
from maskwork.tasks.mask_scores import MaskScores

STEPS, BATCH, RATE = 400, 2, 1e-2


def linear_head(fitted: str, data: str) -> tuple[dict[str, Any], float]:
    """The last block's tokens, one linear layer, bilinear upsampling and cross-entropy, at the size of `fitted`."""
    started, spec = time.perf_counter(), open_model(fitted).spec
    catalog, (encoder, transform) = (
        read_catalog(data, reading_of(LayoutSettings(target="mask"), False)),
        maskwork.load_encoder(fitted),
    )
    train, test = (catalog.source(catalog.rows(split), spec.outputs) for split in (TRAIN, TEST))

    def tokens(path: str) -> torch.Tensor:
        with torch.no_grad():
            return encoder.feature_maps(transform(path)[None], [-1])[0]

    maps = torch.cat([tokens(train.name(index)) for index in range(len(train))])
    masks = map(train.open_mask, range(len(train)))
    labels = torch.from_numpy(np.stack([views_of(spec.encoder).choose(mask).of(mask)[:, :, 0] for mask in masks]))
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(maps.shape[1], len(spec.outputs), 1)
    optimiser = torch.optim.AdamW(layer.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)

    def logits(features: torch.Tensor) -> torch.Tensor:
        return F.interpolate(layer(features), spec.encoder.input_size, mode="bilinear")

    for rows in torch.randint(len(train), (STEPS, BATCH)):
        optimiser.zero_grad()
        F.cross_entropy(logits(maps[rows]), labels[rows].long(), ignore_index=IGNORED).backward()
        optimiser.step()
        schedule.step()
    seconds, scorer = time.perf_counter() - started, MaskScores(test, spec)
    for index in range(len(test)):
        scorer.add(np.array([index]), logits(tokens(test.name(index))).detach())
    return scorer.result(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--ways", nargs="*", default=["linear", "finetune", "tiles"], help="beside fit itself")
    parser.add_argument("--tile", type=int, default=896)
    parser.add_argument("--tile_input", type=int, default=448, help="the size that a tile is reduced to")
    parser.add_argument("--output", help="a folder that keeps the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        shared, runs = {"data_path": options.data, "cache_dir": f"{scratch}/cache"}, options.output or scratch

        def scored(run: dict[str, Any]) -> tuple[dict[str, Any], float]:
            return maskwork.evaluate(run["output"], split="test", **shared), run["seconds"]

        def fit(name: str, **settings: Any) -> dict[str, Any]:
            return maskwork.fit(options.model, target="mask", output=f"{runs}/{name}", **shared, **settings)

        ways = {
            "fit": lambda: scored(fit("fit")),
            "linear": lambda: linear_head(f"{runs}/fit", options.data),
            "finetune": lambda: scored(maskwork.finetune(finetune=f"{runs}/fit", output=f"{runs}/tuned", **shared)),
            "tiles": lambda: scored(fit("tiles", tile=options.tile, input_size=options.tile_input)),
        }
        for name in ("fit", *options.ways):
            result, seconds = ways[name]()
            low, high = result["mean_iou_interval"]
            classes = ", ".join(f"{label} {own['iou'] or 0:.1%}" for label, own in result["per_class"].items())
            score = f"mean IoU {result['mean_iou']:.1%} ({low:.1%} to {high:.1%}; {classes})"
            print(f"{name}: {score} in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
