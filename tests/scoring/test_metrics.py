"""The metrics of one detector's scores."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from openset_oracle.featurestore import InputError
from openset_oracle.scoring import evaluate


def compute_metrics(known_scores, unknown_scores, is_correct=None):
    is_unknown = [0] * len(known_scores) + [1] * len(unknown_scores)
    return evaluate([*known_scores, *unknown_scores], is_unknown, is_correct)


def test_large_scores_do_not_saturate():
    assert compute_metrics([98, 99], [100, 101]).auroc == 1


@pytest.mark.parametrize(("known_scores", "unknown_scores"), [([5, 10], [2, 10]), ([10, 5], [10, 2])])
def test_ties_count_one_half(known_scores, unknown_scores):
    assert compute_metrics(known_scores, unknown_scores).auroc == 0.375


def test_false_positive_rates_depend_on_the_positive_class():
    metrics = compute_metrics(range(1, 21), [100] * 18 + [0] * 2)
    assert (metrics.fpr95_in, metrics.fpr95_out) == (0.1, 1.0)


def test_constant_scores():
    metrics = compute_metrics([3] * 9, [3])
    assert metrics.auroc == 0.5
    assert (metrics.fpr95_in, metrics.fpr95_out) == (1, 1)
    assert (metrics.aupr_in, metrics.aupr_out) == (0.9, 0.1)


def test_oscr():
    assert compute_metrics([1, 2], [3], is_correct=[True, False, False]).oscr == 0.5
    assert compute_metrics([1, 4], [1, 3], is_correct=[True, True, True, True]).oscr == 0.375
    assert compute_metrics([1, 2], [3]).oscr is None


@pytest.mark.parametrize(
    ("scores", "is_unknown", "message"),
    [
        ([1, 2], [0, 0], "no unknown rows"),
        ([1, 2], [1, 1], "no known rows"),
        ([1, np.nan], [0, 1], "row 1 is NaN"),
        ([1, 2], [-1, 1], "not a class label"),
        ([1, 2, 3], [0, 1], r"equal length; got shapes \(3,\) and \(2,\)"),
    ],
)
def test_invalid_inputs_are_rejected(scores, is_unknown, message):
    with pytest.raises(InputError, match=message):
        evaluate(scores, is_unknown)


@pytest.mark.parametrize("seed", range(10))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    is_unknown = np.arange(20 * (seed + 2)) % 2 == 0
    scores = (rng.normal(size=len(is_unknown)) + is_unknown).round(seed % 3)
    metrics = evaluate(scores, is_unknown)
    assert metrics.auroc == pytest.approx(roc_auc_score(is_unknown, scores))
    for is_positive, signed_scores, aupr, fpr95 in [
        (is_unknown, scores, metrics.aupr_out, metrics.fpr95_out),
        (~is_unknown, -scores, metrics.aupr_in, metrics.fpr95_in),
    ]:
        false_rates, true_rates, _ = roc_curve(is_positive, signed_scores, drop_intermediate=False)
        assert aupr == pytest.approx(average_precision_score(is_positive, signed_scores))
        assert fpr95 == pytest.approx(false_rates[true_rates >= 0.95][0])


def test_risk_areas_match_hand_worked_values_and_the_closed_form():
    metrics = evaluate([1, 2, 3, 4, 0], [0, 0, 0, 0, 1], [1, 0, 1, 0, 0])
    assert metrics.aurc == pytest.approx((0 + 1 / 2 + 5 / 6 + 5 / 6) / 8)
    generator = np.random.default_rng(0)
    is_correct, is_unknown = generator.random((2, 500)) < [[0.8], [0.3]]
    scores = (generator.normal(size=500) - is_correct).round(1)
    accuracy, auroc = (
        is_correct[~is_unknown].mean(),
        evaluate(scores[~is_unknown], ~is_correct[~is_unknown]).auroc,
    )
    expected = (1 - auroc) * accuracy * (1 - accuracy) + (1 - accuracy) ** 2 / 2
    assert evaluate(scores, is_unknown, is_correct).augrc == pytest.approx(expected)
