"""The table and the plot of the best detector and the best oracle of each layer."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from openset_oracle.reporting.document import Plot, Row, RowGroup, Table
from openset_oracle.reporting.figures.style import TIER_COLORS, truncate_label
from openset_oracle.scoring.results import FINAL_LAYER, Analysis, Result
from openset_oracle.scoring.statistics.headroom import find_best_result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LABELS_BY_TIER = {"detectors": "best detector", "oracles": "best oracle"}

type BestResults = dict[str, dict[str, Result | None]]  # By layer and tier.


def build_layer_blocks(analysis: Analysis) -> list[Table | Plot]:
    """Return the blocks of the layers of `analysis`, from the input to the latents."""
    results_by_layer: dict[str, list[Result]] = {}
    for result in analysis.layer_results:
        results_by_layer.setdefault(str(result.layer), []).append(result)
    names = {result.detector for result in analysis.layer_results}
    # The latents also have a head, and so further methods. A layer is compared by those that all have.
    results_by_layer[FINAL_LAYER] = [result for result in analysis.results if result.detector in names]
    best_results = {
        layer: {tier: find_best_result(results, tier) for tier in _LABELS_BY_TIER}
        for layer, results in results_by_layer.items()
    }
    rows = []
    for layer, results_by_tier in best_results.items():
        cells = [
            (best.detector, f"{best.auroc:.4f}") if best else ("", "") for best in results_by_tier.values()
        ]
        rows.append(Row([layer, *cells[0], *cells[1]]))
    table = Table(
        ["Layer", "best detector", "AUROC", "best oracle", "AUROC"], [RowGroup("", rows)], (0, 1, 3)
    )
    caption = (
        "AUROC by depth, of the methods that are best on the test rows. A band is their 95% interval. Where "
        "the oracle falls clearly, the layer's pooled output has lost what marks the unknown classes."
    )
    return [table, Plot("layers", "By layer", caption, partial(_draw_layers, best_results), table)]


def _draw_layers(best_results: BestResults, figure: "Figure") -> None:
    figure.set_figheight(3.4)
    axes = figure.subplots()
    for tier, label in _LABELS_BY_TIER.items():
        points = [
            (depth, best.auroc, best.auroc_low, best.auroc_high)
            for depth, results_by_tier in enumerate(best_results.values())
            if (best := results_by_tier[tier])
        ]
        if points:
            depths, aurocs, lows, highs = np.array(points, float).T  # Missing bounds become NaN, a gap.
            axes.plot(depths, aurocs, "o-", color=TIER_COLORS[tier], label=label)
            axes.fill_between(depths, lows, highs, color=TIER_COLORS[tier], alpha=0.15, linewidth=0)
    labels = [truncate_label(layer, 24) for layer in best_results]
    axes.set_xticks(
        range(len(labels)), labels, rotation=40, horizontalalignment="right", rotation_mode="anchor"
    )
    axes.set(ylabel="AUROC")
    axes.grid()
    figure.legend(loc="outside upper center", ncols=2)
