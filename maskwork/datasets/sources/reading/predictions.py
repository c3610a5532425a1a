"""Labels that `predict` wrote. A model agrees with its own answers, so they are no evidence, and count as no label.

Nor can they be only learned from: they pass on the labels that their model learned, which a fold holds out.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np

from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.targets.columns import Column, as_number
from maskwork.wording import pluralise

UNREADABLE = "(unreadable)"  # what `predict` writes in place of an answer
_UNFAMILIAR, _PROBABILITY = "unfamiliar", "probability"


def without_predictions(listing: Listing, label_column: str | None) -> tuple[Listing, str]:
    """With no cells for the answers in those rows. Also says so, if there are any."""
    marks = _marks_in(listing.columns)
    named = (label_column or "").casefold().split(",")
    answers = [one for one in listing.columns if marks and one.origin == "table" and one.number < marks[0].number]
    answers = [one for one in answers if one.heading == "label"] or answers
    if not answers or (label_column and not any({c.heading.casefold(), str(c.number)} & {*named} for c in answers)):
        return listing, ""
    is_predicted = np.any([one.per_row(list(map(bool, one.values)), False) for one in marks], axis=0)
    if not (count := int(is_predicted.sum())):
        return listing, ""
    is_predicted |= answers[0].per_row([cell == UNREADABLE for cell in answers[0].values], False)

    def emptied(column: Column) -> Column:
        return replace(column, codes=np.where(is_predicted, -1, column.codes)).take(np.arange(len(listing)))

    return replace(listing, columns=[emptied(one) if one in answers else one for one in listing.columns]), (
        f"Not used, since they are a model's predictions and would raise the score: the labels of "
        f"{pluralise(count, 'row')}. In each row that a person has checked, empty the cell of "
        f"{' and '.join(one.name for one in marks)}. `maskwork select` chooses images to label."
    )


def _marks_in(columns: Sequence[Column]) -> list[Column]:
    """The columns that only `predict` fills. Beside a column `predicted`, they speak of that one."""
    headed = {column.heading: column for column in columns if column.origin == "table"}
    if "predicted" in headed:
        return []
    marks = [headed[_UNFAMILIAR]] if _UNFAMILIAR in headed else []
    if label := headed.get("label"):  # rows that were pasted below other labels have no heading of their own
        pasted = next((one for one in columns if one.number == label.number + 1 and not one.heading), None)
        marks = [*filter(_has_probabilities, filter(None, [headed.get(_PROBABILITY, pasted)])), *marks]
    return marks


def _has_probabilities(column: Column) -> bool:
    numbers = [as_number(cell[:-1].strip() + "e-2" if cell.endswith("%") else cell) for cell in column.values]
    return any(numbers) and all(0 <= number <= 1 for number in filter(None, numbers))
