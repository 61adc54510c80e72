"""`oracle import`: which columns are latents, labels and groups, and what the store records of them."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import X, Y, assert_import_rejected, compute_fingerprint, make_dump
from numpy.testing import assert_allclose

from openset_oracle.featurestore import InputError, export, import_features, open_store
from openset_oracle.scoring import predict, score

pytestmark = pytest.mark.usefixtures("in_empty_directory")

FEATURES = pd.DataFrame(X).add_prefix("f")
NAMES = ["age", "pulse", "glucose", "bmi", "cd4", "cd8"]
CLASS_NAMES = np.array(["cat", "dog", "owl"])
IS_MISSING = np.arange(300) % 5 == 0


def assert_missing_labels_are_dropped(source, **options):
    assert_import_rejected("no label for 60 rows", source, known="0,1", **options)
    store = import_features(source, known="0,1", unlabelled="drop", **options)
    assert len(store.classes) == 3
    assert sum(map(len, store.splits.values())) == 240


@pytest.mark.parametrize("text", ["NA", "#N/A", "nan", "NULL", "None"])
def test_placeholder_is_a_missing_label_unless_it_is_listed(text):
    FEATURES.assign(label=np.where(IS_MISSING, text, Y.astype(str))).to_csv("table.csv")
    assert_missing_labels_are_dropped("table.csv")
    assert text in import_features("table.csv", known=f"0,{text}").classes


def test_nan_and_none_are_missing_labels():
    labels = np.where(IS_MISSING, np.nan, Y)
    pq.write_table(pa.table({"embedding": X.tolist(), "label": labels}), "table.parquet")
    assert_missing_labels_are_dropped("table.parquet")
    text_labels = pd.Series(Y.astype(str)).mask(IS_MISSING)
    for vector in (labels, np.where(IS_MISSING, None, Y), text_labels, text_labels.astype("string")):
        assert_missing_labels_are_dropped(X, labels=vector)


def test_minus_one_is_a_missing_label_in_hugging_face_files():
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": list(CLASS_NAMES)}}}})}
    table = pa.table({"embedding": X.tolist(), "label": np.where(IS_MISSING, -1, Y)}, metadata=metadata)
    pq.write_table(table, "table.parquet")
    assert_missing_labels_are_dropped("table.parquet")
    assert import_features("table.parquet", unknown_labels=-1).classes[-1] == "-1"


def test_missing_label_in_a_plain_dump_is_rejected():
    with pytest.raises(InputError, match=r"'nan'.*missing"):
        open_store({"test_latents": X, "test_labels": np.where(IS_MISSING, "nan", "cat")})


def test_one_hot_labels_are_read():
    expected = compute_fingerprint(import_features(X, labels=Y, known="0,1"))
    assert compute_fingerprint(import_features({"X": X, "y": np.eye(3)[Y]}, known="0,1")) == expected
    assert compute_fingerprint(import_features(X, labels=np.eye(3, dtype=bool)[Y], known="0,1")) == expected
    assert_missing_labels_are_dropped(X, labels=np.eye(3)[Y] * ~IS_MISSING[:, None])
    assert_import_rejected("row 0 .* is not one-hot", X, labels=1 - np.eye(3)[Y])


@pytest.mark.parametrize("dtype", [bool, int, float])
@pytest.mark.parametrize("labels", [Y, CLASS_NAMES[Y]], ids=["integers", "names"])
def test_one_hot_columns_are_read(labels, dtype):
    pd.get_dummies(FEATURES.assign(label=labels), columns=["label"], dtype=dtype).to_csv("table.csv")
    expected = compute_fingerprint(import_features(X, labels=labels, known=labels[:2]))
    assert compute_fingerprint(import_features("table.csv", known=labels[:2])) == expected


def test_measurements_with_numbers_in_their_names_are_all_latents():
    values = np.c_[(100 + 9 * X[:, :3]).round(), X[:, 3:]]
    pd.DataFrame(values, columns=NAMES).assign(label=Y).to_csv("table.csv", float_format="%g")
    store = import_features("table.csv", "run.h5", known="0,1")
    assert store.latent_columns.tolist() == NAMES


def test_counts_in_a_series_are_latents():
    values = np.c_[np.random.default_rng(0).poisson([1, 3, 20, 20, 20, 20], (300, 6)), X[:, :2]]
    pd.DataFrame(values).add_prefix("feature_").assign(label=Y).to_csv("table.csv", float_format="%g")
    assert import_features("table.csv", "run.h5", known="0,1").width == 8


@pytest.mark.parametrize(
    ("names", "omitting_key", "including_key"),
    [
        (["V1", "V2", "V3", "V4", "V5", "amount"], "V1..V5", "V1..V5,amount"),
        (["a", "b", "c", "d", "e", "pain_score"], "a,b,c,d,e", "a,b,c,d,e,pain_score"),
        (["a", "b", "c", "x", "z", "y"], "a,b,c,x,z", "a,b,c,x,z,y"),
    ],
)
def test_column_that_may_be_a_feature_is_not_omitted(names, omitting_key, including_key):
    table, options = pd.DataFrame(X, columns=names).assign(label=Y), {"labels": "label", "known": "0,1"}
    assert_import_rejected(f"'{omitting_key}' to omit.*'{including_key}' to include", table, **options)
    assert import_features(table, latents=omitting_key, **options).width == 5
    assert import_features(table, latents=including_key, **options).width == 6


@pytest.mark.parametrize("name", ["group", "patient_id", "SubjectID", "scan_id"])
@pytest.mark.parametrize("groups", [np.arange(300) // 5, np.arange(300) // 5 * 1.0], ids=["int", "float"])
def test_repeating_group_column_stops_the_import(name, groups):
    table = FEATURES.assign(label=Y, **{name: groups})
    assert_import_rejected(f"--group {name}.*--group none", table, known="0,1")
    table[["label", name]].to_csv("labels.csv")
    assert_import_rejected(f"--group labels.csv:{name}", X, labels="labels.csv", known="0,1")
    assert import_features(table, known="0,1", group=name).splits["test"].groups is not None
    assert import_features(table, known="0,1", group="none").width == 6


def test_group_column_that_is_unique_or_follows_the_labels_is_ignored():
    table = FEATURES.assign(label=Y, patient_id=np.arange(300), category_id=Y + 7, group="a")
    assert import_features(table, known="0,1").splits["test"].groups is None


def test_group_that_repeats_only_across_splits_stops_the_import():
    table = FEATURES.assign(label=Y, patient=np.arange(300) % 150)
    assert_import_rejected("--group patient", train=table[:150], test=table[150:])


def test_predict_matches_columns_by_name():
    table = pd.DataFrame(X * np.arange(1, 7), columns=NAMES)
    store = import_features(table.assign(label=Y), "run.h5", known="0,1")
    expected = predict(store, table.to_numpy()).scores
    reordered = table[sorted(NAMES)].rename(columns=str.upper)
    reordered.assign(visit=Y, weight=0.5 + Y).to_csv("new.csv")
    for source in (store, export(store, "small.h5", float16=False), export(store, "dump.npz")):
        assert_allclose(predict(source, "new.csv").scores, expected, rtol=1e-5)
    assert_allclose(predict(store, reordered).scores, expected, rtol=1e-5)
    assert_allclose(predict(store, reordered.iloc[0]).scores, expected[:1], rtol=1e-5)
    with pytest.raises(InputError, match="lacks the store's columns age"):
        predict(store, table.rename(columns={"age": "height"}))


def test_splits_drawn_over_train_rows_are_a_leak():
    dump = make_dump()
    tables = []
    for split in ("train", "test"):
        np.savez(split, x=dump[f"{split}_latents"], y=dump[f"{split}_labels"])
        tables.append(pd.DataFrame(dump[f"{split}_latents"]).assign(y=dump[f"{split}_labels"], split=split))
    keyed_arrays = {
        key: dump[key] for key in dump if key.endswith(("latents", "labels")) and "val" not in key
    }
    for source in (["train.npz", "test.npz"], pd.concat(tables, ignore_index=True), keyed_arrays):
        store = import_features(source, "run.h5", split="none", known="0,1,2", force=True)
        assert len(store.trained_ids) == 120
        with pytest.raises(InputError, match=r"a leak.*--pretrained"):
            score(store, "knn", bootstrap=0)
    score(import_features(keyed_arrays, split="none", known="0,1,2", pretrained=True), "knn", bootstrap=0)
