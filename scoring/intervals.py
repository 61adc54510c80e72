"""Bootstrap the AUROCs of one store's results."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from openset_oracle.scoring.execution import Job
from openset_oracle.scoring.results import Result, Step
from openset_oracle.scoring.statistics.comparison import find_ties_with_best
from openset_oracle.scoring.statistics.uncertainty import AurocEstimates, estimate_aurocs


class HalfDataScores(NamedTuple):
    """The best oracle's result, and its scores when it is trained on half of its rows."""

    result: Result
    scores: np.ndarray


class BootstrapOutput(NamedTuple):
    results: list[Result]  # With their intervals, unless the bootstrap is off.
    estimates: AurocEstimates | None  # Those of `results`, and then that of the half-data scores.
    half_data_step: Step | None


def run_bootstrap(
    results: list[Result],
    half_data: HalfDataScores | None,
    is_unknown: np.ndarray,
    groups: np.ndarray | None,
    job: Job,
) -> BootstrapOutput:
    """Resample the test rows, with the same replicates for all results.

    Args:
        results: The results of the nominal store and of its oracle representation.
        half_data: Scores to compare with the best oracle's, if there are any.
        is_unknown: Whether each test row is unknown.
        groups: The group of each test row, or None. Groups are resampled as units.
        job: Has the seed and the number of replicates.
    """
    if not job.replicate_count:
        return BootstrapOutput(results, None, None)
    scores = [result.scores for result in results]
    cross_fitted = [result.cross_fitted for result in results]
    if half_data is not None:
        scores.append(half_data.scores)
        cross_fitted.append(half_data.result.cross_fitted)
    workers = job.start_task("bootstrap")
    estimates = estimate_aurocs(
        np.array(scores), cross_fitted, is_unknown, groups, job.replicate_count, job.seed, workers
    )
    half_data_step = None
    if half_data is not None:
        best, half_data_auroc = half_data.result, float(estimates.aurocs[-1])
        gain_low, gain_high = estimates.compute_difference_intervals()[:, results.index(best), -1].tolist()
        half_data_step = Step(
            best.detector, half_data_auroc, best.auroc - half_data_auroc, gain_low, gain_high
        )
    return BootstrapOutput(_add_intervals(results, estimates), estimates, half_data_step)


def _add_intervals(results: list[Result], estimates: AurocEstimates) -> list[Result]:
    """Set each result's AUROC interval and, among several detectors, whether it is tied with the best."""
    detector_indices = [index for index, result in enumerate(results) if result.kind == "detector"]
    is_tied_by_index: dict[int, bool] = {}
    if len(detector_indices) > 1:
        is_tied = find_ties_with_best(estimates, np.array(detector_indices))
        is_tied_by_index = dict(zip(detector_indices, is_tied, strict=True))
    lows, highs = estimates.compute_intervals().tolist()
    return [
        replace(
            result, auroc_low=lows[index], auroc_high=highs[index], tied_with_best=is_tied_by_index.get(index)
        )
        for index, result in enumerate(results)
    ]
