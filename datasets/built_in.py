"""The built-in data sets: scikit-learn's digits, and five of torchvision's."""

import gzip
import hashlib
import os
import sys
import tempfile
import tomllib
import zlib
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import SILENT, ProgressReporter
from openset_oracle.datasets.images import ArrayDataset, allocate_pixels, resize_image


class _TorchvisionDataset(NamedTuple):
    class_name: str
    local_entry: str  # Every copy has this path. Testing for it is faster than importing torchvision.


TORCHVISION_DATASETS = {
    "mnist": _TorchvisionDataset("MNIST", "MNIST"),
    "fashion-mnist": _TorchvisionDataset("FashionMNIST", "FashionMNIST"),
    "cifar10": _TorchvisionDataset("CIFAR10", "cifar-10-batches-py"),
    "cifar100": _TorchvisionDataset("CIFAR100", "cifar-100-python"),
    "svhn": _TorchvisionDataset("SVHN", "train_32x32.mat"),
}
_DIGIT_NAMES = tuple("0123456789")
_IDX_FILE_NAMES = [
    f"{split}-{part}-ubyte" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")
]
# MNIST and Fashion-MNIST use the same file names, so the test labels tell them apart.
_FASHION_TEST_LABELS_MD5 = "15d484375f8d13e6eb1aabb0c3f46965"
_SYSTEM_DATA_DIRECTORY = Path("/usr/share/datasets")

# Receives the name of a data set that is not on disk, and its download directory.
type MissingCallback = Callable[[str, Path], None]


def load_built_in(
    name: str,
    data_dir: Path | None,
    side: int | None,
    scratch_directory: Path,
    reporter: ProgressReporter,
    on_missing: MissingCallback | None,
) -> ArrayDataset:
    """Load the built-in data set `name`. The parameters are those of `load_images`."""
    dataset = _load_original(name, data_dir, reporter, on_missing)
    if dataset is None:
        return _make_placeholder(name)
    image_count, original_side, _, channel_count = dataset.pixels.shape
    if side is None or side == original_side:
        return dataset
    pixels = allocate_pixels((image_count, side, side, channel_count), scratch_directory)
    for resized, original in zip(pixels, dataset.pixels, strict=True):
        resized[...] = resize_image(Image.fromarray(original.squeeze()), side, dataset.preprocessing)
    return replace(dataset, pixels=pixels)


def load_local_copy(name: str, data_dir: Path | None) -> ArrayDataset | None:
    """Return the built-in data set `name` from `data_dir` or the user's cache, or None if it is absent."""
    return _load_original(name, data_dir, SILENT, on_missing=lambda name, directory: None)


def _load_original(
    name: str, data_dir: Path | None, reporter: ProgressReporter, on_missing: MissingCallback | None
) -> ArrayDataset | None:
    return _load_digits() if name == "digits" else _load_torchvision(name, data_dir, reporter, on_missing)


def _make_dataset(
    name: str, pixels: np.ndarray, labels: np.ndarray, classes: tuple[str, ...], train_count: int
) -> ArrayDataset:
    ids = np.arange(len(labels))
    return ArrayDataset(
        name=name,
        pixels=np.ascontiguousarray(pixels.reshape(*pixels.shape[:3], -1)),
        labels=labels.astype(np.int64),
        classes=classes,
        ids=ids,
        origins=np.where(ids < train_count, "train", "test"),
        is_built_in=True,
    )


def _load_digits() -> ArrayDataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    return _make_dataset("digits", pixels, digits.target, _DIGIT_NAMES, len(pixels))


def _make_placeholder(name: str) -> ArrayDataset:
    """Return random 8 x 8 images with the classes and the per-class image counts of the data set `name`."""
    metadata = tomllib.loads(files("openset_oracle.data").joinpath("datasets.toml").read_text("utf-8"))[name]
    class_indices = np.arange(len(metadata["classes"]))
    train_labels = class_indices.repeat(metadata["train_counts"])
    labels = np.concatenate([train_labels, class_indices.repeat(metadata["test_counts"])])
    # The seed differs by data set, so that planning finds no duplicate images between two placeholders.
    generator = np.random.default_rng(list(name.encode()))
    pixels = generator.integers(0, 256, (len(labels), 8, 8, metadata["channel_count"]), np.uint8)
    return _make_dataset(name, pixels, labels, tuple(metadata["classes"]), len(train_labels))


def _load_torchvision(
    name: str, data_dir: Path | None, reporter: ProgressReporter, on_missing: MissingCallback | None
) -> ArrayDataset | None:
    root = data_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "openset-oracle"
    try:
        splits = _find_local_copy(name, [root, (data_dir or _SYSTEM_DATA_DIRECTORY) / name])
        if splits is None:
            if on_missing:
                on_missing(name, root)
                return None
            reporter.emit(
                Diagnostic("downloading", "Downloading {name} to {root}.", name=name, root=str(root))
            )
            splits = _open_torchvision_splits(name, root, download=True)
    except (RuntimeError, OSError, EOFError, zlib.error) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise InputError(
            f"{name} could not be found or downloaded in {root} ({cause}). Give --data-dir with a copy of it."
        ) from error

    pixels = np.concatenate([np.asarray(split.data) for split in splits])
    if name == "svhn":
        pixels, labels = pixels.transpose(0, 2, 3, 1), [split.labels for split in splits]
    else:
        labels = [np.asarray(split.targets) for split in splits]
    classes = _DIGIT_NAMES if name in ("mnist", "svhn") else tuple(splits[0].classes)
    return _make_dataset(name, pixels, np.concatenate(labels), classes, len(splits[0]))


def _open_torchvision_splits(name: str, root: Path, download: bool = False) -> list[Any]:
    """Return torchvision's train and test data sets."""
    import torchvision.datasets

    dataset_class = getattr(torchvision.datasets, TORCHVISION_DATASETS[name].class_name)
    keyword, values = ("split", ("train", "test")) if name == "svhn" else ("train", (True, False))
    with redirect_stdout(sys.stderr):
        return [dataset_class(root, download=download, **{keyword: value}) for value in values]


def _find_local_copy(name: str, directories: list[Path]) -> list[Any] | None:
    """Open the first copy in `directories`: in torchvision's layout, or as MNIST's four published files."""
    for directory in directories:
        if (directory / TORCHVISION_DATASETS[name].local_entry).exists():
            with suppress(RuntimeError):  # torchvision raises it for missing files.
                return _open_torchvision_splits(name, directory)
        archives = [directory / f"{file_name}.gz" for file_name in _IDX_FILE_NAMES]
        if name.endswith("mnist") and all(path.is_file() for path in archives):
            return _open_idx_archives(name, archives)
    return None


def _open_idx_archives(name: str, archives: list[Path]) -> list[Any]:
    contents = [gzip.decompress(path.read_bytes()) for path in archives]
    is_fashion = hashlib.md5(contents[-1], usedforsecurity=False).hexdigest() == _FASHION_TEST_LABELS_MD5
    if is_fashion != (name == "fashion-mnist"):
        raise InputError(f"{archives[0].parent} holds another data set under the file names of {name}.")
    with tempfile.TemporaryDirectory() as root:
        raw_directory = Path(root, TORCHVISION_DATASETS[name].local_entry, "raw")
        raw_directory.mkdir(parents=True)
        for file_name, content in zip(_IDX_FILE_NAMES, contents, strict=True):
            (raw_directory / file_name).write_bytes(content)
        return _open_torchvision_splits(name, Path(root))
