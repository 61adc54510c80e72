"""Report progress and diagnostics to the caller's callbacks."""

from collections.abc import Callable
from dataclasses import dataclass

from openset_oracle.common.diagnostics import Diagnostic

type ProgressCallback = Callable[[str, float, str], None]
type NoteCallback = Callable[[str], None]


@dataclass(frozen=True)
class ProgressReporter:
    """Wraps the `progress` and `note` arguments of a public function. By default it reports nothing.

    Args:
        progress: Called with a task's name, its completed fraction, and a detail such as the loss.
        note: Called with the message of each diagnostic.
    """

    progress: ProgressCallback = lambda task, fraction, detail: None
    note: NoteCallback = lambda message: None

    def update(self, task: str, fraction: float, detail: str = "") -> None:
        """Report that `fraction` of `task` is complete, with an optional `detail`."""
        self.progress(task, fraction, detail)

    def emit(self, diagnostic: Diagnostic) -> None:
        """Pass the message of `diagnostic` to the `note` callback."""
        self.note(str(diagnostic))

    def create_counter(self, task: str, total_count: int) -> Callable[[int], None]:
        """Return a function that advances `task` by a number of items. `total_count` is 0 if unknown."""
        completed_count = 0

        def advance(count: int) -> None:
            nonlocal completed_count
            completed_count += count
            self.update(task, completed_count / total_count if total_count else 0.0)

        return advance


SILENT = ProgressReporter()
