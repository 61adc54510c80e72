"""`OpenSetDetector`: any of the detectors as a scikit-learn outlier detector."""

import math
import warnings
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import SILENT
from openset_oracle.detectors.grouping import assign_folds
from openset_oracle.detectors.requests import AUTO_METHOD
from openset_oracle.detectors.requirements import Input
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.linear_head import add_sampled_head
from openset_oracle.featurestore.reader import IN_MEMORY_STORE_NAME
from openset_oracle.featurestore.schema import Split, Store
from openset_oracle.scoring.serving.conformal import check_keep
from openset_oracle.scoring.serving.pipeline import (
    DEFAULT_DETECTOR,
    DEFAULT_KEEP,
    fit_detector,
    parse_single_request,
)

_MIN_ROW_COUNT = 4
# With fewer known rows, half of them calibrate the threshold, and otherwise a quarter.
_MAX_HALVED_ROW_COUNT = 200
_MISSING_LABELS = {"nan", "None", "<NA>"}
_HEAD_INPUTS = {Input.HEAD, Input.LOGITS, Input.RAW_LOGITS}


class OpenSetDetector(OutlierMixin, BaseEstimator):
    """A detector of unknown classes. As in scikit-learn, a *lower* score means more likely unknown.

    `fit` holds out a quarter of the known rows, or half of up to 200, to calibrate the threshold.

    Args:
        detector: A detector, a combination or an oracle, or "auto", as for `oracle fit -d`.
        keep: The fraction of new known rows that `predict` accepts.
        tune: Whether the held-out rows and the unknown rows choose its settings.
        unknown_label: The value of `y` that marks an unknown row.
        random_state: Seeds the choice of the held-out rows, the forests and the oracles.
        n_jobs: The number of threads. None and -1 use all cores.

    Attributes:
        detector_: The `CalibratedDetector`, which has `save`, and the known class in its predictions.
        offset_: Minus its threshold.
    """

    def __init__(
        self,
        detector: str = DEFAULT_DETECTOR,
        *,
        keep: float = DEFAULT_KEEP,
        tune: bool = False,
        unknown_label: Any = -1,
        random_state: int | np.random.RandomState | None = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.detector = detector
        self.keep = keep
        self.tune = tune
        self.unknown_label = unknown_label
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, groups: ArrayLike | None = None) -> Self:
        """Fit and calibrate.

        Args:
            X: The latents.
            y: The class of each row, or None for one class. A head is fitted for a detector that needs one.
                Rows with `unknown_label` only tune it, or train an oracle.
            groups: The group of each row, such as a patient. A group is held out whole.
        """
        check_keep(self.keep)
        latents = validate_data(self, X, dtype=np.float32, ensure_min_samples=_MIN_ROW_COUNT)
        check_consistent_length(latents, y, groups)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        store = self._add_required_head(self._create_store(latents, y, groups, seed))
        threads = None if self.n_jobs == -1 else self.n_jobs
        detector = fit_detector(store, self.detector, keep=0.5, tune=self.tune, seed=seed, threads=threads)
        unit_count = detector.content.calibration.ranks.unit_count
        keep = self.keep
        if keep > unit_count / (unit_count + 1):
            # scikit-learn requires an estimator to fit on ten rows, so this cannot be an error.
            keep = math.floor(1e6 * unit_count / (unit_count + 1)) / 1e6
            warnings.warn(
                f"keep={self.keep} requires more than the {unit_count} calibration rows or groups. The "
                f"threshold is their highest score, which keeps {keep:.2f}.",
                stacklevel=2,
            )
        self.detector_ = detector.recalibrate(keep)
        self.offset_ = -self.detector_.content.calibration.ranks.compute_threshold(keep)
        return self

    def fit_predict(self, X: ArrayLike, y: ArrayLike | None = None, **parameters: Any) -> np.ndarray:
        """Return `fit(X, y, **parameters).predict(X)`. A row that was fitted on is accepted too readily."""
        return self.fit(X, y, **parameters).predict(X)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Return minus the detector's score of each row of `X`."""
        check_is_fitted(self)
        return -self.detector_.compute_scores(
            np.asarray(validate_data(self, X, dtype=np.float32, reset=False))
        )

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return `score_samples(X) - offset_`, which is negative for an unknown row."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return 1 for each known row of `X`, and -1 for each unknown one."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def _create_store(
        self, latents: np.ndarray, y: ArrayLike | None, groups: ArrayLike | None, seed: int
    ) -> Store:
        values, labels = _factorize_values(np.zeros(len(latents), int) if y is None else y)
        unknown_text = str(self.unknown_label)
        is_known_class = np.array(
            [y is None or not (value == self.unknown_label or str(value) == unknown_text) for value in values]
        )
        if missing_labels := _MISSING_LABELS.intersection(map(str, compress(values, is_known_class))):
            raise InputError(
                f"y has the missing label {min(missing_labels)}. Drop those rows, or set unknown_label to it."
            )
        is_known = is_known_class[labels]
        group_indices = None if groups is None else _factorize_values(groups)[1]
        fold_count = 2 if is_known.sum() <= _MAX_HALVED_ROW_COUNT else 4
        is_val = assign_folds(labels, group_indices, np.ones_like(is_known), fold_count, seed) == 1
        units = np.arange(len(labels)) if group_indices is None else group_indices
        is_val |= ~np.isin(units, units[is_known])
        masks = {"train": is_known & ~is_val, "val": is_val}
        if not (masks["train"].any() and (is_val & is_known).any()):
            raise InputError("fit requires at least 2 known rows or groups, one of them to calibrate on.")
        splits = {
            name: Split(
                labels, {"latents": Array.from_values(latents, "X")}, None, group_indices
            ).select_rows(mask)
            for name, mask in masks.items()
        }
        column_names = getattr(self, "feature_names_in_", None)
        return Store(
            IN_MEMORY_STORE_NAME,
            tuple(map(str, values)),
            splits,
            np.flatnonzero(is_known_class),
            latent_columns=None if column_names is None else column_names.astype(str),
        )

    def _add_required_head(self, store: Store) -> Store:
        request = parse_single_request(self.detector, self.tune)
        requires_head = not _HEAD_INPUTS.isdisjoint(request.requires)
        if requires_head and (class_count := len(np.unique(store.splits["train"].labels))) < 2:
            raise InputError(
                f"{self.detector} requires a head, and fitting one requires 2 known classes in y; got "
                f"{class_count}. Pass the classes, or use a detector such as knn."
            )
        return add_sampled_head(store, SILENT) if requires_head or request.method is AUTO_METHOD else store


def _factorize_values(values: ArrayLike) -> tuple[list[Any], np.ndarray]:
    """Return the sorted distinct `values`, and the index of each among those."""
    vector = column_or_1d(values)
    try:
        distinct_values, indices = np.unique(vector, return_inverse=True)
    except TypeError:  # Mixed types, such as class names beside -1, have no order.
        distinct_values, indices = np.unique(vector.astype(str), return_inverse=True)
    return distinct_values.tolist(), indices
