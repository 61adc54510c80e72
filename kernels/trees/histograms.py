"""Accumulate the class weights of a node by bin, for many features at once. Each lane is one feature.

L and R are the class weights to the left and to the right of a threshold.
"""

from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.runtime.byte_vectors import (
    BYTE_LANE_COUNT,
    add_where_at_most,
    broadcast_byte,
    convert_bytes,
    load_bytes,
    subtract_bytes,
)
from openset_oracle.kernels.runtime.compilation import inline
from openset_oracle.kernels.runtime.layout import allocate_aligned
from openset_oracle.kernels.runtime.simd import (
    REGISTER_WIDTH,
    Vector,
    broadcast_scalar,
    load_vector,
    select_lanes,
    store_vector,
)
from openset_oracle.kernels.trees.binning import BIN_COUNT
from openset_oracle.kernels.trees.samples import get_row, get_weight

LANE_COUNT = BYTE_LANE_COUNT
# Gathered samples are summed in bytes. The bootstrap weights of a small class stay far below this limit.
MAX_GATHERED_WEIGHT = 255
MAX_SMALL_CLASS_SIZE = 16
_MAX_TRIAL_COUNT = MAX_GATHERED_WEIGHT + 1  # Trials are evaluated four at a time.
# One bin of padding keeps the same bin of different classes out of the same cache set.
HISTOGRAM_STRIDE = (BIN_COUNT + 1) * REGISTER_WIDTH


class CandidateFeatures(NamedTuple):
    """The features to evaluate. The bin of a row in a lane is `bins[offsets[lane] + row]`."""

    bins: np.ndarray
    offsets: np.ndarray


class SplitScratch(NamedTuple):
    """Scratch memory of the split search. `histograms` and `deltas` are all zero between nodes."""

    bins: np.ndarray  # (samples, LANE_COUNT): the gathered bins of a small node or class
    weights: np.ndarray  # (samples,): the weights of the gathered samples
    # For the trial thresholds of a small node. Each is (trials, LANE_COUNT).
    trial_bins: np.ndarray
    right_weights: np.ndarray
    squares: np.ndarray  # with two rows for each trial: sum(L^2) and sum(R^2)
    purities: np.ndarray
    histograms: np.ndarray  # (large classes, HISTOGRAM_STRIDE)
    class_weights: np.ndarray  # (large classes,)
    class_left_weights: np.ndarray  # (large classes, REGISTER_WIDTH)
    # (registers, BIN_COUNT, 3, REGISTER_WIDTH): the small classes' changes to sum(L), sum(L^2) and -sum(R^2)
    deltas: np.ndarray
    vectors: np.ndarray  # (2, LANE_COUNT): for reading the individual lanes of two vectors


def allocate_split_scratch(class_sizes: np.ndarray) -> SplitScratch:
    """Allocate the scratch memory of one thread. `class_sizes` has the row count of each class."""
    histogram_count = max(2, int(np.count_nonzero(class_sizes > MAX_SMALL_CLASS_SIZE)))
    return SplitScratch(
        bins=allocate_aligned((MAX_GATHERED_WEIGHT, LANE_COUNT), np.uint8),
        weights=allocate_aligned(MAX_GATHERED_WEIGHT, np.uint8),
        trial_bins=allocate_aligned((_MAX_TRIAL_COUNT, LANE_COUNT), np.uint8),
        right_weights=allocate_aligned((_MAX_TRIAL_COUNT, LANE_COUNT), np.uint8),
        squares=allocate_aligned((2 * _MAX_TRIAL_COUNT, LANE_COUNT), np.uint16),
        purities=allocate_aligned((_MAX_TRIAL_COUNT, LANE_COUNT)),
        histograms=allocate_aligned((histogram_count, HISTOGRAM_STRIDE), np.int32),
        class_weights=allocate_aligned(histogram_count),
        class_left_weights=allocate_aligned((histogram_count, REGISTER_WIDTH)),
        deltas=allocate_aligned((LANE_COUNT // REGISTER_WIDTH, BIN_COUNT, 3, REGISTER_WIDTH)),
        vectors=allocate_aligned((2, LANE_COUNT)),
    )


@inline
def compute_purity(left: Vector, left_squares: Vector, right: Vector, right_squares: Vector) -> Vector:
    """Return the purity from sum(L), sum(L^2), sum(R) and sum(R^2), or 0 where a side is empty."""
    denominator = left * right
    return select_lanes(denominator > 0, (left_squares * right + right_squares * left) / denominator, 0)


@inline
def gather_samples(samples: np.ndarray, candidates: CandidateFeatures, scratch: SplitScratch) -> None:
    """Copy the bins and the weights of `samples` to `scratch`."""
    for index in range(len(samples)):
        row = get_row(samples[index])
        scratch.weights[index] = get_weight(samples[index])
        for lane in range(len(candidates.offsets)):
            scratch.bins[index, lane] = candidates.bins[candidates.offsets[lane] + row]


@inline
def _sum_left_weights(thresholds: Vector, start: int, stop: int, scratch: SplitScratch) -> Vector:
    """Sum the weights of the gathered samples from `start` to `stop` with bins up to `thresholds`."""
    sums = broadcast_byte(0)
    for index in range(start, stop):
        weights = broadcast_byte(scratch.weights[np.uint64(index)])
        sums = add_where_at_most(sums, weights, load_bytes(scratch.bins, index * LANE_COUNT), thresholds)
    return convert_bytes(sums)


@inline
def add_large_class(samples: np.ndarray, candidates: CandidateFeatures, histogram: np.ndarray) -> None:
    """Fill `histogram`, eight lanes per pass over `samples`. Unused lanes repeat the last feature."""
    bins, offsets = candidates
    last_lane = len(offsets) - 1
    for first_lane in range(0, len(offsets), 8):
        columns = (
            bins[offsets[first_lane] :],
            bins[offsets[min(first_lane + 1, last_lane)] :],
            bins[offsets[min(first_lane + 2, last_lane)] :],
            bins[offsets[min(first_lane + 3, last_lane)] :],
            bins[offsets[min(first_lane + 4, last_lane)] :],
            bins[offsets[min(first_lane + 5, last_lane)] :],
            bins[offsets[min(first_lane + 6, last_lane)] :],
            bins[offsets[min(first_lane + 7, last_lane)] :],
        )
        counts = histogram[first_lane:]
        for index in range(len(samples)):
            row, weight = get_row(samples[index]), get_weight(samples[index])
            for lane in range(8):
                counts[np.uint64(columns[lane][row] * REGISTER_WIDTH + lane)] += weight


@inline
def add_small_class(
    samples: np.ndarray, class_weight: np.float32, candidates: CandidateFeatures, scratch: SplitScratch
) -> None:
    """Add to `scratch.deltas` how each sample changes the three sums when it moves from right to left.

    The change depends only on the weight of its class that moved before it. All small classes therefore
    share one table, and the cost per sample is independent of the number of classes.
    """
    gather_samples(samples, candidates, scratch)
    for index in range(len(samples)):
        sample_bins = load_bytes(scratch.bins, index * LANE_COUNT)
        weight = np.float32(scratch.weights[index])
        # Of two samples in one bin, the first moves first. Below bin 0 the threshold wraps around.
        later_weight = _sum_left_weights(
            subtract_bytes(sample_bins, broadcast_byte(1)), index + 1, len(samples), scratch
        )
        preceding_weight = _sum_left_weights(sample_bins, 0, index, scratch)
        preceding_weight += select_lanes(convert_bytes(sample_bins) > 0, later_weight, 0)
        left_delta = (preceding_weight + preceding_weight + weight) * weight
        store_vector(scratch.vectors, 0, left_delta)
        store_vector(scratch.vectors, LANE_COUNT, (class_weight + class_weight) * weight - left_delta)
        for lane in range(len(candidates.offsets)):
            deltas = scratch.deltas[lane // REGISTER_WIDTH, scratch.bins[index, lane]]
            deltas[0, lane % REGISTER_WIDTH] += weight
            deltas[1, lane % REGISTER_WIDTH] += scratch.vectors[0, lane]
            deltas[2, lane % REGISTER_WIDTH] += scratch.vectors[1, lane]


@inline
def load_and_clear(array: np.ndarray, offset: int) -> Vector:
    """Load the vector at `offset`, and reset it to zero for the next node."""
    vector = load_vector(array, offset, REGISTER_WIDTH)
    store_vector(array, offset, broadcast_scalar(0, REGISTER_WIDTH))
    return vector
