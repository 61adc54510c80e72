"""The entry point. Each command imports its heavy libraries when it runs, so that help is instant."""

import _thread
import atexit
import gc
import io
import signal
import sys
import threading
from typing import Annotated

import typer

from openset_oracle.cli.demo import demo
from openset_oracle.cli.discover import discover
from openset_oracle.cli.export import export
from openset_oracle.cli.exposure import exposure
from openset_oracle.cli.extract import extract
from openset_oracle.cli.fit import fit
from openset_oracle.cli.import_ import import_
from openset_oracle.cli.inspect import inspect
from openset_oracle.cli.predict import predict
from openset_oracle.cli.score import score
from openset_oracle.cli.sweep import sweep
from openset_oracle.cli.train import train

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo,
    train,
    import_,
    extract,
    score,
    discover,
    fit,
    predict,
    sweep,
    exposure,
    inspect,
    export,
):
    app.command(command.__name__.removesuffix("_"))(command)


@app.callback(invoke_without_command=True)
def show_overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Is the detector the limit, or the representation?

    Train an encoder once, keep its features in a store, and compare open-set detectors with oracles that
    are trained on the unknown classes too. Start with `oracle demo`.
    """
    if version:
        import importlib.metadata

        typer.echo(importlib.metadata.version("openset-oracle"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def _reraise_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Deliver SIGINT or SIGTERM again if its exception was raised in a finalizer, where Python ignores it."""
    signal_numbers = {KeyboardInterrupt: signal.SIGINT, SystemExit: signal.SIGTERM}
    if signal_number := signal_numbers.get(unraisable.exc_type):
        threading.Timer(0.05, _thread.interrupt_main, [signal_number]).start()
    else:
        sys.__unraisablehook__(unraisable)


def _skip_final_collection() -> None:
    """Freeze the garbage collector at exit, unless triton is loaded, which torch imports when it trains.

    triton's nanobind extensions report every object that is not collected at shutdown as leaked.
    """
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    # Collecting garbage among the libraries' objects would take a fifth of a short command.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_collection)
    # SIGTERM, as from a job scheduler, then cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    sys.unraisablehook = _reraise_interrupt
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A class name need not fit the locale's encoding.
    try:
        sys.exit(app(prog_name="oracle", standalone_mode=False))
    except KeyboardInterrupt:  # Before any command has begun.
        sys.exit(130)
    except typer.TyperException as error:
        typer.echo(f"Error: {error.format_message()} See --help.", err=True)
        sys.exit(2)
    except OSError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(1)
