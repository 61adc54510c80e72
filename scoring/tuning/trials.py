"""Measure candidate requests on labelled val rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from openset_oracle.detectors.base import FeatureBatch, LabeledRows, MemoCache, MissingInputError
from openset_oracle.detectors.grouping import assign_folds, select_sample_mask
from openset_oracle.detectors.requests import Request
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring.fitting import ReferenceData, run_detector
from openset_oracle.scoring.statistics.metrics import compute_auroc

# With this many known and as many unknown rows, a difference of AUROCs has a standard error near 0.002.
_MAX_ROWS_PER_KIND = 3000


class _Task(NamedTuple):
    data: ReferenceData
    batch: FeatureBatch
    is_unknown: np.ndarray


@dataclass(eq=False)
class Trial:
    """Fits on `data`, and scores the val `rows`, which are known and unknown, on `workers`."""

    data: ReferenceData
    rows: LabeledRows
    workers: WorkerPool

    def iter_scores(self, candidates: Sequence[Request]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield the index of each of `candidates` that can run, its scores, and which rows are unknown.

        If none can run, raise the error of the first.
        """
        errors = {}
        # A search for more neighbors precedes those for fewer, which reuse it.
        order = sorted(range(len(candidates)), key=lambda index: -candidates[index].neighbor_count)
        for completed_count, index in enumerate(order, 1):
            request = candidates[index]
            try:
                # A user's function declares nothing, so it may read the val rows.
                uses_val = request.fits_on_val or request.method.is_user_defined
                data, batch, is_unknown = self._halved_task if uses_val else self._whole_task
                yield index, run_detector(request, data, [batch], self.workers.without_progress()), is_unknown
            except MissingInputError as error:
                errors[index] = error
            if self.workers.progress:
                self.workers.progress(completed_count / len(order))
        if len(errors) == len(candidates):
            raise errors[0]

    def find_best(self, candidates: Sequence[Request]) -> Request:
        """Return the first of `candidates` with the highest AUROC."""
        aurocs = np.full(len(candidates), np.nan)
        for index, scores, is_unknown in self.iter_scores(candidates):
            aurocs[index] = compute_auroc(scores, is_unknown)
        return candidates[int(np.nanargmax(aurocs))]

    @cached_property
    def _whole_task(self) -> _Task:
        return self._create_task(self.rows, np.ones(len(self.rows), bool))

    @cached_property
    def _halved_task(self) -> _Task:
        rows, is_known = self.rows, self.data.classes.is_known(self.rows.labels)
        is_scored = assign_folds(rows.labels, rows.groups, is_known, 2, self.data.seed) == 0
        fit_mask = ~np.isin(rows.hashes, rows.hashes[is_scored])
        if not fit_mask.any() or len(np.unique(is_known[is_scored])) < 2:
            raise MissingInputError("indivisible-val-rows", "the val rows or groups are too few to halve")
        return self._create_task(rows.select_rows(fit_mask), is_scored)

    def _create_task(self, fit_rows: LabeledRows, is_scored: np.ndarray) -> _Task:
        is_unknown, mask = ~self.data.classes.is_known(self.rows.labels), np.zeros(len(self.rows), bool)
        for is_kind in (is_scored & is_unknown, is_scored & ~is_unknown):
            mask[is_kind] = select_sample_mask(int(is_kind.sum()), _MAX_ROWS_PER_KIND)
        batch = self.rows.features.select_rows(mask)
        batch = replace(batch, latents=to_float32_rows(batch.latents), cache=MemoCache())
        return _Task(self.data.create_trial(fit_rows, self.workers), batch, is_unknown[mask])
