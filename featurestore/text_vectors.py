"""Vectors of text whose memory is proportional to the length of the text.

NumPy's `str_` pads every value to the longest. Where that would waste much memory, a vector holds Python
strings, which have variable width. `StringDType` is not used, because sorting it can crash NumPy 2.5.
"""

from collections.abc import Sequence

import numpy as np

# Padding up to either of these limits is accepted.
_MAX_PADDED_CHARACTERS = 1 << 22
_MAX_PADDING_RATIO = 4


def is_text(dtype: np.dtype) -> bool:
    """Return whether a vector of `dtype` from this module is text, of fixed or variable width."""
    return dtype.kind in "UO"


def make_text_vector(texts: Sequence[str]) -> np.ndarray:
    """Return `texts` as a vector, which has variable width if a few of them are much longer than the rest."""
    padded_length = len(texts) * max(map(len, texts), default=0)
    is_wasteful = padded_length > max(_MAX_PADDED_CHARACTERS, _MAX_PADDING_RATIO * sum(map(len, texts)))
    return np.array(texts, object if is_wasteful else np.str_)


def to_text(values: np.ndarray) -> np.ndarray:
    """Return the vector `values` as text, of either width."""
    if values.dtype.kind in "OT":
        return make_text_vector(list(map(str, values.tolist())))
    return values.astype(str, copy=False)


def get_fixed_width_dtype(values: np.ndarray) -> np.dtype:
    """Return the dtype for `values` in a file format that has no variable-width text."""
    if values.dtype.kind != "O":
        return values.dtype
    return np.dtype((np.str_, max([1, *map(len, values)])))


def concatenate_values(vectors: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate `vectors`. The result is text if any of them is."""
    if len({vector.dtype for vector in vectors}) == 1 or not any(is_text(vector.dtype) for vector in vectors):
        return np.concatenate(vectors)
    return make_text_vector([text for vector in vectors for text in to_text(vector).tolist()])


def compute_membership(values: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return `np.isin(values, candidates)`, which itself takes quadratic time for variable-width text."""
    if "O" not in (values.dtype.kind, candidates.dtype.kind):
        return np.isin(values, candidates)
    candidate_set = set(to_text(candidates).tolist())
    return np.array([text in candidate_set for text in to_text(values).tolist()], bool)
