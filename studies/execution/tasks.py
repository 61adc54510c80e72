"""The task types of a study. Each writes one file, whose name contains a hash of all its inputs."""

import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import SILENT, ProgressReporter
from openset_oracle.common.text import escape_control_characters
from openset_oracle.studies.execution.score_files import write_score_file
from openset_oracle.studies.execution.status import TaskStatus, read_status, write_status
from openset_oracle.studies.execution.store_names import list_store_names
from openset_oracle.studies.execution.user_detectors import UserDetector, import_user_detectors

if TYPE_CHECKING:
    import torch

    from openset_oracle.datasets.loader import DatasetLoader
    from openset_oracle.training.plan import Plan

STORE_DIRECTORY, SCORE_DIRECTORY, LOG_DIRECTORY = "stores", "scores", "logs"
_PROGRESS_LOG_INTERVAL_SECONDS = 10

type ScoredSplit = Literal["test", "val"]


class Resources(NamedTuple):
    """The device and the thread count that a task may use. None selects the default."""

    device: str | None = None
    thread_count: int | None = None


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A unit of work, which is done once its output file exists.

    Args:
        name: The stem of the task's output file, log and status record.
        study_directory: The study's output directory.
        options: Keyword arguments of the function that the task calls.
        dependencies: The tasks whose stores this one reads.
    """

    can_use_gpu: ClassVar[bool]

    name: str
    study_directory: Path
    options: dict[str, Any]
    dependencies: tuple["StoreTask", ...] = ()

    @property
    @abstractmethod
    def output_path(self) -> Path:
        """The file that the task writes atomically."""

    @property
    @abstractmethod
    def action(self) -> str:
        """The task's label in a dry run's listing."""

    @abstractmethod
    def execute(self, resources: Resources, reporter: ProgressReporter) -> None:
        """Write `output_path`, or raise an exception."""

    @property
    def is_done(self) -> bool:
        return self.output_path.is_file()

    @property
    def pending_tasks(self) -> list["Task"]:
        """The tasks to run for this output, in order. A finished task does not need its dependencies."""
        if self.is_done:
            return []
        return [*(task for dependency in self.dependencies for task in dependency.pending_tasks), self]

    @property
    def log_path(self) -> Path:
        """The log, which is only for people to read."""
        return self.study_directory / LOG_DIRECTORY / f"{self.name}.log"

    @property
    def status_path(self) -> Path:
        """The status record, which is deleted when the task is done."""
        return self.study_directory / LOG_DIRECTORY / f"{self.name}.status.json"

    def append_log(self, *lines: str) -> None:
        with self.log_path.open("a", encoding="utf-8") as log:
            log.writelines(f"{escape_control_characters(line)}\n" for line in lines)

    def get_status(self) -> TaskStatus:
        return TaskStatus("done") if self.is_done else read_status(self.status_path)

    def get_failure_cause(self) -> str:
        """Return the reason why the task has no output after its runner has finished."""
        status = self.get_status()
        return status.cause or f"the task has no output, and its last recorded state is '{status.state}'."

    def mark_submitted(self) -> None:
        write_status(self.status_path, TaskStatus("submitted"))
        self.append_log("Submitted to Slurm.")

    def mark_running(self) -> None:
        write_status(self.status_path, TaskStatus("running"))
        self.append_log(f"Started at {time.strftime('%Y-%m-%d %H:%M:%S')}.")

    def mark_failed(self, cause: str) -> None:
        write_status(self.status_path, TaskStatus("failed", escape_control_characters(cause)))
        self.append_log(f"Error: {cause}")

    def mark_done(self) -> None:
        self.status_path.unlink(missing_ok=True)
        self.append_log("Done.")


def select_plan_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the `options` that `make_plan` takes. It plans the data of a pretrained model too."""
    return {key: value for key, value in options.items() if not key.startswith(("pretrained", "scores"))}


@lru_cache(1)
def get_worker_loader(data_directory: Path | None, scratch_directory: Path) -> "DatasetLoader":
    """Return a loader that keeps the images in memory between a worker's consecutive tasks."""
    from openset_oracle.datasets.loader import DatasetLoader

    return DatasetLoader(data_directory, scratch_directory, SILENT)


@dataclass(frozen=True, kw_only=True)
class StoreTask(Task):
    """A task that runs an encoder and writes a store."""

    can_use_gpu = True

    data_directory: Path | None = None

    @property
    def output_path(self) -> Path:
        return self.study_directory / STORE_DIRECTORY / f"{self.name}.h5"

    def execute(self, resources: Resources, reporter: ProgressReporter) -> None:
        import torch

        from openset_oracle.training.devices import resolve_device
        from openset_oracle.training.planning import make_plan

        if resources.thread_count:
            torch.set_num_threads(resources.thread_count)
        loader = get_worker_loader(self.data_directory, self.output_path.parent)
        plan = make_plan(loader=loader, reporter=reporter, **select_plan_options(self.options))
        if self.name != list_store_names(plan, self.options)[-1]:
            raise InputError("the images, the model or the code changed after planning. Run the study again.")
        self.write_store(plan, resolve_device(resources.device, reporter.note), reporter)

    @abstractmethod
    def write_store(self, plan: "Plan", device: "torch.device", reporter: ProgressReporter) -> None:
        """Write `output_path` for the data of `plan`, with the encoder on `device`."""


@dataclass(frozen=True, kw_only=True)
class TrainTask(StoreTask):
    """Train an encoder and write its store. `options` are keyword arguments of `make_plan`."""

    @property
    def action(self) -> str:
        return "train oracle" if self.options["all_classes"] else "train"

    def write_store(self, plan: "Plan", device: "torch.device", reporter: ProgressReporter) -> None:
        from openset_oracle.training.run import run_plan

        run_plan(plan, self.output_path, device, True, reporter)


@dataclass(frozen=True, kw_only=True)
class ExtendStoreTask(StoreTask):
    """Copy the store of the dependency, with any `options["unknown"]` data sets and `options["scores"]`."""

    @property
    def action(self) -> str:
        return "add unknown sets" if "unknown" in self.options else "add scores"

    def write_store(self, plan: "Plan", device: "torch.device", reporter: ProgressReporter) -> None:
        from openset_oracle.extraction.options import EncodingOptions
        from openset_oracle.extraction.trained_run import extend_run
        from openset_oracle.training.devices import isolate_torch_state
        from openset_oracle.training.network_scores.settings import parse_scores

        scores = parse_scores(self.options.get("scores"))
        with isolate_torch_state(device, seed=0):
            extend_run(
                self.dependencies[0].output_path,
                [plan.images, *plan.unknown_sets] if scores else plan.unknown_sets,
                None,  # The plan's data sets have their groups.
                self.data_directory,
                self.output_path,
                force=True,
                options=EncodingOptions(
                    device, "float32", None, self.output_path.parent, reporter, scores=scores
                ),
                partition=plan.partition,
            )


@dataclass(frozen=True, kw_only=True)
class PretrainedTask(StoreTask):
    """Write the store of the model `options["pretrained"]`, at `options["pretrained_image_size"]` if any."""

    @property
    def action(self) -> str:
        return "extract"

    def write_store(self, plan: "Plan", device: "torch.device", reporter: ProgressReporter) -> None:
        from openset_oracle.extraction.pipeline import extract

        data_keys = ("known", "unknown", "partition", "partition_seed", "group", "scores")
        extract(
            self.options["pretrained"],
            self.options["dataset"],
            self.output_path,
            image_size=self.options.get("pretrained_image_size"),
            data_dir=self.data_directory,
            device=str(device),
            force=True,
            progress=reporter.progress,
            note=reporter.note,
            **{key: self.options[key] for key in data_keys if key in self.options},
        )


@dataclass(frozen=True, kw_only=True)
class ScoreTask(Task):
    """Score the store of the first dependency, with that of the second, if any, as its oracle representation.

    Args:
        options: Keyword arguments of `score`.
        split: The rows to score.
        include_rows: Whether the score file has the first detector's score for each row.
        user_detectors: Further detectors, which the worker imports.
        val_set_indices: The indices, among the store's added unknown sets, of the only ones whose val rows
            are used. None uses all unknown val rows.
    """

    can_use_gpu = False

    split: ScoredSplit = "test"
    include_rows: bool = False
    user_detectors: tuple[UserDetector, ...] = ()
    val_set_indices: Sequence[int] | None = None

    @property
    def output_path(self) -> Path:
        return self.study_directory / SCORE_DIRECTORY / f"{self.name}.npz"

    @property
    def action(self) -> str:
        return "score"

    def execute(self, resources: Resources, reporter: ProgressReporter) -> None:
        from openset_oracle.featurestore.reader import open_store
        from openset_oracle.scoring.pipeline import score
        from openset_oracle.studies.execution.val_sets import restrict_val_unknowns

        # Relative names keep absolute paths out of the score file: the directory may be moved or shared.
        store, *oracle_stores = (
            replace(open_store(task.output_path), name=f"{STORE_DIRECTORY}/{task.output_path.name}")
            for task in self.dependencies
        )
        if self.val_set_indices is not None:
            store, *oracle_stores = restrict_val_unknowns([store, *oracle_stores], self.val_set_indices)
        if self.split == "val":
            store = replace(store, splits={"train": store.splits["train"], "test": store.splits["val"]})
        with import_user_detectors(self.user_detectors) as functions:
            report = score(
                store,
                scores=functions,
                oracle_rep=oracle_stores[0] if oracle_stores else None,
                threads=resources.thread_count,
                progress=reporter.update,
                **self.options,
            )
        write_score_file(self.output_path, report, len(store.splits["train"]), self.include_rows)


def _create_log_reporter(task: Task) -> ProgressReporter:
    last_log_time = time.monotonic()

    def log_progress(step: str, fraction: float, detail: str) -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time >= _PROGRESS_LOG_INTERVAL_SECONDS:
            task.append_log(f"{step} {fraction:.0%} {detail}")
            last_log_time = time.monotonic()

    return ProgressReporter(log_progress, task.append_log)


def run_task(task: Task, resources: Resources) -> None:
    """Execute `task` with `resources` unless it is done. An exception is recorded in its status."""
    try:
        if not task.is_done:
            task.mark_running()
            task.execute(resources, _create_log_reporter(task))
        task.mark_done()
    except InputError as error:
        task.mark_failed(str(error))
    except Exception as error:
        task.append_log(*traceback.format_exc().splitlines())
        task.mark_failed(repr(error))
