"""Render a document as one HTML page, which needs no other file, no script and no network."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import jinja2
from markupsafe import Markup

from openset_oracle.common.progress import SILENT
from openset_oracle.common.text import escape_control_characters, format_provenance_value
from openset_oracle.reporting.document import TIE_LEGEND, TIE_MARK, Block, Document, Plot, Section, Table
from openset_oracle.reporting.figures.canvas import apply_style, draw_plot
from openset_oracle.reporting.redaction import Redactor, create_redactor
from openset_oracle.reporting.thumbnails import load_thumbnails


def render_html(document: Document, image_directories: Sequence[Path] | None) -> str:
    """Return the page of `document`, with the images of its galleries from `image_directories`, if any."""
    redact = create_redactor(document.input_paths)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=partial(_sanitize_value, redact),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        format_provenance_value=format_provenance_value,
        encode_plot=lambda plot: _encode_plot(replace(plot, draw=redact(plot.draw))),
        load_thumbnails=partial(load_thumbnails, directories=image_directories),
        get_type_name=lambda block: type(block).__name__,
        list_top_level_blocks=_list_top_level_blocks,
    )
    sections = sorted(document.build_sections(), key=lambda section: not section.is_overview)
    # The browser uses its own fonts, so a glyph that Matplotlib lacks needs no diagnostic.
    with apply_style(SILENT):
        return environment.get_template("report.html.jinja").render(
            title=document.title, sections=sections, tie_mark=TIE_MARK, tie_legend=TIE_LEGEND
        )


def _sanitize_value(redact: Redactor, value: object) -> object:
    """Redact a text value and escape its control characters, before Jinja2 escapes it."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return escape_control_characters(redact(value))


def _list_top_level_blocks(section: Section) -> list[Block]:
    """Return the blocks of `section`, except for the tables that are shown below a plot."""
    plot_tables = {block.table for block in section.blocks if isinstance(block, Plot)}
    return [block for block in section.blocks if not (isinstance(block, Table) and block in plot_tables)]


def _encode_plot(plot: Plot) -> Markup:
    """Return a data URL of `plot`, as `Markup`, which needs no escaping."""
    stream = io.BytesIO()
    draw_plot(plot).savefig(stream, format="svg", dpi=200, metadata={"Date": None})
    return Markup(f"data:image/svg+xml;base64,{base64.b64encode(stream.getvalue()).decode()}")
