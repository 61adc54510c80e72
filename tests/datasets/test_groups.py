"""Groups of images stay in one split, and reach the store."""

import numpy as np
import pytest
from image_files import load_dataset, write_files

from openset_oracle.common.progress import SILENT
from openset_oracle.datasets.partitions import Partition, split_rows
from openset_oracle.featurestore import InputError, open_store
from openset_oracle.training import extract

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def write_patients(template, classes="abu", patient_count=5):
    write_files(
        template.format(label=label, patient=patient, frame=frame)
        for label in classes
        for patient in range(patient_count)
        for frame in range(3)
    )


def get_split_groups(images, balance=False):
    known = np.arange(2)
    rows = split_rows(images, Partition(balance=balance), known, known, SILENT)
    groups = {name: set(images.groups[indices]) for name, indices in rows.items()}
    assert sum(map(len, groups.values())) == len(set.union(*groups.values()))
    assert set(images.labels[rows["test"]]) == set(images.labels)
    return groups


@pytest.mark.parametrize(
    ("template", "group", "group_count"),
    [
        ("x/{label}/{label}{patient}/{frame}.png", None, 15),
        ("x/{label}/images/{label}{patient}/visit{frame}/1.png", None, 15),
        ("x/{label}/patient{patient}/{frame}.png", None, 5),
        ("x/{label}/patient{patient}/{frame}.png", ".*/", 15),
        ("x/{label}/{label}{patient}_{frame}.png", r"(\w\d+)_", 15),
    ],
)
@pytest.mark.parametrize("balance", [False, True])
def test_no_group_is_in_two_splits(template, group, group_count, balance):
    write_patients(template)
    images = load_dataset("x", group)
    assert len(set(images.groups)) == group_count
    get_split_groups(images, balance)


def test_class_with_one_group_is_tested_and_cannot_be_trained_on():
    write_patients("x/{label}/{label}{patient}/{frame}.png", "ab")
    write_patients("x/{label}/{label}{patient}/{frame}.png", "u", patient_count=1)
    images = load_dataset("x")
    assert "u0" in get_split_groups(images)["test"]
    with pytest.raises(InputError, match="--group none"):
        split_rows(images, Partition(), np.arange(3), np.arange(3), SILENT)


def test_group_in_two_split_directories_is_rejected():
    for split in ("train", "test"):
        write_patients(f"x/{split}/{{label}}/p{{patient}}/{{frame}}.png", patient_count=2)
    with pytest.raises(InputError, match="group p0 in both test and train"):
        load_dataset("x")
    assert load_dataset("x", "none").groups is None
    with pytest.raises(InputError, match="does not match"):
        load_dataset("x", "subject")


@pytest.mark.parametrize("group", [[], ["--group", "none"]])
def test_groups_reach_the_store(oracle, group):
    write_patients("x/{label}/{label}{patient}/{frame}.png")
    write_patients("more/{label}/{patient}/{frame}.png", "v", patient_count=2)
    write_files(["flat/1.png", "flat/2.png"])
    status, _, errors = oracle("train", "x", "--known", "a,b", "--epochs", 0, *group, "-o", "run.h5")
    assert status == 0, errors
    test_groups = open_store("run.h5").splits["test"].groups
    assert test_groups is None if group else len(set(test_groups)) == 3
    store = open_store(extract("run.h5", "more", "new.h5", unknown="flat"))
    assert len(set(store.splits["test"].groups)) == (11 if group else 5)
