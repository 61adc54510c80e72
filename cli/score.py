"""`oracle score`."""

from pathlib import Path
from typing import Annotated

import typer

from openset_oracle.cli.options import (
    Decimal,
    Format,
    KnownOfDump,
    Plots,
    ReportImages,
    ReportPath,
    Threads,
    Tune,
    parse_assignments,
)
from openset_oracle.reporting.text_width import wrap_text

_TOTALS_ERROR = "--totals requires at least two stores of the same data."


def _list_methods(is_requested: bool) -> None:
    if not is_requested:
        return
    from openset_oracle.detectors.registry import GROUPS, METHODS

    lines = []
    for name, method in METHODS.items():
        defaults = ",".join(method.format_defaults())
        lines.append(f"{name}:{defaults}" if defaults else name)
        lines += [f"  {method.summary}", f"  Requires {', '.join(method.requires)}. Source: {method.source}."]
        if method.grid:
            lines.append(f"  Grid: {', '.join(method.format_grid())}")
    lines += ["auto", "  The detector, and the settings, that do best on the val rows."]
    for name, members in GROUPS.items():
        lines.append(f"Group {name}: {'every method' if name == 'all' else ', '.join(members)}")
    typer.echo("\n".join(part for line in lines for part in wrap_text(line, indent=2)))
    raise typer.Exit


def score(
    stores: Annotated[list[Path], typer.Argument(metavar="STORE", help="One or more stores or plain dumps.")],
    detectors: Annotated[
        list[str] | None,
        typer.Option(
            "--detector",
            "-d",
            metavar="NAME[:key=value,...]",
            help="A detector, an oracle, auto, or the group default, paper or all. knn:k=1/10 tunes, and "
            "knn+vim combines. Repeat it for more.  [default: default]",
        ),
    ] = None,
    scores: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=FILE", help="Your own detector's score for each test row, higher for unknown."
        ),
    ] = None,
    tune: Tune = False,
    decimal: Decimal = None,
    oracle_rep: Annotated[
        Path | None,
        typer.Option(metavar="STORE", help="The same rows from an encoder that was trained on all classes."),
    ] = None,
    known: KnownOfDump = None,
    layer: Annotated[
        str | None,
        typer.Option(metavar="all|NAME", help="Score a further layer of the store, or compare them all."),
    ] = None,
    by_class: Annotated[
        bool, typer.Option("--by-class", help="Also report each unknown class separately.")
    ] = False,
    class_groups: Annotated[
        list[str] | None,
        typer.Option(
            "--class-group",
            metavar="NAME=A,B,...",
            help="Also report the mean over these unknown classes. Repeat it for more.",
        ),
    ] = None,
    compare: Annotated[
        str | None,
        typer.Option(metavar="[STORE@]NAME", help="Report every row's paired difference from this one."),
    ] = None,
    ensemble: Annotated[
        bool,
        typer.Option("--ensemble", help="Also score the stores, such as several seeds, as one ensemble."),
    ] = False,
    seed: Annotated[int, typer.Option(help="Seeds the oracles, the forests and the bootstrap.")] = 0,
    threads: Threads = None,
    bootstrap: Annotated[int, typer.Option(help="Replicates for the intervals, or 0 for none.")] = 1000,
    totals: Annotated[
        bool, typer.Option("--totals", help="For several stores, report only their means, as a sweep does.")
    ] = False,
    format: Format = "table",
    save_scores: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each test row's scores to a .csv or .npz.")
    ] = None,
    report_path: ReportPath = None,
    images: ReportImages = None,
    plots: Plots = None,
    force: Annotated[bool, typer.Option("--force", help="Replace existing output files.")] = False,
    _: Annotated[
        bool, typer.Option("--list", callback=_list_methods, is_eager=True, help="List the methods and exit.")
    ] = False,
) -> None:
    """Compare detectors with oracles, and show the headroom.

    \b
    Examples:
      oracle score run.h5 --oracle-rep all.h5 --report report.html
      oracle score run.h5 --tune -d all -d auto -d knn+vim
      oracle score dump.npz -d max-logit -d lof:k=50 --format csv
      oracle score run.h5 --scores mine=scores.npy --compare mine --by-class
    """
    from openset_oracle import scoring
    from openset_oracle.cli import terminal
    from openset_oracle.common.atomic_writes import check_output_path
    from openset_oracle.common.errors import InputError
    from openset_oracle.detectors.registry import DEFAULT_GROUP
    from openset_oracle.featurestore.importing.files import split_reference
    from openset_oracle.reporting.plots import check_plots_directory
    from openset_oracle.reporting.rendering import list_image_directories
    from openset_oracle.reporting.score_files import check_scores_path

    with terminal.report_errors():
        score_files = parse_assignments("--scores", scores)
        groups = parse_assignments("--class-group", class_groups)
        if totals and len(stores) < 2:
            raise InputError(_TOTALS_ERROR)
        if totals and ensemble:
            raise InputError("--totals reports only means over stores, and so no --ensemble. Omit one.")
        inputs = [*stores, *filter(None, [oracle_rep])]
        for location in score_files.values():
            inputs.append(Path(split_reference(location)[0]))
        if save_scores:
            check_scores_path(save_scores, force, inputs)
        if report_path:
            check_output_path(report_path, force, inputs)
            list_image_directories(images)
        if plots:
            check_plots_directory(plots, force)
        with terminal.show_progress() as progress, terminal.announce_compilation():
            report = scoring.score(
                stores,
                detectors or DEFAULT_GROUP,
                scores=score_files,
                decimal=decimal,
                tune=tune,
                oracle_rep=oracle_rep,
                known=known,
                layer=layer,
                by_class=by_class,
                class_groups=groups,
                compare=compare,
                ensemble=ensemble,
                seed=seed,
                threads=threads,
                bootstrap=bootstrap,
                progress=progress,
            )
        summary = scoring.summarise(report)
        terminal.print_notes([*report.notes(), *summary.notes])
        if totals and not summary.totals:
            raise InputError(_TOTALS_ERROR)
        output = summary if totals else report
        typer.echo(scoring.render(output, format), nl=False)
        if save_scores:
            scoring.save_scores(report, save_scores, force=force)
        if report_path:
            scoring.save_report(output, report_path, images=images, force=force)
        if plots:
            scoring.save_plots(output, plots, force=force, note=terminal.print_message)
