"""The neighbor search against brute force, and the local outlier factor against scikit-learn."""

import naive
import numpy as np
import pytest
from kernel_inputs import DISTRIBUTIONS, WORKERS, make_train_and_queries
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neighbors import LocalOutlierFactor

from openset_oracle.kernels.neighbors.lof import compute_local_densities, compute_local_outlier_factor
from openset_oracle.kernels.neighbors.search import NeighborIndex


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("row_count", "width", "k"),
    [(2, 1, 1), (7, 3, 6), (70, 200, 5), (450, 75, 20), (700, 41, 20), (450, 41, 130)],
)
def test_neighbors_match_brute_force(distribution, row_count, width, k):
    reference, queries = make_train_and_queries(distribution, row_count, 70, width, seed=row_count)
    index = NeighborIndex(reference, WORKERS)
    for neighbors, query_rows, exclude_self in [
        (index.query(queries, k, WORKERS), queries, False),
        (index.query_self(k, WORKERS), reference, True),
    ]:
        expected_rows, expected_distances = naive.query_neighbors(reference, query_rows, k, exclude_self)
        assert_allclose(neighbors.distances, expected_distances, rtol=2e-6)
        row_distances = np.linalg.norm(reference[neighbors.indices] - query_rows[:, None], axis=2)
        assert_allclose(row_distances, expected_distances, rtol=2e-6)
        if distribution == "ties":
            assert_array_equal(neighbors.indices, expected_rows)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e14])
def test_quantization_prunes_no_neighbor(scale):
    """Distances within a cluster are far below the quantization step, and the norms vary widely."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(20, 99)) * np.geomspace(0.01, 1, 20)[:, None]
    rows = np.float32(scale * np.repeat(centers, 30, axis=0) * rng.normal(1, 1e-3, (600, 99)))
    _, expected_distances = naive.query_neighbors(rows, rows, 5, exclude_self=True)
    assert_allclose(
        NeighborIndex(rows, WORKERS).query_self(5, WORKERS).distances, expected_distances, rtol=2e-6
    )


@pytest.mark.parametrize("pattern", ["equal magnitudes", "two adjacent columns", "one large column"])
def test_byte_products_of_nearly_parallel_rows_do_not_overflow(pattern):
    rng = np.random.default_rng(0)
    centers = rng.choice([-1.0, 1.0], (150, 130))
    if pattern == "two adjacent columns":
        centers = np.eye(65).repeat(2, axis=1)[np.arange(150) % 65] * centers[:, :1]
    elif pattern == "one large column":
        centers[:, 7] *= 100
    rows = np.float32(np.repeat([*centers, *-centers], 2, axis=0) + rng.normal(0, 0.003, (600, 130)))
    _, expected_distances = naive.query_neighbors(rows, rows, 3, exclude_self=True)
    assert_allclose(
        NeighborIndex(rows, WORKERS).query_self(3, WORKERS).distances, expected_distances, rtol=2e-6
    )


@pytest.mark.parametrize("distribution", ["noise", "ties"])
def test_full_candidate_buffers_lose_no_neighbor(distribution, monkeypatch):
    reference, queries = make_train_and_queries(distribution, 450, 70, 75, seed=4)
    index = NeighborIndex(reference, WORKERS)
    expected = index.query(queries, 2, WORKERS)
    monkeypatch.setattr("openset_oracle.kernels.neighbors.quantized_scan._MIN_CAPACITY", 1)
    assert_array_equal(index.query(queries, 2, WORKERS), expected)


@pytest.mark.parametrize("distribution", ["noise", "low rank"])
def test_scaled_float16_rows_equal_their_float32_copy(distribution):
    reference, queries = make_train_and_queries(distribution, 700, 70, 41, seed=2)
    reference, scales = reference.astype(np.float16), np.linspace(0.5, 2, 700, dtype=np.float32)
    index, copy_index = (
        NeighborIndex(reference, WORKERS, scales),
        NeighborIndex(reference * scales[:, None], WORKERS),
    )
    assert_array_equal(index.query(queries, 5, WORKERS), copy_index.query(queries, 5, WORKERS))
    assert_array_equal(index.query_self(5, WORKERS), copy_index.query_self(5, WORKERS))


def test_fewer_axes_prune_no_neighbor(monkeypatch):
    monkeypatch.setattr("openset_oracle.kernels.neighbors.projection._get_max_axis_count", lambda _: 2)
    monkeypatch.setattr("openset_oracle.kernels.neighbors.projection._MAX_UNEXPLAINED_VARIANCE", 1)
    reference, queries = make_train_and_queries("low rank", 700, 70, 41, seed=3)
    _, expected_distances = naive.query_neighbors(reference, queries, 5, exclude_self=False)
    assert_allclose(
        NeighborIndex(reference, WORKERS).query(queries, 5, WORKERS).distances, expected_distances, rtol=2e-6
    )


def test_small_distance_has_no_cancellation_error():
    index = NeighborIndex(np.float32([[0.7125930], [500]]), WORKERS)
    neighbors = index.query(np.float32([[0.7123166]]), 1, WORKERS)
    assert neighbors.distances[0, 0] == pytest.approx(2.764e-4, rel=1e-3)


def test_k_above_the_candidate_count_raises():
    with pytest.raises(ValueError, match="between 1 and 2 for 3 reference rows; got k=3"):
        NeighborIndex(np.eye(3), WORKERS).query_self(3, WORKERS)


@pytest.mark.parametrize("distribution", ["noise", "low rank"])
def test_local_outlier_factor_matches_scikit_learn(distribution):
    reference, queries = make_train_and_queries(distribution, 600, 100, 40, seed=1)
    expected = -LocalOutlierFactor(20, novelty=True).fit(reference.astype(float)).score_samples(queries)
    index = NeighborIndex(reference, WORKERS)
    factors = compute_local_outlier_factor(
        compute_local_densities(index.query_self(20, WORKERS)), index.query(queries, 20, WORKERS)
    )
    assert_allclose(factors, expected, rtol=1e-5)
