"""Turning Ctrl-C and SIGTERM into a request that the trainer answers between two steps."""

from __future__ import annotations

import contextlib
import signal
import threading
import time

_ECHO_SECONDS = 1.0  # a launcher passes on the Ctrl-C that the terminal has already delivered


class Interrupts(contextlib.ExitStack):
    """Until it is left, `signal` is the first one received. Another Ctrl-C stops at once, without saving."""

    def __init__(self) -> None:
        super().__init__()
        self.signal, self._received_at = 0, 0.0
        if threading.current_thread() is threading.main_thread():
            for kind in (signal.SIGINT, signal.SIGTERM):
                self.callback(signal.signal, kind, signal.signal(kind, self._note))

    def _note(self, kind: int, frame: object) -> None:
        if not self.signal:
            self.signal, self._received_at = kind, time.monotonic()
        elif kind == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
