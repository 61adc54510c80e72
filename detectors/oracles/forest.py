"""Random forest oracles (Garrepalli et al.). The score is the trees' mean probability of unknown."""

from dataclasses import dataclass

import numpy as np

from openset_oracle.detectors.base import ExecutionContext, FeatureBatch, MissingInputError
from openset_oracle.detectors.oracles.base import OracleFitContext
from openset_oracle.detectors.parameters import Count
from openset_oracle.kernels.trees.binning import bin_columns
from openset_oracle.kernels.trees.forest import (
    MAX_ROW_COUNT,
    Forest,
    fit_forest,
    fit_predict_forest,
    predict_forest,
)

_DEFAULT_TREE_COUNT = 1000


@dataclass(frozen=True, eq=False)
class ForestState:
    forest: Forest


def _get_targets(context: OracleFitContext, is_binary: bool) -> np.ndarray:
    targets = context.training_set.targets
    if len(targets) > MAX_ROW_COUNT:
        raise MissingInputError("too-many-forest-rows", f"a forest accepts at most {MAX_ROW_COUNT:,} rows")
    return targets.clip(0, 1) if is_binary else targets


def _fit_state(context: OracleFitContext, tree_count: int, is_binary: bool) -> ForestState:
    targets = _get_targets(context, is_binary)
    latents = context.training_set.get_latents()
    return ForestState(fit_forest(latents, targets, tree_count, context.seed, context.workers))


def _fit_and_score(
    context: OracleFitContext, batch: FeatureBatch, tree_count: int, is_binary: bool
) -> np.ndarray:
    """Grow only the nodes that a row of `batch` reaches. Forests on the same rows share the binning."""
    targets, training_set = _get_targets(context, is_binary), context.training_set
    binned = batch.cache.get_or_compute(
        (bin_columns, training_set),
        lambda: bin_columns(training_set.get_latents(), batch.latents, context.workers),
    )
    return fit_predict_forest(binned, targets, tree_count, context.seed, context.workers)


def fit_binary_forest(context: OracleFitContext, *, trees: Count = _DEFAULT_TREE_COUNT) -> ForestState:
    """Grow `trees` trees on two classes: known and unknown."""
    return _fit_state(context, trees, is_binary=True)


def fit_multiclass_forest(context: OracleFitContext, *, trees: Count = _DEFAULT_TREE_COUNT) -> ForestState:
    """Grow `trees` trees on each known class, and one class for all unknown rows."""
    return _fit_state(context, trees, is_binary=False)


def score_forest(state: ForestState, batch: FeatureBatch, execution: ExecutionContext) -> np.ndarray:
    """The probability of the unknown class."""
    return predict_forest(state.forest, batch.latents, execution.workers)


def fit_score_binary_forest(context: OracleFitContext, batch: FeatureBatch, *, trees: int) -> np.ndarray:
    """`fit_binary_forest` and `score_forest` in one pass."""
    return _fit_and_score(context, batch, trees, is_binary=True)


def fit_score_multiclass_forest(context: OracleFitContext, batch: FeatureBatch, *, trees: int) -> np.ndarray:
    """`fit_multiclass_forest` and `score_forest` in one pass."""
    return _fit_and_score(context, batch, trees, is_binary=False)
