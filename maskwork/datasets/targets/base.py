"""What every kind of target offers to the code that splits and loads the data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Callable, Sequence, TypeVar

import numpy as np

from maskwork.datasets.targets.cells import LabelCells
from maskwork.wording import abbreviate

_T = TypeVar("_T", bound="Targets")
_L = TypeVar("_L", bound="Labels")


class Targets(ABC):
    """The labels of some samples. They are picklable, and hold no Python object per sample."""

    names: list[str]  # one for each of the model's outputs
    implied = ""  # the cell that a training split without labels gets, where it is joined to other data

    @classmethod
    @abstractmethod
    def read(cls: type[_T], cells: LabelCells) -> _T:
        """Raises NoLabels where there are none, and UserError where they could be misread."""

    @abstractmethod
    def labelled(self) -> np.ndarray:
        """For each sample, whether it has a label."""

    @abstractmethod
    def take(self: _T, rows: np.ndarray) -> _T: ...

    @abstractmethod
    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """The fields of a training batch that the loss reads."""

    @abstractmethod
    def text(self, index: int) -> str:
        """A sample's label, as the user would write it."""

    @abstractmethod
    def identity(self) -> np.ndarray:
        """For fingerprints."""

    @abstractmethod
    def strata(self, share: float) -> np.ndarray:
        """A number for each sample. The `share` is held out of each stratum."""

    @abstractmethod
    def describe(self) -> str:
        """A sentence for the log."""

    def arrays(self) -> dict[str, np.ndarray]:
        """For a run's manifest. With none, the labels are read from the data each time."""
        return {}

    @classmethod
    def from_arrays(cls: type[_T], names: list[str], arrays: dict[str, np.ndarray]) -> _T:
        return cls(names, **arrays)  # type: ignore[call-arg]

    def names_in_use(self) -> list[str]:
        """Those of `names` that a model trained on these samples would have."""
        return self.names

    @abstractmethod
    def with_names(self: _T, names: Sequence[str]) -> _T:
        """Matched by name to a model's outputs."""

    def how_to_ignore(self, names: Sequence[str]) -> str:
        """A sentence for an error, if a flag leaves out those labels."""
        return ""

    def names_beyond(self, names: Sequence[str]) -> list[str]:
        """Those in use that a model with these outputs has no place for."""
        known = set(names)
        return [name for name in self.names_in_use() if name not in known]

    def check_learnable(self, origin: str) -> None:  # noqa: B027 - most kinds have nothing to check
        """Raises UserError if no model can be trained on these."""

    def with_repeats(self: _T, firsts: np.ndarray, where: Callable[[int], str]) -> tuple[_T, bool]:
        """For rows that name one file: `firsts` has each row's first such row. Also says if they were merged in it."""
        return self, False


@dataclass
class Labels(Targets):
    """A sample has one number, which stands for a class or for a set of them."""

    names: list[str]
    numbers: np.ndarray  # -1 for no label

    @abstractmethod
    def sizes(self) -> np.ndarray:
        """How many samples have each class."""

    def labelled(self) -> np.ndarray:
        return self.numbers >= 0

    def take(self: _L, rows: np.ndarray) -> _L:
        return replace(self, numbers=self.numbers[rows])

    def describe(self) -> str:
        named = [f"{name!r} ({size:,})" for name, size in zip(self.names, self.sizes().tolist())]
        return f"Classes: {abbreviate(named)}." if named else "No classes."

    def names_in_use(self) -> list[str]:
        return [self.names[number] for number in np.flatnonzero(self.sizes()).tolist()]
