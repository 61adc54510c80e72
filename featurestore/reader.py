"""Open a store, a plain dump or a dictionary of arrays as a `Store`."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.dumps import read_dump
from openset_oracle.featurestore.formats import open_dump
from openset_oracle.featurestore.formats.hdf5 import Hdf5Container
from openset_oracle.featurestore.formats.objects import MappingContainer
from openset_oracle.featurestore.schema import (
    DETECTOR_FORMAT,
    FORMAT,
    FORMAT_VERSION,
    SPLITS,
    Head,
    Split,
    Store,
)

Source = str | os.PathLike[str] | Mapping[str, ArrayLike] | Store
# The name of a store that has no file.
IN_MEMORY_STORE_NAME = "arrays"


def open_store(source: Source) -> Store:
    """Open a store without reading its large arrays.

    Args:
        source: The path of a store or a plain dump, a dictionary with the keys of a plain dump, or a
            `Store`, which is returned unchanged.
    """
    if isinstance(source, Store):
        return source
    if isinstance(source, Mapping):
        with prefix_errors(IN_MEMORY_STORE_NAME):
            return read_dump(MappingContainer(source), IN_MEMORY_STORE_NAME)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a store must be a path or a dictionary of arrays, not {type(source).__name__}.")
    name = os.fspath(source)
    with prefix_errors(name):
        container = open_dump(Path(name).expanduser())
        if isinstance(container, Hdf5Container) and str(container.get_attribute("format")) == FORMAT:
            return _read_store(container, name)
        if str(container.get_attribute("format")) == DETECTOR_FORMAT:
            raise InputError("it is a detector file, but a store is required. Use it with oracle predict.")
        return read_dump(container, name)


def read_format_name(path: Path) -> str | None:
    """Return the attribute `format` of the file `path`, or None if it cannot be opened as a dump."""
    with suppress(InputError):
        return str(open_dump(path).get_attribute("format"))
    return None


def parse_json_object(text: Any, name: str) -> dict[str, Any]:
    """Parse `text`, the part `name` of a file."""
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a JSON object, so the file is damaged.") from error


def read_format_version(container: Hdf5Container, noun: str, max_version: int) -> int:
    """Return the version of `container`, which messages call `noun`, unless it exceeds `max_version`."""
    version = container.get_attribute("format_version")
    if not isinstance(version, np.integer) or version < 1:
        raise InputError(f"format_version is missing or not a positive integer, so the {noun} is damaged.")
    if version > max_version:
        raise InputError(
            f"the {noun} has format version {version}, and this release reads up to {max_version}. "
            "Upgrade openset-oracle."
        )
    return int(version)


def open_checksummed_arrays(container: Hdf5Container) -> dict[str, Array]:
    """Return the arrays that the checksums of `container` list. Reading one verifies it."""
    checksums = parse_json_object(container.get_attribute("checksums"), "checksums")
    return {
        path: replace(container.get_array(path), checksum=checksum) for path, checksum in checksums.items()
    }


def _read_store(container: Hdf5Container, name: str) -> Store:
    format_version = read_format_version(container, "store", FORMAT_VERSION)
    logit_kind = container.get_attribute("logit_kind")
    if logit_kind not in ("softmax", "sigmoid"):
        raise InputError("logit_kind is neither softmax nor sigmoid, so the store is damaged.")
    arrays = open_checksummed_arrays(container)
    array_names = list(arrays)

    def pop_array(path: str) -> Array:
        if path not in arrays:
            raise InputError(f"the store has no {path}, so it is damaged.")
        return arrays.pop(path)

    def read_optional_vector(path: str) -> np.ndarray | None:
        return pop_array(path).read_vector() if path in arrays else None

    def read_split(split_name: str) -> Split:
        prefix = f"{split_name}/"
        labels = pop_array(f"{prefix}labels").read_vector()
        ids, groups = read_optional_vector(f"{prefix}ids"), read_optional_vector(f"{prefix}groups")
        lazy_arrays = {path.removeprefix(prefix): arrays[path] for path in arrays if path.startswith(prefix)}
        return Split(labels, lazy_arrays, ids, groups)

    def read_head(group_path: str) -> Head:
        weight = pop_array(f"{group_path}/weight").read_float32()
        return Head(weight, pop_array(f"{group_path}/bias").read_float32())

    def check_seal() -> bool:
        with prefix_errors(name):
            return container.check_seal(array_names)

    layer_names = sorted({path.split("/")[1] for path in arrays if path.startswith("layer_heads/")})
    return Store(
        name=name,
        classes=tuple(map(str, pop_array("classes").read_vector())),
        splits={split: read_split(split) for split in SPLITS if f"{split}/latents" in arrays},
        known=read_optional_vector("known"),
        head=read_head("head") if "head/weight" in arrays else None,
        layer_heads={layer: read_head(f"layer_heads/{layer}") for layer in layer_names},
        logit_classes=read_optional_vector("logit_classes"),
        one_vs_rest=logit_kind == "sigmoid",
        trained_classes=read_optional_vector("trained/classes"),
        trained_ids=read_optional_vector("trained/ids"),
        latent_columns=read_optional_vector("latent_columns"),
        provenance=parse_json_object("".join(pop_array("provenance").read_vector()), "provenance"),
        format_version=format_version,
        check_seal=check_seal,
    )
