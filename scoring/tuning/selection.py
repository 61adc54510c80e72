"""`auto`: choose a detector, or a pair of them, with its settings."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from openset_oracle.common.progress import SILENT
from openset_oracle.detectors.base import ClassInfo, LabeledRows, MemoCache, MissingInputError
from openset_oracle.detectors.combination import fit_rank_scale
from openset_oracle.detectors.grouping import select_sample_mask
from openset_oracle.detectors.method import Detector
from openset_oracle.detectors.registry import METHODS
from openset_oracle.detectors.requests import Request, expand_grid, parse_requests
from openset_oracle.detectors.requirements import check_batches, check_softmax_logits
from openset_oracle.featurestore.linear_head import fit_head
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring.fitting import ReferenceData
from openset_oracle.scoring.statistics.metrics import compute_auroc
from openset_oracle.scoring.tuning.trials import Trial

# OpenOOD's grid of knn starts at 50, but fewer neighbors are often better.
_EXTRA_CANDIDATES = ("knn:k=1/10", "knn:k=1/10,normalize=false")
# Each of this many best detectors is also paired with each other one.
_PAIRED_DETECTOR_COUNT = 4

# Held-out classes are a biased guide, so they choose among few candidates. A distance paired with a score of
# the logits is rarely far from the best, so the first that can run wins unless another beats it by a margin.
_DISTANCES = ("mahalanobis:normalize=true", "mahalanobis", "relative-mahalanobis", "knn:k=1")
_LOGIT_SCORES = ("gen", "vim")
_HELD_OUT_CANDIDATES = (
    *((distance, logit_score) for logit_score in _LOGIT_SCORES for distance in _DISTANCES),
    ("mahalanobis", "knn:k=1"),
    ("relative-mahalanobis", "knn:k=1"),
    *((text,) for text in (*_DISTANCES, *_LOGIT_SCORES)),
)
_HELD_OUT_MARGIN = 0.01
_HELD_OUT_FOLD_COUNT = 4
_HELD_OUT_ROW_COUNT = 3000
_HELD_OUT_ROWS_PER_CLASS = 20


def _compute_normal_scores(
    trial: Trial, requests: Sequence[Request]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the scores of those `requests` that can run, as a combination scales them, and the labels."""
    scores_by_index = {}
    for index, scores, is_unknown in trial.iter_scores(requests):
        scores_by_index[index] = fit_rank_scale(scores[~is_unknown]).apply(scores)
    return {requests[index].text: scores_by_index[index] for index in sorted(scores_by_index)}, is_unknown


def _iter_grid_points() -> Iterator[Request]:
    """Yield each inexpensive detector that is not fitted on val at each grid point, which its text names."""
    names = [
        name
        for name, method in METHODS.items()
        if isinstance(method, Detector) and not method.count_class_vectors
    ]
    for request in parse_requests([*names, *_EXTRA_CANDIDATES], tune=True):
        for point in [] if request.fits_on_val else expand_grid(request):
            yield replace(point, text=point.format_settings())


def choose_by_unknowns(trial: Trial, candidates: Sequence[Request] = ()) -> Request:
    """Return the detector or the pair with the best AUROC in `trial`, among `candidates` or else all."""
    scores, is_unknown = _compute_normal_scores(trial, candidates or list(_iter_grid_points()))
    aurocs = {text: compute_auroc(values, is_unknown) for text, values in scores.items()}
    best_points: dict[str, str] = {}
    for text in sorted(aurocs, key=lambda text: -aurocs[text]):
        best_points.setdefault(text.partition(":")[0], text)
    texts = list(best_points.values())
    for index, first in enumerate(texts[:_PAIRED_DETECTOR_COUNT]):
        for second in texts[index + 1 :]:
            aurocs[f"{first}+{second}"] = compute_auroc(scores[first] + scores[second], is_unknown)
    return replace(parse_requests([max(aurocs, key=aurocs.__getitem__)])[0], tuned_on="val unknowns")


def _iter_held_out_trials(data: ReferenceData, workers: WorkerPool) -> Iterator[Trial]:
    """Yield a trial for each fold of known classes, which it treats as unknown. Its head is fitted anew."""
    train_rows, val_rows = (data.get_context(split, workers).rows for split in ("train", "val"))
    labels = np.random.default_rng(data.seed).permutation(np.intersect1d(train_rows.labels, val_rows.labels))
    row_count = max(_HELD_OUT_ROW_COUNT, _HELD_OUT_ROWS_PER_CLASS * len(labels))
    train_rows = train_rows.select_rows(select_sample_mask(len(train_rows), row_count))
    fold_count = min(_HELD_OUT_FOLD_COUNT, len(labels))
    for fold in range(fold_count if fold_count > 1 else 0):
        rows = train_rows.select_rows(~np.isin(train_rows.labels, labels[fold::fold_count]))
        known, targets = np.unique(rows.labels, return_inverse=True)
        if np.isin(val_rows.labels, known).any():
            head = None
            if len(known) > 1 and val_rows.features.logit_count:
                head = fit_head(to_float32_rows(rows.latents), targets, len(known), SILENT, workers)
            fold_train_rows, fold_val_rows = (
                replace(
                    split_rows,
                    features=replace(
                        split_rows.features, head=head, stored_arrays={}, logit_form="raw", cache=MemoCache()
                    ),
                )
                for split_rows in (rows, val_rows)
            )
            classes = ClassInfo(data.classes.names, known, known if head else None)
            fold_workers = workers.with_progress_range(fold / fold_count, (fold + 1) / fold_count)
            yield Trial(_create_train_data(fold_train_rows, classes, data.seed), fold_val_rows, fold_workers)


def _create_train_data(rows: LabeledRows, classes: ClassInfo, seed: int) -> ReferenceData:
    return ReferenceData({"train": lambda: rows}, classes, seed, lambda diagnostic: None)


def choose_by_held_out_classes(data: ReferenceData, workers: WorkerPool) -> Request:
    """Return the candidate that best detects known classes that are held out from the rows of `data`."""
    requests, val_batch = [], data.get_context("val", workers).rows.features
    for request in parse_requests([*_DISTANCES, *_LOGIT_SCORES]):
        with suppress(MissingInputError):
            check_batches(request.requires, [val_batch])
            if isinstance(request.method, Detector) and request.method.uses_softmax:
                check_softmax_logits(val_batch)
            requests.append(request)
    aurocs = []
    for trial in _iter_held_out_trials(data, workers):
        scores, is_unknown = _compute_normal_scores(trial, requests)
        aurocs.append(
            [
                compute_auroc(np.sum([scores[text] for text in texts], axis=0), is_unknown)
                if scores.keys() >= set(texts)
                else np.nan
                for texts in _HELD_OUT_CANDIDATES
            ]
        )
    if not aurocs:  # One class cannot be held out.
        texts = {request.text for request in requests}
        first_pair = next(pair for pair in _HELD_OUT_CANDIDATES if texts >= set(pair))
        return parse_requests(["+".join(first_pair)])[0]
    mean_aurocs = np.mean(aurocs, axis=0)
    mean_aurocs[np.isfinite(mean_aurocs).argmax()] += _HELD_OUT_MARGIN
    (request,) = parse_requests(["+".join(_HELD_OUT_CANDIDATES[np.nanargmax(mean_aurocs)])])
    return replace(request, tuned_on="held-out known classes")
