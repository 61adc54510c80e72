"""Leaks and mismatched stores are rejected, and skipped methods and checks are reported."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import (
    FAST_METHODS,
    compute_auroc,
    compute_scores,
    drop_keys,
    make_dump,
    make_oracle_representation,
    make_trained_store,
)
from numpy.testing import assert_array_equal

from openset_oracle.featurestore import InputError
from openset_oracle.scoring import render, score


def assert_rejected(message, *arguments, **options):
    with pytest.raises(InputError, match=message):
        score(*arguments, **options)


def test_trained_class_cannot_be_unknown(dump):
    assert_rejected("trained on 2, which therefore cannot be unknown", dump, known="0,1")
    assert_rejected("trained on 2", make_trained_store(drop_keys(dump, "head")), known=[0, 1])


def test_known_can_be_selected_without_a_training_record(dump):
    reduced_dump = drop_keys(dump, "head", "train_ids")
    report = score(reduced_dump, "lof", known="0,1")
    is_kept = reduced_dump["train_labels"] < 2
    filtered_dump = reduced_dump | {
        key: reduced_dump[key][is_kept] for key in ("train_latents", "train_labels")
    }
    assert_array_equal(report.results[0].scores, compute_scores(filtered_dump, "lof"))
    assert "Not checked: that the encoder was trained on no unknown class." in report.notes()


def test_known_and_unknown_test_rows_are_required(dump):
    assert_rejected("no unknown test rows", dump | {"test_labels": dump["test_labels"] % 3})
    assert_rejected("no known test rows", dump | {"test_labels": dump["test_labels"] + 10})
    assert_rejected("no test rows", drop_keys(dump, "test"))
    assert_rejected("Give --known", drop_keys(dump, "train"))


def test_logit_columns_must_have_classes(dump):
    assert_rejected(
        "2 logit columns for 3 known classes", drop_keys(dump, "head") | {"test_logits": np.ones((200, 2))}
    )
    assert score(drop_keys(dump, "train"), "max-logit", known="0,1,2").analyses[0].accuracy > 0.9


def test_logit_columns_follow_the_order_of_known(dump):
    order = [2, 0, 1]
    permuted = dump | {
        "known": order,
        "head_weight": dump["head_weight"][order],
        "head_bias": dump["head_bias"][order],
    }
    expected, actual = (score(source, "max-logit").analyses[0] for source in (dump, permuted))
    assert actual.accuracy == expected.accuracy > 0.9
    assert actual.results[0].oscr == expected.results[0].oscr


def test_an_oracle_representation_trained_on_test_rows_is_rejected(dump):
    oracle_dump = make_oracle_representation(dump)
    recorded = make_trained_store(oracle_dump, trained_ids=dump["test_ids"][:1])
    assert_rejected(
        "a leak: its training rows include 1 test row", make_trained_store(dump), oracle_rep=recorded
    )
    leaky = oracle_dump | {
        "train_latents": oracle_dump["test_latents"][::-1],
        "train_labels": oracle_dump["test_labels"][::-1],
    }
    assert_rejected("a leak: its training rows include 200 test rows", dump, oracle_rep=leaky)


def test_small_leak_is_detected_by_ids():
    dump = make_dump(rows=200)
    dump["train_latents"][:3] = dump["test_latents"][:3]
    assert "The latents of 3 test rows are also among the train rows." in score(dump, "lof").notes()
    dump["train_ids"][:3] = dump["test_ids"][:3]
    assert_rejected("a leak", dump)


def test_ids_numbered_per_split_are_not_a_leak(dump):
    renumbered = dump | {key: np.arange(len(dump[key])) for key in dump if key.endswith("ids")}
    assert compute_auroc(renumbered, "lof") == compute_auroc(dump, "lof")


def test_rows_in_both_val_and_test_are_excluded_from_oracle_training(dump):
    doubled = dump | {key: np.r_[dump[key], dump[key.replace("val", "test")]] for key in dump if "val" in key}
    report = score(doubled, FAST_METHODS[-1])
    assert_array_equal(report.results[0].scores, compute_scores(dump, FAST_METHODS[-1]))
    assert report.results[0].oracle_rows == 200
    assert any("200 val rows" in note for note in report.notes())


@pytest.mark.parametrize(
    ("key", "modify", "message"),
    [
        ("test_ids", lambda ids: ids + 1, "test rows .* ids differ"),
        ("val_labels", lambda labels: labels[::-1], "val rows .* labels differ"),
        ("known", lambda known: known[:3], "trained on no unknown class"),
    ],
)
def test_mismatched_stores_are_rejected(dump, key, modify, message):
    oracle_dump = make_oracle_representation(dump)
    assert_rejected(
        message,
        dump,
        oracle_rep=make_trained_store(oracle_dump | {key: modify(oracle_dump[key])}),
    )


def test_other_data_is_rejected_though_ids_and_labels_agree(dump):
    other_store = make_trained_store(make_oracle_representation(dump), provenance={"fingerprint": "other"})
    assert_rejected("made from other data", make_trained_store(dump), oracle_rep=other_store)
    assert_rejected(
        "there are 100 instead of 200", dump, oracle_rep=make_oracle_representation(make_dump(rows=20))
    )


def test_an_oracle_representation_may_number_its_classes_differently(dump):
    names = np.array(["e", "d", "c", "b", "a"])
    oracle_dump = make_oracle_representation(dump)
    named_dump = oracle_dump | {
        key: names[oracle_dump[key]] for key in ("val_labels", "test_labels", "known")
    }
    reports = [
        score(dump | {"classes": names}, FAST_METHODS[-1], oracle_rep=source)
        for source in (oracle_dump, named_dump)
    ]
    assert_array_equal(reports[0].results[1].scores, reports[1].results[1].scores)
    assert reports[0].results[1].auroc > 0.99


def test_missing_input_skips_a_group_member_and_fails_a_named_method(dump):
    reduced_dump = drop_keys(dump, "head", "val")
    report = score(reduced_dump, "paper")
    assert [result.detector for result in report.results] == [
        "iforest",
        "lof",
        "oracle-binary",
        "oracle-multiclass",
    ]
    assert report.results[0].oscr is None
    assert sum(note.startswith("Left out") for note in report.notes()) == 2
    assert_rejected("max-logit cannot run: there are no logits", reduced_dump, ["paper", "max-logit"])
    assert_rejected(
        "nothing can be scored",
        drop_keys(reduced_dump, "train") | {"test_groups": dump["test_labels"] > 0},
        known="0",
    )


@pytest.mark.parametrize("key", ["train_latents", "val_latents", "test_latents", "head_weight"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30])
def test_non_finite_value_is_located(dump, key, value):
    dump[key][2, 5] = value
    assert_rejected(f"{key} has .* in row 2", dump, "max-logit")


@pytest.mark.parametrize("noise", [1e-6, 0.5])
@pytest.mark.parametrize("dropped_prefixes", [(), ("train_ids", "val_ids", "test_ids")])
def test_reencoded_test_rows_are_detected(dump, noise, dropped_prefixes):
    reencoded = dump["test_latents"] + noise * np.random.default_rng(0).normal(size=(200, 12))
    arrays = {"latents": reencoded, "labels": dump["test_labels"], "ids": dump["test_ids"]}
    val_leak, train_leak = (
        drop_keys(
            dump | {f"{split}_{key}": array for key, array in arrays.items()} | {"known": [0, 1, 2]},
            *dropped_prefixes,
        )
        for split in ("val", "train")
    )
    assert_rejected("a leak", train_leak, FAST_METHODS)
    report = score(val_leak, FAST_METHODS)
    assert "Nothing was fitted on 200 val rows that the test split also has." in report.notes()
    assert report.results[-1].cross_fitted


def test_sorted_rows_with_the_same_file_names_in_each_split_are_not_a_leak():
    dump = make_dump(rows=200)
    for split in ("train", "val", "test"):
        order = dump[f"{split}_labels"].argsort()
        dump |= {key: dump[key][order] for key in dump if key.startswith(split)}
        dump[f"{split}_ids"] = np.array([f"{row}.png" for row in range(len(order))])
    assert score(dump, FAST_METHODS[-1]).results[0].oracle_rows == 1000


def test_discrete_latents_are_not_a_leak(dump):
    codes = dump | {key: dump[key][:, :6] > 0 for key in dump if key.endswith("latents")}
    assert compute_auroc(drop_keys(codes, "head"), "iforest") > 0.5


def test_known_gives_the_order_of_the_logits_where_the_dump_does_not(dump):
    permuted = drop_keys(dump, "train") | {key: dump[key][[2, 0, 1]] for key in ("head_weight", "head_bias")}
    expected = score(dump, "max-logit").results[0].oscr
    assert score(permuted, "max-logit", known="2,0,1").results[0].oscr == expected


def test_misordered_logits_omit_the_accuracy():
    dump = make_dump(known=12, separation=2)
    report = score(dump | {key: dump[key].astype(str) for key in dump if "labels" in key}, "max-logit")
    assert report.analyses[0].accuracy is report.results[0].oscr is None
    assert report.results[0].auroc == compute_auroc(dump, "max-logit")
    assert any("another order" in note for note in report.notes())


def test_an_oracle_representation_classifies_among_the_known_classes(dump):
    logits = np.eye(5)[dump["test_labels"]] + [0, 0, 0, 0, 9]
    oracle_dump = make_oracle_representation(dump) | {"test_logits": logits}
    result = score(dump, FAST_METHODS[-1], oracle_rep=oracle_dump).results[1]
    assert result.oscr == result.auroc > 0.99


def test_suspicious_dumps_are_reported(dump):
    reduced_dump = drop_keys(dump, "head")
    assert_rejected("has the latents of", reduced_dump, oracle_rep=reduced_dump)
    assert any("trained on them: 3" in note for note in score(dump, "lof", known=[0, 1, 2, 3]).notes())
    assert_rejected(
        "logits are probabilities",
        reduced_dump | {"test_logits": np.tile([0.2, 0.3, 0.5], (200, 1))},
        "max-logit",
    )
    assert_rejected("Rename valid_latents", drop_keys(dump, "val") | {"valid_latents": dump["val_latents"]})
    dump["test_latents"][150:] = 0
    assert_rejected("last 50 test rows are all zeros", dump)


def test_python_argument_types(dump):
    report = score([dump, dump], "lof", seed=np.int64(1), known=np.arange(3))
    assert [row["store"] for row in json.loads(render(report, "json"))["results"]] == ["arrays 0", "arrays 1"]
    assert_rejected("seed must be an integer", dump, seed=None)
    assert_rejected("not ndarray", dump["test_latents"])


@pytest.mark.parametrize("name", ["knn", "lof", "centre", "mahalanobis", "oracle-linear", "oracle-mlp"])
def test_tiny_latents_score_correctly_or_are_rejected(name, dump):
    def scale_dump(factor):
        return {
            key: value * factor if "latents" in key else value
            for key, value in drop_keys(dump, "head").items()
        }

    assert compute_auroc(scale_dump(2.0**-40), name) == pytest.approx(compute_auroc(scale_dump(1), name))
    with pytest.raises(InputError, match="too small to compare"):
        score(scale_dump(1e-25), name)


def test_oracle_representation_diagnostic_keeps_its_code(dump):
    report = score(dump, "oracle-linear", oracle_rep=make_oracle_representation(dump))
    diagnostics = {diagnostic.code: diagnostic for diagnostic in report.analyses[0].diagnostics}
    assert str(diagnostics["unchecked-test-leak"]).startswith("arrays: Not checked")


def test_long_neighbor_search_names_its_duration_before_it_starts(dump, monkeypatch):
    monkeypatch.setattr("openset_oracle.scoring.fitting._MIN_TIMED_SEARCH_SIZE", 1)
    monkeypatch.setattr("openset_oracle.kernels.neighbors.search._PILOT_ROW_COUNT", 30)
    monkeypatch.setattr("openset_oracle.kernels.neighbors.search._QUERIES_PER_BLOCK", 20)
    clock = SimpleNamespace(perf_counter=iter([0, 60]).__next__)
    monkeypatch.setattr("openset_oracle.kernels.neighbors.search.time", clock)
    updates = []
    score(dump, ["knn", "knn:k=2", "max-logit"], threads=1, progress=lambda *update: updates.append(update))
    minutes = round(len(dump["train_labels"]) / 30 * len(dump["test_labels"]) / 20)
    assert {(f"knn (about {minutes} min)", 0), ("knn:k=2", 0), ("max-logit", 0)} <= set(updates)
