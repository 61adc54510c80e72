"""Time the public functions on each shape, beside a peer or the plainest way to move the same bytes.

pip install '.[peers]'
python benchmarks/functions.py DIRECTORY
"""

import os
import tempfile
from pathlib import Path

import h5py
import pandas as pd
from inputs import create_parser, ensure_store
from measuring import measure_median_seconds, print_columns
from sklearn import metrics

from openset_oracle import featurestore, scoring
from openset_oracle.scoring.statistics.by_class import compute_class_results

DETECTORS = ["max-logit", "energy", "centre"]


def make_store_workloads(path: Path, output_directory: Path) -> dict:
    store = featurestore.open_store(path)
    rows = {
        name: {"latents": store.read(name), "labels": split.labels} for name, split in store.splits.items()
    }
    in_memory = featurestore.import_features(**rows)

    def read_with_h5py():
        with h5py.File(path) as file:
            return [file[f"{name}/latents"][...] for name in rows]

    def write_with_h5py(dtype="f4", **options):
        with (output_directory / "new.h5").open("w+b") as stream:
            with h5py.File(stream, "w") as file:
                for name, arrays in rows.items():
                    file.create_dataset(name, data=arrays["latents"].astype(dtype, copy=False), **options)
            os.fsync(stream.fileno())
        (output_directory / "new.h5").replace(output_directory / "plain.h5")

    def write_batches():
        with featurestore.StoreWriter(output_directory / "batches.h5", force=True) as writer:
            for name, arrays in rows.items():
                for start in range(0, len(arrays["labels"]), 256):
                    writer.add(name, *(array[start : start + 256] for array in arrays.values()))

    return {
        "`open_store` and `read`": (
            "h5py",
            read_with_h5py,
            lambda: list(map(featurestore.open_store(path).read, rows)),
        ),
        "`inspect(verify=True)`": ("h5py", read_with_h5py, lambda: featurestore.inspect(path, verify=True)),
        "`write_store`": (
            "h5py",
            write_with_h5py,
            lambda: featurestore.write_store(in_memory, output_directory / "a.h5", force=True),
        ),
        "`import_features`": (
            "h5py",
            write_with_h5py,
            lambda: featurestore.import_features(output=output_directory / "b.h5", force=True, **rows),
        ),
        "`StoreWriter`": ("h5py", write_with_h5py, write_batches),
        "`export`": (
            "h5py, gzip",
            lambda: write_with_h5py("f2", compression=1, shuffle=True),
            lambda: featurestore.export(in_memory, output_directory / "c.h5", force=True),
        ),
        "`score` by three cheap detectors": ("h5py", read_with_h5py, lambda: scoring.score(path, DETECTORS)),
        "`predict` of 100 rows by `max-logit`": (
            "h5py",
            read_with_h5py,
            lambda: scoring.predict(path, rows["test"]["latents"][:100], "max-logit"),
        ),
    }


def make_report_workloads(path: Path, output_directory: Path) -> dict:
    report = scoring.score(path, DETECTORS)
    [analysis], scores = report.analyses, report.results[0].scores
    table = pd.DataFrame(
        {
            "store": str(path),
            "id": analysis.ids,
            "label": analysis.labels,
            "unknown": analysis.is_unknown.astype(int),
        }
        | {result.detector: result.scores for result in analysis.results}
    )

    def compute_peer_metrics():
        for is_positive, values in [(analysis.is_unknown, scores), (~analysis.is_unknown, -scores)]:
            metrics.auc(*metrics.roc_curve(is_positive, values)[:2])
            metrics.average_precision_score(is_positive, values)

    def compute_peer_class_metrics():
        for name in analysis.unknown:
            rows = ~analysis.is_unknown | (analysis.labels == name)
            for result in analysis.results:
                metrics.auc(*metrics.roc_curve(analysis.is_unknown[rows], result.scores[rows])[:2])

    return {
        "`evaluate`": (
            "scikit-learn",
            compute_peer_metrics,
            lambda: scoring.evaluate(scores, analysis.is_unknown),
        ),
        "What `by_class=True` adds": (
            "scikit-learn",
            compute_peer_class_metrics,
            lambda: compute_class_results(analysis, {}),
        ),
        "`save_scores`": (
            "pandas",
            lambda: table.to_csv(output_directory / "plain.csv", index=False),
            lambda: scoring.save_scores(report, output_directory / "scores.csv", force=True),
        ),
        "`compare`": ("", None, lambda: scoring.compare(report, "energy", "centre")),
        "`render` and `summarise`": ("", None, lambda: scoring.render(report, "json")),
        "`save_report`": (
            "",
            None,
            lambda: scoring.save_report(report, output_directory / "report.html", force=True),
        ),
        "`save_plots`": (
            "",
            None,
            lambda: scoring.save_plots(report, output_directory / "plots", force=True),
        ),
    }


def measure_functions(path: Path) -> dict[str, str]:
    cells = {}
    with tempfile.TemporaryDirectory(dir=path.parent) as output_directory:
        for make_workloads in (make_store_workloads, make_report_workloads):
            for title, (peer, peer_function, function) in make_workloads(
                path, Path(output_directory)
            ).items():
                seconds = measure_median_seconds(function, 3)[0]
                ratio = f" ({measure_median_seconds(peer_function, 3)[0] / seconds:.1f}x)" if peer else ""
                cells[f"{title}, against {peer}" if peer else title] = (
                    f"{float(f'{1000 * seconds:.2g}'):,g}{ratio}"
                )
    return cells


if __name__ == "__main__":
    options = create_parser(__doc__).parse_args()
    names = options.shape or ["tiny", "usual", "64 wide", "2,048 wide", "1,000 classes", "ties", "10x rows"]
    print_columns(
        "Milliseconds", {name: measure_functions(ensure_store(name, options.directory)) for name in names}
    )
