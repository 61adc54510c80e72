"""Metrics of how well scores separate unknown rows from known rows.

`compute_concordance` and most private functions take histograms: the number of rows at each distinct score.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from openset_oracle.common.errors import InputError


@dataclass(frozen=True)
class Metrics:
    """The result of `evaluate`. docs/scoring.md defines each metric."""

    auroc: float
    aupr_in: float
    aupr_out: float
    fpr95_in: float
    fpr95_out: float
    oscr: float | None
    aurc: float | None
    augrc: float | None


def compute_concordance(lower_counts: np.ndarray, higher_counts: np.ndarray, pair_count: int) -> float:
    """Return the fraction of pairs in the expected order, by ascending score. A tie counts one half."""
    return int(higher_counts @ (2 * np.cumsum(lower_counts) - lower_counts)) / (2 * pair_count)


def compute_histograms(
    scores: np.ndarray, is_unknown: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the bin of each of `scores`, and the histograms of the known and the `is_unknown` rows."""
    distinct_scores, bins = np.unique(scores, return_inverse=True)
    known_counts, unknown_counts = (
        np.bincount(bins[mask], minlength=len(distinct_scores)) for mask in (~is_unknown, is_unknown)
    )
    return bins, known_counts, unknown_counts


def compute_auroc(scores: np.ndarray, is_unknown: np.ndarray) -> float:
    """Return only the AUROC of `scores`. The mask `is_unknown` must have both values, and is not checked."""
    _, known_counts, unknown_counts = compute_histograms(scores, is_unknown)
    return compute_concordance(known_counts, unknown_counts, int(known_counts.sum() * unknown_counts.sum()))


def compute_placements(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the fraction of `reference` that is below each of `values`. A tie counts one half."""
    reference = np.sort(reference)
    doubled_ranks = reference.searchsorted(values, "left") + reference.searchsorted(values, "right")
    return doubled_ranks / (2 * len(reference))


def _compute_average_precision(positive_counts: np.ndarray, negative_counts: np.ndarray) -> float:
    """The histograms start at the score that most indicates the positive class."""
    true_positives = np.cumsum(positive_counts)
    precisions = true_positives / (true_positives + np.cumsum(negative_counts))
    return min(1.0, float((positive_counts / true_positives[-1] * precisions).sum()))


def _compute_fpr95(positive_counts: np.ndarray, negative_counts: np.ndarray) -> float:
    """Return the false positive rate at 95% recall. The histograms are ordered as for average precision."""
    threshold_index = np.argmax(20 * np.cumsum(positive_counts) >= 19 * positive_counts.sum())
    return float(negative_counts[: threshold_index + 1].sum() / negative_counts.sum())


def _compute_risk_areas(error_counts: np.ndarray, row_counts: np.ndarray) -> tuple[float, float]:
    """Return the areas under the selective and the generalized risk against the coverage."""
    is_present = row_counts > 0
    accepted_counts, errors = np.cumsum(row_counts)[is_present], np.cumsum(error_counts)[is_present]
    coverages, risks = np.append(0, accepted_counts / accepted_counts[-1]), errors / accepted_counts
    risks = np.append(risks[0], risks)
    return float(np.trapezoid(risks, coverages)), float(np.trapezoid(risks * coverages, coverages))


def _validate_mask(name: str, values: ArrayLike, scores: np.ndarray) -> np.ndarray:
    mask = np.asarray(values)
    if scores.ndim != 1 or mask.shape != scores.shape:
        raise InputError(
            f"scores and {name} must be vectors of equal length; got shapes {scores.shape} and {mask.shape}."
        )
    if not np.isin(mask, (0, 1)).all():
        raise InputError(f"{name} must be true or false for each row, not a class label.")
    return mask.astype(bool)


def evaluate(scores: ArrayLike, is_unknown: ArrayLike, is_correct: ArrayLike | None = None) -> Metrics:
    """Compute all the metrics of one detector's scores.

    Args:
        scores: A score for each row. A higher score means more likely unknown.
        is_unknown: Whether each row is of an unknown class.
        is_correct: Whether each row was classified correctly. Only OSCR, AURC and AUGRC require it.
    """
    scores = np.asarray(scores)
    unknown_mask = _validate_mask("is_unknown", is_unknown, scores)
    correct_mask = None if is_correct is None else _validate_mask("is_correct", is_correct, scores)
    if np.isnan(scores).any():
        raise InputError(f"the score of row {np.argmax(np.isnan(scores))} is NaN.")
    if unknown_mask.all() or not unknown_mask.any():
        raise InputError(f"there are no {'known' if unknown_mask.any() else 'unknown'} rows to compare with.")

    bins, known_counts, unknown_counts = compute_histograms(scores, unknown_mask)
    pair_count = int(known_counts.sum()) * int(unknown_counts.sum())
    oscr = aurc = augrc = None
    if correct_mask is not None:
        correct_counts = np.bincount(bins[~unknown_mask & correct_mask], minlength=len(known_counts))
        oscr = compute_concordance(correct_counts, unknown_counts, pair_count)
        aurc, augrc = _compute_risk_areas(known_counts - correct_counts, known_counts)
    return Metrics(
        auroc=compute_concordance(known_counts, unknown_counts, pair_count),
        aupr_in=_compute_average_precision(known_counts, unknown_counts),
        aupr_out=_compute_average_precision(unknown_counts[::-1], known_counts[::-1]),
        fpr95_in=_compute_fpr95(known_counts, unknown_counts),
        fpr95_out=_compute_fpr95(unknown_counts[::-1], known_counts[::-1]),
        oscr=oscr,
        aurc=aurc,
        augrc=augrc,
    )


def evaluate_each_class(
    known_scores: np.ndarray, unknown_scores: np.ndarray, class_indices: np.ndarray
) -> np.ndarray:
    """Return a row of AUROC, `fpr95_in` and `fpr95_out` for each unknown class against all known rows.

    Args:
        known_scores: The scores of the known rows.
        unknown_scores: The scores of the unknown rows.
        class_indices: The class of each unknown row, numbered consecutively from 0.
    """
    # Unknown scores between two adjacent known scores are equivalent, so they share a bin. The odd bins are
    # the distinct known scores, and the even bins are the gaps around them.
    thresholds, threshold_counts = np.unique(known_scores, return_counts=True)
    known_counts = np.zeros(2 * len(thresholds) + 1, np.int64)
    known_counts[1::2] = threshold_counts
    bins = thresholds.searchsorted(unknown_scores, "left") + thresholds.searchsorted(unknown_scores, "right")
    class_boundaries = np.cumsum(np.bincount(class_indices))[:-1]
    class_metrics = []
    for class_bins in np.split(bins[class_indices.argsort()], class_boundaries):
        unknown_counts = np.bincount(class_bins, minlength=len(known_counts))
        class_metrics.append(
            [
                compute_concordance(known_counts, unknown_counts, len(known_scores) * len(class_bins)),
                _compute_fpr95(known_counts, unknown_counts),
                _compute_fpr95(unknown_counts[::-1], known_counts[::-1]),
            ]
        )
    return np.array(class_metrics)
