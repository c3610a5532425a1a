"""MVTec's layout: `train/good`, `test/good` and `test/DEFECT`, with the defects' masks in `ground_truth/DEFECT`."""

from __future__ import annotations

from typing import Callable

import numpy as np

from maskwork.datasets.sources.containers.listing import Listing, Place


def in_ground_truth(listing: Listing) -> np.ndarray:
    """For each row. Published data has masks there whatever is learned from it."""
    return _rows(listing, lambda inner: inner[0] == "ground_truth")


def are_good(listing: Listing) -> np.ndarray:
    return _rows(listing, lambda inner: inner in (("train", "good"), ("validation", "good"), ("test", "good")))


def _rows(listing: Listing, chosen: Callable[[Place], bool]) -> np.ndarray:
    """`chosen` gets a row's folders below one that has this layout."""
    tops = {place[:-2] for place in listing.places if place[-2:] == ("train", "good")}
    if not tops:
        return np.zeros(len(listing), bool)
    inner = ([place[at:] for at in range(len(place)) if place[:at] in tops] for place in listing.places)
    return np.array([any(map(chosen, own)) for own in inner])[listing.place_of]
