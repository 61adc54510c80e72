"""The types of a labelled image data set, and operations on its pixels."""

import hashlib
import json
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from openset_oracle.common.errors import InputError
from openset_oracle.datasets.preprocessing import Preprocessing

# Larger pixel arrays are memory-mapped.
_MAX_IN_MEMORY_BYTES = 2 << 30
_WRITE_BLOCK_BYTES = 1 << 24


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageDataset(ABC):
    """Labelled images, whose pixels are in an array or in files.

    Args:
        name: The built-in data set's name, or the directory's.
        labels: For each image, an index into `classes`.
        classes: The class names.
        ids: For each image, its row number or its relative path.
        origins: For each image, the split that the source puts it in: "train", "val" or "test".
        is_built_in: False for a directory or a labelled list.
        file_suffix: The suffix of a labelled list, which `name` lacks.
        preprocessing: How the images are decoded and resized.
        columns: The columns of the labels table, by name.
        implied_groups: For each image, the group that the layout implies, or "".
        groups: For each image, the group that `add_groups` resolved. A group stays in one split.
    """

    name: str
    labels: np.ndarray
    classes: tuple[str, ...]
    ids: np.ndarray
    origins: np.ndarray
    is_built_in: bool
    file_suffix: str = ""
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    implied_groups: np.ndarray | None = None
    groups: np.ndarray | None = None

    def get_groups(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the groups of `rows`, which are indices or a mask, or None if there are no groups."""
        return None if self.groups is None else self.groups[rows]

    @property
    def argument_text(self) -> str:
        """The DATASET argument that selects this data set, without its parent directories."""
        return self.name if self.is_built_in else f"./{self.name}{self.file_suffix}"

    @property
    @abstractmethod
    def digests(self) -> np.ndarray:
        """A hash of each image."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of all the images, labels and class names."""

    @abstractmethod
    def load_image(self, row: int) -> Image.Image:
        """Return the image at index `row`, in RGB."""

    def _compute_hash(self, shape: tuple[int, ...]) -> str:
        header = json.dumps([shape, self.classes]).encode()
        content = self.digests.tobytes() + self.labels.astype("<i8").tobytes()
        return hashlib.sha256(header + content).hexdigest()


@dataclass(frozen=True, eq=False, kw_only=True)
class ArrayDataset(ImageDataset):
    """Images of one size. `pixels` is uint8, with shape (images, side, side, channels)."""

    pixels: np.ndarray

    @cached_property
    def digests(self) -> np.ndarray:
        return np.array([hash_image(np.ascontiguousarray(image)) for image in self.pixels], "S16")

    @cached_property
    def fingerprint(self) -> str:
        return self._compute_hash(self.pixels.shape)

    def load_image(self, row: int) -> Image.Image:
        return Image.fromarray(self.pixels[row].squeeze()).convert("RGB")


def hash_image(content: bytes | np.ndarray) -> bytes:
    """Return a 16-byte digest of `content`: a file's bytes, or contiguous pixels."""
    return hashlib.sha256(content).digest()[:16]  # type: ignore[arg-type]


def convert_channels(pixels: np.ndarray, channel_count: int) -> np.ndarray:
    """Convert the images `pixels` to grayscale or to RGB, for a `channel_count` of 1 or 3."""
    if pixels.shape[3] <= channel_count:
        return np.broadcast_to(pixels, (*pixels.shape[:3], channel_count))
    return np.stack([np.asarray(Image.fromarray(image).convert("L")) for image in pixels])[..., None]


def allocate_pixels(shape: tuple[int, ...], scratch_directory: Path) -> np.ndarray:
    """Return a uint8 array of `shape`. A large one maps an unnamed file in `scratch_directory`."""
    byte_count = math.prod(shape)
    if byte_count <= _MAX_IN_MEMORY_BYTES:
        return np.empty(shape, np.uint8)
    try:
        with tempfile.TemporaryFile(dir=scratch_directory) as file:
            # Writing reserves the space. A full disk under a sparse mapped file would raise SIGBUS.
            for _ in range(0, byte_count, _WRITE_BLOCK_BYTES):
                file.write(bytes(_WRITE_BLOCK_BYTES))
            file.flush()
            return np.memmap(file, np.uint8, "r+", shape=shape)
    except OSError as error:
        raise InputError(
            f"{scratch_directory}: cannot allocate {byte_count / 1e9:.1f} GB for images ({error.strerror}). "
            "Lower --image-size."
        ) from error


def resize_image(image: Image.Image, side: int, preprocessing: Preprocessing) -> np.ndarray:
    """Return `image` as (side, side, channels): whole, or its central square if `preprocessing` crops."""
    if preprocessing.resize == "crop":
        image = ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC)
    return np.atleast_3d(np.asarray(image.resize((side, side), Image.Resampling.BICUBIC)))
