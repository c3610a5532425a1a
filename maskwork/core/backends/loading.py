"""Host loaders. Tickets say what to load, the collate function loads it, and workers only share that work out."""

from __future__ import annotations

import signal
from typing import Any, Callable, Generator, Iterable, Sequence

import torch
from torch.utils.data import DataLoader, Dataset

from maskwork.core.backends.allocator import keep_freed_memory
from maskwork.core.methods.base import Tensors

_GRACE_SECONDS = 300


class Tickets(Dataset):
    """A data set whose items are their own keys."""

    def __getitem__(self, ticket: Any) -> Any:
        return ticket


def outlive_interrupts(worker: int) -> None:
    """Ctrl-C and SIGTERM reach workers too, and they must live until the trainer has finished its step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))


def load_batches(
    tickets: Iterable[list[Any]], collate: Callable[[Sequence[Any]], Tensors], workers: int, pinned: bool = False
) -> Generator[Tensors, None, None]:
    """One batch for each list of tickets, in order. Close the generator to stop the workers."""
    keep_freed_memory()
    loader = DataLoader(
        Tickets(),
        batch_sampler=tickets,
        collate_fn=collate,
        num_workers=workers,
        pin_memory=pinned,
        worker_init_fn=outlive_interrupts,
        generator=torch.Generator(),  # or the loader would draw a seed from the global one
    )
    batches = iter(loader)
    try:
        yield from batches
    finally:
        # A traceback may keep the iterator alive, and at exit Python would wait for workers that outlive its SIGTERM.
        getattr(batches, "_shutdown_workers", lambda: None)()
