"""The sampling error of AUROCs, and the confidence intervals of an AUROC and of a difference.

A percentile interval fails when few rows are misordered, since no replicate has an error that the test rows
lack. An AUROC therefore gets Wilson's interval for a proportion, whose variance is that of the hypothesized
value, with an effective sample size that the bootstrap estimates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from openset_oracle.kernels.bootstrap import bootstrap_auroc
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring.statistics.metrics import compute_concordance, compute_histograms

ONE_SIDED_CRITICAL_VALUE = NormalDist().inv_cdf(0.95)
TWO_SIDED_CRITICAL_VALUE = NormalDist().inv_cdf(0.975)

# These two were chosen by simulation; benchmarks/coverage.py checks them.
_HALF_WEIGHT_DEGREES_OF_FREEDOM = 2
_PRIOR_DEGREES_OF_FREEDOM = 20


@dataclass(frozen=True, eq=False)
class AurocEstimates:
    """The AUROCs of several results on the same test rows. The first axis of each array is the result."""

    aurocs: np.ndarray
    replicates: np.ndarray  # Bootstrap replicates, which all results share.
    effective_sizes: np.ndarray  # The number of trials of a proportion that has the same variance.
    degrees_of_freedom: np.ndarray  # Of the bootstrap variance.

    def compute_intervals(self, critical_value: float = TWO_SIDED_CRITICAL_VALUE) -> np.ndarray:
        """Return the lower and the upper bounds, shape (2, results), for a normal `critical_value`."""
        # Wallace's (1959) approximation of the t quantile, which avoids the slow import of SciPy.
        degrees = self.degrees_of_freedom + _PRIOR_DEGREES_OF_FREEDOM
        squared_t = degrees * np.expm1(
            (critical_value * (8 * degrees + 3) / (8 * degrees + 1)) ** 2 / degrees
        )
        aurocs, ratios = self.aurocs, squared_t / self.effective_sizes
        centers = (aurocs + ratios / 2) / (1 + ratios)
        margins = np.sqrt(ratios * aurocs * (1 - aurocs) + ratios**2 / 4) / (1 + ratios)
        return np.array([(centers - margins).clip(0, aurocs), (centers + margins).clip(aurocs, 1)])

    def compute_difference_intervals(self, critical_value: float = TWO_SIDED_CRITICAL_VALUE) -> np.ndarray:
        """Return the bounds of each row's AUROC minus each column's, shape (2, results, results).

        They combine the two AUROCs' own intervals at `critical_value` with their correlation (MOVER).
        """
        lows, highs = self.compute_intervals(critical_value)
        errors = self.replicates - self.replicates.mean(axis=1, keepdims=True)
        unit_errors = errors / np.linalg.norm(errors, axis=1, keepdims=True).clip(min=1e-9)
        weights = _compute_bootstrap_weights(self.degrees_of_freedom)
        correlations = (unit_errors @ unit_errors.T).clip(-1, 1) * np.minimum.outer(weights, weights)
        lower_margins, upper_margins = (self.aurocs - lows)[:, None], highs - self.aurocs
        margins = np.sqrt(
            (lower_margins - upper_margins) ** 2 + 2 * (1 - correlations) * lower_margins * upper_margins
        )
        differences = np.subtract.outer(self.aurocs, self.aurocs)
        return np.array([differences - margins, differences + margins.T])

    def compute_studentized_errors(self, upper_indices: np.ndarray, lower_indices: np.ndarray) -> np.ndarray:
        """Return the error of each pair's difference in standard errors, shape (pairs, replicates)."""
        errors = self.replicates - self.aurocs[:, None]
        pair_errors = (errors[upper_indices, None] - errors[lower_indices]).reshape(-1, errors.shape[1])
        return pair_errors / np.sqrt(np.mean(pair_errors**2, axis=1, keepdims=True)).clip(min=1e-12)


def _compute_bootstrap_weights(degrees_of_freedom: np.ndarray) -> np.ndarray:
    """Return the weight, from 0 to 1, of a bootstrap estimate against its conservative default."""
    return degrees_of_freedom**2 / (degrees_of_freedom**2 + _HALF_WEIGHT_DEGREES_OF_FREEDOM**2)


def _count_effective_units(units: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return Kish's effective number of `units`, whose rows have `weights`. It is 0 if all weights are."""
    totals = np.bincount(units, weights).astype(float)
    return float(totals.sum() ** 2 / np.square(totals).sum()) if totals.any() else 0.0


def _summarize_ranking(
    scores: np.ndarray, is_unknown: np.ndarray, units: np.ndarray
) -> tuple[float, float, float]:
    """Return the AUROC, the fraction of tied pairs, and the effective number of misordered units.

    That number is the lower of the known side's and the unknown side's. Below an AUROC of 0.5, it counts the
    units that are in order, which are then the rare ones.
    """
    bins, known_counts, unknown_counts = compute_histograms(scores, is_unknown)
    known_bins, unknown_bins = bins[~is_unknown], bins[is_unknown]
    # For each row, the fraction of its pairs that are misordered.
    known_errors = (unknown_counts.cumsum() - unknown_counts / 2)[known_bins] / len(unknown_bins)
    unknown_errors = 1 - (known_counts.cumsum() - known_counts / 2)[unknown_bins] / len(known_bins)
    pair_count = len(known_bins) * len(unknown_bins)
    auroc = compute_concordance(known_counts, unknown_counts, pair_count)
    misordered_count = min(
        _count_effective_units(units[mask], errors if auroc > 0.5 else 1 - errors)
        for mask, errors in [(~is_unknown, known_errors), (is_unknown, unknown_errors)]
    )
    return auroc, int(known_counts @ unknown_counts) / pair_count, misordered_count


def estimate_aurocs(
    scores: np.ndarray,
    cross_fitted: Sequence[bool],
    is_unknown: np.ndarray,
    groups: np.ndarray | None,
    replicate_count: int,
    seed: int,
    workers: WorkerPool,
) -> AurocEstimates:
    """Bootstrap the AUROC of each result.

    In cross-fitting, each of two rows is in the training set of the other. That can double the variance,
    which a bootstrap of fixed scores misses. The replicates of a cross-fitted result therefore get a second,
    independent error: that of the adjacent replicate.

    Args:
        scores: The scores, with shape (results, test rows).
        cross_fitted: Whether each result is cross-fitted.
        is_unknown: Whether each test row is unknown.
        groups: The group of each test row, to resample groups instead of rows.
        replicate_count: The number of replicates, which must be positive.
        seed: The seed of the resampling.
        workers: The thread pool.
    """
    replicates = bootstrap_auroc(scores, is_unknown, replicate_count, seed, workers, groups)
    indices = np.flatnonzero(cross_fitted)
    errors = replicates[indices] - replicates[indices].mean(axis=1, keepdims=True)
    replicates[indices] = np.clip(replicates[indices] + np.roll(errors, 1, axis=1), 0, 1)

    units = np.arange(len(is_unknown)) if groups is None else np.unique(groups, return_inverse=True)[1]
    unit_count = min(_count_effective_units(units[mask]) for mask in (is_unknown, ~is_unknown))
    rankings = [_summarize_ranking(row, is_unknown, units) for row in scores]
    aurocs, tied_fractions, misordered_counts = np.array(rankings).T
    degrees_of_freedom = misordered_counts.clip(1, unit_count) - 1

    # Tied scores can hide all variation, so the second term allows for one unit that breaks the tie.
    variances = (
        replicates.var(axis=1) * unit_count / max(unit_count - 1, 1) + (tied_fractions / unit_count) ** 2
    )
    # The variance of an AUROC t is at most t (1 - t) / unit_count, which is a ratio of 1. The estimated ratio
    # is shrunk towards that bound when few misordered units support it.
    is_estimable = variances > 1e-24
    variance_ratios = np.ones(len(scores))
    np.divide(variances * unit_count, aurocs * (1 - aurocs), out=variance_ratios, where=is_estimable)
    effective_sizes = unit_count / variance_ratios ** _compute_bootstrap_weights(degrees_of_freedom)
    return AurocEstimates(aurocs, replicates, effective_sizes, degrees_of_freedom)
