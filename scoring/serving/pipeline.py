"""`fit_detector` and `predict`: fit a method on a store, and calibrate it on known val rows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.detectors.base import (
    ExecutionContext,
    LabeledRows,
    MissingInputError,
)
from openset_oracle.detectors.custom import DetectorFunction, create_user_request
from openset_oracle.detectors.method import FitScoreMethod, FittedMethod
from openset_oracle.detectors.requests import Request, parse_requests
from openset_oracle.featurestore.classes import ClassSelection
from openset_oracle.featurestore.detector_file import is_detector_file
from openset_oracle.featurestore.formats.base import DecimalSeparator
from openset_oracle.featurestore.reader import Source
from openset_oracle.scoring.execution import Job, TaskProgressCallback, create_job
from openset_oracle.scoring.fitting import describe_duration, fit_method, resolve_request, run_detector
from openset_oracle.scoring.serving.conformal import check_keep, check_unit_count
from openset_oracle.scoring.serving.detector import CalibratedDetector, load_detector
from openset_oracle.scoring.serving.inputs import InputOptions, concatenate_blocks
from openset_oracle.scoring.serving.prediction import Prediction, concatenate_predictions
from openset_oracle.scoring.serving.reference import ReferenceStore, load_reference_store
from openset_oracle.scoring.tuning.tuner import Tuner

DEFAULT_DETECTOR = "knn"
DEFAULT_KEEP = 0.95


def fit_detector(
    store: Source,
    name: str = DEFAULT_DETECTOR,
    *,
    keep: float = DEFAULT_KEEP,
    per_class: bool = False,
    tune: bool = False,
    known: ClassSelection | None = None,
    seed: int = 0,
    threads: int | None = None,
    progress: TaskProgressCallback | None = None,
) -> CalibratedDetector:
    """Fit a detector on a store, and calibrate its threshold on known val rows.

    Args:
        store: A path, an open `Store`, or a dictionary with the keys of a plain dump. Test rows are unused.
        name: One detector, combination or oracle, or "auto", as for `oracle score -d`.
        keep: The fraction of known rows to accept.
        per_class: Whether that holds within each predicted class.
        tune: Whether half of the val rows choose its settings from its grid.
        known: The known classes, for a dump that does not record them.
        seed: Seeds the forests, the oracles and the halving of the val rows.
        threads: The number of threads, which never changes a result. By default, all available cores.
        progress: Called with the name of the current task and its completed fraction.

    Raises:
        InputError: An argument is invalid, or the store has too few val rows or groups for `keep`.
    """
    request = parse_single_request(name, tune)
    check_keep(keep)
    job = create_job([request], seed, 0, threads, progress)
    reference = load_reference_store(store, known, job)
    with _explain_errors(reference, request):
        # A method that is fitted or tuned on val gets one half of it, and is calibrated on the other.
        rows = _select_calibration_rows(reference, request.fits_on_val or request.needs_tuning, keep)
        request = _resolve_request(request, reference, job)
        duration = describe_duration(request, reference.data, 0, reference.workers)
        fitted = fit_method(request, reference.data, [rows.features], job.start_task(request.text + duration))
        duration = describe_duration(request, reference.data, len(rows), reference.workers, has_fit=False)
        scores = fitted.compute_scores(
            rows.features, ExecutionContext(job.start_task("calibrating" + duration))
        )
        return reference.create_detector(request, fitted, rows, scores, keep, per_class)


def parse_single_request(name: str, tune: bool) -> Request:
    """Return the request for `name`, which must denote one method that can be fitted, with `tune`."""
    if callable(name):
        raise InputError(
            "a function cannot be fitted apart from scoring. Pass it to predict, or name a detector."
        )
    if not isinstance(name, str):
        raise InputError(f"the detector must be one name, such as 'knn' or 'knn+vim'; got {name!r}.")
    request, *other_requests = parse_requests([name], tune)
    if other_requests:
        raise InputError(f"{name} is a group. Name one detector, such as knn.")
    if request.method.batch_hint:
        raise InputError(f"{name} cannot run here: {request.method.batch_hint}")
    return request


def open_detector(
    source: Source, name: str | None, *, keep: float | None, per_class: bool | None, **options: Any
) -> CalibratedDetector:
    """Load `source` if it is a detector file, and otherwise call `fit_detector` with `name` and `options`.

    A `name`, `keep` or `per_class` of None is the file's, or else the default.
    """
    if not (isinstance(source, str | os.PathLike) and is_detector_file(Path(source).expanduser())):
        keep = DEFAULT_KEEP if keep is None else keep
        return fit_detector(
            source,
            DEFAULT_DETECTOR if name is None else name,
            keep=keep,
            per_class=bool(per_class),
            **options,
        )
    if name is not None or options["tune"] or options["known"] is not None or options["seed"]:
        raise InputError(
            f"{source} is already fitted, so -d, --tune, --known and --seed do not apply. Pass the store."
        )
    detector = load_detector(source, threads=options["threads"])
    return detector.recalibrate(keep, per_class=per_class)


def predict(
    store: Source,
    inputs: Any,
    detector: str | DetectorFunction | None = None,
    *,
    keep: float | None = None,
    per_class: bool | None = None,
    tune: bool = False,
    known: ClassSelection | None = None,
    seed: int = 0,
    threads: int | None = None,
    allow_pickle: bool = False,
    decimal: DecimalSeparator | None = None,
    progress: TaskProgressCallback | None = None,
) -> Prediction:
    """Classify new rows with a detector file, or with a detector that is first fitted on a store.

    Args:
        store: As for `fit_detector`, or the path of a detector file.
        inputs: Latents in any form that `import_features` accepts, or paths of images or directories.
            For a text encoder, a list of str, or a table or a .txt file of texts.
        detector: For a store: a name as for `fit_detector`, by default "knn", or a function of `Features`.
        keep: The fraction of known rows to accept. The default is the file's, or else 0.95.
        per_class: Whether that holds within each predicted class. The default is the file's, or else false.
        tune: As for `fit_detector`.
        known: The known classes, for a dump that does not record them.
        seed: Seeds the forests, the oracles and the halving of the val rows.
        threads: The number of threads, which never changes a result. By default, all available cores.
        allow_pickle: Whether `inputs` may be a pickle, which can run arbitrary code.
        decimal: As for `import_features`.
        progress: Called with the name of the current task and its completed fraction.

    Raises:
        InputError: An argument is invalid, or the store has too few val rows or groups for `keep`.
    """
    input_options = InputOptions(allow_pickle, decimal)
    if callable(detector):
        keep = DEFAULT_KEEP if keep is None else keep
        check_keep(keep)
        request = create_user_request(getattr(detector, "__name__", "your detector"), detector)
        if tune and not request.grid:
            raise InputError("a function has no grid to tune. Give it one with with_grid.")
        job = create_job([request], seed, 0, threads, progress)
        reference = load_reference_store(store, known, job)
        with _explain_errors(reference, request):
            return _predict_with_function(reference, job, inputs, input_options, keep, bool(per_class))
    options = {"tune": tune, "known": known, "seed": seed, "threads": threads}
    calibrated = open_detector(store, detector, keep=keep, per_class=per_class, progress=progress, **options)
    return concatenate_predictions(list(calibrated.iter_predictions(inputs, input_options)))


@contextmanager
def _explain_errors(reference: ReferenceStore, request: Request) -> Iterator[None]:
    with prefix_errors(reference.name):
        try:
            yield
        except MissingInputError as error:
            raise InputError(f"{request.text} cannot run: {error}.") from None


def _resolve_request(request: Request, reference: ReferenceStore, job: Job) -> Request:
    request = Tuner(reference.data).tune(request, job)
    return resolve_request(request, reference.data, reference.workers)


def _select_calibration_rows(reference: ReferenceStore, is_halved: bool, keep: float) -> LabeledRows:
    partition, groups = reference.partition, reference.partition.rows.groups
    if is_halved and not partition.fit_mask.any():
        raise MissingInputError(
            "indivisible-val-rows",
            "it is fitted on half of the val rows, which are too few to halve or all of one group",
        )
    mask = partition.calibration_mask if is_halved else reference.is_candidate
    unit_count = int(mask.sum()) if groups is None else len(np.unique(groups[mask]))
    qualifier = " besides the half that the detector is fitted or tuned on" if is_halved else ""
    check_unit_count(unit_count, groups is not None, keep, qualifier)
    return reference.select_val_rows(mask)


def _predict_with_function(
    reference: ReferenceStore, job: Job, inputs: Any, options: InputOptions, keep: float, per_class: bool
) -> Prediction:
    """Call a user's function once, on the calibration rows followed by the new rows."""
    (request,) = job.requests
    blocks = list(reference.schema.iter_batches(inputs, reference.encoder, options, reference.workers))
    block = concatenate_blocks(blocks)
    is_halved = request.needs_tuning
    rows = _select_calibration_rows(reference, is_halved, keep)
    request = _resolve_request(request, reference, job)
    scores = run_detector(request, reference.data, [rows.features, block.batch], job.start_task(request.text))
    calibration_scores, new_scores = np.split(scores.astype(np.float64), [len(rows)])
    if not is_halved and reference.data.is_used("val"):
        # A function declares nothing, so its use of val is known only after it has run.
        rows = _select_calibration_rows(reference, True, keep)
        calibration_scores = calibration_scores[reference.partition.calibration_mask[reference.is_candidate]]
    recorded = FittedMethod(request.text, FitScoreMethod(score=lambda *_: new_scores), {}, None)
    detector = reference.create_detector(request, recorded, rows, calibration_scores, keep, per_class)
    return detector.create_prediction(block, new_scores)
