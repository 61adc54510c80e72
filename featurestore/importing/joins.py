"""Match the rows of the latents with the rows of other files."""

import re
from collections.abc import Collection, Sequence
from itertools import product
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.importing.columns.key_columns import (
    KeyColumn,
    check_no_unmatched_keys,
    check_row_order,
    make_key_column,
    match_key_columns,
    read_key_columns,
)
from openset_oracle.featurestore.importing.files import SourceFile
from openset_oracle.featurestore.importing.values import make_read_only
from openset_oracle.featurestore.names import normalize_name


class JoinSide(NamedTuple):
    """The files on one side of a join, with the row count of each."""

    files: Sequence[SourceFile]
    row_counts: Sequence[int]
    excluded_keys: Collection[str] = ()  # The arrays that are not keys.
    ids: np.ndarray | None = None  # The ids that are bound to the rows.

    def read_columns(self) -> list[KeyColumn]:
        """Return the columns that may be the key."""
        columns = read_key_columns(self.files, self.row_counts, self.excluded_keys)
        return columns if self.ids is None else [make_key_column("id", self.ids), *columns]


def join_rows(left: JoinSide, right: JoinSide, adds_ids: bool = False) -> np.ndarray | None:
    """Return the row of `right` for each row of `left`, the latents, or None for a positional join.

    The rows are matched by position only if no column could be a key, and no shared column contradicts it.
    With `adds_ids`, `right` provides new ids, so its keys need not occur in `left`.
    """
    with prefix_errors(right.files[0].name):
        if (row_indexes := _join_by_file_name(left, right)) is not None:
            return make_read_only(row_indexes)
        right_columns = right.read_columns()
        left_columns = left.read_columns() if right_columns else []
        if match := match_key_columns(left_columns, right_columns):
            return make_read_only(match.row_indexes)
        if not adds_ids:
            check_no_unmatched_keys(left_columns, right_columns)
        for left_column, right_column in product(left_columns, right_columns):
            if normalize_name(left_column.key) == normalize_name(right_column.key):
                check_row_order(left_column, right_column)
    _check_shard_numbers(left.files, right.files)
    return None


def _join_by_file_name(left: JoinSide, right: JoinSide) -> np.ndarray | None:
    """Join on the first text column that names more than half of the left files, such as slide names."""
    table = right.files[0]
    if len(right.files) > 1 or left.files[0].path is None or table in left.files:
        return None
    for key, array in table.arrays.items():
        if not array.is_vector or array.dtype.kind not in "OSU" or key in right.excluded_keys:
            continue
        rows_by_name: dict[str, list[int]] = {}
        for row, name in enumerate(array.read_vector().tolist()):
            for variant in {name, PurePath(name).stem}:
                rows_by_name.setdefault(variant, []).append(row)
        # A table with a row for each row of one file may also have that file's name in a few cells.
        has_row_per_row = list(left.row_counts) == [array.shape[0]]
        if has_row_per_row and len(rows_by_name.get(left.files[0].stem, [])) < array.shape[0]:
            continue
        if 2 * sum(file.stem in rows_by_name for file in left.files) > len(left.files):
            return _expand_file_rows(left, rows_by_name)
    return None


def _expand_file_rows(left: JoinSide, rows_by_name: dict[str, list[int]]) -> np.ndarray:
    """Return the table row of each left row. A file has one table row in total, or one for each row."""
    missing_names = [file.name for file in left.files if file.stem not in rows_by_name]
    if missing_names:
        raise InputError(f"it has no row for {format_list(missing_names, 4)}. Add a row, or omit the file.")
    if len({file.stem for file in left.files}) < len(left.files):
        raise InputError("it is joined by file name, but several files have the same name. Rename them.")
    row_indexes = []
    for file, row_count in zip(left.files, left.row_counts, strict=True):
        table_rows = rows_by_name[file.stem]
        if len(table_rows) not in (1, row_count):
            raise InputError(
                f"it has {len(table_rows):,} rows for {file.name}. Provide 1 row, or one for each of that "
                f"file's {row_count:,} rows."
            )
        row_indexes.append(np.broadcast_to(table_rows, row_count))
    return np.concatenate(row_indexes)


def _check_shard_numbers(left_files: Sequence[SourceFile], right_files: Sequence[SourceFile]) -> None:
    """Reject a positional join of files whose names end in different numbers."""
    if not len(left_files) == len(right_files) > 1:
        return
    for left_file, right_file in zip(left_files, right_files, strict=True):
        left_numbers, right_numbers = re.findall(r"\d+", left_file.stem), re.findall(r"\d+", right_file.stem)
        if left_numbers and right_numbers and int(left_numbers[-1]) != int(right_numbers[-1]):
            raise InputError(
                f"{right_file.name} would be joined with {left_file.name}, which has a different shard "
                "number. Number both sets of files identically."
            )
