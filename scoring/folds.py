"""Select the rows that an oracle is trained on: the val rows or, by cross-fitting, the other test rows.

Apart from the metrics, only this module and `oracle_scoring` use the labels of the test rows.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.detectors.base import ClassInfo, DiagnosticSink, LabeledRows, MemoCache, MissingInputError
from openset_oracle.detectors.grouping import assign_dataset_labels, assign_folds
from openset_oracle.detectors.method import DEFAULT_FOLD_COUNT
from openset_oracle.detectors.oracles.base import TrainingSet, create_training_set
from openset_oracle.featurestore.text_vectors import compute_membership
from openset_oracle.scoring.fitting import RowLoader

# Of the unknown test rows, those of classes that val lacks. So few move an oracle's AUROC by 0.005 at most.
_MAX_MISSING_FRACTION = 0.01


@dataclass(frozen=True, eq=False)
class OracleFold:
    """The rows to train on, and the test rows to score afterwards."""

    training_set: TrainingSet
    test_mask: np.ndarray
    cache: MemoCache = field(default_factory=MemoCache, repr=False)  # For the batch of those test rows.


@dataclass(eq=False)
class FoldBuilder:
    """Builds the folds of one store. Nothing is computed, and no diagnostic emitted, until an oracle runs.

    Args:
        test_rows: The rows to score.
        load_val_rows: Returns the known and unknown val rows that are not also test rows, or None.
        classes: Determines which rows are known.
        seed: Seeds the assignment to folds.
        emit: Receives the diagnostics.
    """

    test_rows: LabeledRows
    load_val_rows: RowLoader
    classes: ClassInfo
    seed: int
    emit: DiagnosticSink

    @cached_property
    def is_known(self) -> np.ndarray:
        """Whether each test row is known."""
        return self.classes.is_known(self.test_rows.labels)

    @cached_property
    def is_cross_fitted(self) -> bool:
        """Whether the val rows lack known rows, or lack unknown classes that the test rows have."""
        val_rows = self.load_val_rows()
        if val_rows is None or len(np.unique(self.classes.is_known(val_rows.labels))) < 2:
            self._report_cross_fitting("cross-fitted", "lacks known or unknown rows")
            return True
        unknown_labels = self.test_rows.labels[~self.is_known]
        is_missing = ~np.isin(unknown_labels, val_rows.labels)
        # Cross-fitting cannot train on a class either, unless it has a test row outside the scored fold.
        is_learnable = np.bincount(unknown_labels)[unknown_labels] > 1
        if is_missing.mean() > 0.5 or (is_missing & is_learnable).mean() > _MAX_MISSING_FRACTION:
            self._report_cross_fitting("cross-fitted-other-classes", "lacks some unknown classes")
            return True
        return False

    @cached_property
    def folds(self) -> list[OracleFold]:
        """Folds that together score each test row once."""
        source_rows = self._get_source_rows()
        if not self.is_cross_fitted:
            return [self._create_fold(np.ones(len(source_rows), bool), np.ones(len(self.test_rows), bool))]
        fold_by_row = assign_folds(
            source_rows.labels, source_rows.groups, self.is_known, DEFAULT_FOLD_COUNT, self.seed
        )
        test_masks = [fold_by_row == index for index in np.unique(fold_by_row)]
        return [self._create_fold(self._select_independent_rows(mask), mask) for mask in test_masks]

    def create_half_data_folds(self) -> list[OracleFold]:
        """Return `folds`, each with a stratified half of its training rows."""
        half_folds = []
        for fold in self.folds:
            rows = fold.training_set
            half_by_row = assign_folds(rows.labels, rows.groups, rows.targets > 0, 2, self.seed + 1)
            train_mask = np.zeros_like(rows.train_mask)
            train_mask[rows.train_mask] = half_by_row == 0
            half_folds.append(self._create_fold(train_mask, fold.test_mask))
        return half_folds

    def create_sampled_folds(self, known_count: int, unknown_count: int, draw: int) -> list[OracleFold]:
        """Return `folds`, with at most `known_count` known and `unknown_count` unknown training rows.

        The samples of one `draw` are nested.
        """
        generator, sampled_folds = np.random.default_rng([self.seed, draw]), []
        for fold in self.folds:
            rows = fold.training_set
            indices, train_mask = np.flatnonzero(rows.train_mask), np.zeros_like(rows.train_mask)
            for mask, row_count in ((rows.targets > 0, known_count), (rows.targets == 0, unknown_count)):
                train_mask[generator.permutation(indices[mask])[:row_count]] = True
            sampled_folds.append(self._create_fold(train_mask, fold.test_mask))
        return sampled_folds

    def create_held_out_folds(self, max_fold_count: int) -> list[tuple[OracleFold, np.ndarray]]:
        """Return up to `max_fold_count` folds, each trained without the unknown classes that it scores.

        Each comes with the mask of the test rows whose final score it provides. Those masks partition the
        test rows. A fold that is trained on val rows also scores all other known test rows, to rank against.
        """
        source_rows, test_labels = self._get_source_rows(), self.test_rows.labels
        unit_by_class = self._assign_held_out_units()
        units = np.random.default_rng(self.seed).permutation(
            np.unique(unit_by_class[test_labels[~self.is_known]])
        )
        fold_count = min(max_fold_count, len(units))
        if fold_count < 2:
            raise MissingInputError(
                "too-few-unknown-classes", "it requires at least two unknown classes and two folds"
            )
        known_fold_by_row = self._assign_known_rows(fold_count)
        held_out_folds = []
        for index in range(fold_count):
            held_out_classes = np.flatnonzero(np.isin(unit_by_class, units[index::fold_count]))
            output_mask = np.isin(test_labels, held_out_classes) | (known_fold_by_row == index)
            train_mask = ~np.isin(source_rows.labels, held_out_classes)
            test_mask = output_mask if self.is_cross_fitted else output_mask | self.is_known
            if self.is_cross_fitted:
                train_mask &= self._select_independent_rows(output_mask)
                if self.is_known[train_mask].all():
                    raise MissingInputError(
                        "groups-span-held-out-classes",
                        "every group has rows of the held-out classes, so it requires val rows",
                    )
            if not self.is_known[test_mask].any():
                raise MissingInputError(
                    "too-few-known-test-rows", "it requires a known test row or group for each fold"
                )
            held_out_folds.append((self._create_fold(train_mask, test_mask), output_mask))
        return held_out_folds

    def _assign_held_out_units(self) -> np.ndarray:
        """Return a label for each class, which the unknown classes that are held out together share.

        The classes of an added data set resemble each other, so it is held out whole, unless it is alone.
        """
        labels = np.arange(len(self.classes.names))
        units = np.where(self.classes.is_known(labels), -1, assign_dataset_labels(self.classes.names))
        has_several_units = len(np.unique(units[self.test_rows.labels[~self.is_known]])) > 1
        return units if has_several_units else labels

    def _report_cross_fitting(self, code: str, cause: str) -> None:
        self.emit(
            Diagnostic(
                code,
                "The oracles are cross-fitted in {fold_count} folds of the test rows: the val split {cause}.",
                fold_count=DEFAULT_FOLD_COUNT,
                cause=cause,
            )
        )

    def _get_source_rows(self) -> LabeledRows:
        val_rows = self.load_val_rows()
        return self.test_rows if self.is_cross_fitted or val_rows is None else val_rows

    def _create_fold(self, train_mask: np.ndarray, test_mask: np.ndarray) -> OracleFold:
        return OracleFold(create_training_set(self._get_source_rows(), train_mask, self.classes), test_mask)

    def _assign_known_rows(self, fold_count: int) -> np.ndarray:
        """Return the fold index of each known test row, and -1 for each unknown one."""
        rows, is_known = self.test_rows, self.is_known
        groups = None if rows.groups is None else rows.groups[is_known]
        fold_by_row = np.full(len(rows), -1)
        fold_by_row[is_known] = assign_folds(
            rows.labels[is_known], groups, is_known[is_known], fold_count, self.seed
        )
        return fold_by_row

    def _select_independent_rows(self, test_mask: np.ndarray) -> np.ndarray:
        """Return the mask of test rows that share neither a group nor their latents with `test_mask`."""
        groups, hashes = self.test_rows.groups, self.test_rows.hashes
        if duplicate_count := len(hashes) - len(np.unique(hashes)):
            self.emit(
                Diagnostic(
                    "duplicate-test-rows",
                    "The test rows have {row_count:count:duplicate}. No oracle was trained on a duplicate of "
                    "a row that it scored.",
                    row_count=duplicate_count,
                )
            )
        is_other_group = ~test_mask if groups is None else ~compute_membership(groups, groups[test_mask])
        return is_other_group & ~np.isin(hashes, hashes[test_mask])
