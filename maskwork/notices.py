"""Where the notices of the logger `maskwork` go."""

from __future__ import annotations

import contextlib
import logging
from typing import Callable, Iterator

from maskwork.wording import printable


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
