"""The forms of input that a calibrated detector accepts and rejects."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import drop_keys, make_dump, make_trained_store
from numpy.testing import assert_array_equal
from PIL import Image

from openset_oracle.featurestore import InputError
from openset_oracle.scoring import fit_detector, load_detector

pytestmark = pytest.mark.usefixtures("in_empty_directory")

COLUMN_NAMES = list("abcdefghijkl")


@pytest.fixture
def detector(dump):
    store = make_trained_store(dump, provenance={"weights": "1"}, latent_columns=np.array(COLUMN_NAMES))
    return fit_detector(store, "mahalanobis")


def test_records_are_matched_by_name(detector, dump):
    latents = dump["test_latents"][:3]
    expected = detector.compute_scores(latents)
    frame = pd.DataFrame(latents, columns=COLUMN_NAMES).iloc[:, ::-1].assign(id=list("xyz"), amount=0.5)
    records = frame.to_dict("records")
    series = [row for _, row in frame.iterrows()]
    for rows in (records, frame.to_dict("list"), frame.to_records(index=False), series):
        prediction = detector.predict(rows)
        assert_array_equal(prediction.scores, expected)
        assert prediction.ids.tolist() == list("xyz")
    for row in (records[1], series[1], pd.Series(latents[1])):
        assert_array_equal(detector.compute_scores(row), expected[1:2])
    incomplete_record = {key: value for key, value in records[0].items() if key != "a"}
    unrelated_series = pd.Series(latents[0], index=list("mnopqrstuvwx"))
    for rows, cause in [
        (incomplete_record, "lacks the store's columns a"),
        (unrelated_series, "lacks the store's columns a"),
        ([unrelated_series, unrelated_series], "lacks the store's columns a"),
        ([records[0], incomplete_record], "differ in the keys a"),
        ([records[0], records[1] | {"a": None}], "column a has no value in row 1"),
        ([records[0], records[1] | {"a": "x"}], "cannot be converted to a table"),
    ]:
        with pytest.raises(InputError, match=cause):
            detector.predict(rows)


def test_columns_that_differ_only_in_case_are_not_confused(dump):
    names = ["t", "T", *COLUMN_NAMES[2:]]
    detector = fit_detector(make_trained_store(dump, latent_columns=np.array(names)), "mahalanobis")
    with pytest.raises(InputError, match="t, T differ only in case"):
        detector.predict(pd.DataFrame(dump["test_latents"], columns=names).iloc[:, ::-1])


@pytest.mark.parametrize("row_count", [1, 2, 4, 5])
def test_each_vector_is_a_row(row_count, detector, dump):
    latents = dump["test_latents"][:row_count]
    expected = detector.compute_scores(latents)
    assert_array_equal(detector.compute_scores(list(latents)), expected)
    paths = [Path("vectors", f"{index}.npy") for index in range(row_count)]
    paths[0].parent.mkdir()
    for path, row in zip(paths, latents, strict=True):
        np.save(path, row)
    prediction = detector.predict("vectors")
    assert_array_equal(prediction.scores, expected)
    assert prediction.ids.tolist() == (list(map(str, paths)) if row_count > 1 else [0])


def test_integer_column_is_a_latent_if_the_width_matches(detector, dump):
    latents = dump["test_latents"][:3].copy()
    latents[:, -1] = [0, 1, 2]
    np.save("rows", latents)
    np.savetxt("rows.csv", latents, delimiter=",")
    for rows in ("rows.npy", "rows.csv", latents.tolist()):
        assert_array_equal(detector.compute_scores(rows), detector.compute_scores(latents))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"oracle_encoder": np.array(["weights 2"])}, "another encoder"),
        ({"head_weight": make_dump(seed=1)["head_weight"]}, "head of another model"),
    ],
)
def test_every_file_is_checked_for_another_encoder(arrays, cause, detector, dump):
    for name, extra_arrays in [("part_1", {}), ("part_2", {}), ("part_3", arrays)]:
        np.savez(name, latents=dump["test_latents"][:5], **extra_arrays)
    assert len(detector.compute_scores(["part_1.npz", "part_2.npz"])) == 10
    with pytest.raises(InputError, match=cause):
        detector.predict("part_*.npz")


def test_detector_file_is_not_an_input(dump, oracle):
    np.savez("dump", **dump)
    fit_detector(dump, "knn").save("detector.h5")
    status, output, errors = oracle("predict", "dump.npz", "detector.h5")
    assert (status, output) == (1, "")
    assert "detector.h5 is a detector file" in errors


def test_pixels_are_not_latents(detector):
    with pytest.raises(InputError, match="PIL image"):
        detector.predict(Image.new("L", (12, 12)))


def test_error_lists_the_required_arrays(dump):
    for split in ("train", "val", "test"):
        dump[f"{split}_logits"] = dump[f"{split}_latents"] @ dump["head_weight"].T + dump["head_bias"]
    detector = fit_detector(drop_keys(dump, "head"), "energy")
    with pytest.raises(InputError, match="with the arrays latents, logits"):
        detector.predict(dump["test_latents"])


def test_float32_keep_has_the_same_threshold_after_reloading(dump):
    dump |= {key: value[dump["val_labels"] < 3][:99] for key, value in dump.items() if key.startswith("val")}
    detector = fit_detector(dump, "mahalanobis", keep=np.float32(0.8))
    detector.save("detector.h5")
    assert load_detector("detector.h5").threshold == detector.threshold
