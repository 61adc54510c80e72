"""Normalize the values of vectors and the shapes of matrices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.text_vectors import is_text, make_text_vector

MAX_COLUMN_COUNT = 1_000_000
INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")  # The canonical form, within the range of int64.
MISSING_VALUE = ""


def _parse_integer_text(text: str) -> str | None:
    """Return the integer that `text` writes as a float, such as "1" for "1.0". "1,000" is not one."""
    if re.fullmatch(r"-?\d\.\d{18}e\+0\d", text) and float(text) % 1 == 0:  # The format of np.savetxt.
        return str(int(float(text)))
    match = re.fullmatch(r"(-?\d+)(\.0+|,(?!000$)0+)", text)
    return match[1] if match else None


def normalize_texts(texts: Collection[str]) -> dict[str, str]:
    """Map each of the distinct `texts` to its stripped NFC form, with an integer such as "1.0" as "1".

    Spellings of one integer, such as "1.0" and "1.00", stay distinct. The exception is a column of integers
    that was written partly as floats, with "1" and "1.0".
    """
    stripped = {text: unicodedata.normalize("NFC", text).strip(" \t\r\n\0\xa0") for text in texts}
    spellings = set(stripped.values())
    integers = {
        text: integer
        for text in spellings
        if text.endswith("0") or "e+0" in text
        if (integer := _parse_integer_text(text))
    }
    if not integers:
        return stripped
    spelling_counts = Counter(integers.values())
    has_fractions = any(re.fullmatch(r"-?\d+[.,]\d+", text) for text in spellings - integers.keys())
    replacements = {
        text: integer
        for text, integer in integers.items()
        if spelling_counts[integer] == 1 and not (has_fractions and integer in spellings)
    }
    return {text: replacements.get(value, value) for text, value in stripped.items()}


def normalize_vectors(vectors: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Apply `normalize_texts` to all text `vectors` together, and convert those of integers to int64."""
    factorized = {
        index: np.unique(vector, return_inverse=True)
        for index, vector in enumerate(vectors)
        if is_text(vector.dtype)
    }
    replacements = normalize_texts({text for texts, _ in factorized.values() for text in texts.tolist()})
    results = list(vectors)
    for index, (unique_values, inverse) in factorized.items():
        texts = [replacements[text] for text in unique_values.tolist()]
        if all(map(INTEGER_PATTERN.fullmatch, texts)):
            results[index] = np.array(list(map(int, texts)), np.int64)[inverse]
        else:
            results[index] = make_text_vector([texts[value_index] for value_index in inverse.tolist()])
    return results


def make_read_only(values: np.ndarray) -> np.ndarray:
    """Return a read-only view of `values`."""
    view = values.view()
    view.flags.writeable = False
    return view


def to_matrix(array: Array, transpose: bool) -> Array:
    """Remove from `array` the axes of length 1 that pooling leaves, and transpose it if `transpose`."""
    if len(array.shape) < 2 or sum(size != 1 for size in array.shape[1:]) > 1:
        raise InputError(f"{array.name} has shape {array.shape}. It must be (rows, columns).")
    width = max(array.shape[1:])
    if not transpose and not 0 < width <= MAX_COLUMN_COUNT:
        raise InputError(f"{array.name} has {width:,} columns. It must have 1 to {MAX_COLUMN_COUNT:,}.")
    matrix = array.derive(
        lambda: (block.reshape(-1, width) for block in array.iter_blocks()), shape=(array.shape[0], width)
    )
    if not transpose:
        return matrix
    return matrix.derive(
        lambda: Array.from_values(matrix.read().T).iter_blocks(), shape=matrix.shape[::-1], columns=None
    )


def check_equal_widths(arrays: Sequence[Array]) -> None:
    """Raise an `InputError` unless the rows of all `arrays` have the same shape."""
    for array in arrays:
        if array.shape[1:] != arrays[0].shape[1:]:
            raise InputError(
                f"{array.name} has shape {array.shape}, but {arrays[0].name} has {arrays[0].shape}. "
                "They must have the same width. If rows and columns are swapped, add --transpose."
            )


def concatenate_as_float(arrays: Sequence[Array]) -> Array:
    """Lazily concatenate the rows of `arrays` as floats. The result has the column names of the first."""
    check_equal_widths(arrays)
    return replace(Array.concatenate([array.to_float() for array in arrays]), columns=arrays[0].columns)
