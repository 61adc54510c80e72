"""The heat map of each method's AUROC on each unknown class."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from openset_oracle.reporting.document import Plot, Table
from openset_oracle.reporting.figures.ranking import rank_results
from openset_oracle.reporting.figures.style import MAX_ANNOTATED_COLUMNS, format_method_label, truncate_label
from openset_oracle.scoring.results import Analysis, ClassResult, Result
from openset_oracle.scoring.statistics.by_class import compute_class_results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_ROWS = 100
_MAX_ANNOTATED_ROWS = 40


def build_class_plot(analysis: Analysis, table: Table | None) -> Plot:
    """Return the heat map of `analysis`, whose values are in `table` if they were requested."""
    caption = (
        "AUROC of each unknown class against all known rows, hardest first, with the known class that is "
        "most often predicted for it."
    )
    group_names = {result.unknown for result in analysis.by_class if result.is_group}
    if len(analysis.unknown) + len(group_names) > _MAX_ROWS:
        caption += f" Only the first {_MAX_ROWS} are shown."
    return Plot("by-class", "By unknown class", caption, partial(_draw_heat_map, analysis), table)


def _arrange_rows(analysis: Analysis, results: Sequence[Result]) -> list[list[ClassResult]]:
    """Return the class groups and then the classes, each by ascending AUROC of the first of `results`."""
    cells_by_class: dict[tuple[str, bool], dict[tuple[str, str], ClassResult]] = {}
    for cell in analysis.by_class or compute_class_results(analysis, {}):
        cells_by_class.setdefault((cell.unknown, cell.is_group), {})[cell.store, cell.detector] = cell
    rows = [[cells[result.store, result.detector] for result in results] for cells in cells_by_class.values()]
    rows.sort(key=lambda row: (not row[0].is_group, row[0].auroc))
    return rows[:_MAX_ROWS]


def _format_class_label(result: ClassResult) -> str:
    if result.is_group:
        return f"mean of {truncate_label(result.unknown, 20)}"
    return " → ".join(truncate_label(name, 20) for name in (result.unknown, result.mistaken_for) if name)


def _draw_heat_map(analysis: Analysis, figure: "Figure") -> None:
    results = rank_results(analysis)
    rows = _arrange_rows(analysis, results)
    aurocs = np.array([[cell.auroc for cell in row] for row in rows])
    is_wide = len(results) > MAX_ANNOTATED_COLUMNS
    is_annotated = not is_wide and len(rows) <= _MAX_ANNOTATED_ROWS
    height = 2 + len(rows) * (0.22 if is_annotated else 0.14)
    figure.set_figheight(height)
    axes = figure.subplots()
    scale_start = np.clip(np.quantile(aurocs, 0.1), 0, 0.5)
    mesh = axes.pcolormesh(aurocs, cmap="viridis", vmin=scale_start, vmax=1)
    if is_annotated:
        for (row, column), auroc in np.ndenumerate(aurocs):
            color = "black" if auroc > 0.4 * scale_start + 0.6 else "white"
            axes.text(column + 0.5, row + 0.5, f"{auroc:.2f}", ha="center", va="center", size=7, color=color)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [_format_class_label(row[0]) for row in rows], size=7.5)
    axes.set_xticks(
        np.arange(len(results)) + 0.5,
        [format_method_label(result.detector, result.tier) for result in results],
        size=7.5,
        rotation=90 if is_wide else 45,
        ha="left",
        va="center",
        rotation_mode="anchor",
    )
    axes.tick_params(length=0, labeltop=True, labelbottom=False, pad=5)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    figure.colorbar(
        mesh, label="AUROC", location="bottom", shrink=0.5, aspect=30, pad=0.1 / height, fraction=0.3 / height
    )
