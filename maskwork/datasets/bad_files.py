"""The count of unreadable files. Workers flag them with an integer, and the main process finds out why."""

from __future__ import annotations

import logging
from typing import Iterable

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.sources.base import Source
from maskwork.errors import UserError

log = logging.getLogger(__name__)


class BadFiles:
    """Names each bad file once, and stops the work when there are too many. A single one never stops it."""

    def __init__(self, source: Source, max_share: float, outcome: str | None) -> None:
        """`outcome` says what becomes of a bad file. Without one, the files are counted but not named."""
        self._source, self.max_share, self._outcome = source, max_share, outcome
        self.indices: set[int] = set()
        self.total = len(source)  # that the share is taken of

    def add(self, indices: Iterable[int]) -> None:
        """-1 stands for none, as in a batch's field `bad`."""
        for index in sorted(set(indices) - self.indices - {-1}):
            self.indices.add(index)
            if self._outcome:
                log.warning("%s %s", self._reason(index), self._outcome)
        count, total = len(self.indices), self.total
        if count == total:
            raise UserError(f"None of the files can be read. {self._reason(min(self.indices))}")
        if count > max(self.max_share * total, self.max_share > 0):
            raise UserError(
                f"{count} of {total} files cannot be read, such as {self.names()[0]}. That is more than max_bad_share "
                f"({self.max_share:g}) allows. Repair them or raise --max_bad_share; removing them takes a new run."
            )

    def names(self) -> list[str]:
        return [self._source.name(index) for index in sorted(self.indices)]

    def _reason(self, index: int) -> str:
        try:
            item = self._source.open(index)
            box = Box(0, 0, item.height, item.width)
            if hasattr(item, "frame_count"):
                item.crop([0, item.frame_count - 1], box, (8, 8))  # type: ignore[arg-type]
            else:
                item.crop(box, (8, 8))
        except BadFile as error:
            return str(error)
        return f"{self._source.name(index)} could not be read."
