"""`discover`: learn known val rows against an unlabelled batch, and report what is new in the batch."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.progress import SILENT, NoteCallback, ProgressReporter
from openset_oracle.detectors.adaptive.learner import AdaptiveState
from openset_oracle.detectors.base import ExecutionContext
from openset_oracle.detectors.method import FitScoreMethod, FittedMethod
from openset_oracle.detectors.requests import parse_requests
from openset_oracle.featurestore.classes import ClassSelection
from openset_oracle.featurestore.detector_file import is_detector_file
from openset_oracle.featurestore.formats.base import DecimalSeparator
from openset_oracle.featurestore.importing.new_rows import find_input_store
from openset_oracle.featurestore.importing.text_rows import is_text_sequence
from openset_oracle.featurestore.reader import Source, open_store
from openset_oracle.scoring.discoveries import novel_rows
from openset_oracle.scoring.discoveries.batch import UnlabelledBatch, read_batch
from openset_oracle.scoring.discoveries.drift import detect_drift
from openset_oracle.scoring.discoveries.inference import count_repeated_rows, infer_novelty
from openset_oracle.scoring.discoveries.learning import Learner, Split, select_known_rows, split_rows
from openset_oracle.scoring.discoveries.ranks import ScoredRows, compute_q_values
from openset_oracle.scoring.discoveries.result import Discovery, rank_rows
from openset_oracle.scoring.execution import Job, TaskProgressCallback, create_job
from openset_oracle.scoring.serving.conformal import check_keep, check_unit_count
from openset_oracle.scoring.serving.detector import CalibratedDetector
from openset_oracle.scoring.serving.inputs import InputOptions, is_image_input
from openset_oracle.scoring.serving.reference import load_reference_store

_METHOD_NAME = "adaptive"
# In a larger batch, the calibration rows are too few to weaken the ranking.
_MAX_RERANKED_ROW_COUNT = 30_000
_MIN_DRIFT_ROW_COUNT = 10
# With more copies of the store's rows, not all the rows have shifted.
_MAX_DRIFT_COPY_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class _BatchStatistics:
    """The statistics of a whole batch. The fields are as in `Discovery`."""

    scores: np.ndarray
    p_values: np.ndarray
    q_values: np.ndarray
    nearest: np.ndarray
    state: AdaptiveState
    min_p_value: float
    fraction: float = 0.0
    fraction_low: float = 0.0
    drift: bool = False
    known_proportions: dict[str, float] | None = None


def discover(
    store: Source,
    inputs: Any = None,
    *,
    fdr: float = 0.1,
    groups: Any = None,
    known: ClassSelection | None = None,
    seed: int = 0,
    threads: int | None = None,
    allow_pickle: bool = False,
    decimal: DecimalSeparator | None = None,
    device: str | None = None,
    progress: TaskProgressCallback | None = None,
    note: NoteCallback = SILENT.note,
) -> Discovery:
    """Count, flag and cluster the rows of unknown classes in an unlabelled batch.

    Args:
        store: A path, an open `Store`, or a dictionary with the keys of a plain dump, with known val rows.
        inputs: The batch, as for `predict`. By default, the test rows of `store` without their labels.
        fdr: The false discovery rate: the expected fraction of known rows among the flagged ones.
        groups: The group of each row, such as its patient, or a regular expression that finds it in the row's
            id. By default, the groups of `inputs`, if it has any.
        known: The known classes, for a dump that does not record them.
        seed: Seeds the choice of the calibration rows, and the learner.
        threads: The number of threads, which never changes a result. By default, all available cores.
        allow_pickle: Whether `inputs` may be a pickle, which can run arbitrary code.
        decimal: As for `import_features`.
        device: Where to encode images or texts, as for `encode_images`.
        progress: Called with the name of the current task and its completed fraction.
        note: Called with each message about the images or the device.

    Raises:
        InputError: An argument is invalid, or the store has too few known val rows.
    """
    if not isinstance(fdr, float | np.floating) or not 0 < fdr < 1:
        raise InputError(f"--fdr must be a fraction between 0 and 1, such as 0.1; got {fdr!r}.")
    if isinstance(store, str | os.PathLike) and is_detector_file(Path(store).expanduser()):
        raise InputError(f"{store} is a detector file, which has no val rows to learn from. Pass its store.")
    job = create_job(parse_requests([_METHOD_NAME]), seed, 0, threads, progress)
    opened_store = open_store(store)
    if inputs is None and "test" not in opened_store.splits:
        raise InputError(f"{opened_store.name} has no test rows. Give the batch as INPUT.")
    reference = load_reference_store(opened_store, known, job)
    with prefix_errors(reference.name):
        known_rows = select_known_rows(reference)
    options = InputOptions(allow_pickle, decimal, device, ProgressReporter(job.reporter.progress, note))
    batch = read_batch(reference, opened_store if inputs is None else inputs, groups, options)
    split = split_rows(known_rows, batch)
    learner = Learner(reference, known_rows.context, split.training_rows)
    statistics = _analyze_batch(learner, split, batch, fdr, job)
    scores, is_ranked = statistics.scores, batch.is_first & ~split.is_copy
    # The correction for changed class proportions requires the scores of the calibration rows.
    if statistics.known_proportions is None and 0 < is_ranked.sum() <= _MAX_RERANKED_ROW_COUNT:
        ranker = Learner(reference, known_rows.context, known_rows.held_out)
        scores[is_ranked] = ranker.fit_rows(batch, is_ranked, reference.workers).scores
        scores = scores[batch.first_indices]
    scores[split.is_copy] = scores.min()

    flagged = (statistics.q_values <= fdr) & (not statistics.drift)
    ranking = rank_rows(flagged, scores)
    top_rows, novel_count = [], int(flagged.sum())
    if statistics.fraction_low > 0 and not statistics.drift:
        unknown_count = round(statistics.fraction * len(batch))
        precisions = novel_rows.estimate_precisions(np.sort(statistics.q_values), statistics.fraction)
        top_rows = novel_rows.list_top_rows(precisions, unknown_count)
        novel_count = novel_rows.count_novel_rows(precisions, unknown_count, novel_count)
    numbers, distances = novel_rows.cluster_rows(
        batch, ranking[:novel_count], statistics.state, job.seed, reference.workers
    )
    has_texts = batch.texts is not None
    sources = [store, *(inputs if isinstance(inputs, list | tuple) else [inputs])]
    if reference.encoder.takes_texts and is_text_sequence(inputs):
        sources = [store]
    return Discovery(
        store=reference.name,
        fdr=float(fdr),
        unknown_fraction=None if statistics.drift else statistics.fraction,
        unknown_fraction_low=None if statistics.drift else statistics.fraction_low,
        drift=statistics.drift,
        known_proportions=statistics.known_proportions,
        top_rows=top_rows,
        clusters=novel_rows.describe_clusters(batch, numbers, distances, statistics.nearest, flagged),
        calibration_rows=len(split.calibration),
        min_p_value=statistics.min_p_value,
        notes=list(map(str, reference.log)),
        ids=batch.ids,
        nearest=statistics.nearest,
        scores=scores,
        p_values=statistics.p_values,
        q_values=statistics.q_values,
        flagged=flagged,
        cluster_numbers=numbers,
        texts=batch.texts,
        provenance=None if has_texts else _get_provenance(opened_store if inputs is None else inputs),
        input_paths=[
            Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)
        ],
        has_image_paths=not has_texts and is_image_input(inputs),
        _fit_detector=partial(_fit_detector, learner, split, batch, job),
    )


def _get_provenance(inputs: Any) -> Mapping[str, Any] | None:
    """Return where the images of `inputs` come from. The indices of plain latents are no store's ids."""
    if store := find_input_store(inputs):
        return store.provenance
    return {} if is_image_input(inputs) else None


def _analyze_batch(
    learner: Learner, split: Split, batch: UnlabelledBatch, fdr: float, job: Job
) -> _BatchStatistics:
    reference, calibration = learner.reference, split.calibration
    scores = learner.score_batch(split, batch, job.start_task("learning"))
    units = np.unique(calibration.unit_keys, return_inverse=True)[1]
    known_predicted = learner.predict_classes(calibration.features, batch.features)
    known = ScoredRows(scores.calibration, known_predicted, units, np.ones(len(units)))
    predicted = learner.predict_classes(batch.features, calibration.features)
    nearest, p_values = reference.classifier.get_names(predicted), np.ones(len(batch))
    is_uncalibrated = ~np.isin(predicted, known.predicted) & ~split.is_copy
    reference.log.extend(_list_diagnostics(batch, split, nearest[is_uncalibrated]))
    # The index of the row that represents each row in the test.
    tested_indices = np.arange(len(batch)) if split.has_chance_repeats else batch.first_indices
    row_counts = np.bincount(tested_indices, minlength=len(batch))
    is_tested = (row_counts > 0) & ~split.is_excluded & np.isin(predicted, known.predicted)
    if not (is_tested & ~split.is_copy).any():
        return _BatchStatistics(scores.batch, p_values, np.ones(len(batch)), nearest, scores.state, 1.0)
    val_group_size = 1 if calibration.groups is None else math.ceil(known.compute_unit_weight())
    batch_units = _assign_units(batch, predicted, val_group_size)
    tested = ScoredRows(scores.batch, predicted, batch_units, np.ones(len(batch))).select_rows(is_tested)
    inference = infer_novelty(known, calibration.labels, tested, job.seed)
    scores.batch[is_tested], p_values[is_tested] = inference.scores, inference.p_values
    p_values = np.where(split.is_copy, 1.0, p_values[tested_indices])
    q_values = compute_q_values(p_values)
    flagged_fraction = np.mean(q_values <= fdr)
    has_copies = (
        not split.has_chance_repeats and split.is_copy[batch.is_first].mean() > _MAX_DRIFT_COPY_FRACTION
    )
    is_drift_possible = len(tested) >= _MIN_DRIFT_ROW_COUNT and not has_copies
    drift = (
        is_drift_possible
        and max(inference.fraction_low, flagged_fraction) > 0
        and detect_drift(
            known,
            learner.compute_ambiguity(calibration.features),
            tested,
            learner.compute_ambiguity(batch.features)[is_tested],
        )
    )
    proportions = None
    if inference.class_weights is not None and not drift:
        fractions = np.bincount(calibration.labels, inference.class_weights) / len(calibration)
        labels = sorted(np.unique(calibration.labels), key=lambda label: -fractions[label])
        proportions = {reference.data.classes.names[label]: float(fractions[label]) for label in labels}
    unknown_count, unknown_count_low = count_repeated_rows(inference, row_counts[is_tested])
    fraction = max(unknown_count / len(batch), float(flagged_fraction * (1 - fdr)))
    fraction_low = unknown_count_low / len(batch)
    return _BatchStatistics(
        scores.batch[tested_indices],
        p_values,
        q_values,
        nearest,
        scores.state,
        inference.min_p_value,
        fraction,
        fraction_low,
        bool(drift),
        proportions,
    )


def _assign_units(batch: UnlabelledBatch, predicted: np.ndarray, val_group_size: int) -> np.ndarray:
    """Return each row's independent unit. Unrecorded groups are assumed to have `val_group_size` rows."""
    if batch.groups is not None:
        return batch.groups[batch.first_indices]
    indices, units = np.flatnonzero(batch.is_first), np.zeros(len(batch), int)
    units[indices[predicted[indices].argsort(kind="stable")]] = np.arange(len(indices)) // val_group_size
    return units[batch.first_indices]


def _list_diagnostics(batch: UnlabelledBatch, split: Split, uncalibrated: np.ndarray) -> list[Diagnostic]:
    """Return the notes on `batch`. `uncalibrated` has the class of each row that cannot be tested."""
    diagnostics = []
    if copy_count := int(split.is_copy.sum()):
        template = (
            "Counted as known: {row_count:count:row} with the same latents as a known row of the store."
        )
        diagnostics.append(Diagnostic("copied-rows", template, row_count=copy_count))
    if len(uncalibrated):
        template = (
            "Counted as known: {row_count:count:row} predicted as {names:list:4}, as no calibration row is. "
            "Supply more val rows of each class."
        )
        names = np.unique(uncalibrated).tolist()
        diagnostics.append(
            Diagnostic("uncalibrated-classes", template, row_count=len(uncalibrated), names=names)
        )
    if split.calibration.groups is not None and batch.groups is None:
        template = (
            "The store has groups and the batch has none, so its groups are assumed to be no larger than the "
            "val rows'. Give them with --group, or as an array named groups."
        )
        diagnostics.append(Diagnostic("no-batch-groups", template))
    return diagnostics


def _fit_detector(
    learner: Learner, split: Split, batch: UnlabelledBatch, job: Job, keep: float
) -> CalibratedDetector:
    check_keep(keep)
    calibration = split.calibration
    reference, (request,), groups = learner.reference, job.requests, calibration.groups
    unit_count = len(calibration) if groups is None else len(np.unique(groups))
    check_unit_count(unit_count, groups is not None, keep, " besides those that the detector learns from")
    if not (mask := batch.is_first & ~split.is_copy).any():
        raise InputError(
            "every row of the batch is a known row of the store, so there is nothing to adapt to."
        )
    state = learner.fit_sample(batch, mask, reference.workers)
    assert isinstance(request.method, FitScoreMethod)
    fitted = FittedMethod(request.name, request.method, {}, state)
    scores = fitted.compute_scores(calibration.features, ExecutionContext(reference.workers))
    return reference.create_detector(request, fitted, calibration, scores, keep, per_class=False)
