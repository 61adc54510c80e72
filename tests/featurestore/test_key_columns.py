"""The rows of label and score files are matched by the values of a key column, whatever its name."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import X, Y, assert_import_rejected, drop_keys, make_dump
from numpy.testing import assert_allclose, assert_array_equal

from openset_oracle.featurestore import InputError, import_features
from openset_oracle.scoring import save_scores, score

pytestmark = pytest.mark.usefixtures("in_empty_directory")

TEXT_IDS = np.array([f"img{row}.png" for row in range(300)])
ORDER = np.random.default_rng(1).permutation(300)
FEATURES = pd.DataFrame(X).add_prefix("f")


def align_scores(store, source):
    return score(store, [], scores={"mine": source}, bootstrap=0).results[0].scores


def assert_labels_are_joined(store):
    row_by_value = {value: row for row, value in enumerate(X[:, 0])}
    rows = [row_by_value[value] for value in store.read("test")[:, 0]]
    assert_array_equal(store.splits["test"].labels, Y[rows])


@pytest.mark.parametrize("ids", [TEXT_IDS, np.arange(300), 7 * ORDER + 1000], ids=["text", "range", "sparse"])
@pytest.mark.parametrize(
    ("left_name", "right_name"),
    [
        ("image", "image"),
        ("id", "name"),
        ("uid", "path"),
        ("uid", "n"),
        ("patient_id", "patient_id"),
        ("", ""),
    ],
)
def test_labels_are_joined_by_a_key_of_any_name(ids, left_name, right_name):
    FEATURES.set_index(pd.Index(ids, name=left_name)).to_csv("features.csv")
    pd.DataFrame({"label": Y}, pd.Index(ids, name=right_name)).iloc[ORDER].to_csv("labels.csv")
    assert_labels_are_joined(import_features("features.csv", labels="labels.csv", known="0,1"))


def test_key_takes_precedence_over_row_numbers():
    FEATURES.assign(image=TEXT_IDS).to_csv("features.csv")
    pd.DataFrame({"name": TEXT_IDS[ORDER], "label": Y[ORDER]}).to_csv("labels.csv")
    assert_labels_are_joined(import_features("features.csv", labels="labels.csv", known="0,1"))
    assert_labels_are_joined(import_features(X, ids=TEXT_IDS, labels="labels.csv", known="0,1"))


def test_table_with_a_row_for_each_group_is_joined():
    patients = np.arange(300) % 30
    table = pd.DataFrame({"patient": np.arange(30), "label": np.arange(30) % 3})[::-1]
    source = {"x": X, "patient": patients}
    assert_labels_are_joined(import_features(source, labels=table, group="patient", known="0,1"))


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ({"image": TEXT_IDS}, {"name": np.strings.add("data/", TEXT_IDS)}, "no row for 300 ids"),
        ({"uid": np.arange(300)}, {"uid": np.arange(1, 301)}, "no row for 1 id"),
        (
            {"site": np.arange(300) // 50},
            {"site": ORDER // 50},
            "site shows that its rows are in another order",
        ),
        ({"site": np.arange(300) // 50}, {"site": np.arange(300)[::-1] // 50}, "in another order"),
        ({"id": ORDER}, {"Unnamed: 0": np.arange(300)}, "index may be the values of id, or row numbers"),
    ],
)
def test_positional_join_is_rejected_if_a_column_contradicts_it(left, right, message):
    assert_import_rejected(message, {"x": X} | left, labels={"": {"label": Y} | right}, known="0,1")


@pytest.mark.parametrize("name", ["image", "img_path", "uid", ""])
@pytest.mark.parametrize("ids", [TEXT_IDS, 7 * ORDER], ids=["text", "integers"])
def test_scores_are_joined_by_a_key_of_any_name(name, ids):
    store = import_features(X, labels=Y, ids=ids, known="0,1")
    test_ids = store.splits["test"].ids
    table = pd.DataFrame({"score": np.arange(len(test_ids)) / 8}, pd.Index(test_ids, name=name))
    table.sort_index().to_csv("scores.csv")
    assert_array_equal(align_scores(store, "scores.csv"), table["score"])


def test_rank_column_is_not_a_key():
    dump, scores = make_dump() | {"test_ids": np.arange(200)}, X[:200, 0]
    assert_array_equal(align_scores(dump, {"score": scores, "rank": scores.argsort().argsort()}), scores)


def test_generated_ids_never_match_the_ids_of_a_score_file():
    for seed in range(5):
        store = import_features(X, labels=Y, known="0,1", seed=seed)
        released_store = replace(store, provenance={"sources": store.provenance["sources"]})
        for ids in (np.arange(1, 301), ORDER):
            for source in (store, released_store):
                with pytest.raises(InputError, match="does not have those ids"):
                    align_scores(source, {"id": ids, "score": Y / 2})
    assert_array_equal(align_scores(store, {"id": np.arange(300), "score": Y}), store.splits["test"].labels)


def test_scores_are_joined_by_position_unless_a_column_contradicts_it():
    dump = drop_keys(make_dump(), "train_ids", "val_ids", "test_ids")
    labels, scores = dump["test_labels"], ORDER[:200] / 8
    for columns in ({}, {"id": np.arange(1, 201)}, {"image": TEXT_IDS[:200], "label": labels}):
        assert_array_equal(align_scores(dump, pd.DataFrame({"score": scores} | columns)), scores)
    for columns in (
        {"label": np.sort(labels)},
        {"is_ood": np.sort(labels) > 2},
        {"image": TEXT_IDS[:200]},
        {"uid": ORDER[:200]},
    ):
        with pytest.raises(InputError, match=f"column {next(iter(columns))}"):
            align_scores(dump, {"score": scores} | columns)


@pytest.mark.parametrize("path", ["scores.csv", "scores.npz"])
@pytest.mark.parametrize("ids", [None, np.array([f"{'-=@+'[row % 4]}A\tb{row}" for row in range(300)])])
def test_saved_scores_are_read_back(path, ids):
    stores = [import_features(X, f"{seed}.h5", labels=Y, ids=ids, known="0,1", seed=seed) for seed in (0, 1)]
    report = score(stores, ["knn:k=3", "knn:k=5"], bootstrap=0)
    save_scores(report, path)
    for store, analysis in zip(stores, report.analyses, strict=True):
        assert_allclose(align_scores(store, f"{path}:knn:k=3"), analysis.results[0].scores, rtol=1e-6)


@pytest.mark.parametrize("texts", [["1.1", "1.10", "2"], ["1.0", "1.00", "1,000"], ["1", "1.0", "1.1"]])
def test_distinct_text_stays_distinct(texts):
    labels = np.array(texts)[Y]
    store = import_features(train={"x": X[Y == 0], "y": labels[Y == 0]}, test={"x": X + 1, "y": labels})
    assert store.class_names(store.splits["test"].labels[:3]) == texts
    assert store.class_names(store.known) == texts[:1]


@pytest.mark.parametrize("header", [True, False])
def test_text_of_a_column_among_many_floats_is_preserved(header):
    table = pd.DataFrame(np.tile(X, 3), columns=list("abcdefghijklmnopqr"))
    table.assign(section=np.array(["1.1", "1.10", "1.2"])[Y]).to_csv("table.csv", header=header, index=False)
    store = import_features("table.csv", labels="section" if header else "18", known=["1.1"])
    assert (store.classes, store.width) == (("1.1", "1.10", "1.2"), 18)


def test_integer_labels_that_were_saved_as_floats_are_integers():
    store = import_features(train={"x": X, "y": Y.astype(str)}, test={"x": X + 1, "y": (Y * 1.0).astype(str)})
    assert store.classes == ("0", "1", "2")
