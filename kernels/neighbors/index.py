"""Store the encoded reference rows in tiles, in the order in which a search reads them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.linalg.products import TILE_SIZE
from openset_oracle.kernels.neighbors.projection import Projection, encode_rows
from openset_oracle.kernels.neighbors.reference import ReferenceRows, read_reference
from openset_oracle.kernels.runtime.threads import WorkerPool, divide_round_up

_TILES_PER_BLOCK = 128


class TiledIndex(NamedTuple):
    """The reference rows and their encodings, sorted by cluster."""

    reference: ReferenceRows  # in their original order
    order: np.ndarray  # the row index at each sorted position
    stage_offsets: np.ndarray
    tiles: np.ndarray  # (-1, TILE_SIZE): by stage and tile, the stage of `encode_rows` and then the norm term
    cluster_offsets: np.ndarray  # the first tile of each cluster, and then the number of tiles


def _split_tiles(rows: np.ndarray, fill_value: float = 0.0) -> np.ndarray:
    """Rearrange (rows, width) as (tiles, width, TILE_SIZE), and pad the last tile with `fill_value`."""
    width = rows.shape[1]
    padded = np.concatenate([rows, np.full((-len(rows) % TILE_SIZE, width), fill_value, rows.dtype)])
    return np.ascontiguousarray(padded.reshape(-1, TILE_SIZE, width).transpose(0, 2, 1), np.float32)


def build_index(
    reference: ReferenceRows, projection: Projection, clusters: np.ndarray, workers: WorkerPool
) -> TiledIndex:
    """Sort the rows by cluster, and store each stage contiguously: a search that prunes reads sequentially.

    Args:
        reference: The rows.
        projection: Their encoding.
        clusters: The cluster index of each row.
        workers: The threads to use.
    """
    tile_count, order = divide_round_up(len(clusters), TILE_SIZE), np.argsort(clusters, kind="stable")
    column_offsets = projection.stage_offsets + np.arange(len(projection.stage_offsets))
    stage_stops = tile_count * np.cumsum(np.diff(column_offsets) + 1)
    tiles = np.empty((stage_stops[-1], TILE_SIZE), np.float32)
    stages = [stage.reshape(tile_count, -1, TILE_SIZE) for stage in np.split(tiles, stage_stops[:-1])]

    def fill_tiles(start: int, stop: int) -> None:
        encoded = encode_rows(
            read_reference(reference, order[start * TILE_SIZE : stop * TILE_SIZE]), projection
        )
        # The padding rows of the last tile are at an infinite distance.
        encoded_tiles, norm_terms = _split_tiles(encoded), _split_tiles(encoded[:, -1:], fill_value=-np.inf)
        for stage, (column_start, column_stop) in zip(stages, pairwise(column_offsets), strict=True):
            stage[start:stop, :-1] = encoded_tiles[:, column_start:column_stop]
            stage[start:stop, -1:] = norm_terms

    workers.without_progress().run_blocks(fill_tiles, tile_count, _TILES_PER_BLOCK)
    cluster_offsets = np.searchsorted(clusters[order[::TILE_SIZE]], np.arange(len(projection.centroids) + 1))
    return TiledIndex(reference, order, projection.stage_offsets, tiles, cluster_offsets)
