"""Fit the adaptive detector on known rows and an unlabelled pool, and score rows with it.

docs/adaptive.md describes the method. The kernel models of a fold get no labels of that fold's rows.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from openset_oracle.detectors.adaptive.features import Embedding, apply_kernel, fit_embedding
from openset_oracle.detectors.adaptive.fixed import FixedScorer, compute_fixed_scores
from openset_oracle.detectors.adaptive.ridge import KernelRidge, RidgeFit
from openset_oracle.detectors.adaptive.sampling import (
    FOLD_COUNT,
    Sample,
    match_class_proportions,
    select_sample,
)
from openset_oracle.detectors.adaptive.stacking import Stack, compute_sigmoid, fit_stack
from openset_oracle.detectors.base import ExecutionContext, FeatureBatch, FitContext, LabeledRows
from openset_oracle.detectors.combination import RankScale, fit_rank_scale
from openset_oracle.detectors.method import FittedMethod
from openset_oracle.kernels.hashing import hash_rows
from openset_oracle.kernels.linalg.products import Linear, get_linear
from openset_oracle.kernels.runtime.threads import WorkerPool, limit_blas_threads

_LANDMARK_COUNT = 384
# The sharpness of each kernel, and its degrees of freedom: one for broad regions, and one for small clusters.
_KERNELS = ((1.0, (30, 90)), (4.0, (60, 250)))
# The prior weights of the fixed detectors and of the kernels, and the first round's fraction of the latter.
_FIXED_PRIOR = np.array([0.1, 0.06, 0.03, 0.1])
_KERNEL_PRIOR = np.array([0.5, 0.25])
_FIRST_ROUND_FRACTION = 0.25
_SELF_TRAINING_WEIGHT = 0.5
# In nats: the evidence that chance alone gives, and the excess at which the stack gets half the weight.
_CHANCE_EVIDENCE = 2.0
_HALF_WEIGHT_EVIDENCE = 2.5
_ROWS_PER_BLOCK = 1024


@dataclass(frozen=True, eq=False)
class AdaptiveState:
    """A score is linear in the fixed detectors' normal scores and in the similarities to the landmarks."""

    fixed: tuple[FittedMethod, ...]
    scales: tuple[RankScale, ...]
    fixed_weights: np.ndarray
    embedding: Embedding
    landmarks: np.ndarray
    sharpnesses: np.ndarray
    kernel_weights: np.ndarray  # (models, kernels x landmarks): each fold's model, and then their mean.
    kernel_biases: np.ndarray
    pool_hashes: np.ndarray  # Of the pool rows that were learned from, in ascending order.
    pool_folds: np.ndarray


class AdaptiveFit(NamedTuple):
    """The out-of-sample score of each pool row, and the state that scores later rows."""

    scores: np.ndarray
    state: AdaptiveState


def embed_rows(state: AdaptiveState, latents: np.ndarray, workers: WorkerPool) -> np.ndarray:
    """Return `latents` in the whitened coordinates of `state`, for clustering by Euclidean distance."""
    return workers.map_rows(state.embedding.apply, latents)


def _apply_scales(scales: tuple[RankScale, ...], fixed_scores: np.ndarray) -> np.ndarray:
    return np.column_stack(
        [scale.apply(column) for scale, column in zip(scales, fixed_scores.T, strict=True)]
    )


def _score_rows(
    state: AdaptiveState,
    latents: np.ndarray,
    fixed_scores: np.ndarray,
    models: np.ndarray,
    workers: WorkerPool,
) -> np.ndarray:
    """Score each row with the model whose index `models` gives."""
    compute_cosines = get_linear(state.landmarks)
    combine = get_linear(state.kernel_weights, state.kernel_biases)

    def score_block(block: np.ndarray, block_models: np.ndarray) -> np.ndarray:
        cosines = compute_cosines(state.embedding.apply(block))
        similarities = np.hstack([apply_kernel(cosines, sharpness) for sharpness in state.sharpnesses])
        return combine(similarities)[np.arange(len(block)), block_models]

    learned_scores = workers.map_rows(score_block, latents, models, block_size=_ROWS_PER_BLOCK)
    return learned_scores + (_apply_scales(state.scales, fixed_scores) * state.fixed_weights).sum(axis=1)


def _shrink_towards_knn(stack: Stack, knn_stack: Stack) -> np.ndarray:
    """Return weights that sum to 1. Without evidence of novel rows and of a gain, knn has all the weight."""
    evidence = max(0.0, stack.evidence - knn_stack.evidence / 2 - _CHANCE_EVIDENCE)
    stack_fraction = evidence**2 / (evidence**2 + _HALF_WEIGHT_EVIDENCE**2)
    weights = stack_fraction * stack.weights / stack.weights.sum()
    weights[0] += 1 - stack_fraction
    return weights


def _fit_rounds(
    ridges: list[KernelRidge], fixed_scores: np.ndarray, sample: Sample
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weights of the fixed scores, and each fold's weights and bias for the similarities."""
    fixed_count, out_of_fold = len(_FIXED_PRIOR), (np.arange(len(sample.folds)), sample.folds)

    def stack_fits(fits: list[RidgeFit], kernel_prior: np.ndarray) -> Stack:
        scores = np.column_stack([fixed_scores, *(fit.predictions[out_of_fold] for fit in fits)])
        return fit_stack(scores, sample, np.concatenate([_FIXED_PRIOR, kernel_prior]))

    # Without novel rows, the expected residual is 0 everywhere. Column k has no labels of fold k.
    pool_fraction = np.average(sample.is_pool, weights=sample.weights)
    residuals = sample.weights / sample.weights.mean() * (sample.is_pool - pool_fraction)
    residuals = residuals[:, None] * (sample.folds[:, None] != np.arange(FOLD_COUNT))
    fits = [ridge.fit(residuals) for ridge in ridges]
    stack = stack_fits(fits, _KERNEL_PRIOR)

    # The label of a row that is clearly known is only noise, so the second round discounts it.
    logits = np.tensordot(stack.weights[fixed_count:], [fit.predictions for fit in fits], 1)
    logits += (fixed_scores @ stack.weights[:fixed_count] + stack.bias)[:, None]
    targets = np.sqrt(compute_sigmoid(logits)) * (residuals + _SELF_TRAINING_WEIGHT * pool_fraction)
    fits += [ridge.fit(targets) for ridge in ridges]
    stack = stack_fits(fits, np.kron([_FIRST_ROUND_FRACTION, 1 - _FIRST_ROUND_FRACTION], _KERNEL_PRIOR))

    knn_stack = fit_stack(fixed_scores[:, :1], sample, np.ones(1))
    fixed_weights, fit_weights = np.split(_shrink_towards_knn(stack, knn_stack), [fixed_count])
    kernel_weights = fit_weights[:, None, None] * [fit.weights for fit in fits]
    kernel_weights = kernel_weights.reshape(2, -1, FOLD_COUNT).sum(axis=0).T
    return fixed_weights, kernel_weights, fit_weights @ [fit.biases for fit in fits]


def fit_adaptive(
    context: FitContext, known_rows: LabeledRows, pool: FeatureBatch, pool_groups: np.ndarray | None = None
) -> AdaptiveFit:
    """Learn what distinguishes `pool` from `known_rows`. Permuting the pool permutes its scores exactly.

    Args:
        context: The known train rows, the seed and the threads.
        known_rows: Known rows that are not in `context`, and are distributed like the pool's known rows.
        pool: The unlabelled rows.
        pool_groups: The group of each pool row, or None.
    """
    workers = context.workers.without_progress()
    context, pool_hashes = replace(context, workers=workers), workers.map_rows(hash_rows, pool.latents)
    sample, pool_folds = select_sample(
        known_rows.hashes, known_rows.groups, pool_hashes, pool_groups, context.seed
    )
    known_indices = sample.indices[~sample.is_pool]
    pool_indices = sample.indices[sample.is_pool] - len(known_rows)
    known_batch = FeatureBatch(known_rows.latents[known_indices].astype(np.float32, copy=False))

    scorer = context.cache.get_or_compute(FixedScorer, lambda: FixedScorer(context))
    known_scores, known_neighbors = scorer.score_rows(known_batch, known_rows.hashes[known_indices], workers)
    pool_scores, pool_neighbors = scorer.score_rows(pool, pool_hashes, workers)
    scales = tuple(fit_rank_scale(column) for column in known_scores.T)
    fixed_scores = _apply_scales(scales, np.concatenate([known_scores, pool_scores[pool_indices]]))
    nearest_classes = context.rows.labels[np.concatenate([known_neighbors, pool_neighbors[pool_indices]])]
    sample = match_class_proportions(
        sample, known_rows.labels[known_indices], nearest_classes, fixed_scores.mean(axis=1)
    )

    with limit_blas_threads():
        embedding = fit_embedding(context, known_rows)
        rows = np.concatenate([known_batch.latents, pool.latents[pool_indices]])
        # The sample is in random order within each side.
        landmark_indices = np.linspace(0, len(rows) - 1, min(_LANDMARK_COUNT, len(rows))).round().astype(int)
        landmarks = embedding.apply(rows[landmark_indices])
        compute_cosines = Linear(landmarks)
        cosines = workers.map_rows(lambda block: compute_cosines(embedding.apply(block)), rows)

        def create_ridge(index: int, _: int) -> KernelRidge:
            sharpness, degrees_of_freedom = _KERNELS[index]
            similarities = apply_kernel(cosines, sharpness)
            return KernelRidge(similarities, landmark_indices, sample.folds, degrees_of_freedom)

        ridges = list(workers.map_blocks(create_ridge, len(_KERNELS), 1))
        fixed_weights, weights, biases = _fit_rounds(ridges, fixed_scores, sample)
    sharpnesses = np.array([sharpness for sharpness, _ in _KERNELS])
    weights, biases = np.vstack([weights, weights.mean(axis=0)]), np.append(biases, biases.mean())
    seen_indices = pool_indices[pool_hashes[pool_indices].argsort()]
    seen_rows = pool_hashes[seen_indices], pool_folds[seen_indices].astype(np.uint8)
    state = AdaptiveState(
        scorer.detectors,
        scales,
        fixed_weights,
        embedding,
        landmarks,
        sharpnesses,
        weights,
        biases,
        *seen_rows,
    )
    return AdaptiveFit(_score_rows(state, pool.latents, pool_scores, pool_folds, workers), state)


def score_adaptive(state: AdaptiveState, batch: FeatureBatch, execution: ExecutionContext) -> np.ndarray:
    """The learned novelty score. A row of the pool gets it from the model that did not learn from the row."""
    fixed_scores, _ = compute_fixed_scores(state.fixed, batch, execution.workers)
    hashes = hash_rows(batch.latents)
    positions = np.searchsorted(state.pool_hashes, hashes).clip(max=len(state.pool_hashes) - 1)
    models = np.where(state.pool_hashes[positions] == hashes, state.pool_folds[positions], FOLD_COUNT)
    return _score_rows(state, batch.latents, fixed_scores, models, execution.workers)
