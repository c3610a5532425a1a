"""Errors that are the user's to fix, which the command line shows without a traceback."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator


class UserError(ValueError):
    """A mistake in settings or input. The message names the cause and the cure."""


class RunFailed(RuntimeError):
    """A run that was set up correctly cannot go on. The message says why, and how to continue."""


class CanGoOn(RunFailed):
    """A failure that leaves any checkpoints sound. A command that can resume adds how."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run, after it had saved a checkpoint."""

    def __init__(self, signal: int, summary: dict[str, Any]) -> None:
        super().__init__(f"Stopped at step {summary['steps']}.")
        self.signal, self.summary = signal, summary


class Problems:
    """Collects mistakes, so that one attempt reports them all."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        if message not in self.messages:
            self.messages.append(message)

    @contextlib.contextmanager
    def collect(self) -> Iterator[None]:
        """Record a UserError raised in the block, and carry on after the block."""
        try:
            yield
        except UserError as error:
            self.add(str(error))

    def raise_any(self) -> None:
        if len(self.messages) == 1:
            raise UserError(self.messages[0])
        if self.messages:
            raise UserError(f"{len(self.messages)} problems:\n" + "\n".join(f"  - {m}" for m in self.messages))


class NewerFormat(UserError):
    """A file from a later release: sound, so it must be neither replaced nor passed over as damaged."""
