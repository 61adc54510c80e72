"""The steps that end a verdict."""

import shlex

import numpy as np
import pytest
from helpers import compute_auroc, drop_keys, make_dump, make_trained_store

from openset_oracle.scoring import render, score
from openset_oracle.scoring.advice import next_steps


@pytest.fixture
def with_every_step(monkeypatch):
    monkeypatch.setattr(next_steps, "_MIN_GAIN", -1)
    monkeypatch.setattr(next_steps, "_is_inconclusive", lambda _: False)


def test_each_gain_is_that_of_its_method_and_each_command_runs(oracle, with_every_step):
    dump = drop_keys(make_dump(rows=150, separation=0.7), "head")
    np.savez("my dump", **dump)
    report = score("my dump.npz", known="0,1,2", bootstrap=50)
    headroom = report.analyses[0].headroom
    steps = {step.action: step for step in headroom.next_steps}
    tuned_name = shlex.split(steps["tune"].command)[4]
    assert steps["tune"].gain == pytest.approx(compute_auroc(dump, tuned_name) - headroom.best_detector.auroc)
    assert [point.unknown_row_count for point in headroom.label_curve] == [20, 100, 300]
    first, _, last = headroom.label_curve
    assert first.auroc_min < first.auroc < first.auroc_max
    assert first.auroc < last.auroc == headroom.best_oracle.auroc
    (point,) = [
        point for point in headroom.label_curve if f"Label {point.unknown_row_count} " in steps["label"].text
    ]
    assert steps["label"].gain == point.auroc - headroom.best_detector.auroc
    assert steps["adapt"].gain == compute_auroc(dump, "adaptive") - headroom.best_detector.auroc
    assert headroom.adaptive.gain_low < headroom.adaptive.gain < headroom.adaptive.gain_high
    assert steps.pop("representation").gain is None
    for step in steps.values():
        assert f"\n  {step.command}\n" in render(report)
        status, _, errors = oracle(*shlex.split(step.command)[1:])
        assert status == 0, errors


def test_commands_run_on_few_val_rows(oracle, with_every_step):
    np.savez("small", **make_dump(rows=8, separation=0.7))
    *steps, _ = (
        score("small.npz", ["knn", "energy", "adaptive", "oracle-linear"]).analyses[0].headroom.next_steps
    )
    assert {"adapt", "label"} <= {step.action for step in steps}
    for step in steps:
        status, _, errors = oracle(*shlex.split(step.command)[1:])
        assert status == 0, errors


def test_step_without_a_gain_is_omitted():
    headroom = score(make_dump(separation=9), ["knn", "adaptive", "oracle-linear"]).analyses[0].headroom
    assert [step.action for step in headroom.next_steps] == ["representation"]


def test_gain_whose_interval_includes_zero_is_no_step(dump):
    headroom = score(drop_keys(dump, "val"), ["centre", "oracle-linear"]).analyses[0].headroom
    assert headroom.best_oracle.gain_low < 0 < 0.002 < headroom.best_oracle.gain
    assert [step.action for step in headroom.next_steps] == ["representation"]


def test_steps_of_a_store_without_val_rows(dump, with_every_step):
    store = make_trained_store(drop_keys(dump, "val"), provenance={"dataset": "my photos"})
    label, encoder = score(store, ["centre", "oracle-linear"]).analyses[0].headroom.next_steps
    assert label.text.startswith("Label 60 unknown rows, import them with --val-unknown")
    assert label.command == "oracle fit STORE -d oracle-linear -o labelled.h5"
    assert shlex.split(encoder.command)[3:6] == ["my photos", "--known", "0,1,2"]
