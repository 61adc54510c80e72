"""Encode the direction of a row in bytes, with a bound on the angle by which rounding has rotated it.

Angles obey the triangle inequality, so the bytes of two rows bound their distance from both sides.
"""

import numpy as np

from openset_oracle.kernels.runtime.byte_products import HAS_VNNI
from openset_oracle.kernels.runtime.compilation import kernel
from openset_oracle.kernels.runtime.threads import divide_round_up

# A word of the encoding holds four bytes, each offset by ZERO_BYTE.
ZERO_BYTE = 128
# The products of a chunk are summed in int32 with VNNI, and otherwise in int16.
WORDS_PER_CHUNK = 4096 if HAS_VNNI else 16
# The indices of the columns that follow the words. The last column is the norm term.
INVERSE_BYTE_NORM, ANGLE, NORM = -4, -3, -2
# After rounding, two adjacent magnitudes sum to at most 128, and 128 * 255 fits in int16.
_MAX_PAIR_SUM = 126.9
# After rounding, the 32 bytes of an int16 sum have a norm of at most 181, and 181 ** 2 fits in int16.
_MAX_HALF_CHUNK_NORM = 178
_MAX_VNNI_NORM = 45_000  # Its square fits in int32.


def count_quantized_columns(width: int) -> int:
    """Return the number of columns before NORM in the encoding of a row of `width` values."""
    return divide_round_up(width, 4) + 2


@kernel
def _find_int16_steps(rows: np.ndarray, steps: np.ndarray) -> None:
    """Store in `steps` the smallest quantization step of each of `rows` at which no int16 sum overflows."""
    for row in range(len(rows)):
        max_pair_sum = max_squared_norm = 0.0
        for start in range(0, rows.shape[1], 4 * WORDS_PER_CHUNK):
            chunk = rows[row, start : start + 4 * WORDS_PER_CHUNK]
            for half in (0, 2):
                squared_norm = 0.0
                for column in range(half, len(chunk), 4):
                    first = np.float64(chunk[np.uint64(column)])
                    second = np.float64(chunk[np.uint64(column + 1)])
                    squared_norm += first * first + second * second
                    max_pair_sum = max(max_pair_sum, abs(first) + abs(second))
                max_squared_norm = max(max_squared_norm, squared_norm)
        steps[row] = max(max_pair_sum / _MAX_PAIR_SUM, np.sqrt(max_squared_norm) / _MAX_HALF_CHUNK_NORM)


def _find_steps(rows: np.ndarray) -> np.ndarray:
    if HAS_VNNI:
        norms = np.sqrt(np.vecdot(rows, rows))
        return np.maximum(np.abs(rows).max(axis=1) / (ZERO_BYTE - 1), norms / _MAX_VNNI_NORM)
    steps = np.empty(len(rows), np.float32)
    _find_int16_steps(rows, steps)
    return steps


def encode_quantized(centered: np.ndarray, output: np.ndarray) -> None:
    """Write the encoding of the float32 rows `centered` to `output`. It may overwrite `centered`."""
    if padding := -centered.shape[1] % 4:
        centered = np.pad(centered, [(0, 0), (0, padding)])
    steps = _find_steps(centered).clip(1e-30)
    scaled = np.divide(centered, steps[:, None], out=centered)
    scaled_norms, rounded = np.sqrt(np.vecdot(scaled, scaled)), np.rint(scaled)
    errors = np.subtract(scaled, rounded, out=scaled)
    max_sines = np.sqrt(np.vecdot(errors, errors)) / scaled_norms.clip(1e-30)
    output[:, INVERSE_BYTE_NORM] = 1 / np.sqrt(np.vecdot(rounded, rounded).clip(1))
    output[:, ANGLE] = max_sines + max_sines**3  # This is at least the arcsine.
    output[:, NORM] = norms = scaled_norms * steps
    output[:, -1] = -0.5 * norms**2
    np.add(rounded, ZERO_BYTE, out=output.view(np.uint8)[:, : scaled.shape[1]], casting="unsafe")
