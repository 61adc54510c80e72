"""Run tasks on this machine, in a bounded number of spawned processes."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import SILENT, NoteCallback
from openset_oracle.common.text import format_count
from openset_oracle.studies.execution.slurm_queue import find_active_tasks
from openset_oracle.studies.execution.tasks import Resources, Task, run_task


def _initialize_worker(parent_pipe: Connection) -> None:
    """Make the worker exit when the parent closes its end of `parent_pipe`, as it does even if killed."""

    def exit_when_closed() -> None:
        with suppress(EOFError, OSError):
            parent_pipe.recv()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_when_closed, daemon=True).start()


def _describe_worker_error(error: BaseException) -> str:
    if isinstance(error, BrokenProcessPool):
        return "the worker process died, possibly because it ran out of memory."
    return repr(error)


@dataclass(frozen=True)
class _DeviceSelection:
    """A study's `device` argument. It is resolved on first use, since probing GPUs imports torch.

    It is resolved once, so a study that trains in several batches reports a CPU fallback only once.
    """

    name: str | None = None
    note: NoteCallback = SILENT.note

    @cached_property
    def devices(self) -> list[str]:
        if self.name == "cpu":
            return ["cpu"]
        from openset_oracle.training.devices import resolve_devices

        return resolve_devices(self.name, self.note)


@dataclass(frozen=True)
class Local:
    """Runs a study on this machine.

    Args:
        jobs: The number of worker processes. By default there is one for each GPU, or else one that uses
            all the cores.
    """

    jobs: int | None = None
    _selection: _DeviceSelection = field(
        default_factory=_DeviceSelection, kw_only=True, repr=False, compare=False
    )

    def select_device(self, device: str | None, note: NoteCallback) -> Self:
        runner = replace(self, _selection=_DeviceSelection(device, note))
        if device not in (None, "cpu"):
            runner.resolve_devices()  # Raises if the requested GPU is unusable.
        return runner

    def resolve_devices(self) -> list[str]:
        """Return the devices over which training tasks are distributed."""
        return self._selection.devices

    def check_directory(self, study_directory: Path) -> None:
        if task_names := find_active_tasks(study_directory):
            raise InputError(
                f"Slurm still has {format_count(len(task_names), 'job')} for {study_directory}. "
                "Add --slurm to wait for them."
            )

    def _allocate_resources(self, tasks: Sequence[Task]) -> list[Resources]:
        """Return the resources of each worker process for `tasks`."""
        from openset_oracle.kernels.runtime.threads import get_available_thread_count

        devices: Sequence[str | None] = self.resolve_devices() if tasks[0].can_use_gpu else [None]
        worker_count = min(self.jobs or len(devices), len(tasks))
        thread_count = max(1, get_available_thread_count() // worker_count) if worker_count > 1 else None
        return [Resources(devices[index % len(devices)], thread_count) for index in range(worker_count)]

    def run(self, tasks: Sequence[Task]) -> Generator[Task, None, None]:
        """Yield each task as it ends. Each worker is a separate pool, so a crash fails only one task."""
        worker_resources = self._allocate_resources(tasks)
        context = multiprocessing.get_context("spawn")
        read_end, write_end = context.Pipe(duplex=False)
        queued_tasks = deque(tasks)
        pools: dict[int, ProcessPoolExecutor] = {}
        running_tasks: dict[Future[None], tuple[int, Task]] = {}

        def submit_next_task(worker_index: int) -> None:
            if not queued_tasks:
                return
            if worker_index not in pools:
                pools[worker_index] = ProcessPoolExecutor(1, context, _initialize_worker, (read_end,))
            task = queued_tasks.popleft()
            future = pools[worker_index].submit(run_task, task, worker_resources[worker_index])
            running_tasks[future] = worker_index, task

        try:
            for worker_index in range(len(worker_resources)):
                submit_next_task(worker_index)
            while running_tasks:
                for future in wait(running_tasks, return_when=FIRST_COMPLETED).done:
                    worker_index, task = running_tasks.pop(future)
                    if error := future.exception():
                        task.mark_failed(_describe_worker_error(error))
                        pools.pop(worker_index).shutdown()
                    submit_next_task(worker_index)
                    yield task
        finally:
            write_end.close()
            for pool in pools.values():
                pool.shutdown(cancel_futures=True)
