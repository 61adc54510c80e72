"""Logistic regression by L-BFGS, preconditioned with the exact Hessian, which is periodically recomputed."""

import numpy as np

from openset_oracle.kernels.runtime.compilation import kernel
from openset_oracle.kernels.runtime.threads import WorkerPool, limit_blas_threads

_ROWS_PER_BLOCK = 2048
_MAX_ITERATIONS = 2000
# Training stops when the predicted decrease of the loss is below this, in nats per row.
_TOLERANCE = 1e-8
# The Hessian costs as much as one iteration per this many columns.
_COLUMNS_PER_ITERATION = 32
_MIN_STEP_SIZE = 1e-3


@kernel
def _solve_cholesky(lower: np.ndarray, values: np.ndarray) -> None:
    """Solve `lower @ lower.T @ x = values` in place."""
    for row in range(len(values)):
        coefficients, value = lower[row], values[row]
        for column in range(row):
            value -= coefficients[column] * values[column]
        values[row] = value / coefficients[row]
    for row in range(len(values) - 1, -1, -1):
        coefficients = lower[row]
        value = values[row] = values[row] / coefficients[row]
        for column in range(row):
            values[column] -= coefficients[column] * value


def _compute_direction(
    gradient: np.ndarray, hessian_factor: np.ndarray, history: list[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Run the two-loop recursion (Nocedal, 1980). `history` has pairs of a step and its gradient change."""
    direction, coefficients = gradient.copy(), []
    for step, gradient_change in reversed(history):
        coefficients.append(step @ direction / (step @ gradient_change))
        direction -= coefficients[-1] * gradient_change
    _solve_cholesky(hessian_factor, direction)
    if history:
        step, gradient_change = history[-1]
        preconditioned_change = gradient_change.copy()
        _solve_cholesky(hessian_factor, preconditioned_change)
        direction *= step @ gradient_change / (gradient_change @ preconditioned_change)
    for (step, gradient_change), coefficient in zip(history, reversed(coefficients), strict=True):
        direction += (coefficient - gradient_change @ direction / (step @ gradient_change)) * step
    return direction


class _Objective:
    """The penalized log loss. The last weight is the bias, and a margin is a logit signed by its label."""

    def __init__(self, rows: np.ndarray, is_positive: np.ndarray, c: float, workers: WorkerPool) -> None:
        self._rows, self._workers = rows, workers.without_progress()
        self._signs = np.where(is_positive, 1.0, -1.0)
        self._penalty = np.append(np.full(rows.shape[1], 1 / c), 1e-9)

    def compute_margins(self, weights: np.ndarray) -> np.ndarray:
        def multiply_block(start: int, stop: int) -> np.ndarray:
            return self._rows[start:stop] @ weights[:-1]

        products = self._workers.map_blocks(multiply_block, len(self._rows), _ROWS_PER_BLOCK)
        return self._signs * (np.concatenate(list(products)) + weights[-1])

    def compute_loss(self, weights: np.ndarray, margins: np.ndarray) -> float:
        row_losses = np.log1p(np.exp(-np.abs(margins))) - np.minimum(margins, 0)
        return float(row_losses.sum() + 0.5 * self._penalty @ weights**2)

    def compute_gradient(self, weights: np.ndarray, error_probabilities: np.ndarray) -> np.ndarray:
        def sum_block(start: int, stop: int) -> np.ndarray:
            residuals = self._signs[start:stop] * error_probabilities[start:stop]
            return np.append(residuals.astype(np.float32) @ self._rows[start:stop], residuals.sum())

        return self._penalty * weights - self._workers.sum_blocks(sum_block, len(self._rows), _ROWS_PER_BLOCK)

    def factorize_hessian(self, error_probabilities: np.ndarray) -> np.ndarray:
        """Return the lower Cholesky factor of the Hessian."""

        def sum_block(start: int, stop: int) -> np.ndarray:
            probabilities = error_probabilities[start:stop]
            scaled_rows = np.empty((stop - start, len(self._penalty)), np.float32)
            scaled_rows[:, -1] = np.sqrt(probabilities * (1 - probabilities))
            np.multiply(self._rows[start:stop], scaled_rows[:, -1:].copy(), out=scaled_rows[:, :-1])
            return scaled_rows.T @ scaled_rows

        hessian = self._workers.sum_blocks(sum_block, len(self._rows), _ROWS_PER_BLOCK).astype(np.float64)
        # The small multiple of the trace covers float32 rounding, and slows only the last iterations.
        return np.linalg.cholesky(hessian + np.diag(self._penalty + 1e-7 * hessian.trace() + 1e-9))

    def search_line(
        self, weights: np.ndarray, margins: np.ndarray, direction: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Backtrack along `-direction` until the loss does not rise. Return the step and the new margins."""
        initial_loss = self.compute_loss(weights, margins)
        margin_change, step_size = self.compute_margins(direction.astype(np.float32)), 1.0
        while step_size > _MIN_STEP_SIZE:
            loss = self.compute_loss(weights - step_size * direction, margins - step_size * margin_change)
            if loss <= initial_loss:
                break
            step_size /= 2
        return -step_size * direction, margins - step_size * margin_change


def fit_logistic(
    rows: np.ndarray, is_positive: np.ndarray, c: float, workers: WorkerPool
) -> tuple[np.ndarray, float]:
    """Return the weights and the bias that minimize the summed log loss plus |weights|^2 / (2c).

    Args:
        rows: The float32 training rows.
        is_positive: The binary label of each row.
        c: The inverse of the regularization strength.
        workers: The threads to use.
    """
    objective = _Objective(rows, is_positive, c, workers)
    weights, margins = np.zeros(rows.shape[1] + 1), np.zeros(len(rows))
    step = previous_gradient = np.zeros_like(weights)
    hessian_interval = 1 + len(weights) // _COLUMNS_PER_ITERATION
    history: list[tuple[np.ndarray, np.ndarray]] = []
    with limit_blas_threads():
        for iteration in range(_MAX_ITERATIONS):
            error_probabilities = 1 / (1 + np.exp(np.minimum(margins, 40)))
            gradient = objective.compute_gradient(weights, error_probabilities)
            if iteration % hessian_interval == 0:
                hessian_factor = objective.factorize_hessian(error_probabilities)
                history.clear()
            elif step @ (gradient - previous_gradient) > 0:
                history.append((step, gradient - previous_gradient))
            direction = _compute_direction(gradient, hessian_factor, history)
            if gradient @ direction < _TOLERANCE * len(rows):
                break
            step, margins = objective.search_line(weights, margins, direction)
            weights, previous_gradient = weights + step, gradient
    return weights[:-1], float(weights[-1])
