"""Turning Ctrl-C and SIGTERM into a request that the trainer answers between two steps."""

from __future__ import annotations

import signal
import threading
import time
from typing import Any

_ECHO_SECONDS = 1.0  # a launcher passes on the Ctrl-C that the terminal has already delivered


class Interrupts:
    """While it is entered, `signal` is the first one received. Another Ctrl-C stops at once, without saving."""

    def __init__(self) -> None:
        self.signal = 0
        self._received_at = 0.0
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            self._previous = {kind: signal.signal(kind, self._note) for kind in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: object) -> None:
        for kind, handler in self._previous.items():
            signal.signal(kind, handler)

    def _note(self, kind: int, frame: object) -> None:
        if not self.signal:
            self.signal, self._received_at = kind, time.monotonic()
        elif kind == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
