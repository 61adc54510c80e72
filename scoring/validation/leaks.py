"""Find the rows of one split that also occur in another, and reject or exclude them.

Hashes find exact duplicates. Ids and distances find copies that re-encoding or rounding changed.
"""

import math
from collections.abc import Mapping

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_count
from openset_oracle.detectors.base import DiagnosticSink, LabeledRows
from openset_oracle.featurestore.schema import Store
from openset_oracle.featurestore.text_vectors import compute_membership, is_text, to_text
from openset_oracle.kernels.neighbors.search import NeighborIndex
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring.validation.near_copies import MAX_NATURAL_DUPLICATE_FRACTION, find_near_copies

_MAX_COMPARED_PAIR_COUNT = 2000
_MAX_SEARCHED_PAIR_COUNT = 100
_MAX_RARE_VALUE_COUNT = 4
_NEGLIGIBLE_LEAK_FRACTION = 0.05
# The test rows may have other class proportions than the train rows, and so more natural duplicates.
_TEST_DUPLICATE_RATE_FACTOR = 2
# Where rows repeat, a small sample can share fewer distinct values than this with another by chance.
_MIN_LEAKED_VALUE_COUNT = 20


def _find_natural_duplicates(hashes: np.ndarray, other_hashes: np.ndarray, rate_factor: float) -> np.ndarray:
    """Return the mask of `hashes` that are in `other_hashes` at most `rate_factor` times as often as chance.

    A new row equals a value that occurs c times in the other split about as often as a row of that split is
    one of c + 1 equal rows (Good-Turing). Frequent values, such as a blank reading, are always natural.
    """
    values, counts = np.unique(other_hashes, return_counts=True)
    indices = values.searchsorted(hashes).clip(max=len(values) - 1)
    other_counts = np.where(values[indices] == hashes, counts[indices], 0)
    is_natural, size_ratio = other_counts > 0, rate_factor * len(hashes) / len(other_hashes)
    for count in range(1, _MAX_RARE_VALUE_COUNT + 1):
        # Distinct values are counted: many rows at one rare value show a shift, not a leak.
        observed_count = len(np.unique(hashes[other_counts == count]))
        expected_count = size_ratio * (count + 1) * np.count_nonzero(counts == count + 1)
        # Values that repeat are few, so their expected_count may be 0 by chance.
        variance = (expected_count if count == 1 else observed_count) * (1 + size_ratio * (count + 1))
        if observed_count > expected_count + 4 * math.sqrt(variance):
            is_natural[other_counts == count] = False
    return is_natural


def _find_leaked_duplicates(
    hashes: np.ndarray, other_hashes: np.ndarray, rate_factor: float = 1
) -> np.ndarray:
    """Return the mask of `hashes` that are in `other_hashes`, except for the natural duplicates."""
    is_natural = _find_natural_duplicates(hashes, other_hashes, rate_factor)
    is_leaked = np.isin(hashes, other_hashes) & ~is_natural
    if is_leaked.sum() > _NEGLIGIBLE_LEAK_FRACTION * len(hashes):
        # A leak includes natural duplicates at the rate of the other rows. Keeping all would overweight them.
        leaked_fraction = is_leaked.sum() / np.count_nonzero(~is_natural)
        leaked_counts = np.floor(leaked_fraction * np.arange(is_natural.sum() + 1))
        is_leaked[is_natural] = np.diff(leaked_counts) > 0
    return is_leaked


def _find_reencoded_rows(rows: LabeledRows, other_rows: LabeledRows, workers: WorkerPool) -> np.ndarray:
    """Return the indices of `rows` that are in `other_rows`, even if re-encoding or rounding changed them.

    An equal id and label prove nothing, since many dumps number each split from 0. By chance, such a pair is
    closer than a control pair of the same class half of the time. If nearly all pairs are closer (a sign
    test), the ids identify the same samples.
    """
    no_rows = np.empty(0, int)
    if is_text(rows.ids.dtype) != is_text(other_rows.ids.dtype):
        return no_rows
    _, indices, other_indices = np.intersect1d(rows.ids, other_rows.ids, return_indices=True)
    has_same_label = rows.labels[indices] == other_rows.labels[other_indices]
    indices, other_indices = indices[has_same_label], other_indices[has_same_label]

    # A pair's control replaces its second row with that of the next pair of the same class.
    sample = np.arange(len(indices))[:: len(indices) // _MAX_COMPARED_PAIR_COUNT + 1]
    sample = sample[rows.labels[indices[sample]].argsort(kind="stable")]
    has_control = np.diff(rows.labels[indices[sample]]) == 0
    pairs, controls = sample[:-1][has_control], sample[1:][has_control]
    latents = to_float32_rows(rows.latents[indices[pairs]])
    pair_distances = np.linalg.norm(latents - other_rows.latents[other_indices[pairs]], axis=1)
    control_distances = np.linalg.norm(latents - other_rows.latents[other_indices[controls]], axis=1)
    sign_sum = np.sum(pair_distances < control_distances) - np.sum(pair_distances > control_distances)
    if sign_sum <= max(0.6 * len(pairs), 4.5 * np.sqrt(len(pairs))):
        return no_rows

    # The pairs might only share a subclass that the labels omit. A true duplicate is the nearest neighbor.
    searched = pairs[:: len(pairs) // _MAX_SEARCHED_PAIR_COUNT + 1]
    index = NeighborIndex(other_rows.latents, workers)
    nearest = index.query(rows.latents[indices[searched]], 1, workers).indices[:, 0]
    is_nearest = other_rows.hashes[nearest] == other_rows.hashes[other_indices[searched]]
    return indices if is_nearest.mean() > 0.4 else no_rows


def find_shared_rows(rows: LabeledRows, other_rows: LabeledRows, workers: WorkerPool) -> np.ndarray:
    """Return the mask of `rows` that are samples of `other_rows`, and not merely equal to one by chance.

    `workers` are the threads for the searches.
    """
    is_shared = _find_leaked_duplicates(rows.hashes, other_rows.hashes)
    is_shared[_find_reencoded_rows(rows, other_rows, workers)] = True
    return is_shared | find_near_copies(rows.latents, other_rows.latents, workers)


def exclude_test_rows(
    val_rows: LabeledRows | None, test_rows: LabeledRows, workers: WorkerPool, emit: DiagnosticSink
) -> LabeledRows | None:
    """Return the val rows that are not also test rows, or None if there are none.

    Args:
        val_rows: The known and unknown val rows, if the store has any.
        test_rows: The test rows.
        workers: The threads.
        emit: Receives the number of excluded rows.
    """
    if val_rows is None:
        return None
    is_shared = find_shared_rows(val_rows, test_rows, workers)
    if is_shared.any():
        emit(
            Diagnostic(
                "val-rows-in-test",
                "Nothing was fitted on {row_count:count:val row} that the test split also has.",
                row_count=int(is_shared.sum()),
            )
        )
    return None if is_shared.all() else val_rows.select_rows(~is_shared)


def check_test_rows_unseen(
    store: Store, rows_by_split: Mapping[str, LabeledRows], workers: WorkerPool
) -> list[Diagnostic]:
    """Raise an `InputError` if the encoder of `store` was trained on test rows of `rows_by_split`.

    Otherwise return what could not be checked, and the number of duplicates that are too few to be a leak.
    `workers` are the threads for the search for near copies.
    """
    test_rows, train_rows = rows_by_split["test"], rows_by_split.get("train")
    has_ids = store.splits["test"].ids is not None
    diagnostics = []
    if store.trained_ids is not None and has_ids:
        _reject_leak(int(compute_membership(test_rows.ids, store.trained_ids).sum()))
    elif train_rows is not None:
        _reject_leak(len(_find_reencoded_rows(test_rows, train_rows, workers)))
        diagnostics.append(
            Diagnostic(
                "unchecked-trained-rows", "Not checked: that the encoder was trained only on the train rows."
            )
        )
    else:
        diagnostics.append(
            Diagnostic(
                "unchecked-test-leak",
                "Not checked: that the encoder was not trained on the test rows. There are no train rows.",
            )
        )
    if train_rows is None:
        return diagnostics

    is_duplicate = _find_test_duplicates(test_rows, train_rows)
    max_count = max(1, MAX_NATURAL_DUPLICATE_FRACTION * len(test_rows))
    if store.trained_ids is not None and has_ids:
        # The record shows that these are distinct samples, so the limit allows for sampling error.
        max_count += 3 * math.sqrt(max_count) + 1
    elif has_ids and is_duplicate.any() and _count_equal_ids(test_rows, train_rows, is_duplicate) > 1:
        max_count = 0
    if is_duplicate.sum() > max_count:
        _reject_leak(int(is_duplicate.sum()))
    if (is_copy := find_near_copies(test_rows.latents, train_rows.latents, workers)).any():
        raise InputError(
            f"a leak: {is_copy.sum():,} of the {len(test_rows):,} test rows are near copies of train rows, "
            f"such as row {is_copy.argmax()} (counted from 0). Remove them from the test or the train rows."
        )
    if duplicate_count := int(np.isin(test_rows.hashes, train_rows.hashes).sum()):
        diagnostics.append(
            Diagnostic(
                "test-rows-in-train",
                "The latents of {row_count:count:test row} are also among the train rows.",
                row_count=duplicate_count,
            )
        )
    return diagnostics


def _find_test_duplicates(test_rows: LabeledRows, train_rows: LabeledRows) -> np.ndarray:
    """Return the mask of test rows that equal a train row, except for the natural duplicates."""
    has_repeats = any(
        len(np.unique(rows.hashes)) < (1 - MAX_NATURAL_DUPLICATE_FRACTION) * len(rows)
        for rows in (train_rows, test_rows)
    )
    # The repeats within the train rows do not predict how often other classes have the same values.
    mask = np.isin(test_rows.labels, train_rows.labels) | (not has_repeats)
    is_duplicate = np.zeros_like(mask)
    is_duplicate[mask] = _find_leaked_duplicates(
        test_rows.hashes[mask], train_rows.hashes, _TEST_DUPLICATE_RATE_FACTOR
    )
    value_count = len(np.unique(test_rows.hashes[is_duplicate]))
    return is_duplicate & (not has_repeats or value_count >= _MIN_LEAKED_VALUE_COUNT)


def _count_equal_ids(rows: LabeledRows, other_rows: LabeledRows, mask: np.ndarray) -> int:
    """Return the number of `rows` in `mask` that have both the latents and the id of one of `other_rows`."""
    _, indices, other_indices = np.intersect1d(rows.hashes[mask], other_rows.hashes, return_indices=True)
    return int(np.sum(to_text(rows.ids[mask][indices]) == to_text(other_rows.ids[other_indices])))


def _reject_leak(leaked_count: int) -> None:
    if leaked_count:
        raise InputError(
            f"a leak: its training rows include {format_count(leaked_count, 'test row')}. Train only on the "
            "train rows. If oracle import drew the splits, keep the original ones, or add --pretrained for "
            "an encoder that was trained on other data."
        )
