"""Training with auxiliary outliers, and the leaks that they could cause."""

import json
import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import write_images
from numpy.testing import assert_array_equal

from openset_oracle.common.progress import SILENT, ProgressReporter
from openset_oracle.datasets.loader import DatasetLoader
from openset_oracle.featurestore import InputError, open_store
from openset_oracle.scoring import score, summarise
from openset_oracle.training import load_model, train
from openset_oracle.training.planning import make_plan

SMALL_SETTINGS = {"width": 0.25, "batch_size": 50, "precision": "float32", "flip": False}

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def train_with_outliers(path="run.h5", dataset="digits", epochs=1, **options):
    options = {"known": "0", "objective": "hsc", "outliers": "digits:7,8,9"} | options
    return open_store(train(dataset, path, epochs=epochs, settings=SMALL_SETTINGS, **options))


def create_plan(outliers="digits:7,8,9", dataset="digits", reporter=SILENT, **options):
    options = {"known": "0", "all_classes": False, "seed": 0, "objective": "hsc", "settings": {}} | options
    return make_plan(dataset, DatasetLoader(None, Path(), reporter), reporter, outliers=outliers, **options)


@pytest.mark.parametrize(
    ("objective", "known", "detector"),
    [("compact", "3", "centre"), ("hsc", "3", "norm"), ("oe", "1,2,3", "max-softmax")],
)
def test_objective_converges_and_adds_its_detector(objective, known, detector):
    known_names = known.split(",")
    store = train_with_outliers(
        epochs=60 // len(known_names), objective=objective, known=known, outliers="digits:6,7,8,9"
    )
    aurocs = {result.detector: result.auroc for result in score(store, bootstrap=0).results}
    assert min(aurocs[name] for name in (detector, "mahalanobis", "oracle-binary")) > 0.85
    assert store.provenance["curve"]["loss"][-1] < 0.6 * store.provenance["curve"]["loss"][0]
    assert store.logit_count == (3 if objective == "oe" else 0)
    assert store.class_names(store.trained_classes) == known_names
    assert (load_model("run.safetensors").config.network == "alexnet") == (objective == "compact")


def test_outlier_classes_are_excluded_from_the_unknowns(oracle):
    command = "train digits --known 0 --objective hsc --outliers digits:9,7 --epochs 1 --outlier-samples 25"
    status, _, errors = oracle(*command.split(), "-o", "first.h5")
    assert status == 0
    assert "outlier classes: 7, 9." in errors
    store = open_store("first.h5")
    assert all(set(store.splits[name].labels) == {*range(7), 8} for name in ("val", "test"))
    assert store.provenance["outlier_images"] == 25

    assert oracle(*shlex.split(store.provenance["command"])[1:])[0] == 0
    assert_array_equal(open_store("run.h5").read("test"), store.read("test"))

    oracle_store = open_store(train("digits", "all.h5", all_classes=True, epochs=1))
    [analysis] = score(store, "oracle-linear", oracle_rep=oracle_store, bootstrap=0).analyses
    assert [len(result.scores) for result in analysis.results] == [len(store.splits["test"])] * 2
    assert any("outlier" in note and "7, 9" in note for note in analysis.notes)


def test_outliers_are_converted_to_the_size_and_channels_of_the_known_images():
    write_images("color", {"red": (200, 0, 0), "blue": (0, 0, 200)}, 5, side=20)
    write_images("a:b", {"dark": 40}, 5, side=5, mode="L")
    assert create_plan("color").outliers.images.pixels.shape == (10, 8, 8, 1)
    assert create_plan("a:b:dark", "color", known="red").outliers.images.pixels.shape == (5, 20, 20, 3)
    assert create_plan("a:b/dark").outliers.names == ["dark"]
    store = train_with_outliers(dataset="color", known="red", outliers="digits")
    assert store.provenance["outlier_images"] == 1797
    store = train_with_outliers("absolute.h5", outliers=Path("color").resolve())
    assert str(Path.cwd()) not in json.dumps(store.provenance)


def test_leak_is_detected_by_class_name_and_by_images():
    write_images("data", {"cat": 50, "Pickup Truck": 100, "dog": 150, "fox": 200}, 10)
    write_images("extra", {"pickup_truck": 90, "cat": 60, "tree": 10}, 10)
    shutil.copytree("data/dog", "extra/hounds")
    shutil.copy("data/fox/0.png", "extra/tree/stray.png")
    notes = []
    plan = create_plan("extra", "data", ProgressReporter(note=notes.append), known="cat")
    assert plan.outliers.names == ["hounds", "pickup_truck", "tree"]
    assert len(plan.outliers.rows) == 30
    assert set(plan.get_class_names(plan.images.labels[plan.rows["test"]])) == {"cat", "fox"}
    duplicate_note, known_note, excluded_note = notes
    assert "1 outlier " in duplicate_note
    assert "known: cat." in known_note
    assert "outlier classes: Pickup Truck, dog." in excluded_note


def test_outliers_of_a_run_cannot_be_added_as_unknowns(oracle):
    write_images("extra", {"tree": 10, "sky": 200}, 10)
    train_with_outliers(outliers="extra:tree")
    status, _, errors = oracle("extract", "run.h5", "extra", "-o", "extended.h5")
    assert status == 0
    assert "outlier classes of the run: tree" in errors
    assert score("extended.h5", "norm").analyses[0].unknown == [*"123456789", "extra/sky"]
    shutil.copytree("extra/tree", "renamed")
    assert "with renamed as outliers" in oracle("extract", "run.h5", "renamed", "-o", "rejected.h5")[2]
    train_with_outliers("other.h5", known="1")
    shutil.copy("other.safetensors", "run.safetensors")
    assert "from another run" in oracle("extract", "run.h5", "extra/sky", "-o", "rejected.h5")[2]


def test_outlier_samples_are_balanced_and_shared_between_runs():
    three_classes = create_plan(outlier_samples=60).outliers
    two_classes = create_plan(outlier_samples=60, exposed=["7", "9"]).outliers
    assert Counter(three_classes.targets.tolist()) == {0: 20, 1: 20, 2: 20}
    assert Counter(two_classes.targets.tolist()) == {0: 30, 1: 30}
    assert set(three_classes.rows[three_classes.targets != 1]) < set(two_classes.rows)
    assert_array_equal(three_classes.excluded_classes, two_classes.excluded_classes)
    assert set(create_plan(outlier_samples=60, seed=1).outliers.rows) != set(three_classes.rows)


def test_outlier_classes_do_not_affect_initial_weights_or_generator_state():
    initial_states = []
    for exposed in (None, ["7", "9"]):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model = create_plan(objective="compact", exposed=exposed, settings=SMALL_SETTINGS).create_model()
            initial_states.append((model.encoder[0].weight.sum().item(), torch.rand(1).item()))
    assert initial_states[0] == initial_states[1]


def test_stores_with_different_outliers_are_not_pooled():
    write_images("extra", {"tree": 10, "sky": 200}, 5)
    stores = [
        train_with_outliers(f"{name}{seed}.h5", outliers=f"extra:{name}", seed=seed)
        for seed, name in enumerate(["tree", "sky"])
    ]
    columns = {total.objective for total in summarise(score(stores, "norm", bootstrap=0)).totals}
    assert columns == {"hsc outliers=./extra:tree", "hsc outliers=./extra:sky"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outliers": None}, "trains with outliers"),
        ({"objective": "softmax"}, "takes no outliers"),
        ({"objective": "compact", "outliers": "digits:7"}, "collapse.*hsc"),
        ({"objective": "compact", "outlier_samples": 1}, "collapse"),
        ({"objective": "oe"}, "two known classes"),
        ({"outliers": "digits:0,7"}, "both known and an outlier: 0"),
        ({"outliers": "digits"}, "every unknown class"),
        ({"outliers": "digits:wolf"}, "'wolf'"),
        ({"outliers": "digits:"}, "empty"),
        ({"outliers": ""}, "neither a"),
        ({"outlier_samples": 0}, "1 or more"),
        ({"all_classes": True}, "oracle representation takes no outliers"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        create_plan(**options)
