"""Read a plain dump: arrays named `train_latents`, `test_labels` and so on.

The key names are a documented contract, so no key is inferred here and `importing` is not imported.
`importing` uses this module's functions for the parts of a store that both build in the same way.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.classes import MISSING_TEXTS, index_classes
from openset_oracle.featurestore.formats.base import Container
from openset_oracle.featurestore.schema import ROW_ARRAY_NAMES, SPLITS, Head, Split, Store

_DUMP_KEYS = (
    *(f"{split}_{role}" for split in SPLITS for role in (*ROW_ARRAY_NAMES, "labels", "ids", "groups")),
    *("head_weight", "head_bias", "classes", "known", "logit_kind", "latent_columns"),
)


def read_dump(container: Container, name: str) -> Store:
    """Return the plain dump in `container` as a store called `name`. Latents and logits are not read."""
    available_keys = container.list_keys()
    arrays = {key: container.get_array(key) for key in _DUMP_KEYS if key in available_keys}
    split_names = [split for split in SPLITS if any(key.startswith(f"{split}_") for key in arrays)]
    _check_required_keys(available_keys, split_names)

    label_keys = [*(f"{split}_labels" for split in split_names), "known"]
    labels = {key: arrays[key].read_vector() for key in label_keys if key in arrays}
    classes, class_indexes = _encode_labels(
        {key: vector for key, vector in labels.items() if len(vector)}, _read_vector(arrays, "classes")
    )
    splits = {
        split: _read_split(arrays, split, class_indexes.get(f"{split}_labels", np.empty(0, np.int64)))
        for split in split_names
        if len(labels[f"{split}_labels"]) or arrays[f"{split}_latents"].shape[0]
    }
    known = class_indexes.get("known")
    if known is None and "train" in splits:
        known = np.unique(splits["train"].labels)
    if known is not None and len(set(known)) < len(known):
        raise InputError("known lists a class twice. List each known class once, in the order of the logits.")
    store = Store(
        name,
        classes,
        splits,
        known=None if known is None else np.sort(known),
        head=read_head(arrays["head_weight"], arrays.get("head_bias")) if "head_weight" in arrays else None,
        one_vs_rest=is_one_vs_rest(_read_vector(arrays, "logit_kind")),
        latent_columns=_read_vector(arrays, "latent_columns"),
    )
    if known is not None and len(known) == store.logit_count:
        return assign_logit_classes(store, known)
    return store


def assign_logit_classes(store: Store, logit_classes: np.ndarray) -> Store:
    """Return `store` with `logit_classes` as the classes of its logit columns, in order."""
    # A class with a logit column is a class that the model was trained on.
    return replace(store, logit_classes=logit_classes, trained_classes=np.sort(logit_classes))


def is_one_vs_rest(logit_kind: np.ndarray | None) -> bool:
    """Return whether the vector `logit_kind` is ["sigmoid"]. It must be that, ["softmax"] or None."""
    if logit_kind is None:
        return False
    if logit_kind.tolist() not in (["softmax"], ["sigmoid"]):
        raise InputError(f"logit_kind must be softmax or sigmoid, not '{format_list(logit_kind, 3)}'.")
    return logit_kind[0] == "sigmoid"


def read_head(weight: Array, bias: Array | None, transpose: bool = False) -> Head:
    """Read a linear head as float32.

    Args:
        weight: The weight matrix, of shape (classes, width).
        bias: The bias, or None for zeros.
        transpose: Whether `weight` has shape (width, classes) instead.
    """
    weight_values = weight.read_float32()
    if transpose:
        weight_values = np.ascontiguousarray(weight_values.T)
    if bias is None:
        return Head(weight_values, np.zeros(len(weight_values), np.float32))
    return Head(weight_values, bias.read_float32().ravel())


def _check_required_keys(available_keys: Sequence[str], split_names: Sequence[str]) -> None:
    for split in split_names or ["test"]:
        for key in (f"{split}_latents", f"{split}_labels"):
            if key not in available_keys:
                raise InputError(
                    f"there is no array named {key}, only: {format_list(available_keys, 12) or 'none'}. A "
                    "plain dump has {train,val,test}_latents and _labels. For other layouts, use "
                    "oracle import."
                )
    if "val" not in split_names:
        for key in available_keys:
            if re.fullmatch("valid(ation)?_latents", key):
                raise InputError(f"the validation arrays must be val_latents and val_labels. Rename {key}.")


def _read_vector(arrays: Mapping[str, Array], key: str) -> np.ndarray | None:
    return arrays[key].read_vector() if key in arrays else None


def _read_split(arrays: Mapping[str, Array], split: str, labels: np.ndarray) -> Split:
    return Split(
        labels=labels,
        arrays={role: arrays[f"{split}_{role}"] for role in ROW_ARRAY_NAMES if f"{split}_{role}" in arrays},
        ids=_read_vector(arrays, f"{split}_ids"),
        groups=_read_vector(arrays, f"{split}_groups"),
    )


def _encode_labels(
    labels: Mapping[str, np.ndarray], class_names: np.ndarray | None
) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """Return the names of all classes, and each vector of `labels` as indexes into them."""
    if class_names is None and len({vector.dtype.kind for vector in labels.values()}) > 1:
        raise InputError(
            f"{format_list(labels)} mix integers and strings. Use one type, or add a classes array."
        )
    factorized = {key: np.unique(vector, return_inverse=True) for key, vector in labels.items()}
    all_labels = {label for unique_labels, _ in factorized.values() for label in unique_labels.tolist()}
    declared_labels = [] if class_names is None else class_names.tolist()
    if missing_labels := (all_labels & MISSING_TEXTS).difference(declared_labels, labels.get("known", [])):
        raise InputError(
            f"some rows have the label '{min(missing_labels)}', which means that it is missing. Use oracle "
            "import with --unlabelled, or list it in a classes array if it is a class."
        )
    classes, index_by_label = index_classes(all_labels, class_names)
    class_indexes = {
        key: np.array([index_by_label[label] for label in unique_labels.tolist()])[inverse]
        for key, (unique_labels, inverse) in factorized.items()
    }
    return tuple(classes), class_indexes
