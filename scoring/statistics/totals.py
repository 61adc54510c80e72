"""Aggregate runs: means and intervals over class draws, and paired differences between objectives."""

import math
import statistics
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any, Literal, NamedTuple

type SamplingUnit = Literal["draws", "seeds", "test rows"]
# The published mean and, optionally, its margin, by objective, tier and detector.
type PublishedValues = Mapping[tuple[str, str, str], Sequence[float]]

_SECONDARY_METRICS = ("aupr_in", "aupr_out", "fpr95_in", "fpr95_out", "oscr")


class RowKey(NamedTuple):
    """Identifies a row of a table of totals."""

    tier: str
    detector: str


ACCURACY_ROW = RowKey("accuracy", "accuracy")


class RunRecord(NamedTuple):
    """One scored store, and its position in the grid. `results` are the records of `--format json`."""

    dataset: str
    objective: str
    draw: Hashable
    known: frozenset[str]
    seed: Hashable
    accuracy: float | None
    results: Sequence[Mapping[str, Any]]
    set_results: Sequence[Mapping[str, Any]] = ()  # As `compute_set_results` returns them.


@dataclass(frozen=True)
class Total:
    """A method's mean AUROC for one objective or, with a `baseline`, its mean paired difference from that."""

    dataset: str
    objective: str
    baseline: str | None
    tier: str
    detector: str
    mean: float
    low: float | None
    high: float | None
    over: SamplingUnit | None  # What the confidence interval is computed over.
    draws: int
    stores: int
    is_complete: bool = True  # Whether it includes every draw and seed that any objective has.
    published: float | None = None
    published_margin: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    tuned_on: str | None = None  # The rows that chose the method's settings.
    choices: tuple[str, ...] = ()  # What they chose in each run.

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON and CSV record."""
        return {
            "dataset": self.dataset,
            "objective": self.objective,
            "baseline": self.baseline,
            "tier": self.tier,
            "detector": self.detector,
            "mean": self.mean,
            "low": self.low,
            "high": self.high,
            "over": self.over,
            "draws": self.draws,
            "stores": self.stores,
            "is_complete": self.is_complete,
            "published": self.published,
            "published_margin": self.published_margin,
            **self.metrics,
            **({"tuned_on": self.tuned_on, "choices": "; ".join(self.choices)} if self.tuned_on else {}),
        }


@dataclass(frozen=True, kw_only=True)
class SetTotal:
    """A method's `metric` on one unknown data set or group, over the stores of one objective."""

    dataset: str
    objective: str
    tier: str
    detector: str
    tuned_on: str | None
    unknown: str | None  # None for the accuracy.
    is_group: bool
    missing_sets: tuple[str, ...]  # The set itself, or the members of the group, that were not available.
    rows: int | None  # A run's mean number of test rows of the set. None for a group.
    known_rows: int | None
    metric: str
    mean: float | None
    std: float | None  # The sample standard deviation.
    draws: int
    stores: int
    is_complete: bool  # Whether it includes every draw and seed that any objective has.
    published: float | None
    published_std: float | None

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON record."""
        return {
            "dataset": self.dataset,
            "objective": self.objective,
            "tier": self.tier,
            "detector": self.detector,
            "tuned_on": self.tuned_on,
            "unknown": self.unknown,
            "is_group": self.is_group,
            "missing_sets": list(self.missing_sets),
            "rows": self.rows,
            "known_rows": self.known_rows,
            "metric": self.metric,
            "mean": self.mean,
            "std": self.std,
            "draws": self.draws,
            "stores": self.stores,
            "is_complete": self.is_complete,
            "published": self.published,
            "published_std": self.published_std,
        }


@dataclass(frozen=True)
class Summary:
    """The totals of a sweep, or of the stores of a report.

    `credit` is the source of the published values. `protocols` describe the runs of `set_totals`, by data set
    and objective. `input_paths` are the stores or the data sets that a column, a heading or a note may name.
    """

    title: str
    totals: list[Total]
    notes: list[str] = field(default_factory=list)
    provenance: Mapping[str, Any] = field(default_factory=dict)
    set_totals: list[SetTotal] = field(default_factory=list)
    credit: str = ""
    protocols: Mapping[tuple[str, str], str] = field(default_factory=dict)
    input_paths: Sequence[Path] = field(default=(), compare=False)

    def as_rows(self) -> list[dict[str, Any]]:
        """Return what `--format csv` prints."""
        set_rows = [
            total.as_dict() | {"missing_sets": ", ".join(total.missing_sets)} for total in self.set_totals
        ]
        return [*(total.as_dict() for total in self.totals), *set_rows]

    def as_dict(self) -> dict[str, Any]:
        """Return what `--format json` prints."""
        return {
            "title": self.title,
            "settings": dict(self.provenance),
            "results": [total.as_dict() for total in self.totals if total.baseline is None],
            "differences": [total.as_dict() for total in self.totals if total.baseline is not None],
            **({"unknown_sets": [total.as_dict() for total in self.set_totals]} if self.set_totals else {}),
            **({"credit": self.credit} if self.credit else {}),
            "notes": self.notes,
        }


class _Column(NamedTuple):
    """The runs of one objective that have a given row, and each run's record of that row."""

    runs: list[RunRecord]
    results: list[Mapping[str, Any]]


def aggregate_results(records: Sequence[RunRecord], published: PublishedValues | None = None) -> list[Total]:
    """For each data set and row, return each objective's mean and then each pair's mean difference.

    Args:
        records: The runs. A difference uses the draws and seeds that both objectives have.
        published: Values to show beside the means.
    """
    totals = []
    for dataset in dict.fromkeys(record.dataset for record in records):
        runs = [record for record in records if record.dataset == dataset]
        expected_store_count = count_stores(runs)
        for row, columns in _arrange_columns(runs).items():
            means = [_compute_mean_total(row, column, published or {}) for column in columns.values()]
            results = [result for column in columns.values() for result in column.results]
            tuned_on = next(filter(None, (result.get("tuned_on") for result in results)), None)
            for total in [*means, *_compute_difference_totals(row, columns)]:
                is_complete = total.stores == expected_store_count
                choices = filter(None, (result.get("choice") for result in columns[total.objective].results))
                totals.append(replace(total, is_complete=is_complete, tuned_on=tuned_on, choices=(*choices,)))
    return totals


def count_stores(runs: Sequence[RunRecord]) -> int:
    """Return the number of distinct pairs of known classes and seed among `runs`."""
    return len({(run.known, run.seed) for run in runs})


def _arrange_columns(runs: Sequence[RunRecord]) -> dict[RowKey, dict[str, _Column]]:
    """Return the non-empty columns of each row by objective, in the objectives' order of first appearance."""
    table: dict[RowKey, dict[str, _Column]] = {}
    for run in runs:
        results = {RowKey(result["tier"], result["detector"]): result for result in run.results}
        if run.accuracy is not None:
            results[ACCURACY_ROW] = {"auroc": run.accuracy}
        for row, result in results.items():
            column = table.setdefault(row, {}).setdefault(run.objective, _Column([], []))
            column.runs.append(run)
            column.results.append(result)
    objectives = dict.fromkeys(run.objective for run in runs)
    return {
        row: {objective: columns[objective] for objective in objectives if objective in columns}
        for row, columns in table.items()
    }


def _compute_group_means(keys: Iterable[Hashable], values: Iterable[float]) -> list[float]:
    groups: dict[Hashable, list[float]] = {}
    for key, value in zip(keys, values, strict=True):
        groups.setdefault(key, []).append(value)
    return list(map(statistics.fmean, groups.values()))


def _compute_mean_over_draws(runs: Sequence[RunRecord], values: Sequence[float]) -> float:
    return statistics.fmean(_compute_group_means((run.draw for run in runs), values))


def _estimate_total(
    row: RowKey, runs: Sequence[RunRecord], values: Sequence[float], min_value: float
) -> Total:
    """Return the mean of `values` with a t interval over the draws or, for a single draw, over its seeds.

    The seeds of each draw are averaged first. Two draws of the same classes both count in the mean, as they
    do in published means, but count once in the interval. The interval is clipped to [`min_value`, 1].
    """
    draw_means = _compute_group_means((run.known for run in runs), values)
    total = Total(
        dataset=runs[0].dataset,
        objective=runs[0].objective,
        baseline=None,
        tier=row.tier,
        detector=row.detector,
        mean=_compute_mean_over_draws(runs, values),
        low=None,
        high=None,
        over=None,
        draws=len(draw_means),
        stores=count_stores(runs),
    )
    unit: SamplingUnit = "draws" if len(draw_means) > 1 else "seeds"
    samples = draw_means if unit == "draws" else _compute_group_means((run.seed for run in runs), values)
    if len(samples) < 2:
        return total
    # SciPy is slow to import.
    from scipy.special import stdtrit

    margin = float(stdtrit(len(samples) - 1, 0.975)) * statistics.stdev(samples) / math.sqrt(len(samples))
    return replace(
        total, low=max(total.mean - margin, min_value), high=min(total.mean + margin, 1.0), over=unit
    )


def _compute_mean_total(row: RowKey, column: _Column, published: PublishedValues) -> Total:
    runs, results = column
    total = _estimate_total(row, runs, [result["auroc"] for result in results], min_value=0.0)
    if total.over is None and results[0].get("auroc_low") is not None:
        total = replace(total, low=results[0]["auroc_low"], high=results[0]["auroc_high"], over="test rows")
    metrics = {}
    for name in _SECONDARY_METRICS:
        values: list[Any] = [result.get(name) for result in results]
        metrics[name] = None if None in values else _compute_mean_over_draws(runs, values)
    published_values = published.get((total.objective, row.tier, row.detector), ())
    return replace(
        total,
        published=published_values[0] if published_values else None,
        published_margin=published_values[1] if len(published_values) > 1 else None,
        metrics=metrics,
    )


def _compute_difference_totals(row: RowKey, columns: Mapping[str, _Column]) -> Iterator[Total]:
    for baseline, objective in combinations(columns, 2):
        baseline_aurocs = {
            (run.known, run.seed): result["auroc"] for run, result in zip(*columns[baseline], strict=True)
        }
        paired_runs, differences = [], []
        for run, result in zip(*columns[objective], strict=True):
            if (run.known, run.seed) in baseline_aurocs:
                paired_runs.append(run)
                differences.append(result["auroc"] - baseline_aurocs[run.known, run.seed])
        if paired_runs:
            yield replace(_estimate_total(row, paired_runs, differences, min_value=-1.0), baseline=baseline)
