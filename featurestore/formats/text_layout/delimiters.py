"""Infer the delimiter of a text table, and recognize lists of "path label" lines."""

import re
import statistics
from typing import NamedTuple

from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.formats.columns import NUMBER_PATTERN
from openset_oracle.featurestore.formats.text_layout.cells import classify_cell, tokenize_lines

# In order of precedence. A comma is likelier than a tab or a semicolon to be part of a value.
_DELIMITERS = "\t;,|"
_MAX_TITLE_ROWS = 10
# The output of np.savetxt, with or without a leading name.
_SPACE_DELIMITED_LINE = re.compile(rf"[^\s,;]+( {NUMBER_PATTERN})+ ?")
# The output of R's write.table, which also has text cells.
_SPACE_DELIMITED_CELLS = re.compile(r'("[^"]*"|[^\s,;|"]+)( ("[^"]*"|[^\s,;|"]+))+ ?')
_FILE_SUFFIX = r"\.[A-Za-z]\w{1,4}"
_PATH_LIST_LINE = re.compile(rf'.*{_FILE_SUFFIX}"? +[^\s,;|/][^,;|/]*|(.*/.*[^\s,;|]|[^\s,;|]+) +-?\d+')
# The label follows the file's suffix or, if there is none, the last space.
_PATH_AND_LABEL = re.compile(
    rf"(?<![^\r\n])([^\r\n]*{_FILE_SUFFIX}|[^\r\n]*\S) +([^\s/][^\r\n/]*)(?![^\r\n])".encode()
)


class _DelimiterScore(NamedTuple):
    """The evidence for a delimiter. The correct one sorts highest."""

    body_fraction: float  # The fraction of the rows below the title that have the usual length.
    numeric_length: int  # The characters of a row that are in numbers. A wrong delimiter leaves fragments.
    total_fraction: float  # Like `body_fraction`, for all rows.


def is_path_list(lines: list[str], suffix: str) -> bool:
    """Return whether `lines`, of a file with `suffix`, each have a path and a label after a space."""
    lines = [line.strip() for line in lines if line.strip()]
    if suffix != ".txt" or any("\t" in line or " " not in line for line in lines):
        return False
    if _is_space_delimited(lines) and (
        min(line.count(" ") for line in lines) > 1
        or classify_cell(lines[-1].split()[0]) != "text"
        or lines[-1].startswith('"')
    ):
        return False
    return 2 * sum(bool(_PATH_LIST_LINE.fullmatch(line)) for line in lines) > len(lines)


def delimit_path_list(data: bytes) -> bytes:
    """Put a tab between the path and the label in each line of `data`, since a path may contain spaces."""
    return _PATH_AND_LABEL.sub(rb"\1\t\2", data)


def _is_space_delimited(nonblank_lines: list[str]) -> bool:
    lines = nonblank_lines[1:] or nonblank_lines
    if all(map(_SPACE_DELIMITED_LINE.fullmatch, lines)):
        return True
    if not all(map(_SPACE_DELIMITED_CELLS.fullmatch, lines)):
        return False
    # Words with spaces between them may be one label or path, unless they are quoted or are fractions.
    cell_kinds = list(map(classify_cell, lines[-1].split()))
    return all(line.startswith('"') for line in lines) or cell_kinds.count("float") > 1


def infer_delimiter(lines: list[str], suffix: str) -> str:
    """Return the delimiter of `lines`, the first lines of a file with the lowercase `suffix`."""
    if suffix == ".tsv":
        return "\t"
    if suffix == ".txt":
        nonblank_lines = [line.rstrip("\r\n") for line in lines if line.strip()]
        if _is_space_delimited(nonblank_lines):
            return " "
        if not all(re.search("[,;]", line) for line in nonblank_lines[-3:]):
            return "\t"
    scores = {
        delimiter: score
        for delimiter in _DELIMITERS
        if any(delimiter in line for line in lines) and (score := _score_delimiter(lines, delimiter))
    }
    if not scores:
        return ","
    delimiter = max(scores, key=scores.__getitem__)
    # A first line that fits only another delimiter is either a title, or the header for that delimiter.
    alternative = max(scores, key=lambda candidate: (scores[candidate].total_fraction, scores[candidate]))
    if alternative != delimiter and len(tokenize_lines(lines, delimiter)[-1].numeric_cells) < 2:
        raise InputError(
            f"the delimiter is either {delimiter!r}, below a title, or {alternative!r}. Remove the title, or "
            "save the table with quoted cells."
        )
    return delimiter


def _score_delimiter(lines: list[str], delimiter: str) -> _DelimiterScore | None:
    """Return the evidence for `delimiter`, or None if it yields a single column."""
    rows = tokenize_lines(lines, delimiter)
    if not rows:
        return None
    # Title lines can be the majority of a short file, so only the second half defines the usual length.
    cell_count = statistics.mode(len(row.cells) for row in reversed(rows[len(rows) // 2 :]))
    if cell_count == 1:
        return None
    complete_indexes = [index for index, row in enumerate(rows) if len(row.cells) == cell_count]
    title_count = min(complete_indexes[0], _MAX_TITLE_ROWS)
    return _DelimiterScore(
        body_fraction=len(complete_indexes) / (len(rows) - title_count),
        numeric_length=sum(map(len, rows[complete_indexes[-1]].numeric_cells)),
        total_fraction=len(complete_indexes) / len(rows),
    )
