"""Find rows that are copies of other rows up to noise, as after a second encoding or a rounding.

A row's *distance ratio* is its distance to the nearest reference row over that to the second nearest. A near
copy has a ratio near 0 at any scale. Chance gives such ratios too, on few columns or in data with natural
repeats, so rows count as copies only where they are far more frequent than chance predicts.
"""

import numpy as np

from openset_oracle.detectors.grouping import select_sample_mask
from openset_oracle.kernels.hashing import hash_rows
from openset_oracle.kernels.linalg.products import apply_linear
from openset_oracle.kernels.neighbors.search import NeighborIndex
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.threads import WorkerPool, limit_blas_threads

# Public data sets repeat a few images across their splits. A larger fraction is a leak.
MAX_NATURAL_DUPLICATE_FRACTION = 0.01
_MAX_COPY_RATIO = 0.4
_MAX_LOW_DIMENSION_COPY_RATIO = 0.25
_MIN_HIGH_DIMENSION = 6
_DIMENSION_NEIGHBOR_COUNT = 40
# The top principal axes keep most of the distance between rows, and little of a copy's noise. They also make
# the search cheap at any width.
_PROJECTED_WIDTH = 16
_POWER_ITERATION_COUNT = 3
_SAMPLE_SIZE = 1000
_MIN_REFERENCE_COUNT = 4


def find_near_copies(latents: np.ndarray, reference: np.ndarray, workers: WorkerPool) -> np.ndarray:
    """Return the mask of `latents` that are near copies of a row of `reference`, and not equal to it.

    It is all false unless a sample has significantly more of them than chance explains. `workers` are the
    threads for the search.
    """
    no_copies = np.zeros(len(latents), bool)
    axes = _estimate_principal_axes(reference) if reference.shape[1] > _PROJECTED_WIDTH else None

    def project_rows(rows: np.ndarray) -> np.ndarray:
        if axes is None:
            return to_float32_rows(rows)
        return apply_linear(rows, axes, np.zeros(len(axes)), workers)

    # A duplicate in the reference would be the second nearest row, and give a copy a ratio of 1.
    projected_reference = project_rows(reference)
    distinct_indices = np.unique(hash_rows(projected_reference), return_index=True)[1]
    if len(distinct_indices) < _MIN_REFERENCE_COUNT:
        return no_copies
    projected_reference = projected_reference[np.sort(distinct_indices)]
    index = NeighborIndex(projected_reference, workers)

    # The first neighbor of a reference row is itself.
    neighbor_count = min(1 + _DIMENSION_NEIGHBOR_COUNT, len(projected_reference))
    distances = index.query(_sample_rows(projected_reference), neighbor_count, workers).distances[:, 1:]
    dimension = _estimate_intrinsic_dimension(distances)
    max_ratio = _MAX_COPY_RATIO if dimension >= _MIN_HIGH_DIMENSION else _MAX_LOW_DIMENSION_COPY_RATIO
    # The reference rows repeat each other as often as new rows would repeat them.
    chance_fraction = (np.count_nonzero(_compute_ratios(distances) < max_ratio) + 1) / len(distances)

    neighbors = index.query(project_rows(_sample_rows(latents)), 2, workers)
    ratios = _compute_ratios(neighbors.distances)
    # New rows fall near the points of a grid, which do not repeat each other. That chance decays with the
    # dimension, and is about that of the next larger ratios at most, whereas copies are a spike at 0.
    adjacent_fraction = np.mean((ratios >= max_ratio) & (ratios < 2 * max_ratio))
    chance_fraction = max(chance_fraction, min(adjacent_fraction, _MAX_COPY_RATIO**dimension))
    allowed_count = (MAX_NATURAL_DUPLICATE_FRACTION + 2 * chance_fraction) * len(ratios)
    # Many rows around one reference row are a cluster that the reference undersamples, so they count once.
    copied_count = len(np.unique(neighbors.indices[ratios < max_ratio, 0]))
    if copied_count <= allowed_count + 3 * np.sqrt(allowed_count) + 1:
        return no_copies
    return _compute_ratios(index.query(project_rows(latents), 2, workers).distances) < max_ratio


def _compute_ratios(distances: np.ndarray) -> np.ndarray:
    """Return the distance ratio of each row of neighbor `distances`. An exact duplicate gets 1."""
    nearest, second = distances[:, :2].T
    return np.divide(nearest, second, out=np.ones_like(nearest), where=nearest > 0)


def _estimate_intrinsic_dimension(distances: np.ndarray) -> float:
    """Return the exponent at which the neighbor count grows with `distances`, or 0 for too few neighbors."""
    if distances.shape[1] < _DIMENSION_NEIGHBOR_COUNT:
        return 0.0
    growth = np.median(distances[:, -1] / distances[:, 1].clip(min=1e-20).astype(float))
    return float(np.log(_DIMENSION_NEIGHBOR_COUNT / 2) / np.log(max(growth, 1.01)))


def _sample_rows(rows: np.ndarray) -> np.ndarray:
    return rows[select_sample_mask(len(rows), _SAMPLE_SIZE)]


def _estimate_principal_axes(rows: np.ndarray) -> np.ndarray:
    """Return `_PROJECTED_WIDTH` orthonormal axes, by subspace iteration on a sample of `rows`."""
    sample = _sample_rows(rows).astype(np.float64)
    sample -= sample.mean(axis=0)
    basis = np.random.default_rng(0).normal(size=(sample.shape[1], _PROJECTED_WIDTH))
    with limit_blas_threads():
        for _ in range(_POWER_ITERATION_COUNT):
            basis = np.linalg.qr(sample.T @ (sample @ basis))[0]
    return np.ascontiguousarray(basis.T)
