"""The interface between the scheduler and the runners, `Local` and `Slurm`."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Protocol, Self

from openset_oracle.common.progress import NoteCallback
from openset_oracle.studies.execution.tasks import Task


class Runner(Protocol):
    """Executes tasks with `run_task`, and records the failure of any task whose process is lost."""

    def select_device(self, device: str | None, note: NoteCallback) -> Self:
        """Return a runner that trains on `device`, or raise an `InputError`. `note` reports a fallback."""

    def check_directory(self, study_directory: Path) -> None:
        """Raise an `InputError` if `study_directory` has unfinished work that this runner cannot resume."""

    def run(self, tasks: Sequence[Task]) -> Generator[Task, None, None]:
        """Run independent `tasks` of one type, and yield each when it is done or has failed.

        Closing the generator stops the remaining tasks.
        """
