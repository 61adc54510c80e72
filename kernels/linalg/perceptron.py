"""A classifier with one hidden ReLU layer, trained by Adam with early stopping on validation rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.runtime.compilation import kernel
from openset_oracle.kernels.runtime.threads import divide_round_up, limit_blas_threads, raise_if_cancelled

_BATCH_SIZE = 200
_LEARNING_RATE = 1e-3
_WEIGHT_DECAY = 1e-4
_MAX_EPOCHS = 200
# Training stops after this many epochs in which the validation loss falls by less than _MIN_IMPROVEMENT.
_MAX_EPOCHS_WITHOUT_IMPROVEMENT = 4
_MIN_IMPROVEMENT = 1e-4
# An epoch makes several passes over a small training set, which would otherwise stop before it converges.
_MIN_STEPS_PER_EPOCH = 25


class Perceptron(NamedTuple):
    """The weights and the biases of the hidden layer and the output layer."""

    hidden_weight: np.ndarray  # (hidden units, width)
    hidden_bias: np.ndarray
    output_weight: np.ndarray  # (classes, hidden units)
    output_bias: np.ndarray


@kernel
def _apply_adam_step(
    parameters: np.ndarray, gradients: np.ndarray, state: np.ndarray, learning_rate: np.float32
) -> None:
    """Apply one Adam step. The rows of `state` are the two moments and a moving average of `parameters`."""
    first_moments, second_moments, averages = state[0], state[1], state[2]
    for index in range(len(parameters)):
        gradient = gradients[index] + np.float32(_WEIGHT_DECAY) * parameters[index]
        # The tiny offsets keep the moments of inactive units from becoming subnormal, which is slow.
        first_moment = np.float32(0.9) * first_moments[index] + np.float32(0.1) * gradient
        first_moments[index] = first_moment + np.float32(1e-20)
        square = gradient * gradient + np.float32(1e-16)
        second_moments[index] = np.float32(0.999) * second_moments[index] + np.float32(0.001) * square
        parameters[index] -= learning_rate * first_moments[index] / np.sqrt(second_moments[index])
        averages[index] += np.float32(0.02) * (parameters[index] - averages[index])


@kernel
def _apply_relu(activations: np.ndarray, bias: np.ndarray) -> None:
    for row in range(len(activations)):
        for unit in range(len(bias)):
            activations[row, unit] = max(activations[row, unit] + bias[unit], np.float32(0))


@kernel
def _backpropagate_relu(gradients: np.ndarray, activations: np.ndarray, bias_gradients: np.ndarray) -> None:
    """Zero the `gradients` of inactive units, and write their column sums to `bias_gradients`."""
    bias_gradients[:] = 0
    for row in range(len(activations)):
        for unit in range(len(bias_gradients)):
            gradients[row, unit] = gradient = gradients[row, unit] * np.float32(activations[row, unit] > 0)
            bias_gradients[unit] += gradient


def _view_layers(parameters: np.ndarray, width: int, hidden_size: int, class_count: int) -> Perceptron:
    """Return the layers as views of the flat array `parameters`."""
    offsets = np.cumsum([hidden_size * width, hidden_size, class_count * hidden_size])
    hidden_weight, hidden_bias, output_weight, output_bias = np.split(parameters, offsets)
    return Perceptron(
        hidden_weight.reshape(hidden_size, width),
        hidden_bias,
        output_weight.reshape(class_count, hidden_size),
        output_bias,
    )


def _run_forward(network: Perceptron, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hidden activations, and the probabilities as (classes, rows), which NumPy sums faster."""
    activations = rows @ network.hidden_weight.T
    _apply_relu(activations, network.hidden_bias)
    logits = network.output_weight @ activations.T + network.output_bias[:, None]
    exponentials = np.exp(np.maximum(logits - logits.max(axis=0), -30))
    return activations, exponentials / exponentials.sum(axis=0)


def _compute_gradients(
    network: Perceptron, rows: np.ndarray, targets: np.ndarray, output: Perceptron
) -> None:
    """Write the gradients of the mean cross-entropy to `output`."""
    activations, logit_gradients = _run_forward(network, rows)
    logit_gradients[targets, np.arange(len(rows))] -= 1
    logit_gradients /= len(rows)
    np.matmul(logit_gradients, activations, out=output.output_weight)
    logit_gradients.sum(axis=1, out=output.output_bias)
    hidden_gradients = logit_gradients.T @ network.output_weight
    _backpropagate_relu(hidden_gradients, activations, output.hidden_bias)
    np.matmul(hidden_gradients.T, rows, out=output.hidden_weight)


def _compute_binary_loss(network: Perceptron, rows: np.ndarray, targets: np.ndarray) -> float:
    """Return the mean log loss of class 0 against all other classes."""
    _, probabilities = _run_forward(network, rows)
    return -np.log(np.where(targets == 0, probabilities[0], probabilities[1:].sum(axis=0))).mean()


def fit_perceptron(
    rows: np.ndarray,
    targets: np.ndarray,
    is_validation: np.ndarray,
    hidden_size: int,
    seed: int,
    progress: Callable[[float], None] | None = None,
) -> Perceptron:
    """Train a network, and return the moving average of its parameters with the lowest validation loss.

    Args:
        rows: The float32 training and validation rows.
        targets: The class of each row, as an integer from 0.
        is_validation: Whether each row is held out to measure the loss of class 0 against the other classes.
        hidden_size: The number of hidden units.
        seed: The seed of the initial weights and the batch order.
        progress: Called after each epoch with an estimate of the completed fraction.
    """
    rng, width, class_count = np.random.default_rng(seed), rows.shape[1], int(targets.max()) + 1
    parameters = np.zeros((width + 1) * hidden_size + (hidden_size + 1) * class_count, np.float32)
    gradients, adam_state = np.empty_like(parameters), np.zeros((3, len(parameters)), np.float32)
    averages = adam_state[2]
    network, layer_gradients, averaged_network = (
        _view_layers(array, width, hidden_size, class_count) for array in (parameters, gradients, averages)
    )
    for weight in (network.hidden_weight, network.output_weight):
        weight[...] = rng.uniform(-1, 1, weight.shape) * np.sqrt(6 / sum(weight.shape))
    averages[:] = parameters

    train_indices = np.flatnonzero(~is_validation)
    validation_rows, validation_targets = rows[is_validation], targets[is_validation]
    batch_count = divide_round_up(len(train_indices), _BATCH_SIZE)
    best_parameters, best_loss, epochs_without_improvement, step = parameters.copy(), np.inf, 0, 0
    with limit_blas_threads():
        for epoch in range(_MAX_EPOCHS):
            for _ in range(divide_round_up(_MIN_STEPS_PER_EPOCH, batch_count)):
                for batch in np.array_split(rng.permutation(train_indices), batch_count):
                    raise_if_cancelled()
                    step += 1
                    _compute_gradients(network, rows[batch], targets[batch], layer_gradients)
                    corrected_rate = _LEARNING_RATE * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
                    _apply_adam_step(parameters, gradients, adam_state, np.float32(corrected_rate))
            loss = _compute_binary_loss(averaged_network, validation_rows, validation_targets)
            has_improved = loss < best_loss - _MIN_IMPROVEMENT
            epochs_without_improvement = 0 if has_improved else epochs_without_improvement + 1
            if loss < best_loss:
                best_parameters, best_loss = averages.copy(), loss
            if epochs_without_improvement == _MAX_EPOCHS_WITHOUT_IMPROVEMENT:
                break
            if progress:
                progress(1 - 0.9 ** (epoch + 1))
    return _view_layers(best_parameters, width, hidden_size, class_count)
