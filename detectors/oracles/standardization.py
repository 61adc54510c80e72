"""Scale each column of the latents to mean 0 and standard deviation 1."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from openset_oracle.detectors.oracles.base import OracleFitContext
from openset_oracle.kernels.linalg.moments import compute_class_means
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.threads import WorkerPool

ROWS_PER_BLOCK = 512
_MAX_STANDARDIZED_VALUE = 1e6


@dataclass(frozen=True, eq=False)
class Standardizer:
    mean: np.ndarray
    inverse_deviation: np.ndarray  # 0 for a constant column.

    def apply_model(
        self, model: Callable[[np.ndarray], np.ndarray], latents: np.ndarray, workers: WorkerPool
    ) -> np.ndarray:
        """Return `model(standardized latents)`, computed in blocks of rows on `workers`."""

        def apply_to_block(block: np.ndarray) -> np.ndarray:
            standardized = (block - self.mean) * self.inverse_deviation
            return model(np.clip(standardized, -_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE))

        return workers.map_rows(apply_to_block, latents, block_size=ROWS_PER_BLOCK)


def fit_standardizer(context: OracleFitContext) -> tuple[Standardizer, np.ndarray]:
    """Return the standardizer of the training rows of `context`, and a standardized copy of those rows."""
    rows = to_float32_rows(context.training_set.copy_latents())
    mean = compute_class_means(rows, np.zeros(len(rows), int), 1, context.workers)[0].astype(np.float32)
    rows -= mean

    def sum_squares(start: int, stop: int) -> np.ndarray:
        return np.einsum("ij,ij->j", rows[start:stop], rows[start:stop]).astype(np.float64)

    deviation = np.sqrt(context.workers.sum_blocks(sum_squares, len(rows), ROWS_PER_BLOCK) / len(rows))
    inverse_deviation = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-20)
    standardizer = Standardizer(mean, inverse_deviation.astype(np.float32))
    rows *= standardizer.inverse_deviation
    return standardizer, rows
