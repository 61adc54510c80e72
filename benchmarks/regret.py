"""Measure how far `auto` is from the best detector on the test rows, with and without unknown val rows.

python benchmarks/regret.py a.h5 b.npz ...

The regret is the best test AUROC of any detector, minus that of the choice. "Default" is the best at its
default settings, and "tuned" also takes every point of each grid.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from measuring import print_row

from openset_oracle.common.parameters import format_value
from openset_oracle.detectors.method import Detector
from openset_oracle.detectors.registry import METHODS
from openset_oracle.detectors.requests import expand_grid, parse_requests
from openset_oracle.featurestore import Store, open_store
from openset_oracle.scoring import score


def drop_val_unknowns(store: Store) -> Store:
    val = store.splits["val"]
    return replace(store, splits={**store.splits, "val": val.select_rows(np.isin(val.labels, store.known))})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stores", nargs="+")
    names = [name for name, method in METHODS.items() if isinstance(method, Detector)]
    grid_points = [
        f"{request.name}:" + ",".join(f"{key}={format_value(point.settings[key])}" for key in request.grid)
        for request in parse_requests([*names, "knn:k=1/10"], tune=True)
        for point in (expand_grid(request) if request.grid else [])
    ]
    print_row("Store", "Best default", "Best tuned", "`auto`", "`auto`, no unknowns", "`knn`")
    print_row("---", *["--:"] * 5)
    rows = []
    for path in parser.parse_args().stores:
        store = open_store(path)
        results = score(store, [*names, *grid_points, "auto"], strict=False, bootstrap=0).results
        aurocs = {result.detector: result.auroc for result in results}
        best_default = max(aurocs.get(name, 0) for name in names)
        best_tuned = max(aurocs.get(text, 0) for text in (*names, *grid_points))
        unaided = score(drop_val_unknowns(store), "auto", bootstrap=0).results[0].auroc
        rows.append([best_default, best_tuned, aurocs["auto"], unaided, aurocs["knn"]])
        print_row(Path(path).stem, *(f"{auroc:.3f}" for auroc in rows[-1]))
    means = np.mean(rows, axis=0)
    for title, best in zip(("default", "tuned"), means, strict=False):
        print_row(
            f"Mean regret against the best {title}", "", "", *(f"{best - mean:+.3f}" for mean in means[2:])
        )


if __name__ == "__main__":
    main()
