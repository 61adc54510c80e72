"""Functions of the softmax, in forms that do not saturate."""

import numpy as np

from openset_oracle.kernels.linalg.logits import SoftmaxSums, compute_softmax_sums, subtract_second_largest


class Softmax:
    """The softmax of each row of `logits`, which has at least two columns.

    The other classes are measured relative to the second largest logit, so their terms never all underflow.

    Attributes:
        sums: The sums of those terms.
        margin: The largest logit minus the second largest.
        log_odds: The log-odds against the top class.
    """

    def __init__(self, logits: np.ndarray) -> None:
        self._logits = logits
        self.sums = compute_softmax_sums(logits)
        self.margin = np.subtract(self.sums.maximum, self.sums.second_max, dtype=np.float64)
        self.log_odds = np.log(self.sums.exp_sum, dtype=np.float64) - self.margin

    def compute_top_nll(self) -> np.ndarray:
        """Return the negative log-likelihood, -log p, of the top class."""
        return np.log1p(self.sums.odds, dtype=np.float64)

    def compute_shifted_logits(self) -> np.ndarray:
        """Return the logits minus their second largest, with a very negative value for the top class."""
        return subtract_second_largest(self._logits, self.sums)


def compute_energies(logits: np.ndarray) -> np.ndarray:
    """Return log(sum(exp(logits))) for each row of float32 `logits`, in float64."""
    sums = compute_softmax_sums(logits)
    return np.add(sums.maximum, np.log1p(sums.odds), dtype=np.float64)


def compute_probabilities(logits: np.ndarray, sums: SoftmaxSums | None = None) -> np.ndarray:
    """Return the float32 softmax of each row of float32 `logits`, from their `sums` if those are given."""
    sums = sums or compute_softmax_sums(logits)
    probabilities = np.exp(logits - sums.maximum[:, None])
    probabilities /= 1 + sums.odds[:, None]
    return probabilities


def softplus(values: np.ndarray) -> np.ndarray:
    """Return log(1 + exp(values)). It is several times faster than `np.logaddexp`."""
    return np.maximum(values, 0) + np.log1p(np.exp(-np.abs(values)))


def log_softplus(values: np.ndarray) -> np.ndarray:
    """Return log(log(1 + exp(values))), which equals `values` to float64 precision below -40."""
    return np.where(values < -40, values, np.log(softplus(np.maximum(values, -40))))


def log_sum_exp(values: np.ndarray) -> np.ndarray:
    """Return log(sum(exp(values))) for each row, in the dtype of `values`."""
    row_max = values.max(axis=1)
    return row_max + np.log(np.exp(values - row_max[:, None]).sum(axis=1))
