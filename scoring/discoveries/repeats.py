"""Find the rows of a batch that repeat an earlier row, exactly or up to rounding.

The learner would take a tight group of such rows for a new class, since no val row is as close to them.
"""

import numpy as np

from openset_oracle.detectors.grouping import select_sample_mask
from openset_oracle.kernels.hashing import hash_rows
from openset_oracle.kernels.linalg.products import apply_linear
from openset_oracle.kernels.runtime.threads import WorkerPool

# The largest distance of a repeat, as a fraction of the rows' RMS distance from their mean. With few columns,
# different rows come closer by chance.
_TOLERANCE, _NARROW_TOLERANCE, _MIN_WIDE_COLUMN_COUNT = 0.02, 1e-4, 16
# Rows are compared only within a cell of a grid on random axes. Shifted grids catch those across a boundary.
_AXIS_COUNT, _GRID_COUNT, _CELL_SIZE_PER_TOLERANCE = 8, 6, 12
_SAMPLE_SIZE = 1000


def find_first_indices(latents: np.ndarray, hashes: np.ndarray, workers: WorkerPool) -> np.ndarray:
    """Return the index of the first repeat of each row of `latents`, whose hashes are `hashes`."""
    first_indices = _find_first_equal(hashes)
    indices = np.flatnonzero(first_indices == np.arange(len(hashes)))
    sample = latents[indices[select_sample_mask(len(indices), _SAMPLE_SIZE)]].astype(np.float64)
    column_count = latents.shape[1]
    tolerance = _TOLERANCE if column_count >= _MIN_WIDE_COLUMN_COUNT else _NARROW_TOLERANCE
    if not (max_distance := tolerance * np.sqrt(sample.var(axis=0).sum())) > 0:
        return first_indices

    def compute_distances(rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        return np.linalg.norm(latents[rows] - latents[other_rows], axis=1)

    rng = np.random.default_rng(0)
    axes = rng.normal(size=(_AXIS_COUNT, column_count)) / (_CELL_SIZE_PER_TOLERANCE * max_distance)
    coordinates = apply_linear(latents, axes, -axes @ sample.mean(axis=0), workers)
    for offsets in rng.random((_GRID_COUNT, _AXIS_COUNT), np.float32):
        partners = indices[_find_first_equal(hash_rows(np.floor(coordinates[indices] + offsets)))]
        if (is_repeat := partners != indices).any():
            distances = workers.map_rows(compute_distances, indices[is_repeat], partners[is_repeat])
            is_repeat[is_repeat] = distances <= max_distance
            first_indices[indices[is_repeat]] = partners[is_repeat]
            first_indices, indices = first_indices[first_indices], indices[~is_repeat]
    return first_indices


def _find_first_equal(hashes: np.ndarray) -> np.ndarray:
    _, first_indices, value_indices = np.unique(hashes, return_index=True, return_inverse=True)
    return first_indices[value_indices]
