"""How the global batch is split into micro-batches."""

from __future__ import annotations

import logging
import math
from typing import NamedTuple, Sequence

from maskwork.config.schema.tasks import TrainConfig
from maskwork.config.schema.training import SamplerSettings
from maskwork.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_BATCH = 64


class BatchLayout(NamedTuple):
    size: int  # of a micro-batch, at the base shape
    accumulation: int = 1
    replicas: int = 1
    steps_per_call: int = 1  # of the device

    @property
    def micro_batches(self) -> int:
        """In one step, over all replicas."""
        return self.accumulation * self.replicas

    @property
    def total(self) -> int:
        return self.size * self.micro_batches


def resolve_batch(config: TrainConfig, replicas: int, least: int, on_ipu: bool) -> BatchLayout:
    """`least` is the accumulation that the pipeline needs."""
    micro, accumulation, total = config.micro_batch, config.gradient_accumulation_count, config.global_batch_size
    if total is None or (micro and accumulation):
        # One process that stands in for several replicas keeps their global batch, and so their result.
        counted = replicas if on_ipu else config.replica or replicas
        micro = micro or DEFAULT_BATCH
        product = micro * (accumulation or least) * counted
        if total not in (None, product):
            log.info("The global batch is %d, not %d, because gradient_accumulation_count is given.", product, total)
        total, accumulation = product, None
    count = _accumulation(total, replicas, micro, accumulation, least)
    return BatchLayout(total // (replicas * count), count, replicas, config.device_iterations if on_ipu else 1)


def _accumulation(total: int, replicas: int, micro: int | None, given: int | None, least: int) -> int:
    share, odd = divmod(total, replicas)
    unit = replicas * (micro or given or 1)
    larger = f"--global_batch_size {max(math.ceil(total / unit), 1 if given else least) * unit}"
    if odd:
        raise UserError(f"A global batch of {total} cannot be shared by {replicas} replicas. {larger} can.")
    counts = divisors(share)
    if micro and share % micro:
        sizes = [size for size in counts if share // size >= least]
        raise UserError(
            f"batch_size {micro} does not divide the {share} samples that a replica has of a global batch of {total}. "
            f"Use {f'--batch_size {_closest(sizes, micro)}, or ' if sizes else ''}{larger}."
        )
    if given and share % given:
        raise UserError(
            f"gradient_accumulation_count {given} does not divide the {share} samples that a replica has of a global "
            f"batch of {total}. Use {_closest([n for n in counts if n >= least] or counts, given)}."
        )
    count = given or (share // micro if micro else next((n for n in counts if n >= least), share))
    if count < least:
        raise UserError(
            f"A pipeline of {(least + 1) // 2} stages needs at least {least} micro-batches a step, and has {count}. "
            f"Use --batch_size {share // count} --gradient_accumulation_count {least}, or more."
        )
    return count


def flags_for_batch(config: TrainConfig, replicas: int, least: int, on_ipu: bool, most: int) -> str:
    """What to add to the command for a global batch of at most so many."""
    replicas = replicas if on_ipu else config.replica or replicas
    if replicas * least > most:
        return "--replica 1 --pipeline none --global_batch_size 1 --batch_size 1 --gradient_accumulation_count 1"
    if replicas == least == 1 and not (config.micro_batch or config.gradient_accumulation_count):
        return f"--global_batch_size {most}"
    size = min(config.micro_batch or most, most // (replicas * least))
    count = most // (replicas * size)
    return f"--global_batch_size {size * count * replicas} --batch_size {size} --gradient_accumulation_count {count}"


def check_shapes(layout: BatchLayout, settings: SamplerSettings, batches: Sequence[int]) -> None:
    """`batches` has the global batch of every shape."""
    pieces, multiple = layout.micro_batches, settings.batch_multiple
    if any(batch % pieces for batch in batches):
        raise UserError(
            f"The global batches {sorted(set(batches))} cannot all be split into {pieces} micro-batches. Use "
            f"--batch_multiple {pieces * multiple // math.gcd(pieces, multiple)}, or a split whose replicas times "
            f"accumulation divide {multiple}."
        )
    if len(batches) > 1 and (short := -settings.shape_steps % layout.steps_per_call):
        works = settings.shape_steps + short
        raise UserError(f"One call of an IPU has one shape and device_iterations steps. Use --shape_steps {works}.")


def check_sets(layout: BatchLayout, batches: Sequence[int], together: int, least: int) -> None:
    """So many samples must stay `together`. `least` is the accumulation that the pipeline needs."""
    if any(batch // layout.micro_batches % together for batch in batches):
        count = max(least, layout.total // (together * layout.replicas))
        unit = together * count * layout.replicas
        cure = f"--batch_size {together} --gradient_accumulation_count {count}"
        raise UserError(
            f"The loss compares samples in sets of {together}, so each micro-batch must hold whole sets. Use {cure}"
            f"{f' --batch_multiple {unit}' * (len(set(batches)) > 1)}, or a --set_size that divides "
            f"the micro-batch of {layout.size}."
        )


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _closest(values: Sequence[int], wanted: int) -> str:
    return " or ".join(str(n) for n in sorted(sorted(values, key=lambda n: abs(n - wanted))[:2]))
