"""The nearest rows of a query, as a max-heap of sort keys.

A key is an int64 with the bits of a float32 squared distance, and then a row index.
"""

import numpy as np

from openset_oracle.kernels.runtime.compilation import inline

EMPTY_KEY = np.int64(0x7F800000_FFFFFFFF)  # At an infinite distance.
# A small heap is kept in descending order, since a branchless pass over all of it is faster than a descent.
_MAX_SORTED_SIZE = 128


def unpack_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices and the distances in `keys`."""
    return keys & 0xFFFFFFFF, np.sqrt((keys >> 32).astype(np.uint32).view(np.float32))


@inline
def get_squared_distance(key: int) -> np.float32:
    """Return the squared distance of `key`."""
    return np.uint32(key >> 32).view(np.float32)


@inline
def compute_squared_radius(squared_distance: np.float32) -> np.float64:
    """Return a squared distance beyond which no row can displace one at `squared_distance`."""
    # The margins cover the rounding error of an exact distance, and keep ties, even at zero.
    return np.float64(squared_distance) * 1.0001 + 1e-37


@inline
def insert_into_heap(heap: np.ndarray, value: np.integer) -> None:
    """Replace the largest element of the max-heap `heap` with `value`, if that is smaller."""
    if value >= heap[0]:
        return
    if len(heap) <= _MAX_SORTED_SIZE:
        for rank in range(len(heap) - 1):
            heap[rank] = max(min(heap[rank], value), heap[rank + 1])
        heap[-1] = min(heap[-1], value)
        return
    parent, child, last = np.uint64(0), np.uint64(1), np.uint64(len(heap) - 1)
    while child <= last:
        child += np.uint64(heap[min(child + np.uint64(1), last)] > heap[child])
        if heap[child] <= value:
            break
        heap[parent] = heap[child]
        parent, child = child, child + child + np.uint64(1)
    heap[parent] = value


@inline
def insert_key(keys: np.ndarray, squared_distance: np.float32, row: int) -> None:
    """Replace the largest of `keys` with that of `row` at `squared_distance`, if that is smaller."""
    insert_into_heap(keys, np.int64(np.float32(squared_distance).view(np.uint32)) << 32 | row)
