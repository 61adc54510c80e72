"""The tables of methods against unknown data sets. Values are percentages, as in OpenOOD."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched

from openset_oracle.common.text import format_count
from openset_oracle.reporting.document import PARTIAL_MARK, Row, RowGroup, Table
from openset_oracle.reporting.labels import TIER_TITLES, format_group_title, get_tier_index
from openset_oracle.reporting.text_width import measure_width
from openset_oracle.scoring.statistics.totals import SetTotal, Summary

_GAP = "n/a"
_METRIC_TITLES = {"auroc": "AUROC", "fpr95_out": "FPR95"}
_FPR95_FOOTNOTE = (
    "FPR95 is OpenOOD's, with unknown as the positive class: the percentage of known rows that are flagged "
    "when 95% of the unknown rows are."
)
# The terminal's width, less that of the longest label that shares a line with its numbers.
_TERMINAL_CELLS_WIDTH = 56


def build_set_tables(summary: Summary, dataset: str) -> Iterator[Table]:
    """Yield a table for each objective and metric of the `dataset` in `summary`.

    The footnotes of each table state its protocol, since LaTeX has headings and notes only as comments.
    """
    totals, credit = [total for total in summary.set_totals if total.dataset == dataset], summary.credit
    objectives = dict.fromkeys(total.objective for total in totals)
    for objective in objectives:
        title_prefix = f"{objective}: " if len(objectives) > 1 else ""
        objective_totals = [total for total in totals if total.objective == objective]
        for metric in _METRIC_TITLES:
            metric_totals = [total for total in objective_totals if total.metric == metric]
            footnotes = [_describe_sample(metric_totals)]
            if metric == "auroc":
                footnotes += [
                    _describe_accuracy(total) for total in objective_totals if total.unknown is None
                ]
                if credit and any(total.published is not None for total in objective_totals):
                    footnotes.append(f"Published: {credit.removesuffix('.')}.")
            else:
                footnotes.append(_FPR95_FOOTNOTE)
            protocol = f"{summary.protocols.get((dataset, objective), '')} {_describe_rows(metric_totals)}"
            footnotes = [" ".join(footnotes), protocol.strip(), *_describe_gaps(metric_totals)]
            yield _build_table(metric_totals, title_prefix, list(filter(None, footnotes)))


def _build_table(totals: Sequence[SetTotal], title_prefix: str, footnotes: Sequence[str]) -> Table:
    headings = {
        (total.unknown, total.is_group): f"{total.unknown}{' mean' if total.is_group else ''}"
        for total in totals
    }
    rows: dict[tuple[str, str | None, str], dict[tuple[str | None, bool], SetTotal]] = {}
    for total in sorted(totals, key=lambda total: (get_tier_index(total.tier), total.tuned_on or "")):
        totals_by_set = rows.setdefault((total.tier, total.tuned_on, total.detector), {})
        totals_by_set[total.unknown, total.is_group] = total
    groups: dict[str, list[Row]] = {}
    for (tier, tuned_on, detector), totals_by_set in rows.items():
        group = groups.setdefault(format_group_title(TIER_TITLES[tier], tuned_on), [])
        row_totals = list(map(totals_by_set.get, headings))
        group.append(Row([detector, *map(_format_total, row_totals)]))
        published_cells = [
            _format_percentage(total.published, total.published_std) if total else "" for total in row_totals
        ]
        if any(published_cells):
            group.append(Row(["  published", *published_cells]))
    table_rows = [row for group in groups.values() for row in group]
    return Table(
        [f"{_METRIC_TITLES[totals[0].metric]} (%)", *headings.values()],
        [RowGroup(title_prefix + title, group) for title, group in groups.items()],
        max_terminal_columns=_count_terminal_columns(list(headings.values()), table_rows),
        omits_empty_rows=True,
        footnotes=footnotes,
        is_compact=True,
    )


def _count_terminal_columns(headings: Sequence[str], rows: Sequence[Row]) -> int:
    """Return the number of columns in each of the fewest equal parts that fit the terminal."""
    widths = [
        2 + max(map(measure_width, cells))
        for cells in zip(headings, *(row.cells[1:] for row in rows), strict=True)
    ]
    for part_count in range(1, len(widths)):
        column_count = math.ceil(len(widths) / part_count)
        if max(map(sum, batched(widths, column_count))) <= _TERMINAL_CELLS_WIDTH:
            return column_count
    return 1


def _format_percentage(mean: float | None, std: float | None) -> str:
    return " ± ".join(f"{100 * value:.1f}" for value in (mean, std) if value is not None)


def _format_total(total: SetTotal | None) -> str:
    if total is None or total.mean is None:
        return _GAP if total else ""
    cell = (PARTIAL_MARK if total.missing_sets else "") + _format_percentage(total.mean, total.std)
    return cell if total.is_complete else f"{cell} ({total.stores})"


def _describe_sample(totals: Sequence[SetTotal]) -> str:
    total = max(totals, key=lambda total: total.stores)
    if total.stores == 1:
        description = f"{total.objective}: one run."
    else:
        sample = format_count(total.stores, "seed" if total.draws == 1 else "run")
        description = f"{total.objective}: mean ± standard deviation over {sample}."
    if any(total.mean is not None and not total.is_complete for total in totals):
        description += " A mean that lacks some of the runs has its number of runs in parentheses."
    return description


def _describe_rows(totals: Sequence[SetTotal]) -> str:
    counts = dict.fromkeys(f"{total.unknown} {total.rows:,}" for total in totals if total.rows)
    return f"Test rows: known {totals[0].known_rows:,}; {'; '.join(counts)}." if counts else ""


def _describe_accuracy(total: SetTotal) -> str:
    published = _format_percentage(total.published, total.published_std)
    return f"Accuracy {_format_total(total)}" + (f", published {published}." if published else ".")


def _describe_gaps(totals: Sequence[SetTotal]) -> Iterator[str]:
    if any(total.mean is None for total in totals):
        partial_groups = {
            total.unknown: total.missing_sets
            for total in totals
            if total.missing_sets and total.mean is not None
        }
        text = f"{_GAP}: the set was not available."
        if partial_groups:
            gaps = "; ".join(f"{name} lacks {', '.join(members)}" for name, members in partial_groups.items())
            text += f" {PARTIAL_MARK} Not comparable with a mean of the whole group: {gaps}."
        yield text
