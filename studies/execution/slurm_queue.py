"""Track a study's Slurm jobs with squeue. sacct is not used, because many clusters have no accounting."""

import getpass
import json
import os
import secrets
import shutil
import subprocess
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from openset_oracle.common.atomic_writes import open_atomic
from openset_oracle.common.errors import InputError
from openset_oracle.studies.execution.tasks import Task

_TERMINAL_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_MAX_CONSECUTIVE_QUERY_FAILURES = 20
_MAX_POLL_INTERVAL_SECONDS = 30.0


class SlurmJob(NamedTuple):
    job_id: str
    state: str

    @property
    def is_active(self) -> bool:
        return self.state not in _TERMINAL_STATES


def _run_squeue() -> list[list[str]]:
    """Return the name, array index, id and state of each of this user's jobs."""
    # SQUEUE_ variables would filter the output.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = [
        "squeue",
        "--all",
        "--noheader",
        "--array",
        "--states=all",
        f"--user={getpass.getuser()}",
        "--format=%j|%K|%i|%T",
    ]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        raise InputError(
            f"squeue failed ({process.stderr.strip()}). Run the study again when Slurm responds."
        )
    return [line.strip().rsplit("|", 3) for line in process.stdout.splitlines()]


class JobTracker:
    """Maps tasks to jobs through slurm/arrays.json, which lists the task names of each job array."""

    def __init__(self, study_directory: Path) -> None:
        self.directory = study_directory / "slurm"
        self._path = self.directory / "arrays.json"
        self._arrays: dict[str, list[str]] = {}
        if self._path.exists():
            self._arrays = json.loads(self._path.read_bytes())

    def register_array(self, tasks: Sequence[Task]) -> str:
        """Record an array of `tasks` and return its job name. Submit it afterwards, so no kill loses it."""
        job_name = f"oracle-{secrets.token_hex(4)}"
        self._arrays[job_name] = [task.name for task in tasks]
        self.directory.mkdir(exist_ok=True)
        with open_atomic(self._path, force=True) as stream:
            stream.write(json.dumps(self._arrays).encode())
        return job_name

    def query_jobs(self) -> dict[str, SlurmJob]:
        """Return the latest job of each task that squeue lists, by task name."""
        if not self._arrays:
            return {}
        submission_order = {job_name: index for index, job_name in enumerate(self._arrays)}
        rows = [row for row in _run_squeue() if row[0] in submission_order]
        rows.sort(key=lambda row: submission_order[row[0]])
        jobs = {}
        for job_name, array_index, job_id, state in rows:
            # An array of one task is submitted as a plain job, which has no index.
            task_index = int(array_index) if array_index.isdecimal() else 0
            jobs[self._arrays[job_name][task_index]] = SlurmJob(job_id, state)
        return jobs

    def query_active_jobs(self) -> dict[str, SlurmJob]:
        """Return the jobs of `query_jobs` that are queued or running."""
        return {task_name: job for task_name, job in self.query_jobs().items() if job.is_active}

    def wait_for_completing_jobs(self, task_names: Collection[str]) -> None:
        """Wait while a job of `task_names` is COMPLETING: it may be cancelled, or about to be requeued."""
        while any(
            job.state == "COMPLETING" and name in task_names for name, job in self.query_jobs().items()
        ):
            time.sleep(2)

    def cancel_jobs(self, task_names: Collection[str]) -> None:
        """Cancel the active jobs of `task_names`."""
        if job_ids := [job.job_id for name, job in self.query_active_jobs().items() if name in task_names]:
            subprocess.run(["scancel", *job_ids], capture_output=True)

    def _poll_jobs(self) -> Iterator[dict[str, SlurmJob]]:
        """Yield `query_jobs()` at growing intervals, and tolerate a temporary outage of the controller."""
        start_time = time.monotonic()
        failure_count = 0
        while True:
            time.sleep(min(_MAX_POLL_INTERVAL_SECONDS, 1 + (time.monotonic() - start_time) / 30))
            try:
                jobs = self.query_jobs()
            except InputError:
                failure_count += 1
                if failure_count > _MAX_CONSECUTIVE_QUERY_FAILURES:
                    raise
            else:
                failure_count = 0
                yield jobs

    def wait_for_tasks(self, tasks: Sequence[Task]) -> Iterator[Task]:
        """Yield each of `tasks` once it is done or its job has ended. A killed job fails its task."""
        unfinished_tasks = {task.name: task for task in tasks}
        previously_ended: set[str] = set()
        polls = self._poll_jobs()
        while unfinished_tasks:
            jobs = next(polls)
            ended = {name for name in unfinished_tasks if name not in jobs or not jobs[name].is_active}
            # A shared file system may show an output late, and a requeued job may briefly appear to have
            # ended. So a job counts as ended only after two consecutive polls.
            confirmed_ended, previously_ended = ended & previously_ended, ended
            for task in list(unfinished_tasks.values()):
                if task.is_done or task.name in confirmed_ended:
                    if task.get_status().state not in ("done", "failed"):
                        task.mark_failed(self._describe_lost_job(jobs.get(task.name)))
                    yield unfinished_tasks.pop(task.name)

    def _describe_lost_job(self, job: SlurmJob | None) -> str:
        if job is None:
            return f"its Slurm job is no longer listed by squeue. See {self.directory}."
        return f"its Slurm job {job.job_id} is {job.state}. See {self.directory}."


def find_active_tasks(study_directory: Path) -> list[str]:
    """Return the names of the tasks that an earlier run in `study_directory` left on the cluster."""
    return list(JobTracker(study_directory).query_active_jobs()) if shutil.which("squeue") else []
