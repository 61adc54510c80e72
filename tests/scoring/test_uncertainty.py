"""The coverage of confidence intervals, and the verdict's error rate, with few rows or groups."""

import numpy as np
import pytest
from scipy.special import ndtri

from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring import compare, score
from openset_oracle.scoring.statistics.headroom import compute_gain_intervals
from openset_oracle.scoring.statistics.uncertainty import estimate_aurocs

TRUE_AUROCS = np.array([0.5, 0.9, 0.99, 0.998])


def simulate_estimates(true_aurocs, known_count, unknown_count, group_size, trial_count=400):
    """Yield the estimates of independent detectors. Half of a score's variance is that of its group."""
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(known_count + unknown_count), group_size)
    is_unknown, cross_fitted = groups >= known_count, [False] * len(true_aurocs)
    for seed in range(trial_count):
        group_noise, row_noise = rng.normal(size=(2, len(true_aurocs), len(groups)))
        scores = group_noise[:, groups] + row_noise + 2 * ndtri(true_aurocs)[:, None] * is_unknown
        yield estimate_aurocs(scores, cross_fitted, is_unknown, groups, 128, seed, WorkerPool(1))


@pytest.mark.parametrize("design", [(500, 30, 1), (50, 50, 1), (500, 5, 1), (5, 5, 10), (50, 2, 10)])
def test_intervals_cover_the_auroc_and_the_difference(design):
    is_auroc_covered, is_difference_covered = [], []
    true_differences = np.diff(TRUE_AUROCS)
    for estimates in simulate_estimates(TRUE_AUROCS, *design):
        lows, highs = estimates.compute_intervals()
        assert ((lows >= 0) & (lows < highs) & (highs <= 1)).all()
        is_auroc_covered.append((lows <= TRUE_AUROCS) & (highs >= TRUE_AUROCS))
        lows, highs = estimates.compute_difference_intervals().diagonal(-1, 1, 2)
        is_difference_covered.append((lows <= true_differences) & (highs >= true_differences))
    assert np.mean(is_auroc_covered, axis=0).min() >= 0.93
    assert np.mean(is_difference_covered, axis=0).min() >= 0.93


@pytest.mark.parametrize("design", [(50, 50, 1), (300, 300, 1), (50, 50, 8)])
def test_intervals_are_as_narrow_as_valid_percentile_intervals(design):
    widths = []
    for estimates in simulate_estimates(np.array([0.5, 0.8]), *design, trial_count=30):
        percentiles = np.quantile(estimates.replicates, [0.025, 0.975], axis=1, method="median_unbiased")
        widths.append(np.diff([estimates.compute_intervals(), percentiles], axis=1))
    width, percentile_width = np.mean(widths, axis=0)
    assert (width <= 1.1 * percentile_width).all()


@pytest.mark.parametrize("design", [(1, 1, 50), (30, 1, 20), (2, 2, 50), (3, 3, 20), (200, 2, 1)])
def test_noise_has_no_significant_headroom(design):
    tier_pair = (np.array([0]), np.array([1, 2]))
    gain_lows = [
        compute_gain_intervals(estimates, [tier_pair])[0][0]
        for estimates in simulate_estimates(np.full(3, 0.5), *design, trial_count=100)
    ]
    assert np.count_nonzero(np.array(gain_lows) > 0) <= 5


def test_one_group_a_side_supports_no_conclusion():
    labels = np.repeat([0, 1], 50)
    dump = {"test_latents": np.eye(100), "test_labels": labels, "test_groups": labels, "known": [0]}
    report = score(dump, [], scores={"perfect": 1.0 * labels, "reversed": -1.0 * labels})
    assert report.results[0].auroc_low < 0.5
    assert compare(report, "perfect", "reversed").difference_low < 0
    assert all(result.tied_with_best for result in report.results)
