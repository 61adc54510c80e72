"""`score`: validate the inputs, then for each store load, fit, score, bootstrap and find the headroom."""

import importlib.metadata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.detectors.custom import DetectorFunction, create_user_request
from openset_oracle.detectors.registry import DEFAULT_GROUP, METHODS
from openset_oracle.detectors.requests import Request, parse_requests
from openset_oracle.featurestore.classes import ClassSelection
from openset_oracle.featurestore.formats.base import DecimalSeparator
from openset_oracle.featurestore.reader import Source
from openset_oracle.featurestore.schema import ALL_LAYERS, NETWORK_SCORE_ARRAYS, Store
from openset_oracle.scoring.advice.next_steps import CommandContext, list_next_steps
from openset_oracle.scoring.ensemble import ENSEMBLE_DETECTORS, ENSEMBLE_NAME, Ensemble
from openset_oracle.scoring.evaluation import LoadedStore, StoreEvaluator, load_store
from openset_oracle.scoring.examples import select_examples
from openset_oracle.scoring.execution import Job, TaskProgressCallback, create_job
from openset_oracle.scoring.intervals import HalfDataScores, run_bootstrap
from openset_oracle.scoring.layers import BEST_LAYER_NAME, FUSED_NAME, evaluate_layers
from openset_oracle.scoring.results import FINAL_LAYER, Analysis, CurvePoint, Report, Result, Step
from openset_oracle.scoring.statistics import comparison
from openset_oracle.scoring.statistics.by_class import compute_class_results
from openset_oracle.scoring.statistics.headroom import find_best_result, find_headroom
from openset_oracle.scoring.statistics.ranking import add_ranking
from openset_oracle.scoring.validation.memory_budget import check_memory_budget
from openset_oracle.scoring.validation.pairing import map_known_classes
from openset_oracle.scoring.validation.stores import StorePlan, open_layer, open_stores, plan_store


def score(
    stores: Source | Sequence[Source],
    detectors: str | DetectorFunction | Iterable[str | DetectorFunction] = DEFAULT_GROUP,
    *,
    scores: Mapping[str, Any] | None = None,
    decimal: DecimalSeparator | None = None,
    tune: bool = False,
    oracle_rep: Source | None = None,
    known: ClassSelection | None = None,
    layer: str | None = None,
    by_class: bool = False,
    class_groups: Mapping[str, ClassSelection] | None = None,
    compare: str | None = None,
    ensemble: bool = False,
    strict: bool = True,
    seed: int = 0,
    threads: int | None = None,
    bootstrap: int = 1000,
    progress: TaskProgressCallback | None = None,
) -> Report:
    """Run detectors and oracles on each store, and compute its headroom.

    Args:
        stores: One store or several. Each is a path, an open `Store`, or a dictionary with the keys of a
            plain dump.
        detectors: Methods or groups as for `oracle score -d`, or functions of `Features`.
        scores: Your own detectors by name: functions of `Features`, arrays of scores, or paths.
        decimal: "period" or "comma", for a table of `scores` whose numbers, such as 1,027, are ambiguous.
        tune: Whether the val rows choose each detector's settings from its grid.
        oracle_rep: A store of the same rows from an encoder that was trained on all classes.
        known: The known classes, for a dump that does not record them.
        layer: The name of a further layer to score in place of the latents, or "all" to add every one.
        by_class: Whether to add the metrics of each unknown class.
        class_groups: Named sets of unknown classes, whose mean metrics are added.
        compare: `[STORE@]NAME` of a result. Every other result gets its paired difference from it.
        ensemble: Whether to add a last analysis, of the deep ensemble of the stores.
        strict: Whether a named method whose inputs are missing is an error. Otherwise it is skipped with a
            note, as a member of a group is.
        seed: Seeds the forests, the oracles and the bootstrap.
        threads: The number of threads, which never changes a result. By default, all available cores.
        bootstrap: The number of replicates for the intervals, or 0 for none.
        progress: Called with the name of the current task and its completed fraction.

    Raises:
        InputError: An argument or a store is invalid.
    """
    texts, user_requests = _separate_user_detectors(detectors, scores or {}, decimal)
    requests = [
        replace(request, is_required=request.is_required and strict)
        for request in parse_requests(texts, tune)
    ]
    job = create_job(requests + user_requests, seed, bootstrap, threads, progress)
    _check_requests(job.requests, has_oracle_rep=oracle_rep is not None)

    # Every store is validated, as far as its header allows, before any is loaded.
    single_layer = None if layer in (ALL_LAYERS, FINAL_LAYER) else layer
    oracle_store = None if oracle_rep is None else open_layer(oracle_rep, single_layer)
    nominal_stores = open_stores(stores, single_layer)
    for store in nominal_stores:
        if layer == ALL_LAYERS and not store.layers:
            raise InputError(f"{store.name} has only latents. Write it with --layers all.")
    if len(nominal_stores) > 1 and not all(map(callable, (scores or {}).values())):
        raise InputError("precomputed scores belong to the test rows of one store. Score that store alone.")
    if DEFAULT_GROUP in texts:
        job = replace(job, requests=_find_trained_detectors(job.requests, nominal_stores) + job.requests)
    if compare is not None:
        _check_baseline(compare, job, [*nominal_stores, *filter(None, [oracle_store])], ensemble, layer)
    plans = [plan_store(store, oracle_store, known, class_groups or {}) for store in nominal_stores]
    store_ensemble = Ensemble(plans, job) if ensemble else None
    for plan in plans:
        check_memory_budget(filter(None, [plan.store, plan.oracle_store]), job.requests)

    # The measurements for the next steps would slow down a run of a few named methods.
    measures_steps = (
        bool({DEFAULT_GROUP, "all"} & set(texts)) and job.replicate_count > 0 and not single_layer
    )
    options = _AnalysisOptions(by_class, measures_steps, known is not None, layer)
    analyses = [_analyze_store(plan, job, options, store_ensemble) for plan in plans]
    if store_ensemble:
        analyses.append(_add_class_results(store_ensemble.create_analysis(), plans[0], options))

    version = importlib.metadata.version("openset-oracle")
    names = texts + [request.text for request in user_requests]
    report = Report(version, job.seed, job.replicate_count, names, layer, analyses)
    if compare is not None:
        report = comparison.add_differences(report, compare, job.start_task("comparing"))
    return add_ranking(report, job.start_task("ranking")) if len(analyses) > 1 else report


class _AnalysisOptions(NamedTuple):
    by_class: bool
    measures_steps: bool
    is_known_given: bool
    layer: str | None


def _analyze_store(
    plan: StorePlan, job: Job, options: _AnalysisOptions, ensemble: Ensemble | None
) -> Analysis:
    """Return the analysis of `plan`, which is also added to `ensemble` while its rows are in memory."""
    store = plan.store
    nominal = load_store(store, plan.known, job)
    oracle_rep = _load_oracle_representation(plan, nominal, job)
    test_rows = nominal.rows["test"]

    output = _evaluate_nominal_store(nominal, job, options)
    results, diagnostics = output.results, plan.diagnostics + nominal.diagnostics
    nominal.clear_caches()
    if oracle_rep is not None:
        oracle_results = StoreEvaluator(oracle_rep, job).evaluate_methods("oracle")
        results += [replace(result, nominal_store=store.name) for result in oracle_results]
        diagnostics += [
            _prefix_diagnostic(diagnostic, oracle_rep.store.name)
            for diagnostic in oracle_rep.diagnostics
            if diagnostic not in diagnostics
        ]

    diagnostics += _diagnose_repeated_detectors(job.requests)

    bootstrap = run_bootstrap(results, output.half_data, output.is_unknown, test_rows.groups, job)
    headroom = find_headroom(bootstrap.results, bootstrap.estimates, bootstrap.half_data_step)
    if headroom and options.layer in (None, ALL_LAYERS):  # The steps' commands take the latents.
        is_cross_fitted = any(result.cross_fitted for result in output.results)
        rows = nominal.rows.get("val")
        val_keys = np.empty(0) if rows is None else rows.unit_keys[nominal.classes.is_known(rows.labels)]
        context = CommandContext(
            store,
            store.class_names(plan.known),
            options.is_known_given,
            is_cross_fitted,
            val_keys,
            test_rows.ids[0],
            has_scored_layers=options.layer == ALL_LAYERS,
        )
        headroom = replace(headroom, label_curve=output.label_curve)
        headroom = replace(headroom, next_steps=list_next_steps(headroom, output.tuned, context))

    analysis = Analysis(
        store=store.name,
        oracle_rep=None if oracle_rep is None else oracle_rep.store.name,
        known=store.class_names(plan.known),
        unknown=plan.unknown_names,
        accuracy=output.accuracy,
        results=[_assign_layer(result, options.layer) for result in bootstrap.results],
        layer_results=output.layer_results,
        headroom=headroom,
        diagnostics=diagnostics,
        provenance=store.provenance,
        has_ids=store.splits["test"].ids is not None,
        ids=test_rows.ids,
        labels=np.array(store.classes)[test_rows.labels],
        is_unknown=output.is_unknown,
        groups=test_rows.groups,
        predicted=output.predicted_names,
        examples=select_examples(store, output.is_unknown),
        texts=store.read_test_texts(),
    )
    if ensemble:
        ensemble.add_member(plan, analysis, test_rows.features)
    return _add_class_results(analysis, plan, options)


def _add_class_results(analysis: Analysis, plan: StorePlan, options: _AnalysisOptions) -> Analysis:
    if options.by_class or plan.class_groups:
        return replace(analysis, by_class=compute_class_results(analysis, plan.class_groups))
    return analysis


def _assign_layer(result: Result, layer: str | None) -> Result:
    if result.layer or result.detector == FUSED_NAME:
        return result
    return replace(result, layer=FINAL_LAYER if layer == ALL_LAYERS else layer)


def _load_oracle_representation(plan: StorePlan, nominal: LoadedStore, job: Job) -> LoadedStore | None:
    if plan.oracle_store is None:
        return None
    loaded = load_store(plan.oracle_store, map_known_classes(plan.store, plan.oracle_store, plan.known), job)
    if np.array_equal(loaded.rows["test"].hashes, nominal.rows["test"].hashes):
        raise InputError(
            f"{loaded.store.name} has the latents of {plan.store.name}. Train it with --all-classes."
        )
    return loaded


class _NominalOutput(NamedTuple):
    results: list[Result]
    half_data: HalfDataScores | None
    is_unknown: np.ndarray
    accuracy: float | None
    predicted_names: np.ndarray | None
    label_curve: list[CurvePoint]
    tuned: Step | None
    layer_results: list[Result]


def _evaluate_nominal_store(loaded: LoadedStore, job: Job, options: _AnalysisOptions) -> _NominalOutput:
    """Fit and score every method. The states and the work that they share are freed on return."""
    evaluator = StoreEvaluator(loaded, job)
    results = evaluator.evaluate_methods("nominal")
    if not results:
        notes = " ".join(map(str, loaded.diagnostics))
        raise InputError(f"{loaded.store.name}: nothing can be scored. {notes}")
    # Only the verdict uses the half-data scores, and it requires intervals, a detector and an oracle.
    half_data, best_oracle = None, find_best_result(results, "oracles")
    if best_oracle and job.replicate_count and find_best_result(results, "detectors"):
        scores = evaluator.compute_half_data_scores(best_oracle)
        half_data = None if scores is None else HalfDataScores(best_oracle, scores)
    is_correct, is_unknown = evaluator.is_correct, evaluator.is_unknown
    accuracy = None if is_correct is None else float(is_correct[~is_unknown].mean())
    label_curve = evaluator.compute_label_curve(best_oracle, options.measures_steps) if best_oracle else []
    tuned = evaluator.evaluate_val_choice(results) if best_oracle and options.measures_steps else None
    predicted_names = evaluator.predict_class_names()
    layer_results: list[Result] = []
    if options.layer == ALL_LAYERS:
        layer_results, fused_results = evaluate_layers(loaded, evaluator, results, job)
        results += fused_results
    return _NominalOutput(
        results, half_data, is_unknown, accuracy, predicted_names, label_curve, tuned, layer_results
    )


def _diagnose_repeated_detectors(requests: list[Request]) -> list[Diagnostic]:
    counts = Counter(
        request.name for request in requests if request.method.kind == "detector" and not request.members
    )
    template = (
        "{name} has several rows, and choosing the best of them would tune on the test rows. To choose on "
        "the val rows, use --tune, or give the values in one -d, as key=A/B."
    )
    return [
        Diagnostic("repeated-detector", template, name=name)
        for name, count in counts.items()
        if name and count > 1
    ]


def _prefix_diagnostic(diagnostic: Diagnostic, oracle_rep: str) -> Diagnostic:
    """Return `diagnostic`, with the same code, as one about the store `oracle_rep`."""
    template = "{oracle_rep}: " + diagnostic.template
    return Diagnostic(diagnostic.code, template, oracle_rep=oracle_rep, **diagnostic.parameters)


def _separate_user_detectors(
    detectors: str | DetectorFunction | Iterable[str | DetectorFunction],
    scores: Mapping[str, Any],
    decimal: DecimalSeparator | None,
) -> tuple[list[str], list[Request]]:
    """Return the strings among `detectors`, and a request for each function and each item of `scores`."""
    items = [detectors] if isinstance(detectors, str) or callable(detectors) else list(detectors)
    texts = [item for item in items if isinstance(item, str)]
    functions = [item for item in items if not isinstance(item, str)]
    sources = [(getattr(function, "__name__", type(function).__name__), function) for function in functions]
    return texts, [create_user_request(name, source, decimal) for name, source in [*sources, *scores.items()]]


def _find_trained_detectors(requests: list[Request], stores: list[Store]) -> list[Request]:
    """Return the detectors that `stores` were trained for or have scores of, unless `requests` has them."""
    requested_names = [request.text for request in requests]
    trained_names = [store.provenance.get("detector") for store in stores]
    trained_names += [
        name
        for name, array_name in NETWORK_SCORE_ARRAYS.items()
        if any(store.has_array("test", array_name) for store in stores)
    ]
    names = [name for name in METHODS if name in trained_names and name not in requested_names]
    return [replace(request, is_required=False) for request in parse_requests(names)]


def _check_requests(requests: list[Request], has_oracle_rep: bool) -> None:
    names = [request.text for request in requests]
    if not names:
        raise InputError("the list of detectors is empty. Name a detector, or a group such as 'paper'.")
    if len(set(names)) < len(names):
        raise InputError("two of your detectors have the same name. Give them as scores={'name': function}.")
    if has_oracle_rep and not any(request.method.trains_on_test_classes for request in requests):
        raise InputError("an oracle representation is scored by oracles. Add one, such as -d oracle-binary.")


def _check_baseline(
    baseline: str, job: Job, stores: list[Store], has_ensemble: bool, layer: str | None
) -> None:
    comparison.check_bootstrap(job.replicate_count)
    if has_ensemble and baseline.removeprefix(f"{ENSEMBLE_NAME}@") in ENSEMBLE_DETECTORS:
        return
    names = [request.text for request in job.requests]
    if layer == ALL_LAYERS:
        names += [BEST_LAYER_NAME, FUSED_NAME]
    if baseline not in [*names, *(f"{store.name}@{name}" for store in stores for name in names)]:
        raise InputError(
            f"no row will be named '{baseline}'. Choose from {format_list(names, 12)}, with the prefix "
            "STORE@ for a specific store."
        )
