"""Render a document as LaTeX."""

import re

from openset_oracle.reporting.document import PARTIAL_MARK, TIE_LEGEND, TIE_MARK, Document, Row, Table
from openset_oracle.reporting.renderers.escaping import escape_latex
from openset_oracle.reporting.renderers.text_layout import render_text, split_columns
from openset_oracle.reporting.text_width import wrap_text

_TIE_SUPERSCRIPT = f"$^{TIE_MARK}$"
# This many means with their standard deviations fit the text width of the class article.
_MAX_COMPACT_COLUMNS = 8
# A longer label gets a line of its own.
_MAX_COMPACT_LABEL_LENGTH = 14


def render_latex(document: Document) -> str:
    """Return each table of `document` as a `tabular` for the booktabs package, and its text as comments."""
    return render_text(document, _format_comment, _format_comment, _format_table, command_prefix="%   ")


def _format_comment(text: str) -> list[str]:
    return [f"% {line}" for line in wrap_text(text.replace("±", "+-"))]


def _format_table(table: Table) -> list[str]:
    lines = []
    for part in split_columns(table, _MAX_COMPACT_COLUMNS if table.is_compact else None):
        lines += [r"\par\noindent", *_format_tabular(part)] if table.is_compact else _format_tabular(part)
    lines += [rf"\par\noindent {_replace_symbols(escape_latex(footnote))}" for footnote in table.footnotes]
    if table.is_compact:
        return [r"\begingroup\scriptsize\setlength{\tabcolsep}{1.5pt}", *lines, r"\par\endgroup\medskip"]
    return lines


def _format_tabular(table: Table) -> list[str]:
    column_count = len(table.headings)
    alignments = "".join("l" if index in table.text_columns else "r" for index in range(column_count))
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule"]
    lines.append(_join_cells(list(map(escape_latex, table.headings))))
    for group in table.groups:
        lines.append(r"\midrule")
        if group.title:
            lines.append(_format_spanning_row(rf"\emph{{{escape_latex(group.title)}}}", column_count))
        for row in group.rows:
            if table.is_compact and len(row.cells[0]) > _MAX_COMPACT_LABEL_LENGTH:
                lines.append(_format_spanning_row(escape_latex(row.cells[0]), column_count))
                lines.append(_format_row(row._replace(cells=["", *row.cells[1:]]), table))
            else:
                lines.append(_format_row(row, table))
    lines.append(r"\bottomrule")
    if table.has_ties:
        lines.append(_format_spanning_row(rf"\footnotesize {_TIE_SUPERSCRIPT} {TIE_LEGEND}", column_count))
    return [*lines, r"\end{tabular}"]


def _format_row(row: Row, table: Table) -> str:
    cells = [
        escape_latex(cell) if index in table.text_columns else _format_number(cell, table.is_compact)
        for index, cell in enumerate(row.cells)
    ]
    if row.cells[0].startswith(" "):
        cells[0] = rf"\quad {cells[0].lstrip()}"
    if row.is_tied:
        cells[0] += _TIE_SUPERSCRIPT
    return _join_cells(cells)


def _format_spanning_row(content: str, column_count: int) -> str:
    return _join_cells([rf"\multicolumn{{{column_count}}}{{l}}{{{content}}}"])


def _join_cells(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_number(cell: str, is_compact: bool) -> str:
    """Typeset a hyphen after a digit as the dash of a range, and any other hyphen as a minus sign."""
    cell = re.sub(r"(?<=\d)-", "--", cell)
    cell = re.sub(r"(?<![\d-])-", "$-$", cell)
    if is_compact:
        cell = re.sub(r" ± ([\d.]+)", r"{\\tiny±\1}", cell)
    return _replace_symbols(cell)


def _replace_symbols(text: str) -> str:
    return text.replace("±", r"$\pm$").replace(PARTIAL_MARK, r"$^\dagger$")
