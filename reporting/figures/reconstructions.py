"""The grid of a decoder's reconstructions."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from openset_oracle.reporting.document import Plot
from openset_oracle.reporting.figures.style import truncate_label
from openset_oracle.scoring.results import Example

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def build_reconstruction_plot(examples: Sequence[Example]) -> Plot:
    """Return a row of the known `examples` above a row of the unknown ones."""
    caption = "The decoder's reconstructions of test images, with their class and error, by ascending error."
    return Plot("reconstructions", "Reconstructions", caption, partial(_draw_reconstructions, examples))


def _draw_reconstructions(examples: Sequence[Example], figure: "Figure") -> None:
    rows = {
        "known": [example for example in examples if not example.is_unknown],
        "unknown": [example for example in examples if example.is_unknown],
    }
    figure.set_figheight(2.1)
    grid = figure.subplots(len(rows), max(map(len, rows.values())), squeeze=False)
    for row_axes, (row_label, row_examples) in zip(grid, rows.items(), strict=True):
        for axes in row_axes:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for axes, example in zip(row_axes, row_examples, strict=False):
            axes.imshow(example.image.squeeze(), cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            axes.set_title(f"{truncate_label(example.label, 11)}\n{example.error:.2g}", size=6.5)
        row_axes[0].set_ylabel(row_label)
