"""The argument of an oracle's fit function.

    def fit_x(context: OracleFitContext, *, parameter: Count = 1) -> XState
    def score_x(state: XState, batch: FeatureBatch, execution: ExecutionContext) -> np.ndarray

An oracle does not know where its rows come from. `scoring.folds` selects them from the val or the test split.
"""

from dataclasses import dataclass

import numpy as np

from openset_oracle.detectors.base import ClassInfo, LabeledRows, MissingInputError
from openset_oracle.kernels.runtime.threads import WorkerPool


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Labelled known and unknown rows.

    The latents are `source_latents[train_mask]`, and are copied only while an oracle needs them. The other
    arrays have one value for each training row.
    """

    source_latents: np.ndarray
    train_mask: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None
    targets: np.ndarray  # 0 for all unknown classes, and consecutive integers from 1 for the known classes.

    def __len__(self) -> int:
        return len(self.labels)

    def get_latents(self) -> np.ndarray:
        """Return the latents, which must not be modified."""
        return self.source_latents if self.train_mask.all() else self.copy_latents()

    def copy_latents(self) -> np.ndarray:
        """Return a new array with the latents."""
        return self.source_latents[self.train_mask]


def create_training_set(rows: LabeledRows, train_mask: np.ndarray, classes: ClassInfo) -> TrainingSet:
    """Return a training set, or raise `MissingInputError` if it would lack known or unknown rows.

    Args:
        rows: The rows of one split.
        train_mask: Which of them to train on.
        classes: Determines which labels are known.
    """
    labels = rows.labels[train_mask]
    is_known = classes.is_known(labels)
    if is_known.all() or not is_known.any():
        raise MissingInputError(
            "too-few-oracle-rows", "an oracle requires more rows or groups, of both known and unknown classes"
        )
    targets = np.unique(np.where(is_known, labels, -1), return_inverse=True)[1]
    groups = None if rows.groups is None else rows.groups[train_mask]
    return TrainingSet(rows.latents, train_mask, labels, groups, targets)


@dataclass(frozen=True)
class OracleFitContext:
    """The rows to train on, the seed of every random choice, and the threads to compute on."""

    training_set: TrainingSet
    seed: int
    workers: WorkerPool
