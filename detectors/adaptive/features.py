"""The inputs of the learner: a partly whitened embedding, and its kernel similarities to landmark rows."""

from dataclasses import dataclass, replace

import numpy as np

from openset_oracle.detectors.auto_settings import choose_ridge, has_common_unit
from openset_oracle.detectors.base import FitContext, LabeledRows, MemoCache
from openset_oracle.detectors.gaussian import get_global_mean, get_pooled_covariance
from openset_oracle.kernels.linalg.products import get_linear
from openset_oracle.kernels.linalg.rowwise import normalize_rows
from openset_oracle.kernels.runtime.layout import to_float32_rows

# Full whitening (0.5) would amplify noise, and none would hide the directions that no known class uses.
_WHITENING_POWER = 0.25
_RIDGE = 1e-3
_PRIOR_ROWS_PER_COLUMN = 2


@dataclass(frozen=True, eq=False)
class Embedding:
    """Maps x to `whitening @ (x - origin)`, at unit norm."""

    origin: np.ndarray
    whitening: np.ndarray

    def apply(self, latents: np.ndarray) -> np.ndarray:
        """Return the float32 embedding of each of `latents`."""
        return normalize_rows(get_linear(self.whitening)(to_float32_rows(latents) - self.origin))


def fit_embedding(context: FitContext, known_rows: LabeledRows) -> Embedding:
    """Fit to the within-class covariance of `known_rows`, shrunk towards that of the rows of `context`.

    An encoder's own train rows vary less than new rows do, so they count only as a prior.
    """
    known_context = replace(context, split="val", rows=known_rows, cache=MemoCache())
    prior_count = _PRIOR_ROWS_PER_COLUMN * known_rows.latents.shape[1]
    known_fraction = len(known_rows) / (len(known_rows) + prior_count)
    covariance = known_fraction * get_pooled_covariance(known_context, False)
    covariance += (1 - known_fraction) * get_pooled_covariance(context, False)
    # Measurements have no common unit, so their columns are standardized first.
    scales = np.ones(len(covariance)) if has_common_unit(context) else np.sqrt(np.diag(covariance))
    scales[scales <= 0] = scales.max() or 1.0
    variances, directions = np.linalg.eigh(covariance / np.outer(scales, scales))
    variances = variances.clip(0) / (variances.mean() or 1.0) + choose_ridge(context, _RIDGE)
    whitening = (directions * variances**-_WHITENING_POWER).T / scales
    return Embedding(get_global_mean(known_context).astype(np.float32), to_float32_rows(whitening))


def apply_kernel(cosines: np.ndarray, sharpness: float) -> np.ndarray:
    """Return the Gaussian kernel of unit vectors, from their `cosines`."""
    similarities = cosines - 1
    similarities *= np.float32(sharpness)
    return np.exp(similarities, out=similarities)
