"""The plot of each method's mean AUROC for each objective."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from openset_oracle.reporting.document import Plot
from openset_oracle.reporting.figures.style import format_legend_label, format_method_label, get_series_style
from openset_oracle.reporting.labels import TIER_TITLES, get_tier_index
from openset_oracle.scoring.statistics.totals import Total

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def build_total_plot(means: Sequence[Total], objectives: Sequence[str]) -> Plot:
    """Return the plot of one data set's `means`, except for accuracy, with a series for each objective."""
    auroc_means = [total for total in means if total.tier in TIER_TITLES]
    caption = "Mean AUROC with its 95% interval."
    if any(total.published is not None for total in auroc_means):
        caption += " A cross marks the published value."
    return Plot(
        "totals", "Every method and objective", caption, partial(_draw_totals, auroc_means, objectives)
    )


def _draw_totals(means: Sequence[Total], objectives: Sequence[str], figure: "Figure") -> None:
    sorted_means = sorted(means, key=lambda total: get_tier_index(total.tier))
    rows = list(dict.fromkeys((total.detector, total.tier) for total in sorted_means))
    figure.set_figheight(1 + len(rows) * (0.14 + 0.08 * len(objectives)))
    axes = figure.subplots()
    for index, objective in enumerate(objectives):
        color, marker = get_series_style(index)
        series = [total for total in means if total.objective == objective]
        offset = 0.75 * ((index + 0.5) / len(objectives) - 0.5)
        positions = [rows.index((total.detector, total.tier)) + offset for total in series]
        aurocs = [total.mean for total in series]
        axes.plot(aurocs, positions, marker, markersize=4, color=color, label=format_legend_label(objective))
        for total, position in zip(series, positions, strict=True):
            if total.low is not None and total.high is not None:
                axes.plot([total.low, total.high], [position, position], color=color, linewidth=1.3)
            if total.published is not None:
                axes.plot(total.published, position, "x", markersize=4, color=color)
    axes.set_yticks(range(len(rows)), [format_method_label(detector, tier) for detector, tier in rows])
    axes.set_yticks(np.arange(len(rows)) + 0.5, minor=True)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="AUROC")
    axes.tick_params(axis="y", which="both", length=0)
    axes.grid(axis="x")
    axes.grid(axis="y", which="minor")
    figure.legend(loc="outside upper center", ncols=min(len(objectives), 5))
