"""Encode rows so that a few coordinates give a lower bound on their distance, and cluster them.

Rows are rotated to their principal axes, which are divided into stages. After each stage, the Cauchy-Schwarz
inequality bounds the rest of a dot product by the product of the two residual norms. Rows that are not of
low rank are encoded by `quantization` instead. This module affects only the speed of a search, not its
result.
"""

from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.neighbors.quantization import count_quantized_columns, encode_quantized
from openset_oracle.kernels.neighbors.reference import ReferenceRows, read_reference
from openset_oracle.kernels.runtime.byte_products import HAS_BYTE_PRODUCTS
from openset_oracle.kernels.runtime.compilation import kernel
from openset_oracle.kernels.runtime.threads import divide_round_up

_ROWS_PER_CLUSTER = 192
_MAX_BRUTE_FORCE_ROWS = 400  # Indexing so few rows costs more than comparing all of them.
_CLUSTERING_AXIS_COUNT = 64
_KMEANS_ITERATIONS = 3
_MIN_SAMPLE_SIZE = 4096
# With fewer rows per column, computing the principal axes costs more than they can save.
_MIN_ROWS_PER_COLUMN = 8
# Axes are kept until the residual is this fraction of the variance.
_MAX_RESIDUAL_VARIANCE = 1e-2
_MIN_AXIS_COUNT = 32
# Stages are faster only if a regression on as many columns as axes leaves this much variance, or less.
_MAX_UNEXPLAINED_VARIANCE = 0.05 if HAS_BYTE_PRODUCTS else 0.25
_PROBE_COLUMN_COUNT = 32


class Projection(NamedTuple):
    """The encoding and the clustering of a set of reference rows."""

    mean: np.ndarray
    axes: np.ndarray | None  # (width, axes), or None for no rotation
    stage_offsets: np.ndarray  # the first coordinate of each stage, and then the number of coordinates
    centroids: np.ndarray
    is_quantized: bool = False  # if so, there is one stage


def _get_max_axis_count(width: int) -> int:
    return min(width, max(_MIN_AXIS_COUNT, count_quantized_columns(width)))


def estimate_index_bytes(row_count: int, width: int) -> int:
    """Return about the largest size of the encodings of `row_count` reference rows of `width` columns."""
    return 4 * row_count * (_get_max_axis_count(width) if HAS_BYTE_PRODUCTS else width)


def _is_low_rank(sample: np.ndarray, rank: int) -> bool:
    """Return whether `rank` random columns of a centered `sample` nearly determine some further ones."""
    columns = np.random.default_rng(0).permutation(sample.shape[1])[: rank + _PROBE_COLUMN_COUNT]
    subset = sample.take(columns, axis=1)
    scatter = (subset.T @ subset).astype(np.float64)
    if not 0 < (mean_variance := np.trace(scatter) / len(scatter)) < np.inf:
        return False
    predictors, targets = scatter[:rank, :rank] + 1e-4 * mean_variance * np.eye(rank), scatter[:rank, rank:]
    total_variance = np.trace(scatter[rank:, rank:])
    explained_variance = (targets * np.linalg.solve(predictors, targets)).sum()
    return total_variance - explained_variance <= _MAX_UNEXPLAINED_VARIANCE * total_variance


def _find_principal_axes(sample: np.ndarray) -> np.ndarray | None:
    """Return the leading axes of a centered `sample`, or None if its variance is spread over too many."""
    max_axis_count = _get_max_axis_count(sample.shape[1])
    if not _is_low_rank(sample, min(max_axis_count, sample.shape[1] // 2)):
        return None
    # One step of subspace iteration approximates the leading axes at a fraction of the cost of all.
    scatter = (sample.T @ sample).astype(np.float64)
    basis = np.linalg.qr(scatter @ sample[:max_axis_count].T).Q
    variances, rotation = np.linalg.eigh(basis.T @ scatter @ basis)
    is_needed = np.cumsum(variances[::-1]) < (1 - _MAX_RESIDUAL_VARIANCE) * np.trace(scatter)
    axis_count = max(1 + int(np.count_nonzero(is_needed)), _MIN_AXIS_COUNT)
    return (basis @ rotation[:, ::-1][:, :axis_count]).astype(np.float32)


def _choose_stage_offsets(axis_count: int) -> np.ndarray:
    offsets = [0, 8, 16, 32, 48, 64, 96]
    while offsets[-1] < axis_count:
        offsets.append(offsets[-1] * 3 // 2)
    return np.array([offset for offset in offsets if offset < axis_count] + [axis_count])


def _rotate_rows(centered: np.ndarray, axes: np.ndarray | None) -> np.ndarray:
    return centered if axes is None else centered @ axes


def _find_nearest_centroids(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    similarities = points @ centroids.T
    similarities -= 0.5 * np.einsum("ij,ij->i", centroids, centroids)
    return similarities.argmax(axis=1)


def _fit_centroids(points: np.ndarray, cluster_count: int) -> np.ndarray:
    """Run a few iterations of k-means. Each centroid counts as a point, so that no cluster is empty."""
    centroids = points[:cluster_count].copy()
    for _ in range(_KMEANS_ITERATIONS):
        clusters = _find_nearest_centroids(points, centroids)
        np.add.at(centroids, clusters, points)
        centroids /= (np.bincount(clusters, minlength=cluster_count) + 1)[:, None]
    return centroids


def fit_projection(reference: ReferenceRows) -> Projection:
    """Fit the axes and the centroids on a sample of the `reference` rows."""
    row_count, width = len(reference.scales), reference.float32_rows.shape[1]
    if row_count <= _MAX_BRUTE_FORCE_ROWS:
        rows = read_reference(reference, np.arange(row_count))
        centroids = np.zeros_like(rows[:1, :_CLUSTERING_AXIS_COUNT])
        return Projection(rows.mean(axis=0), None, np.array([0, width]), centroids)
    cluster_count = divide_round_up(row_count, _ROWS_PER_CLUSTER)
    sample_size = min(row_count, max(_MIN_SAMPLE_SIZE, 2 * width, 8 * cluster_count))
    sample = read_reference(reference, np.random.default_rng(0).choice(row_count, sample_size, replace=False))
    mean = sample.mean(axis=0)
    sample -= mean
    axes = _find_principal_axes(sample) if 8 < width <= row_count / _MIN_ROWS_PER_COLUMN else None
    centroids = _fit_centroids(_rotate_rows(sample, axes)[:, :_CLUSTERING_AXIS_COUNT], cluster_count)
    if axes is None:
        column_count = count_quantized_columns(width) if HAS_BYTE_PRODUCTS else width
        return Projection(mean, None, np.array([0, column_count]), centroids, is_quantized=HAS_BYTE_PRODUCTS)
    return Projection(mean, axes, _choose_stage_offsets(axes.shape[1]), centroids)


@kernel
def _encode_stages(
    rotated: np.ndarray,
    squared_norms: np.ndarray,
    stage_offsets: np.ndarray,
    tolerance: float,
    output: np.ndarray,
) -> None:
    """Both kinds of norm are biased by `tolerance`, so that a rounding error never prunes a pair."""
    for row in range(len(rotated)):
        squared_residual = np.float64(squared_norms[row])
        for stage in range(len(stage_offsets) - 1):
            for axis in range(stage_offsets[stage], stage_offsets[stage + 1]):
                output[row, axis + stage] = rotated[row, axis]
                squared_residual -= np.float64(rotated[row, axis]) ** 2
            residual_norm = np.sqrt(max(squared_residual, 0.0) + tolerance * squared_norms[row])
            output[row, stage_offsets[stage + 1] + stage] = residual_norm
        output[row, -1] = -0.5 * (1 - tolerance) * squared_norms[row]


def get_tolerance(width: int) -> float:
    """Return twice the worst rounding error of a float32 dot product of `width`, relative to the norms."""
    return (width + 64) * 2.0**-23


def encode_rows(rows: np.ndarray, projection: Projection) -> np.ndarray:
    """Return the float32 encoding of `rows` under `projection`.

    Each stage has its coordinates and then the residual norm. The last column is the norm term: minus half
    the squared norm.
    """
    stage_offsets, centered = projection.stage_offsets, rows - projection.mean
    encoded = np.empty((len(rows), stage_offsets[-1] + len(stage_offsets)), np.float32)
    if projection.is_quantized:
        encode_quantized(centered, encoded)
    else:
        rotated, squared_norms = _rotate_rows(centered, projection.axes), np.vecdot(centered, centered)
        _encode_stages(rotated, squared_norms, stage_offsets, get_tolerance(rows.shape[1]), encoded)
    return encoded


def assign_clusters(rows: np.ndarray, projection: Projection) -> np.ndarray:
    """Return the index of the nearest centroid of `projection` for each of `rows`."""
    if len(projection.centroids) == 1:
        return np.zeros(len(rows), np.int64)
    if projection.axes is None:
        points = rows[:, :_CLUSTERING_AXIS_COUNT] - projection.mean[:_CLUSTERING_AXIS_COUNT]
    else:
        points = (rows - projection.mean) @ projection.axes[:, :_CLUSTERING_AXIS_COUNT]
    return _find_nearest_centroids(points, projection.centroids)


def sort_clusters(query_clusters: np.ndarray, centroids: np.ndarray, group_size: int) -> np.ndarray:
    """Return all clusters by ascending distance, for each `group_size` consecutive `query_clusters`.

    Scanning the near ones first prunes more.
    """
    group_starts = np.arange(0, len(query_clusters), group_size)
    if len(centroids) == 1:
        return np.zeros((len(group_starts), 1), np.int64)
    distinct_clusters, indices = np.unique(query_clusters, return_inverse=True)
    query_centroids = centroids[distinct_clusters]
    norm_sums = np.vecdot(query_centroids, query_centroids)[:, None] + np.vecdot(centroids, centroids)
    squared_distances = norm_sums - 2 * query_centroids @ centroids.T
    return np.minimum.reduceat(squared_distances[indices], group_starts).argsort(axis=1)
