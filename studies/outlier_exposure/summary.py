"""Aggregate the score files of an exposure study's cells."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.studies.execution.score_files import read_row_arrays, read_score_record
from openset_oracle.studies.execution.tasks import ScoredSplit
from openset_oracle.studies.outlier_exposure.arms import ArmCell
from openset_oracle.studies.outlier_exposure.config import ExposureConfig
from openset_oracle.studies.outlier_exposure.design import StudyDesign
from openset_oracle.studies.outlier_exposure.estimators import ScoredRows
from openset_oracle.studies.outlier_exposure.statistics import (
    Exposure,
    Level,
    Runs,
    Selection,
    estimate_effects,
    estimate_levels,
)
from openset_oracle.studies.study_files import describe_training_options


def load_runs(cells: Sequence[ArmCell], split: ScoredSplit) -> Runs:
    """Return the per-row scores of those `cells` of `split` that are done."""
    runs: Runs = {}
    shared_arrays: dict[str, list[np.ndarray]] = {}  # All runs of a target have the same rows.
    for cell in cells:
        if cell.split != split or not cell.is_done:
            continue
        target, seed, arm, _ = cell.trial
        path = cell.score_task.output_path
        if target not in shared_arrays:
            shared_arrays[target] = read_row_arrays(path, "labels", "is_unknown", "units")
        (scores,) = read_row_arrays(path, "scores")
        runs.setdefault(target, {}).setdefault(arm, {})[seed] = ScoredRows(scores, *shared_arrays[target])
    return runs


def summarize_cells(
    config: ExposureConfig,
    design: StudyDesign,
    cells: Sequence[ArmCell],
    *,
    sample_count: int,
    selections: list[Selection],
    by_class: bool,
    failure_diagnostics: Sequence[Diagnostic],
) -> Exposure:
    """Compare the arms on the test rows of those `cells` that are done.

    Args:
        config: The study.
        design: Its targets and outlier classes.
        cells: All its cells.
        sample_count: The number of outlier images in each initial arm.
        selections: The result of `select_outlier_classes`.
        by_class: Whether the text lists every effect against every unknown class.
        failure_diagnostics: Appended to the notes.
    """
    runs = load_runs(cells, "test")
    levels = estimate_levels(runs, config.published)
    diagnostics = [
        *diagnose_ineffective_training(levels),
        *_diagnose_design(config, design, sample_count, selections),
        *failure_diagnostics,
    ]
    return Exposure(
        title=config.title,
        objective=config.training_options["objective"],
        detector=design.detector,
        classes=design.outlier_classes,
        samples=sample_count,
        levels=levels,
        effects=estimate_effects(runs),
        selections=selections,
        by_class=by_class,
        notes=[str(diagnostic) for diagnostic in diagnostics],
        provenance=_collect_provenance(config, cells),
    )


def diagnose_ineffective_training(levels: Sequence[Level]) -> Iterator[Diagnostic]:
    """Yield a diagnostic if, in `levels`, some target's `all` arm is no better than its `untrained` arm."""
    aurocs = {
        (level.target, level.arm): level.auroc for level in levels if level.target and not level.against
    }
    targets = [
        target
        for (target, arm), auroc in aurocs.items()
        if arm == "all" and auroc <= aurocs.get((target, "untrained"), 0)
    ]
    if targets:
        yield Diagnostic(
            "training-ineffective",
            "For {targets:list}, the trained encoder is no better than the untrained one, so the effects are "
            "uninformative. Raise --epochs.",
            targets=targets,
        )


def _diagnose_design(
    config: ExposureConfig, design: StudyDesign, sample_count: int, selections: list[Selection]
) -> Iterator[Diagnostic]:
    if design.excluded_classes:
        yield Diagnostic(
            "outlier-classes-excluded",
            "Excluded from every arm's unknown classes, because they are outlier classes: {classes:list}.",
            classes=design.excluded_classes,
        )
    if sample_count < config.training_options.get("outlier_samples", 0):
        yield Diagnostic(
            "samples-limited-by-arm",
            "The smallest arm has only {sample_count:count:outlier}, so every arm is limited to that many.",
            sample_count=sample_count,
        )
    elif sample_count == design.class_sizes[design.smallest_class] < max(design.class_sizes.values()):
        yield Diagnostic(
            "samples-limited-by-class",
            "Every arm is limited to the outlier count of {class_name}, the smallest class.",
            class_name=design.smallest_class,
        )
    if config.select and not selections:
        yield Diagnostic(
            "selection-pending", "--select trains further encoders once every other arm is done."
        )


def _collect_provenance(config: ExposureConfig, cells: Sequence[ArmCell]) -> dict[str, Any]:
    options = describe_training_options(config.training_options)
    del options["all_classes"]
    devices = {
        read_score_record(cell.score_task.output_path).training_device for cell in cells if cell.is_done
    }
    return options | {"seeds": config.seeds, "hardware": sorted(devices)}
