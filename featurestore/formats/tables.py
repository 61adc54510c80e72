"""Arrow record batches as a container. Every tabular format supplies its batches to `TableContainer`."""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.arrays import Array, format_row
from openset_oracle.featurestore.formats.arrow_types import (
    convert_to_strings,
    get_storage,
    list_schema_columns,
)
from openset_oracle.featurestore.formats.base import Container, translate_read_errors
from openset_oracle.featurestore.formats.columns import (
    BOOLEAN_DIGITS,
    NUMBER_PATTERN,
    NUMERIC_KINDS,
    Column,
    group_columns,
    select_columns,
)
from openset_oracle.featurestore.formats.number_formats import NumberFormat

BATCH_ROW_COUNT = 2048


class TableContainer(Container):
    """A table. `group_columns` defines the listed keys, and `select_columns` the other valid keys.

    Args:
        columns: The readable columns.
        row_count: The total number of rows.
        read_batches: Takes column positions, and returns all rows of those columns, in that column order.
        number_formats: By position, the number format of each column that the batches hold as strings.
        extra_arrays: Arrays that are not columns, by key.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        row_count: int,
        read_batches: Callable[[list[int]], Iterable[pa.RecordBatch]],
        number_formats: Mapping[int, NumberFormat] | None = None,
        extra_arrays: Mapping[str, Array] | None = None,
    ) -> None:
        for name, count in Counter(column.name for column in columns).items():
            if count > 1:
                raise InputError(f"two columns are named '{name}'. Give each column a unique name.")
        self._columns = columns
        self._columns_by_key = group_columns(columns)
        self._row_count = row_count
        self._read_batches = read_batches
        self._number_formats = number_formats or {}
        self._extra_arrays = extra_arrays or {}

    def list_keys(self) -> list[str]:
        return [*self._columns_by_key, *self._extra_arrays]

    def get_array(self, name: str) -> Array:
        if name in self._extra_arrays:
            return self._extra_arrays[name]
        columns = self._columns_by_key.get(name) or select_columns(self._columns, name)
        if len(columns) > 1:
            return self._wrap_numeric_columns(name, columns)
        if columns[0].kind == "list":
            return self._wrap_list_column(columns[0])
        return self._wrap_scalar_column(columns[0])

    def _enumerate_batches(self, columns: Sequence[Column]) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield each non-empty batch of `columns` with the index of its first row."""
        first_row = 0
        with translate_read_errors(pa.ArrowException):
            for batch in self._read_batches([column.position for column in columns]):
                if len(batch):
                    yield first_row, batch
                first_row += len(batch)

    def _wrap_scalar_column(self, column: Column) -> Array:
        """Return `column` as strings, as a CSV file holds labels and ids. A null is the empty string."""

        def iter_blocks() -> Iterator[np.ndarray]:
            for _, batch in self._enumerate_batches([column]):
                yield np.array(convert_to_strings(column.name, batch[0]), object)

        if column.kind == "text" and column.position not in self._number_formats:
            next(iter_blocks(), None)  # Reject binary data, such as images, before a join reads it.
        return Array(
            column.name,
            (self._row_count,),
            np.dtype(object),
            iter_blocks,
            columns=[column.name],
            number_format=self._number_formats.get(column.position),
        )

    def _wrap_numeric_columns(self, name: str, columns: Sequence[Column]) -> Array:
        if invalid_names := [column.name for column in columns if column.kind not in NUMERIC_KINDS]:
            raise InputError(f"{name} includes non-numeric columns: {format_list(invalid_names)}.")

        def iter_blocks() -> Iterator[np.ndarray]:
            for first_row, batch in self._enumerate_batches(columns):
                transposed = np.empty((len(columns), len(batch)), np.float32)
                for output, column, values in zip(transposed, columns, batch.columns, strict=True):
                    number_format = self._number_formats.get(column.position, NumberFormat())
                    if column.kind == "boolean":
                        values = _replace_booleans(values)
                    output[:] = _convert_to_float32(column.name, values, first_row, number_format)
                yield np.ascontiguousarray(transposed.T)

        shape, column_names = (self._row_count, len(columns)), [column.name for column in columns]
        return Array(name, shape, np.dtype(np.float32), iter_blocks, columns=column_names)

    def _wrap_list_column(self, column: Column) -> Array:
        def iter_blocks() -> Iterator[np.ndarray]:
            width = None
            for first_row, batch in self._enumerate_batches([column]):
                lists = get_storage(column.name, batch[0])
                lengths = _view_as_numpy(_fill_nulls(pc.list_value_length(lists), 0))
                width = lengths[0] if width is None else width
                invalid_rows = np.flatnonzero((lengths != width) | (lengths == 0))
                if len(invalid_rows):
                    raise InputError(
                        f"{column.name} has {lengths[invalid_rows[0]]} values in "
                        f"{format_row(first_row + invalid_rows[0])}, and {width} in row 0. "
                        "All rows must have the same nonzero length."
                    )
                values = lists.flatten()
                if values.type != pa.float16() or values.null_count:
                    values = _fill_nulls(values.cast(pa.float32(), safe=False), np.nan)
                yield _view_as_numpy(values).reshape(len(batch), width)

        first_block = next(iter_blocks(), np.empty((0, 0), np.float32))
        return Array(column.name, (self._row_count, first_block.shape[1]), first_block.dtype, iter_blocks)


def _view_as_numpy(values: pa.Array) -> np.ndarray:
    # Arrow's `to_numpy` imports pandas if it is installed, which takes longer than reading most tables.
    return np.from_dlpack(values)


def _fill_nulls(values: pa.Array, fill_value: float) -> pa.Array:
    return values.fill_null(fill_value) if values.null_count else values


def _replace_booleans(cells: pa.Array) -> pa.Array:
    for word, digit in BOOLEAN_DIGITS.items():
        cells = pc.replace_substring_regex(cells, rf"(?i)^\s*{word}\s*$", digit)
    return cells


def _convert_to_float32(
    column_name: str, values: pa.Array, first_row: int, number_format: NumberFormat
) -> np.ndarray:
    """Convert numbers or numeric strings. `column_name` and `first_row` locate an invalid value."""
    if values.type == pa.string():
        values = pc.utf8_trim_whitespace(values)
        pattern = NUMBER_PATTERN.replace(r"\.", f"[{number_format.decimal_point}]")
        if pc.match_substring_regex(values, f"^{pattern}$").false_count:
            numbers = number_format.parse_cells(f"column {column_name}", values.to_pylist(), first_row)
            with np.errstate(over="ignore"):
                return numbers.astype(np.float32)
        values = pc.replace_substring(values, number_format.decimal_point, ".")
    if values.null_count:
        row = first_row + pc.index(values.is_null(), True).as_py()
        raise InputError(f"column {column_name} has no value in {format_row(row)}. Fill or drop that row.")
    return _view_as_numpy(values if values.type == pa.float32() else values.cast(pa.float32(), safe=False))


def read_class_names(schema: pa.Schema) -> dict[str, Array]:
    """Return the class names that Hugging Face stores in the metadata, keyed by "COLUMN/classes"."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return {
        f"{column_name}/classes": Array.from_values(feature["names"], column_name)
        for column_name, feature in metadata.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("names")
    }


def open_arrow_table(table: pa.Table) -> Container:
    """Return a container for the in-memory `table`."""

    def read_batches(positions: list[int]) -> list[pa.RecordBatch]:
        return table.select(positions).to_batches(BATCH_ROW_COUNT)

    columns = list_schema_columns(table.schema)
    return TableContainer(columns, len(table), read_batches, extra_arrays=read_class_names(table.schema))


def open_data_frame(frame: Any) -> Container:
    """Return a container for `frame`, an in-memory table such as a pandas or Polars data frame."""
    # Arrow warns when it converts the column names 0, 1, 2 to strings.
    with (
        translate_read_errors(pa.ArrowException),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        return open_arrow_table(pa.table(frame))
