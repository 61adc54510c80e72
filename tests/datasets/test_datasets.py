"""Images, directories, class splits and partitions."""

import hashlib
import pickle
import shutil
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import scipy.io
import torchvision.datasets
from helpers import requires_fashion_mnist
from numpy.testing import assert_array_equal
from PIL import Image

from openset_oracle.common.progress import SILENT, ProgressReporter
from openset_oracle.datasets.class_splits import select_known_classes
from openset_oracle.datasets.images import ArrayDataset
from openset_oracle.datasets.partitions import Partition, split_rows
from openset_oracle.datasets.sources import load_images
from openset_oracle.featurestore import InputError


@pytest.fixture(autouse=True)
def block_downloads(monkeypatch):
    def raise_offline(*_, **__):
        raise URLError("offline")

    monkeypatch.setattr("urllib.request.urlopen", raise_offline)


def load_dataset(dataset, data_dir=None, side=None, reporter=SILENT):
    return load_images(str(dataset), data_dir, side, Path(), reporter)


def write_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(str(path).encode())).integers(0, 256, (12, 12, 3), "u1")
    (image or Image.fromarray(noise)).save(path, **options)


def test_a_directory_of_mixed_photographs(tmp_path):
    rotated = Image.new("L", (40, 40))
    rotated.paste(255, (0, 0, 20, 40))
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image(tmp_path / "a/1 wide.JPG", Image.new("RGB", (300, 100), (200, 0, 0)))
    write_image(tmp_path / "a/2.png", Image.new("RGBA", (9, 30), (0, 0, 0, 0)))
    write_image(tmp_path / "a/3.png", Image.fromarray(np.full((20, 20), 200 * 257, "u2")))
    write_image(tmp_path / "b/4.jpg", Image.new("CMYK", (20, 20), (255, 0, 255, 0)))
    write_image(tmp_path / "b/5.gif", Image.new("RGB", (20, 20), (0, 0, 255)))
    write_image(tmp_path / "b/deeper/6.jpg", rotated, exif=exif)
    for extra_path in ("README.txt", "a/Thumbs.db", "a/._1.jpg", ".git/x.png", "__MACOSX/a/1.png"):
        (tmp_path / extra_path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / extra_path).write_text("no image")
    notes = []
    images = load_dataset(tmp_path, side=16, reporter=ProgressReporter(note=notes.append))
    assert (images.classes, images.labels.tolist(), images.ids[5]) == (
        ("a", "b"),
        [0, 0, 0, 1, 1, 1],
        "b/deeper/6.jpg",
    )
    expected = [(200, 0, 0), (255, 255, 255), (200, 200, 200), (0, 255, 0), (0, 0, 255), (255, 255, 255)]
    assert np.abs(images.pixels[:, 1, 14].astype(int) - expected).max() <= 3
    assert images.pixels[5, 14, 1, 0] <= 3
    assert notes == ["Skipped 2 paths with no image of a class: README.txt, a/Thumbs.db."]


def test_grayscale_images_get_one_channel_and_a_large_set_stays_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("openset_oracle.datasets.images._MAX_IN_MEMORY_BYTES", 10)
    for name, level in [("train/1.png", 10), ("boat/1.png", 20)]:
        write_image(tmp_path / name, Image.new("RGB", (9, 9), (level,) * 3))
    images = load_images(str(tmp_path), None, None, tmp_path, SILENT)
    assert isinstance(images.pixels, np.memmap)
    assert (images.classes, images.pixels.shape) == (("boat", "train"), (2, 9, 9, 1))
    assert images.pixels[:, 0, 0, 0].tolist() == [20, 10]


def test_a_corrupt_image_is_named(tmp_path):
    write_image(tmp_path / "a/1.png")
    with pytest.raises(InputError, match="at least 2 class directories"):
        load_dataset(tmp_path)
    write_image(tmp_path / "b/cut.png")
    (tmp_path / "b/cut.png").write_bytes((tmp_path / "b/cut.png").read_bytes()[:200])
    with pytest.raises(InputError, match=r"b/cut\.png cannot be read"):
        load_dataset(tmp_path)


def test_a_test_directory_stays_test_and_copies_are_not_trained_on(tmp_path):
    for directory, classes in [("Train", "ab"), ("test_set", "abc")]:
        for name in classes:
            for index in range(8):
                write_image(tmp_path / directory / name / f"{index}.png")
    for index in range(8):
        shutil.copy(tmp_path / f"test_set/a/{index}.png", tmp_path / f"Train/a/copy{index}.png")
    images = load_dataset(tmp_path)
    known = select_known_classes(None, images)
    ids = {
        name: images.ids[rows] for name, rows in split_rows(images, Partition(), known, known, SILENT).items()
    }
    assert known.tolist() == [0, 1]
    assert [name.startswith("test_set/") for name in ids["test"]] == [True] * 24
    assert len(ids["val"]) == 6
    assert not any("copy" in name for name in ids["train"])


@pytest.mark.parametrize(
    ("directories", "cause"),
    [
        ("cat/train cat/test dog/train", "a split inside a class"),
        ("train/cat train/dog test/Cat", "both 'cat' and 'Cat'"),
        ("cat dog Cat", "both 'Cat' and 'cat'"),
        ("hot_dog hot-dog cat", "ambiguous"),
        ("train/cat train/dog extra/cat", "extra beside its train directory"),
        ("train/cat train/dog test/fox", "no test images of the known classes"),
        ("cat dog", "Select the known classes"),
    ],
)
def test_an_ambiguous_layout_is_rejected(directories, cause, tmp_path):
    for directory in directories.split():
        write_image(tmp_path / directory / "1.png")

    def load_and_partition():
        images = load_dataset(tmp_path)
        partition_rows(images, select_known_classes(None, images).tolist())

    with pytest.raises(InputError, match=cause):
        load_and_partition()


def test_ten_bits_in_sixteen_use_the_whole_range(tmp_path):
    for name, level in [("a/1.tif", 1023), ("b/1.pgm", 512)]:
        write_image(tmp_path / name, Image.fromarray(np.full((8, 8), level, "u2")))
    assert load_dataset(tmp_path).pixels[:, 0, 0, 0].tolist() == [255, 128]


@requires_fashion_mnist
def test_fashion_mnist_from_its_published_files():
    images = load_dataset("fashion-mnist", Path("/usr/share/datasets"))
    assert (images.pixels.shape, images.classes[images.labels[0]]) == ((70_000, 28, 28, 1), "Ankle boot")
    assert (images.origins == "test").sum() == 10_000
    with pytest.raises(InputError, match="another data set"):
        load_dataset("mnist", Path("/usr/share/datasets/fashion-mnist"))


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn"])
def test_color_data_sets_in_their_published_layouts(name, tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), "u1")
    dataset_class = getattr(torchvision.datasets, name.upper())

    def compute_md5(path):
        return hashlib.md5(path.read_bytes()).hexdigest()

    if name == "svhn":
        scipy.io.savemat(tmp_path / "x.mat", {"X": pixels.transpose(1, 2, 3, 0), "y": [[1], [10]]})
        monkeypatch.setattr(
            dataset_class,
            "split_list",
            dict.fromkeys(["train", "test"], ("", "x.mat", compute_md5(tmp_path / "x.mat"))),
        )
    else:
        batch = {
            "data": pixels.transpose(0, 3, 1, 2).reshape(2, -1),
            "labels": [1, 0],
            dataset_class.meta["key"]: ["0", "1"],
        }
        path = tmp_path / dataset_class.base_folder / "batch"
        path.parent.mkdir()
        path.write_bytes(pickle.dumps(batch))
        monkeypatch.setattr(
            dataset_class, "meta", dataset_class.meta | {"filename": "batch", "md5": compute_md5(path)}
        )
        for attribute in ("train_list", "test_list"):
            monkeypatch.setattr(dataset_class, attribute, [["batch", compute_md5(path)]])
    images = load_dataset(name, tmp_path)
    assert_array_equal(images.pixels, np.r_[pixels, pixels])
    assert [images.classes[label] for label in images.labels] == ["1", "0", "1", "0"]
    assert images.origins.tolist() == ["train", "train", "test", "test"]
    assert load_dataset(name, tmp_path, side=16).pixels.shape == (4, 16, 16, 3)


@pytest.mark.parametrize("name", ["mnist", "cifar10", "svhn"])
def test_a_failed_download_names_the_fix(name, tmp_path):
    with pytest.raises(InputError, match=f"{name} could not be found or downloaded.*--data-dir"):
        load_dataset(name, tmp_path)


def make_dataset(classes=10, rows_per_class=60, name="cifar10"):
    rows = np.arange(classes * rows_per_class)
    pixels = rows.astype("<u4").view("u1").reshape(-1, 2, 2, 1)
    origins = np.where(rows < len(rows) * 5 // 6, "train", "test")
    return ArrayDataset(
        name=name,
        pixels=pixels,
        labels=rows % classes,
        classes=tuple(map(str, range(classes))),
        ids=rows,
        origins=origins,
        is_built_in=True,
    )


def partition_rows(images, known, trained=None, **options):
    rows = split_rows(images, Partition(**options), np.array(known), np.array(trained or known), SILENT)
    assert len(set(np.concatenate(list(rows.values())))) == sum(map(len, rows.values()))
    return rows


def test_every_class_is_split_60_20_20_whatever_is_known():
    images = make_dataset()
    rows, other = partition_rows(images, [0, 1]), partition_rows(images, [2, 3], trained=list(range(10)))
    counts = {name: np.bincount(images.labels[rows[name]]).tolist() for name in rows}
    assert counts == {"train": [36, 36], "val": [12] * 10, "test": [12] * 10}
    assert_array_equal(np.r_[rows["val"], rows["test"]], np.r_[other["val"], other["test"]])
    assert set(rows["train"]) < set(other["train"])
    assert set(partition_rows(images, [0, 1], seed=1)["test"]) != set(rows["test"])


def test_the_official_partition_keeps_the_test_images():
    rows = partition_rows(make_dataset(), [0, 1], kind="official")
    assert_array_equal(rows["test"], np.arange(500, 600))
    assert (len(rows["train"]), len(rows["val"])) == (90, 50)


def test_balance_equalizes_known_and_unknown_rows():
    images, known = make_dataset(), [0, 1, 2, 3, 4, 5]
    nominal, oracle = (
        partition_rows(images, known, trained, balance=True) for trained in (known, list(range(10)))
    )
    for name in ("val", "test"):
        assert np.bincount(images.labels[nominal[name]] > 5).tolist() == [72, 72]
        assert_array_equal(nominal[name], oracle[name])
    assert len(oracle["train"]) == 360 - 48
    assert len(partition_rows(images, list(range(8)), balance=True)["test"]) == 120 + 36
    with pytest.raises(InputError, match="Omit --balance"):
        partition_rows(images, list(range(8)), list(range(10)), balance=True)


def test_class_splits_by_name():
    assert (
        select_known_classes("neal:0", make_dataset()).tolist()
        == select_known_classes(None, make_dataset()).tolist()
        == [0, 1, 2, 4, 5, 9]
    )
    assert select_known_classes("arpl:2", make_dataset()).tolist() == [1, 3, 4, 5, 7, 9]
    assert select_known_classes("arpl:2", make_dataset(name="mnist")).tolist() == [2, 3, 4, 5, 6, 8]
    draws = [select_known_classes(f"random:{seed}", make_dataset(100)).tolist() for seed in (7, 7, 8)]
    assert draws[0] == draws[1] != draws[2]
    assert len(set(draws[0])) == 80
    for selection, images, cause in [
        ("neal:5", make_dataset(), "0 to 4"),
        ("neal", make_dataset(), "such as neal:0"),
        ("neal:0", make_dataset(100), "ten classes"),
        ("arpl:0", make_dataset(name="digits"), "mnist, svhn, cifar10"),
    ]:
        with pytest.raises(InputError, match=cause):
            select_known_classes(selection, images)
