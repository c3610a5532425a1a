"""Few labels: `maskwork fit` beside the usual way, and beside the ways that also learn from unlabelled images.

Each LIST is a CSV file with the columns path, label and split, whose splits are train and test. Every model starts with
an empty feature cache. Its seconds cover loading it, learning from the training split and predicting the test split.
"""

from __future__ import annotations

import argparse
import csv
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from transformers import AutoImageProcessor, AutoModel

import maskwork
from maskwork.jobs.models import encoder_of, open_model

BATCH = 32


class Score(NamedTuple):
    balanced_accuracy: float
    seconds: float
    parameters: int


def usual_way(model: str, data: Path) -> Score:
    """The model's own preprocessing, its class token, and scikit-learn's logistic regression."""
    started = time.perf_counter()
    processor, encoder = AutoImageProcessor.from_pretrained(model), AutoModel.from_pretrained(model).eval()
    with data.open(newline="") as file:
        rows = list(csv.DictReader(file))
    tokens = []
    for first in range(0, len(rows), BATCH):
        images = [Image.open(data.parent / row["path"]).convert("RGB") for row in rows[first : first + BATCH]]
        with torch.inference_mode():
            tokens.append(encoder(**processor(images, return_tensors="pt")).last_hidden_state[:, 0].numpy())
    features, labels = np.concatenate(tokens), np.array([row["label"] for row in rows])
    train, test = (np.array([row["split"] == split for row in rows]) for split in ("train", "test"))
    head = LogisticRegression(max_iter=1000, class_weight="balanced").fit(features[train], labels[train])
    score = balanced_accuracy_score(labels[test], head.predict(features[test]))
    return Score(score, time.perf_counter() - started, encoder.num_parameters())


def ours(data: Path, seed: int, *steps: Callable[[Any, dict[str, Any]], dict[str, Any]]) -> Score:
    """Each step gets the run of the one before, and the settings that all share."""
    with tempfile.TemporaryDirectory() as scratch:
        started, run, cache = time.perf_counter(), None, f"{scratch}/cache"
        for number, step in enumerate(steps):
            run = step(run, {"data_path": data, "output": f"{scratch}/{number}", "cache_dir": cache, "seed": seed})[
                "output"
            ]
        assert run
        score = maskwork.evaluate(run, data, split="test", cache_dir=cache)["balanced_accuracy"]
        seconds, tensors = time.perf_counter() - started, encoder_of(open_model(run)).tensors
        return Score(score, seconds, sum(tensor.numel() for tensor in tensors.values()))


def contestants(data: Path, options: argparse.Namespace) -> Iterator[tuple[str, Callable[[], Score]]]:
    model, size = options.model, {"input_size": options.input_size} if options.input_size else {}
    beside = data.with_name(f"{data.stem}-unlabelled.txt"), data.with_name("unlabelled")
    unlabelled = next((place for place in beside if place.exists()), data)

    def fit(run: Any, shared: dict[str, Any]) -> dict[str, Any]:
        return (
            maskwork.fit(run, **shared) if run else maskwork.fit(model, **shared, **size, precision=options.precision)
        )

    def finetune(run: Any, shared: dict[str, Any]) -> dict[str, Any]:
        return maskwork.finetune(finetune=run or model, **shared, **size)

    def adapt(run: Any, shared: dict[str, Any]) -> dict[str, Any]:
        return fit(run, {**shared, "unlabelled": unlabelled})

    def pretrain(recipe: str, steps: int) -> Callable[[Any, dict[str, Any]], dict[str, Any]]:
        return lambda run, shared: maskwork.pretrain(
            recipe, **{**shared, "data_path": unlabelled}, max_steps=steps, eval_every=0
        )

    every = {
        "usual": lambda: usual_way(model, data),
        "fit": lambda: ours(data, options.seed, fit),
        "unlabelled": lambda: ours(data, options.seed, adapt),
        "finetune": lambda: ours(data, options.seed, finetune),
        "fit+finetune": lambda: ours(data, options.seed, fit, finetune),
    }
    for name in options.ways:
        recipe, _, steps = name.partition(":")
        yield name, every.get(name) or (lambda r=recipe, s=steps: ours(data, options.seed, pretrain(r, int(s)), fit))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lists", metavar="LIST", nargs="+", type=Path)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--input_size", type=int, help="for fit and finetune on that model")
    parser.add_argument("--precision", default="fastest", help="of fit on that model; the test is always in float32")
    parser.add_argument(
        "--ways",
        nargs="+",
        default=["usual", "fit"],
        help="usual, fit, unlabelled, finetune, fit+finetune, or RECIPE:STEPS to pre-train and then fit. The "
        "unlabelled images are in LIST-unlabelled.txt or the folder `unlabelled` beside LIST.csv, or else are the "
        "training split",
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    scores: dict[str, list[Score]] = {}
    for data in options.lists:
        for name, run in contestants(data.resolve(), options):
            scores.setdefault(name, []).append(score := run())
            print(f"{data.stem}, {name}: {score.balanced_accuracy:.1%} in {score.seconds:.0f} s", flush=True)
    print(f"\n| Way | {' | '.join(data.stem for data in options.lists)} | Mean | Parameters | Seconds |")
    for name, own in scores.items():
        points = [100 * score.balanced_accuracy for score in own]
        cells = " | ".join(f"{value:.1f}" for value in (*points, statistics.mean(points)))
        print(f"| {name} | {cells} | {own[0].parameters / 1e6:.2g} M | {statistics.mean(s.seconds for s in own):.0f} |")


if __name__ == "__main__":
    main()
