"""Rules that choose a setting from the reference rows. A registry entry names them in `auto_settings`.

A rule takes the `FitContext` and the setting's published default, and returns the value to use. It returns
that default wherever it suits the rows.
"""

import numpy as np

from openset_oracle.detectors.base import FitContext, memoize
from openset_oracle.detectors.gaussian import compute_vim_eigensystem
from openset_oracle.detectors.grouping import compute_median_class_size, select_sample_mask

_SAMPLE_ROW_COUNT = 1024
_MIN_EMBEDDING_WIDTH = 32
_MAX_COLUMN_SPREAD_RATIO = 10
_MAX_MEAN_ENERGY_FRACTION = 0.9
_MAX_STANDARDIZED_MEAN_ENERGY_FRACTION = 0.1
_RARE_CLASS_K_DIVISOR = 8
_MAX_BALANCED_K_FACTOR = 4
_MIN_LOF_K = 5
_MIN_LOF_CLASS_SIZE = 3
_RANK_TOLERANCE = 1e-12  # Of the largest eigenvalue. The rounding of float32 rows is below it.
_MIN_RANK_FRACTION = 0.75
_SMALL_SAMPLE_RIDGE = 0.1
_SMALL_SAMPLE_FOLD_COUNT = 5


def _get_class_sizes(context: FitContext) -> np.ndarray:
    counts = np.bincount(context.rows.labels)
    return counts[counts > 0]


def choose_neighbor_count(context: FitContext, default: int) -> int:
    """Return a k at which the neighbors of a row of the smallest class are still of that class."""
    sizes = _get_class_sizes(context)
    min_size = int(sizes.min())
    if min_size >= 2 * default:
        return default
    # A rare class is also sparser than the others, which set the threshold. A low k reduces that gap.
    is_rare = 2 * min_size < sizes.max()
    return max(1, min_size // (_RARE_CLASS_K_DIVISOR if is_rare else 2))


def choose_balancing(context: FitContext, default: bool) -> bool:
    """Balance the classes if one has under half the rows of the median row's class."""
    return default or bool(
        2 * _get_class_sizes(context).min() < compute_median_class_size(context.rows.labels)
    )


def choose_knn_neighbor_count(context: FitContext, default: int) -> int:
    """Return a k that is at most half of a class, and of which a balanced rare class has one row or more."""
    min_size, median_size = _get_class_sizes(context).min(), compute_median_class_size(context.rows.labels)
    if not choose_balancing(context, False):
        return max(1, min(default, int(min_size) // 2))
    k = np.clip(median_size / min_size, default, _MAX_BALANCED_K_FACTOR * default)
    return int(min(k, median_size / 2))


def choose_lof_neighbor_count(context: FitContext, default: int) -> int:
    """Return a k at which the smallest class has a density of its own. A very low k would be noisy."""
    sizes = _get_class_sizes(context)
    min_size = int(sizes[sizes >= _MIN_LOF_CLASS_SIZE].min(initial=default + 1))
    k = default if min_size > default else max(_MIN_LOF_K, min_size // 2)
    return max(1, min(k, len(np.unique(context.rows.hashes)) - 1))


@memoize
def _sample_latents(context: FitContext) -> np.ndarray:
    latents = context.rows.latents
    return latents[select_sample_mask(len(latents), _SAMPLE_ROW_COUNT)].astype(np.float64)


def _compute_mean_energy_fraction(sample: np.ndarray) -> float:
    """Return the fraction of the rows' squared norm that is in their mean."""
    return float(np.square(sample.mean(axis=0)).sum() / np.square(sample).sum(axis=1).mean())


def has_common_unit(context: FitContext) -> bool:
    """Return whether the reference rows are an encoder's output, or measurements that resemble one."""
    features = context.rows.features
    if features.is_embedding is not None:
        return features.is_embedding
    if features.latents.shape[1] < _MIN_EMBEDDING_WIDTH:
        return False
    sample = _sample_latents(context)
    spreads = sample.std(axis=0)
    if not spreads.any() or np.mean(sample[sample != 0] % 1 == 0) > 0.5:  # Counts or codes.
        return False
    low_spread, high_spread = np.percentile(spreads[spreads > 0], [10, 90])
    # Rows that lie far from the origin, relative to their spread, have nearly one direction.
    return bool(
        high_spread < _MAX_COLUMN_SPREAD_RATIO * low_spread
        and _compute_mean_energy_fraction(sample) < _MAX_MEAN_ENERGY_FRACTION
    )


def _is_rescaled(sample: np.ndarray) -> bool:
    """Return whether the columns were standardized or min-max scaled, perhaps together with other rows."""
    if sample.min() >= 0 and sample.max() <= 1 + 1e-6:
        return bool(np.median(sample.max(axis=0)) > 0.5)
    is_centered = _compute_mean_energy_fraction(sample) < _MAX_STANDARDIZED_MEAN_ENERGY_FRACTION
    return bool(is_centered and 0.5 < np.median(sample.std(axis=0)) < 1.25)


def choose_normalization(context: FitContext, default: bool) -> bool:
    """Scale embeddings to unit norm, but not measurements, whose magnitude is information."""
    if not default or not has_common_unit(context):
        return False
    return context.rows.features.is_embedding or not _is_rescaled(_sample_latents(context))


def _is_small_sample(context: FitContext) -> bool:
    """Return whether the reference rows are wide, and too few to estimate their smallest variances."""
    row_count, width = context.rows.latents.shape
    return width >= _MIN_EMBEDDING_WIDTH and row_count - len(_get_class_sizes(context)) < 2 * width


def choose_ridge(context: FitContext, default: float) -> float:
    """Return a larger ridge for a small sample, if its columns have a common unit for it."""
    return _SMALL_SAMPLE_RIDGE if _is_small_sample(context) and has_common_unit(context) else default


def choose_residual_fold_count(context: FitContext, default: int) -> int:
    """Cross-validate the scale of the residual for a small sample."""
    return _SMALL_SAMPLE_FOLD_COUNT if _is_small_sample(context) else default


def choose_principal_count(context: FitContext, default: str) -> int:
    """Return half the width, or half the rank if that would leave the reference rows little residual."""
    variances = compute_vim_eigensystem(context).variances
    width, rank = len(variances), int((variances > _RANK_TOLERANCE * variances[-1]).sum())
    return width // 2 if rank >= _MIN_RANK_FRACTION * width else max(min(1, width - 1), rank // 2)
