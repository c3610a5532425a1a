"""Plain words for the ways in which a sound run dies."""

from __future__ import annotations

import contextlib
import re
from typing import Iterator

from maskwork.errors import CanGoOn, RunFailed

NO_SHARED_MEMORY = (
    "The loader ran out of shared memory in /dev/shm. Lower --num_workers or --batch_size, or enlarge it "
    "(Docker: --shm-size)."
)
_CAUSES = {  # by a pattern in torch's message, whose first line goes in the braces
    "(?s)DataLoader worker.*(killed by signal|exited unexpectedly)": (
        "A loader worker died ({}). If memory or /dev/shm ran out, lower --num_workers."
    ),
    "allocate shared memory|</torch_": NO_SHARED_MEMORY,
    "gloo/|Connection (closed|reset) by peer|ncclRemoteError|remote process exited|collective operation timeout|"
    "NCCL communicator was aborted": "Another process of this run died or stopped answering ({}).",
}


class OutOfMemory(RunFailed):
    def __init__(self, cause: str, cure: str = "Lower --batch_size, which leaves the result as it is.") -> None:
        super().__init__(f"Memory ran out ({cause}). {cure}")
        self.cause = cause


def is_out_of_memory(error: Exception) -> bool:
    return "out of memory" in str(error) or "can't allocate memory" in str(error)


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    """torch reports a dead worker or rank as a bare RuntimeError, from wherever the trainer happened to be."""
    try:
        yield
    except (RunFailed, NotImplementedError):
        raise
    except RuntimeError as error:
        text = str(error)
        first_line = text.strip().splitlines()[0] if text.strip() else ""
        for pattern, cause in _CAUSES.items():
            if re.search(pattern, text):
                raise CanGoOn(cause.format(first_line)) from None
        if is_out_of_memory(error):
            raise OutOfMemory(first_line) from None
        if "NCCL" in text:  # whose own cause comes last
            cause = " ".join(text.split())
            raise RunFailed(f"The GPUs could not communicate ({cause}). Set NCCL_DEBUG=INFO to see more.") from None
        raise
