"""Data sets from a listing of image files: decoded to one size, or left in their files."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.datasets.decoding import decode_image, has_high_bit_depth, open_image, process_files
from openset_oracle.datasets.images import (
    ArrayDataset,
    ImageDataset,
    allocate_pixels,
    hash_image,
    resize_image,
)
from openset_oracle.datasets.listing import Listing
from openset_oracle.datasets.preprocessing import MAX_WHITE_LEVEL, Preprocessing, resolve_preprocessing
from openset_oracle.featurestore.classes import resolve_classes

_DEFAULT_SIDE_RANGE = (8, 64)
_SIZE_SAMPLE_COUNT = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class FileDataset(ImageDataset):
    """Images that stay in their files. `ids` are paths relative to `root`."""

    root: Path
    file_digests: np.ndarray

    @property
    def digests(self) -> np.ndarray:
        return self.file_digests

    @cached_property
    def fingerprint(self) -> str:
        return f"files:{self._compute_hash(self.labels.shape)}"

    def load_image(self, row: int) -> Image.Image:
        return decode_image(self.root / self.ids[row], None, self.preprocessing)[0]

    def estimate_aspect_ratio(self) -> float:
        """Return the median ratio of the longer side to the shorter, in a sample of the images."""
        sizes = _sample_sizes([self.root / name for name in self.ids])
        return float(np.median(sizes.max(axis=1) / sizes.min(axis=1)))


def open_listing(listing: Listing, trained: Preprocessing | None, reporter: ProgressReporter) -> FileDataset:
    """Hash and verify the files of `listing`. The other parameters are those of `load_images`."""
    digests = np.zeros(len(listing.files), "S16")

    def verify_row(row: int, path: Path) -> int | None:
        with open_image(path) as image:
            needs_decoding = has_high_bit_depth(image)
            digests[row] = hash_image(path.read_bytes())
            image.verify()
        return decode_image(path, None, trained or Preprocessing())[1] if needs_decoding else None

    preprocessing = resolve_preprocessing(trained, process_files(listing.paths, verify_row, reporter))
    return FileDataset(
        root=listing.root, file_digests=digests, preprocessing=preprocessing, **_make_dataset_fields(listing)
    )


def load_listing(
    listing: Listing,
    side: int | None,
    trained: Preprocessing | None,
    scratch_directory: Path,
    reporter: ProgressReporter,
    selected_classes: str | None = None,
) -> ArrayDataset:
    """Decode the files of `listing`: to one channel if all are grayscale, and otherwise to three.

    The other parameters are those of `load_images`.
    """
    if selected_classes is not None:
        class_names = sorted({file.class_name for file in listing.files})
        selected_names = {class_names[index] for index in resolve_classes(selected_classes, class_names)}
        listing = replace(
            listing, files=[file for file in listing.files if file.class_name in selected_names]
        )
    paths = listing.paths
    side = side or int(np.clip(np.median(_sample_sizes(paths).max(axis=1)), *_DEFAULT_SIDE_RANGE))
    pixels = allocate_pixels((len(paths), side, side, 3), scratch_directory)
    initial = trained or Preprocessing()
    preprocessing = resolve_preprocessing(trained, _decode_into(pixels, paths, initial, reporter))
    if preprocessing.white_level not in (initial.white_level, MAX_WHITE_LEVEL):
        _decode_into(pixels, paths, preprocessing, reporter)
    if all((image == image[..., :1]).all() for image in pixels):
        rgb_pixels, pixels = pixels, allocate_pixels((len(paths), side, side, 1), scratch_directory)
        pixels[...] = rgb_pixels[..., :1]
    return ArrayDataset(pixels=pixels, preprocessing=preprocessing, **_make_dataset_fields(listing))


def _sample_sizes(paths: list[Path]) -> np.ndarray:
    """Return the width and height of a sample of the images."""
    sizes = []
    for path in paths[:: max(1, len(paths) // _SIZE_SAMPLE_COUNT)]:
        with suppress(InputError), open_image(path) as image:
            sizes.append(image.size)
    return np.array(sizes or [(1, 1)])


def _make_dataset_fields(listing: Listing) -> dict[str, Any]:
    files = listing.files
    classes, labels = np.unique([file.class_name for file in files], return_inverse=True)
    column_names = dict.fromkeys(name for file in files for name in file.cells)
    return {
        "name": listing.name,
        "file_suffix": listing.file_suffix,
        "labels": labels,
        "classes": tuple(map(str, classes)),
        "ids": np.array([file.path for file in files]),
        "origins": np.array([file.split for file in files]),
        "implied_groups": np.array([file.group for file in files]),
        "columns": {name: np.array([file.cells.get(name, "") for file in files]) for name in column_names},
        "is_built_in": False,
    }


def _decode_into(
    pixels: np.ndarray, paths: list[Path], preprocessing: Preprocessing, reporter: ProgressReporter
) -> int | None:
    """Fill `pixels` from `paths`, and return the largest value of the 16-bit images, if there are any."""
    side = pixels.shape[1]

    def decode_row(row: int, path: Path) -> int | None:
        image, max_value = decode_image(path, side, preprocessing)
        pixels[row] = resize_image(image, side, preprocessing)
        return max_value

    return process_files(paths, decode_row, reporter)
