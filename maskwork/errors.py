"""Errors that are the user's to fix, which the command line shows without a traceback, and notices."""

from __future__ import annotations

import contextlib
import logging
import re
from typing import Any, Callable, Iterator, Sequence


class UserError(ValueError):
    """A mistake in settings or input. The message names the cause and the cure."""


class RunFailed(RuntimeError):
    """A run that was set up correctly cannot go on. The message says why, and how to continue."""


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


def printable(text: str, lines: bool = False) -> str:
    """Users' text with its control codes spelled out. Without `lines`, so are its line breaks."""
    shown = re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda code: ascii(code[0])[1:-1], text)
    return shown if lines else shown.replace("\n", "\\n")


class Notices(logging.Handler):
    """Gives each notice to `show`, as one line."""

    def __init__(self, show: Callable[[str], object]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(printable(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()))


@contextlib.contextmanager
def notices_to(handler: logging.Handler, level: int | None = None) -> Iterator[None]:
    logger = logging.getLogger("maskwork")
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.addHandler(handler)
        logger.setLevel(level or logger.level)
        yield


@contextlib.contextmanager
def notices_off() -> Iterator[None]:
    """For a first look at something whose notices will come when it is used."""
    with notices_to(logging.NullHandler(), logging.ERROR):
        yield


@contextlib.contextmanager
def notices_once() -> Iterator[None]:
    """For work that opens the same thing several times."""
    first: dict[str, logging.LogRecord] = {}

    def is_first(record: logging.LogRecord) -> bool:
        return first.setdefault(record.getMessage(), record) is record

    with contextlib.ExitStack() as stack:
        for handler in logging.getLogger("maskwork").handlers:
            handler.addFilter(is_first)
            stack.callback(handler.removeFilter, is_first)
        yield


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def some(items: Sequence[str], separator: str = ", ") -> str:
    """The first few, for a message."""
    return separator.join(items[:5]) + (f" and {len(items) - 5} more" if len(items) > 5 else "")


def check_version(found: object, supported: int, what: str) -> None:
    """Refuse a stored format that this release does not know. `what` names the file."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise UserError(f"{what} has no valid format version (found {found!r}); it is damaged or is not maskwork's.")
    if found > supported:
        raise NewerFormat(
            f"{what} has format version {found}, and this release reads up to {supported}. Upgrade maskwork to open it."
        )


class NewerFormat(UserError):
    """A file from a later release: sound, so it must be neither replaced nor passed over as damaged."""
