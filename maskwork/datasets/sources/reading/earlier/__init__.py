"""How earlier releases read labels and splits, mistakes included. Nothing here may change what it gives.

Their runs stored only a fingerprint of the training samples, so this is the one way to resume such a run, and to
learn what it held out. `tests/fixtures/readings.json` has what those releases gave.
"""

from __future__ import annotations

from typing import Any

from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.earlier import first, second


def read_catalog(data: Any, how: Reading, labelled: bool) -> Catalog:
    return first.read_catalog(data, how) if how.reader == 1 else second.read_catalog(data, how, labelled)
