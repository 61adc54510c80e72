"""The statistics of an exposure study, on synthetic scores."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from openset_oracle.studies.outlier_exposure.estimators import (
    Estimate,
    ScoredRows,
    apply_holm_correction,
    compute_influences,
    estimate_contrast,
)
from openset_oracle.studies.outlier_exposure.statistics import (
    Arm,
    estimate_effects,
    find_harmful_candidates,
    select_best_candidate,
)

LABELS = np.repeat(["known", "cat", "dog"], [60, 30, 30])
IS_UNKNOWN = LABELS != "known"
UNITS = np.arange(len(LABELS))


def simulate_arm(rng, shift=0.0, seed_count=4, seed_deviation=0.1):
    """Return the runs of an arm by seed. They share a per-row noise, which more seeds do not average out."""
    shared_scores = rng.normal(size=len(LABELS)) + IS_UNKNOWN * (1 + shift)
    runs = {}
    for seed in range(seed_count):
        noise = 0.3 * rng.normal(size=len(LABELS)) + IS_UNKNOWN * rng.normal(0, seed_deviation)
        runs[seed] = ScoredRows(shared_scores + noise, LABELS, IS_UNKNOWN, UNITS)
    return runs


def simulate_target(rng, shifts):
    """Return the arm "all", and for each class in `shifts` an arm without it whose unknowns are shifted."""
    runs = {Arm("all"): simulate_arm(rng)}
    return runs | {Arm("without", name): simulate_arm(rng, shift) for name, shift in shifts.items()}


def test_influences_match_the_jackknife():
    scores = np.random.default_rng(0).integers(0, 9, len(LABELS)) + 2.0 * IS_UNKNOWN
    for against, mask in [(None, LABELS != ""), ("dog", LABELS != "cat")]:
        auroc, influences = compute_influences(ScoredRows(scores, LABELS, IS_UNKNOWN, UNITS), against)
        assert auroc == pytest.approx(roc_auc_score(IS_UNKNOWN[mask], scores[mask]))
        for row in (0, 119):
            remaining_mask = mask & (np.arange(len(mask)) != row)
            same_side_count = (remaining_mask & (IS_UNKNOWN[row] == IS_UNKNOWN)).sum()
            change = auroc - roc_auc_score(IS_UNKNOWN[remaining_mask], scores[remaining_mask])
            assert influences[row] == pytest.approx(change * same_side_count / (same_side_count + 1))


def test_copies_of_a_row_in_one_group_do_not_narrow_the_interval():
    runs = simulate_arm(np.random.default_rng(0)).values()
    grouped_runs = [
        ScoredRows(*(array.repeat(10) for array in (rows.scores, LABELS, IS_UNKNOWN, UNITS))) for rows in runs
    ]
    expected = estimate_contrast([(1, rows)] for rows in runs)
    assert estimate_contrast([(1, rows)] for rows in grouped_runs) == pytest.approx(expected)
    assert expected.row_variance > 0


def test_estimate_without_row_variance_is_a_t_test():
    values = np.array([0.02, 0.05, 0.01, 0.04])
    estimate, expected = Estimate(values.mean(), 4, values.var(ddof=1) / 4, 0), stats.ttest_1samp(values, 0)
    assert estimate.compute_p_value() == pytest.approx(expected.pvalue)
    assert estimate.compute_interval() == pytest.approx(expected.confidence_interval())
    assert Estimate(0, 4, 0, 0).compute_p_value() == 1


def test_holm_correction():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


@pytest.mark.parametrize("seed_deviation", [0, 0.2, 1])
def test_intervals_have_nominal_coverage_for_any_seed_variance(seed_deviation):
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(400):
        treatment, control = (simulate_arm(rng, seed_deviation=seed_deviation) for _ in range(2))
        estimate = estimate_contrast([(1, treatment[seed]), (-1, control[seed])] for seed in treatment)
        is_covered.append(abs(estimate.mean) <= estimate.compute_margin())
    assert 0.93 <= np.mean(is_covered) < 0.998


def test_family_wise_error_rate_is_controlled():
    rng, shifts = np.random.default_rng(0), dict.fromkeys("abcde", 0)
    has_interval_without_zero, has_verdict = [], []
    for _ in range(100):
        effects = estimate_effects({"x": simulate_target(rng, shifts), "y": simulate_target(rng, shifts)})
        has_interval_without_zero.append(any(effect.low > 0 or effect.high < 0 for effect in effects))
        has_verdict.append(any(effect.verdict for effect in effects))
    assert np.mean(has_interval_without_zero) > 0.3
    assert np.mean(has_verdict) <= 0.05


def test_verdicts_and_selection_have_the_right_sign():
    runs = simulate_target(np.random.default_rng(1), {"harmful": 3, "useful": -2, "worse": 5})
    effects = estimate_effects({"x": runs})
    verdicts = {effect.outlier: effect.verdict for effect in effects if effect.against is None}
    assert verdicts == {"harmful": "hurts", "useful": "helps", "worse": "hurts"}
    assert find_harmful_candidates(runs, 1) == ["worse", "harmful"]
    assert find_harmful_candidates(runs, 2) == ["worse"]
    assert select_best_candidate(runs).outlier == "worse"
