"""Means over stores, and their tables."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import make_dump, make_trained_store
from scipy import stats

from openset_oracle.scoring import Summary, render, score, summarise
from openset_oracle.scoring.statistics.totals import RunRecord, aggregate_results


def make_record(objective, draw, auroc, seed=0, known=None):
    result = {
        "tier": "detectors",
        "detector": "knn",
        "auroc": auroc,
        "auroc_low": auroc - 0.01,
        "auroc_high": auroc + 0.01,
    }
    return RunRecord("data", objective, draw, frozenset([known or draw]), seed, None, [result])


def make_store(seed, known_count, fingerprint="abc", objective="softmax", **settings):
    provenance = {
        "dataset": "toy",
        "fingerprint": fingerprint,
        "objective": objective,
        "seed": 0,
        "settings": settings,
    }
    store = make_trained_store(make_dump(seed, known_count, 5 - known_count), provenance=provenance)
    return replace(store, name=f"{seed}.h5")


def compute_t_interval(values):
    return stats.ttest_1samp(values, 0).confidence_interval()


def test_t_intervals_and_paired_differences():
    aurocs = {"a": [0.7, 0.8, 0.6, 0.75], "b": [0.72, 0.81, 0.63]}
    records = [
        make_record(objective, draw, auroc)
        for objective, values in aurocs.items()
        for draw, auroc in zip("wxyz", values, strict=False)
    ]
    first, second, difference = aggregate_results(records)
    assert (first.mean, first.over) == (pytest.approx(np.mean(aurocs["a"])), "draws")
    assert (first.low, first.high) == pytest.approx(compute_t_interval(aurocs["a"]))
    assert (difference.objective, difference.baseline, difference.draws) == ("b", "a", 3)
    expected_interval = compute_t_interval(np.subtract(aurocs["b"], aurocs["a"][:3]))
    assert (difference.low, difference.high) == pytest.approx(expected_interval)
    assert "0.720 ± 0.224 (3)" in render(Summary("", [first, second, difference]))


def test_seeds_are_averaged_within_a_draw_and_equal_draws_count_once():
    records = [
        make_record("a", "x", 0.6),
        make_record("a", "x", 0.8, seed=1),
        make_record("a", "y", 0.71),
        make_record("a", "z", 0.71, known="y"),
    ]
    (total,) = aggregate_results(records)
    low, high = compute_t_interval([0.7, 0.71])
    assert total.mean == pytest.approx(2.12 / 3)
    assert total.high - total.low == pytest.approx(high - low)
    assert total.draws == 2


def test_single_draw_reports_the_sampling_unit_of_its_interval():
    (two_seeds,) = aggregate_results([make_record("a", "x", 0.6), make_record("a", "x", 0.62, seed=1)])
    assert two_seeds.over == "seeds"
    assert (two_seeds.low, two_seeds.high) == pytest.approx(compute_t_interval([0.6, 0.62]))
    (single_seed,) = aggregate_results([make_record("a", "x", 0.6)])
    assert (single_seed.over, single_seed.low) == ("test rows", 0.59)
    assert "bootstrap" in render(Summary("", [single_seed]))


def test_stores_are_assigned_to_columns_by_provenance():
    stores = [
        make_store(0, 2, rate=1),
        make_store(1, 3, rate=1),
        make_store(2, 2, rate=2),
        make_store(3, 2, objective="bce"),
        make_store(4, 2, "other"),
    ]
    report = score(stores, "max-logit")
    summary = summarise(report)
    means = {
        total.objective: total
        for total in summary.totals
        if total.baseline is None and total.detector == "max-logit"
    }
    store_counts = {objective: total.stores for objective, total in means.items()}
    assert store_counts == {"softmax rate=1": 2, "softmax rate=2": 1, "bce": 1}
    assert means["softmax rate=1"].mean == (report.results[0].auroc + report.results[1].auroc) / 2
    assert summary.notes == [
        "4.h5 is excluded from the totals: no other store is known to have the same data and partition."
    ]
    assert json.loads(render(report, "json"))["totals"] == json.loads(render(summary, "json"))
    assert len(list(csv.DictReader(io.StringIO(render(summary, "csv"))))) == len(summary.totals)
    assert max(map(len, render(report).splitlines())) < 80
    assert render(summary, "latex").isascii()


def test_indistinguishable_dumps_are_not_averaged(oracle):
    for seed in (0, 1):
        np.savez(f"d{seed}", **make_dump() | {"head_bias": np.arange(3.0) * seed})
    stdout = oracle("score", "d0.npz", "d1.npz", "-d", "max-logit", "--totals", "--format", "json")[1]
    assert {total["objective"] for total in json.loads(stdout)["results"]} == {"d0.npz", "d1.npz"}


def test_columns_with_different_draws_are_marked():
    records = [make_record("a", draw, 0.9) for draw in "wx"] + [make_record("b", draw, 0.6) for draw in "yz"]
    text = render(Summary("", aggregate_results(records)))
    assert "0.900 ± 0.000 (2)  0.600 ± 0.000 (2)" in text
    assert "not comparable" in " ".join(text.split())


def test_intervals_are_clipped_to_the_possible_values():
    aurocs = {("a", "x"): 0.75, ("a", "y"): 0.97, ("b", "x"): 0.9, ("b", "y"): 0.6}
    totals = aggregate_results([make_record(*key, auroc) for key, auroc in aurocs.items()])
    assert [(total.low, total.high) for total in totals] == [(0, 1), (0, 1), (-1, 1)]
    assert "0.860 [0.000, 1.000]" in render(Summary("", totals))


def sort_test_rows(dump):
    order = dump["test_labels"].argsort()
    return dump | {key: dump[key][order] for key in ("test_latents", "test_labels")}


@pytest.mark.parametrize("modify_dump", [dict, sort_test_rows])
def test_unrelated_dumps_with_the_same_class_numbers_have_no_total(modify_dump):
    dumps = [
        modify_dump(make_dump(seed, known_count, 5 - known_count)) for seed, known_count in [(0, 2), (1, 3)]
    ]
    for dump in dumps:
        del dump["test_ids"]
    summary = summarise(score(dumps, "max-logit"))
    assert (summary.totals, len(summary.notes)) == ([], 2)


def test_draws_of_the_same_test_rows_have_a_total():
    dumps = [make_dump(0, known_count, 5 - known_count) for known_count in (2, 3)]
    dumps[1] |= {key: value for key, value in dumps[0].items() if key.startswith("test")}
    assert {total.draws for total in summarise(score(dumps, "knn")).totals} == {2}
