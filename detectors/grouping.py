"""Partition row indices by class or into folds, or sample them."""

from collections.abc import Sequence

import numpy as np


def group_rows_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    """Return the row indices of each value in `labels`. Both labels and indices are in ascending order."""
    order = labels.argsort(kind="stable")
    boundaries = np.flatnonzero(np.diff(labels[order])) + 1
    return {int(labels[indices[0]]): indices for indices in np.split(order, boundaries)}


def compute_median_class_size(labels: np.ndarray) -> float:
    """Return the median, over the rows, of the size of a row's class in `labels`."""
    return float(np.median(np.bincount(labels)[labels]))


def select_sample_mask(row_count: int, max_count: int) -> np.ndarray:
    """Return a mask of at most `max_count` of `row_count` rows. It depends on these counts alone."""
    mask = np.zeros(row_count, bool)
    mask[np.random.default_rng(0).choice(row_count, min(row_count, max_count), replace=False)] = True
    return mask


def assign_folds(
    labels: np.ndarray, groups: np.ndarray | None, is_known: np.ndarray, fold_count: int, seed: int
) -> np.ndarray:
    """Return the fold index of each row, stratified by class.

    Args:
        labels: The class of each row.
        groups: The group of each row, or None. All rows of a group get the same fold.
        is_known: Whether each row is known. Known and unknown rows are each spread evenly.
        fold_count: The number of folds.
        seed: Seeds the order within a class.
    """
    # A unit is a group, or a row if there are no groups.
    unit_by_row = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
    unit_labels = np.zeros(unit_by_row.max() + 1, int)
    unit_labels[unit_by_row] = labels
    has_unknown_rows = np.bincount(unit_by_row, ~is_known) > 0
    random_keys = np.random.default_rng(seed).random(len(unit_labels))
    order = np.lexsort((random_keys, unit_labels, has_unknown_rows))
    return (order.argsort() % fold_count)[unit_by_row]


def assign_dataset_labels(class_names: Sequence[str]) -> np.ndarray:
    """Return, for each of `class_names`, the index of the first class of its data set.

    The classes of an added data set are named like `mnist/7`. Any other class is a data set by itself.
    """
    first_indices: dict[str, int] = {}
    prefixes = ["".join(name.partition("/")[:2]) for name in class_names]
    return np.array([first_indices.setdefault(prefix, index) for index, prefix in enumerate(prefixes)])
