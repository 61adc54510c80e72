"""Defaults that follow the reference rows."""

from dataclasses import replace
from string import ascii_letters

import numpy as np
import pytest
from helpers import compute_auroc, compute_scores, drop_keys, make_dump, rectify_dump
from numpy.testing import assert_array_equal

from openset_oracle.featurestore import InputError, open_store
from openset_oracle.scoring import predict, score
from openset_oracle.scoring.validation import memory_budget


def get_settings(dump, detector):
    return score(dump, detector, bootstrap=0).results[0].settings


def reduce_class(dump, row_count):
    """Keep `row_count` train rows of class 0, and no val rows of it."""
    for split, count in [("train", row_count), ("val", 0)]:
        is_rare = dump[f"{split}_labels"] == 0
        mask = ~is_rare | (is_rare.cumsum() <= count)
        dump = {key: value[mask] if key.startswith(split) else value for key, value in dump.items()}
    return dump


def make_one_class_dump(known_rows, unknown_rows):
    train, val, test = np.array_split(known_rows, 3)
    return {
        "train_latents": train,
        "train_labels": [0] * len(train),
        "val_latents": val,
        "val_labels": [0] * len(val),
        "test_latents": np.r_[test, unknown_rows],
        "test_labels": [0] * len(test) + [1] * len(unknown_rows),
    }


@pytest.mark.parametrize(("name", "row_count", "k"), [("knn", 45, 50), ("knn", 20, 50), ("lof", 10, 5)])
def test_rare_class_is_accepted(name, row_count, k):
    generator, dump = np.random.default_rng(0), drop_keys(make_dump(rows=200, width=64), "head")
    for split in ("train", "val", "test"):
        # As in a classifier's latents, the distances from the class mean have a long tail.
        labels = dump[f"{split}_labels"]
        noise = generator.normal(size=(len(labels), 64)) * generator.lognormal(0, 0.5, (len(labels), 1))
        dump[f"{split}_latents"] = 40 * np.eye(64)[labels] + noise
    dump = reduce_class(dump, row_count)
    rare_latents = dump["test_latents"][dump["test_labels"] == 0]
    prediction = predict(dump, rare_latents, name)
    assert prediction.settings == get_settings(dump, name)
    assert prediction.settings["k"] == k
    assert prediction.is_unknown.mean() < 0.1
    unbalanced = {"knn": "knn:balance=false", "lof": "lof:k=50"}[name]
    assert predict(dump, rare_latents, unbalanced).is_unknown.mean() > 0.9


@pytest.mark.parametrize(("row_count", "k"), [(5, 120), (45, 50), (150, 50)])
def test_knn_accepts_a_rare_isotropic_class(row_count, k):
    generator, dump = np.random.default_rng(0), drop_keys(make_dump(rows=600, width=64), "head")
    for split in ("train", "val", "test"):
        labels = dump[f"{split}_labels"]
        dump[f"{split}_latents"] = 40 * np.eye(64)[labels] + generator.normal(size=(len(labels), 64))
    prediction = predict(reduce_class(dump, row_count), dump["test_latents"], "knn")
    assert prediction.settings["k"] == k
    assert prediction.is_unknown[dump["test_labels"] == 0].mean() < 0.12
    assert prediction.is_unknown[dump["test_labels"] >= 3].all()


def test_balanced_knn_equals_knn_with_repeated_rows():
    dump = drop_keys(reduce_class(make_dump(rows=60), 20), "train_ids")
    counts = np.where(dump["train_labels"] == 0, 3, 1)
    repeated = dump | {key: dump[key].repeat(counts, axis=0) for key in dump if key.startswith("train")}
    assert_array_equal(compute_scores(dump, "knn:k=12"), compute_scores(repeated, "knn:k=12,balance=false"))


def test_large_embeddings_get_the_published_defaults():
    dump = make_dump(rows=100, width=48)
    for source in (dump, drop_keys(dump, "head")):
        assert get_settings(source, "knn") == {
            "k": 50,
            "normalize": True,
            "balance": False,
            "reference": "train",
        }
    expected = {"lof": ("k", 20), "nnguide": ("k", 10), "vim": ("d", 24), "mahalanobis": ("ridge", 1e-8)}
    for name, (key, value) in expected.items():
        assert get_settings(dump, name)[key] == value


def test_individually_named_columns_are_measurements():
    store = open_store(drop_keys(make_dump(width=40), "head"))
    for names, expected in [(list(ascii_letters[:40]), False), ([f"f{index}" for index in range(40)], True)]:
        assert get_settings(replace(store, latent_columns=np.array(names)), "knn")["normalize"] is expected


def test_explicit_setting_wins_and_auto_can_be_named(dump):
    assert get_settings(dump, "knn:k=50,normalize=false") == {
        "k": 50,
        "normalize": False,
        "balance": False,
        "reference": "train",
    }
    assert get_settings(dump, "knn:k=auto") == get_settings(dump, "knn")


@pytest.mark.parametrize("row_count", [10, 30])
def test_iforest_has_a_forest_for_a_small_class(row_count):
    assert compute_auroc(reduce_class(make_dump(rows=200, separation=3), row_count), "iforest") > 0.98


@pytest.mark.parametrize(("row_count", "rank", "expected"), [(10, 128, 15), (100, 20, 10)])
def test_vim_dimension_follows_the_rank(row_count, rank, expected):
    dump = make_dump(rows=row_count, width=rank)
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(128, rank)))[0].T
    dump |= {key: dump[key] @ basis for key in dump if key.endswith(("latents", "weight"))}
    result = score(dump, "vim", bootstrap=0).results[0]
    assert result.settings["d"] == expected
    assert result.auroc > 0.9


def test_vim_residual_scale_of_a_small_sample_holds_for_new_rows():
    dump = make_dump(rows=30, width=128)
    is_known = dump["test_labels"] < 3
    mean_max_logit = -compute_scores(dump, "max-logit")[is_known].mean()
    energy_scores = compute_scores(dump, "energy")
    ratios = [
        (compute_scores(dump, text) - energy_scores)[is_known].mean() / mean_max_logit
        for text in ("vim", "vim:folds=1")
    ]
    assert ratios[0] == pytest.approx(1, abs=0.1)
    assert ratios[1] > 1.5


def test_ridge_grows_where_the_rows_are_about_as_many_as_the_columns():
    dump = make_dump(rows=33, width=96, separation=0.7)
    assert compute_auroc(dump, "mahalanobis") > compute_auroc(dump, "mahalanobis:ridge=1e-8") + 0.1


@pytest.mark.parametrize(
    "sample",
    [
        lambda generator: generator.normal(10, 1, (660, 4)),
        lambda generator: generator.normal(10, 1, (660, 100)),
        lambda generator: generator.poisson(1, (660, 100)),
        lambda generator: generator.normal(size=(660, 100)) * np.geomspace(1, 50, 100),
        lambda generator: generator.normal(size=(660, 100)),
        lambda generator: generator.beta(2, 3, (660, 100)),
    ],
    ids=["narrow", "offset", "counts", "mixed-units", "standardized", "min-max"],
)
def test_knn_detects_larger_measurements(sample):
    rows = sample(np.random.default_rng(0))
    dump = make_one_class_dump(rows[:600], 3 * rows[600:])
    result = score(dump, "knn", bootstrap=0).results[0]
    assert (result.auroc, result.settings["normalize"]) == (1, False)
    assert predict(dump, np.full((1, rows.shape[1]), 1e6)).is_unknown.all()


@pytest.mark.parametrize("duplicate_count", [100, 300])
def test_lof_of_a_frequent_isolated_row_is_ordinary(duplicate_count):
    generator = np.random.default_rng(0)
    rows = generator.permutation(np.r_[np.zeros((duplicate_count, 4)), generator.normal(6, 1, (600, 4))])
    dump = make_one_class_dump(rows, generator.normal([14, 6, 6, 6], 1, (60, 4)))
    assert compute_auroc(dump, "lof") > 0.999
    frequent, adjacent, distant = predict(dump, np.outer([0, 0.05, -6], np.ones(4)), "lof").scores
    assert [frequent, adjacent] == pytest.approx([1, 1], abs=0.1)
    assert distant > 3


@pytest.mark.parametrize("name", ["scale", "ash"])
def test_negative_value_affects_only_its_row(name, dump):
    rectified = rectify_dump(dump)
    latents = rectified["test_latents"].copy()
    latents[0, 0], latents[1] = -1e-6, -1000
    expected = compute_scores(rectified, name)[2:]
    assert_array_equal(predict(rectified, latents, name).scores[2:], expected)
    rectified["train_latents"][0, 0] = -1e-6
    assert_array_equal(compute_scores(rectified | {"test_latents": latents}, name)[2:], expected)
    with pytest.raises(InputError, match="no value below 0"):
        predict(dump, rectified["test_latents"], name)


@pytest.mark.parametrize("name", ["fdbd", "openmax", "kl-matching"])
def test_memory_estimate_includes_class_matrices(name, monkeypatch):
    store = open_store(make_dump(known=1000, rows=1, width=2))
    monkeypatch.setattr(
        memory_budget, "describe_memory_shortage", lambda size: "too large" if size > 3e7 else None
    )
    with pytest.raises(InputError, match=f": {name} too large"):
        score(store, ["knn", name])
