"""Resolve a DATASET argument to a built-in data set, a directory or a labelled list."""

import os
from pathlib import Path

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.datasets.built_in import TORCHVISION_DATASETS, MissingCallback, load_built_in
from openset_oracle.datasets.directories import load_listing, open_listing
from openset_oracle.datasets.directory_layout import list_labelled_files
from openset_oracle.datasets.images import ArrayDataset, ImageDataset
from openset_oracle.datasets.label_tables import is_label_table, list_table_files
from openset_oracle.datasets.listing import Listing, check_classes
from openset_oracle.datasets.preprocessing import Preprocessing

BUILT_IN_DATASETS = ("digits", *TORCHVISION_DATASETS)


def normalize_dataset_name(dataset: str | os.PathLike[str]) -> str:
    """Return `dataset` as text. A path object is always a directory, so a built-in's name gets `./`."""
    is_ambiguous = not isinstance(dataset, str) and str(dataset) in BUILT_IN_DATASETS
    return f"./{dataset}" if is_ambiguous else os.fspath(dataset)


def list_images(
    dataset: str, data_dir: Path | None, reporter: ProgressReporter, require_classes: bool
) -> Listing:
    """List a directory or a labelled list and read no image. The parameters are as in `load_images`."""
    path = Path(dataset).expanduser()
    if dataset and path.is_dir():
        listing = list_labelled_files(path, data_dir, reporter, require_classes)
    elif path.is_file() and is_label_table(path):
        listing = list_table_files(path, data_dir)
    else:
        raise InputError(
            f"{dataset} is neither a directory nor a labelled list. "
            f"The built-in data sets are {', '.join(BUILT_IN_DATASETS)}."
        )
    check_classes(path, listing.files, require_classes)
    return listing


def open_dataset(
    dataset: str,
    data_dir: Path | None,
    reporter: ProgressReporter,
    require_classes: bool,
    trained: Preprocessing | None = None,
) -> ImageDataset:
    """Like `load_images`, but the images keep their sizes, and a directory's stay in their files."""
    if dataset in BUILT_IN_DATASETS:
        return load_images(dataset, data_dir, None, Path(), reporter)
    return open_listing(list_images(dataset, data_dir, reporter, require_classes), trained, reporter)


def load_images(
    dataset: str,
    data_dir: Path | None,
    side: int | None,
    scratch_directory: Path,
    reporter: ProgressReporter,
    require_classes: bool = True,
    selected_classes: str | None = None,
    on_missing: MissingCallback | None = None,
    trained: Preprocessing | None = None,
) -> ArrayDataset:
    """Decode a data set to square images of one size.

    Args:
        dataset: A built-in data set's name, a directory, or a labelled list.
        data_dir: Where built-in data sets are stored, if not in the user's cache, or a list's images.
        side: The side in pixels. By default it follows from the images.
        scratch_directory: Where a pixel array that is too large for memory is mapped.
        reporter: Receives progress and diagnostics.
        require_classes: Whether a directory must have two class directories or more.
        selected_classes: The classes of a directory to read, if not all.
        on_missing: Called in place of a download. The result is then a placeholder, valid only for planning.
        trained: The preprocessing of the model that the images are for. None decides it from these images.
    """
    if dataset not in BUILT_IN_DATASETS:
        listing = list_images(dataset, data_dir, reporter, require_classes)
        return load_listing(listing, side, trained, scratch_directory, reporter, selected_classes)
    if Path(dataset).is_dir():
        template = "Using the built-in {dataset}. For the directory of that name, write ./{dataset}"
        reporter.emit(Diagnostic("directory-shadowed", template, dataset=dataset))
    return load_built_in(dataset, data_dir, side, scratch_directory, reporter, on_missing)
