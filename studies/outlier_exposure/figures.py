"""The plots of an exposure study: heat maps of the effects, and the AUROC by the number of classes."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from openset_oracle.reporting.document import Plot
from openset_oracle.reporting.figures.style import (
    MAX_ANNOTATED_COLUMNS,
    format_legend_label,
    get_series_style,
    truncate_label,
)
from openset_oracle.studies.outlier_exposure.statistics import Effect, Exposure, Level

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The label and the effects of each column of a heat map.
type _Columns = Sequence[tuple[str, Sequence[Effect]]]

# Column labels with more characters in total are rotated.
_MAX_HORIZONTAL_LABEL_LENGTH = 66


def build_effect_plots(study: Exposure) -> Iterator[Plot]:
    """Yield the heat map of `study` against all unknowns, and then one by unknown class for each target."""
    effects = [effect for effect in study.effects if effect.comparison == "left-out"]
    if not effects:
        return
    # The heat maps share a color scale. It spans at least the median interval, so that noise is pale.
    median_width = float(np.median([effect.high - effect.low for effect in effects]))
    color_limit = 100 * max(*(abs(effect.effect) for effect in effects), median_width, 0.01)
    draw_heat_map = partial(_draw_heat_map, study.classes, color_limit)
    caption = (
        "Blue helps, and red hurts. Only an effect with an asterisk is significant after the correction for "
        "multiple comparisons."
    )

    overall_effects = [effect for effect in effects if effect.against is None]
    columns = [
        (target or "mean", list(group))
        for target, group in groupby(overall_effects, lambda effect: effect.target)
    ]
    yield Plot("effects", "Against all unknowns", caption, partial(draw_heat_map, "Target", columns))

    class_effects = [effect for effect in effects if effect.against is not None]
    for number, (target, group) in enumerate(groupby(class_effects, lambda effect: str(effect.target)), 1):
        effects_by_class: dict[str, list[Effect]] = {}
        for effect in group:
            effects_by_class.setdefault(str(effect.against), []).append(effect)
        heading = f"Unknown class, with {truncate_label(target)} as the target"
        draw = partial(draw_heat_map, heading, sorted(effects_by_class.items()))
        yield Plot(f"effects-by-class-{number}", f"{target}: against each unknown class", caption, draw)


def _draw_heat_map(
    outlier_classes: Sequence[str], color_limit: float, heading: str, columns: _Columns, figure: "Figure"
) -> None:
    """Draw the effects in AUROC points, on a color scale from -`color_limit` to `color_limit`."""
    row_count, column_count = len(outlier_classes), len(columns)
    figure.set_figheight(1.2 + 0.22 * row_count)
    axes = figure.subplots()
    points = np.full((row_count, column_count), np.nan)
    for column, (_, effects) in enumerate(columns):
        for effect in effects:
            row = outlier_classes.index(str(effect.outlier))
            points[row, column] = 100 * effect.effect
            text = f"{points[row, column]:+z.1f}" if column_count <= MAX_ANNOTATED_COLUMNS else ""
            is_dark = abs(points[row, column]) > 0.6 * color_limit
            _annotate_cell(axes, row, column, text, is_dark, is_significant=effect.verdict is not None)
    mesh = axes.pcolormesh(
        points, cmap="RdBu", vmin=-color_limit, vmax=color_limit, edgecolors="white", linewidth=0.5
    )
    labels = [truncate_label(label, 16) for label, _ in columns]
    label_style: dict[str, Any] = {}
    if column_count * max(map(len, labels)) > _MAX_HORIZONTAL_LABEL_LENGTH:
        label_style = {"rotation": 45, "ha": "left", "rotation_mode": "anchor"}
    axes.set_xticks(np.arange(column_count) + 0.5, labels, size=7.5, **label_style)
    axes.set_yticks(
        np.arange(row_count) + 0.5, [truncate_label(name, 20) for name in outlier_classes], size=7.5
    )
    axes.set(title=heading, ylabel="Outlier class", ylim=(row_count, 0))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    figure.colorbar(mesh, label="AUROC points", aspect=15)


def _annotate_cell(
    axes: "Axes", row: int, column: int, text: str, is_dark: bool, is_significant: bool
) -> None:
    if text or is_significant:
        axes.text(
            column + 0.5,
            row + 0.5,
            f"{text}*" if is_significant else text,
            ha="center",
            va="center",
            size=7.5,
            color="white" if is_dark else "black",
            weight="bold" if is_significant else "normal",
        )


def build_growth_plots(study: Exposure) -> Iterator[Plot]:
    """Yield the plot of AUROC by the number of outlier classes, if `study` has several such numbers."""
    levels = [level for level in study.levels if level.arm == "grown" and level.target]
    levels.sort(key=lambda level: level.size or 0)
    sizes = sorted({level.size or 0 for level in levels})
    if len(sizes) > 1:
        caption = (
            f"Trained with hsc, with the 95% interval. Every point has {study.samples:,} outlier images."
        )
        yield Plot("growth", "By the number of classes", caption, partial(_draw_growth, levels, sizes))


def _draw_growth(levels: Sequence[Level], sizes: Sequence[int], figure: "Figure") -> None:
    figure.set_figheight(3.2)
    axes = figure.subplots()
    for index, target in enumerate(dict.fromkeys(str(level.target) for level in levels)):
        color, marker = get_series_style(index)
        series = [level for level in levels if level.target == target]
        class_counts = [level.size or 0 for level in series]
        aurocs = [level.auroc for level in series]
        axes.plot(
            class_counts, aurocs, f"{marker}-", markersize=4, color=color, label=format_legend_label(target)
        )
        lows, highs = [level.low for level in series], [level.high for level in series]
        axes.fill_between(class_counts, lows, highs, color=color, alpha=0.15, linewidth=0)
    axes.set(xscale="log", xlabel="Outlier classes", ylabel="AUROC")
    axes.set_xticks(sizes, list(map(str, sizes)))
    axes.minorticks_off()
    axes.grid()
    figure.legend(loc="outside right upper", title="Target", alignment="left")
