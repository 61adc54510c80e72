"""Time saved detectors beside the fastest of pytorch-ood, PyOD and scikit-learn, on a store with a head.

pip install '.[peers]'
python benchmarks/serving.py run.h5

Every peer is fitted beforehand. A forest is timed with one job and with all cores, and the faster counts.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measuring import measure_median_seconds, print_row, run_process
from pyod.models.knn import KNN
from pyod.models.lof import LOF
from pytorch_ood import detector as pytorch_ood
from scipy.stats import spearmanr
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import normalize

from openset_oracle.featurestore import open_store
from openset_oracle.scoring import fit_detector, load_detector
from openset_oracle.scoring.execution import create_job
from openset_oracle.scoring.serving.reference import load_reference_store

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from pytorch_ood_peer import PeerInputs, create_peer_inputs

BATCH_SIZES = (1, 32, 10_000)
LOGIT_DETECTORS = {
    "max-softmax": pytorch_ood.MaxSoftmax,
    "max-logit": pytorch_ood.MaxLogit,
    "energy": pytorch_ood.EnergyBased,
    "entropy": pytorch_ood.Entropy,
    "gen": partial(pytorch_ood.GEN, gamma=0.1, M=100),
}
NAMES = (*LOGIT_DETECTORS, "mahalanobis", "knn", "lof", "iforest", "oracle-binary", "oracle-multiclass")
FIRST_ROW = """
import sys, numpy
from openset_oracle.scoring import load_detector
load_detector(sys.argv[1]).compute_scores(numpy.ones(int(sys.argv[2]), "f4"))
"""

type Scorer = Callable[[np.ndarray], np.ndarray]


def wrap_tensors(function: Callable[[torch.Tensor], torch.Tensor]) -> Scorer:
    return lambda rows: function(torch.from_numpy(rows)).numpy()


def vary_jobs(library: str, models: list, score_rows: Scorer) -> list[tuple[str, Scorer]]:
    """Return `score_rows` with `n_jobs` of its `models` at 1 and at all cores."""

    def score_with_jobs(job_count: int, rows: np.ndarray) -> np.ndarray:
        for model in models:
            model.n_jobs = job_count
        return score_rows(rows)

    return [(library, partial(score_with_jobs, job_count)) for job_count in (1, os.cpu_count())]


def fit_peers(name: str, inputs: PeerInputs, path: str) -> list[tuple[str, Scorer]]:
    train, labels = inputs.train.numpy(), inputs.train_labels.numpy()
    if name in LOGIT_DETECTORS:
        detector = LOGIT_DETECTORS[name](None)
        return [("pytorch-ood", wrap_tensors(lambda rows: detector.predict_logits(inputs.head(rows))))]
    if name in ("mahalanobis", "knn"):
        detector = pytorch_ood.KNN(None, k=50) if name == "knn" else pytorch_ood.Mahalanobis(None)
        peers = [
            (
                "pytorch-ood",
                wrap_tensors(detector.fit_features(inputs.train, inputs.train_labels).predict_features),
            )
        ]
        if name == "knn":
            search, pyod = (
                NearestNeighbors(n_neighbors=50).fit(normalize(train)),
                KNN(n_neighbors=50).fit(normalize(train)),
            )
            peers.append(("scikit-learn", lambda rows: search.kneighbors(normalize(rows))[0][:, -1]))
            peers.append(("PyOD", lambda rows: pyod.decision_function(normalize(rows))))
        return peers
    if name == "lof":
        model = LocalOutlierFactor(20, novelty=True).fit(train)
        return [
            ("scikit-learn", lambda rows: -model.score_samples(rows)),
            ("PyOD", LOF(20).fit(train).decision_function),
        ]
    if name == "iforest":
        forests = [IsolationForest(random_state=0).fit(train[labels == label]) for label in np.unique(labels)]
        return [
            ("scikit-learn", lambda rows: -np.max([forest.score_samples(rows) for forest in forests], axis=0))
        ]
    data = load_reference_store(path, None, create_job([], 0, 0, None, None)).data
    rows = data.load_val_rows()
    is_known = data.classes.is_known(rows.labels)
    targets = is_known if name == "oracle-binary" else np.where(is_known, rows.labels, -1)
    forest = RandomForestClassifier(1000, n_jobs=-1, random_state=0).fit(rows.latents, targets)
    return vary_jobs("scikit-learn", [forest], lambda rows: forest.predict_proba(rows)[:, 0])


def measure_batch(score_rows: Scorer, latents: np.ndarray, batch_size: int) -> float:
    """Return the median seconds of a call. Successive calls take different rows."""
    starts = iter(np.random.default_rng(0).integers(len(latents) - batch_size + 1, size=1_000_000).tolist())

    def score_next_batch() -> None:
        start = next(starts)
        score_rows(latents[start : start + batch_size])

    return measure_median_seconds(score_next_batch)[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("store")
    parser.add_argument("-d", action="append", choices=NAMES, help="default: all of them")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    inputs = create_peer_inputs(open_store(options.store))
    latents = np.resize(inputs.test.numpy(), (max(len(inputs.test), *BATCH_SIZES), inputs.test.shape[1]))
    headings = [f"Batch of {size:,}, ms" for size in BATCH_SIZES]
    print_row("Detector", "Fastest peers", *headings, "New process, s", "File, MB", "Rank correlation")
    print_row("---", "---", *["--:"] * 6)
    for name in options.d or NAMES:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "detector.h5")
            fit_detector(options.store, name).save(path, encoder=False)
            detector, megabytes = load_detector(path), path.stat().st_size / 1e6
            command = ["-c", FIRST_ROW, str(path), str(latents.shape[1])]
            process_seconds = np.median([run_process(command, os.cpu_count())[1] for _ in range(5)])
        peers, cells, libraries = fit_peers(name, inputs, options.store), [], set()
        for size in BATCH_SIZES:
            seconds = measure_batch(detector.compute_scores, latents, size)
            peer_seconds, library = min(
                (measure_batch(peer, latents, size), library) for library, peer in peers
            )
            cells.append(f"{1000 * seconds:.3g} ({peer_seconds / seconds:.1f}x)")
            libraries.add(library)
        correlation = spearmanr(
            detector.compute_scores(latents[:1000]), peers[0][1](latents[:1000])
        ).statistic
        print_row(
            f"`{name}`",
            ", ".join(sorted(libraries)),
            *cells,
            f"{process_seconds:.2f}",
            f"{megabytes:.2f}",
            f"{correlation:.3f}",
        )


if __name__ == "__main__":
    main()
