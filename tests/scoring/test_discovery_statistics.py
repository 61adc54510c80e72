"""The statistics of `discover`, on simulated scores. benchmarks/discovery.py runs more trials."""

import numpy as np
import pytest
from scipy.stats import betabinom, false_discovery_control

from openset_oracle.scoring.discoveries.clustering import fit_clusters
from openset_oracle.scoring.discoveries.fraction import compute_lower_bound
from openset_oracle.scoring.discoveries.inference import infer_novelty
from openset_oracle.scoring.discoveries.ranks import ScoredRows, compute_q_values, compute_rank_intervals

EQUAL_PROPORTIONS = (0.25, 0.25, 0.25, 0.25)
TRIAL_COUNT = 40


def create_rows(scores, predicted=None):
    scores = np.asarray(scores, float)
    predicted = np.zeros(len(scores), int) if predicted is None else np.asarray(predicted)
    return ScoredRows(scores, predicted, np.arange(len(scores)), np.ones(len(scores)))


def draw_rows(rng, row_count, proportions=EQUAL_PROPORTIONS, fraction=0.0, group_size=1, unknown_mean=4.0):
    """Class 0 scores higher than the others, and so do misclassified rows. The unknown label is -1."""
    count = row_count // group_size
    labels = np.where(np.arange(count) < fraction * count, -1, rng.choice(4, count, p=proportions))
    is_wrong = rng.random(count) < 0.25
    predicted = np.where(labels < 0, rng.integers(2, size=count), (labels + is_wrong) % 4)
    scores = np.where(labels < 0, unknown_mean, 1.0 * (labels == 0) + 1.5 * is_wrong) + rng.normal(size=count)
    units = np.arange(count).repeat(group_size)
    scores = scores[units] + 0.1 * rng.normal(size=len(units))
    return ScoredRows(scores, predicted[units], units, np.ones(len(units))), labels[units]


@pytest.mark.parametrize("fraction", [0.0, 0.3])
@pytest.mark.parametrize(
    ("proportions", "group_size"),
    [(EQUAL_PROPORTIONS, 1), ((1, 0, 0, 0), 1), ((0.4, 0.2, 0.2, 0.2), 1), (EQUAL_PROPORTIONS, 8)],
)
def test_false_discovery_rate_and_bound_hold(proportions, group_size, fraction):
    rng, outcomes = np.random.default_rng(0), []
    for trial in range(TRIAL_COUNT):
        calibration, labels = draw_rows(rng, 800, group_size=group_size)
        batch, batch_labels = draw_rows(rng, 400, proportions, fraction, group_size)
        inference = infer_novelty(calibration, labels, batch, trial)
        flagged, is_unknown = compute_q_values(inference.p_values) <= 0.1, batch_labels < 0
        false_fraction = (flagged & ~is_unknown).sum() / max(1, flagged.sum())
        outcomes.append([false_fraction, inference.fraction_low > is_unknown.mean(), flagged.mean()])
    false_discovery_rate, overshoot_rate, flagged_fraction = np.mean(outcomes, axis=0)
    assert false_discovery_rate <= 0.1
    assert overshoot_rate <= 0.05
    assert flagged_fraction >= fraction / 10


def test_estimate_counts_unknown_rows_that_overlap_the_known_ones():
    rng, estimates = np.random.default_rng(0), []
    for trial in range(20):
        batch = create_rows(rng.normal(size=3000) + 1.3 * (np.arange(3000) < 900))
        inference = infer_novelty(create_rows(rng.normal(size=1500)), np.zeros(1500, int), batch, trial)
        estimates.append([inference.fraction, inference.fraction_low])
    estimate, bound = np.mean(estimates, axis=0)
    assert estimate == pytest.approx(0.3, abs=0.03)
    assert 0.15 < bound < estimate


def test_bound_inverts_the_beta_binomial_test():
    # 60 rows rank evenly among 99 calibration rows, and 40 rank above all of them.
    batch = create_rows([*np.linspace(0.5, 98.5, 60), *[200] * 40])
    known_count = round(100 * (1 - compute_lower_bound(create_rows(np.arange(99)), batch)))

    def is_rejected(count):
        counts = {rank: (batch.scores <= rank - 1).sum() for rank in (30, 60, 85, 97)}
        return any(betabinom.cdf(low, count, rank, 100 - rank) <= 0.01 for rank, low in counts.items())

    assert is_rejected(known_count + 1)
    assert not is_rejected(known_count)


def test_ranks_are_within_the_predicted_class_and_span_ties():
    calibration = create_rows([1, 2, 2, 9], [0, 0, 0, 1])
    low, high = compute_rank_intervals(calibration, create_rows([2, 5, 5, 5], [0, 0, 1, 2]), 1)
    assert low.tolist() == [0.25, 0.75, 0, 0]
    assert high.tolist() == [1, 1, 0.5, 1]


def test_q_values_equal_scipy():
    p_values = np.random.default_rng(0).integers(1, 51, 200) ** 2 / 2500
    np.testing.assert_allclose(compute_q_values(p_values), false_discovery_control(p_values))


@pytest.mark.parametrize("cluster_count", [1, 2, 7])
def test_cluster_count_is_chosen_from_the_data(cluster_count):
    rng = np.random.default_rng(0)
    labels = np.arange(210) % cluster_count
    rows = (2 * rng.normal(size=(cluster_count, 32))[labels] + rng.normal(size=(210, 32))).astype("f4")
    assigned, _ = fit_clusters(rows, 0).assign_rows(rows)
    assert len(set(assigned)) == len(set(zip(assigned, labels, strict=True))) == cluster_count
