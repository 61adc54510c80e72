"""What both scans share: a block of queries, and the product of its panels with a tile of reference rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.linalg.products import TILE_SIZE
from openset_oracle.kernels.neighbors.keys import EMPTY_KEY
from openset_oracle.kernels.runtime.compilation import inline, kernel
from openset_oracle.kernels.runtime.layout import allocate_aligned, fill_panel
from openset_oracle.kernels.runtime.simd import VECTOR_WIDTH, Vector, load_scalar, load_vector
from openset_oracle.kernels.runtime.threads import divide_round_up

type TileSums = tuple[Vector, Vector, Vector, Vector, Vector, Vector]


class QueryBlock(NamedTuple):
    """Queries and their nearest rows so far. A panel has VECTOR_WIDTH of them, one per lane."""

    queries: np.ndarray
    encoded: np.ndarray  # (panels, encoded width, VECTOR_WIDTH)
    excluded_rows: np.ndarray  # for each query, the reference row that may not be its neighbor, or -1
    keys: np.ndarray  # (queries, k)
    thresholds: np.ndarray  # (panels, VECTOR_WIDTH): a pair is pruned unless its bound exceeds this


@inline
def select_panel(block: QueryBlock, panel_index: int) -> QueryBlock:
    """Return one panel of `block`, without the leading axis of `encoded` and `thresholds`."""
    start, stop = panel_index * VECTOR_WIDTH, (panel_index + 1) * VECTOR_WIDTH
    return QueryBlock(
        block.queries[start:stop],
        block.encoded[panel_index],
        block.excluded_rows[start:stop],
        block.keys[start:stop],
        block.thresholds[panel_index],
    )


def make_tile_product(accumulate: Callable[..., Vector]) -> Callable[..., TileSums]:
    """Specialize the product for the multiply-add intrinsic `accumulate`."""

    @inline
    def add_tile_products(
        sums: TileSums, panel: np.ndarray, tile: np.ndarray, start: int, stop: int
    ) -> TileSums:
        """Add the products of the columns from `start` to `stop` of a panel with each row of a tile.

        `panel` is (width, VECTOR_WIDTH), and `tile` is (width, TILE_SIZE).
        """
        sum0, sum1, sum2, sum3, sum4, sum5 = sums
        for column in range(start, stop):
            values, offset = load_vector(panel, column * VECTOR_WIDTH, VECTOR_WIDTH), column * TILE_SIZE
            sum0 = accumulate(values, load_scalar(tile, offset), sum0)
            sum1 = accumulate(values, load_scalar(tile, offset + 1), sum1)
            sum2 = accumulate(values, load_scalar(tile, offset + 2), sum2)
            sum3 = accumulate(values, load_scalar(tile, offset + 3), sum3)
            sum4 = accumulate(values, load_scalar(tile, offset + 4), sum4)
            sum5 = accumulate(values, load_scalar(tile, offset + 5), sum5)
        return sum0, sum1, sum2, sum3, sum4, sum5

    return add_tile_products


@kernel
def _fill_panels(panels: np.ndarray, encoded_queries: np.ndarray) -> None:
    for panel_index in range(len(panels)):
        fill_panel(panels[panel_index], encoded_queries[panel_index * VECTOR_WIDTH :][:VECTOR_WIDTH])


def create_query_block(
    queries: np.ndarray, encoded: np.ndarray, excluded_rows: np.ndarray, k: int
) -> QueryBlock:
    """Return the block of `queries`, their `encoded` rows and `excluded_rows`, with `k` empty keys each."""
    panel_count = divide_round_up(len(queries), VECTOR_WIDTH)
    panels = allocate_aligned((panel_count, encoded.shape[1], VECTOR_WIDTH))
    _fill_panels(panels, encoded)
    thresholds = np.full((panel_count, VECTOR_WIDTH), -np.inf, np.float32)
    thresholds.flat[len(queries) :] = np.inf  # Unused lanes prune every pair.
    return QueryBlock(queries, panels, excluded_rows, np.full((len(queries), k), EMPTY_KEY), thresholds)
