"""A dry run downloads nothing, reports missing data sets and still validates the study."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torchvision.datasets
from helpers import requires_fashion_mnist
from inline_runner import NoOpRunner

from openset_oracle.common.progress import SILENT
from openset_oracle.datasets import built_in, sources
from openset_oracle.studies import sweep

EXPOSURE_COMMAND = "exposure cifar10 --targets cat --outliers cifar100:bus,wolf,whale"


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path, in_empty_directory):
    """An empty download cache. Any download fails the test."""
    for name in ("MNIST", "CIFAR10", "SVHN"):  # The other data sets are subclasses of these.
        monkeypatch.setattr(
            getattr(torchvision.datasets, name), "download", lambda _: pytest.fail("a download was started")
        )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/openset-oracle"


@pytest.mark.parametrize(
    ("command", "cell_count", "missing_names"),
    [
        ("sweep table2", 15, ["cifar100"]),
        ("sweep small-mnist --dataset svhn --dataset digits --draws 1", None, ["svhn"]),
        (f"{EXPOSURE_COMMAND} --seeds 3", 15, ["cifar10", "cifar100"]),
    ],
)
def test_dry_run_lists_cells_and_missing_datasets(
    command, cell_count, missing_names, oracle, cache_directory
):
    status, output, errors = oracle(*command.split(), "-o", "out", "--dry-run")
    assert status == 0, errors
    assert cell_count in (None, len(output.splitlines()))
    assert [line for line in errors.splitlines() if "download" in line.lower()] == [
        f"Missing data set: {name}. It would be downloaded to {cache_directory}." for name in missing_names
    ]
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("sweep table2 --set learning_rat=1", "learning_rat"),
        ("sweep table3 --dataset cifar100", "splits are for"),
        (f"{EXPOSURE_COMMAND},unicorn", "there is no class 'unicorn'"),
        ("exposure cifar10 --targets cat --outliers cifar10:cat,dog,frog", "both known and an outlier"),
    ],
)
def test_dry_run_validates_the_study_without_data(command, expected, oracle):
    status, _, errors = oracle(*command.split(), "-o", "out", "--dry-run")
    assert status == 1
    assert expected in errors


@pytest.mark.parametrize(
    ("name", "class_count", "train_count", "test_count"),
    [
        ("mnist", 10, 60_000, 10_000),
        ("fashion-mnist", 10, 60_000, 10_000),
        ("cifar10", 10, 50_000, 10_000),
        ("cifar100", 100, 50_000, 10_000),
        ("svhn", 10, 73_257, 26_032),
    ],
)
def test_placeholder_has_the_published_size(name, class_count, train_count, test_count):
    placeholder = built_in._make_placeholder(name)
    assert len(set(placeholder.classes)) == class_count
    assert [(placeholder.origins == split).sum() for split in ("train", "test")] == [train_count, test_count]


@requires_fashion_mnist
def test_placeholder_matches_the_real_dataset():
    actual = sources.load_images("fashion-mnist", None, None, Path(), SILENT)
    placeholder = built_in._make_placeholder("fashion-mnist")
    assert placeholder.classes == actual.classes
    assert np.bincount(placeholder.labels).tolist() == np.bincount(actual.labels).tolist()


@requires_fashion_mnist
def test_dry_run_reports_a_dataset_deleted_after_planning(monkeypatch, cache_directory):
    shutil.copytree("/usr/share/datasets/fashion-mnist", "system/fashion-mnist")
    monkeypatch.setattr(built_in, "_SYSTEM_DATA_DIRECTORY", Path("system"))
    Path("study.toml").write_text('datasets = "fashion-mnist"\nknown = "neal:0"\ndetectors = "max-logit"')
    sweep("study.toml", "out", on=NoOpRunner())
    assert sweep("study.toml", "out", dry_run=True).missing_datasets == {}
    shutil.rmtree("system")
    assert sweep("study.toml", "out", dry_run=True).missing_datasets == {"fashion-mnist": cache_directory}
