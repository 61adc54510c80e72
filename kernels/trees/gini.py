"""Find the best Gini split of a node, for many features at once. Each lane is one feature.

With L and R the class weights on either side, the best split maximizes the purity
sum(L^2) / sum(L) + sum(R^2) / sum(R). Ties are broken by the lowest bin, and then by the first feature.
Each scan returns the best purity and its threshold bin for every lane.
"""

import numpy as np

from openset_oracle.kernels.runtime.compilation import inline
from openset_oracle.kernels.runtime.simd import (
    REGISTER_WIDTH,
    Vector,
    broadcast_scalar,
    load_vector,
    multiply_add,
    select_lanes,
    store_vector,
)
from openset_oracle.kernels.trees.binning import BIN_COUNT
from openset_oracle.kernels.trees.histograms import (
    HISTOGRAM_STRIDE,
    LANE_COUNT,
    MAX_GATHERED_WEIGHT,
    MAX_SMALL_CLASS_SIZE,
    CandidateFeatures,
    SplitScratch,
    add_large_class,
    add_small_class,
    compute_purity,
    load_and_clear,
)
from openset_oracle.kernels.trees.samples import ClassRuns
from openset_oracle.kernels.trees.small_nodes import count_trials, find_trial_bin, search_small_node

# The cost of evaluating one threshold, and of a pass over all bins, in comparisons with one sample.
_THRESHOLD_COST, _THRESHOLD_COST_PER_CLASS = 14, 5
_SCAN_COST, _SCAN_COST_PER_CLASS = 1400, 1500


@inline
def _update_best(
    best_purity: Vector, best_bin: Vector, purity: Vector, bin_index: Vector
) -> tuple[Vector, Vector]:
    is_better = purity > best_purity
    return select_lanes(is_better, purity, best_purity), select_lanes(is_better, bin_index, best_bin)


@inline
def _is_small_node(runs: ClassRuns, weight: np.float32) -> bool:
    """Return whether `search_small_node` applies, and is cheaper than a pass over all bins."""
    threshold_cost = runs.offsets[-1] + _THRESHOLD_COST + _THRESHOLD_COST_PER_CLASS * len(runs.weights)
    scan_cost = _SCAN_COST + _SCAN_COST_PER_CLASS * len(runs.weights)
    return bool(weight <= MAX_GATHERED_WEIGHT) and count_trials(runs) * threshold_cost <= scan_cost


@inline
def _add_small_classes(
    samples: np.ndarray, runs: ClassRuns, candidates: CandidateFeatures, scratch: SplitScratch
) -> np.float32:
    """Fill `scratch.deltas`, and return the sum of the squared weights of the classes that it has."""
    small_squares = np.float32(0)
    for run in range(len(runs.weights)):
        class_samples = samples[runs.offsets[run] : runs.offsets[run + 1]]
        if len(class_samples) <= MAX_SMALL_CLASS_SIZE:
            add_small_class(class_samples, runs.weights[run], candidates, scratch)
            small_squares += runs.weights[run] * runs.weights[run]
    return small_squares


@inline
def _add_large_classes(
    samples: np.ndarray, runs: ClassRuns, min_size: int, candidates: CandidateFeatures, scratch: SplitScratch
) -> int:
    """Fill a histogram for each class of at least `min_size` samples, and return their number."""
    large_count = 0
    for run in range(len(runs.weights)):
        class_samples = samples[runs.offsets[run] : runs.offsets[run + 1]]
        if len(class_samples) >= min_size:
            add_large_class(class_samples, candidates, scratch.histograms[large_count])
            scratch.class_weights[large_count] = runs.weights[run]
            large_count += 1
    return large_count


@inline
def _scan_many_classes(
    large_count: int, small_squares: np.float32, deltas: np.ndarray, weight: np.float32, scratch: SplitScratch
) -> tuple[Vector, Vector]:
    """Evaluate every bin as the threshold, from the histograms and the `deltas` of the same features."""
    best_purity = best_bin = threshold = small_left = small_left_squares = broadcast_scalar(0, REGISTER_WIDTH)
    small_right_squares = broadcast_scalar(small_squares, REGISTER_WIDTH)
    for index in range(large_count):
        store_vector(scratch.class_left_weights, index * REGISTER_WIDTH, small_left)
    for bin_index in range(BIN_COUNT):
        if small_squares:
            small_left += load_and_clear(deltas, 3 * bin_index * REGISTER_WIDTH)
            small_left_squares += load_and_clear(deltas, (3 * bin_index + 1) * REGISTER_WIDTH)
            small_right_squares -= load_and_clear(deltas, (3 * bin_index + 2) * REGISTER_WIDTH)
        left, left_squares, right_squares = small_left, small_left_squares, small_right_squares
        for index in range(large_count):
            class_left = load_vector(scratch.class_left_weights, index * REGISTER_WIDTH, REGISTER_WIDTH)
            class_left += load_and_clear(
                scratch.histograms, index * HISTOGRAM_STRIDE + bin_index * REGISTER_WIDTH
            )
            store_vector(scratch.class_left_weights, index * REGISTER_WIDTH, class_left)
            class_right = scratch.class_weights[index] - class_left
            left += class_left
            left_squares = multiply_add(class_left, class_left, left_squares)
            right_squares = multiply_add(class_right, class_right, right_squares)
        purity = compute_purity(left, left_squares, weight - left, right_squares)
        best_purity, best_bin = _update_best(best_purity, best_bin, purity, threshold)
        threshold += 1
    return best_purity, best_bin


@inline
def _scan_two_classes(scratch: SplitScratch) -> tuple[Vector, Vector]:
    """Evaluate every bin as the threshold, with all sums in registers."""
    best_purity = best_bin = threshold = left0 = left1 = broadcast_scalar(0, REGISTER_WIDTH)
    weight0, weight1 = scratch.class_weights[0], scratch.class_weights[1]
    for bin_index in range(BIN_COUNT):
        left0 += load_and_clear(scratch.histograms, bin_index * REGISTER_WIDTH)
        left1 += load_and_clear(scratch.histograms, HISTOGRAM_STRIDE + bin_index * REGISTER_WIDTH)
        right0, right1 = weight0 - left0, weight1 - left1
        purity = compute_purity(
            left0 + left1,
            multiply_add(left1, left1, left0 * left0),
            right0 + right1,
            multiply_add(right1, right1, right0 * right0),
        )
        best_purity, best_bin = _update_best(best_purity, best_bin, purity, threshold)
        threshold += 1
    return best_purity, best_bin


@inline
def _store_best(first_lane: int, best: tuple[Vector, Vector], scratch: SplitScratch) -> None:
    store_vector(scratch.vectors, first_lane, best[0])
    store_vector(scratch.vectors, LANE_COUNT + first_lane, best[1])


@inline
def _search_large_node(
    samples: np.ndarray,
    runs: ClassRuns,
    weight: np.float32,
    candidates: CandidateFeatures,
    scratch: SplitScratch,
) -> None:
    """Search one register of features at a time, so that their histograms stay in the first-level cache."""
    is_binary = len(runs.weights) == 2
    small_squares = np.float32(0) if is_binary else _add_small_classes(samples, runs, candidates, scratch)
    min_size = 1 if is_binary else MAX_SMALL_CLASS_SIZE + 1
    for first_lane in range(0, len(candidates.offsets), REGISTER_WIDTH):
        features = CandidateFeatures(candidates.bins, candidates.offsets[first_lane:][:REGISTER_WIDTH])
        large_count = _add_large_classes(samples, runs, min_size, features, scratch)
        if is_binary:
            _store_best(first_lane, _scan_two_classes(scratch), scratch)
        else:
            deltas = scratch.deltas[first_lane // REGISTER_WIDTH]
            _store_best(
                first_lane, _scan_many_classes(large_count, small_squares, deltas, weight, scratch), scratch
            )


@inline
def find_best_split(
    samples: np.ndarray,
    runs: ClassRuns,
    weight: np.float32,
    candidates: CandidateFeatures,
    scratch: SplitScratch,
) -> tuple[np.float32, int, int]:
    """Return the purity, lane and threshold bin of the best split. The purity is 0 if no split exists.

    `runs` are the classes of `samples`, and `weight` is their total weight.
    """
    is_small = _is_small_node(runs, weight)
    if is_small:
        search_small_node(samples, runs, weight, candidates, scratch)
    else:
        _search_large_node(samples, runs, weight, candidates, scratch)
    best_purity, best_lane = np.float32(0), 0
    for lane in range(len(candidates.offsets)):
        if scratch.vectors[0, lane] > best_purity:
            best_purity, best_lane = scratch.vectors[0, lane], lane
    if is_small:
        return best_purity, best_lane, find_trial_bin(runs, best_lane, best_purity, scratch)
    return best_purity, best_lane, int(scratch.vectors[1, best_lane])
