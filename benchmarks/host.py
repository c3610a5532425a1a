"""What the host costs a fast device, measured without one: the time for a micro-batch, and a checkpoint's hold-up.

    python benchmarks/host.py [--against OTHER_CHECKOUT]

The micro-batch is one 16 px image through mae_base's blocks at a width of 16, which leaves almost no arithmetic.
The peer is eager maskwork: the other checkout's, which needs its own benchmarks folder, or else this one's.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from turns import Work, spread, take_turns

HERE = Path(__file__).resolve().parents[1]
NARROW = {"embed_dim": 16, "num_heads": 2, "decoder_embed_dim": 16, "decoder_num_heads": 2, "patch_size": 4}
LAYOUT = {"input_size": 16, "batch_size": 1, "global_batch_size": 64, "attention": "fused", "precision": "bfloat16"}


def _use(checkout: Path) -> None:
    sys.path[:0] = [str(checkout / "benchmarks"), str(checkout)]


def micro_batches(checkout: Path, compiled: bool) -> Work:
    _use(checkout)
    import contestants

    return contestants.our_step("mae_base", {**NARROW, **LAYOUT, "device": "cpu", "compile": compiled})


def hold_ups(checkout: Path) -> list[float]:
    """Seconds in which the training loop stands still for mae_base's first checkpoint, and for its second.

    Sleeping in short naps stands in for launching a device's work, so time without the interpreter counts too.
    """
    _use(checkout)
    import torch

    import maskwork

    name = "maskwork.core.run.trainer" if (checkout / "maskwork/core/run").is_dir() else "maskwork.core.trainer"
    trainer, late = importlib.import_module(name).Trainer, []
    advance = trainer._advance

    def nap(rates: object) -> torch.Tensor:
        for _ in range(500):
            time.sleep(0.002)
        return torch.ones(1)

    def timed(self: object, *arguments: object) -> int:
        if self.progress.step:  # the first step is real, and makes the optimiser's state
            self.backend.step = nap
        started = time.perf_counter()
        signal = advance(self, *arguments)
        late.append(time.perf_counter() - started)
        return signal

    trainer._advance = timed
    settings = {"generated_data": True, "global_batch_size": 1, "device": "cpu", "num_workers": 0, "eval_every": 0}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        maskwork.pretrain("mae_base", output=scratch, max_steps=29, checkpoint_steps=10, **settings)
    return [sum(late[at : at + 9]) - 9 * statistics.median(late[1:9]) for at in (9, 19)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, default=HERE)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    peer = options.against.resolve()
    sides = {"peer": (peer, False), "eager": (HERE, False), "compiled": (HERE, True)}
    found = take_turns(
        {name: partial(micro_batches, *side) for name, side in sides.items()}, options.rounds, 2, 0.1, True
    )
    print("| Work | maskwork | Peer | Ratio |\n|---|---|---|---|")

    def row(title: str, ours: list[float], theirs: list[float]) -> None:
        ratios = [a / b for a, b in zip(ours, theirs)]
        print(f"| {title} | {spread(ours)} | {spread(theirs)} | {spread(ratios, '.3f')} |", flush=True)

    for name in ("eager", "compiled"):
        row(f"A micro-batch, {name} (ms)", *([1e3 / rate for rate in found[side].rates] for side in (name, "peer")))
    seconds = []
    for checkout in [HERE, peer] * options.rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds.append(pool.submit(hold_ups, checkout).result())
    for title, each in zip(("The first", "A later"), zip(*seconds)):
        row(f"{title} checkpoint's hold-up (s)", list(each[::2]), list(each[1::2]))


if __name__ == "__main__":
    main()
