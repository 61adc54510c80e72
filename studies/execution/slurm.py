"""Run tasks on a Slurm cluster, as job arrays through submitit."""

import os
import shutil
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import Any, Self

from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import NoteCallback
from openset_oracle.studies.execution.slurm_queue import JobTracker
from openset_oracle.studies.execution.tasks import Resources, Task, run_task

# Overriding any of these would break job tracking or requeuing.
_RESERVED_OPTIONS = ("job-name", "array", "clusters", "signal", "wrap")
_GPU_COUNT_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
_PER_GPU_OPTIONS = {"mem-per-gpu": "mem", "cpus-per-gpu": "cpus-per-task"}
# A user's SBATCH_* variables for these are defaults, which apply unless the study sets the option.
_INHERITED_OPTIONS = ("account", "constraint", "partition", "qos", "reservation")
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
_MAX_ARRAY_SIZE = 1000  # Slurm's default limit.
_MAX_TIMEOUT_COUNT = 20


def _is_gpu_resource(resource: str) -> bool:
    return resource.partition(":")[0] in ("gpu", "mps", "shard")


class _RequeueableJob:
    """The function of a job. submitit requeues a job at its time limit only if that has `checkpoint`."""

    def __init__(self, device: str | None) -> None:
        self.device = device

    def __call__(self, task: Task) -> None:
        run_task(task, Resources(self.device))

    def checkpoint(self, task: Task) -> Any:
        """Resubmit `task` unchanged: training resumes from its own checkpoint file."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, task)


@dataclass(frozen=True)
class Slurm:
    """Runs a study as Slurm job arrays. Scoring jobs request no GPU.

    Args:
        partition: The cluster's partition, or None for its default.
        minutes: The time limit of each job.
        gpus: The GPU count of a training job. The default is 1, or 0 if `device` is "cpu".
        cpus: The core count of each job.
        jobs: The maximum number of jobs that run at once.
        sbatch: Further options of sbatch, such as `{"account": "mine"}`.
        device: "cpu" or "cuda". The `device` argument of `sweep` and `exposure` overrides it.
    """

    partition: str | None = None
    minutes: int = 240
    gpus: int | None = None
    cpus: int = 4
    jobs: int | None = None
    sbatch: Mapping[str, str] = field(default_factory=dict)
    device: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        import submitit  # noqa: F401 (a missing extra must fail before any work)

        self._check_device()
        self._check_reserved_options()
        if not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
            raise InputError(
                "sbatch, squeue or scancel is not on the PATH. Run on a login node, or omit --slurm."
            )

    def _check_device(self) -> None:
        if self.device not in (None, "cpu", "cuda"):
            raise InputError(
                f"--device {self.device} cannot be used with --slurm, which assigns each job's GPU. "
                "Use --device cuda, and --sbatch gres=gpu:TYPE:1 to select a GPU type."
            )
        gpu_options = self._find_gpu_requests()
        if self.device == "cpu" and (self.gpus or gpu_options):
            option = f"--gpus {self.gpus}" if self.gpus else f"--sbatch {min(gpu_options)}"
            raise InputError(f"--device cpu conflicts with {option}, which requests a GPU. Remove either.")
        if self.device == "cuda" and self.gpus == 0 and not gpu_options:
            raise InputError("--device cuda conflicts with --gpus 0, which requests no GPU. Remove either.")

    def _check_reserved_options(self) -> None:
        for option in _RESERVED_OPTIONS:
            if option in self._normalize_options():
                raise InputError(
                    f"the sbatch option {option} is reserved for tracking the study's jobs. "
                    "Remove it from --sbatch."
                )

    def _normalize_options(self) -> dict[str, str]:
        return {name.lstrip("-").replace("_", "-"): str(value) for name, value in self.sbatch.items()}

    def _find_gpu_requests(self) -> list[str]:
        """Return the `sbatch` options that allocate a GPU, unlike mem-per-gpu or gres=lscratch."""
        return [
            name
            for name, value in self._normalize_options().items()
            if name in _GPU_COUNT_OPTIONS or (name == "gres" and any(map(_is_gpu_resource, value.split(","))))
        ]

    def _build_sbatch_options(self, include_gpus: bool) -> dict[str, Any]:
        """Return the additional sbatch options of a job, with or without its GPU request."""
        options = self._normalize_options()
        resources = options.pop("gres").split(",") if "gres" in options else []
        gpu_count = (0 if self.device == "cpu" else 1) if self.gpus is None else self.gpus
        if not include_gpus:
            # A job without a GPU gets the memory and the cores that were requested for one.
            options = {_PER_GPU_OPTIONS.get(name, name): value for name, value in options.items()}
            options = {name: value for name, value in options.items() if "gpu" not in name}
            resources = [resource for resource in resources if not _is_gpu_resource(resource)]
        elif gpu_count and not self._find_gpu_requests():
            resources.append(f"gpu:{gpu_count}")
        return options | ({"gres": ",".join(resources)} if resources else {})

    @contextmanager
    def _isolate_environment(self) -> Iterator[None]:
        """Hide an enclosing allocation from sbatch, and any variable that would override our options."""
        from submitit.helpers import clean_env

        given_options = {*self._normalize_options(), *(["partition"] if self.partition else [])}
        default_names = [f"SBATCH_{name.upper()}" for name in _INHERITED_OPTIONS if name not in given_options]
        inherited = {
            name: os.environ[name] for name in (*_CLUSTER_VARIABLES, *default_names) if name in os.environ
        }
        with clean_env():
            os.environ.update(inherited)
            yield

    def select_device(self, device: str | None, note: NoteCallback) -> Self:
        """`note` is unused: each job resolves the device on its node, and logs any fallback."""
        return self if device is None else replace(self, device=device)

    def check_directory(self, study_directory: Path) -> None:
        """Accept any directory, since `run` waits for the jobs of an earlier run."""

    def _submit_array(self, tasks: Sequence[Task], tracker: JobTracker) -> None:
        import submitit
        from submitit.core.utils import FailedJobError

        options = self._build_sbatch_options(include_gpus=tasks[0].can_use_gpu)
        cpu_count = options.pop("cpus-per-task", None) or options.pop("cpus-per-gpu", self.cpus)
        executor = submitit.SlurmExecutor(tracker.directory, max_num_timeout=_MAX_TIMEOUT_COUNT)
        executor.update_parameters(
            job_name=tracker.register_array(tasks),
            partition=self.partition,
            time=self.minutes,
            cpus_per_task=cpu_count,
            array_parallelism=self.jobs or _MAX_ARRAY_SIZE,
            signal_delay_s=min(90, 15 * self.minutes),
            stderr_to_stdout=True,
            srun_args=[f"--cpus-per-task={cpu_count}"],
            additional_parameters={"requeue": True} | options,
        )
        for task in tasks:
            task.mark_submitted()  # Clears an earlier attempt's failure, in case this job never starts.
        try:
            with self._isolate_environment():
                executor.map_array(_RequeueableJob(self.device), tasks)
        except FailedJobError as error:
            cause = " ".join(str(error).split()).replace("sbatch: error: ", "")
            raise InputError(
                f"Slurm rejected the jobs ({cause}). Check --partition, --time, --gpus and --cpus."
            ) from error

    def run(self, tasks: Sequence[Task]) -> Generator[Task, None, None]:
        """Yield each task as it ends. A task that already has an active job is not submitted again."""
        tracker = JobTracker(tasks[0].study_directory)
        unfinished_names = {task.name for task in tasks}
        tracker.wait_for_completing_jobs(unfinished_names)
        active_jobs = tracker.query_active_jobs()
        new_tasks = [task for task in tasks if task.name not in active_jobs and not task.is_done]
        try:
            for array_tasks in batched(new_tasks, _MAX_ARRAY_SIZE):
                self._submit_array(array_tasks, tracker)
            for task in tracker.wait_for_tasks(tasks):
                unfinished_names.remove(task.name)
                yield task
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            tracker.cancel_jobs(unfinished_names)
            raise
