"""Exact nearest neighbors by Euclidean distance.

Every reported distance is computed by subtraction, and ties are broken by the lower row index, so pruning
never affects the result.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.neighbors.index import build_index
from openset_oracle.kernels.neighbors.keys import unpack_keys
from openset_oracle.kernels.neighbors.projection import (
    assign_clusters,
    encode_rows,
    fit_projection,
    sort_clusters,
)
from openset_oracle.kernels.neighbors.quantized_scan import (
    create_candidates,
    refine_candidates,
    scan_quantized,
)
from openset_oracle.kernels.neighbors.reference import create_reference, read_reference
from openset_oracle.kernels.neighbors.staged_scan import scan_stages
from openset_oracle.kernels.neighbors.tiles import create_query_block
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.simd import VECTOR_WIDTH
from openset_oracle.kernels.runtime.threads import (
    WorkerPool,
    divide_round_up,
    limit_blas_threads,
    raise_if_cancelled,
)

_QUERIES_PER_BLOCK = 256
_MAX_NEIGHBORS_PER_BLOCK = 1 << 18  # Limits the scratch memory of a thread.
_CLUSTERING_ROWS_PER_BLOCK = 512
# Limits the duration of one kernel call, which cannot be interrupted.
_VALUES_PER_CALL = 1 << 28
_PILOT_ROW_COUNT = 1 << 16

type RowTransform = Callable[[np.ndarray], np.ndarray]
type _RowReader = Callable[[np.ndarray], np.ndarray]  # Returns the float32 rows at some indices.


class Neighbors(NamedTuple):
    """The row indices and the distances of each query's neighbors, nearest first."""

    indices: np.ndarray
    distances: np.ndarray


class NeighborIndex:
    """An index of a fixed set of rows.

    Args:
        reference: The rows. If they are float32 or float16, the index refers to them and has no copy.
            Their squared distances to the queries must be finite in float32.
        workers: The threads that build it.
        scales: A factor for each row.
    """

    def __init__(self, reference: np.ndarray, workers: WorkerPool, scales: np.ndarray | None = None) -> None:
        rows = create_reference(reference, scales)
        self._read_rows = partial(read_reference, rows)
        with limit_blas_threads():
            self._projection = fit_projection(rows)
            self._clusters = self._assign_clusters(self._read_rows, len(reference), workers)
            self._index = build_index(rows, self._projection, self._clusters, workers)

    def query(
        self, queries: np.ndarray, k: int, workers: WorkerPool, prepare: RowTransform = to_float32_rows
    ) -> Neighbors:
        """Return the nearest reference rows of each query.

        Args:
            queries: The query rows.
            k: The number of neighbors.
            workers: The threads and the progress callback.
            prepare: Maps a block of `queries` to float32 rows, so that no full transformed copy is needed.
        """

        def read_queries(indices: np.ndarray) -> np.ndarray:
            return prepare(queries[indices])

        with limit_blas_threads():
            clusters = self._assign_clusters(read_queries, len(queries), workers)
            return self._search_rows(read_queries, clusters, k, workers, exclude_self=False)

    def query_self(self, k: int, workers: WorkerPool) -> Neighbors:
        """Return the `k` nearest other reference rows of each reference row, using `workers`."""
        with limit_blas_threads():
            return self._search_rows(self._read_rows, self._clusters, k, workers, exclude_self=True)

    def _assign_clusters(self, read_rows: _RowReader, row_count: int, workers: WorkerPool) -> np.ndarray:
        def assign_block(indices: np.ndarray) -> np.ndarray:
            return assign_clusters(read_rows(indices), self._projection)

        return workers.map_rows(assign_block, np.arange(row_count), block_size=_CLUSTERING_ROWS_PER_BLOCK)

    def _search_rows(
        self,
        read_queries: _RowReader,
        clusters: np.ndarray,
        k: int,
        workers: WorkerPool,
        *,
        exclude_self: bool,
    ) -> Neighbors:
        row_count, query_count = len(self._clusters), len(clusters)
        max_k = row_count - 1 if exclude_self else row_count
        if not 1 <= k <= max_k:
            raise ValueError(f"k must be between 1 and {max_k} for {row_count} reference rows; got k={k}")
        neighbors = Neighbors(np.empty((query_count, k), np.int64), np.empty((query_count, k), np.float32))
        order = np.argsort(clusters, kind="stable")

        def search_block(start: int, stop: int) -> None:
            indices = order[start:stop]
            excluded_rows = indices if exclude_self else np.full(len(indices), -1)
            keys = self._search_block(read_queries(indices), clusters[indices], excluded_rows, k)
            neighbors.indices[indices], neighbors.distances[indices] = unpack_keys(keys)

        panel_count = min(
            divide_round_up(query_count, VECTOR_WIDTH * workers.thread_count),
            _MAX_NEIGHBORS_PER_BLOCK // (VECTOR_WIDTH * k),
        )
        workers.run_blocks(
            search_block, query_count, min(_QUERIES_PER_BLOCK, VECTOR_WIDTH * max(1, panel_count))
        )
        return neighbors

    def _search_block(
        self, queries: np.ndarray, clusters: np.ndarray, excluded_rows: np.ndarray, k: int
    ) -> np.ndarray:
        """Return the `k` smallest sort keys of each query, in ascending order."""
        block = create_query_block(queries, encode_rows(queries, self._projection), excluded_rows, k)
        schedule = self._create_schedule(clusters, len(block.encoded))
        if self._projection.is_quantized:
            candidates = create_candidates(block, len(self._clusters))
            self._run_scan(partial(scan_quantized, self._index, block, candidates), schedule)
            refine_candidates(self._index.reference, block, candidates)
        else:
            self._run_scan(partial(scan_stages, self._index, block), schedule)
        return np.sort(block.keys)

    def _run_scan(self, scan: Callable[[np.ndarray], None], schedule: np.ndarray) -> None:
        steps_per_call = 1 + len(self._projection.centroids) * _VALUES_PER_CALL // self._index.tiles.size
        for start in range(0, len(schedule), steps_per_call):
            raise_if_cancelled()
            scan(schedule[start : start + steps_per_call])

    def _create_schedule(self, clusters: np.ndarray, panel_count: int) -> np.ndarray:
        """Return every pair of a panel and a cluster in the order of the scan, for queries in `clusters`."""
        centroids = self._projection.centroids
        schedule = np.empty((panel_count, len(centroids), 2), np.int64)
        schedule[..., 0] = np.arange(panel_count)[:, None]
        # A quantized scan skips no tile, so all panels use a cluster while it is in the cache.
        is_shared = self._projection.is_quantized
        schedule[..., 1] = sort_clusters(clusters, centroids, len(clusters) if is_shared else VECTOR_WIDTH)
        return np.ascontiguousarray(schedule.swapaxes(0, 1) if is_shared else schedule).reshape(-1, 2)


def estimate_search_seconds(reference: np.ndarray, query_count: int, k: int, workers: WorkerPool) -> float:
    """Return the time of a search among `reference`, extrapolated from a pilot on a sample of its rows.

    Args:
        reference: The rows.
        query_count: The number of queries.
        k: The number of neighbors.
        workers: The threads.
    """
    generator = np.random.default_rng(0)
    sample, queries = (
        reference[np.sort(generator.choice(len(reference), min(count, len(reference)), replace=False))]
        for count in (_PILOT_ROW_COUNT, _QUERIES_PER_BLOCK * workers.thread_count)
    )
    index, k = NeighborIndex(sample, workers), min(k, len(sample))
    index.query(queries[:1], k, workers)  # Loads or compiles the kernels.
    start_time = time.perf_counter()
    index.query(queries, k, workers)
    return (time.perf_counter() - start_time) * query_count / len(queries) * len(reference) / len(sample)
