"""The `oracle export` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer


def export(
    store: Annotated[Path, typer.Argument(metavar="STORE", help="A store or a plain dump.")],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="The copy to write. An .npz is a plain dump."),
    ],
    plain: Annotated[bool, typer.Option("--plain", help="Write a plain dump as HDF5.")] = False,
    float16: Annotated[
        bool | None,
        typer.Option(
            "--float16/--exact",
            help="Round the latents, or keep them.  [default: round a store, keep a plain dump]",
            show_default=False,
        ),
    ] = None,
    reconstructions: Annotated[
        bool, typer.Option("--reconstructions", help="Keep the decoder's images.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the copy if it exists.")] = False,
) -> None:
    """Write a smaller store to send, or a plain dump.

    The smaller store is compressed, with float16 latents and no reconstructions.

    \b
    Examples:
      oracle export run.h5 -o small.h5
      oracle export run.h5 -o dump.npz
    """
    from rich.filesize import decimal

    from openset_oracle import featurestore
    from openset_oracle.cli import terminal

    notes: list[str] = []
    with terminal.report_errors(), terminal.show_progress() as progress:
        output_path = featurestore.export(
            store,
            output,
            plain=plain,
            float16=float16,
            reconstructions=reconstructions,
            force=force,
            progress=partial(progress, "exporting"),
            note=notes.append,
        )
        fingerprint = featurestore.inspect(output_path, verify=True)["content_fingerprint"]
    terminal.print_notes(notes)
    output_size, input_size = decimal(output_path.stat().st_size), decimal(store.stat().st_size)
    terminal.print_message(f"Wrote {output}: {output_size}, from {input_size}.")
    typer.echo(f"fingerprint {fingerprint}")
