"""The document of a `Summary`. As in the oracle paper, a row is a method and a column is an objective."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

from openset_oracle.common.text import format_count
from openset_oracle.reporting.builders.set_totals import build_set_tables
from openset_oracle.reporting.document import (
    Block,
    Document,
    Notes,
    Paragraph,
    Provenance,
    Row,
    RowGroup,
    Section,
    Supplement,
    Table,
    number_plots,
)
from openset_oracle.reporting.figures.totals import build_total_plot
from openset_oracle.reporting.labels import TIER_TITLES, format_dataset_heading, format_group_title
from openset_oracle.scoring.statistics.totals import ACCURACY_ROW, Summary, Total

_GROUP_TITLES = TIER_TITLES | {ACCURACY_ROW.tier: "Known classes"}
_INTERVAL_DESCRIPTIONS = {
    "draws": "a t interval over the draws",
    "seeds": "a t interval over the seeds",
    "test rows": "a bootstrap of one store's test rows",
}
_MAX_TERMINAL_OBJECTIVES = 3


def build_summary_document(summary: Summary) -> Document:
    """Return the document that `oracle sweep` and `oracle score --totals` print for `summary`."""
    return Document(
        title=summary.title,
        build_sections=partial(_build_sections, summary),
        build_csv_rows=summary.as_rows,
        build_json=summary.as_dict,
        input_paths=summary.input_paths,
    )


def _build_sections(summary: Summary) -> Iterator[Section]:
    yield from build_total_sections(summary)
    yield Section("", [Notes(summary.notes), Provenance(summary.provenance)])


def build_total_sections(summary: Summary) -> Sequence[Section]:
    """Return a section for each data set of `summary`."""
    sections = []
    for dataset in dict.fromkeys(total.dataset for total in summary.totals):
        set_tables = list(build_set_tables(summary, dataset))
        blocks = _build_blocks(
            [total for total in summary.totals if total.dataset == dataset], set_tables, summary.credit
        )
        sections.append(
            Section(format_dataset_heading(summary.title, dataset), list(blocks), is_overview=True)
        )
    return number_plots(sections)


def _build_blocks(totals: Sequence[Total], set_tables: Sequence[Table], credit: str) -> Iterator[Block]:
    """Yield the means of one data set, and their differences from the first objective.

    Where there are `set_tables`, only the HTML report has the means over all the unknown rows.
    """
    objectives = _list_objectives(totals)
    means = [total for total in totals if total.baseline is None]
    caption = _format_mean_caption(means)
    if credit and not set_tables and any(total.published is not None for total in means):
        caption += f" Published: {credit.removesuffix('.')}."
    if set_tables:
        yield from set_tables
        # The published accuracy has a standard deviation, which this table would show as an interval.
        means = [total for total in means if total.tier != ACCURACY_ROW.tier]
        yield Supplement(
            [Paragraph(f"All unknown sets together. {caption}"), _build_table(means, objectives)]
        )
    else:
        yield Paragraph(caption)
        yield _build_table(means, objectives)
    if differences := [total for total in totals if total.baseline == objectives[0]]:
        intervals = _describe_intervals(differences) or "no interval: there is only one pair"
        scope = " in AUROC on all unknown sets together" if set_tables else ""
        yield Paragraph(f"Difference from {objectives[0]}{scope}, paired by draw and seed, with {intervals}.")
        yield _build_table(differences, objectives)
    yield build_total_plot(means, objectives)


def _list_objectives(totals: Sequence[Total]) -> list[str]:
    """Recover the order in which the objectives were given: each is the baseline of all later ones."""
    successors = {
        objective: {total.objective for total in totals if total.baseline == objective}
        for objective in dict.fromkeys(total.objective for total in totals)
    }
    return sorted(successors, key=lambda objective: -len(successors[objective]))


def _describe_intervals(totals: Sequence[Total]) -> str:
    return ", or ".join(dict.fromkeys(_INTERVAL_DESCRIPTIONS[total.over] for total in totals if total.over))


def _format_mean_caption(means: Sequence[Total]) -> str:
    caption = "Mean AUROC"
    if complete_total := next((total for total in means if total.is_complete), None):
        draws = format_count(complete_total.draws, "class draw")
        caption += f", pooled over {draws} with {format_count(complete_total.stores, 'store')} per column"
    caption += "."
    if intervals := _describe_intervals(means):
        caption += f" ± is the half-width of the 95% interval: {intervals}."
    if not all(map(_is_symmetric, means)):
        caption += " An asymmetric interval has its bounds in brackets."
    if not all(total.is_complete for total in means):
        caption += (
            " A mean that lacks some draws or seeds has its number of draws in parentheses. Such means are "
            "not comparable."
        )
    return caption


def _build_table(totals: Sequence[Total], objectives: Sequence[str]) -> Table:
    present_objectives = {total.objective for total in totals}
    columns = [objective for objective in objectives if objective in present_objectives]
    tunings = sorted({None, *(total.tuned_on for total in totals)}, key=lambda tuned_on: tuned_on or "")
    groups = []
    for (tier, title), tuned_on in product(_GROUP_TITLES.items(), tunings):
        totals_by_key = {
            (total.detector, total.objective): total
            for total in totals
            if (total.tier, total.tuned_on) == (tier, tuned_on)
        }
        rows = []
        for detector in dict.fromkeys(detector for detector, _ in totals_by_key):
            row_totals = [totals_by_key.get((detector, objective)) for objective in columns]
            rows.append(Row([detector, *map(_format_mean, row_totals)]))
            published_cells = list(map(_format_published, row_totals))
            if any(published_cells):
                rows.append(Row(["  published", *published_cells]))
        if rows:
            groups.append(RowGroup(format_group_title(title, tuned_on), rows))
    # A cell with both bounds is wider.
    max_column_count = _MAX_TERMINAL_OBJECTIVES - (0 if all(map(_is_symmetric, totals)) else 1)
    return Table(["Method", *columns], groups, max_terminal_columns=max_column_count, omits_empty_rows=True)


def _is_symmetric(total: Total) -> bool:
    """Return whether the interval, if there is one, is centered on the mean to the printed precision."""
    return total.low is None or total.high is None or abs((total.low + total.high) / 2 - total.mean) < 0.0005


def _format_mean(total: Total | None) -> str:
    if total is None:
        return ""
    cell = f"{total.mean:.3f}" if total.baseline is None else f"{total.mean:+z.3f}"
    if total.low is not None and total.high is not None:
        if _is_symmetric(total):
            cell += f" ± {(total.high - total.low) / 2:.3f}"
        else:
            cell += f" [{total.low:z.3f}, {total.high:z.3f}]"
    return cell if total.is_complete else f"{cell} ({total.draws})"


def _format_published(total: Total | None) -> str:
    if total is None or total.published is None:
        return ""
    if total.published_margin is None:
        return f"{total.published:g}"
    return f"{total.published:.3f} ± {total.published_margin:.3f}"
