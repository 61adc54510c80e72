"""`oracle demo`."""

from typing import Annotated

import typer


def demo(seed: Annotated[int, typer.Option(help="Seeds the training and the scoring.")] = 0) -> None:
    """Train and score on scikit-learn's digits, with no download.

    Trains one small encoder on six of the ten digits and one on all ten. It shows the headroom, and how much
    of it unlabelled rows recover. It writes only temporary files.
    """
    from openset_oracle.cli import terminal

    with terminal.report_errors(min_extra="demo"):
        from openset_oracle.reporting.rendering import render
        from openset_oracle.studies.demo import demo

        with terminal.show_progress() as progress, terminal.announce_compilation():
            report = demo(seed=seed, progress=progress, note=terminal.print_message)
    terminal.print_notes(report.notes())
    typer.echo(render(report), nl=False)
    terminal.print_message("Next, try real images: oracle train fashion-mnist -o run.h5")
