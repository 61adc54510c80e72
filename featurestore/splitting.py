"""Assign rows to splits at random. Each class has its own generator, so no class affects another."""

from collections.abc import Sequence

import numpy as np

from openset_oracle.common.errors import InputError

SPLIT_DTYPE = np.dtype("U5")
NO_SPLIT = ""
_MIN_STRATUM_SIZE = 3  # A smaller stratum contributes nothing to a 20% split.


def assign_stratified(
    labels: np.ndarray, fraction: float, sampled_splits: Sequence[str], default_split: str, seed: int
) -> np.ndarray:
    """Return the split name of each row.

    Args:
        labels: The non-negative class index of each row.
        fraction: The fraction of every class that each of `sampled_splits` receives.
        sampled_splits: The splits to sample, in order.
        default_split: The split of the remaining rows.
        seed: Seeds the generator of each class, together with the class index.
    """
    row_splits = np.full(len(labels), default_split, SPLIT_DTYPE)
    order = labels.argsort(kind="stable")
    classes, starts = np.unique(labels[order], return_index=True)
    for label, class_rows in zip(classes.tolist(), np.split(order, starts[1:]), strict=False):
        shuffled_rows = np.random.default_rng([seed, label]).permutation(class_rows)
        sample_size = round(fraction * len(shuffled_rows))
        for index, split in enumerate(sampled_splits):
            row_splits[shuffled_rows[index * sample_size : (index + 1) * sample_size]] = split
    return row_splits


def assign_val_and_test(labels: np.ndarray, seed: int) -> np.ndarray:
    """Assign half of each class in `labels` to val and half to test, at random from `seed`."""
    return assign_stratified(labels, 0.5, ["val"], "test", seed)


def draw_splits(labels: np.ndarray, is_known: np.ndarray, groups: np.ndarray | None, seed: int) -> np.ndarray:
    """Return the split name of each row: known rows 60/20/20, unknown rows half val and half test.

    Args:
        labels: The non-negative class index of each row.
        is_known: Whether each row has a known class.
        groups: The group of each row, or None. A group stays in one split. If a group with unknown rows is
            assigned to train, those rows get `NO_SPLIT`.
        seed: Seeds the assignment.
    """
    if groups is None:
        group_indexes, strata, is_trainable = np.arange(len(labels)), labels, is_known
    else:
        group_indexes = np.unique(groups, return_inverse=True)[1]
        strata = _compute_group_strata(labels, is_known, group_indexes)
        is_trainable = _find_trainable_groups(labels, is_known, group_indexes)
    group_splits = np.empty(len(strata), SPLIT_DTYPE)
    group_splits[is_trainable] = assign_stratified(strata[is_trainable], 0.2, ["test", "val"], "train", seed)
    group_splits[~is_trainable] = assign_val_and_test(strata[~is_trainable], seed)
    row_splits = group_splits[group_indexes]
    row_splits[(row_splits == "train") & ~is_known] = NO_SPLIT
    if not (is_known & (row_splits == "test")).any():
        unit = "rows" if groups is None else "groups"
        raise InputError(f"there are too few {unit} to split: a known class requires at least 3.")
    return row_splits


def _find_trainable_groups(labels: np.ndarray, is_known: np.ndarray, group_indexes: np.ndarray) -> np.ndarray:
    """Return a mask of the groups that may be assigned to train.

    These are the groups without unknown rows, provided that they contain a third of the known rows and every
    known class. Otherwise they are all the groups that have a known row.
    """
    is_pure_group = np.bincount(group_indexes, ~is_known) == 0
    is_pure_row = is_pure_group[group_indexes]
    if 3 * is_pure_row.sum() < is_known.sum() or len(np.setdiff1d(labels[is_known], labels[is_pure_row])):
        return np.bincount(group_indexes, is_known) > 0
    return is_pure_group


def _compute_group_strata(labels: np.ndarray, is_known: np.ndarray, group_indexes: np.ndarray) -> np.ndarray:
    """Return the stratum of each group, from its most frequent class and whether it has unknown rows."""
    pairs, counts = np.unique(np.stack([group_indexes, labels]), axis=1, return_counts=True)
    pairs = pairs[:, np.lexsort((-counts, pairs[0]))]
    majority_labels = pairs[1, np.unique(pairs[0], return_index=True)[1]]
    has_unknown_rows = np.bincount(group_indexes, ~is_known) > 0
    strata = 1 + 2 * majority_labels + has_unknown_rows
    # Small strata would never reach the test split, so they are pooled in stratum 0.
    return np.where(np.bincount(strata)[strata] < _MIN_STRATUM_SIZE, 0, strata)
