"""Summarize the content and the provenance of a store or a detector file."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from openset_oracle.common.errors import prefix_errors
from openset_oracle.featurestore.detector_file import (
    DETECTOR_FORMAT_VERSION,
    is_detector_file,
    read_detector_file,
)
from openset_oracle.featurestore.encoder_source import TEXT_COLUMN_KEY, get_encoder_id
from openset_oracle.featurestore.integrity import compute_content_fingerprint
from openset_oracle.featurestore.reader import Source, open_store
from openset_oracle.featurestore.schema import TEXTS_ARRAY, Split


def inspect(source: Source, *, verify: bool = False) -> dict[str, Any]:
    """Return a JSON-serializable summary of a store, a plain dump or a detector file.

    Args:
        source: A store or a plain dump, in any form that `open_store` accepts, or the path of a
            detector file, which is always verified.
        verify: Whether to read the large arrays, check them for corruption, NaN and infinity, and compute
            the content fingerprint.
    """
    if isinstance(source, str | os.PathLike) and is_detector_file(Path(source).expanduser()):
        return _summarize_detector(os.fspath(source))
    store = open_store(source)
    content_fingerprint = compute_content_fingerprint(store) if verify else None

    def get_class_names(indexes: np.ndarray | None) -> list[str] | None:
        return None if indexes is None else store.class_names(indexes)

    known_mask = None if store.known is None else np.isin(np.arange(len(store.classes)), store.known)
    return {
        "store": store.name,
        "format_version": store.format_version,
        "verified": verify,
        "sealed": verify and store.check_seal(),
        "content_fingerprint": content_fingerprint,
        "classes": list(store.classes),
        "known": get_class_names(store.known),
        "unknown": None if known_mask is None else get_class_names(np.flatnonzero(~known_mask)),
        "trained_classes": get_class_names(store.trained_classes),
        "trained_rows": None if store.trained_ids is None else len(store.trained_ids),
        "head": list(store.head.weight.shape) if store.head else None,
        "splits": {name: _summarize_split(split, known_mask) for name, split in store.splits.items()},
        "provenance": dict(store.provenance),
    }


def _summarize_split(split: Split, known_mask: np.ndarray | None) -> dict[str, Any]:
    return {
        "rows": len(split),
        "known_rows": None if known_mask is None else int(known_mask[split.labels].sum()),
        "groups": None if split.groups is None else len(np.unique(split.groups)),
        "arrays": {
            name: {"shape": list(array.shape), "dtype": "text" if name == TEXTS_ARRAY else array.dtype.name}
            for name, array in split.arrays.items()
        },
    }


def _summarize_detector(name: str) -> dict[str, Any]:
    with prefix_errors(name):
        metadata, arrays = read_detector_file(Path(name).expanduser())
    encoder, schema = metadata["encoder"], metadata["schema"]
    is_named = "pretrained" in encoder["provenance"] and "model" not in encoder["provenance"]
    takes_texts = TEXT_COLUMN_KEY in encoder["provenance"]
    keys = ("version", "detector", "settings", "choice", "tuned_on", "keep", "per_class", "notes")
    return {
        "detector_file": name,
        "format_version": DETECTOR_FORMAT_VERSION,
        **{key: metadata[key] for key in keys},
        "calibration_rows": len(arrays[metadata["calibration"]["scores"]["array"]]),
        "known": list(filter(None, metadata["classifier"]["names"])),
        "width": schema["width"],
        "columns": schema["column_names"],
        "encoder": get_encoder_id(encoder["provenance"]),
        "takes_images": (is_named and not takes_texts) or encoder["weights"] is not None,
        "takes_texts": takes_texts,
        "arrays": {
            key: {"shape": list(array.shape), "dtype": array.dtype.name} for key, array in arrays.items()
        },
    }
