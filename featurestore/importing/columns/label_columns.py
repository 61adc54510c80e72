"""Read labels that have missing values, or are one-hot."""

import os
import re

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.arrays import Array, format_row
from openset_oracle.featurestore.importing.files import Selection
from openset_oracle.featurestore.importing.values import MISSING_VALUE
from openset_oracle.featurestore.text_vectors import to_text


def read_labels(selection: Selection) -> np.ndarray:
    """Return the labels in `selection` as integers or text. A NaN or None becomes `MISSING_VALUE`."""
    array = selection.array
    if len(array.shape) == 2 and not array.is_vector:
        return _read_one_hot_labels(selection)
    if not array.is_vector or array.columns or array.dtype.kind not in "fO":
        return array.read_vector()
    values = array.read().ravel()
    if values.dtype.kind == "f":
        is_missing = np.isnan(values)
    else:
        is_missing = np.array([value is None or _is_nan(value) for value in values.tolist()], bool)
    present_values = values[~is_missing]
    if values.dtype.kind == "O" and all(isinstance(value, int | float) for value in present_values):
        present_values = np.array(present_values.tolist())
    values = np.zeros(len(values), present_values.dtype)
    values[is_missing] = MISSING_VALUE if values.dtype.kind == "O" else 0
    values[~is_missing] = present_values
    labels = Array.from_values(values, array.name).read_vector()
    return np.where(is_missing, MISSING_VALUE, to_text(labels)) if is_missing.any() else labels


def _is_nan(value: object) -> bool:
    """Return whether `value` is NaN or pandas' NA."""
    return not isinstance(value, str | bytes) and str(value) in ("nan", "<NA>")


def _read_one_hot_labels(selection: Selection) -> np.ndarray:
    """Return the index, or the class in the name, of each row's nonzero column. A row of zeros has none."""
    array = selection.array
    indexes = np.empty(array.shape[0], np.int64)
    for first_row, block in array.enumerate_blocks():
        is_one = block == 1
        is_invalid = (is_one.sum(axis=1) > 1) | ~(is_one | (block == 0)).all(axis=1)
        if is_invalid.any():
            raise InputError(
                f"{array.name} has shape {array.shape}, and {format_row(first_row + is_invalid.argmax())} is "
                "not one-hot. Labels must have one value per row, or a single 1 in each row. Select others "
                "with --labels KEY, or pass --labels none."
            )
        indexes[first_row : first_row + len(block)] = np.where(is_one.any(axis=1), is_one.argmax(axis=1), -1)
    if not array.columns and indexes.min(initial=0) >= 0:
        return indexes
    column_names = list(array.columns or map(str, range(array.shape[1])))
    common_prefix = os.path.commonprefix(column_names)  # noqa: RUF071 (strings, not paths)
    stem = re.match(r".*[\W_]|\D*(?=\d*$)" if column_names[0][-1].isdecimal() else r".*[\W_]", common_prefix)
    class_names = [name[stem.end() if stem else 0 :] for name in column_names]
    return np.array([*class_names, MISSING_VALUE])[indexes]
