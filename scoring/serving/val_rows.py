"""Select the val rows that calibrate a threshold, and those that a method may be fitted on."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.detectors.base import ClassInfo, LabeledRows
from openset_oracle.detectors.grouping import assign_folds
from openset_oracle.featurestore.schema import Store
from openset_oracle.featurestore.text_vectors import compute_membership
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring.validation.leaks import find_shared_rows

_VAL_ROWS_HINT = (
    "Supply val rows of the known classes that the encoder was not trained on, as with oracle import --val."
)


def find_calibration_candidates(
    store: Store, rows: Mapping[str, LabeledRows], classes: ClassInfo, workers: WorkerPool
) -> tuple[np.ndarray, list[Diagnostic]]:
    """Return the mask of known val rows that the encoder was not trained on, and diagnostics.

    Args:
        store: Has the ids that the encoder was trained on, if they were recorded.
        rows: Its train and val rows.
        classes: Determines which rows are known.
        workers: The threads.
    """
    if "val" not in rows or not (is_known := classes.is_known(rows["val"].labels)).any():
        raise InputError(f"there are no known val rows to set the threshold on. {_VAL_ROWS_HINT}")
    val_rows, diagnostics = rows["val"], []
    is_trained = np.zeros_like(is_known)
    if "train" in rows:
        is_trained[is_known] = find_shared_rows(val_rows.select_rows(is_known), rows["train"], workers)
    if store.trained_ids is not None and store.splits["val"].ids is not None:
        is_trained |= compute_membership(val_rows.ids, store.trained_ids)
    else:
        diagnostics.append(
            Diagnostic(
                "unchecked-val-leak",
                "Not checked: that the encoder was not trained on the val rows. If it was, fewer known rows "
                "are accepted.",
            )
        )
    is_candidate = is_known & ~is_trained
    if not is_candidate.any():
        raise InputError(
            "the encoder was trained on every known val row, so the threshold would be too low. "
            + _VAL_ROWS_HINT
        )
    if trained_count := int((is_known & is_trained).sum()):
        diagnostics.append(
            Diagnostic(
                "trained-val-rows",
                "Left out {row_count:count:val row} that the encoder was trained on.",
                row_count=trained_count,
            )
        )
    return is_candidate, diagnostics


@dataclass(frozen=True, eq=False)
class ValPartition:
    """Disjoint halves of the val `rows`: one to fit a method on, and one to calibrate it on."""

    rows: LabeledRows
    fit_mask: np.ndarray
    calibration_mask: np.ndarray

    def select_fit_rows(self) -> LabeledRows:
        """Return the half to fit on, with its known and unknown rows."""
        return self.rows.select_rows(self.fit_mask)


def partition_val_rows(
    rows: LabeledRows, classes: ClassInfo, is_candidate: np.ndarray, seed: int
) -> ValPartition:
    """Halve the val rows by class and group. No duplicate of a calibration row is fitted on.

    Unknown rows calibrate nothing, so all are fitted on, unless their group has a calibration row.

    Args:
        rows: The val rows.
        classes: Determines which of them are known.
        is_candidate: Which of them may calibrate a threshold.
        seed: Seeds the assignment.
    """
    is_first_half = assign_folds(rows.labels, rows.groups, is_candidate, 2, seed) == 0
    calibration_mask = is_candidate & is_first_half
    is_withheld = is_first_half & classes.is_known(rows.labels)
    if rows.groups is not None:
        is_withheld |= compute_membership(rows.groups, rows.groups[calibration_mask])
    return ValPartition(rows, ~np.isin(rows.hashes, rows.hashes[is_withheld]), calibration_mask)
