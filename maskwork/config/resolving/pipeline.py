"""What `--pipeline` means: blocks per device for the encoder, and then for the decoder over the same devices."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

from maskwork.errors import UserError


class Placement(NamedTuple):
    """Where one replica's blocks are. On a single device there is no pipeline."""

    pipeline: tuple[int, ...] = ()
    devices: int = 1
    ipu_pipeline: bool = False  # whether the devices are IPUs that work at the same time

    @property
    def block_devices(self) -> list[int]:
        """The device of each block, counting through the encoder and then the decoder."""
        return [entry % self.devices for entry, blocks in enumerate(self.pipeline) for _ in range(blocks)]

    @property
    def least_accumulation(self) -> int:
        """An IPU pipeline of N stages needs 2N - 1 micro-batches to fill and drain."""
        return 2 * len(list(itertools.groupby(self.block_devices))) - 1 if self.ipu_pipeline else 1


def even_pipeline(depths: Sequence[int], devices: int) -> list[int]:
    """`depths` has the blocks of the encoder and, in pre-training, of the decoder."""
    if devices > depths[0]:
        raise UserError(
            f"{devices} devices cannot share an encoder of {depths[0]} blocks. Use --ipus {depths[0]} or fewer."
        )
    return [depth // devices + (device < depth % devices) for depth in depths for device in range(devices)]


def balanced_pipeline(pipeline: Sequence[int], devices: int, loads: Sequence[int]) -> list[int]:
    """Move one block at a time while that relieves the busiest devices. `loads` has the cost of each block.

    No stage is emptied, so the number of stages stays as it is, and with it the least accumulation.
    """

    def busiest_first(candidate: Sequence[int]) -> list[int]:
        totals = [0] * devices
        for device, load in zip(Placement(tuple(candidate), devices).block_devices, loads):
            totals[device] += load
        return sorted(totals, reverse=True)

    best, entries = list(pipeline), range(len(pipeline))
    while True:
        moves = [
            [blocks - (entry == giver) + (entry == taker) for entry, blocks in enumerate(best)]
            for giver, taker in itertools.permutations(entries, 2)
            if giver // devices == taker // devices and best[giver] > 1
        ]
        better = min([best, *moves], key=busiest_first)
        if better is best:
            return best
        best = better


def check_pipeline(pipeline: Sequence[int], depths: Sequence[int]) -> None:
    devices, odd = divmod(len(pipeline), len(depths))
    laps = [pipeline[lap * devices : (lap + 1) * devices] for lap in range(len(depths))]
    if odd or [sum(lap) for lap in laps] != list(depths):
        parts = " and then ".join(f"the {name}'s {depth}" for name, depth in zip(("encoder", "decoder"), depths))
        fault = f"must share out {parts} blocks" + (" over the same devices" if len(depths) > 1 else "")
        devices = len(pipeline) if sum(pipeline) == depths[0] else devices
    elif not pipeline[0] or not all(map(sum, zip(*laps))):
        fault = "must start on the first device and leave no device without a block"
    else:
        return
    works = even_pipeline(depths, max(1, min(devices, depths[0])))
    given, better = (" ".join(map(str, blocks)) for blocks in (pipeline, works))
    raise UserError(f"pipeline {given} {fault}. --pipeline {better} would work.")
