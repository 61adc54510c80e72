"""The headroom's steps, their confidence intervals, and the verdict."""

import numpy as np
import pytest
from helpers import FAST_METHODS, make_dump, make_oracle_representation
from scipy.stats import norm

from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring import score
from openset_oracle.scoring.statistics.headroom import compute_gain_intervals
from openset_oracle.scoring.statistics.uncertainty import estimate_aurocs


def compute_headroom(dump, detectors=FAST_METHODS, **options):
    return score(dump, detectors, **options).analyses[0].headroom


def compute_headroom_of_useless_head(dump):
    dump["head_weight"] *= 0
    return compute_headroom(
        dump, ["max-logit", FAST_METHODS[-1]], oracle_rep=make_oracle_representation(dump)
    )


def test_steps_connect_the_best_results():
    dump = make_dump(rows=300, separation=0.5)
    report = score(dump, FAST_METHODS, oracle_rep=make_oracle_representation(dump))
    *detector_aurocs, oracle_auroc, representation_auroc = (result.auroc for result in report.results)
    headroom = report.analyses[0].headroom
    assert headroom.best_detector.auroc == max(detector_aurocs)
    for step, expected_gain in [
        (headroom.best_oracle, oracle_auroc - max(detector_aurocs)),
        (headroom.best_on_oracle_representation, representation_auroc - oracle_auroc),
    ]:
        assert 0 < step.gain_low < step.gain == expected_gain < step.gain_high
    assert headroom.verdict == "both"
    assert "may not reach that" in headroom.advice


def test_weak_detector_on_separable_latents():
    headroom = compute_headroom_of_useless_head(make_dump(separation=3))
    assert headroom.verdict == "detector"
    assert headroom.advice.startswith("Work on the detector")


def test_oracle_without_gain_is_inconclusive():
    dump = make_dump(separation=0)
    headroom = compute_headroom(dump, oracle_rep=make_oracle_representation(dump))
    assert headroom.verdict == "inconclusive"
    assert headroom.best_on_oracle_representation.is_significant


def test_advice_holds_for_a_run_that_had_all_classes(dump):
    advice = compute_headroom(dump).advice
    assert "--oracle-rep" in advice
    assert "--all-classes" not in advice


def test_verdict_requires_intervals(dump):
    headroom = compute_headroom(dump, bootstrap=0)
    assert (headroom.verdict, headroom.best_oracle.gain_low) == ("inconclusive", None)


@pytest.mark.parametrize("tied_count", [1, 20])
def test_intervals_have_nominal_coverage(tied_count):
    rng, is_unknown = np.random.default_rng(0), np.arange(300) < 120
    shifts = np.array([1.0] * tied_count + [1.5])
    true_aurocs = norm.cdf(shifts / np.sqrt(2))
    tier_pair = (np.arange(tied_count), np.array([tied_count]))
    is_gain_covered, is_auroc_covered = [], []
    for trial in range(300):
        noise = 0.6 * rng.normal(size=300) + 0.8 * rng.normal(size=(tied_count + 1, 300))
        scores = noise + shifts[:, None] * is_unknown
        estimates = estimate_aurocs(
            scores, [False] * len(scores), is_unknown, None, 200, trial, WorkerPool(1)
        )
        [(gain_low, gain_high)] = compute_gain_intervals(estimates, [tier_pair])
        auroc_low, auroc_high = estimates.compute_intervals()[:, 0]
        is_gain_covered.append(gain_low <= true_aurocs[-1] - true_aurocs[0] <= gain_high)
        is_auroc_covered.append(auroc_low <= true_aurocs[0] <= auroc_high)
    assert 0.91 <= np.mean(is_auroc_covered) <= 0.98
    assert 0.92 <= np.mean(is_gain_covered) <= (0.98 if tied_count == 1 else 1)


def test_auroc_interval_has_the_theoretical_width():
    result = score(make_dump(rows=200, separation=0), "lof", bootstrap=4000).results[0]
    # Of the normalized Mann-Whitney U under the null hypothesis.
    standard_error = np.sqrt((600 + 400 + 1) / (12 * 600 * 400))
    assert result.auroc_high - result.auroc_low == pytest.approx(2 * 1.96 * standard_error, rel=0.06)


@pytest.mark.parametrize(("separation", "expected_step"), [(0.25, "representation"), (0.8, "detector")])
def test_advice_names_the_larger_step(separation, expected_step):
    headroom = compute_headroom_of_useless_head(make_dump(rows=600, separation=separation))
    assert f"more in the {expected_step}." in headroom.advice
