"""Read and write the container of a detector file. docs/detector-format.md specifies it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.formats import open_dump
from openset_oracle.featurestore.formats.hdf5 import Hdf5Container
from openset_oracle.featurestore.reader import (
    open_checksummed_arrays,
    parse_json_object,
    read_format_name,
    read_format_version,
)
from openset_oracle.featurestore.schema import DETECTOR_FORMAT
from openset_oracle.featurestore.writer import stage_arrays

DETECTOR_FORMAT_VERSION = 1


def write_detector_file(
    path: Path, metadata: Mapping[str, Any], arrays: Mapping[str, np.ndarray], force: bool
) -> None:
    """Write the JSON object `metadata` and the named `arrays` to `path`, which `force` allows to exist."""
    values = {**arrays, "metadata": np.array([json.dumps(metadata)])}
    attributes = {"format": DETECTOR_FORMAT, "format_version": DETECTOR_FORMAT_VERSION}
    with stage_arrays(
        {name: Array.from_values(array) for name, array in values.items()}, attributes, path, force
    ):
        pass


def is_detector_file(path: Path) -> bool:
    """Return whether `path` is readable and declares itself a detector file."""
    return read_format_name(path) == DETECTOR_FORMAT


def read_detector_file(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the metadata and the arrays of `path`, after checking each against its checksum."""
    container = open_dump(path)
    if not isinstance(container, Hdf5Container) or str(container.get_attribute("format")) != DETECTOR_FORMAT:
        raise InputError("it is not a detector file. Write one with oracle fit.")
    read_format_version(container, "detector file", DETECTOR_FORMAT_VERSION)
    arrays = open_checksummed_arrays(container)
    container.check_seal(arrays)
    text = "".join(arrays.pop("metadata").read_vector()) if "metadata" in arrays else ""
    return parse_json_object(text, "metadata"), {name: array.read() for name, array in arrays.items()}
