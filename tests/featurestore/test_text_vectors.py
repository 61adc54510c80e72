"""Ids, groups and labels of which one is much longer than the rest."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import compute_fingerprint

from openset_oracle.featurestore import export, import_features, open_store
from openset_oracle.scoring import predict, save_scores, score

LONG_TEXT = "é" * 2000

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def make_frame(row_count):
    rows = np.arange(row_count)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 3)).round(3)).add_prefix("f")
    frame = frame.assign(id=[f"image{row}" for row in rows], groups=[f"g{row // 3}" for row in rows])
    frame["label"] = np.array(["bee", "cat", "dog"])[rows % 3]
    frame["split"] = np.array(["train", "val", "test"])[rows // 3 % 3]
    return frame[(frame["split"] != "train") | (frame["label"] != "dog")]


@pytest.mark.parametrize("column", ["id", "groups", "label"])
def test_memory_and_store_size_do_not_follow_the_longest_text(column):
    frame = make_frame(4500)
    frame.loc[6, column] = LONG_TEXT * 2
    frame.to_csv("table.csv", index=False)
    tracemalloc.start()
    try:
        store = import_features("table.csv", "run.h5", known="bee,cat")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50e6  # One padded copy of the column takes 64 MB.
    assert Path("run.h5").stat().st_size < 2e6
    test_split = store.splits["test"]
    values = {
        "id": test_split.ids,
        "groups": test_split.groups,
        "label": store.class_names(test_split.labels),
    }
    assert list(values[column]) == frame[frame["split"] == "test"][column].tolist()


def test_variable_width_text_gives_the_same_results(monkeypatch):
    frame = make_frame(900)
    frame.loc[[0, 6], "id"] = frame.loc[[0, 6], "groups"] = [f"{LONG_TEXT}0", f"{LONG_TEXT}6"]
    fixed_store = import_features(frame, known="bee,cat")
    expected_auroc = score(fixed_store, "mahalanobis", bootstrap=0).results[0].auroc
    expected_fingerprint = compute_fingerprint(fixed_store)

    monkeypatch.setattr("openset_oracle.featurestore.text_vectors._MAX_PADDED_CHARACTERS", 0)
    store = import_features(frame, "run.h5", known="bee,cat")
    assert store.splits["test"].ids.dtype.kind == "O"
    assert compute_fingerprint(store) == expected_fingerprint
    for name in ("copy.h5", "dump.npz"):
        export(store, name, float16=False)
        assert open_store(name).splits["test"].ids.tolist() == store.splits["test"].ids.tolist()
    report = score(store, ["mahalanobis", "oracle-linear"], bootstrap=20)
    assert report.results[0].auroc == expected_auroc
    for name in ("scores.csv", "scores.npz"):
        save_scores(report, name)
        saved_report = score(store, [], scores={"saved": f"{name}:mahalanobis"}, bootstrap=0)
        assert saved_report.results[0].auroc == pytest.approx(expected_auroc)
    assert predict(store, frame.drop(columns="split"), "mahalanobis").ids.tolist() == frame["id"].tolist()
