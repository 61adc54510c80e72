"""`oracle import`: how labels, ids and class names are joined with their rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import X, Y, assert_import_rejected, compute_fingerprint
from numpy.testing import assert_array_equal

from openset_oracle.featurestore import import_features, inspect
from openset_oracle.scoring import score

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def test_label_table_is_joined_by_id_or_index():
    frame = pd.DataFrame(X).add_prefix("f").assign(id=[f"img{row}" for row in range(300)])
    labels = pd.DataFrame({"id": frame["id"], "label": Y}).sample(frac=1, random_state=0)
    expected = compute_fingerprint(import_features(frame, labels=Y, known="0,1"))
    labels.to_csv("labels.csv", index=False)
    for reference in ("labels.csv", labels["label"]):
        assert compute_fingerprint(import_features(frame, labels=reference, known="0,1")) == expected
    labels[1:].to_csv("labels.csv")
    assert_import_rejected("labels.csv: it has no row for 1 id", frame, labels="labels.csv")


@pytest.mark.parametrize(("rows_per_file", "table_rows_per_file"), [(1, 1), (5, 1), (5, 5)])
def test_label_table_is_joined_by_file_name(rows_per_file, table_rows_per_file):
    Path("slides").mkdir()
    for index in range(30):
        np.save(f"slides/s{index}", X[:rows_per_file] + index + 0.25)
    table = pd.DataFrame({"slide": [f"s{index}" for index in range(30)], "label": np.arange(30) % 3})
    table.iloc[np.random.default_rng(0).permutation(30).repeat(table_rows_per_file)].to_csv("slides.csv")
    test_split = import_features("slides", labels="slides.csv", known="0,1", group="none").splits["test"]
    assert_array_equal(test_split.labels, test_split.ids // rows_per_file % 3)


def test_mismatched_files_are_rejected():
    for name in ("x0", "x1", "train", "test", "svhn_test"):
        np.save(name, X + len(name))
    for name in ("y1", "y2"):
        np.save(name, Y)
    pd.DataFrame({"label": np.tile(Y, 3), "split": ["train"] * 500 + ["test"] * 400}).to_csv("meta.csv")
    assert_import_rejected("y1.npy would be joined with x0.npy", "x?.npy", labels="y?.npy", known=0)
    assert_import_rejected("both named test", ["train.npy", "test.npy", "svhn_test.npy"])
    assert_import_rejected(
        "500 rows for train.npy", train="train.npy", test="test.npy", labels={"train": "meta.csv:label"}
    )
    assert_import_rejected("share an id", X, ids=np.arange(300) // 2)


def test_label_column_that_is_constant_within_each_file_is_detected():
    sources = {
        "train": np.c_[X, np.zeros(300)],
        "test": np.c_[X + 1, np.zeros(300)],
        "unknown": np.c_[X + 2, np.ones(300)],
    }
    assert_import_rejected("only integers in column 6", **sources)


def test_columns_with_other_roles_are_excluded_from_latents():
    np.save("data", np.c_[np.arange(300), Y, X])
    store = import_features("data.npy", ids="0", labels="data.npy:1", known="0,1")
    assert compute_fingerprint(store) == compute_fingerprint(import_features(X, labels=Y, known="0,1"))


def test_class_names_of_different_files_are_merged():
    store = import_features(
        train={"x": X, "y": Y, "classes": ["cat", "dog", "fox"]},
        test={"x": X + 1, "y": Y, "classes": ["bird", "cat", "dog"]},
    )
    assert store.class_names(store.splits["test"].labels[:3]) == ["bird", "cat", "dog"]
    assert store.class_names(store.known) == ["cat", "dog", "fox"]


def test_each_unknown_reference_becomes_a_class():
    np.save("a", X + 2)
    np.save("b", X + 3)
    cases = [(("a.npy", "b.npy"), ["a", "b"]), ([X + 2, X + 3], ["unknown-1", "unknown-2"])]
    for references, expected_names in cases:
        assert inspect(import_features(train=X, test=X + 1, unknown=references))["unknown"] == expected_names


def test_equal_class_order_in_two_splits_is_not_a_leak():
    train, test = X[:120] + 5 * np.eye(6)[Y[:120]], X[120:240] + 5 * np.eye(6)[Y[:120]]
    assert score(import_features(train=train, test=test, unknown=X[240:] + 9), "lof").results[0].auroc == 1


@pytest.mark.parametrize("name", ["Big Cat", "big_cat.", "\uff42ig cat"])
def test_second_spelling_of_a_class_is_rejected_unless_it_is_declared(name):
    names = ["big cat", "1", name, "-1", "big cats", "a", "A"]
    labels, known = np.resize(names, len(X)), ["big cat", "1", "a"]
    assert_import_rejected("although 'big cat' is known", X, labels=labels, known=known)
    assert_import_rejected("'big cat' would be unknown", X, labels=labels, unknown_labels=["big cat"])
    assert len(import_features(X, labels=labels, known=known, classes=names).classes) == len(names)


def test_cell_that_equals_the_file_name_does_not_label_every_row():
    np.save("embeddings", X)
    pd.DataFrame({"topic": ["embeddings"] + ["other"] * 299, "label": Y}).to_csv("labels.csv", index=False)
    store = import_features(test="embeddings.npy", labels="labels.csv:label", known="0,1")
    assert store.splits["test"].labels.tolist() == Y.tolist()


@pytest.mark.parametrize("latents", ["t,T,x", "*", None])
def test_columns_that_differ_only_in_case_are_all_kept(latents):
    pd.DataFrame(X[:, :3], columns=["t", "T", "x"]).to_csv("table.csv", index=False)
    assert np.allclose(import_features(test="table.csv", latents=latents).read("test"), X[:, :3])


def test_unsigned_ids_above_the_int64_range_keep_their_values():
    ids = np.arange(300, dtype="u8") + (2**63 - 100)
    labels = pd.DataFrame({"id": ids, "label": Y})[::-1]
    store = import_features({"x": X, "id": ids}, labels=labels, known="0,1")
    rows = [int(row_id) - (2**63 - 100) for row_id in store.splits["test"].ids]
    assert np.array_equal(store.read("test"), X[rows])
    assert np.array_equal(store.splits["test"].labels, Y[rows])
