"""Search the splits of a small node, with the bins of its own samples as the trial thresholds.

The class weights are summed in bytes and their squares in uint16, for all lanes at once.
"""

import numpy as np

from openset_oracle.kernels.runtime.byte_vectors import (
    add_byte_squares,
    add_where_at_most,
    broadcast_byte,
    load_bytes,
    load_unsigned,
    store_bytes,
    subtract_bytes,
)
from openset_oracle.kernels.runtime.compilation import inline
from openset_oracle.kernels.runtime.simd import (
    REGISTER_WIDTH,
    Vector,
    broadcast_scalar,
    select_lanes,
    store_vector,
)
from openset_oracle.kernels.trees.binning import BIN_COUNT
from openset_oracle.kernels.trees.histograms import (
    LANE_COUNT,
    CandidateFeatures,
    SplitScratch,
    compute_purity,
    gather_samples,
)
from openset_oracle.kernels.trees.samples import ClassRuns


@inline
def _find_majority(runs: ClassRuns) -> tuple[int, int]:
    """Return the offset and the size of the class that has most of the samples, or zeros."""
    for run in range(len(runs.weights)):
        size = runs.offsets[run + 1] - runs.offsets[run]
        if 2 * size > runs.offsets[-1]:
            return runs.offsets[run], size
    return 0, 0


@inline
def count_trials(runs: ClassRuns) -> int:
    """Return the number of thresholds that `search_small_node` evaluates for a node of the classes `runs`."""
    majority_size = _find_majority(runs)[1]
    return 2 * (runs.offsets[-1] - majority_size) if majority_size else runs.offsets[-1]


@inline
def _initialize_trials(runs: ClassRuns, trial_count: int, weight: np.float32, scratch: SplitScratch) -> None:
    """Store the thresholds, with every sample to their right.

    The best threshold never lies between two samples of one class (Fayyad and Irani, 1992). If a class has
    the majority, it therefore suffices to evaluate the bin of each other sample, and the bin below it.
    Below bin 0 the threshold wraps around, which also leaves one side empty.
    """
    majority_start, majority_size = _find_majority(runs)
    for trial in range(trial_count):
        index, decrement = (trial >> 1, trial & 1) if majority_size else (trial, 0)
        sample_index = index + majority_size * (index >= majority_start)  # Skips the majority class.
        bins = subtract_bytes(load_bytes(scratch.bins, sample_index * LANE_COUNT), broadcast_byte(decrement))
        store_bytes(scratch.trial_bins, trial * LANE_COUNT, bins)
        store_bytes(scratch.right_weights, trial * LANE_COUNT, broadcast_byte(int(weight)))
        store_bytes(scratch.squares, 2 * trial * LANE_COUNT, broadcast_byte(0))
        store_bytes(scratch.squares, (2 * trial + 1) * LANE_COUNT, broadcast_byte(0))


@inline
def _add_left_weights(left: Vector, class_weights: Vector, offset: int, scratch: SplitScratch) -> None:
    store_bytes(
        scratch.right_weights, offset, subtract_bytes(load_bytes(scratch.right_weights, offset), left)
    )
    add_byte_squares(scratch.squares, 2 * offset, left)
    add_byte_squares(scratch.squares, 2 * offset + LANE_COUNT, subtract_bytes(class_weights, left))


@inline
def _add_class(runs: ClassRuns, run: int, first_trial: int, scratch: SplitScratch) -> None:
    """Add the class of `run` to the sums of four trials, which share one pass over its samples."""
    offset = first_trial * LANE_COUNT
    bins0, bins1 = load_bytes(scratch.trial_bins, offset), load_bytes(scratch.trial_bins, offset + LANE_COUNT)
    bins2 = load_bytes(scratch.trial_bins, offset + 2 * LANE_COUNT)
    bins3 = load_bytes(scratch.trial_bins, offset + 3 * LANE_COUNT)
    left0 = left1 = left2 = left3 = broadcast_byte(0)
    for index in range(runs.offsets[run], runs.offsets[run + 1]):
        weights, bins = (
            broadcast_byte(scratch.weights[np.uint64(index)]),
            load_bytes(scratch.bins, index * LANE_COUNT),
        )
        left0 = add_where_at_most(left0, weights, bins, bins0)
        left1 = add_where_at_most(left1, weights, bins, bins1)
        left2 = add_where_at_most(left2, weights, bins, bins2)
        left3 = add_where_at_most(left3, weights, bins, bins3)
    class_weights = broadcast_byte(int(runs.weights[run]))
    _add_left_weights(left0, class_weights, offset, scratch)
    _add_left_weights(left1, class_weights, offset + LANE_COUNT, scratch)
    _add_left_weights(left2, class_weights, offset + 2 * LANE_COUNT, scratch)
    _add_left_weights(left3, class_weights, offset + 3 * LANE_COUNT, scratch)


@inline
def search_small_node(
    samples: np.ndarray,
    runs: ClassRuns,
    weight: np.float32,
    candidates: CandidateFeatures,
    scratch: SplitScratch,
) -> None:
    """Store the purity of each trial in `scratch.purities`, and each lane's best in `scratch.vectors[0]`."""
    gather_samples(samples, candidates, scratch)
    trial_count = count_trials(runs)
    _initialize_trials(runs, trial_count, weight, scratch)
    for run in range(len(runs.weights)):
        for first_trial in range(0, trial_count, 4):
            _add_class(runs, run, first_trial, scratch)
    for first_lane in range(0, len(candidates.offsets), REGISTER_WIDTH):
        best_purity = broadcast_scalar(0, REGISTER_WIDTH)
        for trial in range(trial_count):
            offset = trial * LANE_COUNT
            right = load_unsigned(scratch.right_weights, offset + first_lane)
            left_squares = load_unsigned(scratch.squares, 2 * offset + first_lane)
            right_squares = load_unsigned(scratch.squares, 2 * offset + LANE_COUNT + first_lane)
            purity = compute_purity(weight - right, left_squares, right, right_squares)
            store_vector(scratch.purities, offset + first_lane, purity)
            best_purity = select_lanes(purity > best_purity, purity, best_purity)
        store_vector(scratch.vectors, first_lane, best_purity)


@inline
def find_trial_bin(runs: ClassRuns, lane: int, purity: np.float32, scratch: SplitScratch) -> int:
    """Return the lowest threshold at which `search_small_node` found `purity` in `lane`."""
    lowest_bin = BIN_COUNT - 1
    for trial in range(count_trials(runs)):
        is_other = scratch.purities[trial, np.uint64(lane)] != purity
        lowest_bin = min(lowest_bin, scratch.trial_bins[trial, np.uint64(lane)] + BIN_COUNT * is_other)
    return lowest_bin
