"""Stored forests give the same scores on a CPU with another vector width."""

import os
import subprocess
import sys

import numpy as np
from kernel_inputs import WORKERS, make_train_and_queries
from numpy.testing import assert_array_equal

from openset_oracle.kernels.trees.forest import fit_forest, predict_forest
from openset_oracle.kernels.trees.isolation import (
    IsolationConfig,
    fit_isolation_forests,
    score_isolation_forests,
)

SCORING_SCRIPT = """
import numpy as np
from openset_oracle.kernels.runtime.simd import VECTOR_WIDTH
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.kernels.trees.forest import Forest, predict_forest
from openset_oracle.kernels.trees.isolation import IsolationForests, score_isolation_forests

assert VECTOR_WIDTH == 16
queries, workers = np.load("queries.npy"), WorkerPool(1)
np.save("probabilities.npy", predict_forest(Forest(**np.load("forest.npz")), queries, workers))
np.save("scores.npy", score_isolation_forests(IsolationForests(**np.load("isolation.npz")), queries, workers))
"""


def test_saved_forests_score_identically_on_a_generic_cpu(tmp_path):
    latents, queries = make_train_and_queries("noise", 400, 150, 20, seed=0)
    forest = fit_forest(latents, np.arange(400) % 3, 20, 0, WORKERS)
    groups = np.split(np.arange(400), 2)
    isolation_forests = fit_isolation_forests(latents, groups, IsolationConfig(20, 64, 6), 0, WORKERS)
    np.save(tmp_path / "queries.npy", queries)
    np.savez(tmp_path / "forest.npz", **forest._asdict())
    np.savez(tmp_path / "isolation.npz", **isolation_forests._asdict())

    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    subprocess.run([sys.executable, "-c", SCORING_SCRIPT], cwd=tmp_path, env=environment, check=True)

    assert_array_equal(np.load(tmp_path / "probabilities.npy"), predict_forest(forest, queries, WORKERS))
    expected_scores = score_isolation_forests(isolation_forests, queries, WORKERS)
    assert_array_equal(np.load(tmp_path / "scores.npy"), expected_scores)
