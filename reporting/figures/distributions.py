"""Plots of the scores of one store's test rows: ROC curves and histograms."""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from openset_oracle.reporting.document import Plot
from openset_oracle.reporting.figures.ranking import select_top_results
from openset_oracle.reporting.figures.style import BLUE, RED, SKY, TIER_COLORS, format_method_label
from openset_oracle.scoring.results import Analysis

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DETECTOR_COLORS = (BLUE, SKY, RED, "black", "grey", "#882255")
_MAX_THRESHOLDS_PER_SIDE = 400
_MAX_HISTOGRAM_COLUMNS = 3


def build_roc_plot(analysis: Analysis) -> Plot:
    """Return the ROC curves of the top results of `analysis`."""
    caption = "The best detectors, and the best oracle of each tier (dashed)."
    return Plot("roc", "ROC curves", caption, partial(_draw_roc_curves, analysis))


def _compute_roc_curve(scores: np.ndarray, is_unknown: np.ndarray) -> list[list[float]]:
    """Return the false positive rates and the true positive rates at a subset of the thresholds."""
    sides = [np.sort(scores[~is_unknown]), np.sort(scores[is_unknown])]
    samples = [side[:: len(side) // _MAX_THRESHOLDS_PER_SIDE + 1] for side in sides]
    thresholds = np.unique(np.concatenate(samples))
    rates = []
    for side in sides:
        # A point on each side of a threshold draws ties as a diagonal, which is how AUROC counts them.
        counts = np.stack([side.searchsorted(thresholds, "left"), side.searchsorted(thresholds, "right")], 1)
        rates.append([1, *(1 - counts.ravel() / len(side)), 0])
    return rates


def _draw_roc_curves(analysis: Analysis, figure: "Figure") -> None:
    figure.set_figheight(3.6)
    axes, detector_colors = figure.subplots(), iter(_DETECTOR_COLORS)
    for result in select_top_results(analysis):
        is_detector = result.tier == "detectors"
        axes.plot(
            *_compute_roc_curve(result.scores, analysis.is_unknown),
            linestyle="-" if is_detector else "--",
            color=next(detector_colors) if is_detector else TIER_COLORS[result.tier],
            linewidth=1.3,
            label=f"{result.auroc:.3f}  {format_method_label(result.detector, result.tier)}",
        )
    axes.plot([0, 1], [0, 1], ":", color="#999999", linewidth=0.8)
    axes.set(
        xlim=(-0.005, 1),
        ylim=(0, 1.005),
        xlabel="False positive rate (known rows rejected)",
        ylabel="True positive rate (unknown rows detected)",
        aspect=1,
    )
    axes.grid()
    figure.legend(loc="outside right center", title="AUROC", alignment="left")


def build_histogram_plot(analysis: Analysis) -> Plot:
    """Return the score histograms of the top results of `analysis`."""
    caption = "The fraction of test rows at each score. The outermost bins include the tails."
    return Plot("histograms", "Scores", caption, partial(_draw_histograms, analysis))


def _draw_histograms(analysis: Analysis, figure: "Figure") -> None:
    results = select_top_results(analysis)
    column_count = min(_MAX_HISTOGRAM_COLUMNS, len(results))
    row_count = math.ceil(len(results) / _MAX_HISTOGRAM_COLUMNS)
    figure.set_figheight(0.4 + 1.6 * row_count)
    for index, result in enumerate(results, 1):
        title = format_method_label(result.detector, result.tier)
        axes = figure.add_subplot(row_count, column_count, index, title=title)
        _draw_histogram(axes, result.scores, analysis.is_unknown)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)


def _draw_histogram(axes: "Axes", scores: np.ndarray, is_unknown: np.ndarray) -> None:
    finite_scores = scores[np.isfinite(scores)]
    low, high = np.quantile(finite_scores, [0.002, 0.99]) if len(finite_scores) else (0, 1)
    bin_count = int(np.clip(np.sqrt(len(scores)), 8, 50))
    # On a linear axis, a long tail would compress the other scores into one bin.
    if 0 < 15 * low < high and np.median(finite_scores) < high / 6:
        edges = np.geomspace(low, high, bin_count + 1)
        axes.set_xscale("log")
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    else:
        has_range = high - low > 1e-9 * max(abs(low), abs(high))
        margin = 0 if has_range else max(abs(low), 1) / 2
        edges = np.linspace(low - margin, high + margin, bin_count + 1)
        axes.locator_params("x", nbins=4)
    for label, mask, color in [("known", ~is_unknown, BLUE), ("unknown", is_unknown, RED)]:
        fractions = np.histogram(scores[mask].clip(edges[0], edges[-1]), edges)[0] / mask.sum()
        axes.stairs(fractions, edges, fill=True, color=color, alpha=0.45, label=label)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
