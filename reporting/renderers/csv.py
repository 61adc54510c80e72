"""Render a document as CSV."""

import csv
import io
from functools import cache
from itertools import chain

from openset_oracle.reporting.document import Document
from openset_oracle.reporting.renderers.escaping import escape_spreadsheet_cell


def render_csv(document: Document) -> str:
    """Return the CSV rows of `document`, with the columns in order of first appearance."""
    rows, escape_cell = list(document.build_csv_rows()), cache(escape_spreadsheet_cell)
    column_names = list(dict.fromkeys(chain.from_iterable(rows)))
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(column_names)
    writer.writerows(
        [escape_cell(value) if isinstance(value, str) else value for value in map(row.get, column_names)]
        for row in rows
    )
    return stream.getvalue()
