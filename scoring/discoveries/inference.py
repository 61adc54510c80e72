"""From the scores of calibration rows and a batch to p-values and the unknown fraction."""

from dataclasses import dataclass, replace

import numpy as np

from openset_oracle.scoring.discoveries.fraction import (
    BOUND_LEVELS,
    FIT_LEVELS,
    compute_effective_count,
    compute_lower_bound,
    compute_masses,
    estimate_fraction,
)
from openset_oracle.scoring.discoveries.proportions import (
    compute_score_offsets,
    estimate_class_weights,
    fit_class_weights,
)
from openset_oracle.scoring.discoveries.ranks import ScoredRows, compute_rank_intervals
from openset_oracle.scoring.serving.conformal import ConformalRanks


@dataclass(frozen=True, eq=False)
class Inference:
    """What the scores show about a batch.

    Args:
        scores: Each row's score, corrected for a class that dominates the batch.
        p_values: Its conformal p-value.
        min_p_value: The smallest that the calibration rows allow.
        fraction: The estimated fraction of unknown rows.
        fraction_low: Its lower confidence bound.
        class_weights: The weights of the calibration rows, if the known classes' proportions have changed.
    """

    scores: np.ndarray
    p_values: np.ndarray
    min_p_value: float
    fraction: float
    fraction_low: float
    class_weights: np.ndarray | None


def infer_novelty(calibration: ScoredRows, labels: np.ndarray, batch: ScoredRows, seed: int) -> Inference:
    """Compare `batch` with the `calibration` rows, whose true classes are `labels`. `seed` seeds a test."""
    class_weights = estimate_class_weights(calibration, labels, batch, seed)
    if class_weights is not None:
        class_count = max(calibration.predicted.max(), batch.predicted.max()) + 1
        offsets = compute_score_offsets(replace(calibration, weights=class_weights), class_count)
        calibration, batch = (
            replace(rows, scores=rows.scores - offsets[rows.predicted]) for rows in (calibration, batch)
        )
    fraction_low = _compute_robust_bound(calibration, labels, batch, class_weights)
    calibration, batch = calibration.merge_classes(), batch.merge_classes()
    if class_weights is None:
        fraction_low = min(fraction_low, compute_lower_bound(calibration, batch))
        p_values = ConformalRanks(calibration.scores, calibration.units).compute_p_values(batch.scores)
        min_p_value = 1 / (calibration.units.max() + 2)
    else:
        calibration = replace(calibration, weights=class_weights)
        unit_weight = calibration.compute_unit_weight()
        p_values = 1 - compute_rank_intervals(calibration, batch, unit_weight).low
        min_p_value = unit_weight / (class_weights.sum() + unit_weight)
    masses = compute_masses(calibration, batch, FIT_LEVELS)
    batch_variance = batch.compute_unit_weight() / len(batch)
    unit_count = 1 / (1 / compute_effective_count(calibration, batch) + batch_variance)
    fraction = max(fraction_low, estimate_fraction(masses, unit_count))
    return Inference(batch.scores, p_values, float(min_p_value), fraction, fraction_low, class_weights)


def count_repeated_rows(inference: Inference, row_counts: np.ndarray) -> tuple[float, float]:
    """Return the estimate and the bound of `inference` in rows, where its rows repeat `row_counts` times."""

    def sum_first(counts: np.ndarray, fraction: float) -> float:
        sums = np.concatenate([[0], counts.cumsum()])
        return float(np.interp(fraction * len(counts), np.arange(len(sums)), sums))

    # The known rows repeat as the lower-ranked half does. The unknown ones repeat at least as the rarest
    # rows do, and at most as the highest-ranked ones.
    ranked_counts, sorted_counts = row_counts[np.argsort(-inference.scores)], np.sort(row_counts)
    known_count = (1 - inference.fraction) * len(row_counts) * ranked_counts[len(row_counts) // 2 :].mean()
    low, high = (sum_first(counts, inference.fraction) for counts in (sorted_counts, ranked_counts))
    estimate = float(np.clip(row_counts.sum() - known_count, low, high))
    return estimate, sum_first(sorted_counts, inference.fraction_low)


def _compute_robust_bound(
    calibration: ScoredRows, labels: np.ndarray, batch: ScoredRows, class_weights: np.ndarray | None
) -> float:
    """Return a lower bound that also holds under a change of class proportions that is too small to detect.

    It must hold for `class_weights`, and for the weights that would be right if every row were known.
    """
    all_row_weights = fit_class_weights(labels, calibration.predicted, batch.predicted)
    versions = [
        replace(calibration, weights=weights)
        for weights in (all_row_weights, class_weights)
        if weights is not None
    ]
    # Ranks within a predicted class depend least on the weights. Only ranks among all the rows can count the
    # unknown rows of a predicted class that has little weight.
    return max(
        min(compute_lower_bound(rows, batch) for rows in versions),
        min(
            compute_lower_bound(rows.merge_classes(), batch.merge_classes(), BOUND_LEVELS[-1:])
            for rows in versions
        ),
    )
