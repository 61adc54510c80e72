"""Save the score of each test row."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from openset_oracle.common.atomic_writes import check_output_path, open_atomic
from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.text_vectors import concatenate_values, get_fixed_width_dtype, is_text
from openset_oracle.reporting.renderers.escaping import escape_spreadsheet_cell
from openset_oracle.scoring.results import Analysis, Report


def check_scores_path(path: Path, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise an `InputError` if `save_scores` cannot write `path`.

    Args:
        path: The score file.
        force: Whether an existing file may be replaced.
        inputs: Files that must not be replaced, even with `force`.
    """
    if path.suffix.lower() not in (".csv", ".npz"):
        raise InputError(f"{path}: scores are saved as .csv or .npz. Use one of these extensions.")
    check_output_path(path, force, inputs)


def _collect_columns(analysis: Analysis) -> dict[str, np.ndarray]:
    columns = {
        "store": np.full(len(analysis.ids), analysis.store),
        "id": analysis.ids,
        "label": analysis.labels,
        "unknown": analysis.is_unknown.astype(np.int8),
        "predicted": np.full(len(analysis.ids), "") if analysis.predicted is None else analysis.predicted,
    }
    for result in analysis.results:
        suffix = "@oracle-rep" if result.representation == "oracle" else ""
        columns[result.detector + suffix] = result.scores
    return columns


def _write_csv(stream: BinaryIO, columns: dict[str, np.ndarray]) -> None:
    import pyarrow as pa
    from pyarrow import csv

    def wrap_buffers(data_type: pa.DataType, length: int, *buffers: Any) -> pa.Array:
        """Avoid `pa.array`, which imports pandas if it is installed. That takes longer than most writes."""
        return pa.Array.from_buffers(data_type, length, [None, *map(pa.py_buffer, buffers)])

    def convert_column(column: np.ndarray) -> pa.Array:
        if not is_text(column.dtype):
            return wrap_buffers(pa.from_numpy_dtype(column.dtype), len(column), column)
        unique_values, indices = np.unique(column, return_inverse=True)
        encoded_values = [escape_spreadsheet_cell(value).encode() for value in unique_values]
        offsets = np.cumsum([0, *map(len, encoded_values)])
        strings = wrap_buffers(pa.large_string(), len(encoded_values), offsets, b"".join(encoded_values))
        return strings.take(convert_column(indices))

    names = list(map(escape_spreadsheet_cell, columns))
    csv.write_csv(pa.Table.from_arrays(list(map(convert_column, columns.values())), names), stream)


def save_scores(report: Report, path: str | os.PathLike[str], *, force: bool = False) -> None:
    """Write a table with a row for each test row of each store, and a column for each method.

    A method that was skipped for a store is NaN in that store's rows.

    Args:
        report: The result of `score`.
        path: A .csv or .npz file.
        force: Whether an existing file may be replaced.
    """
    path = Path(path).expanduser()
    check_scores_path(path, force, report.inputs)
    tables = [_collect_columns(analysis) for analysis in report.analyses]
    columns: dict[str, Any] = {
        name: concatenate_values([table.get(name, np.full(len(table["id"]), np.nan)) for table in tables])
        for name in dict.fromkeys(name for table in tables for name in table)
    }
    with open_atomic(path, force) as stream:
        if path.suffix.lower() == ".npz":
            columns["id"] = columns["id"].astype(get_fixed_width_dtype(columns["id"]), copy=False)
            np.savez(stream, **columns)
        else:
            _write_csv(stream, columns)
