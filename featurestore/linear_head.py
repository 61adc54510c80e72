"""Fit a linear head on frozen latents, without torch."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.progress import SILENT, ProgressReporter
from openset_oracle.featurestore.classes import ClassSelection, resolve_classes
from openset_oracle.featurestore.schema import Head, Store
from openset_oracle.kernels.runtime.threads import (
    WorkerPool,
    divide_round_up,
    limit_blas_threads,
)

# The provenance key of an import whose head is not the encoder's own: "import" or "scikit-learn".
FITTED_HEAD_KEY = "fitted_head"

_L2_PENALTY = 1e-4
_MAX_ITERATIONS = 200
_MAX_EVALUATIONS = 250
_ROWS_PER_BLOCK = 1024
_PRECONDITIONER_ROW_COUNT = 256
# An import fits on a sample of its train rows, so that it takes bounded time and memory.
_SAMPLE_VALUE_COUNT = 1 << 24
_MAX_SAMPLE_VALUE_COUNT = 1 << 26
_MIN_SAMPLE_ROWS_PER_CLASS = 100
_IMAGENET_ID = re.compile(r"n\d{8}")


def _create_preconditioner(inputs: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a symmetric linear map of weights that shrinks the dominant directions of `inputs`.

    It changes the path of L-BFGS and not the optimum, and saves up to two thirds of the iterations.
    """
    sample = inputs[:: divide_round_up(len(inputs), _PRECONDITIONER_ROW_COUNT)]
    _, singular_values, directions = np.linalg.svd(sample, full_matrices=False)
    reductions = 1 - 1 / np.sqrt(1 + singular_values**2 / (3 * len(sample)))
    return lambda weight: weight - (weight @ directions.T * reductions) @ directions


def fit_head(
    latents: np.ndarray,
    targets: np.ndarray,
    class_count: int,
    reporter: ProgressReporter,
    workers: WorkerPool | None = None,
) -> Head:
    """Fit a multinomial logistic regression on standardized columns, with a small L2 penalty.

    Args:
        latents: The float32 training rows.
        targets: The logit column of each row.
        class_count: The number of logit columns.
        reporter: Receives the progress.
        workers: The threads, by default all.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    row_count, workers = len(latents), workers or WorkerPool()
    mean = latents.mean(axis=0, dtype=np.float64).astype(np.float32)
    inputs = latents - mean
    deviation = np.sqrt(np.einsum("ij,ij->j", inputs, inputs, dtype=np.float64) / row_count)
    scale = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-20).astype(np.float32)
    inputs *= scale
    with limit_blas_threads():
        precondition = _create_preconditioner(inputs)
    advance = reporter.create_counter("fitting the head", _MAX_EVALUATIONS + 1)

    def unpack_parameters(parameters: np.ndarray) -> Head:
        values = parameters.astype(np.float32)
        return Head(precondition(values[class_count:].reshape(class_count, -1)), values[:class_count])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        advance(1)
        weight, bias = unpack_parameters(parameters)

        def sum_block(start: int, stop: int) -> np.ndarray:
            block, indices = inputs[start:stop], (np.arange(stop - start), targets[start:stop])
            log_probabilities = log_softmax(block @ weight.T + bias, axis=1)
            errors = np.exp(log_probabilities)
            errors[indices] -= 1
            loss = -log_probabilities[indices].sum(dtype=np.float64)
            return np.concatenate([[loss], errors.sum(axis=0), (errors.T @ block).ravel()], dtype=np.float64)

        means = workers.sum_blocks(sum_block, row_count, _ROWS_PER_BLOCK) / row_count
        (loss,), bias_gradient, weight_gradient = np.split(means, [1, 1 + class_count])
        weight_gradient = precondition(weight_gradient.reshape(weight.shape) + 2 * _L2_PENALTY * weight)
        penalty = _L2_PENALTY * np.square(weight).sum(dtype=np.float64)
        return loss + penalty, np.concatenate([bias_gradient, weight_gradient.ravel()])

    with limit_blas_threads():
        result = minimize(
            compute_loss_and_gradient,
            np.zeros(class_count * (latents.shape[1] + 1)),
            method="L-BFGS-B",
            jac=True,
            options={"maxiter": _MAX_ITERATIONS, "maxfun": _MAX_EVALUATIONS, "gtol": 1e-7, "ftol": 1e-7},
        )
        weight, bias = unpack_parameters(result.x)
        return Head(weight * scale, bias - (weight * scale) @ mean)


def _find_head_classes(store: Store) -> np.ndarray:
    """Return the known classes of `store` that have train rows."""
    if "train" not in store.splits or store.known is None:
        return np.zeros(0, int)
    return np.intersect1d(store.known, store.splits["train"].labels)


def _fit_on_train_rows(store: Store, mask: np.ndarray, reporter: ProgressReporter) -> Store:
    """Return `store` with a head that is fitted on the train rows at which `mask` is true."""
    train = store.splits["train"].select_rows(mask)
    classes, targets = np.unique(train.labels, return_inverse=True)
    reporter.emit(
        Diagnostic(
            "head-fitted",
            "Fitting a linear head on {row_count:count:train row} of {class_names:list:10}.",
            row_count=len(train),
            class_names=store.class_names(classes),
        )
    )
    head = fit_head(train.arrays["latents"].read_float32(), targets, len(classes), reporter)
    return replace(store, head=head, logit_classes=classes)


def add_fitted_head(store: Store, reporter: ProgressReporter) -> Store:
    """Return `store`, of a pretrained encoder, with a head if it has train rows of two known classes.

    `reporter` receives the progress and a diagnostic in either case.
    """
    if len(classes := _find_head_classes(store)) < 2:
        reporter.emit(
            Diagnostic(
                "head-not-fitted",
                "The store has no head: fitting one requires train rows of at least 2 known classes.",
            )
        )
        return store
    store = _fit_on_train_rows(store, np.isin(store.splits["train"].labels, classes), reporter)
    return replace(store, trained_classes=classes)


def add_sampled_head(store: Store, reporter: ProgressReporter) -> Store:
    """Like `add_fitted_head`, for an imported `store`, which may be far larger than the memory."""
    if len(classes := _find_head_classes(store)) < 2:
        return store
    labels = store.splits["train"].labels
    class_sizes = np.bincount(labels)[classes]
    fraction = _SAMPLE_VALUE_COUNT / (store.width * class_sizes.sum())
    sample_sizes = np.maximum(np.ceil(fraction * class_sizes), _MIN_SAMPLE_ROWS_PER_CLASS).clip(
        max=class_sizes
    )
    if sample_sizes.sum() * store.width > _MAX_SAMPLE_VALUE_COUNT:
        template = "No head was fitted: {class_count:,} classes of width {width:,} are too many. See --head."
        reporter.emit(Diagnostic("head-too-large", template, class_count=len(classes), width=store.width))
        return store
    mask, order = np.zeros(len(labels), bool), labels.argsort(kind="stable")
    starts = labels[order].searchsorted(classes)
    for start, class_size, sample_size in zip(starts, class_sizes, sample_sizes.astype(int), strict=True):
        mask[order[start + np.arange(sample_size) * class_size // sample_size]] = True
    store = _fit_on_train_rows(store, mask, reporter)
    return replace(store, provenance={**store.provenance, FITTED_HEAD_KEY: "import"})


def has_fitted_head(store: Store) -> bool:
    """Return whether a head of `store` may have been fitted on its latents, and not with its encoder."""
    return FITTED_HEAD_KEY in store.provenance or "pretrained" in store.provenance


def refit_head(store: Store, selection: ClassSelection | None) -> Store:
    """Return `store` with a new head, if the known classes `selection` are not its fitted head's.

    For a pretrained encoder, the train rows of the omitted classes are dropped, as in an extraction with that
    selection, and so are the network scores, which came from the previous head. A store with the model's own
    head is returned unchanged, and so is one whose model may itself have been trained on an omitted class.
    """
    is_imported = store.provenance.get(FITTED_HEAD_KEY) == "import"
    head_classes = store.logit_classes if is_imported else store.trained_classes
    is_refittable = is_imported or "pretrained" in store.provenance
    if selection is None or head_classes is None or not is_refittable or "train" not in store.splits:
        return store
    known = np.sort(resolve_classes(selection, store.classes))
    omitted = np.setdiff1d(head_classes, known)
    if is_imported:
        is_unchanged = np.array_equal(np.intersect1d(known, store.splits["train"].labels), head_classes)
    else:
        is_unchanged = not len(omitted) or any(map(_IMAGENET_ID.fullmatch, store.class_names(omitted)))
    if is_unchanged:
        return store
    store.verify()
    store = replace(store, known=known, head=None, logit_classes=None)
    if is_imported:
        return add_sampled_head(store, SILENT)
    train = store.splits["train"]
    splits = {**store.splits, "train": train.select_rows(~np.isin(train.labels, omitted))}
    store = replace(store, splits=splits, trained_classes=np.intersect1d(head_classes, known))
    return add_fitted_head(store.remove_network_scores(), SILENT)
