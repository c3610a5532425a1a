"""The searches that links rest on, against plain references."""

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, ward
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from maskwork.datasets.sources.links import neighbours
from maskwork.datasets.sources.links.sets import joined, sets_of
from maskwork.datasets.sources.links.thumbnails import SIDE, copies_among


@pytest.mark.parametrize("seed", range(5))
def test_sets_are_the_connected_components(seed):
    pairs = np.random.default_rng(seed).integers(300, size=(2, 170))
    expected = connected_components(coo_matrix((np.ones(170), tuple(pairs)), (300, 300)), directed=False)[1]
    np.testing.assert_array_equal(joined(np.arange(300), pairs), sets_of(expected, 300))


def test_the_nearest_are_those_of_a_full_search():
    vectors = np.random.default_rng(0).normal(5, 1, (200, 16)).astype("f4")
    expected = np.sort(cdist(vectors, vectors))[:, 1 : 1 + neighbours.NEIGHBOURS]
    np.testing.assert_allclose(neighbours.nearest(vectors)[1], expected, rtol=1e-4)


@pytest.mark.parametrize("at_once", [2048, 250])
def test_planted_copies_are_found_and_nothing_else(at_once, monkeypatch):
    monkeypatch.setattr(neighbours, "_AT_ONCE", at_once)
    vectors = np.random.default_rng(0).normal(size=(900, 64)).astype("f4")
    vectors[800:840] = vectors[:40] + 0.05 * vectors[800:840]
    assert neighbours.close_pairs(*neighbours.nearest(vectors), 0.42).T.tolist() == [[n, 800 + n] for n in range(40)]


@pytest.mark.parametrize("dimensions", [2, 4, 8, 32])
def test_independent_samples_are_seldom_linked_however_few_ways_they_vary_in(dimensions):
    vectors = np.random.default_rng(0).normal(size=(1000, dimensions)).astype("f4")
    assert neighbours.close_pairs(*neighbours.nearest(vectors), 0.75).shape[1] <= 10


def test_the_clusters_are_wards():
    vectors = np.random.default_rng(0).normal(size=(120, 8)).astype("f4")
    expected = sets_of(fcluster(ward(vectors), 20, "maxclust"), 120)
    np.testing.assert_array_equal(neighbours.clusters(vectors, np.arange(120), 6), expected)


def test_a_copy_is_known_in_every_pose():
    images = np.random.default_rng(0).integers(0, 250, (100, SIDE, SIDE), np.uint8)
    poses = [np.rot90(images[n] if n < 4 else images[n].T, n) + 3 for n in range(8)]
    assert sorted(map(sorted, copies_among(np.vstack([images, poses]).reshape(108, -1)).T.tolist())) == [
        [n, 100 + n] for n in range(8)
    ]


@pytest.mark.parametrize("dimensions", [1, 3, 30])
def test_families_are_crowded_and_a_continuum_is_not(dimensions):
    vectors, own = np.random.default_rng(0).normal(size=(2, 200, dimensions)).astype("f4")
    families = vectors[np.arange(200) // 4] + 0.3 ** (6 / dimensions**0.5) * own
    assert [neighbours.are_crowded(neighbours.nearest(one)[1]) for one in (vectors, families)] == [False, True]
