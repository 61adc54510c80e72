"""Split the lines of a text table into cells, and classify the cells.

Arrow rejects rows of unequal length, such as title lines, so a sample is tokenized with `csv.reader`.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from openset_oracle.featurestore.formats.columns import BOOLEAN_DIGITS, NUMBER_PATTERN, ColumnKind
from openset_oracle.featurestore.formats.number_formats import GROUPED_NUMBER_PATTERNS

# An empty cell or a missing-value marker, which says nothing about the kind of its column.
PLACEHOLDER_PATTERN = r"(?i:|#?n/?a|<na>|null|none|\?)"
_PLACEHOLDER_CELL = re.compile(PLACEHOLDER_PATTERN)
_NUMBER_CELL = re.compile(
    "|".join([NUMBER_PATTERN, r"[-+]?(nan|inf|\d+,\d+(e[-+]?\d+)?)", *GROUPED_NUMBER_PATTERNS.values()]),
    re.IGNORECASE,
)
# Numbers that are not parsed. They make a column numeric, so that it is rejected and not skipped as text.
_FORMATTED_NUMBER_CELL = re.compile(
    r"""
    [-+\u2212]?\d{1,3}(([\xa0\u202f\u2009'\u2019]\d{3})+|[ ]\d{3})([.,]\d+)?    # 1 234,5 or 1'234.5
    | \u2212\d[\d.,]*(e[-+\u2212]?\d+)?                                         # A typographic minus sign.
    | \d[\d.,]*- | \(\d+\.\d+\)                                                 # 1.5- or (1.5)
    | [-+]?\d[\d.,]*\s?%
    """,
    re.VERBOSE,
)
_INTEGER_CELL = re.compile(r"[-+]?\d+([.,]0*)?")
_LIST_CELL = re.compile(
    r"""
    (\w*\()?[\[({]\s*[-+.\d\[n].*[\])}]     # [0.1, 0.2] or tensor([0.1, 0.2])
    | ([-+.e\d]+,?\s+){2,}[-+.e\d]+         # 0.1 0.2 0.3
    | ([-+.e\d]+,){2,}[-+.e\d]+             # 0.1,0.2,0.3
    """,
    re.DOTALL | re.VERBOSE,
)


class Row(NamedTuple):
    """The stripped cells of a row, and the index of its first line."""

    line_index: int
    cells: list[str]

    @property
    def nonempty_cells(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def nonempty_count(self) -> int:
        return len(self.nonempty_cells)

    @property
    def numeric_cells(self) -> list[str]:
        """The cells that contain a number or a list of numbers."""
        return [cell for cell in self.nonempty_cells if classify_cell(cell) != "text"]


def tokenize_lines(lines: list[str], delimiter: str) -> list[Row]:
    """Split `lines` at `delimiter`, and return the rows that have a non-empty cell."""
    reader = csv.reader(lines, delimiter=delimiter)
    rows, line_index = [], 0
    for cells in reader:
        row = Row(line_index, [cell.strip() for cell in cells])
        if any(row.cells):
            rows.append(row)
        line_index = reader.line_num
    return rows


def classify_cell(cell: str) -> ColumnKind:
    """Return the kind of the stripped text `cell`."""
    if _NUMBER_CELL.fullmatch(cell):
        return "integer" if _INTEGER_CELL.fullmatch(cell) else "float"
    if _FORMATTED_NUMBER_CELL.fullmatch(cell):
        return "float"
    return "list" if _LIST_CELL.fullmatch(cell) else "text"


def classify_column(cells: Iterable[str]) -> ColumnKind | None:
    """Classify a column by the majority of its `cells`, or return None if all of them are placeholders."""
    values = [cell for cell in cells if not _PLACEHOLDER_CELL.fullmatch(cell)]
    if not values:
        return None
    if all(value.casefold() in BOOLEAN_DIGITS for value in values):
        return "boolean"
    kind_counts = Counter(map(classify_cell, values))
    if 2 * kind_counts["list"] > kind_counts.total():
        return "list"
    if kind_counts["integer"] + kind_counts["float"] < kind_counts["text"]:
        return "text"
    return "float" if kind_counts["float"] else "integer"
