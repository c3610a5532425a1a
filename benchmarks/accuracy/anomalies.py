"""Defects from good images alone: `maskwork fit --target anomaly` beside a PatchCore on ResNet-50.

LIST is a CSV file with the columns path, label and split. Its training images are all `good`. The seconds cover loading
the model, learning and scoring the test split, from an empty cache.
"""

from __future__ import annotations

import argparse
import csv
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import roc_auc_score

import maskwork

KEPT = 0.1  # the share of the good patches in PatchCore's memory


def patchcore(model: str, data: Path, side: int) -> float:
    """The middle two stages, averaged over 3 x 3 places; a greedy coreset; and the farthest patch of an image."""
    network = timm.create_model(model, pretrained=True, features_only=True, out_indices=(2, 3)).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))

    def patches(row: dict[str, str]) -> torch.Tensor:
        image = Image.open(data.parent / row["path"]).convert("RGB").resize((side, side), Image.BICUBIC)
        pixels = (torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 - mean) / std
        fine, coarse = (F.avg_pool2d(stage, 3, 1, 1) for stage in network(pixels[None]))
        return torch.cat([fine, F.interpolate(coarse, fine.shape[2:], mode="bilinear")], 1)[0].flatten(1).T

    with data.open(newline="") as file:
        rows = list(csv.DictReader(file))
    good = torch.cat([patches(row) for row in rows if row["split"] == "train"])
    small = good @ torch.randn(good.shape[1], 128, generator=torch.Generator().manual_seed(0))
    lengths, nearest, chosen = small.square().sum(1), torch.full((len(good),), torch.inf), [0]
    while len(chosen) < KEPT * len(good):
        nearest = nearest.minimum(lengths + lengths[chosen[-1]] - 2 * small @ small[chosen[-1]])
        chosen.append(int(nearest.argmax()))
    memory, test = good[chosen], [row for row in rows if row["split"] == "test"]
    scores = [float(torch.cdist(patches(row), memory).amin(1).max()) for row in test]
    return float(roc_auc_score([row["label"] != "good" for row in test], scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list", type=Path, metavar="LIST")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--peer", default="resnet50.a1_in1k", help="a timm model")
    parser.add_argument("--sides", type=int, nargs="*", default=[224, 320], help="the peer's input sizes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        started, run = time.perf_counter(), f"{scratch}/run"
        maskwork.fit(options.model, options.list, target="anomaly", output=run, cache_dir=scratch)
        ours = maskwork.evaluate(run, options.list, split="test", cache_dir=scratch)
    rates = f"{ours['recall']:.1%} of the anomalies and {ours['false_alarms']:.1%} of the good images flagged"
    print(f"maskwork: AUC {ours['auc']:.3f} in {time.perf_counter() - started:.0f} s, with {rates}", flush=True)
    for side in options.sides:
        started = time.perf_counter()
        with torch.inference_mode():
            auc = patchcore(options.peer, options.list, side)
        print(f"PatchCore at {side} px: AUC {auc:.3f} in {time.perf_counter() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
