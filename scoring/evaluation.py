"""Run the requested methods on one store's test rows, and compute their metrics."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.detectors.base import ClassInfo, LabeledRows, MemoCache, MissingInputError
from openset_oracle.detectors.classifier import NO_CLASS
from openset_oracle.detectors.custom import UserScores
from openset_oracle.detectors.method import AdaptiveMethod, HeldOutOracle, HeldOutSettings, Oracle
from openset_oracle.detectors.registry import METHODS
from openset_oracle.detectors.requests import Request
from openset_oracle.featurestore.schema import Store
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring.accuracy import compute_correctness, create_classifier
from openset_oracle.scoring.advice.label_curve import compute_label_curve
from openset_oracle.scoring.execution import DiagnosticLog, Job
from openset_oracle.scoring.fitting import (
    ReferenceData,
    RowLoader,
    describe_duration,
    resolve_request,
    run_adaptive,
    run_detector,
)
from openset_oracle.scoring.folds import FoldBuilder
from openset_oracle.scoring.loading import create_class_info, read_rows
from openset_oracle.scoring.oracle_scoring import OracleRunner, score_held_out
from openset_oracle.scoring.results import CurvePoint, Representation, Result, Step
from openset_oracle.scoring.statistics.headroom import find_best_result
from openset_oracle.scoring.statistics.metrics import compute_auroc, evaluate
from openset_oracle.scoring.tuning.selection import choose_by_unknowns
from openset_oracle.scoring.tuning.tuner import Tuner
from openset_oracle.scoring.validation.classes import check_rows_filled
from openset_oracle.scoring.validation.leaks import check_test_rows_unseen, exclude_test_rows
from openset_oracle.scoring.validation.logits import check_logits

_FAR_BELOW_CHANCE_AUROC = 0.4


@dataclass(frozen=True, eq=False)
class LoadedStore:
    """A store whose rows are in memory and have been checked for leaks."""

    store: Store
    rows: dict[str, LabeledRows]
    classes: ClassInfo
    diagnostics: DiagnosticLog
    workers: WorkerPool  # For the steps that belong to no method.

    def clear_caches(self) -> None:
        """Free the logits and the neighbors that the methods computed."""
        for rows in self.rows.values():
            rows.features.cache.clear()


def load_store(store: Store, known: np.ndarray, job: Job) -> LoadedStore:
    """Read and check `store`, whose known classes are `known`, on the threads of `job`."""
    workers = job.start_task("reading")
    diagnostics = DiagnosticLog()
    rows, _ = check_logits(read_rows(store, workers), workers.without_progress(), diagnostics.emit)
    store.verify()
    with prefix_errors(store.name):
        diagnostics.extend(
            check_rows_filled(store, rows) + check_test_rows_unseen(store, rows, workers.without_progress())
        )
    return LoadedStore(store, rows, create_class_info(store, known), diagnostics, workers.without_progress())


def _get_execution_order(request: Request) -> tuple[bool, bool, int]:
    """Return the sort key that orders the requests for execution.

    A user's detectors run first, so that a mistake in one fails early. The held-out oracle runs last: it
    depends on the best oracle. A search for more neighbors precedes those for fewer, which reuse it.
    """
    return not request.method.is_user_defined, request.method.is_held_out, -request.neighbor_count


class StoreEvaluator:
    """Runs the methods of `job` on `loaded`, and holds the work that they share."""

    def __init__(self, loaded: LoadedStore, job: Job) -> None:
        self._loaded, self._job = loaded, job
        self._test_rows, emit = loaded.rows["test"], loaded.diagnostics.emit
        self.is_unknown = ~loaded.classes.is_known(self._test_rows.labels)
        self.is_correct, misordered_classes = compute_correctness(
            self._test_rows, loaded.classes, loaded.store.trained_ids is not None, loaded.workers, emit
        )
        classes = replace(loaded.classes, is_logit_order_doubtful=bool(misordered_classes))
        # The search for test rows among the val rows runs only if a method uses val.
        load_val_rows = cache(
            partial(exclude_test_rows, loaded.rows.get("val"), self._test_rows, loaded.workers, emit)
        )
        loaders: dict[str, RowLoader] = {"train": lambda: loaded.rows["train"], "val": load_val_rows}
        loaders = {split: loader for split, loader in loaders.items() if split in loaded.rows}
        self._reference_data = ReferenceData(loaders, classes, job.seed, emit)
        self._fold_builder = FoldBuilder(self._test_rows, load_val_rows, classes, job.seed, emit)
        self._tuner = Tuner(self._reference_data)
        self._resolved_requests: dict[str, Request] = {}
        self._search_keys: set[tuple[object, ...]] = set()

    def evaluate_methods(self, representation: Representation) -> list[Result]:
        """Return the results without intervals. On the oracle `representation`, only oracles run."""
        is_nominal = representation == "nominal"
        requests = [
            request for request in self._job.requests if is_nominal or request.method.trains_on_test_classes
        ]
        task_suffix = "" if is_nominal else " on the oracle representation"
        results: dict[str, Result] = {}
        skipped_by_cause: dict[tuple[str, str], list[str]] = {}
        for request in sorted(requests, key=_get_execution_order):
            try:
                request = self._resolve_request(self._tuner.tune(request, self._job), list(results.values()))
                self._resolved_requests[request.text] = request
                workers = self._job.start_task(request.text + task_suffix + self._describe_duration(request))
                scores = self.compute_scores(request, workers)
            except MissingInputError as error:
                if request.is_required or error.code == "no-val-unknowns":
                    raise InputError(
                        f"{self._loaded.store.name}: {request.text} cannot run: {error}."
                    ) from None
                skipped_by_cause.setdefault((error.code, str(error)), []).append(request.text)
            else:
                results[request.text] = self.create_result(request, scores, representation)
        for (code, cause), names in skipped_by_cause.items():
            self._loaded.diagnostics.emit(
                Diagnostic(
                    f"skipped-{code}", "Left out {methods:list:20}: {cause}.", methods=names, cause=cause
                )
            )
        return [results[request.text] for request in requests if request.text in results]

    def compute_scores(self, request: Request, workers: WorkerPool) -> np.ndarray:
        """Return the float64 score of each test row from `request`, computed on `workers`."""
        loaded, builder = self._loaded, self._fold_builder
        match method := request.method:
            case UserScores():
                scores = method.column.align_scores(loaded.store)
            case Oracle():
                runner = OracleRunner(method, request.parameters, builder)
                scores = runner.score_test_rows(builder.folds, workers)
            case AdaptiveMethod():
                scores = run_adaptive(method, self._reference_data, self._test_rows, workers)
            case HeldOutOracle():
                scores = score_held_out(method, HeldOutSettings(**request.settings), builder, workers)
            case _:
                scores = run_detector(request, self._reference_data, [self._test_rows.features], workers)
        return scores.astype(np.float64)

    def compute_half_data_scores(self, result: Result) -> np.ndarray | None:
        """Return the scores of the oracle of `result` when trained on half its rows, or None if too few."""
        request = self._get_request(result)
        assert isinstance(request.method, Oracle)
        runner = OracleRunner(request.method, request.parameters, self._fold_builder)
        workers = self._job.start_task(f"{request.text} on half the rows")
        try:
            return runner.score_test_rows(self._fold_builder.create_half_data_folds(), workers)
        except MissingInputError:
            return None

    def compute_label_curve(self, best_oracle: Result, with_samples: bool) -> list[CurvePoint]:
        """Return the points of fewer labelled rows, if `with_samples`, and then that of `best_oracle`."""
        builder, points = self._fold_builder, []
        if with_samples:
            points = compute_label_curve(builder, self._job.start_task("oracles on fewer labels"))
        row_count = round(
            np.mean([np.count_nonzero(fold.training_set.targets == 0) for fold in builder.folds])
        )
        return [*points, CurvePoint(best_oracle.detector, row_count, *[best_oracle.auroc] * 3)]

    def evaluate_val_choice(self, results: list[Result]) -> Step | None:
        """Return the one or two of the detectors of `results` that the val rows choose, if they can."""
        requests = [self._get_request(result) for result in results if result.tier == "detectors"]
        candidates = [
            replace(request, text=request.format_settings()) if request.choice else request
            for request in requests
            if request.text in METHODS and not request.fits_on_val
        ]
        if len(candidates) < 2 or not self._reference_data.has_val_unknowns():
            return None
        request = choose_by_unknowns(
            self._tuner.get_trial(self._job.start_task("choosing on val")), candidates
        )
        scores = self.compute_scores(request, self._job.start_task(request.text))
        return Step(request.text, compute_auroc(scores, self.is_unknown))

    def iter_val_scores(
        self, results: list[Result], rows: LabeledRows
    ) -> Iterator[tuple[Result, np.ndarray]]:
        """Yield each detector of `results` that is not fitted on val, with its scores of the val `rows`."""
        batch = replace(rows.features, latents=to_float32_rows(rows.latents), cache=MemoCache())
        for result in results:
            request = self._get_request(result)
            if result.tier == "detectors" and not (request.fits_on_val or request.method.is_user_defined):
                with suppress(MissingInputError):  # The val rows may lack a stored array.
                    yield result, run_detector(request, self._reference_data, [batch], self._loaded.workers)

    def predict_class_names(self) -> np.ndarray | None:
        """Return the name of each test row's predicted known class, or None if there is no classifier."""
        if self._reference_data.classes.is_logit_order_doubtful:
            return None
        batch, workers = self._test_rows.features, self._loaded.workers
        classifier = create_classifier(self._reference_data, batch.logit_count > 0, workers)
        predicted = classifier.predict_labels(batch, workers)
        return None if predicted[0] == NO_CLASS else classifier.get_names(predicted)

    def _describe_duration(self, request: Request) -> str:
        """Return the `describe_duration` of `request`, unless it reuses an earlier request's neighbors."""
        search_key = request.name, request.reference_split, request.settings.get("normalize")
        if search_key in self._search_keys and not request.members:
            return ""
        self._search_keys.add(search_key)
        return describe_duration(request, self._reference_data, len(self._test_rows), self._loaded.workers)

    def _get_request(self, result: Result) -> Request:
        return self._resolved_requests[result.detector]

    def _resolve_request(self, request: Request, results: list[Result]) -> Request:
        """Fill in the settings of `request` that depend on the reference rows or on the earlier `results`."""
        if not isinstance(request.method, HeldOutOracle):
            return resolve_request(request, self._reference_data, self._loaded.workers)
        best_result = find_best_result(results, "oracles")
        best_oracle = None if best_result is None else self._get_request(best_result).method
        return replace(request, settings=request.method.resolve_settings(request.settings, best_oracle))

    def create_result(self, request: Request, scores: np.ndarray, representation: Representation) -> Result:
        """Return the metrics of the `scores` of `request`, on this `representation`."""
        method, store_name = request.method, self._loaded.store.name
        with prefix_errors(f"{store_name}: {request.text}"):
            metrics = evaluate(scores, self.is_unknown, self.is_correct)
        if diagnostic := _diagnose_scores(request, scores, metrics.auroc):
            self._loaded.diagnostics.emit(diagnostic)
        mean_training_row_count = None
        if method.trains_on_test_classes:
            folds = self._fold_builder.folds
            mean_training_row_count = round(np.mean([len(fold.training_set) for fold in folds]))
        return Result(
            store=store_name,
            detector=request.text,
            kind=method.kind,
            representation=representation,
            nominal_store=store_name,
            held_out=method.is_held_out,
            cross_fitted=method.kind == "oracle" and self._fold_builder.is_cross_fitted,
            oracle_rows=mean_training_row_count,
            settings=request.settings,
            choice=request.choice,
            tuned_on=request.tuned_on,
            scores=scores,
            **asdict(metrics),
        )


def _diagnose_scores(request: Request, scores: np.ndarray, auroc: float) -> Diagnostic | None:
    """Return a diagnostic if `scores` suggest a mistake in the settings or in the sign."""
    if scores.min() == scores.max():
        hint = request.method.constant_score_hint
        return Diagnostic(
            "constant-scores",
            "{method} gives every row the same score.{hint}",
            method=request.text,
            hint=f" {hint}" if hint else "",
        )
    if auroc >= _FAR_BELOW_CHANCE_AUROC:
        return None
    if request.method.is_user_defined:
        return Diagnostic(
            "user-scores-below-chance",
            "{method} is far below chance. A higher score must mean unknown, and none is flipped for you.",
            method=request.text,
        )
    return Diagnostic("below-chance", "{method} is far below chance.", method=request.text)
