"""Choose the calibration rows, mix them into the batch, and score both with the adaptive learner.

No step distinguishes a calibration row from a batch row, which keeps the known rows of both exchangeable
(AdaDetect: Marandon, Lei, Mary and Roquain, 2024).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.detectors.adaptive.learner import AdaptiveFit, AdaptiveState, fit_adaptive, score_adaptive
from openset_oracle.detectors.base import (
    ExecutionContext,
    FeatureBatch,
    FitContext,
    LabeledRows,
    MemoCache,
    MissingInputError,
    concatenate_batches,
)
from openset_oracle.detectors.gaussian import get_class_means
from openset_oracle.detectors.grouping import assign_folds, select_sample_mask
from openset_oracle.kernels.neighbors.search import NeighborIndex
from openset_oracle.kernels.runtime.threads import WorkerPool, divide_round_up
from openset_oracle.scoring.discoveries.batch import UnlabelledBatch
from openset_oracle.scoring.serving.reference import ReferenceStore
from openset_oracle.scoring.validation.near_copies import MAX_NATURAL_DUPLICATE_FRACTION

MIN_VAL_ROW_COUNT = 20
MIN_VAL_GROUP_COUNT = 4
_TARGET_CALIBRATION_COUNT = 600
_TARGET_CALIBRATION_COUNT_PER_CLASS = 20
_TARGET_CALIBRATION_GROUP_COUNT = 100
# A batch of more than twice this many rows is learned from samples of this size.
_SAMPLE_ROW_COUNT = 25_000
_ROWS_PER_BLOCK = 1 << 16


@dataclass(frozen=True, eq=False)
class KnownRows:
    """The store's known rows.

    Args:
        context: The rows that the fixed detectors are fitted on.
        held_out: Val rows that neither those nor the encoder were fitted on, with their repeats.
        distinct_rows: The same rows without their repeats.
        hashes: The hashes of all known train and val rows.
    """

    context: FitContext
    held_out: LabeledRows
    distinct_rows: LabeledRows
    hashes: np.ndarray


class Split(NamedTuple):
    """The roles of the held-out val rows, and of the rows of a batch.

    Args:
        training_rows: The val rows that the learner takes as known.
        calibration: Those that are mixed into the batch.
        is_copy: Whether a known row of the store has the same latents as each batch row.
        is_excluded: Whether such a row is learned from. The calibration rows exclude the same latents.
        has_chance_repeats: Whether independent rows are often equal, as with counts. Each repeat is then an
            observation of its own, on both sides.
    """

    training_rows: LabeledRows
    calibration: LabeledRows
    is_copy: np.ndarray
    is_excluded: np.ndarray
    has_chance_repeats: bool


class BatchScores(NamedTuple):
    """The scores of the calibration rows and of all batch rows, and the state that scores later rows."""

    calibration: np.ndarray
    batch: np.ndarray
    state: AdaptiveState


def select_known_rows(reference: ReferenceStore) -> KnownRows:
    """Return the known rows of `reference`. Without train rows, a third of the val rows replace them."""
    data, val_rows = reference.data, reference.partition.rows
    mask = reference.is_candidate
    try:
        context = data.get_context("train", reference.workers)
    except MissingInputError:
        is_reference = mask & (assign_folds(val_rows.labels, val_rows.groups, mask, 3, data.seed) == 0)
        rows = reference.select_val_rows(is_reference)
        context = FitContext("val", rows, data.classes, data.seed, reference.workers, data.emit)
    held_out = reference.select_val_rows(mask & ~np.isin(val_rows.hashes, context.rows.hashes))
    distinct_rows = _select_distinct_rows(held_out)
    _check_row_count(distinct_rows)
    known_val_hashes = val_rows.hashes[data.classes.is_known(val_rows.labels)]
    return KnownRows(
        context, held_out, distinct_rows, np.concatenate([context.rows.hashes, known_val_hashes])
    )


def _select_distinct_rows(rows: LabeledRows) -> LabeledRows:
    mask = np.zeros(len(rows), bool)
    mask[np.unique(rows.hashes, return_index=True)[1]] = True
    return rows.select_rows(mask)


def split_rows(known_rows: KnownRows, batch: UnlabelledBatch) -> Split:
    """Divide the held-out `known_rows` into training rows and the calibration rows of `batch`."""
    is_copy, rows = np.isin(batch.hashes, known_rows.hashes), known_rows.held_out
    batch_row_count, seed = int(batch.is_first.sum()), known_rows.context.seed
    distinct_rows = known_rows.distinct_rows
    repeat_fraction = min(is_copy[batch.is_first].mean(), 1 - len(distinct_rows) / len(rows))
    has_chance_repeats = bool(repeat_fraction > MAX_NATURAL_DUPLICATE_FRACTION)
    mask = select_calibration_mask(rows, batch_row_count, seed)
    is_calibration = mask & ~np.isin(rows.hashes, rows.hashes[~mask])
    if not has_chance_repeats or is_calibration.sum() < MIN_VAL_ROW_COUNT:
        rows, has_chance_repeats = distinct_rows, False
        mask = is_calibration = select_calibration_mask(rows, batch_row_count, seed)
    calibration = rows.select_rows(is_calibration)
    is_excluded = is_copy & ~np.isin(batch.hashes, calibration.hashes)
    return Split(rows.select_rows(~mask), calibration, is_copy, is_excluded, has_chance_repeats)


def _check_row_count(rows: LabeledRows) -> None:
    if len(rows) < MIN_VAL_ROW_COUNT:
        raise InputError(
            f"discover requires {MIN_VAL_ROW_COUNT} distinct known val rows that nothing is fitted on; got "
            f"{len(rows)}. Supply more, as with oracle import --val."
        )
    if rows.groups is not None and (group_count := len(np.unique(rows.groups))) < MIN_VAL_GROUP_COUNT:
        raise InputError(
            f"discover requires {MIN_VAL_GROUP_COUNT} groups of known val rows; got {group_count}. Supply "
            "more, as with oracle import --val."
        )


def select_calibration_mask(rows: LabeledRows, batch_row_count: int, seed: int) -> np.ndarray:
    """Return a random sample of the groups or else the `rows`, to calibrate `batch_row_count` rows.

    More calibration rows allow smaller p-values, but they dilute the pool and leave fewer rows to train on.
    """
    units = np.arange(len(rows)) if rows.groups is None else np.unique(rows.groups, return_inverse=True)[1]
    unit_count, class_count = units.max() + 1, len(np.unique(rows.labels))
    min_row_count = max(_TARGET_CALIBRATION_COUNT, _TARGET_CALIBRATION_COUNT_PER_CLASS * class_count)
    fraction = max(
        min(1 / 3, batch_row_count / 2 / len(rows)),
        min(1 / 2, max(min_row_count / len(rows), _TARGET_CALIBRATION_GROUP_COUNT / unit_count)),
    )
    return np.random.default_rng(seed).permutation(unit_count)[units] < round(fraction * unit_count)


@dataclass(frozen=True, eq=False)
class Learner:
    """Fits the adaptive detector on `training_rows` against a pool, with the rows of `context`."""

    reference: ReferenceStore
    context: FitContext
    training_rows: LabeledRows

    def predict_classes(self, batch: FeatureBatch, other_batch: FeatureBatch) -> np.ndarray:
        """Return the class index of each row of `batch`, from the arrays that `other_batch` has too."""
        classifier = self.reference.classifier
        if missing_names := batch.stored_arrays.keys() - other_batch.stored_arrays.keys():
            arrays = {name: array for name, array in batch.stored_arrays.items() if name not in missing_names}
            batch = replace(batch, stored_arrays=arrays, cache=MemoCache())
        return classifier.predict_labels(batch, self.reference.workers) % (len(classifier.names) + 1)

    def compute_ambiguity(self, batch: FeatureBatch) -> np.ndarray:
        """Return the distance to the nearest class mean over that to the second, for each row of `batch`."""
        means, workers = get_class_means(self.context, normalize=False).means, self.reference.workers
        distances = NeighborIndex(means, workers).query(batch.latents, min(2, len(means)), workers).distances
        return distances[:, 0] / (distances[:, 1] + 1e-30) if len(means) > 1 else distances[:, 0]

    def fit_pool(self, pool: FeatureBatch, groups: np.ndarray | None, workers: WorkerPool) -> AdaptiveFit:
        """Learn from `pool`, whose rows have `groups`, on `workers`."""
        return fit_adaptive(replace(self.context, workers=workers), self.training_rows, pool, groups)

    def fit_rows(self, batch: UnlabelledBatch, mask: np.ndarray, workers: WorkerPool) -> AdaptiveFit:
        """Learn from the rows of `batch` in `mask`, with no calibration rows, on `workers`."""
        groups = None if batch.groups is None else batch.groups[mask]
        return self.fit_pool(batch.features.select_rows(mask), groups, workers)

    def fit_sample(self, batch: UnlabelledBatch, mask: np.ndarray, workers: WorkerPool) -> AdaptiveState:
        """Learn from a sample of the rows of `batch` in `mask`, with no calibration rows, on `workers`."""
        mask = mask.copy()
        mask[mask] = select_sample_mask(int(mask.sum()), _SAMPLE_ROW_COUNT)
        return self.fit_rows(batch, mask, workers).state

    def score_batch(self, split: Split, batch: UnlabelledBatch, workers: WorkerPool) -> BatchScores:
        """Score the calibration rows of `split` and `batch` on `workers`. Repeats are learned from once."""
        calibration, is_pooled = split.calibration, batch.is_first & ~split.is_excluded
        fold_count = divide_round_up(int(is_pooled.sum()), _SAMPLE_ROW_COUNT)
        if fold_count > 2:
            folds = assign_folds(
                np.zeros(len(batch), int), batch.groups, is_pooled, fold_count, self.context.seed
            )
            masks = [is_pooled & (folds == fold) for fold in (0, 1)]
            if all(mask.any() for mask in masks):
                return self._score_large_batch(calibration, batch, masks, workers)
        groups = None
        if batch.groups is not None:
            # Without the batch's groups, those of the calibration rows would distinguish the two.
            calibration_groups = len(batch) + np.unique(calibration.unit_keys, return_inverse=True)[1]
            groups = np.concatenate([calibration_groups, batch.groups[is_pooled]])
        pooled_batches = [batch.features.select_rows(is_pooled)] if is_pooled.any() else []
        fit = self.fit_pool(concatenate_batches([calibration.features, *pooled_batches]), groups, workers)
        scores = np.zeros(len(batch))
        scores[is_pooled] = fit.scores[len(calibration) :]
        if (mask := batch.is_first & split.is_excluded).any():
            scores[mask] = score_rows(fit.state, batch.features, mask, workers.without_progress())
        return BatchScores(fit.scores[: len(calibration)], scores[batch.first_indices], fit.state)

    def _score_large_batch(
        self, calibration: LabeledRows, batch: UnlabelledBatch, masks: list[np.ndarray], workers: WorkerPool
    ) -> BatchScores:
        """Learn from each of two samples `masks`. The second state scores the first's rows."""
        silent_workers = workers.without_progress()
        states = [self.fit_sample(batch, mask, silent_workers) for mask in masks]
        known_scores, other_known_scores = (
            score_adaptive(state, calibration.features, ExecutionContext(silent_workers)) for state in states
        )
        scores, is_unseen = np.zeros(len(batch)), batch.is_first & ~masks[0]
        scores[is_unseen] = score_rows(states[0], batch.features, is_unseen, workers)
        # Quantile matching keeps each row's rank among the calibration rows, and so its p-value.
        other_scores = score_rows(states[1], batch.features, masks[0], silent_workers)
        knots = np.sort(other_known_scores)
        excess = other_scores - other_scores.clip(knots[0], knots[-1])
        scores[masks[0]] = np.interp(other_scores, knots, np.sort(known_scores)) + excess
        return BatchScores(known_scores, scores[batch.first_indices], states[0])


def score_rows(
    state: AdaptiveState, batch: FeatureBatch, mask: np.ndarray, workers: WorkerPool
) -> np.ndarray:
    """Return the scores of `state` for the rows of `batch` in `mask`, computed in blocks on `workers`."""
    indices, scores = np.flatnonzero(mask), []
    for start in range(0, len(indices), _ROWS_PER_BLOCK):
        block_mask = np.zeros(len(batch), bool)
        block_mask[indices[start : start + _ROWS_PER_BLOCK]] = True
        block = replace(batch.select_rows(block_mask), cache=MemoCache())
        progress_range = np.minimum(1, np.array([start, start + _ROWS_PER_BLOCK]) / len(indices))
        scores.append(
            score_adaptive(state, block, ExecutionContext(workers.with_progress_range(*progress_range)))
        )
    return np.concatenate(scores)
