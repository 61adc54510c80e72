"""The inner loop of the neighbor search over quantized rows.

Byte products give a lower and an upper bound on every squared distance. A row is a candidate if its lower
bound is within the k-th smallest upper bound so far. Most candidates are displaced later, so their exact
distances are deferred.
"""

from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.linalg.products import TILE_SIZE
from openset_oracle.kernels.neighbors.index import TiledIndex
from openset_oracle.kernels.neighbors.keys import (
    compute_squared_radius,
    get_squared_distance,
    insert_into_heap,
    insert_key,
)
from openset_oracle.kernels.neighbors.projection import get_tolerance
from openset_oracle.kernels.neighbors.quantization import (
    ANGLE,
    INVERSE_BYTE_NORM,
    NORM,
    WORDS_PER_CHUNK,
    ZERO_BYTE,
)
from openset_oracle.kernels.neighbors.reference import ReferenceRows, compute_squared_distance, prefetch_row
from openset_oracle.kernels.neighbors.tiles import QueryBlock, make_tile_product, select_panel
from openset_oracle.kernels.runtime.byte_products import add_byte_sums, convert_totals, multiply_add_bytes
from openset_oracle.kernels.runtime.compilation import inline, kernel
from openset_oracle.kernels.runtime.layout import allocate_aligned
from openset_oracle.kernels.runtime.simd import (
    VECTOR_WIDTH,
    Vector,
    broadcast_scalar,
    compute_square_root,
    count_trailing_zeros,
    load_scalar,
    load_vector,
    multiply_add,
    pack_mask,
    select_lanes,
    store_vector,
)
from openset_oracle.kernels.runtime.threads import divide_round_up

_MIN_CAPACITY = 2048
_INFINITY_BITS = np.float32(np.inf).view(np.int32)
_ZERO_WORD = np.full(4, ZERO_BYTE, np.uint8).view(np.float32)[0]
# The fields of a candidate. A bound is stored as its float32 bits, which have the same order.
_LOWER, _UPPER, _ROW = range(3)

_add_byte_products = make_tile_product(multiply_add_bytes)


class Candidates(NamedTuple):
    """The state of a scan in addition to its `QueryBlock`, whose thresholds are minus the squared radii."""

    entries: np.ndarray  # int32 (queries, capacity, 3)
    counts: np.ndarray
    upper_bounds: np.ndarray  # int32 (queries, k): a max-heap of the smallest so far
    initial_sums: np.ndarray  # (panels, chunks, VECTOR_WIDTH): they cancel the reference bytes' ZERO_BYTE
    tolerance: np.float32
    totals: np.ndarray  # scratch, (TILE_SIZE, VECTOR_WIDTH): zero between tiles
    lane_masks: np.ndarray  # scratch, (TILE_SIZE,)
    bounds: np.ndarray  # scratch, (TILE_SIZE, 2, VECTOR_WIDTH): the lower and the upper ones
    rows: np.ndarray  # scratch, (capacity,)


@kernel
def _multiply_by_zero_byte(panels: np.ndarray, chunk_sums: np.ndarray) -> None:
    for panel_index in range(len(panels)):
        words = panels[panel_index, :INVERSE_BYTE_NORM]
        for chunk in range(chunk_sums.shape[1]):
            sums, start = broadcast_scalar(0, VECTOR_WIDTH), chunk * WORDS_PER_CHUNK
            for column in range(start, min(start + WORDS_PER_CHUNK, len(words))):
                values = load_vector(words, column * VECTOR_WIDTH, VECTOR_WIDTH)
                sums = multiply_add_bytes(values, _ZERO_WORD, sums)
            store_vector(chunk_sums[panel_index], chunk * VECTOR_WIDTH, sums)


def create_candidates(block: QueryBlock, row_count: int) -> Candidates:
    """Return the empty candidates of `block` among `row_count` rows, and convert its bytes to int8."""
    (query_count, k), query_bytes = block.keys.shape, block.encoded[:, :INVERSE_BYTE_NORM].view(np.uint8)
    chunk_count = divide_round_up(query_bytes.shape[1], WORDS_PER_CHUNK)
    initial_sums = allocate_aligned((len(query_bytes), chunk_count, VECTOR_WIDTH))
    np.subtract(ZERO_BYTE, query_bytes, out=query_bytes)  # These are the negated int8.
    _multiply_by_zero_byte(block.encoded, initial_sums)
    np.negative(query_bytes, out=query_bytes)
    # With an odd capacity, the queries use different cache sets.
    capacity = min(max(_MIN_CAPACITY, 4 * k), row_count + 1) | 1
    return Candidates(
        entries=np.empty((query_count, capacity, 3), np.int32),
        counts=np.zeros(query_count, np.int64),
        upper_bounds=np.full((query_count, k), _INFINITY_BITS),
        initial_sums=initial_sums,
        tolerance=np.float32(3 * get_tolerance(block.queries.shape[1])),
        totals=allocate_aligned((TILE_SIZE, VECTOR_WIDTH)),
        lane_masks=np.empty(TILE_SIZE, np.uint64),
        bounds=allocate_aligned((TILE_SIZE, 2, VECTOR_WIDTH)),
        rows=np.empty(capacity, np.int64),
    )


@inline
def _get_radius_bits(squared_distance: np.float32) -> np.int32:
    return np.float32(compute_squared_radius(squared_distance)).view(np.int32)


@inline
def _refine_query(reference: ReferenceRows, block: QueryBlock, candidates: Candidates, query: int) -> None:
    """Move the candidates of `query` to its keys. Those with the k smallest upper bounds prune the others."""
    entries, keys, rows = candidates.entries[query], block.keys[query], candidates.rows
    upper_bounds = candidates.upper_bounds[query]
    for is_nearest in (True, False):
        radius_bits, row_count = _get_radius_bits(get_squared_distance(keys[0])), 0
        for index in range(candidates.counts[query]):
            rows[np.uint64(row_count)] = entries[index, _ROW]
            is_in_pass = (entries[index, _UPPER] <= upper_bounds[0]) == is_nearest
            row_count += is_in_pass & (entries[index, _LOWER] <= radius_bits)
        for index in range(row_count):
            prefetch_row(reference, rows[min(index + 1, row_count - 1)])
            insert_key(
                keys, compute_squared_distance(block.queries[query], reference, rows[index]), rows[index]
            )
    candidates.counts[query] = 0
    for rank in range(len(keys)):
        upper_bounds[rank] = np.float32(get_squared_distance(keys[rank])).view(np.int32)


@inline
def _remove_displaced(candidates: Candidates, query: int) -> int:
    """Remove the candidates of `query` that are now beyond its radius, and return the remaining count."""
    entries, count = candidates.entries[query], 0
    radius_bits = _get_radius_bits(np.int32(candidates.upper_bounds[query, 0]).view(np.float32))
    for index in range(candidates.counts[query]):
        for field in range(3):
            entries[np.uint64(count), field] = entries[index, field]
        count += entries[index, _LOWER] <= radius_bits
    candidates.counts[query] = count
    return count


@inline
def _add_candidate(
    reference: ReferenceRows,
    block: QueryBlock,
    candidates: Candidates,
    query: int,
    row: int,
    bounds: np.ndarray,
) -> None:
    lane, upper_bounds = np.uint64(query) % np.uint64(VECTOR_WIDTH), candidates.upper_bounds[query]
    entry = candidates.entries[query, np.uint64(candidates.counts[query])]
    entry[_LOWER] = np.float32(bounds[0, lane]).view(np.int32)
    entry[_UPPER] = np.float32(bounds[1, lane]).view(np.int32)
    entry[_ROW] = row
    candidates.counts[query] += 1
    is_full = candidates.counts[query] == candidates.entries.shape[1]
    if entry[_UPPER] < upper_bounds[0] or is_full:
        insert_into_heap(upper_bounds, entry[_UPPER])
        if is_full and 4 * _remove_displaced(candidates, query) > 3 * candidates.entries.shape[1]:
            _refine_query(reference, block, candidates, query)
        squared_radius = compute_squared_radius(np.int32(upper_bounds[0]).view(np.float32))
        block.thresholds[np.uint64(query) // np.uint64(VECTOR_WIDTH), lane] = -squared_radius


@inline
def _multiply_tile(panel: np.ndarray, tile: np.ndarray, initial_sums: np.ndarray, totals: np.ndarray) -> None:
    """Add the dot products of the bytes of `panel` with those of each row of `tile` to `totals`."""
    for chunk in range(len(initial_sums)):
        start = chunk * WORDS_PER_CHUNK
        stop = min(start + WORDS_PER_CHUNK, len(panel) + INVERSE_BYTE_NORM)
        initial = load_vector(initial_sums, chunk * VECTOR_WIDTH, VECTOR_WIDTH)
        tile_sums = _add_byte_products(
            (initial, initial, initial, initial, initial, initial), panel, tile, start, stop
        )
        for offset, sums in enumerate(tile_sums):
            previous = load_vector(totals, offset * VECTOR_WIDTH, VECTOR_WIDTH)
            store_vector(totals, offset * VECTOR_WIDTH, add_byte_sums(previous, sums))


@inline
def _load_pair(panel: np.ndarray, tile: np.ndarray, offset: int, column: int) -> tuple[Vector, np.float32]:
    """Load the negative `column` of `panel`, and of the row at `offset` in `tile`."""
    column += len(panel)
    return load_vector(panel, column * VECTOR_WIDTH, VECTOR_WIDTH), load_scalar(
        tile, column * TILE_SIZE + offset
    )


@inline
def _bound_distances(panel: QueryBlock, tile: np.ndarray, offset: int, candidates: Candidates) -> np.uint64:
    """Store the bounds for the row at `offset` in `tile`, and return the mask of the lanes that keep it."""
    products = convert_totals(load_vector(candidates.totals, offset * VECTOR_WIDTH, VECTOR_WIDTH))
    store_vector(candidates.totals, offset * VECTOR_WIDTH, broadcast_scalar(0, VECTOR_WIDTH))
    query_factors, row_factor = _load_pair(panel.encoded, tile, offset, INVERSE_BYTE_NORM)
    query_angles, row_angle = _load_pair(panel.encoded, tile, offset, ANGLE)
    query_norms, row_norm = _load_pair(panel.encoded, tile, offset, NORM)
    query_terms, row_term = _load_pair(panel.encoded, tile, offset, -1)
    cosines, angles = products * query_factors * row_factor, query_angles + row_angle
    squared_sines = 1 - cosines * cosines
    sines = compute_square_root(select_lanes(squared_sines > 0, squared_sines, 0))
    norm_products, squared_norm_sums = query_norms * (row_norm + row_norm), (query_terms + row_term) * -2
    estimates = squared_norm_sums - norm_products * cosines
    # A rotation changes a cosine by at most angle * sine + angle ** 2 / 2. The rest covers rounding.
    errors = multiply_add(norm_products * angles, sines + angles, squared_norm_sums * candidates.tolerance)
    store_vector(candidates.bounds, 2 * offset * VECTOR_WIDTH, estimates - errors)
    store_vector(candidates.bounds, (2 * offset + 1) * VECTOR_WIDTH, estimates + errors)
    return pack_mask(errors - estimates > load_vector(panel.thresholds, 0, VECTOR_WIDTH))


@kernel
def scan_quantized(
    index: TiledIndex, block: QueryBlock, candidates: Candidates, schedule: np.ndarray
) -> None:
    """Update the `candidates` of `block`, for each pair of a panel and a cluster in `schedule`."""
    for step in range(len(schedule)):
        panel_index, cluster = schedule[step, 0], schedule[step, 1]
        panel, initial_sums = select_panel(block, panel_index), candidates.initial_sums[panel_index]
        for tile_index in range(index.cluster_offsets[cluster], index.cluster_offsets[cluster + 1]):
            tile = index.tiles[tile_index * len(panel.encoded) :]
            _multiply_tile(panel.encoded, tile, initial_sums, candidates.totals)
            row_mask = np.uint64(0)
            for offset in range(TILE_SIZE):
                lane_mask = candidates.lane_masks[offset] = _bound_distances(panel, tile, offset, candidates)
                row_mask |= np.uint64(lane_mask != 0) << np.uint64(offset)
            while row_mask:
                row_offset = count_trailing_zeros(row_mask)
                row_mask &= row_mask - np.uint64(1)
                row = index.order[np.uint64(tile_index * TILE_SIZE) + row_offset]
                lane_mask = candidates.lane_masks[row_offset]
                while lane_mask:
                    query = np.uint64(panel_index * VECTOR_WIDTH) + count_trailing_zeros(lane_mask)
                    lane_mask &= lane_mask - np.uint64(1)
                    if row != block.excluded_rows[query]:
                        _add_candidate(
                            index.reference, block, candidates, query, row, candidates.bounds[row_offset]
                        )


@kernel
def refine_candidates(reference: ReferenceRows, block: QueryBlock, candidates: Candidates) -> None:
    """Complete the keys of `block` with the exact distances from its `candidates` to the `reference` rows."""
    for query in range(len(block.queries)):
        _refine_query(reference, block, candidates, query)
