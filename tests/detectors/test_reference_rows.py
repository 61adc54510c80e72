"""Detectors that are fitted on reference rows: unusual rows, and the work that they share."""

import weakref
from collections import Counter

import numpy as np
import pytest
from helpers import compute_auroc, compute_scores, drop_keys, make_dump
from numpy.testing import assert_array_equal

from openset_oracle.detectors import base, gaussian, neighbors
from openset_oracle.detectors.oracles import forest
from openset_oracle.kernels.neighbors.search import NeighborIndex
from openset_oracle.scoring import score


@pytest.mark.parametrize(
    "text", ["iforest", "lof", "knn", "mahalanobis", "mahalanobis:normalize=true", "centre"]
)
def test_distant_unknowns_are_detected(text):
    dump = drop_keys(make_dump(known=1, unknown=1, rows=200, separation=20), "head")
    assert compute_auroc(dump, text) > 0.99


def test_lof_of_rows_near_duplicates_is_ordinary():
    dump = {
        "train_latents": np.r_[np.random.default_rng(0).normal(size=(200, 2)), np.zeros((60, 2))],
        "train_labels": [0] * 260,
        "test_latents": [[0.01, 0], [0, 0], [0.1, 0.1], [6, 6], [-7, 0]],
        "test_labels": [0, 0, 0, 1, 1],
    }
    report = score(dump, "lof")
    assert report.results[0].scores[:3].max() < 1.5 < report.results[0].scores[3:].min() < 100


def test_lof_clamps_k_with_a_note(dump):
    small_dump = drop_keys(dump, "head") | {key: dump[key][:3] for key in dump if key.startswith("train")}
    report = score(small_dump, ["lof:k=6", "lof:k=2"])
    assert_array_equal(report.results[0].scores, report.results[1].scores)
    assert any("k = 2, not 6" in note for note in report.notes())


@pytest.mark.parametrize("row_count", [1, 2, 5])
def test_iforest_skips_a_very_small_class(row_count):
    dump = drop_keys(make_dump(rows=100), "head", "train_ids")
    extra_latents = 3 * np.random.default_rng(0).normal(size=(row_count, 12))
    extended = dump | {
        "train_latents": np.r_[dump["train_latents"], extra_latents],
        "train_labels": np.r_[dump["train_labels"], [99] * row_count],
    }
    report = score(extended, "iforest")
    assert_array_equal(report.results[0].scores, compute_scores(dump, "iforest"))
    assert any("too few rows: 99" in note for note in report.notes())


def test_intermediate_results_are_computed_once(dump, monkeypatch):
    call_counts = Counter()

    def count_calls(owner, name):
        function = getattr(owner, name)

        def call_function(*arguments):
            call_counts[name] += 1
            return function(*arguments)

        monkeypatch.setattr(owner, name, call_function)

    # The leak check has its own index, so only the detectors' queries are counted.
    monkeypatch.setattr(neighbors, "NeighborIndex", type("CountedIndex", (NeighborIndex,), {}))
    count_calls(neighbors.NeighborIndex, "query")
    count_calls(gaussian, "compute_pooled_covariance")
    count_calls(base, "apply_linear")
    count_calls(forest, "bin_columns")
    texts = [
        *("knn:k=5,normalize=false", "lof", "knn:normalize=false"),
        *("mahalanobis", "relative-mahalanobis", "vim", "energy", "gen", "she"),
        *("oracle-binary:trees=5", "oracle-multiclass:trees=5"),
    ]
    results = score(dump, texts, bootstrap=0).results
    # The head is applied once to the train rows, and once to the test rows.
    assert call_counts == {"query": 1, "compute_pooled_covariance": 1, "apply_linear": 2, "bin_columns": 1}
    for result in results:
        assert_array_equal(result.scores, compute_scores(dump, result.detector))


def test_neighbor_index_is_freed_after_its_detector(dump, monkeypatch):
    index_references = []

    def create_index(*arguments):
        assert all(reference() is None for reference in index_references)
        index = NeighborIndex(*arguments)
        index_references.append(weakref.ref(index))
        return index

    monkeypatch.setattr(neighbors, "NeighborIndex", create_index)
    score(dump, ["knn", "lof", "nnguide"], bootstrap=0, threads=1)
    assert [reference() for reference in index_references] == [None] * 3
