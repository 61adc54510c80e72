"""Create Matplotlib figures in the project's style."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.reporting.document import Plot

_WIDTH_INCHES = 6.5  # The text width of a page.
_STYLE_LOCK = threading.RLock()  # Matplotlib's settings and Python's warning filters are global.
_RC_PARAMS: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # A class name may contain dollar signs.
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "oracle",
}


@contextmanager
def apply_style(reporter: ProgressReporter) -> Iterator[None]:
    """Override the user's Matplotlib settings, except for the font. Missing glyphs go to `reporter`."""
    with _STYLE_LOCK, matplotlib.rc_context(), warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        font_family = matplotlib.rcParams["font.family"]
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({**_RC_PARAMS, "font.family": font_family})
        yield
    # Matplotlib has no warning class for a missing glyph.
    if any("Glyph" in str(warning.message) for warning in caught_warnings):
        reporter.emit(
            Diagnostic(
                "missing-glyphs",
                "Matplotlib's font lacks glyphs for some names. Set font.family in a matplotlibrc file.",
            )
        )


def draw_plot(plot: Plot) -> Figure:
    """Draw `plot` on a new figure. Call this, and save the figure, inside `apply_style`."""
    figure = Figure((_WIDTH_INCHES, _WIDTH_INCHES))
    plot.draw(figure)
    return figure
