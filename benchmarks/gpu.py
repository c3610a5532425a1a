"""MAE and fine-tuning of ViT-B on one GPU, against transformers and timm, eager and compiled.

    python benchmarks/gpu.py [--photos FOLDER_OF_JPEGS]

Each contestant has a process of its own. It tries batches eagerly, and is compiled at the best, since compiling for
each would take too long. Every step includes AdamW. Whatever has not finished after --minutes is reported as such.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import multiprocessing
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Callable, Iterator

import contestants
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

from maskwork.config.resolving.limits import usable_cores
from maskwork.core.backends import host_device
from maskwork.core.backends.base import Steps
from maskwork.core.backends.pytorch.capabilities import native_precision
from maskwork.core.measure.profiling import matrix_rate
from maskwork.jobs.prepare.prepare_job import load_job

RECIPES = {"MAE": "mae_base", "Fine-tuning": "finetune_base"}
PEERS = {"MAE": "transformers", "Fine-tuning": "timm"}
Loss = Callable[[Tensor, Tensor], Tensor]


class Ours:
    def __init__(self, task: str, options: argparse.Namespace, compiled: bool, batch: int) -> None:
        self._recipe, self._options = RECIPES[task], options
        self._settings = {"device": options.device, "precision": options.precision, "max_steps": 10**6}
        self._settings.update(batch_size=batch, global_batch_size=batch, num_workers=options.workers)
        self._settings.update(compile=compiled, cuda_graphs=compiled and options.graphs, memory_cache=False)
        self._job = load_job(None, self._recipe, {**self._settings, "synthetic_data": True})
        self._backend = self._job.open_backend()

    @property
    def waited(self) -> float:
        return self._backend.wait_seconds

    def steps(self, photos: bool) -> Iterator[Tensor]:
        job, backend = self._job, self._backend
        if photos:
            job = load_job(None, self._recipe, {**self._settings, "data_path": self._options.listed}, cycle=True)
            backend.execution = job.execution
        backend.begin(job.feed, Steps(0, job.feed.steps))
        try:
            while True:
                yield backend.step(job.schedule.at(0.5))
        finally:
            backend.end()


def _transformers() -> tuple[nn.Module, Callable[[nn.Module], Loss], Any]:
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    model = ViTMAEForPreTraining(ViTMAEConfig(norm_pix_loss=True))
    return model, lambda run: lambda pixels, labels: run(pixels).loss, contestants.torchvision_transform()


def _timm() -> tuple[nn.Module, Callable[[nn.Module], Loss], Any]:
    import timm

    model, mix = (
        timm.create_model("vit_base_patch16_224", drop_path_rate=0.1, num_classes=8),
        timm.data.Mixup(0.8, 1.0, num_classes=8),
    )

    def loss(run: nn.Module, pixels: Tensor, labels: Tensor) -> Tensor:
        pixels, targets = mix(pixels, labels)
        return nn.functional.cross_entropy(run(pixels), targets)

    return model, lambda run: lambda *batch: loss(run, *batch), contestants.timm_transform()


class Peer:
    def __init__(self, task: str, options: argparse.Namespace, compiled: bool, batch: int) -> None:
        model, loss_of, self._transform = (_transformers if task == "MAE" else _timm)()
        model.to(options.device).train()
        self._loss = loss_of(torch.compile(model) if compiled else model)
        self._adamw = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.05, fused=True)
        self._options, self._batch, self.waited = options, batch, 0.0

    def steps(self, photos: bool) -> Iterator[Tensor]:
        device, precision = self._options.device, self._options.precision
        scaler = torch.amp.GradScaler(device, enabled=precision == "float16")
        for pixels, labels in self._loaded() if photos else self._resident():
            with torch.autocast(device, getattr(torch, precision), enabled=precision != "float32"):
                loss = self._loss(pixels.to(device, non_blocking=True), labels.to(device, non_blocking=True))
            scaler.scale(loss).backward()
            scaler.step(self._adamw)
            scaler.update()
            self._adamw.zero_grad()
            yield loss.detach()

    def _resident(self) -> Iterator[tuple[Tensor, Tensor]]:
        pixels = torch.randn(self._batch, 3, 224, 224, device=self._options.device)
        return iter(lambda: (pixels, torch.arange(self._batch, device=pixels.device) % 2), None)

    def _loaded(self) -> Iterator[tuple[Tensor, Tensor]]:
        files, options = contestants.Files(self._options.photos, self._transform), self._options
        order, pinned = RandomSampler(files, True, 10**9), options.device == "cuda"
        batches = iter(DataLoader(files, self._batch, sampler=order, num_workers=options.workers, pin_memory=pinned))
        while True:
            started = time.perf_counter()
            batch = next(batches)
            self.waited += time.perf_counter() - started
            yield batch


def _timed(trainer: Ours | Peer, photos: bool, warm_ups: int, seconds: float) -> tuple[float, float]:
    """Steps a second, and the share of the time that the host waited for data."""
    with contextlib.closing(trainer.steps(photos)) as steps:
        for _ in range(warm_ups):
            float(next(steps))
        started, waited, count = time.perf_counter(), trainer.waited, 0
        while not count or time.perf_counter() - started < seconds:
            loss, count = next(steps), count + 1
        float(loss)  # waits for the device
        spent = time.perf_counter() - started
        return count / spent, (trainer.waited - waited) / spent


def _contest(kind: type, task: str, options: argparse.Namespace, batch: int | None, line: Connection) -> None:
    """Compiled if `batch` is given. Otherwise eager, at the best batch."""
    multiprocessing.set_start_method("fork", force=True)  # for the loaders, as in a user's own process
    compiled, rates = batch is not None, {}
    for size in [] if compiled else options.batches:
        try:
            rates[size] = size * _timed(kind(task, options, False, size), False, 2, options.seconds / 5)[0]
        except torch.cuda.OutOfMemoryError:
            break
        finally:
            gc.collect()
    batch = batch or max(rates, key=rates.__getitem__)
    torch.cuda.empty_cache()
    trainer = kind(task, options, compiled, batch)
    found = {"batch": batch, "resident": batch * _timed(trainer, False, 3, options.seconds)[0]}
    if options.photos:  # what the workers made in advance is used up first
        rate, found["wait"] = _timed(trainer, True, 2 * options.workers + 1, options.seconds)
        found["photos"] = batch * rate
    line.send(found)


def _run(kind: type, task: str, options: argparse.Namespace, batch: int | None, deadline: float) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_contest, args=(kind, task, options, batch, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(max(0, deadline - time.monotonic())) else {"missing": "out of time"}
    except EOFError:
        return {"missing": "failed"}
    finally:
        process.kill()
        process.join()


def _table(task: str, found: dict[tuple[str, type, bool], dict[str, Any]], most: float) -> Iterator[str]:
    gigaflop = contestants.gigaflop(RECIPES[task])
    for compiled in (False, True):
        for kind, name in ((Ours, "maskwork"), (Peer, PEERS[task])):
            own, peer = found[task, kind, compiled], found[task, Peer, compiled]
            cells = [task, f"{name}, {'compiled' if compiled else 'eager'}", own.get("missing") or own["batch"]]
            for key in ("resident", "photos"):
                ratio = f" ({own[key] / peer[key]:.2f}x)" if key in own and key in peer and kind is Ours else ""
                cells.append(f"{own[key]:,.1f}{ratio}" if key in own else "")
            cells.append(f"{own['wait']:.0%}" if "wait" in own else "")
            cells.append(f"{own['resident'] * gigaflop * 1e9 / most:.0%}" if kind is Ours and "batch" in own else "")
            yield f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, help="a flat folder of JPEGs; without it only resident batches are used")
    parser.add_argument("--batches", type=int, nargs="+", default=[64, 128, 256, 512], help="even, and rising")
    parser.add_argument("--workers", type=int, default=min(32, usable_cores() - 1))
    parser.add_argument("--seconds", type=float, default=4, help="for each figure")
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--no_graphs", dest="graphs", action="store_false", help="compile without --cuda_graphs")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="a CPU only tries the script out")
    options = parser.parse_args()
    if options.device != host_device() == "cpu":
        parser.error("torch finds no GPU")
    options.precision, deadline = native_precision(options.device), time.monotonic() + 60 * options.minutes
    found: dict[tuple[str, type, bool], dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        options.listed = options.photos and contestants.labelled_list(options.photos, Path(scratch))
        for compiled in (False, True):
            for task in RECIPES:
                for kind in (Ours, Peer):
                    batch = found[task, kind, False].get("batch", options.batches[0]) if compiled else None
                    found[task, kind, compiled] = _run(kind, task, options, batch, deadline)
    most = matrix_rate(options.device, options.precision)
    name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{name}, {options.precision}, torch {torch.__version__}: products alone reach {most / 1e12:.3g} TFLOP/s.\n")
    print("| Work | Trainer | Batch | Images/s, resident | Images/s, JPEGs | Waiting | Of the matrix rate |")
    print("|---" * 7 + "|", *(line for task in RECIPES for line in _table(task, found, most)), sep="\n")


if __name__ == "__main__":
    main()
