"""Detect an input that is an encoder's train rows followed by its test rows, with nothing to name them."""

import math
from collections.abc import Sequence

import numpy as np

from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.importing.plan import ClassPlan, RowSource

_MAX_ORDER_PROBABILITY = 1e-9
_MAX_SAMPLE_ROWS = 4000
_MAX_SAMPLE_VALUES = 1 << 23
_MIN_ERROR_RATIO = 2
_MIN_Z_SCORE = 4


def count_train_prefix(sources: Sequence[RowSource], classes: ClassPlan) -> int:
    """Return the number of leading rows that the encoder was evidently trained on, or 0.

    Both the order and the values must show it. The rows before the first unknown one are too many for a
    shuffled input, and their classes are far better separated than the same classes are in the later rows.

    Args:
        sources: The row sources, whose splits are drawn.
        classes: The class of each of their rows, and the known classes.
    """
    source = sources[0]
    labels = classes.labels[: source.row_count]
    is_known = np.isin(labels, classes.known)
    prefix_length = int(is_known.argmin())
    if not prefix_length or is_known.mean() ** prefix_length > _MAX_ORDER_PROBABILITY:
        return 0
    latents = Array.concatenate([shard.latents.to_float() for shard in source.shards])
    max_row_count = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // latents.shape[1])
    # Equal class sizes in the prefix and after it make the two error counts comparable.
    is_sampled = np.zeros(len(labels), bool)
    generator = np.random.default_rng(0)
    later_classes = np.unique(labels[prefix_length:][is_known[prefix_length:]])
    for label in later_classes:
        rows = np.flatnonzero(labels == label)
        segments = np.split(rows, [rows.searchsorted(prefix_length)])
        sample_size = min(*map(len, segments), max_row_count // len(later_classes))
        for segment in segments:
            is_sampled[generator.choice(segment, sample_size, replace=False)] = True
    if len(np.unique(labels[is_sampled])) < 2:
        return 0
    sample = latents.select_rows(is_sampled).read()
    prefix_errors, later_errors = map(
        _count_nearest_mean_errors, np.split(sample, 2), np.split(labels[is_sampled], 2)
    )
    is_significant = later_errors - prefix_errors > _MIN_Z_SCORE * math.sqrt(later_errors + prefix_errors)
    return prefix_length if is_significant and later_errors > _MIN_ERROR_RATIO * prefix_errors else 0


def _count_nearest_mean_errors(latents: np.ndarray, labels: np.ndarray) -> int:
    """Return the number of `latents` that are nearest to the mean of another class than their own."""
    latents = latents - latents.mean(axis=0, dtype=np.float64)
    classes = np.unique(labels)
    means = np.stack([latents[labels == label].mean(axis=0) for label in classes])
    distances = (means**2).sum(axis=1) - 2 * latents @ means.T
    return int((classes[distances.argmin(axis=1)] != labels).sum())
