"""`oracle exposure`."""

from typing import Annotated, Any

import typer

from openset_oracle.cli.options import DataDir, Epochs, Format, Outliers, Plots, ReportPath, Settings
from openset_oracle.cli.study_options import (
    Cpus,
    DryRun,
    Force,
    Gpus,
    Jobs,
    OutputOptions,
    RunnerOptions,
    Sbatch,
    SlurmPartition,
    StudyDevice,
    StudyDirectory,
    TimeLimit,
    UseSlurm,
    run_study_command,
)


def _create_flag(name: str, description: str) -> Any:
    return typer.Option(f"--{name}/--no-{name}", help=description, show_default=False)


def exposure(
    source: Annotated[
        str,
        typer.Argument(
            metavar="DATASET|STUDY",
            help="A data set, a directory with a slash in its name, a TOML file, figure2 or small-exposure.",
        ),
    ],
    output: StudyDirectory,
    outliers: Outliers = None,
    targets: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...",
            help="Each of these is known in turn, against the rest.  [default: all but outlier classes]",
        ),
    ] = None,
    known: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B,...", help="One target of several known classes, as oe requires. Repeat it for more."
        ),
    ] = None,
    objective: Annotated[
        str | None, typer.Option(metavar="NAME", help="compact, hsc or oe.  [default: compact]")
    ] = None,
    detector: Annotated[
        str | None,
        typer.Option(
            "--detector",
            "-d",
            metavar="NAME[:key=value,...]",
            help="Scores the arms of that objective.  [default: the objective's own]",
        ),
    ] = None,
    seeds: Annotated[int | None, typer.Option(help="The number of runs of each arm.  [default: 5]")] = None,
    outlier_samples: Annotated[
        int | None, typer.Option(help="Outlier images in every arm.  [default: the smallest arm's count]")
    ] = None,
    alone: Annotated[
        bool | None, _create_flag("alone", "Also train with each class alone, using hsc.")
    ] = None,
    grow: Annotated[
        bool | None, _create_flag("grow", "Also train with growing sets of classes, using hsc.")
    ] = None,
    select: Annotated[
        bool | None, _create_flag("select", "Choose classes on the val rows, and test that choice.")
    ] = None,
    by_class: Annotated[
        bool, typer.Option("--by-class", help="Print every effect against every unknown class.")
    ] = False,
    dry_run: DryRun = False,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Replaces the study's data set.")
    ] = None,
    epochs: Epochs = None,
    settings: Settings = None,
    data_dir: DataDir = None,
    device: StudyDevice = None,
    jobs: Jobs = None,
    slurm: UseSlurm = False,
    partition: SlurmPartition = None,
    time: TimeLimit = None,
    gpus: Gpus = None,
    cpus: Cpus = None,
    sbatch: Sbatch = None,
    format: Format = "table",
    report_path: ReportPath = None,
    plots: Plots = None,
    force: Force = False,
) -> None:
    """Estimate which outlier classes help, and which hurt.

    For each target it trains with all the outlier classes and without each, with several seeds. A second
    run does only the tasks that are missing or have changed.

    \b
    Examples:
      oracle exposure small-exposure -o study --report study.html
      oracle exposure cifar10 --targets cat --outliers cifar100:bus,wolf,whale -o cat
    """
    from openset_oracle import studies

    run_study_command(
        studies.exposure,
        source,
        output,
        RunnerOptions(jobs, slurm, partition, time, gpus, cpus, sbatch),
        OutputOptions(format, report_path, plots, force),
        dry_run=dry_run,
        epochs=epochs,
        settings=settings,
        data_dir=data_dir,
        device=device,
        outliers=outliers,
        targets=targets,
        known=known or (),
        objective=objective,
        detector=detector,
        seeds=seeds,
        outlier_samples=outlier_samples,
        alone=alone,
        grow=grow,
        select=select,
        by_class=by_class,
        dataset=dataset,
    )
