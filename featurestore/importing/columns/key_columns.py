"""Find the pair of columns by which the rows of two tables are matched, from their values."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import escape_control_characters, format_count, format_list
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.importing.files import SourceFile
from openset_oracle.featurestore.importing.values import INTEGER_PATTERN, normalize_texts
from openset_oracle.featurestore.names import infer_role, is_index_name, normalize_name, split_words

# The columns of a wider matrix are features, and reading each separately would take quadratic time.
MAX_NARROW_WIDTH = 32
_SAMPLE_ROW_COUNT = 100
_FRACTION_PATTERN = re.compile(r"-?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?|-?\d[.,]?\d*e-\d+", re.IGNORECASE)
# The apostrophe that a CSV file has before a value that starts like a spreadsheet formula.
_FORMULA_ESCAPE_PATTERN = re.compile(r"^'(?=\s*[=+\-@])")


@dataclass(frozen=True, eq=False)
class KeyColumn:
    """A column of discrete values, as normalized text."""

    key: str
    values: list[str]
    is_id: bool  # Whether its name or an option declares it as the ids.

    @cached_property
    def row_by_value(self) -> dict[str, int]:
        return {value: row for row, value in enumerate(self.values)}

    @property
    def is_unique(self) -> bool:
        return len(self.row_by_value) == len(self.values)

    @property
    def is_index(self) -> bool:
        """Whether it is the index of a data frame, which may be mere row numbers."""
        return not self.is_id and is_index_name(self.key)

    @cached_property
    def is_integer(self) -> bool:
        return all(map(INTEGER_PATTERN.fullmatch, self.row_by_value))

    @property
    def is_distinct_text(self) -> bool:
        return self.is_unique and not self.is_integer

    def is_row_number(self, first_numbers: Iterable[int] = (0, 1)) -> bool:
        """Return whether the values count up from one of `first_numbers`."""
        return any(
            all(value == str(number) for number, value in enumerate(self.values, first_number))
            for first_number in first_numbers
        )


class KeyMatch(NamedTuple):
    """A key column of the right table, and its row for each left row."""

    column: KeyColumn
    row_indexes: np.ndarray


def make_key_column(key: str, values: np.ndarray, is_id: bool = False) -> KeyColumn:
    """Return the vector `values` as the column `key`. `is_id` declares it as the ids, whatever its name."""
    texts = [
        value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        for value in values.tolist()
    ]
    if values.dtype.kind not in "iu":
        canonical_texts = {
            text: _FORMULA_ESCAPE_PATTERN.sub(
                "", value if value.isprintable() else escape_control_characters(value)
            )
            for text, value in normalize_texts(set(texts)).items()
        }
        texts = [canonical_texts[text] for text in texts]
    return KeyColumn(key, texts, is_id or infer_role(key) == "ids")


def list_vector_keys(file: SourceFile, row_count: int) -> list[str]:
    """Return the keys of the vectors of `row_count` values in `file`, except the columns of wide matrices."""
    matrices = [
        array.columns for array in file.arrays.values() if len(array.columns or []) > MAX_NARROW_WIDTH
    ]
    feature_names = {name for columns in matrices for name in columns or []}
    return [
        key
        for key, array in file.arrays.items()
        if array.is_vector and max(array.shape) == row_count and key not in feature_names
        if array.shape[0] == row_count or not array.columns
    ]


def read_key_columns(
    files: Sequence[SourceFile], row_counts: Sequence[int], excluded_keys: Collection[str] = ()
) -> list[KeyColumn]:
    """Return the discrete vectors that all `files` have, concatenated, and the index of a data frame.

    Args:
        files: The files of one side of a join.
        row_counts: The length of the vectors in each file.
        excluded_keys: The vectors to omit.
    """
    file_keys = [list_vector_keys(file, count) for file, count in zip(files, row_counts, strict=True)]
    columns = []
    for key in file_keys[0]:
        is_rank = "rank" in split_words(key)  # Its values would match ids that are row numbers.
        if is_rank or key in excluded_keys or not all(key in keys for keys in file_keys):
            continue
        if infer_role(key) == "ids" or _is_discrete(files[0].arrays[key]):
            vectors = [file.arrays[key].read().ravel() for file in files]
            columns.append(make_key_column(key, np.concatenate(vectors) if len(files) > 1 else vectors[0]))
    frame_index = files[0].frame_index
    if frame_index is not None and len(frame_index) == sum(row_counts):
        columns.append(make_key_column("index", frame_index))
    return columns


def _is_discrete(array: Array) -> bool:
    """Return whether `array` can be read, and does not start with mostly fractional numbers."""
    try:
        sample = next(array.iter_blocks(), np.empty(0)).ravel()[:_SAMPLE_ROW_COUNT].tolist()
    except InputError:
        return False
    return 2 * sum(bool(_FRACTION_PATTERN.fullmatch(str(value))) for value in sample) < len(sample)


def match_key_columns(left: Sequence[KeyColumn], right: Sequence[KeyColumn]) -> KeyMatch | None:
    """Return the column of `right` that contains the values of a column of `left`, whatever their names.

    Raises:
        InputError: The best key lacks or repeats values, or equally good keys pair the rows differently.
    """
    pairs = [(_rank_pair(first, second), first, second) for first in left for second in right]
    best_rank = max((rank for rank, _, _ in pairs if rank), default=None)
    best_pairs = [(first, second) for rank, first, second in pairs if rank and rank == best_rank]
    matches = [KeyMatch(second, _find_rows(first, second)) for first, second in best_pairs]
    if not matches:
        return None
    for match in matches[1:]:
        if not np.array_equal(match.row_indexes, matches[0].row_indexes):
            raise InputError(
                f"its columns {matches[0].column.key} and {match.column.key} both match as the key, and pair "
                "the rows differently. Name the key column id in both files."
            )
    (first, second), match = best_pairs[0], matches[0]
    is_reordered = len(first.values) == len(second.values) and first.values != second.values
    if is_reordered and not first.is_index and second.is_index and second.is_row_number():
        raise InputError(
            f"its index may be the values of {first.key}, or row numbers. Name that column id to join on it, "
            "or pass the values without an index to join the rows by position."
        )
    return match


def _rank_pair(left: KeyColumn, right: KeyColumn) -> tuple[int, bool] | None:
    """Return a sort key for the evidence that the two columns are the key, or None if there is too little.

    Equal text is strong evidence. Integers coincide by chance, above all row numbers, so names count too.
    """
    has_same_name = normalize_name(left.key) == normalize_name(right.key)
    is_lookup = has_same_name and right.is_unique and len(right.values) < len(left.values)
    if not (left.is_id or left.is_unique or is_lookup):
        return None
    common_count = len(left.row_by_value.keys() & right.row_by_value.keys())
    is_complete = common_count == len(left.row_by_value)
    if 2 * common_count <= min(len(left.row_by_value), len(right.row_by_value)):
        return None
    if left.is_id and right.is_id:
        return 5, is_complete
    if not right.is_unique and 2 * len(right.row_by_value) <= len(right.values):
        return None  # A category.
    if not left.is_integer:
        return 4, is_complete
    if left.is_index or right.is_index:
        if not is_complete or not right.is_unique:
            return None
        if left.is_index and right.is_index:
            return 1, True
        return (2, True) if left.is_id or right.is_id else None
    if has_same_name or left.is_id or right.is_id:
        return (3, is_complete) if right.is_unique or has_same_name else None
    return (2, True) if is_complete and right.is_unique else None


def _find_rows(left: KeyColumn, right: KeyColumn) -> np.ndarray:
    if left.values == right.values:
        return np.arange(len(right.values))
    if missing_values := [value for value in left.row_by_value if value not in right.row_by_value]:
        raise _make_missing_rows_error(missing_values, right)
    if not right.is_unique:
        for value, count in Counter(right.values).items():
            if count > 1 and value in left.row_by_value:
                raise InputError(f"it has several rows for id '{value}'. Keep one row for each id.")
    return np.array([right.row_by_value[value] for value in left.values])


def _make_missing_rows_error(missing_values: Sequence[str], right: KeyColumn) -> InputError:
    return InputError(
        f"it has no row for {format_count(len(missing_values), 'id')}: {format_list(missing_values, 3)}. Its "
        f"column {right.key} starts with {format_list(right.values[:2])}. Use the same ids in both files. "
        "Only if their rows are in the same order, remove that column to join the rows by position."
    )


def find_possible_keys(columns: Iterable[KeyColumn]) -> list[KeyColumn]:
    """Return those of `columns` that identify their rows: declared ids first, and then distinct text."""
    keys = [column for column in columns if column.is_id or column.is_distinct_text]
    return sorted(keys, key=lambda column: not column.is_id)


def check_no_unmatched_keys(left: Sequence[KeyColumn], right: Sequence[KeyColumn]) -> None:
    """Reject a positional join if both `left` and `right` identify their rows, by different values."""
    left_keys, right_keys = find_possible_keys(left), find_possible_keys(right)
    if left_keys and right_keys:
        available_values = right_keys[0].row_by_value
        missing_values = [value for value in left_keys[0].row_by_value if value not in available_values]
        raise _make_missing_rows_error(missing_values, right_keys[0])


def is_same_partition(first: Sequence[object], second: Sequence[object]) -> bool:
    """Return whether `first` and `second` are equal, up to a renaming of their values."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def check_row_order(left: KeyColumn, right: KeyColumn) -> None:
    """Reject a positional join if `right` has the values of `left` in another order."""
    if left.values != right.values and Counter(left.values) == Counter(right.values):
        raise make_row_order_error(right)


def make_row_order_error(column: KeyColumn) -> InputError:
    """Return the error for a positional join that `column` contradicts."""
    return InputError(
        f"its column {column.key} shows that its rows are in another order, and no column is a key. Add the "
        "same ids to both files, or sort them identically."
    )
