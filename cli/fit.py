"""`oracle fit`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from openset_oracle.cli.options import (
    FitSeed,
    KnownOfDump,
    OneDetector,
    PerClass,
    Threads,
    Tune,
    get_single_detector,
)


def fit(
    store: Annotated[
        Path, typer.Argument(metavar="STORE", help="A store or a plain dump with known val rows.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The detector file to write.")
    ],
    detectors: OneDetector = None,
    keep: Annotated[
        float, typer.Option(metavar="FRACTION", help="The fraction of known rows to accept.")
    ] = 0.95,
    per_class: PerClass = False,
    tune: Tune = False,
    known: KnownOfDump = None,
    no_encoder: Annotated[
        bool,
        typer.Option("--no-encoder", help="Leave out a run's weights. The file then takes only latents."),
    ] = False,
    seed: FitSeed = 0,
    threads: Threads = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
) -> None:
    """Fit and calibrate a detector, and write it to one file.

    \b
    Examples:
      oracle fit run.h5 -d knn --keep 0.95 -o detector.h5
      oracle fit run.h5 -d auto --keep 0.9 -o auto.h5
    """
    from openset_oracle.cli import terminal
    from openset_oracle.common.atomic_writes import check_output_path
    from openset_oracle.featurestore.names import get_weights_path
    from openset_oracle.reporting.builders.prediction import describe_threshold
    from openset_oracle.scoring.serving.pipeline import DEFAULT_DETECTOR, fit_detector

    with terminal.report_errors():
        check_output_path(output.expanduser(), force, [store, get_weights_path(store)])
        with terminal.show_progress() as progress, terminal.announce_compilation():
            detector = fit_detector(
                store,
                get_single_detector(detectors) or DEFAULT_DETECTOR,
                keep=keep,
                per_class=per_class,
                tune=tune,
                known=known,
                seed=seed,
                threads=threads,
                progress=progress,
            )
        detector.save(output, encoder=not no_encoder, force=force)
    terminal.print_notes(detector.content.notes)
    weights = detector.content.encoder.weights
    if not no_encoder and isinstance(weights, Path) and not weights.exists():
        terminal.print_notes([f"The file takes latents and no images: {weights} is missing."])
    terminal.print_message(describe_threshold(detector))
    terminal.print_message(f"Wrote {output}. Next: oracle predict {shlex.quote(str(output))} INPUT")
