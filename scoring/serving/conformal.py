"""Conformal thresholds and p-values, from the scores of known rows that nothing was fitted on."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.detectors.grouping import group_rows_by_label


class ConformalRanks:
    """The ranks of calibration scores. A new row counts as one more unit, above all the others.

    The exchangeable units are the groups, or else the rows (hierarchical conformal prediction).

    Args:
        scores: The calibration scores.
        groups: The group of each, or None.
    """

    def __init__(self, scores: np.ndarray, groups: np.ndarray | None = None) -> None:
        order = scores.argsort()
        units = order if groups is None else np.unique(groups, return_inverse=True)[1][order]
        unit_sizes = np.bincount(units)
        self._sorted_scores, self.unit_count = scores[order], len(unit_sizes)
        # The rank of each score in units: the lower of that with equal groups and that with equal rows.
        ranks = np.minimum(np.cumsum(1 / unit_sizes[units]), np.arange(1, len(units) + 1) / unit_sizes.mean())
        # Rounding removes the error of the sum.
        self._ranks = np.concatenate([[0], ranks[:-1].round(9), [self.unit_count]])

    def compute_threshold(self, keep: float) -> float:
        """Return the lowest score at or below which a new known row falls with probability `keep`."""
        rank = float((self.unit_count + 1) * Fraction(str(keep)))
        return float(self._sorted_scores[self._ranks[1:].searchsorted(rank)])

    def compute_p_values(self, scores: np.ndarray) -> np.ndarray:
        """Return the probability that a known row scores as high as each of `scores`."""
        lower_unit_counts = self._ranks[self._sorted_scores.searchsorted(scores, "left")]
        return (1 + self.unit_count - lower_unit_counts) / (self.unit_count + 1)


@dataclass(frozen=True, eq=False)
class Calibration:
    """The score, the group index if there are groups, and the predicted class of each calibration row."""

    scores: np.ndarray
    groups: np.ndarray | None
    predicted: np.ndarray

    @cached_property
    def ranks(self) -> ConformalRanks:
        return ConformalRanks(self.scores, self.groups)

    @cached_property
    def ranks_by_class(self) -> dict[int, ConformalRanks]:
        """The ranks among the rows of each predicted class."""
        return {
            label: ConformalRanks(self.scores[rows], None if self.groups is None else self.groups[rows])
            for label, rows in group_rows_by_label(self.predicted).items()
        }


def check_keep(keep: float) -> None:
    """Raise an `InputError` unless `keep` is a fraction."""
    if not isinstance(keep, float | np.floating) or not 0 < keep < 1:
        raise InputError(f"--keep must be a fraction between 0 and 1, such as 0.95; got {keep!r}.")


def compute_max_keep(unit_count: int) -> float:
    """Return the largest `keep` in whole percent that `unit_count` calibration units support."""
    return 100 * unit_count // (unit_count + 1) / 100


def list_keep_arguments(unit_count: int) -> list[str]:
    """Return the `--keep` that a command requires if `unit_count` units are too few for its default."""
    return ["--keep", f"{max_keep:g}"] if (max_keep := compute_max_keep(unit_count)) < 0.95 else []


def check_unit_count(unit_count: int, has_groups: bool, keep: float, qualifier: str = "") -> None:
    """Raise an `InputError` if the conformal quantile does not exist.

    Args:
        unit_count: The number of calibration rows, or of their groups.
        has_groups: Whether it counts groups.
        keep: The fraction of known rows to accept.
        qualifier: Says which val rows were counted, after a leading space.
    """
    min_unit_count = math.ceil(Fraction(str(keep)) / (1 - Fraction(str(keep))))
    if unit_count < min_unit_count:
        units = "groups of known val rows" if has_groups else "known val rows"
        alternative = f", or lower --keep to {compute_max_keep(unit_count):g}" if unit_count else ""
        raise InputError(
            f"--keep {keep:g} requires {min_unit_count:,} {units}{qualifier}; got {unit_count:,}. "
            f"Supply more{alternative}."
        )
