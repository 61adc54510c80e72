"""Measure by seeded simulation the error rates that docs/scoring.md reports.

python benchmarks/coverage.py [intervals] [cross-fitted] [verdict] [predict] [--trials COUNT]
"""

import argparse
from itertools import product

import numpy as np
from scipy.special import ndtr, ndtri

from openset_oracle.detectors.grouping import assign_folds
from openset_oracle.detectors.method import DEFAULT_FOLD_COUNT
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring.serving.conformal import ConformalRanks
from openset_oracle.scoring.statistics.comparison import find_ties_with_best
from openset_oracle.scoring.statistics.headroom import compute_gain_intervals
from openset_oracle.scoring.statistics.uncertainty import AurocEstimates, estimate_aurocs

AUROCS = np.array([0.5, 0.75, 0.9, 0.99, 0.999])
ROW_COUNTS = [(5, 5), (15, 15), (50, 50), (500, 5), (500, 30), (300, 300), (5000, 5000)]
GROUP_COUNTS = [(5, 5), (15, 15), (50, 50), (150, 5), (150, 30), (300, 300)]
GROUP_SIZE = 8
REPLICATE_COUNT = 256
MIN_COVERAGE = 0.93
MAX_WIDTH_RATIO = 1.1


class Design:
    """Test rows in known and unknown groups, whose scores have the intraclass `correlation`."""

    def __init__(self, unit_counts: tuple[int, int], group_size: int = 1, correlation: float = 0) -> None:
        self.groups = np.repeat(np.arange(sum(unit_counts)), group_size)
        self.is_unknown = self.groups >= unit_counts[0]
        self.correlation = correlation
        self.rng = np.random.default_rng([*unit_counts, group_size, round(100 * correlation)])
        self.label = (
            f"{unit_counts[0]:4} + {unit_counts[1]:<4} x {group_size:<2} correlation {correlation:<3}"
        )

    def draw_noise(self, count: int) -> np.ndarray:
        """Return `count` independent standard normal values for each row."""
        group_noise = self.rng.normal(size=(count, self.groups[-1] + 1))[:, self.groups]
        row_noise = self.rng.normal(size=group_noise.shape)
        return np.sqrt(self.correlation) * group_noise + np.sqrt(1 - self.correlation) * row_noise

    def draw_scores(self, model: str) -> np.ndarray:
        """Return a row of scores for each of `AUROCS`, which is its true AUROC."""
        noise = self.draw_noise(1)
        if model == "mixture":  # An unknown row is either obvious or distributed as the known rows.
            is_obvious = self.rng.random(len(self.groups)) > 2 * (1 - AUROCS[:, None])
            return noise + 100 * (self.is_unknown & is_obvious)
        scale = {"normal": 1, "wide": 2.5}[model]
        return np.where(self.is_unknown, scale * noise + ndtri(AUROCS[:, None]) * np.hypot(1, scale), noise)

    def estimate_aurocs(
        self, scores: np.ndarray, seed: int, cross_fitted: list[bool] | None = None
    ) -> AurocEstimates:
        """Bootstrap `scores`, as `score` does."""
        cross_fitted = cross_fitted or [False] * len(scores)
        return estimate_aurocs(
            scores, cross_fitted, self.is_unknown, self.groups, REPLICATE_COUNT, seed, WorkerPool(1)
        )


def measure_intervals(trial_count: int) -> None:
    """Print each cell's coverage, that of the percentile interval and, where that holds, the width ratio."""
    print(f"AUROC {AUROCS}. ! marks a coverage below {MIN_COVERAGE} or a ratio above {MAX_WIDTH_RATIO}.")
    cases = [(model, Design(counts)) for model, counts in product(["normal", "wide", "mixture"], ROW_COUNTS)]
    cases += [
        ("normal", Design(counts, GROUP_SIZE, correlation))
        for correlation, counts in product([0.5, 0], GROUP_COUNTS)
    ]
    for model, design in cases:
        bounds = []
        for seed in range(trial_count):
            estimates = design.estimate_aurocs(design.draw_scores(model), seed)
            percentiles = np.quantile(estimates.replicates, [0.025, 0.975], axis=1, method="median_unbiased")
            bounds.append([estimates.compute_intervals(), percentiles])
        lows, highs = np.moveaxis(bounds, 2, 0)
        coverages, widths = (
            np.mean((lows <= AUROCS) & (highs >= AUROCS), axis=0),
            np.mean(highs - lows, axis=0),
        )
        cells = []
        for coverage, percentile_coverage, width, percentile_width in zip(*coverages, *widths, strict=True):
            ratio = width / percentile_width if percentile_coverage >= MIN_COVERAGE else np.nan
            mark = "!" if coverage < MIN_COVERAGE or ratio > MAX_WIDTH_RATIO else " "
            cells.append(f"{coverage:.3f} {percentile_coverage:.2f} {ratio:4.2f}{mark}")
        print(f"{model:7} {design.label}", *cells, sep=" | ", flush=True)


def _cross_fit_oracle(design: Design, shift: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
    """Return the cross-fitted scores of a nearest-mean classifier, and its folds' mean true AUROC."""
    is_unknown = design.is_unknown
    latents = design.draw_noise(len(shift)).T + np.outer(is_unknown, shift)
    folds = assign_folds(is_unknown, design.groups, ~is_unknown, DEFAULT_FOLD_COUNT, seed)
    scores, true_aurocs = np.empty(len(latents)), np.empty(len(latents))
    for fold in range(DEFAULT_FOLD_COUNT):
        mask = folds == fold
        known_mean, unknown_mean = (latents[~mask & side].mean(axis=0) for side in (~is_unknown, is_unknown))
        weight = unknown_mean - known_mean
        scores[mask] = (latents[mask] - (known_mean + unknown_mean) / 2) @ weight
        true_aurocs[mask] = ndtr(weight @ shift / np.linalg.norm(weight) / np.sqrt(2))
    return scores, float(true_aurocs.mean())


def measure_cross_fitted(trial_count: int) -> None:
    """Print the coverage for a cross-fitted oracle, with and without the correction of its variance."""
    print("At an optimal AUROC of 0.5, 0.75, 0.9 and 0.99: the coverage, and that without the correction.")
    designs = [Design(counts) for counts in [(15, 15), (50, 50), (300, 30), (300, 300)]]
    for design, width in product([*designs, Design((15, 15), GROUP_SIZE, 0.5)], [2, 32]):
        cells = []
        for auroc in AUROCS[:4]:
            shift, is_covered = np.full(width, ndtri(auroc) * np.sqrt(2 / width)), []
            for seed in range(trial_count):
                scores, true_auroc = _cross_fit_oracle(design, shift, seed)
                estimates = design.estimate_aurocs(np.array([scores, scores]), seed, [True, False])
                lows, highs = estimates.compute_intervals()
                is_covered.append((lows <= true_auroc) & (highs >= true_auroc))
            cells.append(" ".join(f"{rate:.3f}" for rate in np.mean(is_covered, axis=0)))
        print(f"{design.label} width {width:<2}", *cells, sep=" | ", flush=True)


def measure_verdict(trial_count: int) -> None:
    """Print the error rates of comparisons between two detectors and two oracles that are equally good."""
    print(
        "At AUROC 0.5, 0.9 and 0.99: false headroom, false difference, and a best detector that is not tied."
    )
    designs = [Design(counts) for counts in [(500, 2), (500, 5), (5, 5), (30, 30), (500, 500)]]
    designs += [Design(counts, 20, 0.5) for counts in [(1, 1), (30, 1), (2, 2), (3, 3), (5, 5), (15, 15)]]
    detector_indices, oracle_indices = np.arange(2), np.arange(2, 4)
    for design in designs:
        cells = []
        for auroc in (0.5, 0.9, 0.99):
            errors = []
            for seed in range(trial_count):
                noise = 0.6 * design.draw_noise(1) + 0.8 * design.draw_noise(4)
                estimates = design.estimate_aurocs(
                    noise + ndtri(auroc) * np.sqrt(2) * design.is_unknown, seed
                )
                [(gain_low, _)] = compute_gain_intervals(estimates, [(detector_indices, oracle_indices)])
                low, high = estimates.compute_difference_intervals()[:, 0, 1]
                is_tied = find_ties_with_best(estimates, detector_indices)[0]
                errors.append([gain_low > 0, not low <= 0 <= high, not is_tied])
            cells.append(" ".join(f"{rate:.3f}" for rate in np.mean(errors, axis=0)))
        print(design.label, *cells, sep=" | ", flush=True)


def measure_predict(trial_count: int) -> None:
    """Print the mean fraction of new known rows that are accepted, for `keep` 0.95."""
    print("Accepted fraction of continuous scores, and of scores that are rounded to integers.")
    for unit_count, (group_size, correlation) in product(
        [19, 30, 100], [(1, 0), (20, 0), (20, 0.5), (20, 1)]
    ):
        design, fractions = Design((unit_count, 0), group_size, correlation), []
        for _ in range(trial_count):
            scores = [design.draw_noise(1)[0], design.rng.normal(size=1000)]
            for val_scores, new_scores in (scores, map(np.round, scores)):
                threshold = ConformalRanks(val_scores, design.groups).compute_threshold(0.95)
                fractions.append(np.mean(new_scores <= threshold))
        print(design.label, *np.reshape(fractions, (-1, 2)).mean(axis=0).round(3), sep=" | ")


def main() -> None:
    simulations = {
        "intervals": measure_intervals,
        "cross-fitted": measure_cross_fitted,
        "verdict": measure_verdict,
        "predict": measure_predict,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(simulations))
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()
    for name in arguments.names or simulations:
        simulations[name](arguments.trials)


if __name__ == "__main__":
    main()
