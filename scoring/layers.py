"""`--layer all`: run the methods on each further layer of a store, and choose or fuse layers on val rows."""

from dataclasses import dataclass, replace

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.detectors.combination import fit_rank_scale
from openset_oracle.detectors.grouping import select_sample_mask
from openset_oracle.detectors.method import FitScoreMethod, Method
from openset_oracle.detectors.requests import Request
from openset_oracle.scoring.evaluation import LoadedStore, StoreEvaluator, load_store
from openset_oracle.scoring.execution import Job
from openset_oracle.scoring.intervals import run_bootstrap
from openset_oracle.scoring.results import FINAL_LAYER, Result
from openset_oracle.scoring.statistics.metrics import compute_auroc
from openset_oracle.scoring.validation.leaks import find_shared_rows

FUSED_NAME = "fused-layers"
BEST_LAYER_NAME = "best-layer"
_MAX_VAL_ROW_COUNT = 6000
_MAX_FUSED_COUNT = 5
# A further term must raise the val AUROC by this much, so that noise adds none.
_MIN_FUSION_GAIN = 0.002


@dataclass(frozen=True, eq=False)
class _Term:
    """One detector on one layer, with its normal scores of the val rows and the test rows."""

    layer: str
    detector: str
    val_scores: np.ndarray
    test_scores: np.ndarray


def evaluate_layers(
    loaded: LoadedStore, evaluator: StoreEvaluator, results: list[Result], job: Job
) -> tuple[list[Result], list[Result]]:
    """Return the results on the further layers, by depth, and the rows that choose or fuse layers.

    Args:
        loaded: The store, with its latents.
        evaluator: Has run the methods on those.
        results: Its results.
        job: The methods. A forest of a group would take most of the time, so it runs only if it is named.
    """
    store = loaded.store
    requests = [
        replace(request, is_required=False)
        for request in job.requests
        if isinstance(request.method, FitScoreMethod) and request.method.kind != "adaptive"
        if request.is_required or not (request.method.kind == "oracle" and request.method.fit_score)
    ]
    val_mask, layer_results, terms = _select_val_rows(loaded), [], []
    for layer in store.layers:
        layer_job = replace(job, requests=requests, task_suffix=f" on {layer}")
        layer_store = load_store(store.select_layer(layer), loaded.classes.known, layer_job)
        layer_evaluator = StoreEvaluator(layer_store, layer_job)
        if new_results := layer_evaluator.evaluate_methods("nominal"):
            groups = layer_store.rows["test"].groups
            new_results = run_bootstrap(new_results, None, evaluator.is_unknown, groups, layer_job).results
            layer_results += [replace(result, layer=layer, tied_with_best=None) for result in new_results]
            terms += _create_terms(layer, layer_store, layer_evaluator, new_results, val_mask)
    if not layer_results:
        raise InputError(
            "none of the methods runs on the further layers, which have no logits. Add one such as -d knn, "
            "or omit --layer all."
        )
    terms += _create_terms(FINAL_LAYER, loaded, evaluator, results, val_mask)
    if not terms:
        return layer_results, []
    is_unknown = ~loaded.classes.is_known(loaded.rows["val"].labels[val_mask])
    if is_unknown.any():
        fused_terms = _select_terms(terms, is_unknown)
        choices = {BEST_LAYER_NAME: fused_terms[:1], FUSED_NAME: fused_terms}
    else:
        choices = {FUSED_NAME: _select_default_terms(terms)}
    return layer_results, [
        _create_fused_result(name, items, evaluator, bool(is_unknown.any()))
        for name, items in choices.items()
    ]


def _select_val_rows(loaded: LoadedStore) -> np.ndarray:
    """Return the mask of a sample of the val rows that are no test rows. It is empty without known rows."""
    if "val" not in loaded.rows:
        return np.zeros(0, bool)
    rows = loaded.rows["val"]
    mask = select_sample_mask(len(rows), _MAX_VAL_ROW_COUNT) & ~find_shared_rows(
        rows, loaded.rows["test"], loaded.workers
    )
    return mask & loaded.classes.is_known(rows.labels[mask]).any()


def _create_terms(
    layer: str, loaded: LoadedStore, evaluator: StoreEvaluator, results: list[Result], val_mask: np.ndarray
) -> list[_Term]:
    if not val_mask.any():
        return []
    rows = loaded.rows["val"].select_rows(val_mask)
    is_known, terms = loaded.classes.is_known(rows.labels), []
    for result, scores in evaluator.iter_val_scores(results, rows):
        scale = fit_rank_scale(scores[is_known])
        terms.append(_Term(layer, result.detector, scale.apply(scores), scale.apply(result.scores)))
    return terms


def _select_terms(terms: list[_Term], is_unknown: np.ndarray) -> list[_Term]:
    """Add terms one at a time, each of which raises the val AUROC of their sum the most."""
    selected: list[_Term] = []
    total, best_auroc = np.zeros(len(is_unknown)), -np.inf
    while len(selected) < _MAX_FUSED_COUNT:
        aurocs = [
            -1 if term in selected else compute_auroc(total + term.val_scores, is_unknown) for term in terms
        ]
        if max(aurocs) < best_auroc + _MIN_FUSION_GAIN:
            break
        selected.append(terms[int(np.argmax(aurocs))])
        total, best_auroc = total + selected[-1].val_scores, max(aurocs)
    return selected


def _select_default_terms(terms: list[_Term]) -> list[_Term]:
    """Return the terms of the deeper half of the layers, for the detector of the first term."""
    detector_terms = [term for term in terms if term.detector == terms[0].detector]
    return detector_terms[len(detector_terms) // 2 :]


def _create_fused_result(name: str, terms: list[_Term], evaluator: StoreEvaluator, is_tuned: bool) -> Result:
    choice = " + ".join(f"{term.detector}@{term.layer}" for term in terms)
    request = Request(name, Method(), {}, True, choice=choice, tuned_on="val unknowns" if is_tuned else None)
    result = evaluator.create_result(
        request, np.mean([term.test_scores for term in terms], axis=0), "nominal"
    )
    return replace(result, layer=terms[0].layer) if name == BEST_LAYER_NAME else result
