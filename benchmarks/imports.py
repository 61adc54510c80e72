"""Compare `oracle import` with copying the file, and with reading it with pandas.

python benchmarks/imports.py SCRATCH_DIRECTORY
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from measuring import ORACLE, print_row, run_process

WIDTH = 512
GENERATE_SCRIPT = """
import sys, numpy as np, pyarrow as pa, pyarrow.csv, pyarrow.parquet
directory = sys.argv[1]
width, array_row_count, table_row_count = map(int, sys.argv[2:])
rng = np.random.default_rng(0)
array = np.lib.format.open_memmap(f"{directory}/x.npy", "w+", "f4", (array_row_count, width))
for start in range(0, array_row_count, 10_000):
    rng.standard_normal(dtype="f4", out=array[start : start + 10_000])
np.save(f"{directory}/y.npy", rng.integers(0, 10, array_row_count))
latents, labels = rng.standard_normal((table_row_count, width), "f4"), rng.integers(0, 10, table_row_count)
columns = {f"f{index}": column for index, column in enumerate(latents.T)}
pyarrow.csv.write_csv(pa.table(columns | {"label": labels}), f"{directory}/x.csv")
embeddings = pa.ListArray.from_arrays(width * np.arange(table_row_count + 1), latents.ravel())
pyarrow.parquet.write_table(pa.table({"embedding": embeddings, "label": labels}), f"{directory}/x.parquet")
"""
# `oracle import` flushes the store to disk, so the copy is flushed too.
COPY_SCRIPT = """
import os, shutil, sys
shutil.copyfile(*sys.argv[1:])
os.fsync(os.open(sys.argv[2], os.O_RDWR))
"""
# The name and the script of each input file's baseline.
BASELINES = {
    "x.npy": ("a copy", COPY_SCRIPT),
    "x.csv": ("`pandas.read_csv`", "import sys, pandas; pandas.read_csv(sys.argv[1])"),
    "x.parquet": ("`pandas.read_parquet`", "import sys, pandas; pandas.read_parquet(sys.argv[1])"),
}


def benchmark_file(path: Path, repeat_count: int, thread_count: int) -> None:
    """Run the import of `path` and its baseline alternately, and print one table row."""
    baseline_name, baseline_script = BASELINES[path.name]
    output_path = path.with_name("output")
    label_options = ["--labels", str(path.with_name("y.npy"))] if path.suffix == ".npy" else []
    commands = {
        "oracle": [*ORACLE, "import", str(path), *label_options, "--known", "0..5", "-o", str(output_path)],
        "baseline": ["-c", baseline_script, str(path), str(output_path)],
    }
    durations = {name: [] for name in commands}
    peak_megabytes = dict.fromkeys(commands, 0.0)
    for _ in range(repeat_count):
        for name, arguments in commands.items():
            _, seconds, megabytes = run_process(arguments, thread_count)
            durations[name].append(seconds)
            peak_megabytes[name] = max(peak_megabytes[name], megabytes)
            output_path.unlink(missing_ok=True)
    oracle_seconds, baseline_seconds = map(statistics.median, durations.values())
    print_row(
        f"`{path.suffix}`, {path.stat().st_size / 1e9:.2g} GB",
        baseline_name,
        f"{oracle_seconds:.3g}",
        f"{baseline_seconds:.3g}",
        f"{baseline_seconds / oracle_seconds:.2f}x",
        f"{peak_megabytes['oracle']:.0f} / {peak_megabytes['baseline']:.0f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", help="a directory with free space for twice the .npy file")
    parser.add_argument("--gigabytes", type=float, default=5, help="the size of the .npy file")
    parser.add_argument("--rows", type=int, default=100_000, help="the row count of the tables")
    parser.add_argument("--repeats", type=int, default=5, help="the number of runs; the median is shown")
    options, thread_count = parser.parse_args(), os.cpu_count()
    array_row_count = int(options.gigabytes * 1e9 / (4 * WIDTH))
    with tempfile.TemporaryDirectory(dir=options.scratch) as directory:
        sizes = map(str, (WIDTH, array_row_count, options.rows))
        run_process(["-c", GENERATE_SCRIPT, directory, *sizes], thread_count)
        os.sync()
        print_row("File", "Peer", "Ours, s", "Peer, s", "Ratio", "MB, ours / peer")
        print_row("---", "---", *["--:"] * 4)
        for file_name in BASELINES:
            benchmark_file(Path(directory, file_name), options.repeats, thread_count)


if __name__ == "__main__":
    main()
