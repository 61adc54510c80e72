"""Time a process or a function, and print Markdown tables."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

ORACLE = ["-P", "-c", "import os; os.dup2(1, 2); from openset_oracle.cli.app import main; main()"]
_MAX_WARMUP_SECONDS = 5
_MIN_TOTAL_SECONDS = 0.3


def run_process(arguments: list[str], threads: int) -> tuple[str, float, float]:
    """Run a new interpreter, and return its output, its seconds and its peak megabytes."""
    limits = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, text=True, env=os.environ | limits
    ) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(arguments)}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return output, time.perf_counter() - start, peak_bytes / 1e6


def measure_median_seconds(function: Callable[[], object], repeats: int = 1) -> tuple[float, object]:
    """Return the median seconds and the result. A short first run is a warm-up, and short runs repeat."""
    durations, is_first_run = [], True
    while len(durations) < repeats or sum(durations) < _MIN_TOTAL_SECONDS:
        result = None  # Frees its memory for the next run.
        start = time.perf_counter()
        result = function()
        duration = time.perf_counter() - start
        if not is_first_run or duration >= _MAX_WARMUP_SECONDS:
            durations.append(duration)
        is_first_run = False
    return statistics.median(durations), result


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_columns(corner: str, columns: dict[str, dict[str, str]]) -> None:
    print_row(corner, *columns)
    print_row("---", *["--:"] * len(columns))
    for title in dict.fromkeys(title for column in columns.values() for title in column):
        print_row(title, *(column.get(title, "") for column in columns.values()))
