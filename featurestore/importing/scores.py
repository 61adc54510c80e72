"""Read the precomputed scores of a user's detector."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.formats.base import DecimalSeparator
from openset_oracle.featurestore.formats.number_formats import read_float64
from openset_oracle.featurestore.importing.columns.key_columns import (
    KeyColumn,
    check_no_unmatched_keys,
    find_possible_keys,
    is_same_partition,
    make_key_column,
    make_row_order_error,
    match_key_columns,
    read_key_columns,
)
from openset_oracle.featurestore.importing.files import SourceFileCache
from openset_oracle.featurestore.importing.keys import resolve_key
from openset_oracle.featurestore.importing.roles import KeyQuery
from openset_oracle.featurestore.names import split_words
from openset_oracle.featurestore.schema import Store

# The columns of --save-scores that precede the scores.
SAVED_COLUMNS = ("store", "id", "label", "unknown", "predicted")
_PREDICTION_WORDS = {"pred", "preds", "predicted", "prediction", "predictions", "flag", "flagged", "hat"}
# Scores with this many distinct values are not sorted by chance.
_MIN_SORTED_VALUE_COUNT = 20


class ScoreColumn(NamedTuple):
    """The scores of one file, with the file's discrete columns, one of which may be the key."""

    file_name: str
    scores: np.ndarray
    columns: list[KeyColumn]
    may_have_header: bool = False  # Whether the first score may be the name that pandas gives to a Series.

    def align_scores(self, store: Store) -> np.ndarray:
        """Return the scores in the order of the test rows of `store`."""
        table = self._select_store_rows(store.name)
        with prefix_errors(self.file_name):
            row_indexes = table._find_test_rows(store)
        if row_indexes is not None:
            return table.scores[row_indexes]
        if table.may_have_header and len(table.scores) == len(store.splits["test"]) + 1:
            table = table._replace(scores=table.scores[1:])
        if len(table.scores) != len(store.splits["test"]):
            sizes = format_list(f"{len(split):,} {name}" for name, split in store.splits.items())
            raise InputError(
                f"{self.file_name} has {len(table.scores):,} scores, and {store.name} has {sizes} rows. "
                "Give one score for each test row: in their order, or with a column of their ids."
            )
        with prefix_errors(self.file_name):
            table._check_positional_join(store)
        return table.scores

    @property
    def _is_saved_file(self) -> bool:
        """Whether --save-scores wrote the file, so that its ids are those that a report shows."""
        return {"store", "id", "unknown"} <= {column.key for column in self.columns}

    def _select_store_rows(self, store_name: str) -> "ScoreColumn":
        """Return the rows of one store, if this is a saved file that has several."""
        if not self._is_saved_file:
            return self
        names = next(column.values for column in self.columns if column.key == "store")
        rows = [row for row, name in enumerate(names) if name == store_name]
        if len(rows) in (0, len(names)):
            return self
        columns = [replace(column, values=[column.values[row] for row in rows]) for column in self.columns]
        return ScoreColumn(self.file_name, self.scores[rows], columns)

    def _find_test_rows(self, store: Store) -> np.ndarray | None:
        """Return the file's row for each test row of `store`, or None if no column is a key."""
        test_split = store.splits["test"]
        ids = np.arange(len(test_split)) if test_split.ids is None else test_split.ids
        test_ids = make_key_column("id", ids)
        has_user_ids = test_split.ids is not None and not store.has_generated_ids
        columns = self.columns
        if self._is_saved_file:
            columns = [column for column in columns if column.key == "id"]
        elif test_split.ids is None:
            return None
        elif not has_user_ids:
            columns = [column for column in columns if _has_generated_ids(column, test_ids, store)]
        if match := match_key_columns([test_ids], columns):
            return match.row_indexes
        check_no_unmatched_keys([test_ids], columns)
        if not has_user_ids and len(self.scores) != len(test_split):
            self._check_no_ids(store)
        return None

    def _check_positional_join(self, store: Store) -> None:
        """Require that the file's labels agree with the test rows', or else that it has no ids.

        A column is recognized as labels by the frequencies of its values, whatever its name and its coding.
        """
        labels = store.splits["test"].labels
        expected_vectors = [labels.tolist()]
        if store.known is not None:
            expected_vectors.append(np.isin(labels, store.known).tolist())
        expected_vectors = [vector for vector in expected_vectors if len(set(vector)) > 1]
        reordered_columns = []
        for column in self.columns:
            if column.is_unique or _PREDICTION_WORDS.intersection(split_words(column.key)):
                continue
            if any(is_same_partition(vector, column.values) for vector in expected_vectors):
                return
            if _count_values(column.values) in map(_count_values, expected_vectors):
                reordered_columns.append(column)
        if reordered_columns:
            raise make_row_order_error(reordered_columns[0])
        self._check_no_ids(store)
        _check_unsorted(self.scores)

    def _check_no_ids(self, store: Store) -> None:
        has_test_length = len(self.scores) == len(store.splits["test"])
        # The index of a subset of a table is no evidence. One that is a shuffled range shows a sorted table.
        unique_columns = [
            column
            for column in self.columns
            if column.is_unique
            and (
                not column.is_index or all(str(row) in column.row_by_value for row in range(len(self.scores)))
            )
        ]
        for column in [*find_possible_keys(self.columns), *unique_columns]:
            if not (has_test_length and column.is_row_number()):
                raise InputError(
                    f"it identifies its rows by the column {column.key}, but {store.name} does not have "
                    "those ids. Import the features with --ids, or remove the column and give one score for "
                    "each test row, in their order."
                )


def _count_values(values: Iterable[object]) -> list[int]:
    """Return the frequency of each distinct value, in ascending order."""
    return sorted(Counter(values).values())


def _check_unsorted(scores: np.ndarray) -> None:
    """Reject `scores` that were sorted by value, and so are no longer in the order of the test rows."""
    is_sorted = (scores[1:] >= scores[:-1]).all() or (scores[1:] <= scores[:-1]).all()
    if is_sorted and len(np.unique(scores)) >= _MIN_SORTED_VALUE_COUNT:
        raise InputError(
            "its scores are sorted by value, and no column is a key. Save them in the order of the test "
            "rows, or with a column of the store's ids."
        )


def _has_generated_ids(column: KeyColumn, test_ids: KeyColumn, store: Store) -> bool:
    """Return whether `column` was copied from the ids of `store`, or numbers all the input rows from 0."""
    if column.is_index and column.is_row_number() and len(column.values) == len(test_ids.values):
        return False
    if column.row_by_value.keys() == test_ids.row_by_value.keys():
        return True
    last_id = max(int(split.ids.max(initial=0)) for split in store.splits.values() if split.ids is not None)
    return len(column.values) == last_id + 1 and column.is_row_number([0])


def read_scores(source: Any, name: str, decimal: DecimalSeparator | None = None) -> ScoreColumn:
    """Read the scores of the detector `name` from `source`, an array or a `path[:key]`.

    `decimal` is as for `import_features`.
    """
    entries = SourceFileCache(decimal=decimal).resolve_reference(source, f"the scores of {name}")
    if len(entries) > 1:
        raise InputError(f"{source} matches {len(entries)} files. Pass one file for the scores of {name}.")
    file, key = entries[0]
    selection = resolve_key(file, "scores", key, KeyQuery(related_key=name), required=True)
    scores = read_score_vector(selection.array)
    columns = read_key_columns([file], [len(scores)], [selection.key])
    is_only_column = file.keys == ["0"] and selection.array.number_format is not None
    return ScoreColumn(file.name, scores, columns, is_only_column and selection.array.read()[0] == "0")


def read_score_vector(array: Array) -> np.ndarray:
    """Read `array` as a float64 vector, because rounding to float32 would tie saturated scores."""
    if not array.is_vector:
        raise InputError(f"{array.name} has shape {array.shape}. It must have one score for each row.")
    return read_float64(array)
