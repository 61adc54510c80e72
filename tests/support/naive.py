"""Slow, obviously correct reference implementations, each named after the kernel that it checks.

They use the same random streams as the kernels, and share no code with them except `derive_root_key`.
"""

import math

import numpy as np

from openset_oracle.kernels.runtime.random import derive_root_key


def draw_bits(key, index):
    bits = (int(key) + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def draw_integer(key, index, upper_bound):
    return (draw_bits(key, index) >> 32) * upper_bound >> 32


def draw_uniform(key, index):
    return (draw_bits(key, index) >> 11) / 2**53


def _shuffle_items(items, key):
    items = list(items)
    for index in range(len(items)):
        source_index = index + draw_integer(key, index, len(items) - index)
        items[index], items[source_index] = items[source_index], items[index]
    return items


def _draw_bootstrap(row_count, key):
    return np.array([draw_integer(key, index, row_count) for index in range(row_count)])


def bootstrap_auroc(scores, is_unknown, replicate_count, seed):
    """Return the AUROC of one detector in each replicate, by comparing all pairs."""
    known_scores, unknown_scores = scores[~is_unknown], scores[is_unknown]
    aurocs = []
    for replicate in range(replicate_count):
        key = draw_bits(derive_root_key(seed), replicate)
        known = known_scores[_draw_bootstrap(len(known_scores), draw_bits(key, 0))]
        unknown = unknown_scores[_draw_bootstrap(len(unknown_scores), draw_bits(key, 1))]
        aurocs.append(np.mean((unknown[:, None] > known) + 0.5 * (unknown[:, None] == known)))
    return aurocs


def query_neighbors(reference, queries, k, exclude_self=False):
    """Return the row indices and the distances of `NeighborIndex.query`, by brute force."""
    distances = np.array([np.linalg.norm(reference.astype(float) - query, axis=1) for query in queries])
    if exclude_self:
        np.fill_diagonal(distances, np.inf)
    rows = distances.argsort(axis=1, kind="stable")[:, :k]
    return rows, np.take_along_axis(distances, rows, axis=1)


def _compute_average_path_length(size):
    if size <= 2:
        return size - 1
    return 2 * (math.log(size - 1) + np.euler_gamma) - 2 * (size - 1) / size


def _compute_isolation_path_lengths(sample, queries, max_depth, tree_key):
    split_count = 0

    def visit_node(node_rows, depth, node_id):
        nonlocal split_count
        key = draw_bits(tree_key, node_id)
        features = _shuffle_items(range(sample.shape[1]), draw_bits(key, 0))
        varying_features = [feature for feature in features if np.ptp(node_rows[:, feature]) > 0]
        if not varying_features or depth == max_depth:
            return np.full(len(queries), depth + _compute_average_path_length(len(node_rows)))
        feature = varying_features[0]
        values = node_rows[:, feature].astype(float)
        threshold = np.float32(values.min() + draw_uniform(key, 1) * np.ptp(values))
        split_count += 1
        left_id = 2 * split_count
        left_lengths = visit_node(node_rows[values <= threshold], depth + 1, left_id)
        right_lengths = visit_node(node_rows[values > threshold], depth + 1, left_id + 1)
        return np.where(queries[:, feature] <= threshold, left_lengths, right_lengths)

    return visit_node(sample, 0, 1)


def fit_score_isolation_forests(latents, groups, queries, config, seed):
    """Return the minimum score over `groups`, from recursively built trees."""
    tree_count, max_sample_size, max_depth = config
    group_scores = []
    for group in groups:
        group_key = derive_root_key(seed) ^ derive_root_key(int(group[0]))
        sample_size, total_lengths = min(max_sample_size, len(group)), 0
        for tree in range(tree_count):
            tree_key = draw_bits(group_key, tree)
            sample = latents[_shuffle_items(group, draw_bits(tree_key, 0))[:sample_size]]
            total_lengths += _compute_isolation_path_lengths(sample, queries, max_depth, tree_key)
        group_scores.append(2 ** -(total_lengths / tree_count / _compute_average_path_length(sample_size)))
    return np.min(group_scores, axis=0)


def _find_best_threshold(bins, labels):
    """Return the float32 purity and the highest left bin of the best split on one feature."""
    best_purity, best_threshold = 0, None
    for threshold in np.unique(bins)[:-1]:
        left, right = np.bincount(labels[bins <= threshold]), np.bincount(labels[bins > threshold])
        numerator = (left @ left) * right.sum() + (right @ right) * left.sum()
        purity = np.float32(numerator / (left.sum() * right.sum()))
        if purity > best_purity:
            best_purity, best_threshold = purity, int(threshold)
    return best_purity, best_threshold


def _predict_subtree(bins, labels, query_bins, key):
    width = bins.shape[1]
    features, features_per_node = _shuffle_items(range(width), draw_bits(key, 0)), math.isqrt(width)
    is_pure = len(set(labels)) == 1
    for start in range(0, 0 if is_pure else width, features_per_node):
        splits = [
            (*_find_best_threshold(bins[:, feature], labels), feature)
            for feature in features[start : start + features_per_node]
        ]
        purity, threshold, feature = max(splits, key=lambda split: split[0])
        if purity:
            is_left = bins[:, feature] <= threshold
            midpoint = (threshold + int(bins[~is_left, feature].min())) // 2
            left_votes = _predict_subtree(bins[is_left], labels[is_left], query_bins, draw_bits(key, 1))
            right_votes = _predict_subtree(bins[~is_left], labels[~is_left], query_bins, draw_bits(key, 2))
            return np.where(query_bins[:, feature] <= midpoint, left_votes, right_votes)
    return np.full(len(query_bins), np.mean(labels == 0))


def fit_predict_forest(binned, targets, tree_count, seed):
    """Build every tree in full, on a bootstrap sample with repeated rows instead of weights."""
    order = targets.argsort(kind="stable")
    bins, labels = binned.train.T[order], targets[order]
    votes = []
    for tree in range(tree_count):
        key = draw_bits(derive_root_key(seed), tree)
        rows = _draw_bootstrap(len(labels), draw_bits(key, 0))
        votes.append(_predict_subtree(bins[rows], labels[rows], binned.queries.T, draw_bits(key, 1)))
    return np.mean(votes, axis=0)
