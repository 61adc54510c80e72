"""Logistic regression of unknown against known, on standardized latents x."""

from dataclasses import dataclass

import numpy as np

from openset_oracle.detectors.base import ExecutionContext, FeatureBatch
from openset_oracle.detectors.oracles.base import OracleFitContext
from openset_oracle.detectors.oracles.standardization import Standardizer, fit_standardizer
from openset_oracle.detectors.parameters import PositiveFloat
from openset_oracle.kernels.linalg.logistic import fit_logistic
from openset_oracle.kernels.linalg.products import get_linear


@dataclass(frozen=True, eq=False)
class LinearState:
    standardizer: Standardizer
    weight: np.ndarray  # One row.
    bias: np.ndarray


def fit_linear(context: OracleFitContext, *, c: PositiveFloat = 0.1) -> LinearState:
    """Minimize the summed log loss plus |w|^2 / (2 `c`)."""
    standardizer, rows = fit_standardizer(context)
    weights, bias = fit_logistic(rows, context.training_set.targets == 0, c, context.workers)
    return LinearState(standardizer, weights[None], np.array([bias]))


def score_linear(state: LinearState, batch: FeatureBatch, execution: ExecutionContext) -> np.ndarray:
    """w . x + b, the log-odds of unknown."""
    model = get_linear(state.weight, state.bias)
    return state.standardizer.apply_model(model, batch.latents, execution.workers)[:, 0]
