"""Estimate a mean AUROC, or a mean difference of AUROCs, over training seeds that share their test rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from openset_oracle.scoring.statistics.metrics import compute_placements

SIGNIFICANCE_LEVEL = 0.05
_MIN_LOG10_P_VALUE = -30.0
_BISECTION_STEPS = 30


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """One run's score for each row of a split, with the row's class name, and whether that is unknown.

    `units` has the index of each row's independent unit: its group, or else the row itself.
    """

    scores: np.ndarray
    labels: np.ndarray
    is_unknown: np.ndarray
    units: np.ndarray


@lru_cache(512)  # The arm "all" is in every comparison of its target.
def compute_influences(rows: ScoredRows, against: str | None) -> tuple[float, np.ndarray]:
    """Return the AUROC of `rows`, and each unit's contribution to its error (DeLong et al., 1988).

    `against` selects one unknown class, or all of them if it is None.
    """
    is_known = ~rows.is_unknown
    is_unknown = rows.is_unknown if against is None else rows.labels == against
    known_scores, unknown_scores = rows.scores[is_known], rows.scores[is_unknown]
    placements = compute_placements(unknown_scores, known_scores)
    auroc = placements.mean()
    influences = np.zeros(len(is_known))
    influences[is_unknown] = (placements - auroc) / len(unknown_scores)
    influences[is_known] = (1 - compute_placements(known_scores, unknown_scores) - auroc) / len(known_scores)
    return float(auroc), np.bincount(rows.units, influences)


class Estimate(NamedTuple):
    """A mean, with the two components of its variance: from sampling seeds, and from sampling rows."""

    mean: float
    seed_count: int
    seed_variance: float
    row_variance: float

    @property
    def standard_error(self) -> float:
        return float(np.sqrt(self.seed_variance + self.row_variance))

    def compute_margin(self, alpha: float = SIGNIFICANCE_LEVEL) -> float:
        """Return the half-width of the confidence interval at level 1 - `alpha`.

        Each component has its own quantile (Banerjee, 1961): pooled degrees of freedom fail in the far tail.
        """
        from scipy.special import ndtri, stdtrit

        seed_term = stdtrit(self.seed_count - 1, alpha / 2) ** 2 * self.seed_variance
        row_term = ndtri(alpha / 2) ** 2 * self.row_variance
        return float(np.sqrt(seed_term + row_term))

    def compute_interval(self, min_value: float = -1.0) -> tuple[float, float]:
        """Return the bounds of the 95% confidence interval, clipped to [`min_value`, 1]."""
        margin = self.compute_margin()
        return max(self.mean - margin, min_value), min(self.mean + margin, 1.0)

    def compute_p_value(self) -> float:
        """Return the alpha at which the confidence interval reaches zero, by bisection of its logarithm."""
        low, high = _MIN_LOG10_P_VALUE, 0.0
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            if self.compute_margin(10**middle) >= abs(self.mean):
                low = middle
            else:
                high = middle
        return 10**high


def estimate_contrast(
    terms_by_seed: Iterable[Sequence[tuple[float, ScoredRows]]], against: str | None = None
) -> Estimate:
    """Estimate the mean over seeds of a weighted sum of AUROCs.

    The rows' variance is the covariance between different seeds, as in Obuchowski and Rockette (1995).

    Args:
        terms_by_seed: For each seed, pairs of a weight and a run. All runs have the same rows.
        against: One unknown class, or None for all.
    """
    values, influences = [], []
    for terms in terms_by_seed:
        aurocs, weighted_influences = [], []
        for weight, rows in terms:
            auroc, unit_influences = compute_influences(rows, against)
            aurocs.append(auroc)
            weighted_influences.append(weight * unit_influences)
        values.append(float(np.dot([weight for weight, _ in terms], aurocs)))
        influences.append(sum(weighted_influences))
    seed_count = len(values)
    cross_products = np.square(np.sum(influences, axis=0)).sum() - np.square(influences).sum()
    covariance = cross_products / (seed_count * (seed_count - 1))
    return Estimate(
        mean=float(np.mean(values)),
        seed_count=seed_count,
        seed_variance=float(np.var(values, ddof=1)) / seed_count,
        row_variance=max(float(covariance), 0),
    )


def apply_holm_correction(p_values: Sequence[float]) -> np.ndarray:
    """Correct `p_values` for multiple comparisons, under any dependence (Holm, 1979)."""
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return corrected.clip(max=1)
