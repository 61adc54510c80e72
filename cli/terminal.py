"""Write progress, notes and error messages to standard error."""

import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import escape_control_characters
from openset_oracle.reporting.text_width import wrap_text

_LOG_INTERVAL_SECONDS = 10
_EXTRA_BY_MODULE: dict[str | None, str | None] = {
    **dict.fromkeys(["torch", "torchvision", "sklearn", "PIL", "timm", "filelock", "huggingface_hub"]),
    "transformers": "transformers",
    "sentence_transformers": "text",
    "submitit": "slurm",
}

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_message(message: str) -> None:
    """Print `message`, wrapped at spaces on a terminal and on one line in a log."""
    if console.is_terminal:
        console.print("\n".join(wrap_text(message, console.width - 1, indent=2)))
    else:
        console.print(escape_control_characters(message))


def print_notes(notes: Iterable[str]) -> None:
    """Print each of `notes` with the prefix "Note:"."""
    for note in notes:
        print_message(f"Note: {note}")


def print_next_step(store_path: Path, is_oracle_rep: bool = False, suffix: str = "") -> None:
    """Report that `store_path`, and whatever `suffix` names, was written, and suggest the next command."""
    options = "NOMINAL_STORE --oracle-rep " if is_oracle_rep else ""
    print_message(f"Wrote {store_path}{suffix}. Next: oracle score {options}{shlex.quote(str(store_path))}")


@contextmanager
def report_errors(interrupt_message: str = "Stopped.", min_extra: str = "train") -> Iterator[None]:
    """Exit without a traceback on an error that the user can fix, or with `interrupt_message` on Ctrl-C.

    `min_extra` is the smallest extra with torch that suffices for the command.
    """
    try:
        yield
    except InputError as error:
        print_message(f"Error: {error}")
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        print_message(interrupt_message)
        raise typer.Exit(130) from None
    except MemoryError:
        print_message("Error: out of memory. Use fewer rows or smaller settings.")
        raise typer.Exit(1) from None
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_BY_MODULE:
            raise
        extra = _EXTRA_BY_MODULE[error.name] or min_extra
        message = f"Error: this needs {error.name}. Run: pip install 'openset-oracle[{extra}]'"
        if extra == "train":
            message += ". For a Hugging Face model, use [transformers] for images or [text] for text."
        print_message(message)
        raise typer.Exit(1) from None


@contextmanager
def show_progress() -> Iterator[Callable[..., None]]:
    """Yield a `progress(task, fraction, detail)` callback that draws a bar, or prints lines in a log."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeRemainingColumn(compact=True),
        TextColumn("{task.fields[detail]}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=5,
    )
    task_id = bar.add_task("", total=1, detail="", visible=False)
    state, last_log_time = bar.tasks[0], time.monotonic()

    def update(task: str, fraction: float, detail: str = "") -> None:
        nonlocal last_log_time
        description = escape_control_characters(task)
        if description != state.description or fraction < state.completed - 0.1:
            bar.reset(task_id, description=description, visible=True, detail=detail)
        is_final_update = fraction == 1 and not state.finished
        bar.update(task_id, completed=fraction, detail=detail)
        is_log_due = time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS
        if not console.is_terminal and (is_log_due or (detail and is_final_update)):
            remaining = f"{timedelta(seconds=state.time_remaining)} left" if state.time_remaining else ""
            print_message(", ".join(filter(None, [f"{task} {fraction:.0%}", detail, remaining])))
            last_log_time = time.monotonic()

    with bar:
        yield update


@contextmanager
def announce_compilation() -> Iterator[None]:
    """Print one message if Numba has to compile a kernel during the block."""
    from openset_oracle.kernels.runtime.compilation import watch_compilation

    @cache
    def print_once() -> None:
        print_message("Compiling the kernels for this processor. This takes some seconds, once.")

    with watch_compilation(print_once):
        yield
