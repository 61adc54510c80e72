"""The inner loop of the neighbor search over rotated rows.

A panel of queries is multiplied with a tile of reference rows one stage at a time, until the bounds of
`projection` leave so few pairs that exact distances are cheaper. A bound is on the similarity
q . r - |r|^2 / 2, which for a fixed query q decreases with the distance of the reference row r.
"""

import numpy as np

from openset_oracle.kernels.linalg.products import TILE_SIZE
from openset_oracle.kernels.neighbors.index import TiledIndex
from openset_oracle.kernels.neighbors.keys import (
    compute_squared_radius,
    get_squared_distance,
    insert_key,
)
from openset_oracle.kernels.neighbors.reference import compute_squared_distance
from openset_oracle.kernels.neighbors.tiles import QueryBlock, TileSums, make_tile_product, select_panel
from openset_oracle.kernels.runtime.compilation import inline, kernel
from openset_oracle.kernels.runtime.simd import (
    VECTOR_WIDTH,
    Vector,
    broadcast_scalar,
    count_set_bits,
    count_trailing_zeros,
    load_vector,
    multiply_add,
    pack_mask,
)

# The cost of one column of an exact distance, relative to that of one axis for a whole tile.
_EXACT_COST_PER_COLUMN = 0.02

_add_float_products = make_tile_product(multiply_add)


@inline
def _update_neighbors(index: TiledIndex, panel: QueryBlock, position: int, lane_mask: np.uint64) -> None:
    """Insert the reference row at the sorted `position` for each query in `lane_mask` that it is near."""
    while lane_mask:
        lane = count_trailing_zeros(lane_mask)
        lane_mask &= lane_mask - np.uint64(1)
        row, norm_term = index.order[position], panel.encoded[-1, lane]
        if row == panel.excluded_rows[lane]:
            continue
        keys = panel.keys[lane]
        insert_key(keys, compute_squared_distance(panel.queries[lane], index.reference, row), row)
        panel.thresholds[lane] = -norm_term - 0.5 * compute_squared_radius(get_squared_distance(keys[0]))


@inline
def _find_candidates(
    sums: TileSums, residual_norms: Vector, thresholds: Vector, norms: np.ndarray
) -> tuple[np.uint64, ...]:
    """Return, for each row of a tile, a bit mask of the queries that the bound does not prune.

    `norms` has the residual norms of the tile, and then its norm terms.
    """
    sum0, sum1, sum2, sum3, sum4, sum5 = sums
    return (
        pack_mask(multiply_add(residual_norms, norms[0, 0], sum0) + norms[1, 0] > thresholds),
        pack_mask(multiply_add(residual_norms, norms[0, 1], sum1) + norms[1, 1] > thresholds),
        pack_mask(multiply_add(residual_norms, norms[0, 2], sum2) + norms[1, 2] > thresholds),
        pack_mask(multiply_add(residual_norms, norms[0, 3], sum3) + norms[1, 3] > thresholds),
        pack_mask(multiply_add(residual_norms, norms[0, 4], sum4) + norms[1, 4] > thresholds),
        pack_mask(multiply_add(residual_norms, norms[0, 5], sum5) + norms[1, 5] > thresholds),
    )


@inline
def _scan_tile(index: TiledIndex, panel: QueryBlock, tile_index: int) -> None:
    stage_offsets, tile_count = index.stage_offsets, index.cluster_offsets[-1]
    zero = broadcast_scalar(0, VECTOR_WIDTH)
    sums, stage = (zero, zero, zero, zero, zero, zero), 0
    while True:
        axis_count = stage_offsets[stage + 1] - stage_offsets[stage]
        start = (stage_offsets[stage] + 2 * stage) * tile_count + tile_index * (axis_count + 2)
        tile, column = index.tiles[start : start + axis_count + 2], stage_offsets[stage] + stage
        sums = _add_float_products(sums, panel.encoded[column:], tile, 0, axis_count)
        residual_norms = load_vector(panel.encoded, (column + axis_count) * VECTOR_WIDTH, VECTOR_WIDTH)
        masks = _find_candidates(
            sums, residual_norms, load_vector(panel.thresholds, 0, VECTOR_WIDTH), tile[axis_count:]
        )
        candidate_count = 0
        for mask in masks:
            candidate_count += count_set_bits(mask)
        if candidate_count == 0:
            return
        stage += 1
        if stage + 1 == len(stage_offsets):
            break
        exact_cost = candidate_count * panel.queries.shape[1] * _EXACT_COST_PER_COLUMN
        if exact_cost < stage_offsets[stage + 1] - stage_offsets[stage]:
            break
    for offset, mask in enumerate(masks):
        _update_neighbors(index, panel, tile_index * TILE_SIZE + offset, mask)


@kernel
def scan_stages(index: TiledIndex, block: QueryBlock, schedule: np.ndarray) -> None:
    """Update the neighbors in `block`, for each pair of a panel and a cluster in `schedule`."""
    for step in range(len(schedule)):
        panel, cluster = select_panel(block, schedule[step, 0]), schedule[step, 1]
        for tile_index in range(index.cluster_offsets[cluster], index.cluster_offsets[cluster + 1]):
            _scan_tile(index, panel, tile_index)
