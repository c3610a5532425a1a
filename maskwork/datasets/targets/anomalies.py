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
    """A training split without labels is all good, even where it is joined to one that has some."""

    implied = "(no labels)"

    @classmethod
    def read(cls, cells: LabelCells) -> GoodOrNot:
        is_train, are_all_good = (cells.splits == TRAIN) & (not cells.known), _ALL in (cells.layout.good_label or ())
        try:
            found = Classes.read(cells)
        except NoLabels as error:
            if not is_train.any() or (str(error) != HOW_TO_LABEL and not are_all_good):
                raise
            found = Classes.none(len(is_train))
        is_implied = np.array([*(name == cls.implied for name in found.names), False])[found.numbers]
        if not are_all_good and (cells.had_answers or found.labelled()[is_train].any()):
            is_train &= is_implied
        found.numbers[is_train | is_implied] = -1
        good = _good_names(found.names_in_use(), cells, bool(is_train.any()))
        numbers = np.array([*(name not in good for name in found.names), -1], np.int32)[found.numbers]
        return cls(list(NAMES), np.where(is_train, np.int32(0), numbers))

    def names_in_use(self) -> list[str]:
        return self.names

    def with_names(self, names: Sequence[str]) -> GoodOrNot:
        return self

    def check_learnable(self, origin: str) -> None:
        if self.sizes()[0] < 2:
            raise UserError(f"{origin} has fewer than two good samples to train on. Add more, ideally 20 or more.")


def _good_names(names: Sequence[str], cells: LabelCells, has_good: bool) -> list[str]:
    """`has_good` says that some samples are good without one of those labels."""
    given = [name.casefold() for name in cells.layout.good_label or () if name != _ALL]
    folded = [name.casefold() for name in names]
    wanted = given or [name for name in _USUALLY_GOOD if name in folded][:1]
    good = [name for name in names if name.casefold() in wanted]
    listed = abbreviate(list(map(repr, names)))
    if not cells.known and (missing := [name for name in given if name not in folded + [NAMES[0]] * has_good]):
        raise UserError(
            f"--good_label names {missing[0]!r}, and the labels of {cells.origin} are {listed or 'missing'}."
        )
    if names and not wanted:
        flag = "--good_label" + f" {_ALL}" * (has_good and bool(cells.layout.good_label))
        cure = f"If none is good, give {flag} good" if cells.known or has_good else f"Or if all are, give {flag} all"
        raise UserError(f"The labels of {cells.origin} are {listed}. Name those of good samples after {flag}. {cure}.")
    if others := [repr(name) for name in names if name not in good]:
        log.info("Taken for anomalies: %s.", abbreviate(others))
    return good
