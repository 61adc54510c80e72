"""Grids, `--tune`, combinations and `auto`."""

import json

import numpy as np
import pytest
from helpers import compute_auroc, compute_scores, drop_keys, make_dump, rectify_dump
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm, rankdata

from openset_oracle.detectors.combination import fit_rank_scale
from openset_oracle.detectors.requests import parse_requests
from openset_oracle.featurestore import InputError
from openset_oracle.kernels.neighbors.search import NeighborIndex
from openset_oracle.scoring import fit_detector, predict, score, with_grid
from openset_oracle.scoring.tuning.trials import Trial


def use_val_as_test(dump):
    return drop_keys(dump, "val", "test") | {
        f"test_{key}": dump[f"val_{key}"] for key in ("latents", "labels")
    }


def drop_val_unknowns(dump, known_count=3):
    is_known = dump["val_labels"] < known_count
    return dump | {key: value[is_known] for key, value in dump.items() if key.startswith("val")}


@pytest.mark.parametrize("seed", range(3))
def test_grid_point_with_the_best_val_auroc_is_chosen(seed):
    dump, points = (
        make_dump(seed),
        [f"k={k},normalize={flag}" for k in (1, 8, 60) for flag in ("true", "false")],
    )
    expected = max(points, key=lambda point: compute_auroc(use_val_as_test(dump), f"knn:{point}"))
    (result,) = score(dump, "knn:k=1/8/60,normalize=true/false", bootstrap=0).results
    assert (result.choice, result.tuned_on) == (expected, "val unknowns")
    assert_array_equal(result.scores, compute_scores(dump, f"knn:{expected}"))


@pytest.mark.parametrize("has_val_unknowns", [True, False])
def test_test_rows_choose_nothing(has_val_unknowns):
    dump = rectify_dump(make_dump())
    texts = ["auto", "gen", "react", "lof+nci", "oracle-linear:c=0.001/1", "knn:reference=val/train"]
    if not has_val_unknowns:
        dump, texts = drop_val_unknowns(dump), ["auto"]
    changed = dump | {"test_labels": dump["test_labels"][::-1], "test_latents": dump["test_latents"][:, ::-1]}
    original, other = (
        [(result.choice, result.settings) for result in score(rows, texts, tune=True, bootstrap=0).results]
        for rows in (dump, changed)
    )
    assert original == other
    assert all(choice for choice, _ in original)


def test_tune_uses_the_registry_grid_unless_a_value_is_given():
    knn, explicit, energy = parse_requests(["knn", "knn:k=7", "energy"], tune=True)
    assert (knn.grid, explicit.grid, energy.grid) == ({"k": ("auto", 50, 100, 200, 500, 1000)}, {}, {})
    assert parse_requests(["energy:temperature=1e+3"])[0].settings == {"temperature": 1000}


def test_one_search_serves_every_k(dump, monkeypatch):
    query, counts = NeighborIndex.query, []
    monkeypatch.setattr(
        NeighborIndex, "query", lambda self, rows, k, *rest: counts.append(k) or query(self, rows, k, *rest)
    )
    (result,) = score(dump, "knn:k=4/30/5/9", bootstrap=0).results
    # The leak checks search for other numbers of neighbors.
    assert [count for count in counts if 4 <= count <= 30] == [30, result.settings["k"]]


def test_table_names_the_choice_and_its_rows(dump, oracle):
    np.savez("dump", **dump)
    arguments = ["score", "dump.npz", "-d", "knn:k=1/9", "-d", "energy", "-d", "lof:k=3", "-d", "lof:k=9"]
    record = json.loads(oracle(*arguments, "--format", "json")[1])["results"][0]
    _, output, errors = oracle(*arguments)
    assert f"Detectors, tuned on val unknowns\n* knn:k=1/9 (k={record['settings']['k']})" in output
    assert "lof has several rows" in errors
    assert "The val unknowns chose k=" in oracle("fit", "dump.npz", "--tune", "-o", "detector.h5")[2]


def test_user_function_is_tuned_like_a_built_in_detector(dump):
    def compute_distances(features, k):
        offsets = features.latents("test")[:, None] - features.latents("train")
        return np.sort(np.linalg.norm(offsets, axis=2))[:, k - 1]

    function = with_grid(compute_distances, k=np.array([120, 5]))
    (result,) = score(dump, function, bootstrap=0).results
    assert (result.detector, result.choice, result.settings) == ("compute_distances", "k=5", {"k": 5})
    assert_allclose(result.scores, compute_scores(dump, "knn:k=5,normalize=false"), rtol=1e-5)
    assert predict(dump, dump["test_latents"], function).calibration_rows == 60
    with pytest.raises(InputError, match="k must be a list"):
        with_grid(compute_distances, k=5)


@pytest.mark.parametrize("name", ["auto", "knn:k=1/5", "knn:k=1/5+energy"])
def test_rows_that_tuned_do_not_calibrate(name, dump, monkeypatch):
    iter_scores, tuning_ids = Trial.iter_scores, set()
    monkeypatch.setattr(
        Trial,
        "iter_scores",
        lambda trial, requests: tuning_ids.update(trial.rows.ids) or iter_scores(trial, requests),
    )
    detector = fit_detector(dump, name)
    is_calibration_row = np.isin(
        detector.compute_scores(dump["val_latents"]), detector.content.calibration.scores
    )
    assert (len(tuning_ids), is_calibration_row.sum()) == (140, 60)
    assert tuning_ids.isdisjoint(dump["val_ids"][is_calibration_row])


def test_choice_of_a_tuned_combination_reproduces_it(dump):
    (result,) = score(dump, "knn:k=1/5,normalize=false+energy:temperature=9", bootstrap=0).results
    assert_array_equal(result.scores, compute_scores(dump, result.choice))


def test_rank_scale_gives_normal_scores_and_keeps_the_order_beyond_its_rows():
    known_scores = np.random.default_rng(0).lognormal(size=2000)
    scale = fit_rank_scale(known_scores)
    assert_allclose(scale.apply(known_scores), norm.ppf((rankdata(known_scores) - 0.5) / 2000), atol=0.05)
    assert (np.diff(scale.apply(np.array([-1e9, -5, 1, 1e3, 1e4, 1e20]))) > 0).all()
    assert np.isfinite(fit_rank_scale(np.ones(5)).apply(np.arange(3.0))).all()


def test_combination_detects_what_either_member_does():
    generator, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [600, 150, 150])
    dump = {"train_latents": generator.normal(size=(500, 2)), "train_labels": np.zeros(500)}
    for split in ("val", "test"):
        dump[f"{split}_latents"] = generator.normal(size=(900, 2)) + 5 * (labels == 1)[:, None]
        dump[f"{split}_reconstruction_error"] = 1e-3 * (generator.normal(size=900) + 6 * (labels == 2))
        dump[f"{split}_labels"] = labels
    assert max(compute_auroc(dump, name) for name in ("centre", "reconstruction")) < 0.8
    assert compute_auroc(dump, "centre+reconstruction") > 0.97
    assert_array_equal(
        compute_scores(drop_val_unknowns(dump, 1), "centre+reconstruction"),
        compute_scores(dump, "centre+reconstruction"),
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("knn:k=1/x", "k must be"),
        ("knn:k=1/", "k must be"),
        ("knn+oracle-linear", "only detectors can be combined"),
        ("knn+temperature", "reference=train"),
        ("knn+auto", "cannot be combined"),
        ("knn+", "no detector ''"),
        ("auto:k=1", "takes no settings"),
        ("oracle-held-out:folds=2/3", "cannot be tuned"),
        ("knn:k=1/2", "tuning requires known and unknown val rows"),
    ],
)
def test_invalid_request_is_rejected(text, cause, dump):
    with pytest.raises(InputError, match=cause):
        score(drop_val_unknowns(dump), text)


def make_curved_dump():
    """Return classes on concentric rings, which neighbors separate and Gaussians do not."""
    generator, dump = np.random.default_rng(0), {}
    for split, radii in [("train", [1, 3, 5, 7]), ("val", range(1, 8)), ("test", range(1, 8))]:
        labels, angles = np.repeat(radii, 150), generator.uniform(0, 2 * np.pi, 150 * len(radii))
        dump[f"{split}_latents"] = labels[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
        dump[f"{split}_labels"] = np.array([0, 0, 4, 1, 5, 2, 6, 3])[labels]
    return dump


@pytest.mark.parametrize("tuned_on", ["val unknowns", "held-out known classes"])
def test_auto_finds_the_family_that_suits_the_rows(tuned_on):
    dump = make_curved_dump() if tuned_on == "val unknowns" else drop_val_unknowns(make_curved_dump(), 4)
    (result,) = score(dump, "auto", bootstrap=0).results
    assert result.tuned_on == tuned_on
    assert result.auroc > 0.98 > 0.6 > compute_auroc(dump, "mahalanobis")
    assert_array_equal(result.scores, compute_scores(dump, result.choice))


def test_auto_does_not_tune_on_one_class_or_a_few_unknown_rows(dump):
    (result,) = score(drop_keys(drop_val_unknowns(make_dump(known=1), 1), "head"), "auto").results
    assert (result.choice, result.tuned_on) == ("mahalanobis+knn:k=1", None)
    mask = (dump["val_labels"] < 3) | (np.arange(200) < 10)
    dump |= {key: value[mask] for key, value in dump.items() if key.startswith("val")}
    assert score(dump, "auto").results[0].tuned_on == "held-out known classes"
