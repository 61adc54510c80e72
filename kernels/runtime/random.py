"""Counter-based random numbers: each is a pure function of a stream `key` and an `index`.

The result of `draw_bits` is itself a key, so each tree, node and replicate has an independent stream,
regardless of the thread that runs it and of the work skipped before it. The generator is SplitMix64
(Steele et al., 2014).
"""

import numpy as np

from openset_oracle.kernels.runtime.compilation import inline


def derive_root_key(seed: int) -> np.uint64:
    """Return the key from which all streams of `seed` are derived."""
    return np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]


@inline
def draw_bits(key: np.uint64, index: int) -> np.uint64:
    """Return the 64 random bits at `index` of stream `key`."""
    bits = np.uint64(key) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def draw_integer(key: np.uint64, index: int, upper_bound: int) -> np.uint64:
    """Return an integer in [0, upper_bound), for an `upper_bound` below 2**32."""
    return ((draw_bits(key, index) >> np.uint64(32)) * np.uint64(upper_bound)) >> np.uint64(32)


@inline
def draw_uniform(key: np.uint64, index: int) -> np.float64:
    """Return a float in [0, 1)."""
    return np.float64(draw_bits(key, index) >> np.uint64(11)) * 2.0**-53


@inline
def swap_random_item(items: np.ndarray, index: int, key: np.uint64) -> int:
    """Swap a random element of `items[index:]` into `index` (Fisher-Yates), and return its former index."""
    source_index = index + np.int64(draw_integer(key, index, len(items) - index))
    items[index], items[source_index] = items[source_index], items[index]
    return int(source_index)
