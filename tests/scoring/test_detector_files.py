"""`oracle fit`, detector files, and the calibrated detector."""

import csv
import getpass
import io
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from detector_fixtures import (
    FIXTURE_DIRECTORY,
    FIXTURE_METHODS,
    SAVED_METHODS,
    create_fixture_dump,
    get_test_inputs,
)
from helpers import compute_scores, drop_keys, make_dump, make_trained_store, run_python
from numpy.testing import assert_allclose, assert_array_equal

from openset_oracle.featurestore import InputError, import_features, inspect, open_store, write_store
from openset_oracle.featurestore.schema import ERROR_ARRAY_NAMES
from openset_oracle.scoring import fit_detector, load_detector, predict, render
from openset_oracle.scoring.execution import create_job
from openset_oracle.scoring.serving import inputs
from openset_oracle.scoring.serving.reference import load_reference_store

pytestmark = pytest.mark.usefixtures("in_empty_directory")


@pytest.mark.parametrize("name", [*SAVED_METHODS, "auto", "knn:k=1/5", "lof:reference=val"])
def test_reloaded_detector_gives_the_scores_of_score_in_any_batch(name):
    dump = create_fixture_dump()
    fit_detector(dump, name).save("detector.h5")
    detector, rows = load_detector("detector.h5"), get_test_inputs(dump)
    if detector.predict(rows).calibration_rows < 120:  # `score` gets the val rows that were not held out.
        fit_mask = load_reference_store(dump, None, create_job([], 0, 0, 1, None)).partition.fit_mask
        dump |= {key: value[fit_mask] for key, value in dump.items() if key.startswith("val")}
    expected = compute_scores(dump, name)
    assert_array_equal(detector.compute_scores(rows), expected)
    if not any(item.endswith(("_ERROR", "_SCORES")) for item in detector.content.requires):
        assert_array_equal(detector.compute_scores(rows["latents"][7]), expected[7:8])
        assert_array_equal(detector.compute_scores(rows["latents"][50:82].astype("f8")), expected[50:82])


@pytest.mark.parametrize("name", FIXTURE_METHODS)
def test_file_of_format_1_opens_and_gives_its_recorded_predictions(name):
    file_stem = name.partition(":")[0]
    with np.load(FIXTURE_DIRECTORY / "expected.npz") as recorded:
        rows = {key: recorded[f"input_{key}"] for key in ("latents", *ERROR_ARRAY_NAMES)}
        prediction = load_detector(FIXTURE_DIRECTORY / f"{file_stem}.h5").predict(rows)
        assert_allclose(prediction.scores, recorded[f"{file_stem}_scores"], rtol=1e-4, atol=1e-4)
        assert_allclose(prediction.p_values, recorded[f"{file_stem}_p_values"], atol=0.02)


def test_commands_on_a_file_match_those_on_its_store(dump, oracle):
    np.savez("dump", **dump)
    np.save("new", dump["test_latents"])
    status, output, errors = oracle(
        "fit", Path("dump.npz").resolve(), "-d", "lof", "--keep", "0.9", "-o", "d.h5"
    )
    assert (status, output) == (0, ""), errors
    assert oracle("predict", "d.h5", "new.npy") == oracle(
        "predict", "dump.npz", "new.npy", "-d", "lof", "--keep", "0.9"
    )
    assert oracle("predict", "d.h5", "new.npy", "--keep", "0.8") == oracle(
        "predict", "dump.npz", "new.npy", "-d", "lof", "--keep", "0.8"
    )
    assert "90%, calibrated on 120 known val rows" in oracle("inspect", "d.h5")[1]
    assert "exists" in oracle("fit", "dump.npz", "-o", "d.h5")[2]
    assert "also an input" in oracle("fit", "dump.npz", "-o", "dump.npz", "--force")[2]
    assert "already fitted" in oracle("predict", "d.h5", "new.npy", "-d", "knn")[2]
    assert "it is a detector file" in oracle("score", "d.h5")[2]
    with pytest.raises(InputError, match="not a detector file"):
        load_detector("dump.npz")
    with h5py.File("d.h5") as file:
        metadata = file["metadata"][0].decode()
    assert str(Path.cwd()) not in metadata
    assert getpass.getuser() not in metadata


def test_file_holds_only_what_scoring_needs():
    dump = make_dump(rows=600, width=128)
    dump["train_latents"] = dump["train_latents"].astype("f2")
    fit_detector(dump, "knn+lof").save("both.h5")
    fit_detector(dump, "knn").save("knn.h5")
    assert Path("knn.h5").stat().st_size < 1.1 * dump["train_latents"].nbytes
    assert Path("both.h5").stat().st_size < 1.2 * dump["train_latents"].nbytes


def test_every_damaged_byte_is_rejected(dump):
    fit_detector(dump, "oracle-binary:trees=3").save("detector.h5")
    content = Path("detector.h5").read_bytes()
    for offset in [*np.random.default_rng(0).integers(len(content), size=150), len(content) - 2]:
        Path("damaged.h5").write_bytes(
            content[:offset] + bytes([content[offset] ^ 16]) + content[offset + 1 :]
        )
        with pytest.raises(InputError, match=r"damaged\.h5"):
            load_detector("damaged.h5")
    Path("damaged.h5").write_bytes(content[:-100])
    with pytest.raises(InputError, match=r"damaged\.h5"):
        load_detector("damaged.h5")
    with h5py.File("detector.h5", "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(InputError, match="Upgrade"):
        load_detector("detector.h5")


def test_input_of_another_width_columns_or_encoder_is_rejected(dump):
    store = make_trained_store(
        dump, provenance={"weights": "1"}, latent_columns=np.array(list("abcdefghijkl"))
    )
    fit_detector(store).save("detector.h5")
    detector, latents = load_detector("detector.h5"), dump["test_latents"]
    write_store(store, "same.h5")
    frame = pd.DataFrame(latents, columns=list("abcdefghijkl"))
    for rows in ("same.h5", frame[frame.columns[::-1]], dump, latents.tolist()):
        assert_array_equal(detector.compute_scores(rows), detector.compute_scores(latents))
    for rows, cause in [
        (latents[:, :5], "5 columns"),
        (np.full(12, np.nan), "must be finite"),
        (np.full((2, 12), 1e300), "must be finite"),
        (frame.rename(columns={"a": "z"}), "lacks the store's columns a"),
        (replace(store, provenance={"weights": "2"}), "another encoder"),
        ({"latents": latents, "oracle_encoder": np.array(["timm/resnet18"])}, "another encoder"),
        (make_dump(seed=1), "head of another model"),
        ({"latents": latents, "logits": latents[:, :3]}, "does not reproduce"),
    ]:
        with pytest.raises(InputError, match=cause):
            detector.compute_scores(rows)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30])
def test_logit_detector_rejects_an_invalid_value(value, dump):
    detector, latents = fit_detector(dump, "max-logit"), dump["test_latents"].copy()
    latents[150, 3] = value
    with pytest.raises(InputError, match="row 150"):
        detector.compute_scores(latents)


@pytest.mark.parametrize("dropped_prefixes", [(), ("head",)])
def test_keep_holds_for_each_predicted_class(dropped_prefixes):
    dump = drop_keys(make_dump(rows=1500, separation=4), *dropped_prefixes)
    for split in ("train", "val", "test"):
        latents, is_wide = dump[f"{split}_latents"], dump[f"{split}_labels"] == 0
        latents[is_wide] += np.random.default_rng(len(split)).normal(size=(is_wide.sum(), 12))
    rows = dump["test_latents"][dump["test_labels"] < 3]
    detector = fit_detector(dump, "mahalanobis", keep=0.9)
    detector.recalibrate(per_class=True).save("detector.h5")
    pooled, by_class = detector.predict(rows), predict("detector.h5", rows)
    assert pooled.is_unknown[pooled.nearest == "0"].mean() > 0.25
    for name in "012":
        assert by_class.is_unknown[by_class.nearest == name].mean() == pytest.approx(0.1, abs=0.03)
    assert_array_equal(by_class.is_unknown, by_class.p_values <= 0.1)
    assert_array_equal(
        by_class.is_unknown, by_class.scores > [by_class.class_thresholds[n] for n in by_class.nearest]
    )
    with pytest.raises(InputError, match="1,999 known val rows that are predicted as 0"):
        detector.recalibrate(0.9995, per_class=True)


def test_streamed_output_equals_that_of_one_block(dump, oracle, monkeypatch):
    fit_detector(dump, "energy").save("detector.h5")
    logits = dump["test_latents"] @ dump["head_weight"].T + dump["head_bias"]
    np.savez("a", latents=dump["test_latents"][:70], logits=logits[:70])
    np.savez("b", latents=dump["test_latents"][70:], logits=logits[70:])
    expected = predict("detector.h5", ["a.npz", "b.npz"])
    monkeypatch.setattr(inputs, "_MAX_ROWS_PER_BATCH", 32)
    outputs = {
        name: oracle("predict", "detector.h5", "a.npz", "b.npz", "--format", name)[1]
        for name in ("csv", "json", "table")
    }
    assert (outputs["csv"], outputs["json"]) == (render(expected, "csv"), render(expected, "json"))
    assert outputs["table"].split() == render(expected).split()
    assert [row["id"] for row in csv.DictReader(io.StringIO(outputs["csv"]))][69:71] == [
        "a.npz:69",
        "b.npz:0",
    ]
    assert len(json.loads(outputs["json"])["predictions"]) == 200


@pytest.mark.parametrize("name", ["knn+mahalanobis+iforest", "oracle-mlp"])
def test_concurrent_calls_give_the_serial_scores(name):
    dump = make_dump(known=40, rows=20, width=24)
    fit_detector(dump, name).save("detector.h5")
    detector, blocks = load_detector("detector.h5"), np.array_split(dump["test_latents"], 60)
    with ThreadPoolExecutor(8) as pool:
        scores = np.concatenate(list(pool.map(detector.compute_scores, blocks)))
    assert_array_equal(scores, load_detector("detector.h5", threads=1).compute_scores(dump["test_latents"]))


def test_oracle_is_trained_on_all_the_labelled_unknown_rows(dump):
    partition = load_reference_store(dump, None, create_job([], 0, 0, 1, None)).partition
    assert partition.fit_mask[dump["val_labels"] > 2].all()
    assert not (partition.fit_mask & partition.calibration_mask).any()
    groups = np.arange(200) // 4
    store = import_features(
        val={"X": dump["val_latents"], "y": dump["val_labels"], "groups": groups}, known="0..2"
    )
    partition = load_reference_store(store, None, create_job([], 0, 0, 1, None)).partition
    assert not set(groups[partition.fit_mask]) & set(groups[partition.calibration_mask])


def test_loading_imports_no_heavy_library(dump):
    fit_detector(dump).save("detector.h5")
    code = """
import sys, numpy
from openset_oracle.scoring import load_detector
load_detector("detector.h5").predict(numpy.ones(12))
print(*sys.modules)
"""
    assert not set(run_python(code).split()) & {"torch", "pyarrow", "pydantic", "sklearn", "scipy.linalg"}
    assert inspect("detector.h5")["known"] == inspect(open_store(dump))["known"]
