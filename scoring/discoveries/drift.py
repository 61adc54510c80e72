"""Distinguish a shift of all the rows from new classes.

New classes add rows, and leave the known rows where they were. A shift also moves the core of each class: the
half of its rows that are least ambiguous between two class means. All ranks are within the predicted class.
"""

import math

import numpy as np

from openset_oracle.scoring.discoveries.proportions import compute_class_medians
from openset_oracle.scoring.discoveries.ranks import ScoredRows, compute_rank_intervals

_MIN_CORE_FRACTION = 0.01
# Fractions of the whole batch's rise in mean rank: for all cores, and for the lower quartile of the classes.
_MIN_RELATIVE_RISES = (0.85, 0.6)
# New classes are predicted as some known classes more than others. If the predicted proportions have changed
# little for the size of the rise, less evidence of a shift is required.
_MIN_RELATIVE_RISES_IF_BALANCED = (0.5, 0.35)
_MAX_IMBALANCE_PER_RISE = 0.75
_MIN_RISE_FOR_BALANCE, _MIN_CLASS_COUNT_FOR_BALANCE = 0.1, 3
_MIN_CLASS_ROW_COUNT = 5
_MIN_Z_SCORE = 2.5
_LARGE_RISE = 0.35
# Known rows have the same density at every rank, whereas shifted rows thin out towards the lowest ranks.
_LOW_LEVEL, _MIDDLE_LEVEL = 0.15, 0.6
_MIN_DENSITY_RATIO, _MIN_KNOWN_DENSITY = 0.75, 0.03


def detect_drift(
    calibration: ScoredRows, calibration_ambiguity: np.ndarray, batch: ScoredRows, batch_ambiguity: np.ndarray
) -> bool:
    """Return whether a batch that differs from the known rows has no unshifted known rows.

    Args:
        calibration: The known rows.
        calibration_ambiguity: For each, the result of `Learner.compute_ambiguity`.
        batch: The unlabelled rows, whose predicted classes all occur in `calibration`.
        batch_ambiguity: The same for each of those.
    """
    class_count = calibration.predicted.max() + 1
    medians = compute_class_medians(calibration_ambiguity, calibration.predicted, class_count)
    known_core = calibration.select_rows(calibration_ambiguity <= medians[calibration.predicted])
    core = batch.select_rows(batch_ambiguity <= medians[batch.predicted])
    intervals = compute_rank_intervals(calibration, batch, 1)
    rise = (intervals.low + intervals.high).mean() / 2 - 0.5
    if rise <= 0:
        return False
    if len(core) <= _MIN_CORE_FRACTION * len(batch):
        return True
    low_density, middle_density = (
        intervals.compute_mass_below(level).mean() / level for level in (_LOW_LEVEL, _MIDDLE_LEVEL)
    )
    if middle_density >= _MIN_KNOWN_DENSITY and low_density >= _MIN_DENSITY_RATIO * middle_density:
        return False

    core_intervals = compute_rank_intervals(known_core, core, 1)
    core_rises = (core_intervals.low + core_intervals.high) / 2 - 0.5
    variance = sum(rows.compute_unit_weight() / len(rows) for rows in (known_core, core)) / 12
    is_significant = rise >= _LARGE_RISE or core_rises.mean() >= _MIN_Z_SCORE * math.sqrt(variance)
    counts = np.bincount(core.predicted)
    class_rises = (np.bincount(core.predicted, core_rises) / counts.clip(1))[counts >= _MIN_CLASS_ROW_COUNT]
    is_balanced = (
        rise >= _MIN_RISE_FOR_BALANCE
        and len(np.unique(calibration.predicted)) >= _MIN_CLASS_COUNT_FOR_BALANCE
        and _compute_imbalance(calibration, batch) <= _MAX_IMBALANCE_PER_RISE * rise
    )
    min_core_rise, min_quartile_rise = _MIN_RELATIVE_RISES_IF_BALANCED if is_balanced else _MIN_RELATIVE_RISES
    return bool(
        is_significant
        and core_rises.mean() >= min_core_rise * rise
        and (not len(class_rises) or np.quantile(class_rises, 0.25) >= min_quartile_rise * rise)
    )


def _compute_imbalance(calibration: ScoredRows, batch: ScoredRows) -> float:
    """Return the chi-square distance between the predicted class proportions, less its sampling noise."""
    known_counts = np.bincount(calibration.predicted)
    counts = np.stack([known_counts, np.bincount(batch.predicted, minlength=len(known_counts))])[
        :, known_counts > 0
    ]
    differences = counts[0] / len(calibration) - counts[1] / len(batch)
    squared_distance = (differences**2 / (counts.sum(axis=0) / counts.sum())).sum()
    noise = (counts.shape[1] - 1) * (1 / len(calibration) + 1 / len(batch))
    return math.sqrt(max(0, squared_distance - noise))
