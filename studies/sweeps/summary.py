"""Aggregate the score files of a sweep's cells."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.scoring.statistics.set_totals import (
    SetResult,
    add_gaps_and_group_means,
    aggregate_set_results,
)
from openset_oracle.scoring.statistics.totals import RunRecord, Summary, aggregate_results
from openset_oracle.studies.execution.score_files import ScoreRecord, StoredDiagnostic, read_score_record
from openset_oracle.studies.study_files import describe_training_options, select_keys
from openset_oracle.studies.sweeps.config import ORACLE_REP_SUFFIX, Column, PublishedValues, SweepConfig
from openset_oracle.studies.sweeps.grid import SweepCell
from openset_oracle.studies.sweeps.unknown_sets import UnknownSets

_NOMINAL_TIERS = ("detectors", "adaptive", "oracles", "held-out", "accuracy")


def summarize_cells(
    config: SweepConfig, cells: Sequence[SweepCell], failure_diagnostics: Sequence[Diagnostic]
) -> Summary:
    """Aggregate those of `cells` that are done. `failure_diagnostics` are appended to the notes."""
    scored_cells = [(cell, read_score_record(cell.score_task.output_path)) for cell in cells if cell.is_done]
    runs = [
        RunRecord(
            cell.dataset,
            cell.objective,
            cell.draw,
            frozenset(record.known),
            cell.seed,
            record.accuracy,
            record.results,
            _arrange_set_results(config.unknown, cell, record),
        )
        for cell, record in scored_cells
    ]
    diagnostics = merge_diagnostics(
        (cell.objective, diagnostic) for cell, record in scored_cells for diagnostic in record.diagnostics
    )
    diagnostics += [*config.unknown.missing.values(), *_diagnose_tuning(config), *failure_diagnostics]
    return Summary(
        title=config.title,
        totals=aggregate_results(runs, _index_published_values(config.published)),
        notes=list(map(str, diagnostics)),
        provenance=_collect_provenance(config, [record for _, record in scored_cells]),
        set_totals=aggregate_set_results(runs, config.published),
        credit=config.credit if config.published else "",
        protocols={
            (cell.dataset, cell.objective): _describe_protocol(config, cell, scored_cells)
            for cell, _ in scored_cells
        },
        input_paths=[path for path in map(Path, config.datasets) if path.is_absolute()],
    )


def _describe_protocol(
    config: SweepConfig, cell: SweepCell, scored_cells: Sequence[tuple[SweepCell, ScoreRecord]]
) -> str:
    """Return what a reader needs to compare the column of `cell` with published values."""
    sentences = []
    if "pretrained" in next(column for column in config.columns if column.name == cell.objective).options:
        if len(config.seeds) > 1:
            sentences.append("The seeds share one pretrained encoder, and vary only randomized methods.")
    elif config.setting_overrides:
        assignments = ", ".join(f"{key}={value}" for key, value in config.setting_overrides.items())
        sentences.append(f"Changed from the study's recipe: {assignments}.")
    if config.unknown.val_indices:
        names = list(config.unknown.available_locations)
        val_names = [names[index] for index in config.unknown.val_indices]
        sentences.append(f"Val unknowns: only {', '.join(val_names)}.")
    elif config.tune and not config.is_tuned:
        sentences.append(str(_diagnose_tuning(config)[0]))
    row_count = fmean(
        record.train_row_count
        for other, record in scored_cells
        if (other.dataset, other.objective) == (cell.dataset, cell.objective)
    )
    return " ".join([*sentences, f"Train rows: {row_count:,.0f}."])


def _diagnose_tuning(config: SweepConfig) -> list[Diagnostic]:
    if config.is_tuned or not config.tune:
        return []
    template = "The key tune was not applied, since tuning requires {names:list}."
    return [Diagnostic("tuning-skipped", template, names=config.unknown.val_names)]


def _arrange_set_results(sets: UnknownSets, cell: SweepCell, record: ScoreRecord) -> list[SetResult]:
    """Return the results of `cell` under the study's names of the `sets`. A store has the file names."""
    names = dict(zip(record.unknown_sets, sets.available_locations, strict=True))
    results = [
        result | {"unknown": names.get(result["unknown"], cell.dataset)} for result in record.set_results
    ]
    return add_gaps_and_group_means(results, list(sets.locations), sets.groups)


def merge_diagnostics(column_diagnostics: Iterable[tuple[str, StoredDiagnostic]]) -> list[Diagnostic]:
    """Merge (column name, diagnostic) pairs into one diagnostic for each code and set of detectors.

    Each names its columns and has the first cell's message, whose counts and files the others may not share.
    """
    groups: dict[tuple[str, tuple[str, ...]], list[tuple[str, str]]] = {}
    for column_name, diagnostic in column_diagnostics:
        groups.setdefault((diagnostic.code, diagnostic.detectors), []).append(
            (column_name, diagnostic.message)
        )
    merged = []
    for (code, _), occurrences in groups.items():
        column_names = list(dict.fromkeys(column_name for column_name, _ in occurrences))
        messages = [message for _, message in occurrences]
        template = "{columns:list}: {message}"
        if len(set(messages)) > 1:
            template += " Other cells have similar notes."
        merged.append(Diagnostic(code, template, columns=column_names, message=messages[0]))
    return merged


def _index_published_values(published: PublishedValues) -> dict[tuple[str, str, str], list[float]]:
    """Return the values by column, tier and detector."""
    indexed_values = {}
    for (column_name, row_name, set_name), values in published.items():
        if set_name is None:
            tiers = ("representation",) if row_name.endswith(ORACLE_REP_SUFFIX) else _NOMINAL_TIERS
            for tier in tiers:
                indexed_values[column_name, tier, row_name.removesuffix(ORACLE_REP_SUFFIX)] = values
    return indexed_values


def _describe_column(column: Column) -> dict[str, Any]:
    if "pretrained" not in column.options:
        return describe_training_options(column.options)
    description = select_keys(
        column.options, "pretrained", "pretrained_image_size", "partition", "partition_seed", "group"
    )
    path = Path(description["pretrained"])
    return description | ({"pretrained": path.name} if path.is_absolute() else {})


def _collect_provenance(config: SweepConfig, records: Sequence[ScoreRecord]) -> dict[str, Any]:
    return {
        "known": config.known,
        **({"unknown": list(config.unknown.available_locations)} if config.unknown.locations else {}),
        **({"val_unknown": config.unknown.val_names} if config.unknown.val_names else {}),
        "seeds": config.seeds,
        "detectors": config.detectors,
        **{f"column {column.name}": _describe_column(column) for column in config.columns},
        "hardware": sorted({record.training_device for record in records}),
        "version": sorted({record.version for record in records}),
    }
