"""A study's output directory, which plans and names the tasks in it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from openset_oracle.common.atomic_writes import translate_write_errors
from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.progress import SILENT, ProgressReporter
from openset_oracle.featurestore.classes import parse_dataset_reference
from openset_oracle.studies.execution.code_digest import compute_code_digest
from openset_oracle.studies.execution.plan_cache import PlanCache
from openset_oracle.studies.execution.store_names import compute_digest, list_store_names
from openset_oracle.studies.execution.tasks import (
    LOG_DIRECTORY,
    SCORE_DIRECTORY,
    STORE_DIRECTORY,
    ExtendStoreTask,
    PretrainedTask,
    ScoredSplit,
    ScoreTask,
    StoreTask,
    TrainTask,
    select_plan_options,
)
from openset_oracle.studies.execution.user_detectors import UserDetector

if TYPE_CHECKING:
    from openset_oracle.datasets.loader import DatasetLoader
    from openset_oracle.detectors.requests import Request
    from openset_oracle.training.plan import Plan

type TrainingOptions = dict[str, Any]  # Those of `make_plan`, `scores`, and a `PretrainedTask`'s.


def _list_datasets(trainings: Iterable[TrainingOptions]) -> list[str]:
    """Return the distinct data sets that `trainings` load, with their outliers and unknown sets."""
    datasets = set()
    for options in trainings:
        datasets.update([options["dataset"], *options.get("unknown", ())])
        # A change of a local model's files requires replanning too.
        if Path(options.get("pretrained", "")).is_absolute():
            datasets.add(options["pretrained"])
        if "outliers" in options:
            datasets.add(parse_dataset_reference(options["outliers"])[0])
    return sorted(datasets)


def _check_dataset_names(datasets: Iterable[str]) -> None:
    from openset_oracle.datasets.sources import BUILT_IN_DATASETS

    for name in datasets:
        if name not in BUILT_IN_DATASETS and not Path(name).is_absolute():
            raise InputError(
                f"datasets: {name!r} is not a built-in data set ({', '.join(BUILT_IN_DATASETS)}). "
                f"For a directory, write ./{name}"
            )


class Workspace:
    """The output directory of a study.

    Args:
        output: The directory, which is created when the first tasks are.
        data_dir: The directory of the built-in data sets, or None for the default.
        reporter: Receives the diagnostics of loading the data sets.
        is_dry_run: If true, nothing is written or downloaded, and `missing_datasets` records the download
            directory of each data set that is not on disk.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        data_dir: str | os.PathLike[str] | None,
        reporter: ProgressReporter,
        is_dry_run: bool,
    ) -> None:
        self.path = Path(output).expanduser().resolve()
        if not self.path.parent.is_dir() or self.path.is_file():
            raise InputError(
                f"{output} cannot be the study's output directory: it is a file, or its parent directory "
                "does not exist. Choose another path."
            )
        self.is_dry_run = is_dry_run
        self.missing_datasets: dict[str, Path] = {}
        self._data_directory = None if data_dir is None else Path(data_dir).expanduser().resolve()
        self._reporter = ProgressReporter(note=reporter.note)
        self._code_digest = compute_code_digest()
        self._plan_cache = PlanCache(self.path / "plan.json", self._code_digest, self._data_directory)
        self._loader: DatasetLoader | None = None
        self._loaded_datasets: set[str] = set()

    def get_loader(self) -> "DatasetLoader":
        """Return the loader for planning, which keeps the most recent images in memory."""
        from openset_oracle.datasets.loader import DatasetLoader

        if self._loader is None:
            scratch_directory = self.path if self.path.is_dir() else self.path.parent
            on_missing = self.missing_datasets.__setitem__ if self.is_dry_run else None
            self._loader = DatasetLoader(self._data_directory, scratch_directory, self._reporter, on_missing)
        return self._loader

    def get_or_compute[Value](
        self, inputs: Any, trainings: Iterable[TrainingOptions], compute: Callable[[], Value]
    ) -> Value:
        """Return the result of a planning step, from plan.json if that is current.

        Args:
            inputs: JSON-like values that, with the data, determine the result.
            trainings: The options that name the data sets which `compute` loads.
            compute: Returns a JSON-like value. A cached tuple is returned as a list.
        """
        datasets = _list_datasets(trainings)

        def compute_from_data() -> Value:
            _check_dataset_names(datasets)
            self._loaded_datasets.update(datasets)
            return compute()

        return self._plan_cache.get_or_compute(inputs, datasets, compute_from_data)

    def find_download_error(self, dataset: str) -> str | None:
        """Download the built-in `dataset` if necessary, and return the cause if that fails."""
        try:
            self.get_or_compute(
                dataset, [{"dataset": dataset}], lambda: self.get_loader().load_dataset(dataset, None).name
            )
        except InputError as error:
            return str(error)
        return None

    def make_training_plan(self, options: TrainingOptions) -> "Plan":
        """Plan a training as `train` does, which validates all of `options` against the data."""
        from openset_oracle.training.network_scores.runs import check_plan_scores
        from openset_oracle.training.network_scores.settings import parse_scores
        from openset_oracle.training.planning import make_plan

        with prefix_errors(f"datasets: {Path(options['dataset']).name}, known: {options['known']}"):
            plan = make_plan(loader=self.get_loader(), reporter=SILENT, **select_plan_options(options))
            if len(plan.known_classes) == len(plan.images.classes) and not plan.unknown_sets:
                raise InputError(
                    "every class is known. Leave at least one class unknown, or add the key unknown."
                )
            if "pretrained" not in options:
                check_plan_scores(plan, parse_scores(options.get("scores")))
        return plan

    def _compute_store_names(self, trainings: Sequence[TrainingOptions]) -> list[list[str]]:
        """Return the result of `list_store_names` for each of `trainings`."""
        names = []
        excluded_by_draw: dict[tuple[str, str], list[int]] = {}
        for options in trainings:
            plan = self.make_training_plan(options)
            excluded_classes = plan.outliers.excluded_classes.tolist() if plan.outliers else []
            draw = options["dataset"], options["known"]
            if excluded_by_draw.setdefault(draw, excluded_classes) != excluded_classes:
                raise InputError(
                    f"some columns use classes of {plan.images.name} as outliers, so they would be tested "
                    "on other unknown classes than the rest. Move them to a separate study."
                )
            names.append(list_store_names(plan, options))
        return names

    def _create_store_task(self, names: Sequence[str], options: TrainingOptions) -> StoreTask:
        paths: dict[str, Any] = {"study_directory": self.path, "data_directory": self._data_directory}
        if "pretrained" in options:
            return PretrainedTask(name=names[0], options=options, **paths)
        training_options = {key: value for key, value in options.items() if key not in ("unknown", "scores")}
        train_task = TrainTask(name=names[0], options=training_options, **paths)
        if len(names) == 1:
            return train_task
        return ExtendStoreTask(name=names[1], options=options, dependencies=(train_task,), **paths)

    def create_train_tasks(self, trainings: Sequence[TrainingOptions]) -> list[StoreTask]:
        """Return the last task of each of `trainings`. Equal plans have the same name and store.

        Unknown sets and network scores are added by a further task, so that changing them retrains nothing.
        """
        names = self.get_or_compute(trainings, trainings, lambda: self._compute_store_names(trainings))
        tasks = list(map(self._create_store_task, names, trainings))
        if self.is_dry_run:
            self._find_missing_datasets(tasks)
        else:
            self._plan_cache.save()
        self._loader = None  # Frees the images before the workers load their own.
        return tasks

    def _find_missing_datasets(self, tasks: Sequence[StoreTask]) -> None:
        """Load the data sets of pending `tasks` that planning skipped because plan.json was current."""
        for dataset in _list_datasets(task.options for task in tasks if not task.is_done):
            is_downloadable = dataset != "digits" and not Path(dataset).is_absolute()
            if is_downloadable and dataset not in self._loaded_datasets:
                self.get_loader().load_dataset(dataset, None)

    def create_score_task(
        self,
        train_tasks: Sequence[StoreTask],
        requests: Sequence["Request"],
        options: Mapping[str, Any],
        *,
        split: ScoredSplit = "test",
        include_rows: bool = False,
        user_detectors: Sequence[UserDetector] = (),
        val_set_indices: Sequence[int] | None = None,
    ) -> ScoreTask:
        """Return the task that scores the stores of `train_tasks`.

        Args:
            train_tasks: The task of the nominal store, and optionally that of its oracle representation.
            requests: The parsed `options["detectors"]`, so that the name covers groups and defaults.
            options: Keyword arguments of `score`.
            split: The rows to score.
            include_rows: Whether the score file has a score for each row.
            user_detectors: Further detectors. The name covers their code.
            val_set_indices: As for `ScoreTask`.
        """
        detectors = [[request.text, request.settings] for request in requests]
        detectors += [[detector.reference, detector.code_digest] for detector in user_detectors]
        store_names = [task.name for task in train_tasks]
        inputs = [self._code_digest, store_names, {**options, "detectors": detectors}, split, include_rows]
        inputs.append(val_set_indices)
        return ScoreTask(
            name=f"{store_names[0]}_{compute_digest(inputs)}",
            study_directory=self.path,
            options=dict(options),
            dependencies=tuple(train_tasks),
            split=split,
            include_rows=include_rows,
            user_detectors=tuple(user_detectors),
            val_set_indices=val_set_indices,
        )

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the subdirectories, and exclude other studies from the directory during the block."""
        from filelock import FileLock, Timeout

        with translate_write_errors(self.path):
            for name in (STORE_DIRECTORY, SCORE_DIRECTORY, LOG_DIRECTORY):
                (self.path / name).mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock", timeout=0).acquire()
        except Timeout:
            raise InputError(f"another study is running in {self.path}. Wait for it, or stop it.") from None
        with lock:
            yield
