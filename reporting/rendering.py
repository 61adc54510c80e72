"""Render a result as text, or save it as an HTML report."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from openset_oracle.common.atomic_writes import check_output_path, open_atomic
from openset_oracle.common.errors import InputError
from openset_oracle.reporting.builders.dispatch import Reportable, build_document
from openset_oracle.reporting.document import Document
from openset_oracle.reporting.renderers.csv import render_csv
from openset_oracle.reporting.renderers.json import render_json
from openset_oracle.reporting.renderers.latex import render_latex
from openset_oracle.reporting.renderers.markdown import render_markdown
from openset_oracle.reporting.renderers.terminal import render_terminal
from openset_oracle.scoring.serving.prediction import Prediction

_RENDERERS: dict[str, Callable[[Document], str]] = {
    "table": render_terminal,
    "markdown": render_markdown,
    "latex": render_latex,
    "json": render_json,
    "csv": render_csv,
}


def render(report: Reportable | Prediction, format: str = "table") -> str:
    """Return the text that a command prints for a result.

    Args:
        report: A `Report`, `Summary`, `Exposure`, `Discovery` or `Prediction`.
        format: "table", "json" or "csv" or, except for a `Prediction`, "markdown" or "latex".
    """
    document = build_document(report)
    formats = document.formats or list(_RENDERERS)
    if format not in formats:
        raise InputError(f"there is no format '{format}'. Choose from {', '.join(formats)}.")
    return _RENDERERS[format](document)


def render_blocks(predictions: Iterable[Prediction], format: str) -> Iterator[str]:
    """Yield the text of `predictions`, which are consecutive blocks of rows, as one output in `format`."""
    # In JSON, the rows are the last list of an object. The other formats have one line of headings.
    header_end, footer = ('"predictions": [', "\n  ]\n}\n") if format == "json" else ("\n", "")
    for index, prediction in enumerate(predictions):
        text = render(prediction, format).removesuffix(footer)
        yield text if index == 0 else ("," if footer else "") + text.partition(header_end)[2]
    yield footer


def save_report(
    report: Reportable,
    path: str | os.PathLike[str],
    *,
    images: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> None:
    """Write a self-contained HTML report. It is meant to be shared, so it omits the stores' directories.

    Args:
        report: A `Report`, `Summary`, `Exposure` or `Discovery`.
        path: The file to write.
        images: The directory of the images that the stores were computed from. By default, they are
            searched for beside the stores and in the working directory. "none" omits them.
        force: Whether an existing file may be replaced.
    """
    # Jinja2 and Matplotlib are slow to import.
    from openset_oracle.reporting.renderers.html import render_html

    output_path, document = Path(path).expanduser(), build_document(report)
    check_output_path(output_path, force, document.input_paths)
    page = render_html(document, list_image_directories(images, document.input_paths))
    with open_atomic(output_path, force) as stream:
        stream.write(page.encode())


def list_image_directories(
    images: str | os.PathLike[str] | None, input_paths: Sequence[Path] = ()
) -> list[Path] | None:
    """Return where a report on `input_paths` finds images, or None. `images` is as for `save_report`."""
    if images == "none":
        return None
    if images is None:
        return list(dict.fromkeys([*(path.parent for path in input_paths), Path()]))
    if not (directory := Path(images).expanduser()).is_dir():
        raise InputError(f"--images must be a directory or none; got {images}.")
    return [directory]
