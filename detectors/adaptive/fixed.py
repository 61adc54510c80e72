"""The fixed detectors that the learner combines with what it learns. The first is the default, knn."""

from dataclasses import replace

import numpy as np

from openset_oracle.detectors.base import ExecutionContext, FeatureBatch, FitContext
from openset_oracle.detectors.method import REFERENCE_SETTING, Detector, FittedMethod
from openset_oracle.detectors.neighbors import KnnState, find_neighbors
from openset_oracle.kernels.runtime.threads import WorkerPool

_ROWS_PER_BLOCK = 1 << 16  # Bounds the memory of the neighbors.


def _fit_with_defaults(name: str, context: FitContext) -> FittedMethod:
    from openset_oracle.detectors.registry import METHODS  # The registry imports this package.

    method = METHODS[name]
    assert isinstance(method, Detector)
    defaults = {key: setting.default for key, setting in method.settings.items() if key != REFERENCE_SETTING}
    return method.create_fitted(context, method.resolve_settings(defaults, context), name)


def _fit_fixed_detectors(context: FitContext) -> tuple[FittedMethod, ...]:
    """Fit knn, knn with k = 1, mahalanobis and relative-mahalanobis on `context`."""
    knn, *gaussians = (
        _fit_with_defaults(name, context) for name in ("knn", "mahalanobis", "relative-mahalanobis")
    )
    nearest = replace(knn, parameters={**knn.parameters, "k": 1}, state=KnnState(knn.state.space, 1))
    return knn, nearest, *gaussians


def compute_fixed_scores(
    detectors: tuple[FittedMethod, ...], batch: FeatureBatch, workers: WorkerPool
) -> tuple[np.ndarray, np.ndarray]:
    """Return a column of scores for each of `detectors`, and each row's nearest reference row's index."""
    if len(batch) > _ROWS_PER_BLOCK:
        blocks = (
            compute_fixed_scores(detectors, FeatureBatch(batch.latents[row_slice]), workers)
            for row_slice in workers.iter_slices(len(batch), _ROWS_PER_BLOCK)
        )
        scores, indices = map(np.concatenate, zip(*blocks, strict=True))
        return scores, indices
    columns = [detector.compute_scores(batch, ExecutionContext(workers)) for detector in detectors]
    nearest_indices = find_neighbors(detectors[0].state.space, batch, 1, workers).indices[:, 0]
    return np.column_stack(columns).astype(np.float64), nearest_indices.copy()


class FixedScorer:
    """The fixed `detectors` of a context. It scores each row once, for all the fits on that context."""

    def __init__(self, context: FitContext) -> None:
        self.detectors = _fit_fixed_detectors(context)
        self._hashes, self._nearest_indices = np.empty(0, np.uint64), np.empty(0, int)
        self._scores = np.empty((0, len(self.detectors)))

    def score_rows(
        self, batch: FeatureBatch, hashes: np.ndarray, workers: WorkerPool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `compute_fixed_scores` for `batch`, whose rows have `hashes`."""
        if (is_new := ~np.isin(hashes, self._hashes)).any():
            scores, indices = compute_fixed_scores(self.detectors, batch.select_rows(is_new), workers)
            self._hashes = np.concatenate([self._hashes, hashes[is_new]])
            self._scores = np.concatenate([self._scores, scores])
            self._nearest_indices = np.concatenate([self._nearest_indices, indices])
        order = self._hashes.argsort()
        rows = order[np.searchsorted(self._hashes, hashes, sorter=order)]
        return self._scores[rows], self._nearest_indices[rows]
