"""One isolation forest for each known class (Liu et al., 2008).

A forest's score is 2^(-mean path length / c(sample size)), and a row's score is the minimum over the forests.
"""

from dataclasses import dataclass
from itertools import compress
from typing import Literal

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.detectors.base import ExecutionContext, FeatureBatch, FitContext
from openset_oracle.detectors.grouping import compute_median_class_size, group_rows_by_label
from openset_oracle.detectors.parameters import Count
from openset_oracle.kernels.trees.isolation import (
    IsolationConfig,
    IsolationForests,
    fit_isolation_forests,
    fit_score_isolation_forests,
    score_isolation_forests,
)

# A class with this many rows always gets a forest.
_SUFFICIENT_ROW_COUNT = 6


@dataclass(frozen=True, eq=False)
class IforestState:
    forests: IsolationForests


def _select_class_rows(context: FitContext) -> list[np.ndarray]:
    """Return the reference row indices of each class that is large enough for a forest."""
    labels = context.rows.labels
    classes, class_index_by_row, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    # The forest of a very small class scores about 0.5 everywhere, which would cap the minimum.
    is_too_small = class_sizes < min(_SUFFICIENT_ROW_COUNT, compute_median_class_size(class_index_by_row) / 2)
    if is_too_small.any():
        context.emit(
            Diagnostic(
                "iforest-small-classes",
                "iforest has no forest for {class_count:count:class} with too few rows: {classes:list}.",
                class_count=int(is_too_small.sum()),
                classes=context.classes.get_names(classes[is_too_small]),
            )
        )
    return list(compress(group_rows_by_label(labels).values(), ~is_too_small))


def _create_config(trees: int, samples: int, depth: int | Literal["full"]) -> IsolationConfig:
    return IsolationConfig(trees, samples, samples if depth == "full" else depth)


def fit_iforest(
    context: FitContext, *, trees: Count = 100, samples: Count = 256, depth: Count | Literal["full"] = 8
) -> IforestState:
    """Grow `trees` trees for each class, each on `samples` rows and to at most `depth` levels."""
    class_rows, config = _select_class_rows(context), _create_config(trees, samples, depth)
    return IforestState(
        fit_isolation_forests(context.rows.latents, class_rows, config, context.seed, context.workers)
    )


def score_iforest(state: IforestState, batch: FeatureBatch, execution: ExecutionContext) -> np.ndarray:
    """The minimum of the forests' anomaly scores."""
    return score_isolation_forests(state.forests, batch.latents, execution.workers)


def fit_score_iforest(
    context: FitContext, batch: FeatureBatch, *, trees: int, samples: int, depth: int | Literal["full"]
) -> np.ndarray:
    """Fit and score in one pass, which keeps the trees of only a few classes in memory at a time."""
    class_rows, config = _select_class_rows(context), _create_config(trees, samples, depth)
    return fit_score_isolation_forests(
        context.rows.latents, class_rows, batch.latents, config, context.seed, context.workers
    )
