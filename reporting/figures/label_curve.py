"""The plot of an oracle's AUROC against the number of labelled unknown rows."""

from functools import partial
from typing import TYPE_CHECKING

from openset_oracle.reporting.document import Plot
from openset_oracle.reporting.figures.style import TIER_COLORS, truncate_label
from openset_oracle.scoring.results import Headroom

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def build_label_curve_plot(headroom: Headroom) -> Plot:
    """Return the label curve of `headroom`, above the methods that need no labels."""
    first, *_, last = headroom.label_curve
    caption = (
        f"The mean and the range of {first.oracle} over random draws of the labelled rows. The last point is "
        f"{last.oracle} with all of them."
    )
    return Plot("labels", "What labels are worth", caption, partial(_draw_label_curve, headroom))


def _draw_label_curve(headroom: Headroom, figure: "Figure") -> None:
    points, color = headroom.label_curve, TIER_COLORS["oracles"]
    row_counts = [point.unknown_row_count for point in points]
    figure.set_figheight(2.8)
    axes = figure.subplots()
    axes.plot(row_counts, [point.auroc for point in points], "o-", color=color, label="oracle")
    axes.vlines(
        row_counts, [point.auroc_min for point in points], [point.auroc_max for point in points], color
    )
    for tier, step in (("adaptive", headroom.adaptive), ("detectors", headroom.best_detector)):
        if step:
            label = f"{truncate_label(step.detector)}, with no labels"
            axes.axhline(step.auroc, color=TIER_COLORS[tier], linestyle="--", label=f" {label}")
    axes.set(xscale="log", xlabel="Labelled unknown rows", ylabel="AUROC")
    axes.set_xticks(row_counts, [f"{row_count:,}" for row_count in row_counts])
    axes.minorticks_off()
    axes.grid()
    figure.legend(loc="outside lower center", ncols=3)
