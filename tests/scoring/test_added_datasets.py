"""The classes of an added data set, named like `mnist/7`, count as one unknown source."""

import numpy as np
import pytest
from helpers import compute_auroc, make_dump, make_trained_store

from openset_oracle.scoring import evaluate, score, summarise

CLASS_NAMES = ["a", "b", "c", "near/0", "near/1", "near/2", "far/0"]


def test_class_group_has_one_threshold_for_each_dataset():
    dump = make_dump(unknown=4) | {"classes": CLASS_NAMES}
    [analysis] = score(dump, "mahalanobis", class_groups={"both": "near,far"}, bootstrap=0).analyses
    dataset_metrics = []
    for prefix in ("near", "far"):
        rows = ~analysis.is_unknown | np.strings.startswith(analysis.labels, prefix)
        metrics = evaluate(analysis.results[0].scores[rows], analysis.is_unknown[rows])
        dataset_metrics.append([metrics.auroc, metrics.fpr95_in, metrics.fpr95_out])
    group = analysis.by_class[-1]
    assert [group.auroc, group.fpr95_in, group.fpr95_out] == pytest.approx(np.mean(dataset_metrics, axis=0))


def test_held_out_oracle_holds_out_a_dataset_whole():
    # Each data set is shifted along an axis of its own, so that one reveals nothing about the other.
    dump = make_dump(unknown=8, separation=0.0)
    for split in ("val", "test"):
        labels = dump[f"{split}_labels"]
        dump[f"{split}_latents"][:, :2] += 5 * np.c_[(labels >= 3) & (labels < 7), labels >= 7]
    names = ["a", "b", "c", *(f"{dataset}/{index}" for dataset in "xy" for index in range(4))]
    request = "oracle-held-out:model=linear,folds=8"
    assert compute_auroc(dump, request) > 0.95
    assert compute_auroc(dump | {"classes": names}, request) < 0.7


def test_totals_include_class_groups():
    stores = [
        make_trained_store(
            make_dump(seed), provenance={"fingerprint": "abc", "objective": "softmax", "seed": seed}
        )
        for seed in (0, 1)
    ]
    report = score(stores, "mahalanobis", class_groups={"near": [3]}, bootstrap=0)
    groups = [analysis.by_class[-1] for analysis in report.analyses]
    [total] = [total for total in summarise(report).totals if total.detector == "mahalanobis on near"]
    assert total.mean == pytest.approx(np.mean([group.auroc for group in groups]))
    assert total.metrics["fpr95_in"] == pytest.approx(np.mean([group.fpr95_in for group in groups]))
