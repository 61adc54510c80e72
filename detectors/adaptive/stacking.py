"""Combine scores with positive weights, by the likelihood of the labels "pool" and "known".

A pool is a mixture of known and novel rows, so the odds of "pool" at x are r (1 + exp(z)), where
z = w . s + b is the log odds that a pool row at x is novel.
"""

from typing import NamedTuple

import numpy as np

from openset_oracle.detectors.adaptive.sampling import Sample
from openset_oracle.detectors.softmax import softplus

_PRIOR_BIAS, _BIAS_DEVIATION = -2.5, 2.0
_LOG_WEIGHT_DEVIATION = 0.8
_LOG_SCALE_DEVIATION = 1.0
_MAX_ITERATIONS = 30
_MAX_HALVINGS = 20
_TOLERANCE = 1e-4


class Stack(NamedTuple):
    weights: np.ndarray
    bias: float
    evidence: float  # The log posterior, minus the log likelihood of a pool without novel rows.


def compute_sigmoid(values: np.ndarray) -> np.ndarray:
    """Return the logistic function of `values`, without overflow."""
    return 0.5 + 0.5 * np.tanh(values / 2)


def fit_stack(scores: np.ndarray, sample: Sample, prior_weights: np.ndarray) -> Stack:
    """Maximize the posterior by Fisher scoring. The weights are log-normal around `prior_weights`.

    `scores` has a row for each row of `sample`, and columns of about unit variance.
    """
    is_pool, row_weights, count = sample.is_pool, sample.weights, len(prior_weights)
    log_ratio = np.log(row_weights[is_pool].sum() / row_weights[~is_pool].sum())
    # The parameters are log r, b, and the logarithms of the weights.
    prior_mean = np.concatenate([[log_ratio, _PRIOR_BIAS], np.log(prior_weights)])
    precision = np.diag([1e-2, _BIAS_DEVIATION**-2, *np.zeros(count)])
    precision[2:, 2:] = np.linalg.inv(_LOG_WEIGHT_DEVIATION**2 * np.eye(count) + _LOG_SCALE_DEVIATION**2)

    def compute_log_posterior(parameters: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        novel_logits = scores @ np.exp(parameters[2:]) + parameters[1]
        pool_logits, offsets = parameters[0] + softplus(novel_logits), parameters - prior_mean
        log_likelihood = row_weights @ (is_pool * pool_logits - softplus(pool_logits))
        return log_likelihood - offsets @ precision @ offsets / 2, novel_logits, pool_logits

    parameters = prior_mean
    log_posterior, novel_logits, pool_logits = compute_log_posterior(parameters)
    for _ in range(_MAX_ITERATIONS):
        novel, pool = compute_sigmoid(novel_logits), compute_sigmoid(pool_logits)
        jacobian = np.vstack([np.ones_like(novel), novel, scores.T * novel * np.exp(parameters[2:, None])])
        gradient = jacobian @ (row_weights * (is_pool - pool)) - precision @ (parameters - prior_mean)
        step = np.linalg.solve(
            (jacobian * (row_weights * pool * (1 - pool))) @ jacobian.T + precision, gradient
        )
        if step @ gradient < _TOLERANCE:
            break
        step /= max(1.0, np.abs(step).max())
        for _ in range(_MAX_HALVINGS):
            if (candidate := compute_log_posterior(parameters + step))[0] > log_posterior:
                break
            step /= 2
        parameters, (log_posterior, novel_logits, pool_logits) = parameters + step, candidate
    null_log_likelihood = row_weights @ (is_pool * log_ratio - np.logaddexp(0, log_ratio))
    return Stack(np.exp(parameters[2:]), parameters[1], log_posterior - null_log_likelihood)
