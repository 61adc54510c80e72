"""Plots of the AUROCs of one store: the headroom, and every method's confidence interval."""

from functools import partial
from typing import TYPE_CHECKING

from openset_oracle.reporting.document import Plot, Table
from openset_oracle.reporting.figures.ranking import rank_results
from openset_oracle.reporting.figures.style import BLUE, TIER_COLORS, format_method_label, truncate_label
from openset_oracle.reporting.labels import list_headroom_steps
from openset_oracle.scoring.results import Analysis, Headroom, Step

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CHANCE_AUROC = 0.5
_BAR_HEIGHT = 0.55


def build_headroom_plot(headroom: Headroom, table: Table) -> Plot:
    """Return the bar chart of `headroom`, whose values are in `table`."""
    caption = (
        "Each coloured bar is a gain, with its 95% interval: over the best detector or, for the "
        "oracle representation, over the best oracle. A hollow bar is a loss."
    )
    return Plot("headroom", "Headroom", caption, partial(_draw_headroom, headroom), table)


def _draw_headroom(headroom: Headroom, figure: "Figure") -> None:
    steps = list_headroom_steps(headroom)
    figure.set_figheight(0.7 + 0.5 * len(steps))
    axes = figure.subplots()
    for row, (_, tier, step) in enumerate(steps):
        _draw_step(axes, row, step, TIER_COLORS[tier])
    labels = [f"{label.capitalize()}\n{truncate_label(step.detector)}" for label, _, step in steps]
    axes.set_yticks(range(len(steps)), labels)
    # The axis starts at chance level, unless the gains would then be too narrow to see.
    min_auroc = min(step.auroc for _, _, step in steps)
    axis_start = max(min(_CHANCE_AUROC, min_auroc - 0.02), min_auroc - 3 * (1 - min_auroc) - 0.002)
    axes.set(xlim=(axis_start, 1), ylim=(len(steps) - 0.5, -0.5), xlabel="AUROC")
    axes.grid(axis="x")


def _draw_step(axes: "Axes", row: int, step: Step, color: str) -> None:
    baseline = _CHANCE_AUROC if step.gain is None else step.auroc - step.gain
    axes.barh(row, min(baseline, step.auroc) - _CHANCE_AUROC, _BAR_HEIGHT, _CHANCE_AUROC, color="#ececec")
    fill_color = color if step.auroc >= baseline else "white"
    axes.barh(row, step.auroc - baseline, _BAR_HEIGHT, baseline, facecolor=fill_color, edgecolor=color)
    if step.gain_low is not None and step.gain_high is not None:
        bounds = [baseline + step.gain_low, baseline + step.gain_high]
        axes.plot(bounds, [row, row], "|-", color="black", linewidth=1)
    gain = "" if step.gain is None else f" ({step.gain:+z.3f})"
    axes.annotate(f"{step.auroc:.3f}{gain}", (1, row), (8, 0), textcoords="offset points", va="center")


def build_interval_plot(analysis: Analysis, table: Table) -> Plot:
    """Return the plot of each result of `analysis`, whose values are in `table`."""
    caption = "AUROC with its 95% interval."
    return Plot("intervals", "Every method", caption, partial(_draw_intervals, analysis), table)


def _draw_intervals(analysis: Analysis, figure: "Figure") -> None:
    results = rank_results(analysis)
    figure.set_figheight(0.8 + 0.19 * len(results))
    axes = figure.subplots()
    for row, result in enumerate(results):
        color = TIER_COLORS[result.tier]
        if result.auroc_low is not None and result.auroc_high is not None:
            axes.plot([result.auroc_low, result.auroc_high], [row, row], color=color, linewidth=1.5)
        fill_color = "white" if result.tied_with_best is False else color
        axes.plot(result.auroc, row, "o", markersize=4.5, color=color, markerfacecolor=fill_color)
    labels = [format_method_label(result.detector, result.tier) for result in results]
    axes.set_yticks(range(len(results)), labels)
    axes.set(ylim=(len(results) - 0.4, -0.6), xlabel="AUROC")
    if any(result.tied_with_best is False for result in results):
        legend_label = "significantly below the best detector"
        axes.plot([], [], "o", markersize=4.5, color=BLUE, markerfacecolor="white", label=legend_label)
        figure.legend(loc="outside lower right")
    axes.grid()
