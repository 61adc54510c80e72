"""A perceptron with one hidden ReLU layer. Its outputs are the unknown class and each known class."""

from dataclasses import dataclass

import numpy as np

from openset_oracle.detectors.base import ExecutionContext, FeatureBatch, MissingInputError
from openset_oracle.detectors.grouping import assign_folds
from openset_oracle.detectors.oracles.base import OracleFitContext
from openset_oracle.detectors.oracles.standardization import ROWS_PER_BLOCK, Standardizer, fit_standardizer
from openset_oracle.detectors.parameters import Count
from openset_oracle.detectors.softmax import compute_energies
from openset_oracle.kernels.linalg.damping import fit_damping
from openset_oracle.kernels.linalg.perceptron import fit_perceptron
from openset_oracle.kernels.linalg.products import get_linear
from openset_oracle.kernels.runtime.threads import limit_blas_threads

# One of this many folds is the validation set for early stopping.
_EARLY_STOPPING_FOLD_COUNT = 10


@dataclass(frozen=True, eq=False)
class MlpState:
    standardizer: Standardizer
    hidden_weight: np.ndarray  # It includes the damping.
    hidden_bias: np.ndarray
    output_weight: np.ndarray
    output_bias: np.ndarray


def _select_validation_rows(context: OracleFitContext) -> np.ndarray:
    """Return the mask of the training rows that are reserved for early stopping."""
    rows, fold_count = context.training_set, _EARLY_STOPPING_FOLD_COUNT
    is_known = rows.targets > 0
    mask = assign_folds(rows.labels, rows.groups, is_known, fold_count, context.seed) == fold_count - 1
    if len(np.unique(is_known[mask])) < 2 or is_known[~mask].all():
        raise MissingInputError(
            "too-few-early-stopping-rows",
            f"early stopping requires {fold_count} known and {fold_count} unknown rows or groups; "
            f"got {np.count_nonzero(is_known)} and {np.count_nonzero(~is_known)} rows",
        )
    return mask


def fit_mlp(context: OracleFitContext, *, hidden: Count = 256, damp: bool = True) -> MlpState:
    """Train `hidden` units on standardized latents. `damp` first shrinks their dominant directions."""
    validation_mask = _select_validation_rows(context)
    standardizer, rows = fit_standardizer(context)
    with limit_blas_threads():
        apply_damping = fit_damping(rows, context.seed) if damp else lambda block: block

        def damp_block(start: int, stop: int) -> None:
            rows[start:stop] = apply_damping(rows[start:stop])

        context.workers.without_progress().run_blocks(damp_block, len(rows), ROWS_PER_BLOCK)
        hidden_weight, hidden_bias, output_weight, output_bias = fit_perceptron(
            rows,
            context.training_set.targets,
            validation_mask,
            hidden,
            context.seed,
            context.workers.progress,
        )
        return MlpState(standardizer, apply_damping(hidden_weight), hidden_bias, output_weight, output_bias)


def score_mlp(state: MlpState, batch: FeatureBatch, execution: ExecutionContext) -> np.ndarray:
    """The log-odds of the unknown class."""
    hidden_layer = get_linear(state.hidden_weight, state.hidden_bias)
    output_layer = get_linear(state.output_weight, state.output_bias)

    def compute_log_odds(rows: np.ndarray) -> np.ndarray:
        logits = output_layer(np.maximum(hidden_layer(rows), 0))
        return logits[:, 0] - compute_energies(logits[:, 1:])

    return state.standardizer.apply_model(compute_log_odds, batch.latents, execution.workers)
