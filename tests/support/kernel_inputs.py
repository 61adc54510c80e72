"""Seeded inputs for the kernel tests."""

import numpy as np

from openset_oracle.kernels.runtime.threads import WorkerPool

WORKERS = WorkerPool(2)
DISTRIBUTIONS = ["noise", "low rank", "ties", "large offset", "tight clusters", "constant columns"]


def make_matrix(distribution, row_count, width, seed):
    """Return a float32 matrix from one of DISTRIBUTIONS."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(row_count, width))
    matrices = {
        "noise": noise,
        "low rank": rng.normal(size=(row_count, 5)) @ rng.normal(size=(5, width)) + 0.02 * noise,
        "ties": rng.integers(0, 3, (row_count, width)),
        "large offset": 1000 + noise / 100,
        "tight clusters": 100 * rng.normal(size=(4, width))[rng.integers(0, 4, row_count)] + noise / 1000,
        "constant columns": noise * (np.arange(width) % 7 == 0),
    }
    return matrices[distribution].astype(np.float32)


def make_train_and_queries(distribution, train_count, query_count, width, seed):
    """Return two matrices from the same distribution."""
    return np.split(make_matrix(distribution, train_count + query_count, width, seed), [train_count])
