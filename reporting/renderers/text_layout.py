"""The layout that the terminal, Markdown and LaTeX renderers share."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from openset_oracle.common.text import escape_control_characters
from openset_oracle.reporting.document import Document, Paragraph, Row, RowGroup, Table


def split_columns(table: Table, max_column_count: int | None) -> Iterator[Table]:
    """Yield parts of `table`, each with its first column and at most `max_column_count` others."""
    if max_column_count is None:
        yield table
        return
    for start in range(1, len(table.headings), max_column_count):
        columns = slice(start, start + max_column_count)
        groups = []
        for group in table.groups:
            rows = [
                Row([row.cells[0], *row.cells[columns]], row.is_tied)
                for row in group.rows
                if any(row.cells[columns]) or not table.omits_empty_rows
            ]
            if rows:
                groups.append(RowGroup(group.title, rows))
        yield replace(table, headings=[table.headings[0], *table.headings[columns]], groups=groups)


def render_text(
    document: Document,
    format_heading: Callable[[str], list[str]],
    format_paragraph: Callable[[str], list[str]],
    format_table: Callable[[Table], list[str]],
    command_prefix: str,
) -> str:
    """Return the headings, paragraphs and tables of a document, with a blank line between blocks.

    Args:
        document: The content.
        format_heading: Returns the lines of a section's heading, which directly precede its first block.
        format_paragraph: Returns the lines of a paragraph.
        format_table: Returns the lines of a table.
        command_prefix: Precedes the command of a paragraph.
    """

    def format_block(block: Paragraph | Table) -> list[str]:
        if isinstance(block, Table):
            return format_table(block)
        command_lines = [command_prefix + escape_control_characters(block.command)] if block.command else []
        return format_paragraph(block.text) + command_lines

    formatted_blocks = []
    for section in document.build_sections():
        section_blocks = [
            format_block(block) for block in section.blocks if isinstance(block, Paragraph | Table)
        ]
        if section_blocks:
            section_blocks[0] = format_heading(section.heading) + section_blocks[0]
        formatted_blocks += section_blocks
    return "\n\n".join("\n".join(lines) for lines in formatted_blocks) + "\n"
