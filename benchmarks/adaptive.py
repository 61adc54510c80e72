"""Measure the AUROCs of docs/adaptive.md, on plain dumps with train, val and test rows.

python benchmarks/adaptive.py auroc DUMP.npz 6000:0.3 1000:0.2   Batches of ROWS:UNKNOWN_FRACTION.
python benchmarks/adaptive.py grid DUMP.npz                      Small batches and rare unknowns, against knn.
python benchmarks/adaptive.py adadetect DUMP.npz 6000:0.3        Whole processes, against AdaDetect.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from measuring import ORACLE, print_row, run_process
from sklearn.metrics import roc_auc_score

from openset_oracle import scoring

FIXED_DETECTORS = ["knn", "knn:k=1", "mahalanobis", "relative-mahalanobis"]
GRID = list(product([100, 500, 2000], [0.01, 0.05, 0.2]))
# AdaDetect (Marandon et al., 2024): a forest separates known rows from the batch and the calibration rows.
ADADETECT = """
import sys
import numpy as np
from sklearn.ensemble import RandomForestClassifier

dump, batch = np.load(sys.argv[1]), np.load(sys.argv[2])
known = np.random.default_rng(0).permutation(dump["val_latents"][np.isin(dump["val_labels"], dump["known"])])
calibration_count = min(len(known) // 3, len(batch) // 2)
rows = np.concatenate([known, batch])
is_pool = np.arange(len(rows)) >= len(known) - calibration_count
forest = RandomForestClassifier(100, max_depth=10, n_jobs=int(sys.argv[4]), random_state=0).fit(rows, is_pool)
np.save(sys.argv[3], forest.predict_proba(rows[is_pool])[calibration_count:, 1])
"""


def load_dump(path: Path, use_val: bool) -> dict[str, np.ndarray]:
    """Read the dump at `path`. With `use_val`, half of its val rows replace its test rows."""
    dump = dict(np.load(path))
    if use_val:
        halves = np.array_split(np.random.default_rng(0).permutation(len(dump["val_labels"])), 2)
        for key in [key for key in dump if key.startswith("val_")]:
            dump[key], dump[key.replace("val", "test", 1)] = (dump[key][half] for half in halves)
    return dump


def draw_batch(dump: dict, row_count: int, fraction: float, seed: int) -> tuple[dict, np.ndarray]:
    """Return `dump` with `row_count` of its test rows, and the mask of the `fraction` that are unknown."""
    rng, is_unknown = np.random.default_rng(seed), ~np.isin(dump["test_labels"], dump["known"])
    unknown_count = round(fraction * row_count)
    if unknown_count > is_unknown.sum() or row_count - unknown_count > (~is_unknown).sum():
        raise SystemExit(f"There are too few test rows for a batch of {row_count}:{fraction}.")
    known_indices = rng.choice(np.flatnonzero(~is_unknown), row_count - unknown_count, replace=False)
    unknown_indices = rng.choice(np.flatnonzero(is_unknown), unknown_count, replace=False)
    indices = rng.permutation(np.concatenate([known_indices, unknown_indices]))
    return dump | {key: dump[key][indices] for key in dump if key.startswith("test_")}, is_unknown[indices]


def compute_aurocs(dump: dict, detectors: list[str], threads: int) -> list[float]:
    return [result.auroc for result in scoring.score(dump, detectors, bootstrap=0, threads=threads).results]


def print_aurocs(dump: dict, arguments: argparse.Namespace) -> None:
    print_row("Rows", "Unknown", "knn", "Best fixed", "adaptive", "discover")
    for row_count, fraction in arguments.batches:
        aurocs = []
        for seed in range(arguments.repeats):
            batch_dump, is_unknown = draw_batch(dump, row_count, fraction, seed)
            aurocs.append(compute_aurocs(batch_dump, [*FIXED_DETECTORS, "adaptive"], arguments.threads))
            discovery = scoring.discover(batch_dump, threads=arguments.threads)
            aurocs[-1].append(roc_auc_score(is_unknown, discovery.scores))
        *fixed, adaptive, discovered = np.mean(aurocs, axis=0)
        cells = [f"{auroc:.3f}" for auroc in (fixed[0], max(fixed), adaptive, discovered)]
        print_row(f"{row_count:,}", f"{fraction:.0%}", *cells)


def print_grid(dump: dict, arguments: argparse.Namespace) -> None:
    print_row("Rows", "Unknown", "knn", "Mean gain of adaptive", "Lowest gain")
    for row_count, fraction in arguments.batches or GRID:
        dumps = (draw_batch(dump, row_count, fraction, seed)[0] for seed in range(arguments.repeats))
        knn, adaptive = np.transpose(
            [compute_aurocs(item, ["knn", "adaptive"], arguments.threads) for item in dumps]
        )
        gains = [f"{gain:+z.3f}" for gain in ((adaptive - knn).mean(), (adaptive - knn).min())]
        print_row(f"{row_count:,}", f"{fraction:.0%}", f"{knn.mean():.3f}", *gains)


def print_processes(dump: dict, arguments: argparse.Namespace) -> None:
    print_row("Rows", "Unknown", "Program", "AUROC", "Seconds")
    for row_count, fraction in arguments.batches:
        batch_dump, is_unknown = draw_batch(dump, row_count, fraction, 0)
        with tempfile.TemporaryDirectory() as directory:
            store, batch, output = (
                f"{directory}/{name}" for name in ("store.npz", "batch.npy", "scores.npy")
            )
            np.savez(store, **{key: dump[key] for key in dump if not key.startswith("test_")})
            np.save(batch, batch_dump["test_latents"])
            threads = arguments.threads
            # This call also compiles the kernels.
            oracle_scores = scoring.discover(store, batch, threads=threads).scores
            oracle_usage = run_process(
                [*ORACLE, "discover", store, batch, "--threads", str(threads)], threads
            )
            peer_usage = run_process(["-c", ADADETECT, store, batch, output, str(threads)], threads)
            runs = {
                "oracle discover": (oracle_scores, oracle_usage),
                "AdaDetect": (np.load(output), peer_usage),
            }
        for name, (scores, (_, seconds, _)) in runs.items():
            cells = f"{roc_auc_score(is_unknown, scores):.3f}", f"{seconds:.1f}"
            print_row(f"{row_count:,}", f"{fraction:.0%}", name, *cells)


def parse_batch(text: str) -> tuple[int, float]:
    row_count, fraction = text.split(":")
    return int(row_count), float(fraction)


def main() -> None:
    tables = {"auroc": print_aurocs, "grid": print_grid, "adadetect": print_processes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=tables)
    parser.add_argument("dump", type=Path)
    parser.add_argument("batches", nargs="*", type=parse_batch, metavar="ROWS:UNKNOWN_FRACTION")
    parser.add_argument("--repeats", type=int, default=5, help="the number of random batches of each size")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--val", action="store_true", help="draw from half of the val rows, for development")
    arguments = parser.parse_args()
    if not arguments.batches and arguments.table != "grid":
        parser.error(f"{arguments.table} requires a batch, such as 6000:0.3")
    tables[arguments.table](load_dump(arguments.dump, arguments.val), arguments)


if __name__ == "__main__":
    main()
