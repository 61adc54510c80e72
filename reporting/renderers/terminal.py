"""Render a document as plain text for an 80-column terminal."""

from openset_oracle.common.text import escape_control_characters
from openset_oracle.reporting.document import TIE_LEGEND, TIE_MARK, Document, Row, Table
from openset_oracle.reporting.renderers.text_layout import render_text, split_columns
from openset_oracle.reporting.text_width import measure_width, wrap_text

# A longer label gets a line of its own, which keeps the numbers within the terminal's width.
_MAX_LABEL_WIDTH = 21
# With more columns, the headings take two lines, which keeps the columns narrow.
_MAX_SINGLE_LINE_HEADINGS = 5
_INDENT = "  "
_COLUMN_SEPARATOR = "  "


def render_terminal(document: Document) -> str:
    """Return `document` as wrapped paragraphs and aligned tables."""
    return render_text(document, wrap_text, wrap_text, _format_table, command_prefix=_INDENT)


def _format_table(table: Table) -> list[str]:
    lines: list[str] = []
    for part in split_columns(table, table.max_terminal_columns):
        if lines:
            lines.append("")
        lines += _align_cells(part)
    if table.has_ties:
        lines.append(f"{TIE_MARK} {TIE_LEGEND}")
    return lines + [line for footnote in table.footnotes for line in wrap_text(footnote)]


def _align_cells(table: Table) -> list[str]:
    """Pad the cells to the widths of their columns. A line with a single cell spans all the columns."""
    lines = _lay_out_headings(table)
    for group in table.groups:
        if group.title:
            lines.append([escape_control_characters(group.title)])
        for row in group.rows:
            lines += _lay_out_row(row, table.text_columns)
    columns = zip(*(cells for cells in lines if len(cells) > 1), strict=True)
    widths = [max(map(measure_width, column)) for column in columns] or [0]

    def pad_cell(index: int, cell: str) -> str:
        padding = " " * (widths[index] - measure_width(cell))
        return cell + padding if index in table.text_columns else padding + cell

    return [
        _COLUMN_SEPARATOR.join(pad_cell(index, cell) for index, cell in enumerate(cells)).rstrip()
        for cells in lines
    ]


def _lay_out_headings(table: Table) -> list[list[str]]:
    headings = list(map(escape_control_characters, table.headings))
    if len(headings) <= _MAX_SINGLE_LINE_HEADINGS:
        return [headings]
    upper_line, lower_line = [], []
    for index, heading in enumerate(headings):
        upper, _, lower = ("", "", heading) if index in table.text_columns else heading.rpartition(" ")
        upper_line.append(upper)
        lower_line.append(lower)
    return [upper_line, lower_line]


def _lay_out_row(row: Row, text_columns: tuple[int, ...]) -> list[list[str]]:
    """Return the cells of each line of `row`. There are several lines if a label is too long."""
    lines = []
    cells = list(map(escape_control_characters, row.cells))
    prefix = f"{TIE_MARK} " if row.is_tied else _INDENT
    label_columns = text_columns if text_columns == (0, 1) else text_columns[:1]
    for index in label_columns if len(cells) > 1 else ():
        if measure_width(cells[index]) > _MAX_LABEL_WIDTH:
            lines.append([prefix + _COLUMN_SEPARATOR.join(filter(None, cells[: index + 1]))])
            cells[: index + 1] = [""] * (index + 1)
            prefix = _INDENT
    lines.append([prefix + cells[0], *cells[1:]])
    return lines
