"""The learner of known rows against an unlabelled pool."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import compute_scores, drop_keys, make_dump
from numpy.testing import assert_array_equal
from sklearn.metrics import roc_auc_score

from openset_oracle.detectors.adaptive import fixed, sampling
from openset_oracle.detectors.adaptive.learner import fit_adaptive, score_adaptive
from openset_oracle.detectors.base import ClassInfo, ExecutionContext, FeatureBatch, FitContext, LabeledRows
from openset_oracle.detectors.method import FittedMethod
from openset_oracle.detectors.registry import METHODS
from openset_oracle.detectors.serialization import decode_state, encode_state
from openset_oracle.kernels.hashing import hash_rows
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring import score

WIDTH, KNOWN_COUNT = 16, 4
EXECUTION = ExecutionContext(WorkerPool(1))


class Population:
    """Four known Gaussian classes, and a fifth that lies between two of them, where knn is weak."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.means = 4 * np.eye(KNOWN_COUNT + 1, WIDTH)
        self.means[KNOWN_COUNT] = 0.5 * self.means[[0, 1, KNOWN_COUNT]].sum(axis=0)
        classes = ClassInfo(list("abcde"), np.arange(KNOWN_COUNT), None)
        self.context = FitContext("train", self.draw_known_rows(), classes, 0, WorkerPool(1), [].append)
        self.known_rows = self.draw_known_rows()

    def draw_latents(self, labels):
        return (self.means[labels] + self.rng.normal(size=(len(labels), WIDTH))).astype(np.float32)

    def draw_known_rows(self, row_count=600):
        labels = np.arange(row_count) % KNOWN_COUNT
        latents = self.draw_latents(labels)
        return LabeledRows(FeatureBatch(latents), labels, np.arange(row_count), hash_rows(latents), None)

    def draw_pool(self, known_count, unknown_count):
        labels = np.concatenate([np.arange(known_count) % KNOWN_COUNT, np.full(unknown_count, KNOWN_COUNT)])
        return self.draw_latents(labels), labels == KNOWN_COUNT

    def fit(self, latents, groups=None):
        return fit_adaptive(self.context, self.known_rows, FeatureBatch(latents), groups)


def compute_knn_scores(state, latents):
    return state.fixed[0].compute_scores(FeatureBatch(latents), EXECUTION)


def test_pool_scores_and_later_scores_beat_knn():
    population = Population()
    latents, is_unknown = population.draw_pool(450, 150)
    scores, state = population.fit(latents)
    later_latents, _ = population.draw_pool(450, 150)
    later_scores = score_adaptive(state, FeatureBatch(later_latents), EXECUTION)
    assert roc_auc_score(is_unknown, compute_knn_scores(state, latents)) < 0.8
    assert roc_auc_score(is_unknown, scores) > 0.9
    assert roc_auc_score(is_unknown, later_scores) > 0.9
    assert abs(later_scores.mean() - scores.mean()) < 0.1


@pytest.mark.parametrize("has_groups", [False, True])
def test_permuting_the_pool_permutes_the_scores(has_groups, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_ROWS_PER_SIDE", 350)
    monkeypatch.setattr(fixed, "_ROWS_PER_BLOCK", 128)
    population = Population()
    latents, _ = population.draw_pool(300, 150)
    latents = np.concatenate([latents, latents[:30]])
    order, groups = population.rng.permutation(len(latents)), np.arange(len(latents)) // 2
    scores, state = population.fit(latents, groups if has_groups else None)
    assert state.fixed_weights[0] < 0.9
    assert_array_equal(scores[-30:], scores[:30])
    # The names of the groups do not matter either.
    assert_array_equal(
        population.fit(latents[order], -groups[order] if has_groups else None).scores, scores[order]
    )


@pytest.mark.parametrize("noise", [0, 0.01])
def test_copies_and_groups_of_known_rows_do_not_look_novel(noise):
    population = Population()
    latents, is_unknown = population.draw_pool(450, 150)
    indices = np.concatenate([np.arange(len(latents)), np.repeat(np.arange(40), 15)])
    latents = (latents[indices] + noise * population.rng.normal(size=(len(indices), WIDTH))).astype(
        np.float32
    )
    scores = population.fit(latents, indices if noise else None).scores[: len(is_unknown)]
    assert roc_auc_score(np.arange(450) < 40, scores[:450]) < 0.6
    assert roc_auc_score(is_unknown, scores) > 0.9


@pytest.mark.parametrize("class_counts", [(600, 0, 0, 0), (360, 80, 80, 80)])
def test_changed_class_proportions_do_not_look_novel(class_counts):
    population = Population()
    state = population.fit(population.draw_latents(np.repeat(np.arange(KNOWN_COUNT), class_counts))).state
    rows = population.draw_known_rows()
    assert roc_auc_score(rows.labels == 0, score_adaptive(state, rows.features, EXECUTION)) < 0.6


@pytest.mark.parametrize(("known_count", "unknown_count"), [(99, 1), (95, 5), (495, 5), (400, 100)])
def test_scattered_outliers_are_ranked_as_well_as_by_knn(known_count, unknown_count):
    """There is no cluster to learn, and knn is strong."""
    gains = []
    for seed in range(3):
        population = Population(seed)
        latents, _ = population.draw_pool(known_count + unknown_count, 0)
        is_unknown = np.arange(len(latents)) < unknown_count
        latents[is_unknown] += 1.3 * population.rng.normal(size=(unknown_count, WIDTH))
        scores, state = population.fit(latents)
        knn_auroc = roc_auc_score(is_unknown, compute_knn_scores(state, latents))
        gains.append(roc_auc_score(is_unknown, scores) - knn_auroc)
    assert np.mean(gains) > -0.01


@pytest.mark.parametrize(("known_count", "pool_count"), [(1, 1), (2, 50), (50, 1)])
def test_tiny_inputs_give_finite_scores(known_count, pool_count):
    population = Population()
    population.known_rows = population.draw_known_rows(known_count)
    assert np.isfinite(population.fit(population.draw_pool(pool_count, 0)[0]).scores).all()


def test_saved_state_scores_each_row_independently():
    population = Population()
    population.context = replace(population.context, workers=WorkerPool(3))
    state, arrays = population.fit(population.draw_pool(300, 100)[0]).state, {}
    record = encode_state(FittedMethod("adaptive", METHODS["adaptive"], {}, state), "", arrays)
    fitted, (latents, _) = decode_state(FittedMethod, record, arrays.get), population.draw_pool(20, 20)
    expected = score_adaptive(state, FeatureBatch(latents), EXECUTION)
    assert_array_equal(fitted.compute_scores(FeatureBatch(latents[7:8]), EXECUTION), expected[7:8])


def test_score_uses_no_test_labels_and_no_val_unknowns():
    dump = make_dump()
    changed = dump | {"test_labels": dump["test_labels"][::-1]}
    changed["val_latents"] = dump["val_latents"] + (dump["val_labels"] >= 3)[:, None].astype(np.float32)
    assert_array_equal(compute_scores(changed, "adaptive"), compute_scores(dump, "adaptive"))


def test_adaptive_is_neither_the_best_detector_nor_the_best_oracle():
    report = score(make_dump(), ["norm", "adaptive", "oracle-binary:trees=1"], bootstrap=0)
    headroom = report.analyses[0].headroom
    assert max(report.results, key=lambda result: result.auroc).tier == "adaptive"
    assert (headroom.best_detector.detector, headroom.best_oracle.detector) == (
        "norm",
        "oracle-binary:trees=1",
    )


def test_group_skips_adaptive_without_val_rows():
    report = score(drop_keys(make_dump(), "val"), bootstrap=0)
    assert "adaptive" not in [result.detector for result in report.results]
    assert any("Left out adaptive" in note for note in report.analyses[0].notes)
