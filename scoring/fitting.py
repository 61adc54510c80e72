"""Fit a method on its reference rows, and score batches with it. `score`, tuning and `fit` all use this."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from openset_oracle.detectors.base import (
    ClassInfo,
    DiagnosticSink,
    ExecutionContext,
    FeatureBatch,
    FitContext,
    LabeledRows,
    MissingInputError,
    concatenate_batches,
)
from openset_oracle.detectors.combination import COMBINATION, fit_combination
from openset_oracle.detectors.custom import UserFunction
from openset_oracle.detectors.method import (
    AUTO,
    AdaptiveMethod,
    Detector,
    FitScoreMethod,
    FittedMethod,
    Oracle,
)
from openset_oracle.detectors.oracles.base import OracleFitContext, create_training_set
from openset_oracle.detectors.parameters import ReferenceSplit
from openset_oracle.detectors.requests import Request
from openset_oracle.detectors.requirements import (
    Input,
    check_batches,
    check_nonnegative_latents,
    check_reference_rows,
    check_softmax_logits,
)
from openset_oracle.kernels.neighbors.search import estimate_search_seconds
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.threads import WorkerPool

# A neighbor search of fewer multiplications takes about a minute or less on two cores.
_MIN_TIMED_SEARCH_SIZE = 1e13

type RowLoader = Callable[[], LabeledRows | None]


@dataclass(eq=False)
class ReferenceData:
    """Creates the `FitContext` of each split on first use, so that all detectors share its cache.

    Args:
        loaders: For each split that exists, returns the rows that may be fitted on, or None.
        classes: Determines which of them are known.
        seed: Seeds the detectors.
        emit: Receives their diagnostics.
    """

    loaders: dict[str, RowLoader]
    classes: ClassInfo
    seed: int
    emit: DiagnosticSink
    _contexts: dict[str, FitContext] = field(default_factory=dict, init=False)

    def get_context(self, split: ReferenceSplit, workers: WorkerPool) -> FitContext:
        """Return the context of the known rows of `split`, with `workers`, or raise `MissingInputError`."""
        if split not in self._contexts:
            rows = self.loaders[split]() if split in self.loaders else None
            if rows is None or not (is_known := self.classes.is_known(rows.labels)).any():
                other_split = "val" if split == "train" else "train"
                hint = f" (try reference={other_split})" if other_split in self.loaders else ""
                raise MissingInputError(
                    f"no-known-{split}-rows", f"there are no {split} rows of known classes to fit on{hint}"
                )
            known_rows = rows.select_rows(is_known)
            self._contexts[split] = FitContext(split, known_rows, self.classes, self.seed, workers, self.emit)
        return replace(self._contexts[split], workers=workers, emit=self.emit)

    def load_val_rows(self) -> LabeledRows | None:
        """Return the known and unknown val rows, if there are any."""
        return self.loaders["val"]() if "val" in self.loaders else None

    def has_val_unknowns(self) -> bool:
        """Return whether there are both known and unknown val rows."""
        rows = self.load_val_rows()
        return rows is not None and len(np.unique(self.classes.is_known(rows.labels))) == 2

    def create_trial(self, val_rows: LabeledRows, workers: WorkerPool) -> "ReferenceData":
        """Return silent data with other `val_rows`. The train context, created on `workers`, is shared."""
        trial = ReferenceData(
            self.loaders | {"val": lambda: val_rows}, self.classes, self.seed, lambda _: None
        )
        with suppress(MissingInputError):
            trial._contexts["train"] = self.get_context("train", workers)
        return trial

    def is_used(self, split: ReferenceSplit) -> bool:
        """Return whether the context of `split` has been requested."""
        return split in self._contexts


def resolve_request(request: Request, reference_data: ReferenceData, workers: WorkerPool) -> Request:
    """Return `request` with each "auto" setting chosen from the reference rows.

    Args:
        request: Any method. One without such settings is returned as it is.
        reference_data: The rows to choose from.
        workers: The threads.
    """
    method = request.method
    if request.members:
        members = tuple(resolve_request(member, reference_data, workers) for member in request.members)
        settings = {
            f"{member.text}.{key}": value for member in members for key, value in member.settings.items()
        }
        return replace(request, members=members, settings=settings)
    if (
        not isinstance(method, Detector)
        or not request.reference_split
        or AUTO not in request.settings.values()
    ):
        return request
    context = reference_data.get_context(request.reference_split, workers.without_progress())
    return replace(request, settings=method.resolve_settings(request.settings, context))


def _estimate_search_seconds(
    request: Request, reference_data: ReferenceData, query_count: int, workers: WorkerPool, has_fit: bool
) -> float:
    if not (request.neighbor_count and request.reference_split):
        return 0
    latents = reference_data.get_context(request.reference_split, workers).rows.latents
    query_count += len(latents) if has_fit and request.method.searches_in_fit else 0
    if query_count * latents.size < _MIN_TIMED_SEARCH_SIZE:
        return 0
    return estimate_search_seconds(latents, query_count, request.neighbor_count, workers)


def describe_duration(
    request: Request,
    reference_data: ReferenceData,
    query_count: int,
    workers: WorkerPool,
    has_fit: bool = True,
) -> str:
    """Return the suffix for a task's name that has the duration of its long neighbor searches, or else "".

    Args:
        request: Any method.
        reference_data: The rows that it is fitted on.
        query_count: The number of rows that the task scores.
        workers: The threads.
        has_fit: Whether the task also fits the method.
    """
    seconds = sum(
        _estimate_search_seconds(member, reference_data, query_count, workers, has_fit)
        for member in request.members or [request]
    )
    return f" (about {max(1, round(seconds / 60)):,} min)" if seconds else ""


def _select_sign_reference(
    reference_data: ReferenceData, batch: FeatureBatch, workers: WorkerPool
) -> np.ndarray:
    """Return the latents that show whether the model's are non-negative. `batch` is the fallback."""
    for split in ("train", "val"):
        with suppress(MissingInputError):
            return reference_data.get_context(split, workers).rows.latents
    return batch.latents


def _create_context(
    request: Request, reference_data: ReferenceData, batches: Sequence[FeatureBatch], workers: WorkerPool
) -> FitContext | OracleFitContext | None:
    """Check the inputs that `request` requires, and return the argument of its fit function."""
    method, classes = request.method, reference_data.classes
    if isinstance(method, Oracle):
        rows = reference_data.load_val_rows()
        if rows is None or not reference_data.has_val_unknowns():
            raise MissingInputError(
                "too-few-oracle-rows", "an oracle requires val rows of both known and unknown classes"
            )
        training_set = create_training_set(rows, np.ones(len(rows), bool), classes)
        return OracleFitContext(training_set, reference_data.seed, workers)
    assert isinstance(method, Detector)
    check_batches(method.requires, batches)
    if method.uses_softmax:
        check_softmax_logits(batches[0])
    if Input.NONNEGATIVE_LATENTS in method.requires:
        check_nonnegative_latents(_select_sign_reference(reference_data, batches[0], workers))
    if request.reference_split is None:
        return None
    context = reference_data.get_context(request.reference_split, workers)
    check_reference_rows(method.requires, context)
    return context


def fit_method(
    request: Request, reference_data: ReferenceData, batches: Sequence[FeatureBatch], workers: WorkerPool
) -> FittedMethod:
    """Check the required inputs, and fit. The parameters are those of `run_detector`."""
    if request.members:
        members = [fit_method(member, reference_data, batches, workers) for member in request.members]
        known_batch = reference_data.get_context("val", workers).rows.features
        check_batches(request.requires, [known_batch])
        known_batch = replace(known_batch, latents=to_float32_rows(known_batch.latents))
        state = fit_combination(members, known_batch, ExecutionContext(workers.without_progress()))
        return FittedMethod(request.name, COMBINATION, {}, state)
    assert isinstance(request.method, FitScoreMethod)
    context = _create_context(request, reference_data, batches, workers)
    parameters = resolve_request(request, reference_data, workers).parameters
    return request.method.create_fitted(context, parameters, request.name)


def run_detector(
    request: Request, reference_data: ReferenceData, batches: Sequence[FeatureBatch], workers: WorkerPool
) -> np.ndarray:
    """Check the required inputs, fit once, and return the concatenated scores of `batches`.

    Args:
        request: A detector, a combination, a user's function, or an oracle to train on all the val rows.
        reference_data: The rows to fit on.
        batches: The rows to score. All have the same stored arrays.
        workers: The threads, and the callback for progress.

    Raises:
        MissingInputError: The data lack an input that the detector requires.
    """
    method = request.method
    if isinstance(method, UserFunction):
        # A user's function fits on every call, so it gets all rows at once.
        get_context = partial(reference_data.get_context, workers=workers)
        return method.compute_scores(concatenate_batches(batches), get_context, request.settings, workers)
    if request.members:
        fitted = fit_method(request, reference_data, batches, workers)
        return fitted.compute_scores(concatenate_batches(batches), ExecutionContext(workers))
    assert isinstance(method, FitScoreMethod)
    context = _create_context(request, reference_data, batches, workers)
    parameters = resolve_request(request, reference_data, workers).parameters
    return method.compute_scores(context, batches, parameters, workers)


def run_adaptive(
    method: AdaptiveMethod, reference_data: ReferenceData, test_rows: LabeledRows, workers: WorkerPool
) -> np.ndarray:
    """Return the scores of `test_rows`, whose labels `method` never gets, or raise `MissingInputError`."""
    try:
        context, val_context = (reference_data.get_context(split, workers) for split in ("train", "val"))
    except MissingInputError:
        raise MissingInputError(
            "no-adaptive-rows", "it requires both train and val rows of known classes"
        ) from None
    return method.fit_pool(context, val_context.rows, test_rows.features, test_rows.groups)[0]
