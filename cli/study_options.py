"""The options and the control flow that `oracle sweep` and `oracle exposure` share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from openset_oracle.cli.options import parse_assignments
from openset_oracle.common.errors import InputError
from openset_oracle.common.text import escape_control_characters, format_count

if TYPE_CHECKING:
    from openset_oracle.studies.execution.results import StudyResult
    from openset_oracle.studies.execution.runner import Runner

type AnyStudyResult = StudyResult[Any, Any]

_TIME_LIMIT_PATTERN = r"(?:(?P<days>\d+)-)?(?P<hours>\d+):(?P<minutes>\d\d):\d\d"


def _create_slurm_option(description: str, metavar: str = "N", **bounds: Any) -> Any:
    return typer.Option(metavar=metavar, help=f"With --slurm: {description}", **bounds)


StudyDirectory = Annotated[
    Path,
    typer.Option("--output", "-o", metavar="DIR", help="The directory for the stores, scores and logs."),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="List the cells, their pending tasks and any missing data sets.")
]
StudyDevice = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="cpu, cuda (all GPUs) or cuda:N. With --slurm: cpu or cuda.  "
        "[default: all NVIDIA GPUs, or else the CPU]",
    ),
]
Jobs = Annotated[
    int | None,
    typer.Option(
        min=1, help="How many cells run at once.  [default: one for each GPU; on Slurm, any number]"
    ),
]
UseSlurm = Annotated[bool, typer.Option("--slurm", help="Run the cells as Slurm job arrays.")]
SlurmPartition = Annotated[str | None, _create_slurm_option("the cluster's partition.", "NAME")]
TimeLimit = Annotated[
    str | None,
    _create_slurm_option("a job's time limit, in minutes or as HH:MM:SS.  [default: 240]", "LIMIT"),
]
Gpus = Annotated[
    int | None, _create_slurm_option("GPUs for a training job, 1 or 0.  [default: 1]", min=0, max=1)
]
Cpus = Annotated[int | None, _create_slurm_option("cores for a job.  [default: 4]", min=1)]
Sbatch = Annotated[
    list[str] | None,
    _create_slurm_option("a further option of sbatch, such as mem=32G. Repeat it for more.", "KEY=VALUE"),
]
Force = Annotated[bool, typer.Option("--force", help="Replace the report and the plots.")]


def parse_time_limit(text: str) -> int:
    """Return `text`, the value of --time, in whole minutes."""
    minutes = 0
    if text.isdecimal():
        minutes = int(text)
    elif match := re.fullmatch(_TIME_LIMIT_PATTERN, text):
        hours = 24 * int(match["days"] or 0) + int(match["hours"])
        minutes = 60 * hours + int(match["minutes"])
    if not minutes:
        raise InputError(f"--time must be minutes or [DAYS-]HH:MM:SS, and at least a minute; got '{text}'.")
    return minutes


class RunnerOptions(NamedTuple):
    """The options that select and configure the runner."""

    jobs: int | None
    use_slurm: bool
    partition: str | None
    time_limit: str | None
    gpus: int | None
    cpus: int | None
    sbatch: list[str] | None

    def create_runner(self) -> "Runner":
        from openset_oracle import studies

        slurm_values = {
            "partition": self.partition,
            "minutes": None if self.time_limit is None else parse_time_limit(self.time_limit),
            "gpus": self.gpus,
            "cpus": self.cpus,
            "sbatch": parse_assignments("--sbatch", self.sbatch) or None,
        }
        slurm_arguments: dict[str, Any] = {
            name: value for name, value in slurm_values.items() if value is not None
        }
        if self.use_slurm:
            return studies.Slurm(jobs=self.jobs, **slurm_arguments)
        if slurm_arguments:
            raise InputError("--partition, --time, --gpus, --cpus and --sbatch require --slurm. Add it.")
        return studies.Local(self.jobs)


class OutputOptions(NamedTuple):
    """The options that select how the summary is printed and saved."""

    format: str
    report_path: Path | None
    plots_directory: Path | None
    force: bool

    def check_paths(self, source: str, study_directory: Path) -> None:
        """Reject an unusable path before any work. One inside a new `study_directory` needs no check."""
        from openset_oracle.common.atomic_writes import check_output_path
        from openset_oracle.reporting.plots import check_plots_directory

        def is_in_new_study_directory(path: Path) -> bool:
            return not path.parent.exists() and path.parent.resolve() == study_directory.resolve()

        if self.report_path and not is_in_new_study_directory(self.report_path):
            check_output_path(self.report_path, self.force, [Path(source)])
        if self.plots_directory and not is_in_new_study_directory(self.plots_directory):
            check_plots_directory(self.plots_directory, self.force)


def run_study_command(
    run_study: Callable[..., AnyStudyResult],
    source: str,
    output: Path,
    runner_options: RunnerOptions,
    output_options: OutputOptions,
    *,
    dry_run: bool,
    epochs: int | None,
    settings: list[str] | None,
    **arguments: Any,
) -> None:
    """Run a study, and print its result.

    Args:
        run_study: `studies.sweep` or `studies.exposure`.
        source: The command's argument.
        output: The study's directory.
        runner_options: Where the tasks run.
        output_options: How the summary is printed and saved.
        dry_run: List the pending tasks instead of running them.
        epochs: The value of --epochs.
        settings: The values of --set.
        arguments: Further keyword arguments of `run_study`.
    """
    from openset_oracle.cli import terminal

    with terminal.report_errors(interrupt_message="Stopped. Run the same command to resume."):
        output_options.check_paths(source, output)
        setting_overrides: dict[str, Any] = parse_assignments("--set", settings)
        if epochs is not None:
            setting_overrides["epochs"] = epochs
        with terminal.show_progress() as progress:
            result = run_study(
                source,
                output,
                dry_run=dry_run,
                settings=setting_overrides,
                on=runner_options.create_runner(),
                progress=progress,
                note=terminal.print_message,
                **arguments,
            )
        terminal.print_notes(result.summary.notes)
        if dry_run:
            _print_pending_tasks(result)
        else:
            _write_summary(result, output_options)
            _report_failures(result, output_options)


def _print_pending_tasks(result: AnyStudyResult) -> None:
    from openset_oracle.cli import terminal
    from openset_oracle.studies.execution.tasks import TrainTask

    store_names = set()
    for cell in result.cells:
        tasks = cell.pending_tasks
        actions = ", ".join(task.action for task in tasks) or "done"
        typer.echo(escape_control_characters(f"{cell.title}: {actions}"))
        store_names |= {task.name for task in tasks if isinstance(task, TrainTask)}
    cell_count = format_count(len(result.cells), "cell")
    terminal.print_message(f"{cell_count}, with {format_count(len(store_names), 'encoder')} to train.")
    for name, directory in result.missing_datasets.items():
        terminal.print_message(f"Missing data set: {name}. It would be downloaded to {directory}.")


def _write_summary(result: AnyStudyResult, options: OutputOptions) -> None:
    from openset_oracle import scoring
    from openset_oracle.cli import terminal

    if not result.summary.as_rows():
        return
    typer.echo(scoring.render(result.summary, options.format), nl=False)
    if options.report_path:
        scoring.save_report(result.summary, options.report_path, force=options.force)
    if options.plots_directory:
        scoring.save_plots(
            result.summary, options.plots_directory, force=options.force, note=terminal.print_message
        )


def _report_failures(result: AnyStudyResult, options: OutputOptions) -> None:
    from openset_oracle.cli import terminal

    for failure in result.failures:
        terminal.print_message(f"Failed: {failure.cell}: {failure.cause} Log: {failure.log}")
    if result.failures:
        force_hint = " with --force" if options.report_path or options.plots_directory else ""
        raise InputError(
            f"{len(result.failures)} of {format_count(len(result.cells), 'cell')} failed. "
            f"Run the same command{force_hint} to retry them."
        )
