"""Estimate the fraction of unknown rows in a batch, and bound it from below.

The ranks of known rows among the calibration rows are uniform. If a fraction F of the batch ranks below a
level L, then at most about F / L of it is known, wherever the unknown rows rank.
"""

import math
from bisect import bisect_left
from statistics import NormalDist

import numpy as np

from openset_oracle.scoring.discoveries.ranks import ScoredRows, compute_rank_intervals

# Low levels suit unknown rows that overlap the known ones, and high levels have less variance.
BOUND_LEVELS = (0.3, 0.6, 0.85, 0.97)
# The 5% of the bound are divided among these levels, and one more test in `inference`.
_ERROR_RATE_PER_LEVEL = 0.01
_CLASS_SIZE_LEVEL = 0.85
_MAX_EFFECTIVE_COUNT = 50_000

FIT_LEVELS = np.array([0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.75])
_FRACTIONS = np.linspace(0, 1, 1001)
# Normal scores of unknown rows are modelled as N(separation, 1). Below 1.2, an AUROC of 0.8, sampling noise
# would be explained by many unknown rows that look known.
_SEPARATIONS = np.geomspace(1.2, 6, 20)


def compute_masses(calibration: ScoredRows, batch: ScoredRows, levels: np.ndarray) -> np.ndarray:
    """Return the fraction of `batch` that ranks below each of `levels`, within its predicted class."""
    # The rank of a new row is exact for a unit's weight if a unit's rows are identical, and for a row's
    # weight if they are independent. The larger mass is conservative for both.
    new_weights = {round(_compute_row_weight(calibration), 9), round(calibration.compute_unit_weight(), 9)}
    all_intervals = [compute_rank_intervals(calibration, batch, weight) for weight in new_weights]
    return np.array(
        [max(intervals.compute_mass_below(level).mean() for intervals in all_intervals) for level in levels]
    )


def _compute_row_weight(calibration: ScoredRows) -> float:
    return float(np.square(calibration.weights).sum() / calibration.weights.sum())


def compute_effective_count(calibration: ScoredRows, batch: ScoredRows) -> float:
    """Return the number of independent rows that would rank `batch` as precisely as `calibration` does."""
    unit_weight = calibration.compute_unit_weight()
    intervals = compute_rank_intervals(calibration, batch, unit_weight)
    class_count = max(calibration.predicted.max(), batch.predicted.max()) + 1
    known_counts = np.bincount(batch.predicted, intervals.compute_mass_below(_CLASS_SIZE_LEVEL), class_count)
    fractions = (known_counts + 1e-9) / (known_counts + 1e-9).sum()
    totals = np.bincount(calibration.predicted, calibration.weights, class_count)
    scales = np.where(totals > 0, fractions / (totals + unit_weight), 0)
    unit_fractions = np.bincount(calibration.units, scales[calibration.predicted] * calibration.weights)
    variance = np.square(unit_fractions).sum() + np.square(scales * unit_weight).sum()
    return max(1 / max(variance, 1e-12) - 1, 1e-6)


def compute_lower_bound(
    calibration: ScoredRows, batch: ScoredRows, levels: tuple[float, ...] = BOUND_LEVELS
) -> float:
    """Return the lowest unknown fraction of `batch` that no test at one of `levels` rejects.

    With one predicted class and independent rows, the count of known rows below a calibration row is
    beta-binomial. Classes, weights and groups enter through effective sample sizes.
    """
    calibration_count, row_count = compute_effective_count(calibration, batch), len(batch)
    unit_sizes = np.bincount(batch.units).astype(np.float64)
    max_unit_size, squared_size_sum = unit_sizes.max(), np.square(unit_sizes).sum()
    masses = compute_masses(calibration, batch, np.array(levels))

    def is_rejected(known_count: int) -> bool:
        # The known rows may be those in the largest units.
        unit_size = max(
            min(max_unit_size, squared_size_sum / known_count), known_count / _MAX_EFFECTIVE_COUNT
        )
        return any(
            _compute_beta_binomial_cdf(
                math.ceil(mass * row_count / unit_size - 1e-9),
                int(known_count / unit_size),
                level * (calibration_count + 1),
                (1 - level) * (calibration_count + 1),
            )
            <= _ERROR_RATE_PER_LEVEL
            for level, mass in zip(levels, masses, strict=True)
        )

    if not is_rejected(row_count):
        return 0.0
    return 1 - bisect_left(range(1, row_count + 1), True, key=is_rejected) / row_count


def _compute_beta_binomial_cdf(count: int, trial_count: int, alpha: float, beta: float) -> float:
    if count >= trial_count:
        return 1.0
    log_first = (
        math.lgamma(trial_count + beta)
        + math.lgamma(alpha + beta)
        - math.lgamma(trial_count + alpha + beta)
        - math.lgamma(beta)
    )
    counts = np.arange(count)
    ratios = (trial_count - counts) * (counts + alpha) / ((counts + 1) * (trial_count - counts - 1 + beta))
    return float(np.exp(log_first + np.concatenate([[0], np.log(ratios).cumsum()])).sum())


def compute_binormal_masses(separations: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the mass of N(s, 1) below the standard normal quantiles at `levels`, for s in `separations`."""
    normal = NormalDist()
    return np.array([[normal.cdf(normal.inv_cdf(level) - s) for level in levels] for s in separations])


def compute_divergences(masses: np.ndarray, model_masses: np.ndarray) -> np.ndarray:
    """Return the Kullback-Leibler divergence of each model from `masses`. Both are cumulative."""
    observed = np.diff(masses, prepend=0, append=1).clip(1e-12)
    expected = np.diff(model_masses, prepend=0, append=1).clip(1e-12)
    return (observed * np.log(observed / expected)).sum(axis=-1)


def estimate_fraction(masses: np.ndarray, unit_count: float) -> float:
    """Return the unknown fraction of a mixture of uniform and binormal ranks.

    Args:
        masses: The fraction of the batch below each of `FIT_LEVELS`.
        unit_count: The effective sample size of `masses`. The separations are averaged by their likelihood,
            since few rows cannot determine one.
    """
    unknown_masses = compute_binormal_masses(_SEPARATIONS, FIT_LEVELS)[:, None]
    model_masses = FIT_LEVELS + _FRACTIONS[:, None] * (unknown_masses - FIT_LEVELS)
    divergences = compute_divergences(masses, model_masses)
    likelihoods = np.exp(-unit_count * (divergences.min(axis=1) - divergences.min()))
    return float(np.average(_FRACTIONS[divergences.argmin(axis=1)], weights=likelihoods))
