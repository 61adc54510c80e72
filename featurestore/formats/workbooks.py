"""Spreadsheet workbooks. A sheet is converted to CSV, so that titles and headers are found as in one."""

import csv
import tempfile
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from openset_oracle.common.atomic_writes import translate_write_errors
from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.formats import text_tables
from openset_oracle.featurestore.formats.base import Container, ReadOptions, translate_read_errors


def open_file(path: Path, options: ReadOptions) -> Container:
    """Read the only non-empty sheet of the workbook at `path`. `options` apply as to a text table."""
    with (
        translate_read_errors(CalamineError),
        CalamineWorkbook.from_path(path) as workbook,
    ):
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names]
    sheets = [sheet for sheet in sheets if sheet.height]
    if len(sheets) != 1:
        contents = f"several sheets ({format_list(sheet.name for sheet in sheets)})" if sheets else "no data"
        raise InputError(f"the workbook has {contents}. Save the table as the only sheet of a workbook.")
    with (
        translate_write_errors(options.scratch_directory or Path(tempfile.gettempdir())),
        tempfile.TemporaryDirectory(prefix=".", dir=options.scratch_directory) as directory,
    ):
        table_path = Path(directory, "sheet.tsv")
        with table_path.open("w", encoding="utf-8", newline="") as stream:
            rows = (map(_format_cell, row) for row in sheets[0].iter_rows())
            csv.writer(stream, delimiter="\t").writerows(rows)
        return text_tables.open_file(table_path, options)


def _format_cell(value: object) -> str:
    """Return the text of a cell. A workbook stores integers as floats."""
    if isinstance(value, bool):
        return str(int(value))
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
