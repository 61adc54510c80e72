"""Isolation forests (Liu, Ting and Zhou, 2008), one for each group of rows.

The score of a row is the minimum over the groups of 2 ** -(mean path length / c(sample size)). A group of
one row gives 0.5.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.runtime.compilation import inline, kernel
from openset_oracle.kernels.runtime.layout import (
    allocate_aligned,
    fill_panel,
    to_float32_rows,
    to_kernel_rows,
)
from openset_oracle.kernels.runtime.random import derive_root_key
from openset_oracle.kernels.runtime.simd import (
    VECTOR_WIDTH,
    Vector,
    broadcast_scalar,
    load_vector,
    select_lanes,
    store_vector,
)
from openset_oracle.kernels.runtime.threads import WorkerPool, divide_round_up
from openset_oracle.kernels.trees.isolation_builder import (
    TreeBlock,
    build_tree_block,
    compute_average_path_lengths,
)

_TREES_PER_BLOCK = 50
_QUERIES_PER_BLOCK = 512
# Groups are processed in batches of about this many trees, which bounds the working set.
_TREES_PER_BATCH = 10_000
_FIT_PROGRESS_FRACTION = 0.3


class IsolationConfig(NamedTuple):
    """The hyperparameters of each group's forest."""

    tree_count: int  # the number of trees
    max_sample_size: int  # the maximum number of rows per tree
    max_depth: int  # the maximum depth


class IsolationForests(NamedTuple):
    """Fitted isolation forests, with equally many trees per group. All arrays are one-dimensional.

    A node reference is either the number of a split within its tree, from 1, or the negated path length
    of a leaf. Parents precede their children. A row goes left if its value is at most the threshold.
    """

    normalizers: np.ndarray  # float64 (groups,): the paper's c(sample size)
    roots: np.ndarray  # float32 (trees,): node references, group by group
    split_offsets: np.ndarray  # int64 (trees + 1,): the index of each tree's first split
    features: np.ndarray  # uint32 (splits,)
    thresholds: np.ndarray  # float32 (splits,)
    children: np.ndarray  # float32 (2 * splits,): the left and right node references of each split


@inline
def _compute_path_lengths(panel: np.ndarray, forests: IsolationForests, tree: int) -> Vector:
    """Evaluate every split of `tree` in every lane, and advance the lanes that are at that split.

    A tree has few splits, so this is faster than following each row's path, which cannot be vectorized.
    """
    start, stop = forests.split_offsets[tree], forests.split_offsets[tree + 1]
    features, thresholds = forests.features[start:], forests.thresholds[start:]
    children = forests.children[2 * start :]
    nodes, split_number = (
        broadcast_scalar(forests.roots[tree], VECTOR_WIDTH),
        broadcast_scalar(0, VECTOR_WIDTH),
    )
    for split in range(stop - start):
        is_left = load_vector(panel, features[split] * VECTOR_WIDTH, VECTOR_WIDTH) <= thresholds[split]
        child = select_lanes(is_left, children[np.uint64(2 * split)], children[np.uint64(2 * split + 1)])
        split_number += 1
        nodes = select_lanes(nodes == split_number, child, nodes)
    return 0 - nodes


@kernel
def _update_block_lengths(
    forests: IsolationForests, queries: np.ndarray, panel: np.ndarray, max_lengths: np.ndarray
) -> None:
    """Update `max_lengths` with the normalized mean path length of `queries` in each group."""
    tree_count = len(forests.roots) // len(forests.normalizers)
    for start in range(0, len(queries), VECTOR_WIDTH):
        fill_panel(panel, queries[start : start + VECTOR_WIDTH])
        max_length = load_vector(max_lengths, start, VECTOR_WIDTH)
        for group in range(len(forests.normalizers)):
            length, normalizer = broadcast_scalar(0, VECTOR_WIDTH), forests.normalizers[group]
            for tree in range(group * tree_count, (group + 1) * tree_count):
                length += _compute_path_lengths(panel, forests, tree)
            length = length / (normalizer * tree_count) if normalizer else broadcast_scalar(1, VECTOR_WIDTH)
            max_length = select_lanes(length > max_length, length, max_length)
        store_vector(max_lengths, start, max_length)


def _build_forests(
    rows: np.ndarray, groups: Sequence[np.ndarray], config: IsolationConfig, seed: int, workers: WorkerPool
) -> IsolationForests:
    # A group's key depends on its first row, so its trees do not change when another group is added.
    keys = derive_root_key(seed) ^ np.array([derive_root_key(int(group[0])) for group in groups])
    sample_sizes = [min(config.max_sample_size, len(group)) for group in groups]
    blocks_per_group = divide_round_up(config.tree_count, _TREES_PER_BLOCK)

    def build_block(index: int, _: int) -> TreeBlock:
        group, block = divmod(index, blocks_per_group)
        trees = range(block * _TREES_PER_BLOCK, min((block + 1) * _TREES_PER_BLOCK, config.tree_count))
        return build_tree_block(
            rows, groups[group], sample_sizes[group], config.max_depth, keys[group], trees
        )

    blocks = list(workers.map_blocks(build_block, len(groups) * blocks_per_group, block_size=1))
    split_counts = np.concatenate([block.split_counts for block in blocks])
    return IsolationForests(
        normalizers=compute_average_path_lengths(max(sample_sizes))[sample_sizes],
        roots=np.concatenate([block.roots for block in blocks]),
        split_offsets=np.append(0, split_counts.cumsum()),
        features=np.concatenate([block.features for block in blocks]),
        thresholds=np.concatenate([block.thresholds for block in blocks]),
        children=np.concatenate([block.children for block in blocks]),
    )


class _ScoreAccumulator:
    """Holds each query's maximum normalized path length over the groups added so far."""

    def __init__(self, queries: np.ndarray) -> None:
        self._queries = to_float32_rows(queries)
        self._max_lengths = np.zeros(len(queries) + VECTOR_WIDTH, np.float32)  # Padded for the last vector.

    def add_forests(self, forests: IsolationForests, workers: WorkerPool) -> None:
        def update_block(start: int, stop: int) -> None:
            panel = allocate_aligned((self._queries.shape[1], VECTOR_WIDTH))
            _update_block_lengths(forests, self._queries[start:stop], panel, self._max_lengths[start:])

        workers.run_blocks(update_block, len(self._queries), _QUERIES_PER_BLOCK)

    def compute_scores(self) -> np.ndarray:
        return 2.0 ** -self._max_lengths[: len(self._queries)].astype(np.float64)


def _iter_batches(
    group_count: int, tree_count: int, workers: WorkerPool
) -> Iterator[tuple[int, int, WorkerPool]]:
    """Yield the start and stop index of each batch of groups, and `workers` with its progress range."""
    batch_size = max(1, _TREES_PER_BATCH // tree_count)
    for start in range(0, group_count, batch_size):
        stop = min(start + batch_size, group_count)
        yield start, stop, workers.with_progress_range(start / group_count, stop / group_count)


def fit_isolation_forests(
    latents: np.ndarray, groups: Sequence[np.ndarray], config: IsolationConfig, seed: int, workers: WorkerPool
) -> IsolationForests:
    """Fit one forest per group, and store the trees.

    Args:
        latents: The training rows.
        groups: Non-empty arrays of row indices into `latents`.
        config: The hyperparameters.
        seed: The seed of the subsamples and the splits.
        workers: The threads and the progress callback.
    """
    return _build_forests(to_kernel_rows(latents), groups, config, seed, workers)


def score_isolation_forests(
    forests: IsolationForests, latents: np.ndarray, workers: WorkerPool
) -> np.ndarray:
    """Return the anomaly score of each row.

    Args:
        forests: The result of `fit_isolation_forests`. It is not modified.
        latents: The query rows. The caller must check that they have the width of the training rows.
        workers: The threads and the progress callback.
    """
    accumulator, group_count = _ScoreAccumulator(latents), len(forests.normalizers)
    tree_count = len(forests.roots) // group_count
    for start, stop, batch_workers in _iter_batches(group_count, tree_count, workers):
        batch = forests._replace(
            normalizers=forests.normalizers[start:stop],
            roots=forests.roots[start * tree_count : stop * tree_count],
            split_offsets=forests.split_offsets[start * tree_count : stop * tree_count + 1],
        )
        accumulator.add_forests(batch, batch_workers)
    return accumulator.compute_scores()


def fit_score_isolation_forests(
    latents: np.ndarray,
    groups: Sequence[np.ndarray],
    queries: np.ndarray,
    config: IsolationConfig,
    seed: int,
    workers: WorkerPool,
) -> np.ndarray:
    """Return the anomaly score of each query, with only one batch of forests in memory at a time.

    The result is identical to that of `fit_isolation_forests` followed by `score_isolation_forests`.

    Args:
        latents: The training rows.
        groups: Non-empty arrays of row indices into `latents`.
        queries: The rows to score.
        config: The hyperparameters.
        seed: The seed of the subsamples and the splits.
        workers: The threads and the progress callback.
    """
    rows, accumulator = to_kernel_rows(latents), _ScoreAccumulator(queries)
    for start, stop, batch_workers in _iter_batches(len(groups), config.tree_count, workers):
        fit_workers = batch_workers.with_progress_range(0, _FIT_PROGRESS_FRACTION)
        forests = _build_forests(rows, groups[start:stop], config, seed, fit_workers)
        accumulator.add_forests(forests, batch_workers.with_progress_range(_FIT_PROGRESS_FRACTION, 1))
        del forests  # Frees this batch before the next one is built.
    return accumulator.compute_scores()
