"""The guarantee of `predict` for val rows that have groups or repeated values."""

import numpy as np
import pytest

from openset_oracle.featurestore import InputError
from openset_oracle.scoring import predict
from openset_oracle.scoring.serving.conformal import ConformalRanks


def make_known_dump(train_latents, val_latents, **arrays):
    return {
        "train_latents": train_latents,
        "train_labels": np.zeros(len(train_latents), int),
        "val_latents": val_latents,
        "val_labels": np.zeros(len(val_latents), int),
        **arrays,
    }


def make_grouped_dump(rng, group_count):
    groups = np.repeat(np.arange(group_count), 20)
    val_latents = rng.normal(size=(group_count, 4))[groups] + 0.1 * rng.normal(size=(len(groups), 4))
    return make_known_dump(
        rng.normal(size=(100, 4)), val_latents, train_groups=1000 + np.arange(100), val_groups=groups
    )


def draw_rows_with_blanks(rng, row_count):
    return rng.normal(6, 1, (row_count, 4)) * (rng.random((row_count, 1)) > 0.2)


def draw_discrete_rows(rng, row_count):
    return rng.poisson(2, (row_count, 4)).astype(float)


@pytest.mark.parametrize("group_count", [2, 5, 10, 18])
def test_too_few_val_groups_are_rejected(group_count):
    dump = make_grouped_dump(np.random.default_rng(0), group_count)
    with pytest.raises(InputError, match=f"requires 19 groups of known val rows; got {group_count}"):
        predict(dump, dump["train_latents"], "centre")


def test_requested_fraction_of_new_groups_is_accepted():
    rng, accepted_fractions = np.random.default_rng(0), []
    for _ in range(60):
        dump = make_grouped_dump(rng, 5)
        prediction = predict(dump, rng.normal(size=(200, 4)), "centre", keep=0.8, threads=1)
        accepted_fractions.append(1 - prediction.is_unknown.mean())
        assert (prediction.is_unknown == (prediction.p_values <= 0.2 + 1e-12)).all()
    assert 0.8 <= np.mean(accepted_fractions) <= 0.9


@pytest.mark.parametrize("large_group_score", [-1, 100])
def test_threshold_holds_for_equal_groups_and_for_equal_rows(large_group_score):
    scores = np.append(np.arange(39.0), np.full(400, large_group_score))
    groups = np.arange(len(scores)).clip(max=39)
    threshold = ConformalRanks(scores, groups).compute_threshold(0.9)
    assert np.mean(scores <= threshold) >= 0.9
    assert np.mean(scores[:40] <= threshold) >= 0.9


@pytest.mark.parametrize("draw_rows", [draw_rows_with_blanks, draw_discrete_rows])
def test_natural_duplicates_calibrate_the_threshold(draw_rows):
    rng, accepted_fractions = np.random.default_rng(0), []
    for _ in range(10):
        dump = make_known_dump(draw_rows(rng, 1000), draw_rows(rng, 500))
        prediction = predict(dump, draw_rows(rng, 1000), "centre", threads=1)
        assert prediction.calibration_rows == 500
        accepted_fractions.append(1 - prediction.is_unknown.mean())
    assert np.mean(accepted_fractions) >= 0.94


@pytest.mark.parametrize("copy_count", [1, 2])
def test_train_rows_in_val_are_excluded_beside_natural_duplicates(copy_count):
    rng = np.random.default_rng(0)
    train_latents, new_latents = draw_rows_with_blanks(rng, 600), draw_rows_with_blanks(rng, 300)
    leaked_latents = rng.permutation(train_latents)[:300]
    dump = make_known_dump(train_latents.repeat(copy_count, axis=0), np.vstack([leaked_latents, new_latents]))
    assert predict(dump, new_latents, "centre").calibration_rows == pytest.approx(300, abs=15)
    with pytest.raises(InputError, match="trained on every known val row"):
        predict(make_known_dump(dump["train_latents"], leaked_latents), new_latents, "centre")
