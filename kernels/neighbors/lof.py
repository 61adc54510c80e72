"""The local outlier factor (Breunig et al., 2000) of query rows."""

from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.neighbors.search import Neighbors


class LocalDensities(NamedTuple):
    """For each reference row, the distance to its k-th neighbor and its local reachability density."""

    k_distances: np.ndarray
    densities: np.ndarray


def _compute_mean_reachability(neighbors: Neighbors, k_distances: np.ndarray) -> np.ndarray:
    return np.maximum(neighbors.distances, k_distances[neighbors.indices]).mean(axis=1, dtype=np.float64)


def compute_local_densities(neighbors: Neighbors) -> LocalDensities:
    """Summarize the `neighbors` of the reference rows, which must be distinct to have finite densities."""
    k_distances = np.maximum(neighbors.distances[:, -1], np.finfo(np.float32).tiny)
    return LocalDensities(k_distances, 1 / _compute_mean_reachability(neighbors, k_distances))


def compute_local_outlier_factor(reference: LocalDensities, neighbors: Neighbors) -> np.ndarray:
    """Return the mean density in `reference` of each query's `neighbors`, divided by the query's density."""
    mean_densities = reference.densities[neighbors.indices].mean(axis=1)
    return mean_densities * _compute_mean_reachability(neighbors, reference.k_distances)
