"""The public `exposure` function."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from openset_oracle.common.parameters import check_integer
from openset_oracle.common.progress import SILENT, NoteCallback, ProgressCallback, ProgressReporter
from openset_oracle.featurestore.classes import ClassSelection, format_class_list, parse_class_list
from openset_oracle.studies.execution.results import StudyResult
from openset_oracle.studies.execution.runner import Runner
from openset_oracle.studies.execution.scheduler import Scheduler, configure_runner
from openset_oracle.studies.execution.workspace import Workspace
from openset_oracle.studies.outlier_exposure.arms import (
    ArmCell,
    Trial,
    compute_sample_count,
    create_cells,
    generate_initial_trials,
)
from openset_oracle.studies.outlier_exposure.config import ExposureConfig, read_exposure_config
from openset_oracle.studies.outlier_exposure.design import resolve_design
from openset_oracle.studies.outlier_exposure.selection import select_outlier_classes
from openset_oracle.studies.outlier_exposure.statistics import Exposure
from openset_oracle.studies.outlier_exposure.summary import summarize_cells

_MAX_SEED_COUNT = 10_000


def exposure(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    outliers: str | None = None,
    targets: ClassSelection | None = None,
    known: Sequence[str] = (),
    objective: str | None = None,
    detector: str | None = None,
    seeds: int | None = None,
    outlier_samples: int | None = None,
    alone: bool | None = None,
    grow: bool | None = None,
    select: bool | None = None,
    by_class: bool = False,
    dataset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    data_dir: str | os.PathLike[str] | None = None,
    device: str | None = None,
    on: Runner | None = None,
    progress: ProgressCallback = SILENT.progress,
    note: NoteCallback = SILENT.note,
) -> StudyResult[ArmCell, Exposure]:
    """Train and score the arms that are not in `output` yet, and estimate each outlier class's effect.

    An argument that is given replaces the study file's key of that name. Tasks run in spawned processes, so
    a script must call this under `if __name__ == "__main__"`.

    Args:
        source: A data set, the path of a TOML file, or the name of a built-in study.
        output: The directory for the stores, the score files and the logs.
        outliers: The auxiliary outliers, as `DATASET[:A,B,...]`.
        targets: Classes that are each known in turn. By default, all that are not outlier classes.
        known: Targets of several known classes, each as "A,B,...".
        objective: "compact" (the default), "hsc" or "oe".
        detector: Scores the arms of that objective. By default, the objective's own detector.
        seeds: The number of runs of each arm; 5 by default.
        outlier_samples: The outlier image count of every arm. By default, that of the smallest arm.
        alone: Also train with each class alone.
        grow: Also train with growing subsets of the classes.
        select: Choose classes on the val split, and evaluate that choice on the test split.
        by_class: Make the rendered text list every effect against every unknown class.
        dataset: Replaces the study's data set.
        settings: Overrides settings of the recipe.
        dry_run: Plan the cells, but run, write and download nothing.
        data_dir: The directory of the built-in data sets.
        device: Where to train, as for `sweep`.
        on: `Local(...)`, the default, or `Slurm(...)`.
        progress: Called with a stage's name, its completed fraction and a detail.
        note: Called with each message for the user.

    Raises:
        InputError: If the study or an argument is invalid. A cell that fails is listed in `failures` instead.
    """
    overrides: dict[str, Any] = {
        "dataset": dataset,
        "outliers": outliers,
        "objective": objective,
        "detector": detector,
        "outlier_samples": outlier_samples,
        "alone": alone,
        "grow": grow,
        "select": select,
        "settings": dict(settings or {}),
    }
    if targets is not None:
        overrides["targets"] = format_class_list(parse_class_list(targets))
    if known_targets := [known] if isinstance(known, str) else list(known):
        overrides["known"] = known_targets
    if seeds is not None:
        overrides["seeds"] = list(range(check_integer("the number of seeds", seeds, 1, _MAX_SEED_COUNT)))
    config = read_exposure_config(
        source, {key: value for key, value in overrides.items() if value is not None}
    )

    reporter = ProgressReporter(progress, note)
    runner = configure_runner(on, device, note)
    workspace = Workspace(output, data_dir, reporter, dry_run)
    return _run_study(config, Scheduler(workspace, runner, reporter), by_class)


def _run_study(
    config: ExposureConfig, scheduler: Scheduler[ArmCell], by_class: bool
) -> StudyResult[ArmCell, Exposure]:
    design = resolve_design(config, scheduler.workspace)
    initial_trials = list(generate_initial_trials(config, design))
    sample_count = compute_sample_count(config, design, initial_trials)

    def run_trials(trials: list[Trial]) -> list[ArmCell]:
        cells = create_cells(config, design, trials, sample_count, scheduler.workspace)
        scheduler.run_cells(cells)
        return cells

    initial_cells = run_trials(initial_trials)
    selections = select_outlier_classes(config, design, initial_cells, run_trials) if config.select else []
    summary = summarize_cells(
        config,
        design,
        scheduler.cells,
        sample_count=sample_count,
        selections=selections,
        by_class=by_class,
        failure_diagnostics=scheduler.diagnose_failures(),
    )
    return scheduler.create_result(summary)
