"""OpenMax (Bendale and Boult, 2016).

Each of a row's `top` largest logits z gives the fraction F(d) (top - rank) / top of its value to a logit for
the unknown class. Here d is the distance from z to that class's mean logits, and F is the CDF of a Weibull
distribution that is fitted to the `tail` largest distances of the class's reference rows.
"""

from dataclasses import dataclass

import numpy as np

from openset_oracle.detectors.base import ExecutionContext, FeatureBatch, FitContext, MissingInputError
from openset_oracle.detectors.grouping import group_rows_by_label
from openset_oracle.detectors.parameters import Count
from openset_oracle.detectors.softmax import compute_energies
from openset_oracle.kernels.linalg.moments import compute_class_sums, convert_sums_to_means
from openset_oracle.kernels.linalg.openmax import revise_logits
from openset_oracle.kernels.linalg.rowwise import compute_row_statistics

# As in the authors' libMR, a tail is shifted to start at this value before it is fitted.
_TAIL_START = 10_000.0
_BISECTION_STEPS = 45


@dataclass(frozen=True, eq=False)
class OpenMaxState:
    """Each array has one row or value for each logit column."""

    mean_logits: np.ndarray
    tail_shifts: np.ndarray
    weibull_shapes: np.ndarray
    weibull_scales: np.ndarray
    top_count: int


def fit_weibull(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the maximum-likelihood shape and scale for each row of positive `samples`. NaN is missing."""
    row_max = np.nanmax(samples, axis=1)
    log_samples = np.nan_to_num(np.log(samples / row_max[:, None]))
    is_present = ~np.isnan(samples)
    counts = is_present.sum(axis=1)
    # The likelihood's derivative decreases with the shape, so bisection on log(shape) finds its root.
    low, high = np.full(len(samples), -10.0), np.full(len(samples), 30.0)
    for _ in range(_BISECTION_STEPS):
        log_shapes = (low + high) / 2
        powers = np.exp(np.exp(log_shapes)[:, None] * log_samples) * is_present
        weighted_mean = (powers * log_samples).sum(axis=1) / powers.sum(axis=1)
        is_increasing = np.exp(-log_shapes) + log_samples.sum(axis=1) / counts > weighted_mean
        low, high = np.where(is_increasing, log_shapes, low), np.where(is_increasing, high, log_shapes)
    return np.exp(log_shapes), row_max * (powers.sum(axis=1) / counts) ** np.exp(-log_shapes)


def fit_openmax(context: FitContext, *, tail: Count = 20, top: Count = 3) -> OpenMaxState:
    """Fit each class's mean logits and Weibull tail on its correctly classified reference rows."""
    class_count, columns = context.logit_count, context.get_logit_columns()
    class_sums = np.zeros((class_count, class_count))
    for row_slice, logits in context.iter_logit_blocks():
        is_correct = logits.argmax(axis=1) == columns[row_slice]
        columns[row_slice] = np.where(is_correct, columns[row_slice], -1)
        class_sums += compute_class_sums(logits, columns[row_slice], class_count, context.workers)
    if (columns < 0).all():
        raise MissingInputError("no-correct-rows", f"the model classifies no {context.split} row correctly")
    mean_logits = convert_sums_to_means(class_sums, columns).astype(np.float32)

    def compute_squared_distances(logits: np.ndarray, block_columns: np.ndarray) -> np.ndarray:
        return compute_row_statistics(logits, mean_logits, block_columns).squared_distances

    distances = np.sqrt(context.map_logits(compute_squared_distances, columns.clip(0)))
    # A class without rows gets a tail at distance 0, which every row exceeds.
    tails = np.full((class_count, min(tail, len(columns))), np.nan)
    tails[:, 0] = 0
    for column, row_indices in group_rows_by_label(columns).items():
        if column >= 0:
            largest_distances = np.sort(distances[row_indices])[-tail:]
            tails[column, : len(largest_distances)] = largest_distances
    shifts = _TAIL_START - tails[:, 0]
    shapes, scales = fit_weibull(tails + shifts[:, None])
    return OpenMaxState(mean_logits, shifts, shapes, scales, min(top, class_count))


def score_openmax(state: OpenMaxState, batch: FeatureBatch, execution: ExecutionContext) -> np.ndarray:
    """The log-odds of the unknown class."""
    tails = state.tail_shifts, state.weibull_shapes, state.weibull_scales

    def score_block(logits: np.ndarray) -> np.ndarray:
        revised_logits, unknown_logits = revise_logits(logits, state.mean_logits, tails, state.top_count)
        return unknown_logits - compute_energies(revised_logits)

    return batch.map_logits(score_block, execution.workers)
