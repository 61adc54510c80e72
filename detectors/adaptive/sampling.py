"""Select the rows to learn from, with their folds and weights. Nothing depends on the order of the rows."""

from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.runtime.random import derive_root_key

FOLD_COUNT = 16
_MAX_ROWS_PER_SIDE = 1 << 15
_KEY_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_TYPICAL_QUANTILE = 0.4
_SHIFT_STANDARD_ERRORS = 3


class Sample(NamedTuple):
    """Distinct known rows and distinct pool rows, in an order that their content determines."""

    indices: np.ndarray  # Into the known rows followed by the pool.
    is_pool: np.ndarray
    folds: np.ndarray
    weights: np.ndarray  # Those of a group sum to 1, because its rows are not independent evidence.


def _find_units(hashes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the connected component of each row, where rows with one hash or one group are connected."""
    hash_indices = np.unique(hashes, return_inverse=True)[1]
    if groups.max() + 1 == len(groups):
        return hash_indices
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = np.ones(len(hashes), bool), (hash_indices, len(hashes) + groups)
    graph = coo_array(edges, shape=(2 * len(hashes), 2 * len(hashes)))
    return connected_components(graph, directed=False)[1][hash_indices]


def _number_groups(groups: np.ndarray | None, row_count: int) -> np.ndarray:
    return np.arange(row_count) if groups is None else np.unique(groups, return_inverse=True)[1]


def select_sample(
    known_hashes: np.ndarray,
    known_groups: np.ndarray | None,
    pool_hashes: np.ndarray,
    pool_groups: np.ndarray | None,
    seed: int,
) -> tuple[Sample, np.ndarray]:
    """Return the sample, and the fold of every pool row. Copies of a row share a fold, as a group does."""
    known_count = len(known_hashes)
    keys = (np.concatenate([known_hashes, pool_hashes]) ^ derive_root_key(seed)) * _KEY_MULTIPLIER
    groups = _number_groups(known_groups, known_count)
    groups = np.concatenate([groups, groups.max() + 1 + _number_groups(pool_groups, len(pool_hashes))])
    units = _find_units(keys, groups)
    unit_keys = np.full(units.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(unit_keys, units, keys)
    folds = (unit_keys.argsort().argsort() % FOLD_COUNT)[units]
    known_indices, pool_indices = (
        np.unique(side_keys, return_index=True)[1][:_MAX_ROWS_PER_SIDE]
        for side_keys in np.split(keys, [known_count])
    )
    indices = np.concatenate([known_indices, known_count + pool_indices])
    is_pool = indices >= known_count
    side_units = 2 * units[indices] + is_pool
    weights = 1 / np.bincount(side_units)[side_units]
    return Sample(indices, is_pool, folds[indices], weights), folds[known_count:]


def match_class_proportions(
    sample: Sample, known_labels: np.ndarray, nearest_classes: np.ndarray, distances: np.ndarray
) -> Sample:
    """Reweight the known rows to the pool's class proportions, as far as those differ beyond chance.

    The proportions are counted among the typical rows of each class, of which few are novel or misclassified.

    Args:
        sample: The rows, with their weights.
        known_labels: The label of each known row of `sample`.
        nearest_classes: The predicted label of each row of `sample`.
        distances: A novelty score of each row of `sample`.
    """
    is_pool, label_count = sample.is_pool, max(known_labels.max(), nearest_classes.max()) + 1
    labels = np.unique(known_labels)
    thresholds = np.full(label_count, -np.inf)
    for label in np.intersect1d(labels, nearest_classes[~is_pool]):
        thresholds[label] = np.quantile(distances[~is_pool & (nearest_classes == label)], _TYPICAL_QUANTILE)
    typical_weights = sample.weights * (distances <= thresholds[nearest_classes])
    pool_counts = np.bincount(nearest_classes, typical_weights * is_pool, label_count)
    known_counts = np.bincount(nearest_classes, typical_weights * ~is_pool, label_count)
    is_counted = known_counts > 0
    if not pool_counts.any() or is_counted.sum() < 2:
        return sample
    pool_counts, known_counts = pool_counts[is_counted], known_counts[is_counted]
    size_ratio = pool_counts.sum() / known_counts.sum()
    expected_counts = size_ratio * known_counts
    chi_square = ((pool_counts - expected_counts) ** 2 / (size_ratio * (pool_counts + known_counts))).sum()
    degrees_of_freedom = len(known_counts) - 1
    threshold = degrees_of_freedom + _SHIFT_STANDARD_ERRORS * np.sqrt(2 * degrees_of_freedom)
    if chi_square <= threshold:
        return sample
    # James-Stein shrinkage of the ratios towards 1.
    ratios = np.ones(label_count)
    ratios[is_counted] += (1 - threshold / chi_square) * (pool_counts / expected_counts - 1)
    weights, row_ratios = sample.weights.copy(), ratios[known_labels]
    # The weights sum to the effective sample size, so that the likelihood does not overstate the evidence.
    known_weights = weights[~is_pool] * row_ratios
    weights[~is_pool] = known_weights * known_weights.sum() / (known_weights * row_ratios).sum()
    return sample._replace(weights=weights)
