"""The public `sweep` function."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.progress import SILENT, NoteCallback, ProgressCallback, ProgressReporter
from openset_oracle.common.text import format_list
from openset_oracle.scoring.statistics.totals import Summary
from openset_oracle.studies.execution.results import StudyResult
from openset_oracle.studies.execution.runner import Runner
from openset_oracle.studies.execution.scheduler import Scheduler, configure_runner
from openset_oracle.studies.execution.workspace import Workspace
from openset_oracle.studies.sweeps.config import apply_overrides, read_sweep_config
from openset_oracle.studies.sweeps.grid import SweepCell, create_cells
from openset_oracle.studies.sweeps.summary import summarize_cells
from openset_oracle.studies.sweeps.unknown_sets import find_missing_sets


def sweep(
    study: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    dry_run: bool = False,
    datasets: Sequence[str] = (),
    detectors: Sequence[str] = (),
    draws: int | None = None,
    seeds: Sequence[int] = (),
    sources: Mapping[str, str | os.PathLike[str]] | None = None,
    settings: Mapping[str, Any] | None = None,
    allow_code: bool = False,
    data_dir: str | os.PathLike[str] | None = None,
    device: str | None = None,
    on: Runner | None = None,
    progress: ProgressCallback = SILENT.progress,
    note: NoteCallback = SILENT.note,
) -> StudyResult[SweepCell, Summary]:
    """Train and score the cells of a study that are not in `output` yet, and aggregate all of them.

    Tasks run in spawned processes, so a script must call this under `if __name__ == "__main__"`.

    Args:
        study: The path of a TOML file, or the name of a built-in study.
        output: The directory for the stores, the score files and the logs.
        dry_run: Plan the cells, but run, write and download nothing.
        datasets: Replaces the study's data sets.
        detectors: Replaces the study's detectors. A `module:function` is looked up in the working directory.
        draws: Use only this many of the study's class draws.
        seeds: Replaces the study's seeds.
        sources: The directory or the image list of some of the study's data sets and unknown sets, by name.
            "none" omits an unknown set.
        settings: Overrides settings of the recipe, in every column.
        allow_code: Whether to import and run the `module:function` detectors that the study file names.
        data_dir: The directory of the built-in data sets.
        device: Where to train: "cpu", "cuda" (every GPU) or "cuda:N". By default, every GPU or else the CPU.
        on: `Local(...)`, the default, or `Slurm(...)`.
        progress: Called with a stage's name, its completed fraction and a detail.
        note: Called with each message for the user.

    Raises:
        InputError: If the study or an argument is invalid. A cell that fails is listed in `failures` instead.
    """
    config = apply_overrides(
        read_sweep_config(os.fspath(study)), datasets, detectors, draws, settings or {}, seeds, sources or {}
    )
    if config.user_detectors and not (allow_code or detectors or dry_run):
        raise InputError(
            f"{config.source} names detectors that are Python code: {format_list(config.user_detectors)}. "
            "If you trust them, add --allow-code."
        )
    reporter = ProgressReporter(progress, note)
    runner = configure_runner(on, device, note)
    workspace = Workspace(output, data_dir, reporter, dry_run)
    with prefix_errors(config.source):
        config = replace(config, unknown=find_missing_sets(config.unknown, workspace))
    cells = create_cells(config, workspace)
    if config.unknown.missing and not dry_run and not all(cell.is_done for cell in cells):
        template = "Running without the unknown sets {names:list}. Adding them later retrains nothing."
        reporter.emit(Diagnostic("unknown-sets-skipped", template, names=list(config.unknown.missing)))
    scheduler = Scheduler[SweepCell](workspace, runner, reporter)
    scheduler.run_cells(cells)
    return scheduler.create_result(summarize_cells(config, scheduler.cells, scheduler.diagnose_failures()))
