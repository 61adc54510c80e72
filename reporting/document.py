"""The document model: what a result shows, independent of the result's type and of the output format."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TIE_MARK = "*"
PARTIAL_MARK = "†"
TIE_LEGEND = "statistically tied with the best detector"


@dataclass(frozen=True)
class Paragraph:
    """Plain text. `style` affects only the HTML report. A shell `command` follows it, and is not wrapped."""

    text: str
    style: Literal["body", "caption", "verdict"] = "body"
    command: str = ""


class Row(NamedTuple):
    """The formatted cells of a table row. A row with `is_tied` gets `TIE_MARK`."""

    cells: list[str]
    is_tied: bool = False


class RowGroup(NamedTuple):
    """Consecutive table rows under a title, which may be empty."""

    title: str
    rows: list[Row]


@dataclass(frozen=True, eq=False)
class Table:
    """A table of formatted cells.

    Args:
        headings: The heading of each column.
        groups: The rows.
        text_columns: The indices of the columns that hold text. The others hold numbers.
        max_terminal_columns: If set, the terminal renderer splits the table into parts, each with the first
            column and at most this many others.
        omits_empty_rows: Whether such a part omits the rows that have no value in its columns.
        is_collapsed: Whether the HTML report hides the table until it is clicked.
        footnotes: The sentences below the table. Unlike a paragraph, LaTeX typesets them.
        is_compact: Whether LaTeX sets it in a small font, and in parts that fit the width of a page.
    """

    headings: list[str]
    groups: list[RowGroup]
    text_columns: tuple[int, ...] = (0,)
    max_terminal_columns: int | None = None
    omits_empty_rows: bool = False
    is_collapsed: bool = False
    footnotes: Sequence[str] = ()
    is_compact: bool = False

    @property
    def has_ties(self) -> bool:
        return any(row.is_tied for group in self.groups for row in group.rows)


@dataclass(frozen=True)
class Plot:
    """A figure, which is drawn only for the HTML report and for `save_plots`.

    Args:
        name: The stem of its file names.
        title: Its heading in the HTML report.
        caption: The text below it.
        draw: Sets the height of an empty Matplotlib figure, and draws on it. It is a `partial`, so that paths
            in its arguments can be redacted.
        table: A table of the same section that has the plotted values. The HTML report moves it below the
            figure.
    """

    name: str
    title: str
    caption: str
    draw: Callable[["Figure"], None]
    table: Table | None = None


class GalleryItem(NamedTuple):
    """An image and the text below it. `source` is the id of a store's row, or the path of a file."""

    source: str | Path
    label: str


@dataclass(frozen=True)
class Gallery:
    """Rows of images. Those that cannot be found are omitted, and so is a gallery without any.

    Args:
        title: Its heading in the HTML report.
        caption: The text below the heading.
        groups: The title and the items of each row of images.
        provenance: That of the store whose row ids the items have.
    """

    title: str
    caption: str
    groups: Sequence[tuple[str, Sequence[GalleryItem]]]
    provenance: Mapping[str, Any]


@dataclass(frozen=True)
class Supplement:
    """Paragraphs and tables that are too long for the text formats."""

    blocks: Sequence[Paragraph | Table]


@dataclass(frozen=True)
class Notes:
    """The messages of a result's diagnostics."""

    messages: Sequence[str]


@dataclass(frozen=True)
class Provenance:
    """How a result was produced, as JSON-like values by name."""

    entries: Mapping[str, Any]


# The text formats show only paragraphs and tables. The HTML report shows every block.
type Block = Paragraph | Table | Plot | Gallery | Supplement | Notes | Provenance


@dataclass(frozen=True)
class Section:
    """Blocks under a heading, which may be empty. The HTML report shows sections with `is_overview` first."""

    heading: str
    blocks: Sequence[Block]
    is_overview: bool = False


@dataclass(frozen=True, kw_only=True)
class Document:
    """The content of a result. It is built on demand, so that a format computes only what it shows.

    Args:
        title: The title of the HTML report.
        build_sections: Returns the content of the text formats, the HTML report and the plots.
        build_csv_rows: Returns the CSV rows. A row may lack some of the columns.
        build_json: Returns the JSON object.
        input_paths: The files that the result was computed from, which no output may replace. The HTML
            report omits their directories.
        formats: The formats that `render` accepts, or None for all.
    """

    title: str
    build_sections: Callable[[], Iterable[Section]]
    build_csv_rows: Callable[[], Iterable[Mapping[str, Any]]]
    build_json: Callable[[], Mapping[str, Any]]
    input_paths: Sequence[Path] = ()
    formats: Sequence[str] | None = None


def number_plots(sections: Sequence[Section]) -> Sequence[Section]:
    """If there are several `sections`, append each one's number, from 1, to the names of its plots."""
    if len(sections) == 1:
        return sections
    numbered_sections = []
    for number, section in enumerate(sections, 1):
        blocks = [
            replace(block, name=f"{block.name}-{number}") if isinstance(block, Plot) else block
            for block in section.blocks
        ]
        numbered_sections.append(replace(section, blocks=blocks))
    return numbered_sections
