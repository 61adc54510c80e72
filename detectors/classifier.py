"""Give a row its known class: that of its largest logit or, without logits, of the nearest class mean."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from openset_oracle.detectors.base import FeatureBatch
from openset_oracle.kernels.neighbors.search import NeighborIndex
from openset_oracle.kernels.runtime.threads import WorkerPool

# The label of every row if there are neither logits nor train rows. Its name is "known".
NO_CLASS = -1


@dataclass(frozen=True, eq=False)
class Classifier:
    """Each label is an index into `names`.

    Args:
        names: The names of the store's classes. Those of unknown classes are empty.
        logit_labels: The label of each logit column, or `NO_CLASS` if it is not a known class.
        mean_labels: The label of each row of `means`.
        means: The class means of the train rows, for rows without logits.
    """

    names: list[str]
    logit_labels: np.ndarray | None
    mean_labels: np.ndarray | None = None
    means: np.ndarray | None = None

    @cached_property
    def _name_array(self) -> np.ndarray:
        return np.array([*self.names, "known"])

    @cached_property
    def _mean_index(self) -> NeighborIndex | None:
        return None if self.means is None else NeighborIndex(self.means, WorkerPool(1))

    def get_names(self, labels: np.ndarray | int) -> np.ndarray:
        """Return the class name of each of `labels`."""
        return self._name_array[labels]

    def list_labels(self) -> list[int]:
        """Return the labels that it can predict for rows like the store's."""
        if self.logit_labels is not None:
            return self.logit_labels[self.logit_labels != NO_CLASS].tolist()
        return [NO_CLASS] if self.mean_labels is None else self.mean_labels.tolist()

    def predict_from_logits(self, batch: FeatureBatch, workers: WorkerPool) -> np.ndarray | None:
        """Return the known label with the largest logit in `batch`, or None if that is undetermined."""
        if self.logit_labels is None or not batch.logit_count:
            return None
        labels, is_known = self.logit_labels, self.logit_labels != NO_CLASS

        def predict_block(logits: np.ndarray) -> np.ndarray:
            return np.where(is_known, logits, -np.inf).argmax(axis=1)

        return batch.cache.get_or_compute(
            (Classifier, labels.tobytes()), lambda: labels[batch.map_logits(predict_block, workers)]
        )

    def predict_labels(self, batch: FeatureBatch, workers: WorkerPool) -> np.ndarray:
        """Return the label of each row of `batch`, computed on `workers`."""
        if (labels := self.predict_from_logits(batch, workers)) is not None:
            return labels
        if self.mean_labels is None or self._mean_index is None:
            return np.full(len(batch), NO_CLASS)
        return self.mean_labels[self._mean_index.query(batch.latents, 1, workers).indices[:, 0]]
