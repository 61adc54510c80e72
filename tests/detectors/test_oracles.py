"""The forest, linear, MLP and held-out oracles, and cross-fitting."""

import numpy as np
import pytest
from helpers import compute_auroc, compute_scores, drop_keys, make_dump
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from openset_oracle.featurestore import InputError
from openset_oracle.scoring import oracle_scoring, score

FORESTS = ["oracle-binary:trees=100", "oracle-multiclass:trees=100"]
ORACLES = [*FORESTS, "oracle-linear", "oracle-mlp"]
HELD_OUT_ORACLES = [f"oracle-held-out:model={model}" for model in ("forest", "linear", "mlp")]
with_and_without_val = pytest.mark.parametrize("dropped_prefixes", [(), ("val",)], ids=["val", "no-val"])


@pytest.mark.parametrize("text", FORESTS)
def test_forests_separate_classes_and_not_noise(text):
    assert compute_auroc(make_dump(rows=400, separation=0), text) == pytest.approx(0.5, abs=0.04)
    assert compute_auroc(make_dump(separation=3), text) > 0.99


def test_only_the_multiclass_forest_uses_the_known_classes(dump):
    merged = dump | {"val_labels": np.where(dump["val_labels"] < 3, 0, dump["val_labels"])}
    binary_scores = compute_scores(dump, "oracle-binary")
    assert_array_equal(compute_scores(merged, "oracle-multiclass"), binary_scores)
    assert (compute_scores(dump, "oracle-multiclass") != binary_scores).any()


def test_linear_oracle_matches_scikit_learn(dump):
    scaler = StandardScaler().fit(dump["val_latents"].astype(float))
    model = LogisticRegression(alpha=10, tol=1e-9)
    model.fit(scaler.transform(dump["val_latents"]), dump["val_labels"] > 2)
    expected = model.decision_function(scaler.transform(dump["test_latents"]))
    assert_allclose(compute_scores(dump, "oracle-linear"), expected, atol=3e-3)


def test_mlp_learns_a_nonlinear_boundary():
    dump = drop_keys(make_dump(rows=200, width=4, separation=0), "head")
    for split in ("val", "test"):
        dump[f"{split}_latents"][:, :2] *= 1 + 4 * (dump[f"{split}_labels"] > 2)[:, None]
    assert compute_auroc(dump, "oracle-linear") < 0.6 < 0.9 < compute_auroc(dump, "oracle-mlp")


def test_damping_exposes_low_variance_directions_to_the_mlp():
    generator, dump = np.random.default_rng(0), {"known": [0]}
    mixing = generator.normal(size=(20, 64)) * np.r_[[100] * 4, [1] * 16][:, None]
    for split in ("val", "test"):
        sources, labels = generator.normal(size=(1500, 20)), np.arange(1500) % 2
        sources[labels == 1, 4:8] *= 3
        dump[f"{split}_latents"], dump[f"{split}_labels"] = sources @ mixing, labels
    assert compute_auroc(dump, "oracle-mlp") > 0.95 > 0.92 > compute_auroc(dump, "oracle-mlp:damp=false")


@pytest.mark.parametrize("text", ORACLES + HELD_OUT_ORACLES)
@with_and_without_val
def test_noise_scores_at_chance(text, dropped_prefixes):
    dump = drop_keys(make_dump(rows=400, separation=0), *dropped_prefixes)
    assert compute_auroc(dump, text) == pytest.approx(0.5, abs=0.045)


@pytest.mark.parametrize("text", ORACLES)
def test_cross_fitting_when_val_has_no_unknown_rows(text):
    dump = make_dump(rows=150, separation=0.7)
    known_val = {key: value[dump["val_labels"] < 3] for key, value in dump.items() if key.startswith("val")}
    report = score(dump | known_val, text)
    result = report.results[0]
    assert (result.cross_fitted, result.oracle_rows) == (True, 562)
    assert result.auroc == pytest.approx(compute_auroc(dump, text), abs=0.03)
    assert any("cross-fitted" in note for note in report.notes())


def test_cross_fitting_when_val_has_other_unknown_classes(dump):
    assert not score(dump, "oracle-linear").results[0].cross_fitted
    relabeled = dump | {"val_labels": np.where(dump["val_labels"] > 2, 9, dump["val_labels"])}
    assert score(relabeled, "oracle-linear").results[0].cross_fitted


def test_fold_scores_are_independent_of_batch_size(dump, monkeypatch):
    dump = drop_keys(dump, "val")
    expected = compute_scores(dump, "oracle-linear")
    monkeypatch.setattr(oracle_scoring, "_VALUES_PER_BATCH", 100)
    assert_array_equal(compute_scores(dump, "oracle-linear"), expected)


@pytest.mark.parametrize("text", [ORACLES[0], HELD_OUT_ORACLES[0]])
def test_folds_do_not_leak_through_duplicates_or_groups(text):
    """Each row of noise occurs five times. An oracle trained on one occurrence would recognize it."""
    dump = drop_keys(make_dump(rows=120, separation=0), "val", "test_ids")
    indices = np.repeat(np.arange(600), 5)
    dump |= {key: dump[key][indices] for key in ("test_latents", "test_labels")}
    assert compute_auroc(dump, text) < 0.58
    dump["test_latents"] = dump["test_latents"] + np.random.default_rng(0).normal(0, 0.01, (3000, 12))
    assert compute_auroc(dump | {"test_groups": indices}, text) < 0.58
    assert compute_auroc(dump, text) > 0.7


def make_shifted_dump(has_common_direction):
    """Return a dump whose four unknown classes are shifted in one direction, or in four directions."""
    dump = make_dump(unknown=4, rows=100, separation=0)
    for split in ("val", "test"):
        labels = dump[f"{split}_labels"]
        columns = 0 if has_common_direction else labels
        dump[f"{split}_latents"][np.arange(len(labels)), columns] += 4 * (labels > 2)
    return dump | {"head_weight": np.eye(3, 12, 9)}


@with_and_without_val
def test_headroom_reports_transfer_to_held_out_classes(dropped_prefixes):
    def compute_headroom(has_common_direction):
        dump = drop_keys(make_shifted_dump(has_common_direction), *dropped_prefixes)
        return (
            score(dump, ["max-logit", "oracle-linear", "oracle-held-out:model=linear"]).analyses[0].headroom
        )

    common, separate = compute_headroom(True), compute_headroom(False)
    assert common.best_oracle.detector == separate.best_oracle.detector == "oracle-linear"
    assert min(common.best_oracle.gain, separate.best_oracle.gain) > 0.3
    assert separate.carried_over < 0.15 < 0.95 < common.carried_over
    assert "of the gain carries over" in common.advice
    assert "no significant gain carries over" in separate.advice


def test_headroom_reports_whether_more_rows_would_help():
    texts = ["max-logit", "oracle-binary:trees=100"]
    small_val_dump = make_dump(rows=400, width=60, separation=0.35)
    small_val_dump |= {key: value[:120] for key, value in small_val_dump.items() if key.startswith("val")}
    for dump, expected in [
        (small_val_dump, "120 rows, and is still improving"),
        (make_dump(separation=5), "not significantly better than with half"),
    ]:
        assert expected in score(dump, texts).analyses[0].headroom.advice


def test_insufficient_training_rows_are_rejected(dump):
    one_unknown_class = dump | {key: dump[key].clip(0, 3) for key in ("val_labels", "test_labels")}
    with pytest.raises(InputError, match="two unknown classes"):
        score(one_unknown_class, "oracle-held-out")
    with pytest.raises(InputError, match="more rows or groups"):
        score(drop_keys(dump, "val") | {"test_groups": dump["test_labels"] > 2}, "oracle-linear")


def test_cross_fitted_intervals_cover_chance():
    is_covered = []
    for seed in range(300):
        dump = drop_keys(make_dump(seed, known=1, unknown=1, rows=200, separation=0), "val", "head")
        result = score(dump, "oracle-linear", bootstrap=200, threads=1).results[0]
        is_covered.append(result.auroc_low <= 0.5 <= result.auroc_high)
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.035)


def test_held_out_oracle_uses_the_best_oracles_model():
    dump = make_shifted_dump(has_common_direction=False)
    held_out, forest, mlp = score(dump, ["oracle-held-out", "oracle-binary:trees=1", "oracle-mlp"]).results
    assert mlp.auroc > forest.auroc
    assert held_out.settings["model"] == "mlp"
    assert held_out.auroc == compute_auroc(dump, "oracle-held-out:model=mlp")


def test_oracles_are_cross_fitted_if_val_lacks_an_unknown_class(dump):
    report = score(dump | {"val_labels": dump["val_labels"].clip(0, 3)}, "oracle-linear")
    assert report.results[0].cross_fitted
    assert report.results[0].auroc == compute_auroc(drop_keys(dump, "val"), "oracle-linear")
