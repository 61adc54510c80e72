"""Cluster the novel rows, and choose the number of clusters by their silhouette."""

from typing import NamedTuple

import numpy as np

from openset_oracle.detectors.grouping import select_sample_mask
from openset_oracle.kernels.linalg.rowwise import normalize_rows
from openset_oracle.kernels.runtime.threads import limit_blas_threads

MAX_SAMPLE_COUNT = 1000
_COMPONENT_COUNT = 24
_CLUSTER_COUNTS = (*range(2, 13), 14, 16, 18, 20, 23, 26, 30, 35, 40, 50)
_MIN_MEAN_CLUSTER_SIZE = 8
_MIN_CLUSTER_SIZE = 3
_LLOYD_ITERATION_COUNT = 5
# The silhouette must exceed that of one Gaussian by this much, plus two standard errors.
_MIN_SILHOUETTE_GAIN = 0.03
# Real classes have substructure, which raises the gain of ever smaller clusters.
_PENALTY_PER_DOUBLING = 0.02


class ClusterModel(NamedTuple):
    """Centroids in the principal components `axes` of unit-norm embeddings."""

    axes: np.ndarray
    centroids: np.ndarray

    def assign_rows(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of the nearest centroid for each of `embeddings`, and its squared distance."""
        with limit_blas_threads():
            distances = _compute_squared_distances(normalize_rows(embeddings) @ self.axes, self.centroids)
        return distances.argmin(axis=1), distances.min(axis=1)


def fit_clusters(embeddings: np.ndarray, seed: int) -> ClusterModel:
    """Cluster `embeddings`. The result has one centroid unless they are more clustered than a Gaussian."""
    rows = normalize_rows(embeddings[select_sample_mask(len(embeddings), MAX_SAMPLE_COUNT)]).astype(
        np.float64
    )
    with limit_blas_threads():
        centered = rows - rows.mean(axis=0)
        if len(rows) < rows.shape[1]:
            axes = np.linalg.svd(centered, full_matrices=False)[2][:_COMPONENT_COUNT].T
        else:
            axes = np.linalg.eigh(centered.T @ centered)[1][:, ::-1][:, :_COMPONENT_COUNT]
        points = rows @ axes
        cluster_counts = [count for count in _CLUSTER_COUNTS if count * _MIN_MEAN_CLUSTER_SIZE <= len(points)]
        best_centroids, best_gain = points.mean(axis=0, keepdims=True), 0.0
        if cluster_counts and np.ptp(points, axis=0).any():
            gaussian_points = np.random.default_rng(seed).normal(size=points.shape) * points.std(axis=0)
            for (centroids, silhouettes), (_, gaussian_silhouettes) in zip(
                _list_partitions(points, cluster_counts),
                _list_partitions(gaussian_points, cluster_counts),
                strict=True,
            ):
                gain = silhouettes.mean() - gaussian_silhouettes.mean()
                gain -= _PENALTY_PER_DOUBLING * np.log2(max(1, len(centroids) / 2))
                standard_error = np.sqrt((silhouettes.var() + gaussian_silhouettes.var()) / len(points))
                if gain > max(best_gain, _MIN_SILHOUETTE_GAIN + 2 * standard_error):
                    best_centroids, best_gain = centroids, gain
    return ClusterModel(axes, best_centroids)


def _compute_squared_distances(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    norms = np.square(points).sum(axis=1)[:, None] + np.square(centers).sum(axis=1)
    return (norms - 2 * points @ centers.T).clip(0)


def _list_partitions(points: np.ndarray, cluster_counts: list[int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the centroids and the silhouettes of k-means from Ward's cuts at `cluster_counts`."""
    from scipy.cluster.hierarchy import fcluster, ward  # A batch without novel rows skips this import.

    distances = np.sqrt(_compute_squared_distances(points, points)).astype(np.float32)
    tree, partitions = ward(points), []
    for cluster_count in cluster_counts:
        labels = fcluster(tree, cluster_count, "maxclust")
        for _ in range(_LLOYD_ITERATION_COUNT):
            sizes = np.bincount(labels)
            members = labels[:, None] == np.flatnonzero(sizes >= _MIN_CLUSTER_SIZE)
            centroids = members.T @ points / members.sum(axis=0)[:, None]
            labels = _compute_squared_distances(points, centroids).argmin(axis=1)
        partitions.append((centroids, _compute_silhouettes(distances, labels)))
    return partitions


def _compute_silhouettes(distances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    members = labels[:, None] == np.unique(labels)
    if members.shape[1] == 1:
        return np.zeros(len(labels))
    mean_distances = distances @ members.astype(np.float32) / np.maximum(members.sum(axis=0) - members, 1)
    inner, outer = mean_distances[members], np.where(members, np.inf, mean_distances).min(axis=1)
    return (outer - inner) / np.maximum(inner, outer).clip(1e-30)
