"""Rank a batch's scores among those of calibration rows, which may be weighted, grouped and stratified."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from openset_oracle.detectors.grouping import group_rows_by_label


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """Rows with a novelty score. Each array has one value for each row.

    Args:
        scores: Higher is more likely unknown.
        predicted: The predicted known class, as a non-negative index.
        units: The index of the row's independent unit: its group, or else its distinct value.
        weights: Its weight. Those of calibration rows differ only to correct the class proportions.
    """

    scores: np.ndarray
    predicted: np.ndarray
    units: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the rows at which `mask` is true."""
        return type(self)(self.scores[mask], self.predicted[mask], self.units[mask], self.weights[mask])

    def merge_classes(self) -> Self:
        """Return the same rows in a single stratum."""
        return replace(self, predicted=np.zeros_like(self.predicted))

    def compute_unit_weight(self) -> float:
        """Return the expected weight that a random row's unit has within the row's predicted class."""
        cells = np.unique(self.units * (self.predicted.max() + 1) + self.predicted, return_inverse=True)[1]
        return float(np.square(np.bincount(cells, self.weights)).sum() / self.weights.sum())


class RankIntervals(NamedTuple):
    """For each batch row, a subinterval of [0, 1]. A uniform draw from it is uniform for a known row."""

    low: np.ndarray
    high: np.ndarray

    def compute_mass_below(self, level: float) -> np.ndarray:
        """Return the fraction of each interval that is below `level`."""
        return np.clip((level - self.low) / (self.high - self.low), 0, 1)


def compute_rank_intervals(calibration: ScoredRows, batch: ScoredRows, new_weight: float) -> RankIntervals:
    """Return the conformal ranks of `batch` among the `calibration` rows of the same predicted class.

    A batch row counts as one more calibration row, of weight `new_weight`. Its interval is [0, 1] if no
    calibration row has its class.
    """
    low, high = np.zeros(len(batch)), np.ones(len(batch))
    calibration_indices = group_rows_by_label(calibration.predicted)
    for label, rows in group_rows_by_label(batch.predicted).items():
        if (indices := calibration_indices.get(label)) is None:
            continue
        indices = indices[calibration.scores[indices].argsort()]
        sorted_scores, scores = calibration.scores[indices], batch.scores[rows]
        cumulative_weights = np.concatenate([[0], calibration.weights[indices].cumsum()])
        total_weight = cumulative_weights[-1] + new_weight
        low[rows] = cumulative_weights[sorted_scores.searchsorted(scores, "left")] / total_weight
        high[rows] = (
            cumulative_weights[sorted_scores.searchsorted(scores, "right")] + new_weight
        ) / total_weight
    return RankIntervals(low, high)


def compute_q_values(p_values: np.ndarray) -> np.ndarray:
    """Return the lowest false discovery rate at which Benjamini-Hochberg rejects each of `p_values`."""
    # scipy.stats has this function, but its import takes a tenth of the whole command.
    order = p_values.argsort()
    ratios = p_values[order] * len(order) / np.arange(1, len(order) + 1)
    q_values = np.empty(len(order))
    q_values[order] = np.minimum.accumulate(ratios[::-1])[::-1]
    return q_values
