"""maskwork's loaders and steps, and the peers that they are compared with. Each builder returns a piece of work."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
import timeit
from pathlib import Path
from typing import Any, Callable

import torch
from PIL import Image
from torch.utils.data import DataLoader
from turns import Work

import maskwork
from maskwork.core.backends.allocator import keep_freed_memory
from maskwork.core.backends.base import Steps
from maskwork.core.backends.loading import load_batches
from maskwork.core.backends.pytorch.frozen.products import square_products
from maskwork.datasets.decode import native
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD
from maskwork.jobs.prepare.prepare_job import load_job

LOADER_BATCH = 50


def our_loader(recipe: str, data: Path, workers: int = 0, kernels: bool = True, **settings: Any) -> Work:
    """Whole batches as the trainer gets them, masks and all."""
    if not kernels:
        native.cut_jpeg = native.resize = native.mirror = native.warp = native.levels = None
    settings.update(data_path=data, device="cpu", max_steps=10**6)
    settings.update(batch_size=LOADER_BATCH, global_batch_size=LOADER_BATCH)
    feed = load_job(None, recipe, settings).feed
    batches = load_batches(feed.tickets(range(feed.steps)), feed.collate, workers)
    return lambda: sum(len(next(batches)["pixels"]) for _ in range(max(1, 4 * workers)))


class Files(torch.utils.data.Dataset):
    def __init__(self, folder: Path, transform: Callable[[Image.Image], torch.Tensor]) -> None:
        self.paths, self.transform = sorted(folder.glob("*.jpg")), transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self.paths[index]) as image:
            return self.transform(image.convert("RGB")), index % 2


def _endless(files: Files) -> Any:
    return itertools.chain.from_iterable(
        itertools.repeat(DataLoader(files, LOADER_BATCH, shuffle=True, drop_last=True))
    )


def torchvision_transform() -> Any:
    from torchvision import transforms

    crop = transforms.RandomResizedCrop(224, scale=(0.2, 1.0), interpolation=transforms.InterpolationMode.BICUBIC)
    to_floats = [transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    return transforms.Compose([crop, transforms.RandomHorizontalFlip(), *to_floats])


def timm_transform() -> Any:
    """Mixing is left out on both sides, since both leave it to the device."""
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"}
    return create_transform(224, is_training=True, **options)


def peer_loader(photos: Path, transform: Callable[[], Any]) -> Work:
    batches = _endless(Files(photos, transform()))
    return lambda: len(next(batches)[0])


def labelled_list(photos: Path, folder: Path) -> Path:
    """The photos with made-up labels, for fine-tuning's loader."""
    lines = [f"{path},{number % 8},train" for number, path in enumerate(sorted(photos.resolve().glob("*.jpg")))]
    listed = folder / "labelled.csv"
    listed.write_text("\n".join(["path,label,split", *lines, lines[0].replace(",train", ",validation")]))
    return listed


def our_step(recipe: str, settings: dict[str, Any]) -> Work:
    job = load_job(None, recipe, {"synthetic_data": True, "max_steps": 10**6, **settings})
    backend, rates = job.open_backend(), job.schedule.at(0.5)
    (shape,) = job.feed.shapes
    backend.begin(job.feed, Steps(0, job.feed.steps))

    def work() -> float:
        float(backend.step(rates))
        return shape.batch

    return work


def transformers_step(device: str, precision: str, batch: int) -> Work:
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    model = ViTMAEForPreTraining(ViTMAEConfig(norm_pix_loss=True)).to(device).train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    pixels = torch.randn(batch, 3, 224, 224, device=device)

    def work() -> float:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = model(pixels).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        float(loss.detach())
        return batch

    return work


def matrix_products(device: str, precision: str) -> Work:
    """Counts GFLOP, in the library that is fastest here."""
    keep_freed_memory()
    products = [lambda one=one: one()[0, 0].item() for one in square_products(device, precision, 2048)]
    best = min(products, key=lambda one: min(timeit.repeat(one, number=1, repeat=5)))
    return lambda: best() * 0 + 2 * 2048**3 / 1e9


def our_embedding(model: str, photos: Path, precision: str) -> Work:
    """The whole call, from opening the model, with no stored features."""
    return lambda: maskwork.embed(model, photos, precision=precision, cache_size=0)["count"]


def transformers_embedding(model: str, photos: Path, device: str) -> Work:
    from transformers import AutoImageProcessor, AutoModel

    @torch.inference_mode()
    def work() -> float:
        processor, encoder = AutoImageProcessor.from_pretrained(model), AutoModel.from_pretrained(model).to(device)
        paths, features = sorted(photos.iterdir()), []
        for first in range(0, len(paths), 32):
            pixels = processor(
                [Image.open(path).convert("RGB") for path in paths[first : first + 32]], return_tensors="pt"
            )
            features.append(encoder(**pixels.to(device)).last_hidden_state[:, 1:].mean(1).cpu())
        return len(torch.cat(features))

    return work


def gigaflop(recipe: str, **settings: Any) -> float:
    """The products in one image's forward and backward pass, as maskwork computes it."""
    from torch.utils.flop_counter import FlopCounterMode

    job = load_job(None, recipe, {"synthetic_data": True, "global_batch_size": 2, "device": "cpu", **settings})
    batch = {name: field.to("meta") for name, field in job.feed.example(job.feed.shapes[0]).items()}
    with torch.device("meta"):
        method = job._replace(start=None).build_method().to("meta")
    with FlopCounterMode(display=False) as counter:
        method(batch).backward()
    return counter.get_total_flops() / 2e9


def train_and_probe(recipe: str, data: Path, output: Path, **settings: Any) -> tuple[float, float]:
    """A whole run's processor seconds on one thread, with loading and no checks on the way; and its linear probe."""
    torch.set_num_threads(1)
    quiet = {"device": "cpu", "num_workers": 0, "eval_every": 0, "print_freq": 1000}
    started = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the tables
        maskwork.pretrain(recipe, data_path=data, output=output, **quiet, **settings)
    return time.process_time() - started, maskwork.probe(output, data)["linear_top1"]
