"""Run one workload with one library. `peers.py` starts this as a separate process, to measure its memory.

All libraries get the same settings. Each workload returns the test rows' scores, or the bootstrap's AUROCs.
"""

import importlib
import json
import sys
from dataclasses import dataclass, replace

import numpy as np
from measuring import measure_median_seconds

from openset_oracle.featurestore import open_store

REPLICATE_COUNT = 1000
MODULE_NAMES = {"scikit-learn": "sklearn", "scikit-learn-intelex": "sklearnex"}


@dataclass(frozen=True)
class Task:
    train: np.ndarray
    train_labels: np.ndarray
    val: np.ndarray
    val_labels: np.ndarray  # 0 for unknown
    test: np.ndarray
    is_unknown: np.ndarray
    threads: int
    trees: int

    def create_warm_up_task(self) -> "Task":
        """Return a task of a few rows, on which a library loads its code before it is timed."""
        arrays = {
            name: value[:: len(value) // 200 + 1].copy()
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        arrays["train_labels"] = np.zeros_like(arrays["train_labels"])
        arrays["val_labels"] = arrays["val_labels"].clip(0, 1)
        return replace(self, **arrays, trees=10)


def load_task(path: str, threads: int, trees: int) -> Task:
    store = open_store(path)
    train, val, test = (store.splits[name].labels for name in ("train", "val", "test"))
    targets = np.where(np.isin(val, store.known), val + 1, 0)
    is_unknown = ~np.isin(test, store.known)
    return Task(
        store.read("train"), train, store.read("val"), targets, store.read("test"), is_unknown, threads, trees
    )


def run_forest(task: Task, library: str) -> np.ndarray:
    if library == "ours":
        from openset_oracle.kernels.runtime.threads import WorkerPool
        from openset_oracle.kernels.trees.binning import bin_columns
        from openset_oracle.kernels.trees.forest import fit_predict_forest

        workers = WorkerPool(task.threads)
        return fit_predict_forest(
            bin_columns(task.val, task.test, workers), task.val_labels, task.trees, 0, workers
        )
    model_class = importlib.import_module(f"{MODULE_NAMES[library]}.ensemble").RandomForestClassifier
    model = model_class(task.trees, n_jobs=task.threads, random_state=0).fit(task.val, task.val_labels)
    return model.predict_proba(task.test)[:, 0]


def run_binary_forest(task: Task, library: str) -> np.ndarray:
    return run_forest(replace(task, val_labels=task.val_labels.clip(0, 1)), library)


def run_isolation_forest(task: Task, library: str) -> np.ndarray:
    groups = [np.flatnonzero(task.train_labels == label) for label in np.unique(task.train_labels)]
    if library == "ours":
        from openset_oracle.kernels.runtime.threads import WorkerPool
        from openset_oracle.kernels.trees.isolation import IsolationConfig, fit_score_isolation_forests

        return fit_score_isolation_forests(
            task.train, groups, task.test, IsolationConfig(100, 256, 8), 0, WorkerPool(task.threads)
        )

    def score_group(seed: int, rows: np.ndarray) -> np.ndarray:
        sample_count = min(256, len(rows))
        if library == "coniferest":
            from coniferest.isoforest import IsolationForest

            model = IsolationForest(
                n_trees=100, n_subsamples=sample_count, max_depth=8, n_jobs=task.threads, random_seed=seed
            )
        else:
            from sklearn.ensemble import IsolationForest

            model = IsolationForest(
                n_estimators=100, max_samples=sample_count, n_jobs=task.threads, random_state=seed
            )
        return -model.fit(task.train[rows]).score_samples(task.test)

    return np.min([score_group(*group) for group in enumerate(groups)], axis=0)


def run_lof(task: Task, library: str) -> np.ndarray:
    if library == "ours":
        from openset_oracle.kernels.neighbors.lof import compute_local_densities, compute_local_outlier_factor
        from openset_oracle.kernels.neighbors.search import NeighborIndex
        from openset_oracle.kernels.runtime.threads import WorkerPool

        workers = WorkerPool(task.threads)
        index = NeighborIndex(task.train, workers)
        return compute_local_outlier_factor(
            compute_local_densities(index.query_self(20, workers)), index.query(task.test, 20, workers)
        )
    model_class = importlib.import_module(f"{MODULE_NAMES[library]}.neighbors").LocalOutlierFactor
    return -model_class(20, novelty=True, n_jobs=task.threads).fit(task.train).score_samples(task.test)


def _run_our_oracle(task: Task, name: str) -> np.ndarray:
    from openset_oracle.detectors.base import FeatureBatch, LabeledRows
    from openset_oracle.detectors.requests import parse_requests
    from openset_oracle.kernels.runtime.threads import WorkerPool
    from openset_oracle.scoring.evaluation import LoadedStore, StoreEvaluator
    from openset_oracle.scoring.execution import DiagnosticLog, create_job
    from openset_oracle.scoring.loading import create_class_info

    arrays = {"val_latents": task.val, "val_labels": task.val_labels, "test_latents": task.test}
    known, workers = np.setdiff1d(task.val_labels, [0]), WorkerPool(task.threads)
    store = open_store(arrays | {"test_labels": np.where(task.is_unknown, 0, known[0]), "known": known})
    rows = {}
    # Reading and hashing are not timed, so distinct numbers serve as ids and hashes.
    for split, latents, first_id in [("val", task.val, 0), ("test", task.test, len(task.val))]:
        ids = first_id + np.arange(len(latents))
        rows[split] = LabeledRows(FeatureBatch(latents), store.splits[split].labels, ids, ids, None)
    loaded = LoadedStore(store, rows, create_class_info(store, store.known), DiagnosticLog(), workers)
    job = create_job(parse_requests([name]), 0, 0, task.threads, None)
    return StoreEvaluator(loaded, job).compute_scores(job.requests[0], workers)


def _run_standardized_peer(task: Task, model: object, targets: np.ndarray) -> np.ndarray:
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), model).fit(task.val, targets).predict_proba(task.test)[:, 0]


def run_linear(task: Task, library: str) -> np.ndarray:
    if library == "ours":
        return _run_our_oracle(task, "oracle-linear")
    from sklearn.linear_model import LogisticRegression

    return _run_standardized_peer(
        task, LogisticRegression(alpha=10, max_iter=10_000), task.val_labels.clip(0, 1)
    )


def run_mlp(task: Task, library: str) -> np.ndarray:
    if library == "ours":
        return _run_our_oracle(task, "oracle-mlp")
    from sklearn.neural_network import MLPClassifier

    # Its early stopping rejects a class of one row.
    targets = np.where(np.bincount(task.val_labels)[task.val_labels] > 1, task.val_labels, 0)
    return _run_standardized_peer(task, MLPClassifier(256, early_stopping=True, random_state=0), targets)


def run_bootstrap(task: Task, library: str) -> np.ndarray:
    scores = -np.linalg.norm(task.test[:, :8], axis=1)
    if library == "ours":
        from openset_oracle.kernels.bootstrap import bootstrap_auroc
        from openset_oracle.kernels.runtime.threads import WorkerPool

        return bootstrap_auroc(scores[None], task.is_unknown, REPLICATE_COUNT, 0, WorkerPool(task.threads))
    from sklearn.metrics import roc_auc_score

    generator = np.random.default_rng(0)
    strata = [np.flatnonzero(~task.is_unknown), np.flatnonzero(task.is_unknown)]
    aurocs = []
    for _ in range(REPLICATE_COUNT):
        indices = np.concatenate([generator.choice(stratum, len(stratum)) for stratum in strata])
        aurocs.append(roc_auc_score(task.is_unknown[indices], scores[indices]))
    return np.array(aurocs)


def main(workload: str, library: str, path: str, threads: str, repeats: str, trees: str) -> None:
    task, function = load_task(path, int(threads), int(trees)), globals()[f"run_{workload}"]
    function(task.create_warm_up_task(), library)
    seconds, values = measure_median_seconds(lambda: function(task, library), int(repeats))
    from openset_oracle.scoring import evaluate

    auroc = values.mean() if function is run_bootstrap else evaluate(values, task.is_unknown).auroc
    print(json.dumps({"seconds": seconds, "auroc": auroc}))


if __name__ == "__main__":
    main(*sys.argv[1:])
