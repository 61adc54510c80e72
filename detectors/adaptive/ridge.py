"""Cross-fitted kernel ridge regression on landmarks (Nystrom), for one column of targets a fold.

The design matrix uses no labels, so one eigendecomposition serves all folds, targets and penalties.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from openset_oracle.detectors.grouping import group_rows_by_label

_JITTER = 1e-3  # Above the rounding of float32 similarities, whose diagonal is 1.
_PENALTY_GRID = np.geomspace(1e-6, 1e7, 131)


class RidgeFit(NamedTuple):
    """Model k is fitted on column k of the targets. Its predictions for a fold omit that fold's targets."""

    predictions: np.ndarray  # (rows, models), with unit variance.
    weights: np.ndarray  # (landmarks, models), of the uncentered similarities.
    biases: np.ndarray


class KernelRidge:
    """A smoother of targets over some rows.

    Args:
        similarities: The kernel of each row with each landmark.
        landmark_indices: The row of each landmark.
        folds: The fold of each row.
        degrees_of_freedom: For each penalty, the effective number of parameters.
    """

    def __init__(
        self,
        similarities: np.ndarray,
        landmark_indices: np.ndarray,
        folds: np.ndarray,
        degrees_of_freedom: Sequence[float],
    ) -> None:
        landmark_kernel = similarities[landmark_indices] + _JITTER * np.eye(len(landmark_indices))
        whitening = np.linalg.inv(np.linalg.cholesky(landmark_kernel))
        self._mean = similarities.mean(axis=0, dtype=np.float64).astype(np.float32)
        self._blocks = [
            (rows, similarities[rows] - self._mean) for rows in group_rows_by_label(folds).values()
        ]
        gram = np.zeros_like(whitening)
        for _, block in self._blocks:
            gram += block.T @ block
        variances, directions = np.linalg.eigh(whitening @ gram @ whitening.T)
        variances, basis = variances.clip(0), whitening.T @ directions
        grid_degrees = (variances / (variances + _PENALTY_GRID[:, None])).sum(axis=1)
        penalties = np.exp(np.interp(-np.array(degrees_of_freedom), -grid_degrees, np.log(_PENALTY_GRID)))
        # Each smoother's predictions of white noise get the same variance, and then they are summed.
        inverses = 1 / (variances + penalties[:, None])
        inverses /= np.linalg.norm(inverses * variances, axis=1, keepdims=True).clip(1e-12)
        self._basis, self._inverse = basis, inverses.sum(axis=0)[:, None]

    def fit(self, targets: np.ndarray) -> RidgeFit:
        """Regress each column of `targets` on the similarities."""
        targets = (targets - targets.mean(axis=0)).astype(np.float32)
        moments = np.hstack([block.T @ targets[rows] for rows, block in self._blocks])
        basis, inverse = self._basis.astype(np.float32), self._inverse.astype(np.float32)
        contributions = np.split(basis @ (inverse * (basis.T @ moments)), len(self._blocks), axis=1)
        weights, predictions = np.sum(contributions, axis=0), np.empty(targets.shape)
        for (rows, block), contribution in zip(self._blocks, contributions, strict=True):
            predictions[rows] = block @ (weights - contribution)
        scale = 1 / (predictions.std() or 1.0)
        return RidgeFit(predictions * scale, weights * scale, -self._mean @ weights * scale)
