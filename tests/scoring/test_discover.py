"""`discover` and `oracle discover`, from the store to the output."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import drop_keys, make_dump

from openset_oracle.common.errors import InputError
from openset_oracle.scoring import discover, load_detector, render, score
from openset_oracle.scoring.discoveries import learning


@pytest.fixture(scope="module")
def dump():
    """Three known and two unknown classes, of 200 rows in each split."""
    return make_dump(seed=2, rows=200, separation=2.0)


@pytest.fixture(scope="module")
def discovery(dump):
    return discover(dump, dump["test_latents"], threads=1)


def select_latents(dump, labels):
    return dump["test_latents"][np.isin(dump["test_labels"], labels)]


def test_new_classes_are_counted_flagged_and_clustered(dump, discovery):
    labels = dump["test_labels"]
    assert 0.3 < discovery.unknown_fraction_low <= 0.4
    assert discovery.unknown_fraction == pytest.approx(0.4, abs=0.06)
    assert not discovery.drift
    assert discovery.flagged[labels >= 3].mean() > 0.9
    assert (labels[discovery.flagged] < 3).mean() < 0.15
    assert np.array_equal(discovery.flagged, discovery.q_values <= 0.1)
    first, second = discovery.clusters[:2]
    assert sorted([*set(labels[first.typical_ids]), *set(labels[second.typical_ids])]) == [3, 4]
    assert first.size == (discovery.cluster_numbers == 1).sum() >= second.size > 150


def test_default_input_is_the_test_split_without_its_labels(dump, discovery):
    result = discover(dump | {"test_labels": np.roll(dump["test_labels"], 1)}, threads=2)
    assert np.array_equal(result.ids, dump["test_ids"])
    assert result.rows()[0] == discovery.rows()[0] | {"id": dump["test_ids"][0]}
    assert np.array_equal(result.scores, discovery.scores)


@pytest.mark.parametrize("labels", [[0, 1, 2], [0], [1], [0, 2]])
def test_known_classes_in_any_proportions_are_not_new(dump, labels):
    result = discover(dump, select_latents(dump, labels))
    assert (result.unknown_fraction_low, result.drift, result.clusters) == (0, False, [])
    assert not result.flagged.any()
    if len(labels) == 3:
        assert result.known_proportions is None
    else:
        assert sum(result.known_proportions[str(label)] for label in labels) > 0.95


def test_new_class_is_found_beside_one_known_class(dump):
    result = discover(dump, select_latents(dump, [0, 3]))
    assert 0.25 < result.unknown_fraction_low <= 0.5
    assert 180 <= result.flagged.sum() <= 240


@pytest.mark.parametrize(("noise", "offset"), [(2, 0), (0, 1.5)])
def test_shift_of_all_rows_replaces_the_count(dump, noise, offset):
    latents = select_latents(dump, [0, 1, 2])
    result = discover(dump, latents + offset + noise * np.random.default_rng(0).normal(size=latents.shape))
    assert result.drift
    assert (result.unknown_fraction, result.unknown_fraction_low, result.clusters) == (None, None, [])
    assert not result.flagged.any()
    assert "No count is possible" in render(result)


def test_mostly_new_batch_is_not_drift(dump):
    result = discover(
        dump, np.concatenate([select_latents(dump, [3, 4]), select_latents(dump, [0, 1, 2])[:70]])
    )
    assert not result.drift
    assert result.unknown_fraction == pytest.approx(400 / 470, abs=0.06)


def test_repeated_rows_and_copies_of_the_store_are_not_new(dump):
    latents = select_latents(dump, [0, 1, 2])[:200]
    result = discover(
        dump, np.concatenate([dump["train_latents"][:50], latents[:40].repeat(10, axis=0), latents])
    )
    assert result.unknown_fraction_low == 0
    assert not result.flagged.any()
    assert (result.p_values[:50] == 1).all()
    assert np.array_equal(result.scores[50:450], result.scores[450:490].repeat(10))
    assert any("50 rows with the same latents" in note for note in result.notes)


def test_batch_of_only_store_rows_has_nothing_to_adapt_to(dump):
    result = discover(dump, dump["train_latents"])
    assert (result.unknown_fraction, result.flagged.sum()) == (0, 0)
    with pytest.raises(InputError, match="nothing to adapt to"):
        result.fit_detector()


def test_groups_come_from_the_input_the_argument_or_the_ids(dump):
    rng, groups = np.random.default_rng(0), np.arange(30).repeat(15)
    latents = select_latents(dump, [0, 1, 2])[groups] + 0.05 * rng.normal(size=(450, 12))
    ids = np.array([f"patient{group}/{index}" for index, group in enumerate(groups)])
    result = discover(dump, latents, groups=groups.astype(str))
    assert (result.unknown_fraction_low, result.drift) == (0, False)
    from_input = discover(dump, {"latents": latents, "groups": groups})
    from_ids = discover(dump, {"latents": latents, "ids": ids}, groups=r"patient(\d+)")
    assert np.array_equal(from_input.p_values, result.p_values)
    assert np.array_equal(from_ids.p_values, result.p_values)
    assert not np.array_equal(discover(dump, latents).p_values, result.p_values)


def test_class_without_val_rows_is_counted_as_known(dump):
    mask = dump["val_labels"] != 0
    store = dump | {key: dump[key][mask] for key in ("val_latents", "val_labels", "val_ids")}
    result = discover(store, select_latents(dump, [0]))
    assert (result.unknown_fraction_low, result.flagged.sum()) == (0, 0)
    assert any("predicted as 0" in note for note in result.notes)


def test_store_without_train_rows_or_head(dump):
    result = discover(drop_keys(dump, "train", "head") | {"known": np.arange(3)})
    assert 0.25 < result.unknown_fraction_low <= 0.4


def test_large_batch_is_learned_from_samples(dump, monkeypatch):
    monkeypatch.setattr(learning, "_SAMPLE_ROW_COUNT", 300)
    monkeypatch.setattr(learning, "_ROWS_PER_BLOCK", 400)
    result, is_unknown = discover(dump), dump["test_labels"] >= 3
    assert result.flagged[is_unknown].mean() > 0.9
    assert result.p_values[~is_unknown].mean() == pytest.approx(0.5, abs=0.06)


def test_single_row(dump):
    assert "1 row" in render(discover(dump, dump["test_latents"][0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fdr": 10}, "--fdr must be a fraction"),
        ({"groups": [1, 2]}, "one value for each of 1,000 rows"),
        ({"groups": "patient"}, "does not match the id"),
        ({"inputs": np.zeros((5, 3))}, "has 3 columns"),
    ],
)
def test_invalid_arguments(dump, options, message):
    with pytest.raises(InputError, match=message):
        discover(dump, **options)


def test_too_few_val_rows():
    with pytest.raises(InputError, match="requires 20 distinct known val rows"):
        discover(make_dump(rows=5))


def test_command_writes_a_report_and_a_calibrated_detector(oracle, dump, discovery):
    np.savez("run.npz", **dump)
    is_batch = np.arange(1000) < 500
    np.save("new.npy", dump["test_latents"][is_batch])
    arguments = [
        "discover",
        "run.npz",
        "new.npy",
        "-o",
        "detector.h5",
        "--keep",
        "0.9",
        "--report",
        "new.html",
    ]
    status, output, messages = oracle(*arguments)
    assert status == 0, messages
    assert max(map(len, output.splitlines())) <= 80
    assert [line for line in output.splitlines() if line.endswith("?")] == [
        "How much is new?",
        "Which rows?",
        "What are they?",
        "Is it novelty, or drift?",
    ]
    assert "Next: oracle predict detector.h5 INPUT" in messages
    assert "most typical" in Path("new.html").read_text()
    is_rejected = load_detector("detector.h5").predict(dump["test_latents"][~is_batch]).is_unknown
    is_unknown = dump["test_labels"][~is_batch] >= 3
    assert is_rejected[is_unknown].mean() > 0.9
    assert is_rejected[~is_unknown].mean() == pytest.approx(0.1, abs=0.06)
    assert "--force" in oracle(*arguments)[2]
    assert "Pass its store" in oracle("discover", "detector.h5", "new.npy")[2]


def test_json_and_csv_have_every_row(discovery):
    record = json.loads(render(discovery, "json"))
    assert record["unknown_fraction_low"] == discovery.unknown_fraction_low
    assert record["clusters"][0]["size"] == sum(row["cluster"] == 1 for row in record["predictions"])
    rows = list(csv.DictReader(io.StringIO(render(discovery, "csv"))))
    assert list(rows[0]) == ["id", "score", "p_value", "q_value", "flagged", "cluster", "nearest"]
    assert [float(row["q_value"]) for row in rows] == [row["q_value"] for row in record["predictions"]]


def draw_wide_dump(seed, row_count=500):
    """Known classes on 128 columns, where a model that scores its own training rows overfits visibly."""
    rng = np.random.default_rng(seed)
    means, dump = 0.3 * rng.normal(size=(4, 128)), {"known": np.arange(3)}
    for split, class_count in {"train": 3, "val": 3, "test": 4}.items():
        labels = dump[f"{split}_labels"] = np.arange(class_count).repeat(row_count)
        dump[f"{split}_latents"] = (means[labels] + rng.normal(size=(len(labels), 128))).astype(np.float32)
    return dump


def test_known_rows_have_uniform_p_values_and_are_kept_by_the_saved_detector():
    dump = draw_wide_dump(0)
    is_known = dump["test_labels"] < 3
    result = discover(dump, threads=1)
    assert result.p_values[~is_known].mean() < 0.1
    assert result.p_values[is_known].mean() == pytest.approx(0.5, abs=0.04)
    detector = result.fit_detector(0.8)
    assert detector.predict(dump["test_latents"][is_known]).is_unknown.mean() == pytest.approx(0.2, abs=0.05)


def test_scores_are_those_of_adaptive(dump, discovery):
    (result,) = score(dump, ["adaptive"], bootstrap=0).results
    assert np.allclose(discovery.scores, result.scores, atol=1e-4)


def test_repeats_up_to_rounding_are_not_new():
    dump, rng = draw_wide_dump(1, 200), np.random.default_rng(0)
    latents = select_latents(dump, [0, 1, 2])
    repeats = latents[::60].repeat(30, axis=0)
    result = discover(dump, np.concatenate([latents, repeats * rng.normal(1, 1e-3, repeats.shape)]))
    assert (result.unknown_fraction_low, result.flagged.sum()) == (0, 0)


def test_rows_that_repeat_by_chance_are_not_new():
    alarm_count = 0
    for seed in range(5):
        rng = np.random.default_rng(seed)
        rates, dump = rng.uniform(0.1, 1.5, (3, 6)), {"known": np.arange(3)}
        for split, row_count in {"train": 1000, "val": 4000, "test": 4000}.items():
            labels = dump[f"{split}_labels"] = rng.integers(3, size=row_count)
            dump[f"{split}_latents"] = rng.poisson(rates[labels]).astype(np.float32)
        result = discover(dump, dump["test_latents"], threads=1)
        alarm_count += bool(result.drift or result.unknown_fraction_low or result.flagged.any())
    assert alarm_count <= 1


def test_much_repeated_known_row_only_dilutes_the_count(dump, discovery):
    repeats = select_latents(dump, [0])[:1].repeat(1000, axis=0)
    result = discover(dump, np.concatenate([dump["test_latents"], repeats]))
    assert result.unknown_fraction == pytest.approx(discovery.unknown_fraction / 2)
    assert result.unknown_fraction_low == pytest.approx(discovery.unknown_fraction_low / 2)


def test_drift_is_found_in_a_batch_of_few_groups(dump):
    latents = select_latents(dump, [0, 1, 2])
    shifted = latents + 2 * np.random.default_rng(0).normal(size=latents.shape)
    result = discover(dump, shifted, groups=np.arange(len(shifted)) % 3)
    assert result.drift
    assert not result.flagged.any()


def test_batch_without_the_logits_of_the_store(dump):
    logits = {
        f"{split}_logits": dump[f"{split}_latents"] @ dump["head_weight"].T + dump["head_bias"]
        for split in ("val", "test")
    }
    store = drop_keys(drop_keys(dump, "head"), "train") | logits | {"known": np.arange(3)}
    assert discover(store, dump["test_latents"]).flagged[dump["test_labels"] >= 3].mean() > 0.8


def test_store_rows_beside_new_classes_are_not_drift(dump):
    known_rows = dump["train_latents"][dump["train_labels"] < 3]
    result = discover(dump, np.concatenate([known_rows, select_latents(dump, [3, 4])]))
    assert not result.drift
    assert result.unknown_fraction == pytest.approx(0.4, abs=0.05)


def test_one_row_is_never_drift(dump):
    assert not discover(dump, select_latents(dump, [0])[:1] + 50).drift


@pytest.mark.parametrize(("known_repeats", "unknown_repeats"), [(5, 1), (1, 5), (3, 3)])
def test_count_follows_the_repeats_of_each_side(dump, known_repeats, unknown_repeats):
    known = select_latents(dump, [0, 1, 2]).repeat(known_repeats, axis=0)
    unknown = select_latents(dump, [3, 4]).repeat(unknown_repeats, axis=0)
    result, expected = (
        discover(dump, np.concatenate([known, unknown])),
        len(unknown) / (len(known) + len(unknown)),
    )
    assert result.unknown_fraction == pytest.approx(expected, abs=0.06)
    assert result.unknown_fraction_low <= expected


def test_p_values_and_threshold_come_from_rows_that_are_not_learned_as_known(dump, monkeypatch):
    calls = []

    def record_fit(context, known_rows, pool, groups, fit=learning.fit_adaptive):
        calls.append((known_rows.latents, pool.latents, fit(context, known_rows, pool, groups)))
        return calls[-1][2]

    monkeypatch.setattr(learning, "fit_adaptive", record_fit)
    result = discover(dump, dump["test_latents"], threads=1)
    detector, count = result.fit_detector(), result.calibration_rows
    (known, pool, fit), _, (saved_known, saved_pool, _) = calls
    calibration = pool[:count]
    for rows in (known, saved_known, saved_pool):
        assert not np.isin(calibration[:, 0], rows[:, 0]).any()

    def rank_scores(scores, calibration_scores):
        return (1 + (calibration_scores >= scores[:, None]).sum(axis=1)) / (count + 1)

    assert np.allclose(result.p_values, rank_scores(fit.scores[count:], fit.scores[:count]))
    prediction = detector.predict(dump["test_latents"])
    assert np.allclose(
        prediction.p_values, rank_scores(prediction.scores, detector.compute_scores(calibration))
    )
