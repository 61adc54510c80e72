"""The arms of an exposure study: the outlier classes of each, and its cells."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_count
from openset_oracle.detectors.requests import parse_requests
from openset_oracle.studies.execution.results import Cell
from openset_oracle.studies.execution.tasks import ScoredSplit
from openset_oracle.studies.execution.workspace import TrainingOptions, Workspace
from openset_oracle.studies.outlier_exposure.config import ExposureConfig
from openset_oracle.studies.outlier_exposure.design import StudyDesign
from openset_oracle.studies.outlier_exposure.statistics import Arm

# A selection overfits the noise of the seeds that it was made with, so it is evaluated with other seeds.
_EVALUATION_SEED_OFFSET = 1_000_000


class Trial(NamedTuple):
    """One training run of an arm, with the outlier `classes` that it uses."""

    target: str
    seed: int
    arm: Arm
    classes: list[str]


@dataclass(frozen=True)
class ArmCell(Cell):
    """A trial, scored on one split."""

    trial: Trial

    @property
    def split(self) -> ScoredSplit:
        return self.score_task.split

    @property
    def title(self) -> str:
        suffix = ", on val" if self.split == "val" else ""
        return f"{self.trial.target}, {self.trial.arm}, seed {self.trial.seed}{suffix}"


def list_subset_sizes(class_count: int) -> list[int]:
    """Return the terms of 1, 2, 3, 4, 6, 8, 12, ... that are below `class_count`."""
    sizes = [factor << exponent for exponent in range(class_count.bit_length()) for factor in (1, 3)]
    return sorted(size for size in sizes if size < class_count)


def _shuffle_classes(classes: Sequence[str], seed: int) -> list[str]:
    return [classes[index] for index in np.random.default_rng(seed).permutation(len(classes))]


def generate_initial_trials(config: ExposureConfig, design: StudyDesign) -> Iterator[Trial]:
    """Yield the trials that do not depend on any result."""
    classes = design.outlier_classes
    for target in design.targets:
        for seed in config.seeds:
            classes_by_arm = {Arm("all"): classes, Arm("untrained"): classes}
            for omitted in classes:
                classes_by_arm[Arm("without", omitted)] = [name for name in classes if name != omitted]
            if config.alone or config.grow:
                classes_by_arm[Arm("grown", size=len(classes))] = classes
            if config.alone:
                classes_by_arm |= {Arm("alone", name): [name] for name in classes}
            if config.grow:
                shuffled_classes = _shuffle_classes(classes, seed)
                for size in list_subset_sizes(len(classes)):
                    classes_by_arm[Arm("grown", size=size)] = shuffled_classes[:size]
            for arm, arm_classes in classes_by_arm.items():
                yield Trial(target, seed, arm, arm_classes)


def generate_candidate_trials(
    config: ExposureConfig, design: StudyDesign, target: str, harmful_classes: list[str]
) -> Iterator[Trial]:
    """Yield trials without the first 0, 1, 2, 3, 4, 6, ... and all of `harmful_classes`, if there are any."""
    if not harmful_classes:
        return
    for omitted_count in [0, *list_subset_sizes(len(harmful_classes)), len(harmful_classes)]:
        classes = [name for name in design.outlier_classes if name not in harmful_classes[:omitted_count]]
        for seed in config.seeds:
            yield Trial(target, seed, Arm("candidate", size=len(classes)), classes)


def generate_evaluation_trials(
    config: ExposureConfig, design: StudyDesign, target: str, selected_classes: list[str]
) -> Iterator[Trial]:
    """Yield trials that compare `selected_classes` with all the classes and with a random subset."""
    classes = design.outlier_classes
    for study_seed in config.seeds:
        seed = study_seed + _EVALUATION_SEED_OFFSET
        yield Trial(target, seed, Arm("all-again"), classes)
        yield Trial(target, seed, Arm("selected"), selected_classes)
        yield Trial(target, seed, Arm("random"), _shuffle_classes(classes, seed)[: len(selected_classes)])


def compute_sample_count(config: ExposureConfig, design: StudyDesign, trials: Iterable[Trial]) -> int:
    """Return the outlier image count of the smallest of `trials`, or `outlier_samples` if that is lower."""
    available_count = min(sum(design.class_sizes[name] for name in trial.classes) for trial in trials)
    sample_count = min(available_count, config.training_options.get("outlier_samples", available_count))
    if sample_count < len(design.class_sizes):
        if sample_count == available_count:
            hint = f"Remove {design.smallest_class}, the smallest class."
        else:
            hint = "Raise --outlier-samples."
        raise InputError(
            f"every arm would have {format_count(sample_count, 'outlier')}, for "
            f"{len(design.class_sizes)} classes. {hint}"
        )
    return sample_count


def _configure_trial(
    config: ExposureConfig, design: StudyDesign, trial: Trial, sample_count: int
) -> tuple[TrainingOptions, str]:
    """Return the training options and the detector of `trial`."""
    options: TrainingOptions = config.training_options | {
        "known": trial.target,
        "seed": trial.seed,
        "exposed": trial.classes,
        "outlier_samples": sample_count,
    }
    settings = options["settings"]
    if trial.arm.kind == "untrained":
        return options | {"settings": settings | {"epochs": 0, "min_steps": 0}}, "centre"
    if trial.arm.kind in ("alone", "grown") and options["objective"] != "hsc":
        settings = {name: value for name, value in settings.items() if name not in design.objective_settings}
        return options | {"objective": "hsc", "settings": settings}, "norm"
    return options, design.detector


def _list_scored_splits(config: ExposureConfig, arm: Arm) -> list[ScoredSplit]:
    if arm.kind == "candidate":
        return ["val"]
    return ["test", "val"] if config.select and arm.kind in ("all", "without") else ["test"]


def create_cells(
    config: ExposureConfig,
    design: StudyDesign,
    trials: Sequence[Trial],
    max_sample_count: int,
    workspace: Workspace,
) -> list[ArmCell]:
    """Return the cells of `trials`. A target's trials have one sample count, at most `max_sample_count`."""
    sample_counts = {}
    for target in {trial.target for trial in trials}:
        target_trials = [trial for trial in trials if trial.target == target]
        sample_counts[target] = min(max_sample_count, compute_sample_count(config, design, target_trials))
    configurations = [
        _configure_trial(config, design, trial, sample_counts[trial.target]) for trial in trials
    ]
    train_tasks = workspace.create_train_tasks([options for options, _ in configurations])

    cells = []
    for trial, train_task, (_, detector) in zip(trials, train_tasks, configurations, strict=True):
        requests = parse_requests([detector])
        options = {"detectors": detector, "seed": trial.seed, "bootstrap": 0}
        for split in _list_scored_splits(config, trial.arm):
            score_task = workspace.create_score_task(
                [train_task], requests, options, split=split, include_rows=True
            )
            cells.append(ArmCell(score_task, trial))
    return cells
