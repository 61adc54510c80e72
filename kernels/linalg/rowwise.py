"""Statistics of each row, summed in an order that does not depend on the index of the row."""

from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.runtime.compilation import inline, kernel
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.simd import (
    broadcast_scalar,
    load_vector,
    multiply_add,
    reduce_sum,
    select_lanes,
)
from openset_oracle.kernels.runtime.threads import WorkerPool

_LANE_COUNT = 16
_VALUES_PER_BLOCK = 1 << 21


class RowStatistics(NamedTuple):
    """Statistics of each row z and its center c."""

    squared_distances: np.ndarray  # |z - c|^2
    dot_products: np.ndarray  # z . c
    l1_norms: np.ndarray  # the L1 norm of z


@inline
def reduce_row(values: np.ndarray, center: np.ndarray) -> tuple[float, float, float]:
    """Return the fields of `RowStatistics` for the row `values` and its `center`."""
    squares = products = magnitudes = zero = broadcast_scalar(0, _LANE_COUNT)
    tail_start = len(values) - len(values) % _LANE_COUNT
    for column in range(0, tail_start, _LANE_COUNT):
        vector, center_vector = (
            load_vector(values, column, _LANE_COUNT),
            load_vector(center, column, _LANE_COUNT),
        )
        squares = multiply_add(vector - center_vector, vector - center_vector, squares)
        products = multiply_add(vector, center_vector, products)
        magnitudes = magnitudes + select_lanes(vector > zero, vector, zero - vector)
    squared_distance, dot_product, l1_norm = reduce_sum(squares), reduce_sum(products), reduce_sum(magnitudes)
    for column in range(tail_start, len(values)):
        squared_distance += (values[column] - center[column]) * (values[column] - center[column])
        dot_product += values[column] * center[column]
        l1_norm += abs(values[column])
    return squared_distance, dot_product, l1_norm


@kernel
def _reduce_rows(
    rows: np.ndarray, centers: np.ndarray, center_indices: np.ndarray, output: np.ndarray
) -> None:
    for row in range(len(rows)):
        output[row, 0], output[row, 1], output[row, 2] = reduce_row(rows[row], centers[center_indices[row]])


def compute_row_statistics(
    rows: np.ndarray, centers: np.ndarray | None = None, center_indices: np.ndarray | None = None
) -> RowStatistics:
    """Return each row's squared distance to its center, their dot product, and the row's L1 norm.

    Args:
        rows: The input matrix.
        centers: One center, or a matrix of centers. The default is the origin.
        center_indices: The index into `centers` of each row. The default is 0.
    """
    if centers is None:
        centers = np.zeros(rows.shape[1], np.float32)
    if center_indices is None:
        center_indices = np.zeros(len(rows), np.int64)
    centers, output = to_float32_rows(centers.reshape(-1, rows.shape[1])), np.empty((len(rows), 3))
    _reduce_rows(to_float32_rows(rows), centers, np.ascontiguousarray(center_indices, np.int64), output)
    return RowStatistics(output[:, 0], output[:, 1], output[:, 2])


@kernel
def _find_min_distances(rows: np.ndarray, centers: np.ndarray, output: np.ndarray) -> None:
    for row in range(len(rows)):
        output[row] = np.inf
        for center in range(len(centers)):
            output[row] = min(output[row], reduce_row(rows[row], centers[center])[0])


def compute_min_squared_distances(rows: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the squared distance from each of `rows` to the nearest of `centers`, by comparing all."""
    output = np.empty(len(rows))
    _find_min_distances(to_float32_rows(rows), to_float32_rows(centers), output)
    return output


@kernel
def _find_max_magnitude(bits: np.ndarray) -> np.float32:
    """Without the sign, the bit patterns of floats sort by magnitude, with NaN last."""
    max_bits = np.uint32(0)
    for index in range(len(bits)):
        max_bits = max(max_bits, np.uint32(bits[index] & np.uint32(0x7FFFFFFF)))
    return np.uint32(max_bits).view(np.float32)


def compute_max_magnitude(rows: np.ndarray, workers: WorkerPool) -> float:
    """Return the largest absolute value of the row-major float32 `rows`, or NaN if they have one."""
    bits = rows.reshape(-1).view(np.uint32)
    if len(bits) <= _VALUES_PER_BLOCK:
        return float(_find_max_magnitude(bits))
    maxima = workers.map_blocks(
        lambda start, stop: _find_max_magnitude(bits[start:stop]), len(bits), _VALUES_PER_BLOCK
    )
    return float(np.max(list(maxima)))


def compute_inverse_norms(rows: np.ndarray) -> np.ndarray:
    """Return the reciprocal of the L2 norm of each of `rows`, or 1 for a row of zeros."""
    norms = np.sqrt(compute_row_statistics(rows).squared_distances)
    return 1 / np.where(norms > 0, norms, 1)


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scale `rows` to unit L2 norm, in float32. A row of zeros is unchanged."""
    rows = to_float32_rows(rows)
    return rows * compute_inverse_norms(rows).astype(np.float32)[:, None]


@kernel
def _compute_top_k_weights(rows: np.ndarray, thresholds: np.ndarray, k: int, weights: np.ndarray) -> None:
    for row in range(len(rows)):
        values, threshold, row_weights = rows[row], thresholds[row], weights[row]
        greater_count = tie_count = np.int32(0)
        for column in range(len(values)):
            greater_count = np.int32(greater_count + (values[column] > threshold))
            tie_count = np.int32(tie_count + (values[column] == threshold))
        tie_weight = np.float32((k - greater_count) / tie_count)
        for column in range(len(values)):
            is_greater, is_tied = values[column] > threshold, values[column] == threshold
            row_weights[column] = np.float32(is_greater) + tie_weight * np.float32(is_tied)


def compute_top_k_weights(rows: np.ndarray, thresholds: np.ndarray, k: int) -> np.ndarray:
    """Return weights that select the `k` largest values of each row, and sum to `k`.

    Args:
        rows: The input matrix.
        thresholds: The k-th largest value of each row. Larger values get weight 1 and smaller values 0.
            Values equal to it divide the remaining weight equally.
        k: The number of values to select per row.
    """
    weights = np.empty(rows.shape, np.float32)
    _compute_top_k_weights(to_float32_rows(rows), to_float32_rows(thresholds), k, weights)
    return weights
