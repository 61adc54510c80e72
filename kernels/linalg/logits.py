"""Reductions over each row of logits, for which NumPy's overhead per row would exceed the work."""

import math
from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.runtime.compilation import inline, kernel
from openset_oracle.kernels.runtime.layout import fill_panel, to_float32_rows
from openset_oracle.kernels.runtime.simd import (
    VECTOR_WIDTH,
    Vector,
    broadcast_scalar,
    compute_power_of_two,
    count_trailing_zeros,
    load_vector,
    multiply_add,
    pack_mask,
    reduce_max,
    reduce_sum,
    select_lanes,
    store_vector,
)

# A finite substitute for -inf: its exponential is 0, and its product with 0 is not NaN.
MASKED_LOGIT = np.float32(-1e30)
_MIN_EXPONENT = -87
_ROUNDING_OFFSET = 1.5 * 2**23  # A float32 of this magnitude has no fractional bits.
_LANE_COUNT = 16


class SoftmaxSums(NamedTuple):
    """Float32 statistics of each row. The sums are over all logits except the largest."""

    argmax: np.ndarray  # the column of the largest logit
    maximum: np.ndarray  # the largest logit
    second_max: np.ndarray  # the second largest logit
    exp_sum: np.ndarray  # the sum of exp(logit - second_max)
    weighted_sum: np.ndarray  # the sum of exp(logit - second_max) * (logit - second_max)
    odds: np.ndarray  # the sum of exp(logit - maximum), which is the odds against the top class


@inline
def find_max(values: np.ndarray) -> tuple[np.float32, int]:
    """Return the maximum of `values` and the index of its first occurrence."""
    maximum, argmax, tail_start = values[0], 0, len(values) - len(values) % _LANE_COUNT
    if tail_start:
        maxima, offsets = load_vector(values, 0, _LANE_COUNT), broadcast_scalar(0, _LANE_COUNT)
        for column in range(_LANE_COUNT, tail_start, _LANE_COUNT):
            vector = load_vector(values, column, _LANE_COUNT)
            offsets = select_lanes(vector > maxima, column, offsets)
            maxima = select_lanes(maxima > vector, maxima, vector)
        maximum = reduce_max(maxima)
        first_offset = int(-reduce_max(select_lanes(maxima == maximum, 0 - offsets, MASKED_LOGIT)))
        is_maximum = pack_mask(load_vector(values, first_offset, _LANE_COUNT) == maximum)
        argmax = first_offset + int(count_trailing_zeros(is_maximum))
    for column in range(tail_start, len(values)):
        argmax = column if values[np.uint64(column)] > maximum else argmax
        maximum = max(maximum, values[np.uint64(column)])
    return maximum, argmax


@kernel
def _compute_row_max(logits: np.ndarray, maxima: np.ndarray) -> None:
    for row in range(len(logits)):
        maxima[row] = find_max(logits[row])[0]


def compute_row_max(logits: np.ndarray) -> np.ndarray:
    """Return the maximum of each row of `logits`."""
    maxima = np.empty(len(logits))
    _compute_row_max(to_float32_rows(logits), maxima)
    return maxima


@inline
def _compute_exp(values: Vector) -> Vector:
    """Return exp(values) for non-positive `values`, or 0 where that underflows in float32."""
    clipped = select_lanes(values > _MIN_EXPONENT, values, _MIN_EXPONENT)
    exponents = multiply_add(clipped, 1 / math.log(2), _ROUNDING_OFFSET) - _ROUNDING_OFFSET
    # 355 / 512 approximates log(2) with so few bits that its multiples are exact.
    remainders = multiply_add(exponents, -355 / 512, clipped)
    remainders = multiply_add(exponents, 355 / 512 - math.log(2), remainders)
    series = broadcast_scalar(1 / 5040, VECTOR_WIDTH)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, remainders, coefficient)
    return select_lanes(values > _MIN_EXPONENT, series * compute_power_of_two(exponents), 0)


@inline
def _find_top_two(panel: np.ndarray) -> tuple[Vector, Vector, Vector]:
    """Return the argmax, the maximum and the second largest value of each lane of `panel`."""
    argmax, maximum = broadcast_scalar(0, VECTOR_WIDTH), load_vector(panel, 0, VECTOR_WIDTH)
    second_max = broadcast_scalar(MASKED_LOGIT, VECTOR_WIDTH)
    for column in range(1, len(panel)):
        values = load_vector(panel, column * VECTOR_WIDTH, VECTOR_WIDTH)
        is_larger = values > maximum
        second_max = select_lanes(is_larger, maximum, select_lanes(values > second_max, values, second_max))
        maximum, argmax = select_lanes(is_larger, values, maximum), select_lanes(is_larger, column, argmax)
    return argmax, maximum, second_max


@kernel
def _compute_softmax_sums(logits: np.ndarray, panel: np.ndarray, output: np.ndarray) -> None:
    for start in range(0, len(logits), VECTOR_WIDTH):
        fill_panel(panel, logits[start : start + VECTOR_WIDTH])
        argmax, maximum, second_max = _find_top_two(panel)
        exp_sum = compensation = weighted_sum = broadcast_scalar(0, VECTOR_WIDTH)
        for column in range(len(panel)):
            shifted = load_vector(panel, column * VECTOR_WIDTH, VECTOR_WIDTH) - second_max
            shifted = select_lanes(argmax == column, MASKED_LOGIT, shifted)
            exponential = _compute_exp(shifted)
            # Compensated summation (Kahan, 1965): each rounding error is subtracted from the next term.
            previous_sum, term = exp_sum, exponential - compensation
            exp_sum = previous_sum + term
            compensation = exp_sum - previous_sum - term
            weighted_sum = multiply_add(exponential, shifted, weighted_sum)
        odds = exp_sum * _compute_exp(second_max - maximum)
        for field_index, vector in enumerate((argmax, maximum, second_max, exp_sum, weighted_sum, odds)):
            store_vector(output, field_index * output.shape[1] + start, vector)


def compute_softmax_sums(logits: np.ndarray) -> SoftmaxSums:
    """Return the softmax statistics of each row of `logits`."""
    output = np.empty((len(SoftmaxSums._fields), len(logits) + VECTOR_WIDTH), np.float32)
    _compute_softmax_sums(
        to_float32_rows(logits), np.empty((logits.shape[1], VECTOR_WIDTH), np.float32), output
    )
    rows = output[:, : len(logits)]  # Iterating over it would take longer than the kernel for a few rows.
    return SoftmaxSums(rows[0], rows[1], rows[2], rows[3], rows[4], rows[5])


@kernel
def _shift_logits(logits: np.ndarray, argmax: np.ndarray, second_max: np.ndarray, output: np.ndarray) -> None:
    for row in range(len(logits)):
        for column in range(logits.shape[1]):
            output[row, column] = logits[row, column] - second_max[row]
        output[row, int(argmax[row])] = MASKED_LOGIT


def subtract_second_largest(logits: np.ndarray, sums: SoftmaxSums) -> np.ndarray:
    """Return `logits` minus the second largest of each row in `sums`. The largest becomes MASKED_LOGIT."""
    shifted = np.empty(logits.shape, np.float32)
    _shift_logits(to_float32_rows(logits), sums.argmax, sums.second_max, shifted)
    return shifted


@kernel
def _sum_weighted_gaps(logits: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(logits)):
        values = logits[row]
        maximum, argmax = find_max(values)
        row_weights, partial_sums = weights[np.uint64(argmax)], broadcast_scalar(0, _LANE_COUNT)
        tail_start = len(values) - len(values) % _LANE_COUNT
        for column in range(0, tail_start, _LANE_COUNT):
            gaps = maximum - load_vector(values, column, _LANE_COUNT)
            partial_sums += gaps * load_vector(row_weights, column, _LANE_COUNT)
        row_sum = reduce_sum(partial_sums)
        for column in range(tail_start, len(values)):
            row_sum += (maximum - values[np.uint64(column)]) * row_weights[np.uint64(column)]
        sums[row] = row_sum


def sum_weighted_gaps(logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `(row.max() - row) @ weights[row.argmax()]` for each row of `logits`."""
    sums = np.empty(len(logits))
    _sum_weighted_gaps(to_float32_rows(logits), to_float32_rows(weights), sums)
    return sums
