"""Tables, labels and scores as pandas, R and NumPy save them with their default settings."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import X, Y, assert_import_rejected, drop_keys, make_dump
from numpy.testing import assert_allclose, assert_array_equal

from openset_oracle.featurestore import InputError, import_features, open_store
from openset_oracle.featurestore.importing.scores import read_scores
from openset_oracle.scoring import score

pytestmark = pytest.mark.usefixtures("in_empty_directory")

NAMES = np.array(["cat", "red fox", "owl"])[Y]
FEATURES = pd.DataFrame(X).add_prefix("f")
SCORES = np.random.default_rng(0).normal(size=200)


def assert_rows(store, latents, labels):
    assert_allclose(store.read("test"), latents, rtol=1e-6)
    assert_array_equal(np.array(store.classes)[store.splits["test"].labels], labels)


@pytest.fixture
def store():
    return open_store(drop_keys(make_dump(), "train_ids", "val_ids", "test_ids"))


def test_space_delimited_tables_with_a_header():
    table = FEATURES.assign(label=NAMES).set_axis([str(row + 1) for row in range(300)])
    table.to_csv("r.txt", sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC)
    assert_rows(import_features(test="r.txt", known="cat"), X, NAMES)
    table[["label"]].to_csv("labels.txt", sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC)
    assert_rows(import_features(test=X, labels="labels.txt", known="cat"), X, NAMES)
    np.savetxt("numpy.txt", np.c_[X, Y], header=" ".join(table.columns))
    assert_rows(import_features(test="numpy.txt", known="0"), X, Y.astype(str))


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("name", [None, "species"])
def test_labels_from_a_series(name, index):
    pd.Series(NAMES, name=name).to_csv("labels.csv", index=index)
    assert_rows(import_features(test=X, labels="labels.csv", known="cat"), X, NAMES)


@pytest.mark.parametrize("labels", [["cat", *NAMES], [7, *Y]])
def test_extra_label_is_not_a_header(labels):
    Path("labels.csv").write_text("\n".join(map(str, labels)))
    assert_import_rejected("has 301 rows", X, labels="labels.csv")


@pytest.mark.parametrize("cell", ["NA", "other"])
def test_text_in_the_first_data_row_is_not_a_second_header(cell):
    labels = [cell, *Y[1:].astype(str)]
    pd.DataFrame({"image": [f"{row}.png" for row in range(300)], "label": labels}).to_csv(
        "y.csv", index=False
    )
    assert_rows(import_features(test=X, labels="y.csv", unknown_labels=cell), X, labels)


@pytest.mark.parametrize("words", [("False", "True"), ("FALSE", "TRUE")])
def test_boolean_column_is_numeric(words):
    is_smoker = np.arange(300) % 7 == 0
    table = pd.DataFrame({"height": X[:, 0], "mass": X[:, 1], "smoker": np.array(words)[1 * is_smoker]})
    table.assign(label=NAMES).to_csv("table.csv")
    assert_import_rejected(r"smoker.*--latents '\*' to include", "table.csv", known="cat")
    assert_rows(
        import_features(test="table.csv", latents="*", known="cat"), np.c_[X[:, :2], is_smoker], NAMES
    )
    assert_rows(import_features(test="table.csv", labels="smoker", known=words[0]), X[:, :2], table.smoker)


def test_unknown_class_is_named_after_its_file_and_not_its_columns():
    np.save("far.npy", X)
    assert import_features(test=X[:, :4], unknown="far.npy:0..3").classes[-1] == "far"


def test_scores_from_an_unnamed_series(store):
    pd.Series(SCORES).to_csv("scores.csv", index=False)
    assert_array_equal(read_scores("scores.csv", "mine").align_scores(store), SCORES)


@pytest.mark.parametrize(("name", "values"), [("y_true", [1, 0]), ("gt", [-1, 1]), ("kind", ["OOD", "ID"])])
def test_reordered_scores_are_rejected_by_labels_of_any_name_and_coding(store, name, values):
    is_known = np.isin(store.splits["test"].labels, store.known)
    table = pd.DataFrame({"score": SCORES, name: np.array(values)[1 * is_known]})
    assert_array_equal(read_scores(table, "mine").align_scores(store), SCORES)
    shuffled = table.sample(frac=1, random_state=0, ignore_index=True)
    with pytest.raises(InputError, match=f"{name} shows that its rows are in another order"):
        read_scores(shuffled, "mine").align_scores(store)
    predictions = shuffled.rename(columns={name: "y_pred"})
    assert_array_equal(read_scores(predictions, "mine").align_scores(store), shuffled.score)


def test_sorted_scores_without_a_key_are_rejected(store):
    with pytest.raises(InputError, match="sorted by value"):
        read_scores(np.sort(SCORES), "mine").align_scores(store)


@pytest.mark.parametrize(("train_spread", "is_leak"), [(0.2, True), (1.0, False)])
def test_unnamed_train_rows_before_the_test_rows_are_a_leak(train_spread, is_leak):
    labels = np.r_[np.arange(600) % 3, 3 - np.arange(600) % 4]
    noise = np.random.default_rng(0).normal(size=(1200, 8))
    source = {"X": np.eye(8)[labels] + noise * np.repeat([train_spread, 1], 600)[:, None], "y": labels}
    assert import_features(source, known="0..2", head="none", pretrained=True).trained_ids is None
    store = import_features(source, known="0..2", head="none")
    if is_leak:
        assert_array_equal(store.trained_ids, np.arange(600))
        with pytest.raises(InputError, match="a leak"):
            score(store, "knn", bootstrap=0)
    else:
        assert store.trained_ids is None


def test_decimal_resolves_ambiguous_scores(store):
    expected = np.random.default_rng(0).permutation(200) + 900
    pd.DataFrame({"score": [f"{value:,}" for value in expected]}).to_csv("scores.csv")
    options = {"scores": {"mine": "scores.csv"}, "bootstrap": 0}
    with pytest.raises(InputError, match="--decimal period"):
        score(store, [], **options)
    assert_array_equal(score(store, [], decimal="period", **options).results[0].scores, expected)
