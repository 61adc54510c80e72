"""Build a block of isolation trees on one group of rows."""

from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.runtime.compilation import inline, kernel
from openset_oracle.kernels.runtime.layout import decode_float
from openset_oracle.kernels.runtime.random import draw_bits, draw_uniform, swap_random_item

# The children of split s, numbered from 1, have the node IDs 2s and 2s + 1.
_ROOT_ID = 1


class TreeBlock(NamedTuple):
    """Consecutive trees, in the format of `IsolationForests`."""

    roots: np.ndarray
    split_counts: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray


class _Scratch(NamedTuple):
    group_rows: np.ndarray  # shuffled to draw a subsample, and then restored
    swap_indices: np.ndarray
    sample_rows: np.ndarray
    values: np.ndarray  # of the split feature, for each row of the current node
    features: np.ndarray  # the identity permutation between nodes
    stack: np.ndarray  # a row per pending node: start, stop, depth, node ID


def compute_average_path_lengths(max_size: int) -> np.ndarray:
    """Return the paper's c(n), the average path length in a tree of n rows, for n from 0 to `max_size`."""
    sizes = np.arange(3, max_size + 1)
    return np.concatenate([[0, 0, 1], 2 * (np.log(sizes - 1) + np.euler_gamma) - 2 * (sizes - 1) / sizes])


@inline
def _undo_swaps(items: np.ndarray, swap_indices: np.ndarray, swap_count: int) -> None:
    for index in range(swap_count - 1, -1, -1):
        items[index], items[swap_indices[index]] = items[swap_indices[index]], items[index]


@inline
def _draw_subsample(scratch: _Scratch, key: np.uint64) -> None:
    for index in range(len(scratch.sample_rows)):
        scratch.swap_indices[index] = swap_random_item(scratch.group_rows, index, key)
        scratch.sample_rows[index] = scratch.group_rows[index]
    _undo_swaps(scratch.group_rows, scratch.swap_indices, len(scratch.sample_rows))


@inline
def _draw_split(
    latents: np.ndarray, node_rows: np.ndarray, scratch: _Scratch, key: np.uint64
) -> tuple[int, np.float32]:
    """Return a feature that varies in `node_rows`, or -1, and a threshold. Fills `scratch.values`."""
    feature, threshold, drawn_count = -1, np.float32(0), 0
    while feature < 0 and drawn_count < len(scratch.features):
        scratch.swap_indices[drawn_count] = swap_random_item(scratch.features, drawn_count, draw_bits(key, 0))
        candidate = scratch.features[drawn_count]
        drawn_count += 1
        minimum = maximum = decode_float(latents[node_rows[0], candidate])
        for index in range(len(node_rows)):
            value = scratch.values[index] = decode_float(latents[node_rows[index], candidate])
            minimum, maximum = min(minimum, value), max(maximum, value)
        if minimum < maximum:
            feature = candidate
            threshold = np.float32(minimum + draw_uniform(key, 1) * (np.float64(maximum) - minimum))
            if threshold >= maximum:  # It was rounded up, and the right child would be empty.
                threshold = minimum
    _undo_swaps(scratch.features, scratch.swap_indices, drawn_count)
    return feature, threshold


@inline
def _partition_rows(node_rows: np.ndarray, values: np.ndarray, threshold: np.float32) -> np.int64:
    """Move the rows whose value is at most `threshold` to the front, and return their number."""
    left_count = np.uint64(0)
    for index in range(len(node_rows)):
        node_rows[index], node_rows[left_count] = node_rows[left_count], node_rows[index]
        left_count += np.uint64(values[index] <= threshold)
    return np.int64(left_count)


@kernel
def _build_trees(
    latents: np.ndarray,
    block: TreeBlock,
    scratch: _Scratch,
    average_path_lengths: np.ndarray,
    max_depth: int,
    key: np.uint64,
    first_tree: int,
) -> int:
    """Fill `block`, and return its total number of splits."""
    stack, offset = scratch.stack, 0
    for tree in range(len(block.roots)):
        tree_key = draw_bits(key, first_tree + tree)
        _draw_subsample(scratch, draw_bits(tree_key, 0))
        stack[0] = (0, len(scratch.sample_rows), 0, _ROOT_ID)
        stack_size, split_count = 1, 0
        while stack_size:
            stack_size -= 1
            start, stop, depth, node_id = stack[stack_size]
            node_rows = scratch.sample_rows[start:stop]
            feature, threshold = -1, np.float32(0)
            if len(node_rows) > 1 and depth < max_depth:
                feature, threshold = _draw_split(latents, node_rows, scratch, draw_bits(tree_key, node_id))
            reference = -(depth + average_path_lengths[len(node_rows)]) if feature < 0 else split_count + 1
            if node_id == _ROOT_ID:
                block.roots[tree] = reference
            else:
                block.children[2 * offset + node_id - 2] = reference
            if feature < 0:
                continue
            block.features[offset + split_count], block.thresholds[offset + split_count] = feature, threshold
            split_count += 1
            middle = start + _partition_rows(node_rows, scratch.values, threshold)
            stack[stack_size] = (middle, stop, depth + 1, 2 * split_count + 1)
            stack[stack_size + 1] = (start, middle, depth + 1, 2 * split_count)
            stack_size += 2
        block.split_counts[tree] = split_count
        offset += split_count
    return offset


def build_tree_block(
    latents: np.ndarray,
    group_rows: np.ndarray,
    sample_size: int,
    max_depth: int,
    key: np.uint64,
    tree_indices: range,
) -> TreeBlock:
    """Build consecutive trees of one group's forest.

    Args:
        latents: The rows of all groups, from `to_kernel_rows`.
        group_rows: The row indices of the group.
        sample_size: The number of rows per tree, at most the size of the group.
        max_depth: The depth limit.
        key: The random stream of the group.
        tree_indices: The indices of the trees within the group's forest.
    """
    width, tree_count, max_depth = latents.shape[1], len(tree_indices), min(max_depth, sample_size)
    max_split_count = tree_count * (min(sample_size, 2**max_depth) - 1)
    scratch = _Scratch(
        group_rows=group_rows.astype(np.uint32),
        swap_indices=np.empty(max(sample_size, width), np.int64),
        sample_rows=np.empty(sample_size, np.uint32),
        values=np.empty(sample_size, np.float32),
        features=np.arange(width, dtype=np.uint32),
        stack=np.empty((max_depth + 2, 4), np.int64),
    )
    block = TreeBlock(
        roots=np.empty(tree_count, np.float32),
        split_counts=np.empty(tree_count, np.int64),
        features=np.empty(max_split_count, np.uint32),
        thresholds=np.empty(max_split_count, np.float32),
        children=np.empty(2 * max_split_count, np.float32),
    )
    path_lengths = compute_average_path_lengths(sample_size)
    split_count = _build_trees(latents, block, scratch, path_lengths, max_depth, key, tree_indices.start)
    # The copies release the unused capacity.
    return block._replace(
        features=block.features[:split_count].copy(),
        thresholds=block.thresholds[:split_count].copy(),
        children=block.children[: 2 * split_count].copy(),
    )
