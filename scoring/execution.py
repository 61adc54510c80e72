"""The validated arguments of one call of `score` or `predict`, and its progress and diagnostics."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.parameters import check_integer
from openset_oracle.common.progress import SILENT, ProgressReporter
from openset_oracle.detectors.requests import Request
from openset_oracle.kernels.runtime.threads import WorkerPool, get_available_thread_count

type TaskProgressCallback = Callable[[str, float], None]

_MIN_REPLICATE_COUNT, _MAX_REPLICATE_COUNT = 20, 1_000_000


class DiagnosticLog(list[Diagnostic]):
    """The diagnostics of one store, in order."""

    def emit(self, diagnostic: Diagnostic) -> None:
        """Append `diagnostic`, unless an equal one is present."""
        if diagnostic not in self:
            self.append(diagnostic)


@dataclass(frozen=True)
class Job:
    requests: list[Request]
    seed: int
    replicate_count: int
    thread_count: int
    reporter: ProgressReporter
    task_suffix: str = ""

    def start_task(self, task: str) -> WorkerPool:
        """Report that `task` has started, and return workers that report its progress."""
        if self.reporter is SILENT:
            return WorkerPool(self.thread_count)
        update, task = self.reporter.update, task + self.task_suffix
        update(task, 0.0)
        return WorkerPool(self.thread_count, partial(update, task), partial(update, f"{task} (current step)"))


def create_job(
    requests: list[Request],
    seed: int,
    bootstrap: int,
    threads: int | None,
    progress: TaskProgressCallback | None,
) -> Job:
    """Validate the arguments, and return them as a `Job`.

    Args:
        requests: The methods to run.
        seed: Seeds the forests, the oracles, the folds and the bootstrap.
        bootstrap: The number of bootstrap replicates, or 0 for none.
        threads: The number of threads, or None for all available cores.
        progress: Called with a task's name and its completed fraction.
    """
    seed, replicate_count = check_integer("seed", seed), check_integer("bootstrap", bootstrap)
    thread_count = (
        get_available_thread_count() if threads is None else check_integer("threads", threads, minimum=1)
    )
    if replicate_count and not _MIN_REPLICATE_COUNT <= replicate_count <= _MAX_REPLICATE_COUNT:
        raise InputError(
            f"bootstrap must be {_MIN_REPLICATE_COUNT} to {_MAX_REPLICATE_COUNT:,} replicates, or 0 for "
            f"none; got {replicate_count}."
        )
    reporter = SILENT
    if progress is not None:
        reporter = ProgressReporter(lambda task, fraction, detail: progress(task, fraction))
    return Job(requests, seed, replicate_count, thread_count, reporter)
