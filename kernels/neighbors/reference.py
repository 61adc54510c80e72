"""The reference rows of a search, which are scaled on use so that they need no copy, and exact distances."""

from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.runtime.compilation import inline
from openset_oracle.kernels.runtime.layout import (
    CACHE_LINE_BYTES,
    decode_float,
    to_float32_rows,
    to_kernel_rows,
)
from openset_oracle.kernels.runtime.simd import (
    HAS_FLOAT16_CONVERSION,
    broadcast_scalar,
    load_vector,
    multiply_add,
    prefetch_element,
    reduce_sum,
)

_LANE_COUNT = 32


class ReferenceRows(NamedTuple):
    """One of the two matrices has no rows, so that one compiled kernel serves both types."""

    float32_rows: np.ndarray
    float16_bits: np.ndarray
    scales: np.ndarray  # float32: the factor of each row


def create_reference(rows: np.ndarray, scales: np.ndarray | None) -> ReferenceRows:
    """Refer to `rows`, each multiplied by its entry of `scales` if those are given."""
    rows = to_kernel_rows(rows) if HAS_FLOAT16_CONVERSION else to_float32_rows(rows)
    float32_rows, float16_bits = (
        rows if rows.dtype == dtype else np.empty((0, rows.shape[1]), dtype)
        for dtype in (np.float32, np.uint16)
    )
    scales = np.ones(len(rows)) if scales is None else scales
    return ReferenceRows(float32_rows, float16_bits, scales.astype(np.float32))


def read_reference(reference: ReferenceRows, indices: np.ndarray) -> np.ndarray:
    """Return the scaled float32 rows at the integer array `indices`."""
    matrix = (
        reference.float32_rows if len(reference.float32_rows) else reference.float16_bits.view(np.float16)
    )
    rows = to_float32_rows(matrix[indices])
    rows *= reference.scales[indices, None]
    return rows


@inline
def _sum_squared_differences(query: np.ndarray, values: np.ndarray, scale: np.float32) -> np.float32:
    partial_sums = broadcast_scalar(0, _LANE_COUNT)
    tail_start = len(query) - len(query) % _LANE_COUNT
    for column in range(0, tail_start, _LANE_COUNT):
        differences = (
            load_vector(query, column, _LANE_COUNT) - load_vector(values, column, _LANE_COUNT) * scale
        )
        partial_sums = multiply_add(differences, differences, partial_sums)
    squared_distance = reduce_sum(partial_sums)
    for column in range(tail_start, len(query)):
        difference = query[column] - decode_float(values[column]) * scale
        squared_distance += difference * difference
    return squared_distance


@inline
def compute_squared_distance(query: np.ndarray, reference: ReferenceRows, row: int) -> np.float32:
    """Return the squared distance from `query` to the reference `row`, by subtraction."""
    if HAS_FLOAT16_CONVERSION and len(reference.float16_bits):
        return _sum_squared_differences(query, reference.float16_bits[row], reference.scales[row])
    return _sum_squared_differences(query, reference.float32_rows[row], reference.scales[row])


@inline
def _prefetch_values(values: np.ndarray) -> None:
    for column in range(0, len(values), CACHE_LINE_BYTES // values.itemsize):
        prefetch_element(values, column)


@inline
def prefetch_row(reference: ReferenceRows, row: int) -> None:
    """Start to load the `row` of `reference` into the cache."""
    if len(reference.float16_bits):
        _prefetch_values(reference.float16_bits[row])
    else:
        _prefetch_values(reference.float32_rows[row])
