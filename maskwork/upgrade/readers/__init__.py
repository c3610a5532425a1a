"""How the releases of formats 1 and 2 read labels and splits, mistakes included. Nothing here may change what it gives.

Their runs have no manifest, only a fingerprint of the training samples. So this is the one way to resume such a run,
and to learn what it held out. `tests/fixtures/readings.json` has what those releases gave.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.splitting.division import Division, as_split, divide
from maskwork.datasets.sources.splitting.manifest import Manifest
from maskwork.errors import UserError
from maskwork.notices import notices_off
from maskwork.upgrade.readers import first, second

_PATH_COLUMNS = 8  # that are tried in a list


def recovered(
    data: Any, how: Reading, share: float | None, fingerprint: str | None, manifest: Manifest | None = None
) -> Division | None:
    """The division that gives a run's training samples, by any release's rules. Pre-training has no `share`."""
    for way in _ways(data, how, share, manifest):
        with contextlib.suppress(UserError), notices_off():
            if (division := way()).splits().train.fingerprint == fingerprint:
                return division
    return None


def _ways(data: Any, how: Reading, share: float | None, manifest: Manifest | None) -> Iterator[Callable[[], Division]]:
    def earlier(read: Callable[[Any, Reading, bool], Catalog], how: Reading) -> Division:
        return as_split(read(data, how, share is not None), share)

    yield lambda: divide(data, how, labelled=bool(share), validation_share=share or 0, manifest=manifest)
    how = how._replace(as_written=True)
    yield lambda: divide(data, how, labelled=bool(share), validation_share=share or 0, manifest=manifest)
    yield functools.partial(earlier, second.read_catalog, how)
    yield functools.partial(earlier, first.read_catalog, how)
    for column in range(_PATH_COLUMNS) if first.is_list(data) else ():  # it took the first that named files
        layout = how.layout.replace(path_column=str(column + 1))
        yield functools.partial(earlier, first.read_catalog, how._replace(layout=layout))
