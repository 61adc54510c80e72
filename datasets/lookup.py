"""Find the images of a store's rows by their ids. A store records its data set's name, and no path."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path, PurePath
from typing import Any

from PIL import Image

from openset_oracle.common.errors import InputError
from openset_oracle.datasets.built_in import load_local_copy
from openset_oracle.datasets.decoding import decode_image
from openset_oracle.datasets.images import ArrayDataset
from openset_oracle.datasets.preprocessing import Preprocessing
from openset_oracle.datasets.sources import BUILT_IN_DATASETS


def read_preview(path: Path, side: int) -> Image.Image | None:
    """Return the image file `path` for display at `side` pixels, or None if it is missing or unreadable."""
    with suppress(InputError):
        image, max_value = decode_image(path, side, Preprocessing())
        # A 16-bit image that uses few of its bits would look black.
        return decode_image(path, side, Preprocessing(white_level=max_value))[0] if max_value else image
    return None


def find_images(
    ids: Sequence[str], provenance: Mapping[str, Any], directories: Sequence[Path], side: int
) -> list[Image.Image | None]:
    """Return the image of each of `ids`, or None where it is not found. Nothing is downloaded.

    Args:
        ids: The rows' ids, as text.
        provenance: The store's provenance, which names its data sets.
        directories: Each may be the data set's directory, or contain it.
        side: The size that the images will be displayed at.
    """
    load_dataset = cache(partial(_load_built_in, directories=directories))
    added_names = provenance.get("added_unknowns", [])
    images = []
    for row_id in ids:
        prefix, _, suffix = row_id.partition("/")
        name, image_id = (
            (prefix, suffix) if prefix in added_names else (provenance.get("dataset", ""), row_id)
        )
        images.append(_find_image(str(name), image_id, directories, side, load_dataset))
    return images


def _find_image(
    dataset_name: str,
    image_id: str,
    directories: Sequence[Path],
    side: int,
    load_dataset: Callable[[str], ArrayDataset | None],
) -> Image.Image | None:
    if dataset_name in BUILT_IN_DATASETS and image_id.isdecimal():
        dataset, row = load_dataset(dataset_name), int(image_id)
        return dataset.load_image(row) if dataset and row < len(dataset.ids) else None
    # Someone else's store must not bring a file from outside `directories` into a report.
    relative_paths = [PurePath(dataset_name, image_id), PurePath(image_id)]
    for directory in directories:
        for path in relative_paths:
            if not path.anchor and ".." not in path.parts and (image := read_preview(directory / path, side)):
                return image
    return None


def _load_built_in(name: str, directories: Sequence[Path]) -> ArrayDataset | None:
    for data_dir in (None, *directories):
        with suppress(InputError, ImportError):  # Its loader is in an extra.
            if dataset := load_local_copy(name, data_dir):
                return dataset
    return None
