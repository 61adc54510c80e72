"""The document of a `Discovery`."""

import math
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from openset_oracle.common.text import format_count, format_list
from openset_oracle.reporting.document import (
    Block,
    Document,
    Gallery,
    GalleryItem,
    Notes,
    Paragraph,
    Row,
    RowGroup,
    Section,
    Supplement,
    Table,
)
from openset_oracle.reporting.text_width import measure_width, truncate_text
from openset_oracle.scoring.discoveries.result import Cluster, Discovery

_MAX_TABLE_CLUSTER_COUNT = 10
_MAX_ID_COLUMN_WIDTH = 36
_TOP_ROW_COUNT = 24
_MAX_TEXT_WIDTH = 300
# Of each cluster, in the text formats.
_PRINTED_TEXT_COUNT, _MAX_PRINTED_TEXT_WIDTH = 3, 76


def build_discovery_document(discovery: Discovery) -> Document:
    """Return the document that `oracle discover` prints for `discovery`."""
    return Document(
        title=f"What is new for {discovery.store}",
        build_sections=partial(_build_sections, discovery),
        build_csv_rows=discovery.rows,
        build_json=partial(_build_json, discovery),
        input_paths=discovery.input_paths,
        formats=("table", "json", "csv", "markdown"),
    )


def _build_sections(discovery: Discovery) -> list[Section]:
    sections = [
        Section("How much is new?", [Paragraph(_describe_fraction(discovery), "verdict")]),
        Section("Which rows?", [Paragraph(_describe_flags(discovery)), *_build_top_row_blocks(discovery)]),
        Section("What are they?", _build_cluster_blocks(discovery)),
        Section("Is it novelty, or drift?", [Paragraph(_describe_drift(discovery))]),
    ]
    return [*sections, Section("", [Notes(discovery.notes)])] if discovery.notes else sections


def _format_percent(fraction: float, round_down: bool = False) -> str:
    """Format `fraction` with two significant digits. A lower bound needs `round_down`."""
    digit_count = max(0, 1 - math.floor(math.log10(100 * fraction))) if fraction > 0 else 0
    scaled = 100 * fraction * 10**digit_count
    return f"{(math.floor(scaled + 1e-9) if round_down else round(scaled)) / 10**digit_count:g}%"


def _describe_fraction(discovery: Discovery) -> str:
    rows = format_count(len(discovery.ids), "row")
    if discovery.unknown_fraction is None or discovery.unknown_fraction_low is None:
        return f"No count is possible: the whole batch of {rows} differs from the known rows."
    if discovery.unknown_fraction_low > 0:
        estimate, bound = _format_percent(discovery.unknown_fraction), discovery.unknown_fraction_low
        text = f"About {estimate} of {rows}, and at least {_format_percent(bound, True)} with 95% confidence."
    elif discovery.flagged.any():
        text = f"Too few distinct ones of {rows} to count: the lower 95% bound is 0."
    else:
        text = f"There is no evidence of anything new in {rows}: the lower 95% bound is 0."
    return f"{text} Unknown rows that look exactly like known ones cannot be counted."


def _describe_flags(discovery: Discovery) -> str:
    if discovery.drift:
        return "None is flagged: the false discovery rate does not hold under drift."
    rate = f"at a false discovery rate of {100 * discovery.fdr:g}%"
    if flagged_count := int(discovery.flagged.sum()):
        text = f"{format_count(flagged_count, 'row')} {'is' if flagged_count == 1 else 'are'} flagged {rate}."
    else:
        text = f"None can be flagged {rate}."
        min_count = math.ceil(len(discovery.ids) * discovery.min_p_value / discovery.fdr - 1e-9)
        if min_count > len(discovery.ids):
            return f"{text} The known val rows are too few for that rate."
        if not discovery.top_rows and min_count > 1:
            text += f" That takes at least {min_count:,} rows that stand out."
    top_rows = [top for top in discovery.top_rows if top.rows > flagged_count]
    if not top_rows:
        return text
    precisions = ", ".join(f"{top.precision:.0%} of the top {top.rows:,}" for top in top_rows)
    return f"{text} Estimated to be new: {precisions}."


def _create_item(discovery: Discovery, row_id: Any, label: str) -> GalleryItem:
    return GalleryItem(Path(row_id) if discovery.has_image_paths else str(row_id), label)


def _build_top_row_blocks(discovery: Discovery) -> list[Block]:
    indices, texts = discovery.ranking[:_TOP_ROW_COUNT], discovery.texts
    rows = [
        Row(
            [
                str(discovery.ids[i]) if texts is None else truncate_text(str(texts[i]), _MAX_TEXT_WIDTH),
                str(discovery.nearest[i]),
                *map("{:.4f}".format, (discovery.p_values[i], discovery.q_values[i])),
            ]
        )
        for i in indices
    ]
    headings = ["id" if texts is None else "text", "nearest known", "p-value", "q-value"]
    table = Table(headings, [RowGroup("", rows)], (0, 1), is_collapsed=texts is None)
    blocks: list[Block] = [Supplement([table])]
    if discovery.provenance is not None:
        items = [_create_item(discovery, discovery.ids[i], str(discovery.nearest[i])) for i in indices]
        caption = "Each has its nearest known class."
        blocks.insert(0, Gallery("The highest-ranked rows", caption, [("", items)], discovery.provenance))
    return blocks


def _format_ids(cluster: Cluster, discovery: Discovery) -> str:
    """Return as many of the typical ids of `cluster` as fit in the column, and at least one."""
    ids = [
        str(Path(*Path(id_).parts[-2:]) if discovery.has_image_paths else id_) for id_ in cluster.typical_ids
    ]
    while len(ids) > 1 and measure_width(", ".join(ids)) > _MAX_ID_COLUMN_WIDTH:
        ids.pop()
    return ", ".join(ids)


def _build_cluster_table(discovery: Discovery, clusters: list[Cluster]) -> Table:
    rows = []
    for cluster in clusters:
        numbers = [str(cluster.cluster), f"{cluster.size:,}", f"{cluster.flagged:,}"]
        rows.append(Row([*numbers, cluster.nearest_class, _format_ids(cluster, discovery)]))
    return Table(["#", "rows", "flagged", "nearest known", "most typical"], [RowGroup("", rows)], (3, 4))


def _format_cluster_title(cluster: Cluster) -> str:
    return f"#{cluster.cluster}: {format_count(cluster.size, 'row')}, nearest to {cluster.nearest_class}"


def _build_text_table(clusters: list[Cluster], text_count: int | None, max_width: int) -> Table:
    groups = [
        RowGroup(
            f"{_format_cluster_title(cluster)}, {cluster.flagged:,} flagged",
            [Row([truncate_text(text, max_width)]) for text in (cluster.typical_texts or [])[:text_count]],
        )
        for cluster in clusters
    ]
    return Table(["The most typical texts"], groups)


def _build_cluster_blocks(discovery: Discovery) -> list[Block]:
    if not (clusters := discovery.clusters):
        return [Paragraph("No rows stand out clearly enough to cluster.")]
    row_count = sum(cluster.size for cluster in clusters)
    rows = f"{row_count:,} flagged" if row_count == discovery.flagged.sum() else f"top {row_count:,}"
    text = f"The {rows} rows form {format_count(len(clusters), 'cluster')}."
    if len(clusters) == 1:
        text = f"The {rows} rows do not divide into clusters." if row_count > 1 else "One row stands out."
    if len(clusters) > _MAX_TABLE_CLUSTER_COUNT:
        text += f" The largest {_MAX_TABLE_CLUSTER_COUNT}:"
    if discovery.texts is not None:
        largest_clusters = clusters[:_MAX_TABLE_CLUSTER_COUNT]
        full_table = _build_text_table(clusters, None, _MAX_TEXT_WIDTH)
        return [
            Paragraph(text),
            _build_text_table(largest_clusters, _PRINTED_TEXT_COUNT, _MAX_PRINTED_TEXT_WIDTH),
            Supplement([Paragraph("Every cluster, with more of its texts:"), full_table]),
        ]
    blocks: list[Block] = [
        Paragraph(text),
        _build_cluster_table(discovery, clusters[:_MAX_TABLE_CLUSTER_COUNT]),
    ]
    if other_clusters := clusters[_MAX_TABLE_CLUSTER_COUNT:]:
        blocks.append(Supplement([Paragraph("The others:"), _build_cluster_table(discovery, other_clusters)]))
    if discovery.provenance is None:
        return blocks
    groups = [
        (
            _format_cluster_title(cluster),
            [_create_item(discovery, row_id, "") for row_id in cluster.typical_ids],
        )
        for cluster in clusters
    ]
    caption = "The rows that are nearest to the center of each cluster."
    return [*blocks, Gallery("The most typical rows", caption, groups, discovery.provenance)]


def _describe_drift(discovery: Discovery) -> str:
    if discovery.drift:
        return (
            "Drift, most likely: the rows that resemble the known classes have moved too, as with noise, "
            "another camera or other preprocessing. A batch of almost only new classes can look the same. "
            "Add known val rows from the batch's source to the store."
        )
    is_novel = bool(discovery.unknown_fraction_low) or discovery.flagged.any()
    novelty = "Novelty: there is no sign that all the rows have shifted, though a faint shift gives none."
    text = novelty if is_novel else "Neither was found."
    if discovery.known_proportions is None:
        return text
    classes = [
        f"{name} {fraction:.0%}" for name, fraction in discovery.known_proportions.items() if fraction >= 0.01
    ]
    change = (
        f"The known classes' proportions differ from the val rows' ({format_list(classes, 3)}), which is "
        "corrected for and not counted as new."
    )
    return f"{text} {change}" if is_novel else change


def _build_json(discovery: Discovery) -> dict[str, Any]:
    return {
        "store": discovery.store,
        "rows": len(discovery.ids),
        "unknown_fraction": discovery.unknown_fraction,
        "unknown_fraction_low": discovery.unknown_fraction_low,
        "fdr": discovery.fdr,
        "flagged": int(discovery.flagged.sum()),
        "top_rows": list(map(asdict, discovery.top_rows)),
        "clusters": list(map(asdict, discovery.clusters)),
        "drift": discovery.drift,
        "known_proportions": discovery.known_proportions,
        "calibration_rows": discovery.calibration_rows,
        "min_p_value": discovery.min_p_value,
        "notes": discovery.notes,
        "predictions": discovery.rows(),
    }
