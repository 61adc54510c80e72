"""`--select`: choose each target's outlier classes on the val split, and evaluate that choice."""

from collections.abc import Callable, Sequence

from openset_oracle.studies.outlier_exposure.arms import (
    ArmCell,
    Trial,
    generate_candidate_trials,
    generate_evaluation_trials,
)
from openset_oracle.studies.outlier_exposure.config import ExposureConfig
from openset_oracle.studies.outlier_exposure.design import StudyDesign
from openset_oracle.studies.outlier_exposure.statistics import (
    Selection,
    find_harmful_candidates,
    select_best_candidate,
)
from openset_oracle.studies.outlier_exposure.summary import load_runs


def _are_done(cells: Sequence[ArmCell]) -> bool:
    return all(cell.is_done for cell in cells)


def select_outlier_classes(
    config: ExposureConfig,
    design: StudyDesign,
    initial_cells: Sequence[ArmCell],
    run_trials: Callable[[list[Trial]], list[ArmCell]],
) -> list[Selection]:
    """Return each target's selection, or an empty list if any cell that it depends on is not done.

    Args:
        config: The study.
        design: Its targets and outlier classes.
        initial_cells: The cells of `generate_initial_trials`.
        run_trials: Runs further trials, and returns their cells.
    """
    if not _are_done(initial_cells):
        return []

    candidate_trials: list[Trial] = []
    for target, target_runs in load_runs(initial_cells, "val").items():
        harmful_classes = find_harmful_candidates(target_runs, design.min_class_count)
        candidate_trials += generate_candidate_trials(config, design, target, harmful_classes)
    candidate_cells = run_trials(candidate_trials)
    if not _are_done(candidate_cells):
        return []

    candidate_classes = {(trial.target, trial.arm): trial.classes for trial in candidate_trials}
    selected_classes = dict.fromkeys(design.targets, design.outlier_classes)
    evaluation_trials: list[Trial] = []
    for target, target_runs in load_runs(candidate_cells, "val").items():
        selected_classes[target] = candidate_classes[target, select_best_candidate(target_runs)]
        if len(selected_classes[target]) < len(design.outlier_classes):
            evaluation_trials += generate_evaluation_trials(config, design, target, selected_classes[target])
    evaluation_cells = run_trials(evaluation_trials)
    if not _are_done(evaluation_cells):
        return []

    sample_counts = {
        cell.trial.target: cell.score_task.dependencies[0].options["outlier_samples"]
        for cell in evaluation_cells
    }
    return [
        Selection(target, classes, sample_counts.get(target)) for target, classes in selected_classes.items()
    ]
