"""Shrink the few principal axes that carry nearly all the variance of standardized rows.

A classifier's latents collapse onto about one direction per class. The signal that separates unknown rows
lies in the other directions, along which gradient descent converges slowly while those few dominate.
"""

from typing import NamedTuple

import numpy as np

# After damping, no axis carries more than 1 / _MIN_EFFECTIVE_RANK of the variance.
_MIN_EFFECTIVE_RANK = 16
# For low-rank rows only a variance limit of zero achieves that, which would amplify their rounding error.
_MIN_VARIANCE_LIMIT = 0.25
_SAMPLE_SIZE = 4096
_ITERATION_COUNT = 3


class Damping(NamedTuple):
    """A symmetric linear map that keeps the mean variance at 1."""

    axes: np.ndarray  # (width, damped axes)
    shrinkage: np.ndarray  # the fraction that is removed from the component along each axis
    gain: np.float32

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return (rows - (rows @ self.axes * self.shrinkage) @ self.axes.T) * self.gain


def _find_leading_axes(sample: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending variances and their axes, by subspace iteration (Halko et al., 2011)."""
    basis = rng.standard_normal((sample.shape[1], 2 * _MIN_EFFECTIVE_RANK), np.float32)
    for _ in range(_ITERATION_COUNT):
        basis = np.linalg.qr(sample.T @ (sample @ basis)).Q
    projections = (sample @ basis).astype(np.float64)
    variances, rotation = np.linalg.eigh(projections.T @ projections / len(sample))
    return variances, basis @ rotation


def fit_damping(rows: np.ndarray, seed: int) -> Damping:
    """Fit the damping of standardized float32 `rows`, on a random sample drawn with `seed`."""
    rng = np.random.default_rng(seed)
    sample = rows[rng.permutation(len(rows))[:_SAMPLE_SIZE]]
    variances, axes = _find_leading_axes(sample, rng)
    residual_variance = max(np.vecdot(sample, sample).mean(dtype=np.float64) - variances.sum(), 0)
    # With the n largest variances clipped, the limit is the unclipped variance / (_MIN_EFFECTIVE_RANK - n).
    largest_variances = np.append(0, variances[::-1][: _MIN_EFFECTIVE_RANK - 1])
    unclipped_variances = residual_variance + variances.sum() - largest_variances.cumsum()
    limits = unclipped_variances / (_MIN_EFFECTIVE_RANK - np.arange(len(unclipped_variances)))
    limit = max(limits.min(), _MIN_VARIANCE_LIMIT)
    total_variance, is_damped = residual_variance + np.minimum(variances, limit).sum(), variances > limit
    return Damping(
        axes=axes[:, is_damped].astype(np.float32),
        shrinkage=(1 - np.sqrt(limit / variances[is_damped])).astype(np.float32),
        gain=np.float32(np.sqrt(rows.shape[1] / total_variance) if total_variance > 0 else 1),
    )
