"""Good samples, and any others."""

from __future__ import annotations

import logging
from typing import Sequence

import numpy as np

from maskwork.datasets.sources.split_names import TRAIN
from maskwork.datasets.targets.cells import HOW_TO_LABEL, LabelCells, NoLabels
from maskwork.datasets.targets.classes import Classes
from maskwork.errors import UserError
from maskwork.wording import abbreviate

log = logging.getLogger(__name__)

NAMES = ("good", "anomaly")
_USUALLY_GOOD = ("good", "normal", "ok")  # the first of these that occurs, since ok may be a grade below good
_ALL = "all"


class GoodOrNot(Classes):
    """A training split without labels is all good."""

    @classmethod
    def read(cls, cells: LabelCells) -> GoodOrNot:
        is_train = (cells.splits == TRAIN) & (not cells.known)
        try:
            found = Classes.read(cells)
        except NoLabels as error:
            if not is_train.any() or (str(error) != HOW_TO_LABEL and cells.layout.good_label != [_ALL]):
                raise
            found = Classes.none(len(is_train))
        if cells.layout.good_label == [_ALL] or not found.labelled()[is_train].any():
            found.numbers[is_train] = -1
        else:
            is_train[:] = False
        good = _good_names(found.names_in_use(), cells)
        numbers = np.array([*(name not in good for name in found.names), -1], np.int32)[found.numbers]
        return cls(list(NAMES), np.where(is_train, np.int32(0), numbers))

    def names_in_use(self) -> list[str]:
        return self.names

    def with_names(self, names: Sequence[str]) -> GoodOrNot:
        return self

    def check_learnable(self, origin: str) -> None:
        if self.sizes()[0] < 2:
            raise UserError(f"{origin} has fewer than two good samples to train on. Add more, ideally 20 or more.")


def _good_names(names: Sequence[str], cells: LabelCells) -> list[str]:
    given = [name.casefold() for name in cells.layout.good_label or () if name != _ALL]
    folded = [name.casefold() for name in names]
    wanted = given or [name for name in _USUALLY_GOOD if name in folded][:1]
    good = [name for name in names if name.casefold() in wanted]
    listed = abbreviate(list(map(repr, names)))
    if not cells.known and (missing := [name for name in given if name not in folded]):
        raise UserError(
            f"--good_label names {missing[0]!r}, and the labels of {cells.origin} are {listed or 'missing'}."
        )
    if names and not wanted:
        cure = "If none is good, give --good_label good" if cells.known else "Or if all are, give --good_label all"
        raise UserError(
            f"The labels of {cells.origin} are {listed}. Name those of good samples with --good_label. {cure}."
        )
    if others := [repr(name) for name in names if name not in good]:
        log.info("Taken for anomalies: %s.", abbreviate(others))
    return good
