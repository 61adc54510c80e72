"""Detect and correct a change in the proportions of the known classes (label shift).

The proportions are measured on the lower-scoring half of each predicted class, where unknown rows are rare.
"""

import numpy as np

from openset_oracle.detectors.grouping import group_rows_by_label
from openset_oracle.scoring.discoveries.ranks import ScoredRows

_SIGNIFICANCE_LEVEL = 0.01
_PERMUTATION_COUNT = 999
_EM_ITERATION_COUNT = 100
_MIN_DOMINANT_WEIGHT = 2.5


def compute_class_medians(scores: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Return the median of `scores` for each of `class_count` `predicted` classes, or -inf without rows."""
    medians = np.full(class_count, -np.inf)
    for label, rows in group_rows_by_label(predicted).items():
        medians[label] = np.median(scores[rows])
    return medians


def estimate_class_weights(
    calibration: ScoredRows, labels: np.ndarray, batch: ScoredRows, seed: int
) -> np.ndarray | None:
    """Return weights that give the calibration rows the batch's class proportions, or None if they agree.

    Args:
        calibration: The known rows.
        labels: Their true classes. Weights by predicted class would misrepresent the misclassified rows.
        batch: The unlabelled rows.
        seed: Seeds the permutation test.
    """
    class_count = max(calibration.predicted.max(), batch.predicted.max()) + 1
    medians = compute_class_medians(calibration.scores, calibration.predicted, class_count)
    is_typical = calibration.scores <= medians[calibration.predicted]
    typical_batch = batch.select_rows(batch.scores <= medians[batch.predicted])
    if not len(typical_batch) or not _test_proportions(
        calibration.select_rows(is_typical), typical_batch, class_count, seed
    ):
        return None
    return fit_class_weights(labels, calibration.predicted, typical_batch.predicted, is_typical)


def fit_class_weights(
    labels: np.ndarray, predicted: np.ndarray, batch_predicted: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    """Return the weight of each calibration row, by expectation-maximization with their confusion matrix.

    Args:
        labels: The true class of each calibration row, on which its weight depends.
        predicted: Its predicted class.
        batch_predicted: The predicted classes whose counts the weighted rows should match.
        mask: The calibration rows that were selected as those were. By default, all.
    """
    counts = np.bincount(batch_predicted, minlength=predicted.max() + 1)
    fit_labels, predicted = (labels, predicted) if mask is None else (labels[mask], predicted[mask])
    class_sizes = np.bincount(fit_labels, minlength=labels.max() + 1)
    class_weights = np.ones(len(class_sizes))
    for _ in range(_EM_ITERATION_COUNT):
        expected_counts = np.bincount(predicted, class_weights[fit_labels], len(counts))
        ratios = counts[predicted] / np.maximum(expected_counts[predicted], 1e-300)
        class_weights *= np.bincount(fit_labels, ratios, len(class_sizes)) / np.maximum(class_sizes, 1)
    # A class that has no row in `mask` is not measured, so it gets the mean weight.
    class_weights[class_sizes == 0] = class_weights[fit_labels].mean()
    return class_weights[labels] / class_weights[labels].mean()


def compute_score_offsets(calibration: ScoredRows, class_count: int) -> np.ndarray:
    """Return the excess score of each of `class_count` predicted classes, from weighted `calibration`.

    The learner takes a class that dominates the batch for novel, so that its known rows outrank the unknown
    rows of other classes. The offset of any other class is 0.
    """
    counts = np.bincount(calibration.predicted, minlength=class_count)
    weights = np.bincount(calibration.predicted, calibration.weights, class_count)
    is_dominant = weights > _MIN_DOMINANT_WEIGHT * counts
    medians = compute_class_medians(calibration.scores, calibration.predicted, class_count)
    other_median = np.median(calibration.scores[~is_dominant[calibration.predicted]])
    return np.where(is_dominant, (medians - other_median).clip(0), 0)


def _test_proportions(calibration: ScoredRows, batch: ScoredRows, class_count: int, seed: int) -> bool:
    """Return whether the predicted classes of `calibration` and `batch` differ, by a permutation test."""

    def count_units(rows: ScoredRows) -> np.ndarray:
        counts = np.bincount(rows.predicted, minlength=class_count)
        return np.round(counts / rows.compute_unit_weight()).astype(np.int64)

    counts = count_units(calibration)
    totals = counts + count_units(batch)
    counts, totals = counts[totals > 0], totals[totals > 0]
    if len(totals) < 2:
        return False
    samples = np.random.default_rng(seed).multivariate_hypergeometric(
        totals, counts.sum(), _PERMUTATION_COUNT
    )
    deviations = np.vstack([counts, samples]) - totals * counts.sum() / totals.sum()
    statistics = (deviations**2 / totals).sum(axis=1)
    return bool(np.mean(statistics >= statistics[0] - 1e-9) <= _SIGNIFICANCE_LEVEL)
