"""Hash rows to find duplicates."""

import numpy as np

from openset_oracle.kernels.runtime.compilation import kernel
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.random import draw_bits

_NEGATIVE_ZERO_BITS = 0x80000000


@kernel
def _hash_rows(row_bits: np.ndarray, column_keys: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(row_bits)):
        row_hash = np.uint64(0)
        for column in range(row_bits.shape[1]):
            bits = row_bits[row, column]
            bits *= bits != _NEGATIVE_ZERO_BITS  # -0.0 equals 0.0, so it must have the same hash.
            row_hash += draw_bits(column_keys[column], bits)
        hashes[row] = row_hash


def hash_rows(rows: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each of `rows`. Rows that differ as float32 collide with probability 2**-64."""
    rows = to_float32_rows(rows)
    hashes = np.empty(len(rows), np.uint64)
    column_keys = np.random.SeedSequence(0).generate_state(rows.shape[1], np.uint64)
    _hash_rows(rows.view(np.uint32), column_keys, hashes)
    return hashes
