"""Custom detectors, paired differences, ties with the best detector, and results by class."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import drop_keys, make_dump, make_oracle_representation, make_trained_store
from scipy.stats import norm

from openset_oracle.featurestore import InputError
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring import compare, evaluate, render, score
from openset_oracle.scoring.statistics.comparison import find_ties_with_best
from openset_oracle.scoring.statistics.uncertainty import estimate_aurocs


def test_custom_scores_are_in_the_table_and_the_headroom(dump, oracle):
    np.savez("dump", **dump)
    # The two values are equal in float32.
    scores = 1 - 1e-12 * np.where(dump["test_labels"] > 2, 1, 2)
    np.save("custom", scores)
    pd.DataFrame({"id": dump["test_ids"], "score": scores})[::-1].to_csv("custom.csv", sep=";", decimal=",")
    np.savetxt("custom.txt", scores)
    extensions = ("npy", "csv", "txt")
    options = [f"--scores={extension}=custom.{extension}" for extension in extensions]
    exit_code, stdout, stderr = oracle(
        "score", "dump.npz", "-d", "lof", "-d", "oracle-linear", *options, "--format", "json"
    )
    assert exit_code == 0, stderr
    report = json.loads(stdout)
    custom_results = [(row["detector"], row["auroc"], row["kind"]) for row in report["results"][2:]]
    assert custom_results == [(extension, 1, "detector") for extension in extensions]
    assert report["stores"][0]["headroom"]["best_detector"]["auroc"] == 1


def test_custom_function_gets_known_rows_and_no_test_labels(dump):
    def compute_mean_distance(features):
        train_latents, train_labels = features.latents("train"), features.labels("train")
        assert len(features.latents("val")) == 120
        assert (features.logits("train").argmax(axis=1) == train_labels).mean() > 0.9
        with pytest.raises(InputError, match="test"):
            features.labels("test")
        with pytest.raises(ValueError, match="read-only"):
            train_latents[0] = 0
        return np.linalg.norm(features.latents("test") - train_latents.mean(axis=0), axis=1)

    order = [2, 0, 1]
    dump |= {"known": order, "head_weight": dump["head_weight"][order], "head_bias": dump["head_bias"][order]}
    built_in, custom = score(dump, [compute_mean_distance, "centre"]).results
    assert custom.detector == "compute_mean_distance"
    assert (custom.auroc, custom.auroc_low) == (built_in.auroc, built_in.auroc_low)


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({"custom": np.ones(7)}, "7 scores.*200 test"),
        ({"custom": np.full(200, np.nan)}, "custom: the score of row 0 is NaN"),
        ({"custom": np.ones((200, 2))}, "no candidate for the scores"),
        ({"custom": {"id": np.arange(200), "score": np.ones(200)}}, "200 ids"),
        ({"custom": lambda features: [1, 2]}, " 2 scores"),
        ({"knn": np.ones(200)}, "knn.*name|name.*knn"),
    ],
)
def test_invalid_custom_scores_are_rejected(scores, message, dump):
    with pytest.raises(InputError, match=message):
        score(dump, [], scores=scores)


def test_series_is_matched_by_its_index(dump):
    series = pd.Series(1.0 * (dump["test_labels"] > 2), dump["test_ids"]).sample(frac=1, random_state=0)
    assert score(dump, [], scores={"custom": series}).results[0].auroc == 1


def test_score_with_the_wrong_sign_is_not_flipped(dump):
    report = score(dump, [], scores={"confidence": 1.0 * (dump["test_labels"] < 3)})
    assert report.results[0].auroc == 0
    assert any("flipped" in note for note in report.notes())


def test_differences_within_and_across_stores(dump):
    order = np.random.default_rng(0).permutation(200)
    shuffled_dump = {key: value[order] if key.startswith("test") else value for key, value in dump.items()}
    stores = [
        replace(make_trained_store(dump), name="a"),
        replace(make_trained_store(shuffled_dump), name="b"),
    ]
    report = score(stores, ["max-logit", "knn", "oracle-linear"], compare="b@knn")
    within_store, across_stores = compare(report, "max-logit", "knn"), compare(report, "a@knn", "b@knn")
    assert within_store.difference == report.results[0].auroc - report.results[1].auroc
    assert within_store.difference_low < within_store.difference < within_store.difference_high
    assert (across_stores.difference, across_stores.difference_low, across_stores.difference_high) == (
        0,
        0,
        0,
    )
    assert len(report.differences) == 5
    assert across_stores in report.differences
    assert "minus that of knn on b" in render(report)
    assert next(csv.DictReader(io.StringIO(render(report, "csv"))))["baseline"] == "knn"
    oracle_store = replace(make_trained_store(make_oracle_representation(dump)), name="all")
    report = score(stores[0], "oracle-linear", oracle_rep=oracle_store)
    assert compare(report, "all@oracle-linear", "oracle-linear").difference > 0


@pytest.mark.parametrize(
    ("modify_dump", "cause"),
    [
        (lambda dump: make_trained_store(dump, provenance={"fingerprint": "other"}), "different data"),
        (lambda dump: dump | {"test_ids": dump["test_ids"] + 1}, "ids differ"),
        (
            lambda dump: drop_keys(dump, "test_ids") | {"test_labels": np.roll(dump["test_labels"], 1)},
            "labels differ",
        ),
    ],
)
def test_stores_with_different_test_rows_are_not_paired(modify_dump, cause, dump):
    with pytest.raises(InputError, match=f"do not have the same test rows.*{cause}"):
        score([make_trained_store(dump), modify_dump(dump)], "knn", compare="knn")


@pytest.mark.parametrize(
    ("dropped_prefixes", "expected_code"),
    [([], "unverified-pairing-by-id"), (["test_ids"], "unverified-pairing-by-position")],
)
def test_pairing_without_fingerprints_gets_a_diagnostic(dropped_prefixes, expected_code, dump):
    report = score([dump, drop_keys(dump, *dropped_prefixes)], "max-logit", compare="max-logit")
    baseline_codes, other_codes = (
        [diagnostic.code for diagnostic in analysis.diagnostics] for analysis in report.analyses
    )
    assert expected_code not in baseline_codes
    assert expected_code in other_codes


@pytest.mark.parametrize("group_size", [1, 5])
def test_single_and_paired_intervals_have_nominal_coverage(group_size):
    """The rows of a group share most of their noise."""
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(160), group_size)
    is_unknown, shifts = groups < 70, np.array([0.8, 1.2])
    true_aurocs = norm.cdf(shifts / np.sqrt(2))
    store = {
        "test_latents": np.zeros((len(groups), 1)),
        "test_labels": is_unknown.astype(int),
        "known": [0],
        "test_groups": groups,
    }
    is_auroc_covered, is_difference_covered = [], []
    for trial in range(600):
        group_noise = 0.6 * rng.normal(size=160) + 0.64 * rng.normal(size=(2, 160))
        noise = group_noise[:, groups] + 0.48 * rng.normal(size=(2, len(groups)))
        scores = dict(zip("ab", noise + shifts[:, None] * is_unknown, strict=True))
        report = score(store, [], scores=scores, compare="a", bootstrap=300, seed=trial, threads=1)
        result, difference = report.results[0], report.differences[0]
        is_auroc_covered.append(result.auroc_low <= true_aurocs[0] <= result.auroc_high)
        is_difference_covered.append(
            difference.difference_low <= true_aurocs[1] - true_aurocs[0] <= difference.difference_high
        )
    assert np.mean(is_auroc_covered) == pytest.approx(0.95, abs=0.03)
    assert np.mean(is_difference_covered) == pytest.approx(0.95, abs=0.03)


def test_true_best_detector_is_tied_at_the_nominal_rate():
    rng, is_unknown = np.random.default_rng(0), np.arange(400) < 150
    shifts, is_tied = np.array([1.0] * 20 + [0.2]), []
    for trial in range(150):
        noise = 0.6 * rng.normal(size=400) + 0.8 * rng.normal(size=(21, 400))
        scores = noise + shifts[:, None] * is_unknown
        estimates = estimate_aurocs(scores, [False] * 21, is_unknown, None, 200, trial, WorkerPool(1))
        is_tied.append(find_ties_with_best(estimates, np.arange(21)))
        assert is_tied[-1][estimates.aurocs.argmax()]
    assert np.mean(is_tied, axis=0)[:20].mean() == pytest.approx(0.95, abs=0.025)
    assert not np.any(is_tied, axis=0)[20]


def test_table_marks_tied_detectors(dump):
    report = score(dump, ["max-logit", "max-sigmoid", "oracle-linear"], scores={"noise": np.arange(200) % 7})
    assert [result.tied_with_best for result in report.results] == [True, True, None, False]
    marked_lines = [line for line in render(report).splitlines() if line.startswith("*")]
    assert [line.split()[1] for line in marked_lines] == ["max-logit", "max-sigmoid", "statistically"]


def test_lone_best_detector_is_not_marked_as_tied(dump):
    report = score(dump, "max-logit", scores={"noise": np.arange(200) % 7})
    assert [result.tied_with_best for result in report.results] == [True, False]
    assert "*" not in render(report)


@pytest.mark.parametrize("dropped_prefixes", [[], ["head"]])
def test_results_by_class_and_group(dropped_prefixes):
    dump = drop_keys(make_dump(unknown=3), *dropped_prefixes)
    dump["classes"] = ["a", "b", "c", "set/x", "set/y", "z"]
    labels = dump["test_labels"]
    mean_of_b = dump["train_latents"][dump["train_labels"] == 1].mean(axis=0)
    dump["test_latents"][labels == 5] = mean_of_b + 0.01 * dump["test_latents"][labels == 5]
    scores = np.random.default_rng(0).integers(0, 9, 240) + labels  # With many ties.
    report = score(dump, [], scores={"custom": scores}, class_groups={"near": "set", "far": ["z", "*y"]})
    x, y, z, near, far = report.analyses[0].by_class
    for label, result in enumerate([x, y, z], 3):
        mask = (labels < 3) | (labels == label)
        expected = evaluate(scores[mask], labels[mask] > 2)
        assert (result.rows, result.auroc) == (40, expected.auroc)
        assert (result.fpr95_in, result.fpr95_out) == (expected.fpr95_in, expected.fpr95_out)
    assert (z.mistaken_for, z.mistaken_share) == ("b", 1)
    assert (near.unknown, near.is_group, near.auroc) == ("near", True, (x.auroc + y.auroc) / 2)
    assert far.fpr95_out == (y.fpr95_out + z.fpr95_out) / 2
    with pytest.raises(InputError, match="'a', which matches no unknown class"):
        score(dump, "knn", class_groups={"near": "a"})
