"""Save the plots of a document as files."""

import os
import re
from pathlib import Path

from openset_oracle.common.atomic_writes import check_output_path, open_atomic, translate_write_errors
from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import SILENT, NoteCallback, ProgressReporter
from openset_oracle.reporting.builders.dispatch import Reportable, build_document
from openset_oracle.reporting.document import Plot

# Every `Plot.name`, without its number. The output directory is checked before any document exists.
_PLOT_NAMES = (
    "headroom",
    "labels",
    "layers",
    "intervals",
    "roc",
    "histograms",
    "by-class",
    "reconstructions",
    "totals",
    "effects",
    "effects-by-class",
    "growth",
)
# A creation date would make the files differ between runs.
_METADATA_BY_FORMAT: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "png": {}}


def check_plots_directory(directory: Path, force: bool) -> None:
    """Raise an `InputError` if `directory` is unwritable, or has plot files and `force` is false."""
    if directory.is_dir():
        for path in _find_plot_files(directory):
            check_output_path(path, force)
    elif directory.exists():
        raise InputError(f"{directory} is a file. Give a directory for the plots.")
    else:
        check_output_path(directory, force)


def _find_plot_files(directory: Path) -> list[Path]:
    pattern = rf"({'|'.join(_PLOT_NAMES)})(-\d+)?\.({'|'.join(_METADATA_BY_FORMAT)})"
    return sorted(path for path in directory.iterdir() if re.fullmatch(pattern, path.name))


def save_plots(
    report: Reportable,
    folder: str | os.PathLike[str],
    *,
    force: bool = False,
    note: NoteCallback = SILENT.note,
) -> list[Path]:
    """Write each figure as PDF and as PNG, and return the paths.

    With several stores or data sets, each file name ends in the number of its store or data set, from 1.

    Args:
        report: A `Report`, `Summary` or `Exposure`.
        folder: The output directory, which is created if its parent exists.
        force: Whether existing plot files may be replaced.
        note: Called with the message of each diagnostic.
    """
    # Matplotlib is slow to import.
    from openset_oracle.reporting.figures.canvas import apply_style, draw_plot

    directory, reporter = Path(folder).expanduser(), ProgressReporter(note=note)
    check_plots_directory(directory, force)
    with translate_write_errors(directory):
        directory.mkdir(exist_ok=True)
    sections = build_document(report).build_sections()
    plots = [block for section in sections for block in section.blocks if isinstance(block, Plot)]
    paths = []
    with apply_style(reporter):
        for plot in plots:
            figure = draw_plot(plot)
            for file_format, metadata in _METADATA_BY_FORMAT.items():
                path = directory / f"{plot.name}.{file_format}"
                with open_atomic(path, force) as stream:
                    figure.savefig(stream, format=file_format, dpi=300, metadata=metadata)
                paths.append(path)
    if stale_names := [path.name for path in _find_plot_files(directory) if path not in paths]:
        reporter.emit(
            Diagnostic(
                "stale-plots",
                "{directory} still has figures of an earlier run: {names:list}.",
                directory=str(directory),
                names=stale_names,
            )
        )
    return paths
