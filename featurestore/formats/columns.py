"""The columns of a table: which of them form a matrix, and which of them a key selects."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from openset_oracle.featurestore.names import infer_role, is_group_name

type ColumnKind = Literal["float", "integer", "boolean", "text", "list"]
NUMERIC_KINDS = ("float", "integer", "boolean")
# The number for each case-folded cell of a "boolean" column, which only a text table has.
BOOLEAN_DIGITS = {"true": "1", "false": "0"}
NUMBER_PATTERN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"

_SERIES_NAME_PATTERN = re.compile(r"(.*?)(\d+)[])]?")
_ONE_HOT_NAME_PATTERN = re.compile(r"((?:label|class|target|category)_).+", re.IGNORECASE)
# A shorter series is a vector only if it is numbered consecutively from 0 or 1.
_MIN_IRREGULAR_SERIES_LENGTH = 16


class Column(NamedTuple):
    """A column of a table. `position` is its index in the file, where skipped columns count too."""

    name: str
    kind: ColumnKind
    position: int

    @property
    def is_feature(self) -> bool:
        """Whether the column is numeric and its name implies no role, such as labels or ids."""
        return self.kind in NUMERIC_KINDS and infer_role(self.name) is None and not is_group_name(self.name)


def find_numbered_series(columns: Iterable[Column]) -> list[list[Column]]:
    """Return each series of feature `columns` with names such as f0, f1, f2, sorted by number."""
    numbered_by_stem: defaultdict[str, list[tuple[int, Column]]] = defaultdict(list)
    for column in columns:
        match = _SERIES_NAME_PATTERN.fullmatch(column.name)
        if match and column.is_feature:
            numbered_by_stem[match[1].casefold()].append((int(match[2]), column))
    return [
        [column for _, column in sorted(numbered_columns)]
        for numbered_columns in numbered_by_stem.values()
        if len(numbered_columns) > 1
    ]


def _is_vector_series(series: Sequence[Column]) -> bool:
    """Return whether `series` is the components of a vector, unlike the measurements cd4 and cd8."""
    if len(series) >= _MIN_IRREGULAR_SERIES_LENGTH or infer_role(f"{series[0].name}..{series[-1].name}"):
        return True
    numbers = [int(match[2]) for column in series if (match := _SERIES_NAME_PATTERN.fullmatch(column.name))]
    return numbers[0] <= 1 and numbers[-1] - numbers[0] == len(numbers) - 1


def _find_one_hot_columns(columns: Sequence[Column]) -> dict[str, list[Column]]:
    """Return columns such as label_cat and label_dog by the key "label_*", if there is no label column."""
    if any(infer_role(column.name) == "labels" for column in columns):
        return {}
    columns_by_key: defaultdict[str, list[Column]] = defaultdict(list)
    for column in columns:
        match = _ONE_HOT_NAME_PATTERN.fullmatch(column.name)
        if match and column.kind in NUMERIC_KINDS and infer_role(column.name) is None:
            columns_by_key[f"{match[1]}*"].append(column)
    return {key: group for key, group in columns_by_key.items() if len(group) > 1}


def group_columns(columns: Sequence[Column]) -> dict[str, list[Column]]:
    """Return the keys that a table of `columns` lists, each with the columns of its array.

    A numbered series is one matrix, with a key such as "f0..f511", and so are one-hot labels. Every other
    column is listed by name. The key "*" combines all feature columns, for measurements with individual
    names, such as height and weight.
    """
    one_hot_matrices = _find_one_hot_columns(columns)
    one_hot_names = {column.name for group in one_hot_matrices.values() for column in group}
    columns = [column for column in columns if column.name not in one_hot_names]
    all_series = list(filter(_is_vector_series, find_numbered_series(columns)))
    series_columns = {column for series in all_series for column in series}
    single_columns = [column for column in columns if column not in series_columns]
    matrices = {f"{series[0].name}..{series[-1].name}": series for series in all_series} | one_hot_matrices

    feature_columns = [column for column in columns if column in series_columns or column.is_feature]
    single_float_count = sum(column.kind == "float" and column.is_feature for column in single_columns)
    has_other_matrix = bool(all_series) or any(column.kind == "list" for column in columns)
    if len(feature_columns) > 1 and (single_float_count > 1 or not has_other_matrix):
        matrices["*"] = feature_columns
    return matrices | {column.name: [column] for column in single_columns if column.name not in matrices}


def select_columns(columns: Sequence[Column], key: str) -> list[Column]:
    """Return the `columns` that `key` selects, or raise a `KeyError`.

    `key` is an exact name, or a case-insensitive list of names, ranges and patterns, such as "age,f*,x1..x9".
    """
    if exact_matches := [column for column in columns if column.name == key]:
        return exact_matches
    names = [column.name.casefold() for column in columns]
    indexes: list[int] = []
    exact_names = [column.name for column in columns]
    for exact_selector in map(str.strip, key.split(",")):
        selector = exact_selector.casefold()
        first_name, _, last_name = selector.partition("..")
        if exact_selector in exact_names:
            indexes.append(exact_names.index(exact_selector))
        elif selector in names:
            indexes.append(names.index(selector))
        elif first_name in names and last_name in names:
            first_index, last_index = names.index(first_name), names.index(last_name)
            step = 1 if first_index < last_index else -1
            indexes += range(first_index, last_index + step, step)
        elif matches := [index for index, name in enumerate(names) if fnmatch.fnmatchcase(name, selector)]:
            indexes += matches
        else:
            raise KeyError(selector)
    return [columns[index] for index in dict.fromkeys(indexes)]
