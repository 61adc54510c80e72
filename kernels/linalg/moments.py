"""Means, covariances and percentiles. Blocks are summed in order, so the thread count has no effect."""

import numpy as np

from openset_oracle.kernels.runtime.compilation import kernel
from openset_oracle.kernels.runtime.layout import decode_float, to_float32_rows, to_kernel_rows
from openset_oracle.kernels.runtime.threads import WorkerPool, limit_blas_threads

_MIN_ROWS_PER_BLOCK = 2048
_SUM_VALUES_PER_BLOCK = 1 << 21
_VALUES_PER_BLOCK = 1 << 18
_PERCENTILE_SAMPLE_SIZE = 100_000
# Float32 products change an eigenvalue of a correlation matrix by a few millionths.
_MIN_FLOAT32_EIGENVALUE = 2e-3
_MIN_FLOAT32_VARIANCE = 1e-20
_MIN_PILOT_ROW_COUNT = 512
_MIN_PILOT_STRIDE = 8


def _convert_inputs(
    rows: np.ndarray, scales: np.ndarray | None, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return to_kernel_rows(rows), np.ones(len(rows)) if scales is None else scales, classes.astype(np.int64)


@kernel
def _add_class_sums(rows: np.ndarray, scales: np.ndarray, classes: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(rows)):
        if classes[row] >= 0:
            values, scale, class_sum = rows[row], scales[row], sums[classes[row]]
            for column in range(len(values)):
                class_sum[column] += scale * decode_float(values[column])


def compute_class_sums(
    rows: np.ndarray,
    classes: np.ndarray,
    class_count: int,
    workers: WorkerPool,
    scales: np.ndarray | None = None,
) -> np.ndarray:
    """Return the float64 sum of the rows of each class.

    Args:
        rows: The matrix to sum.
        classes: The class index of each row. Rows of class -1 are excluded.
        class_count: The number of rows in the result.
        workers: The threads to use.
        scales: A factor for each row. The default is 1.
    """
    rows, scales, classes = _convert_inputs(rows, scales, classes)

    def sum_block(start: int, stop: int) -> np.ndarray:
        sums = np.zeros((class_count, rows.shape[1]))
        _add_class_sums(rows[start:stop], scales[start:stop], classes[start:stop], sums)
        return sums

    block_size = max(_MIN_ROWS_PER_BLOCK, _SUM_VALUES_PER_BLOCK // rows.shape[1], 16 * class_count)
    return workers.sum_blocks(sum_block, len(rows), block_size)


def convert_sums_to_means(sums: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Divide the class `sums` by the row counts in `classes`. An empty class has a mean of zero."""
    row_counts = np.bincount(classes + 1, minlength=len(sums) + 1)[1:]  # Excludes class -1.
    return sums / np.maximum(row_counts[:, None], 1)


def compute_class_means(
    rows: np.ndarray,
    classes: np.ndarray,
    class_count: int,
    workers: WorkerPool,
    scales: np.ndarray | None = None,
) -> np.ndarray:
    """Return the float64 mean of the rows of each class. The arguments are those of `compute_class_sums`."""
    return convert_sums_to_means(compute_class_sums(rows, classes, class_count, workers, scales), classes)


@kernel
def _center_rows(
    rows: np.ndarray, scales: np.ndarray, classes: np.ndarray, means: np.ndarray, output: np.ndarray
) -> None:
    for row in range(len(rows)):
        values, scale, mean, centered = rows[row], scales[row], means[classes[row]], output[row]
        for column in range(len(values)):
            centered[column] = scale * decode_float(values[column]) - mean[column]


def _is_well_conditioned(covariance: np.ndarray, min_eigenvalue: float) -> bool:
    """Return whether the correlations of the non-constant columns have no eigenvalue under `min_eigenvalue`.

    It is false also if `covariance` has overflowed or underflowed in float32.
    """
    variances = covariance.diagonal()
    if not _MIN_FLOAT32_VARIANCE < variances.max() < np.inf:
        return False
    shifted = covariance.copy()
    np.fill_diagonal(shifted, np.where(variances > 0, (1 - min_eigenvalue) * variances, 1))
    try:
        np.linalg.cholesky(shifted)
    except np.linalg.LinAlgError:
        return False
    return True


def compute_pooled_covariance(
    rows: np.ndarray,
    classes: np.ndarray,
    means: np.ndarray,
    workers: WorkerPool,
    scales: np.ndarray | None = None,
) -> np.ndarray:
    """Return the within-class covariance, in float64.

    Many rows are multiplied in float32, at twice the speed, if the result shows that this resolves the
    smallest variance. A sample predicts that, so that ill-conditioned rows are rarely multiplied twice.

    Args:
        rows: The observations.
        classes: The class index of each row.
        means: The mean of each class.
        workers: The threads to use.
        scales: A factor for each row, applied before centering. The default is 1.
    """
    rows, scales, classes = _convert_inputs(rows, scales, classes)

    row_count, width = rows.shape
    block_size = max(_MIN_ROWS_PER_BLOCK, _VALUES_PER_BLOCK // width)

    def compute_covariance(dtype: type[np.floating], stride: int = 1) -> np.ndarray:
        def compute_scatter(start: int, stop: int) -> np.ndarray:
            row_slice = slice(start * stride, stop * stride, stride)
            block, block_scales, block_classes = (
                np.ascontiguousarray(array[row_slice]) for array in (rows, scales, classes)
            )
            centered = np.empty((stop - start, width), dtype)
            _center_rows(block, block_scales, block_classes, means, centered)
            with np.errstate(over="ignore", invalid="ignore"):
                return (centered.T @ centered).astype(np.float64, copy=False)

        with np.errstate(invalid="ignore"):
            return workers.sum_blocks(compute_scatter, row_count // stride, block_size) / (
                row_count // stride
            )

    pilot_stride = row_count // max(_MIN_PILOT_ROW_COUNT, 2 * width)
    with limit_blas_threads():
        # With two rows a column, a sample's smallest eigenvalue is about a quarter of the population's.
        if pilot_stride >= _MIN_PILOT_STRIDE and _is_well_conditioned(
            compute_covariance(np.float32, pilot_stride), _MIN_FLOAT32_EIGENVALUE / 4
        ):
            covariance = compute_covariance(np.float32)
            if _is_well_conditioned(covariance, _MIN_FLOAT32_EIGENVALUE):
                return covariance
        return compute_covariance(np.float64)


def _select_interval(
    values: np.ndarray, lower_bound: float, upper_bound: float, workers: WorkerPool
) -> tuple[int, int, np.ndarray]:
    """Return the counts of values < and <= `lower_bound`, and the sorted values in (lower, upper].

    Ties at `lower_bound`, such as the zeros of a ReLU, are therefore counted and not sorted.
    """

    def filter_block(start: int, stop: int) -> tuple[int, int, np.ndarray]:
        block = to_float32_rows(values[start:stop])
        is_greater = block > lower_bound
        less_count = int(np.count_nonzero(block < lower_bound))
        less_equal_count = len(block) - int(np.count_nonzero(is_greater))
        return less_count, less_equal_count, block[is_greater & (block <= upper_bound)]

    results = workers.without_progress().map_blocks(filter_block, len(values), _VALUES_PER_BLOCK)
    less_counts, less_equal_counts, selections = zip(*results, strict=True)
    return sum(less_counts), sum(less_equal_counts), np.sort(np.concatenate(selections))


def _estimate_bounds(values: np.ndarray, percent: float) -> np.ndarray:
    """Return the percentiles `percent - 1` and `percent + 1` of a random sample of `values`."""
    indices = np.random.default_rng(0).integers(0, len(values), _PERCENTILE_SAMPLE_SIZE)
    sample = np.sort(to_float32_rows(values[indices]))
    return sample.take([int((percent + margin) / 100 * len(sample)) for margin in (-1, 1)], mode="clip")


def compute_percentile(rows: np.ndarray, percent: float, workers: WorkerPool) -> float:
    """Return `np.percentile(rows, percent)`. A sample brackets the result, so that few values are sorted.

    Args:
        rows: The values, of any shape.
        percent: The percentile, from 0 to 100.
        workers: The threads to use.
    """
    values = rows.reshape(-1)
    exact_rank = percent / 100 * (len(values) - 1)
    lower_rank, upper_rank = int(exact_rank), min(int(exact_rank) + 1, len(values) - 1)
    if len(values) <= _PERCENTILE_SAMPLE_SIZE:
        lower_bound, less_equal_count, selected = 0.0, 0, np.sort(values)
    else:
        for lower_bound, upper_bound in (_estimate_bounds(values, percent), (-np.inf, np.inf)):
            less_count, less_equal_count, selected = _select_interval(
                values, lower_bound, upper_bound, workers
            )
            if less_count <= lower_rank and upper_rank < less_equal_count + len(selected):
                break

    def get_order_statistic(rank: int) -> float:
        return float(lower_bound if rank < less_equal_count else selected[rank - less_equal_count])

    lower_value, upper_value = get_order_statistic(lower_rank), get_order_statistic(upper_rank)
    return lower_value + (upper_value - lower_value) * (exact_rank - lower_rank)
