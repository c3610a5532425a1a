"""Host loaders. Tickets say what to load, the collate function loads it, and workers only share that work out."""

from __future__ import annotations

import errno
import functools
import multiprocessing
import os
import signal
import threading
from typing import Any, Callable, Generator, Iterable, Sequence

import torch
from torch.utils.data import DataLoader, Dataset

from maskwork.core.backends.allocator import keep_freed_memory
from maskwork.core.methods.base import Tensors
from maskwork.core.run.failures import NO_SHARED_MEMORY
from maskwork.errors import RunFailed

_GRACE_SECONDS = 300
_SMALL_BYTES = 2**17


class KeysAsItems(Dataset):
    def __getitem__(self, ticket: Any) -> Any:
        return ticket


def outlive_interrupts(worker: int) -> None:
    """Ctrl-C and SIGTERM reach workers too, and they must live until the trainer has finished its step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
    threading.Thread(target=_end_with_the_trainer, daemon=True).start()


def _end_with_the_trainer() -> None:
    """torch watches a worker's parent process, but under a fork server that is the server, which outlives a kill."""
    if trainer := multiprocessing.parent_process():
        trainer.join()
        os._exit(1)


def _with_small_fields_as_arrays(collate: Callable[[Sequence[Any]], Tensors], tickets: Sequence[Any]) -> dict[str, Any]:
    """A worker sends each tensor in shared memory of its own, which for a small one costs more than a copy does."""
    batch = collate(tickets)
    return {name: field.numpy() if field.numpy().nbytes < _SMALL_BYTES else field for name, field in batch.items()}


def load_batches(
    tickets: Iterable[list[Any]], collate: Callable[[Sequence[Any]], Tensors], workers: int, pinned: bool = False
) -> Generator[Tensors, None, None]:
    """One batch for each list of tickets, in order. Close the generator to stop the workers."""
    keep_freed_memory()
    loader = DataLoader(
        KeysAsItems(),
        batch_sampler=tickets,
        collate_fn=functools.partial(_with_small_fields_as_arrays, collate),
        num_workers=workers,
        pin_memory=pinned,
        worker_init_fn=outlive_interrupts,
        generator=torch.Generator(),  # or the loader would draw a seed from the global one
    )
    try:
        batches = iter(loader)
    except OSError as error:  # the workers' locks are files there
        if error.errno != errno.ENOSPC:
            raise
        raise RunFailed(f"{NO_SHARED_MEMORY} --num_workers 0 needs none.") from None
    try:
        for batch in batches:
            tensors = {name: torch.as_tensor(field) for name, field in batch.items()}
            # The loader pins only what came as a tensor, and a copy from pageable memory waits for the device.
            yield {name: tensor.pin_memory() for name, tensor in tensors.items()} if pinned else tensors
    finally:
        # A traceback may keep the iterator alive, and at exit Python would wait for workers that outlive its SIGTERM.
        if workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]
