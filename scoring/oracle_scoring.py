"""Fit an oracle on each fold, and combine the folds' scores into one score for each test row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from openset_oracle.detectors.base import ExecutionContext, FeatureBatch
from openset_oracle.detectors.method import HeldOutOracle, HeldOutSettings, Oracle
from openset_oracle.detectors.oracles.base import OracleFitContext
from openset_oracle.detectors.registry import METHODS
from openset_oracle.kernels.runtime.threads import WorkerPool, limit_blas_threads
from openset_oracle.scoring.folds import FoldBuilder, OracleFold
from openset_oracle.scoring.statistics.metrics import compute_placements

# A fold's test rows are copied in batches of this many values, since several folds may run in parallel.
_VALUES_PER_BATCH = 1 << 21


@dataclass(frozen=True, eq=False)
class OracleRunner:
    """Runs `oracle`, with `parameters`, on the folds of `builder`."""

    oracle: Oracle
    parameters: Mapping[str, Any]
    builder: FoldBuilder

    def score_test_rows(self, folds: Sequence[OracleFold], workers: WorkerPool) -> np.ndarray:
        """Return each test row's score from the one of `folds` that has it, computed on `workers`."""
        scores = np.empty(len(self.builder.test_rows))
        for fold, fold_scores in zip(folds, self.score_folds(folds, workers), strict=True):
            scores[fold.test_mask] = fold_scores
        return scores

    def score_folds(self, folds: Sequence[OracleFold], workers: WorkerPool) -> list[np.ndarray]:
        """Return the scores of the test rows of each of `folds`, computed on `workers`."""
        fold_count = len(folds)
        if self.oracle.is_single_threaded and fold_count > 1:
            fold_workers = workers.without_progress()
            with limit_blas_threads():
                return list(
                    workers.map_blocks(
                        lambda index, _: self._score_fold(folds[index], fold_workers), fold_count, 1
                    )
                )
        return [
            self._score_fold(fold, workers.with_progress_range(index / fold_count, (index + 1) / fold_count))
            for index, fold in enumerate(folds)
        ]

    def _score_fold(self, fold: OracleFold, workers: WorkerPool) -> np.ndarray:
        context = OracleFitContext(fold.training_set, self.builder.seed, workers)
        latents, has_all_rows = self.builder.test_rows.latents, fold.test_mask.all()
        if has_all_rows or self.oracle.fit_score is not None:
            batch = FeatureBatch(latents if has_all_rows else latents[fold.test_mask], cache=fold.cache)
            return self.oracle.compute_scores(context, [batch], self.parameters, workers)
        score_batch = self.oracle.create_fitted(context, self.parameters).compute_scores
        execution = ExecutionContext(workers.without_progress())
        row_indices = np.flatnonzero(fold.test_mask)
        row_slices = workers.iter_slices(len(row_indices), max(1, _VALUES_PER_BATCH // latents.shape[1]))
        return np.concatenate(
            [
                score_batch(FeatureBatch(latents[row_indices[row_slice]]), execution)
                for row_slice in row_slices
            ]
        )


def score_held_out(
    method: HeldOutOracle, settings: HeldOutSettings, builder: FoldBuilder, workers: WorkerPool
) -> np.ndarray:
    """Return each test row's rank among its fold's known rows, from 0 to 1, which makes folds comparable.

    Args:
        method: The registry entry, which names the oracle of each model.
        settings: Its settings, after `resolve_settings`.
        builder: Builds the folds.
        workers: The threads, and the callback for progress.
    """
    oracle_name, overrides = method.models[settings.model]
    oracle = METHODS[oracle_name]
    assert isinstance(oracle, Oracle)
    parameters = {name: overrides.get(name, setting.default) for name, setting in oracle.settings.items()}
    folds, output_masks = zip(*builder.create_held_out_folds(settings.folds), strict=True)
    scores_by_fold = OracleRunner(oracle, parameters, builder).score_folds(folds, workers)
    ranks = np.empty(len(builder.test_rows))
    for fold, output_mask, scores in zip(folds, output_masks, scores_by_fold, strict=True):
        known_scores = scores[builder.is_known[fold.test_mask]]
        ranks[output_mask] = compute_placements(scores[output_mask[fold.test_mask]], known_scores)
    return ranks
