"""Time our kernels against the fastest peers, on any store or plain dump with train, val and test rows.

pip install '.[peers]'
python benchmarks/peers.py run.h5
"""

import argparse
import importlib.util
import json
import os
import statistics
import sys
from pathlib import Path

from measuring import ORACLE, print_row, run_process

# For each row of the table: its name in workloads.py, and the peer library.
PAPER_WORKLOADS = {
    "Binary forest": ("binary_forest", "scikit-learn-intelex"),
    "Multiclass forest": ("forest", "scikit-learn-intelex"),
    "Isolation forest": ("isolation_forest", "coniferest"),
    "LOF": ("lof", "scikit-learn-intelex"),
}
OTHER_WORKLOADS = {
    "Linear oracle": ("linear", "scikit-learn"),
    "MLP oracle": ("mlp", "scikit-learn"),
    "Bootstrap": ("bootstrap", "scikit-learn"),
}
MODULE_NAMES = {"scikit-learn-intelex": "sklearnex", "coniferest": "coniferest", "scikit-learn": "sklearn"}


def measure_workload(
    workload: str, library: str, dump: str, threads: int, repeats: int, tree_count: int = 1000
) -> dict[str, float]:
    """Run workloads.py in a new process, and return its seconds, AUROC and peak megabytes."""
    script = str(Path(__file__).with_name("workloads.py"))
    arguments = [script, workload, library, dump, str(threads), str(repeats), str(tree_count)]
    output, _, megabytes = run_process(arguments, threads)
    return json.loads(output.splitlines()[-1]) | {"megabytes": megabytes}


def print_command_row(group: str, peer_seconds: float, options: argparse.Namespace) -> None:
    """Time the whole process of `oracle score -d GROUP`, and compare it with `peer_seconds`."""
    command = [*ORACLE, "score", options.dump, "-d", group, "--threads", str(options.threads)]
    _, durations, peak_megabytes = zip(
        *(run_process(command, options.threads) for _ in range(options.repeats)), strict=True
    )
    seconds = statistics.median(durations)
    print_row(
        f"`oracle score -d {group}`, whole process",
        "the first four, summed",
        f"{seconds:.3g}",
        f"{peer_seconds:.3g}",
        f"{peer_seconds / seconds:.1f}x",
        f"{max(peak_megabytes):.0f}",
        "",
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dump")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    parser.add_argument("--scikit-learn", action="store_true", help="use scikit-learn as the only peer")
    options = parser.parse_args()
    workloads = {
        title: (workload, "scikit-learn" if options.scikit_learn else library)
        for title, (workload, library) in (PAPER_WORKLOADS | OTHER_WORKLOADS).items()
    }
    libraries = {library for _, library in workloads.values()}
    if missing := [library for library in libraries if not importlib.util.find_spec(MODULE_NAMES[library])]:
        sys.exit(f"Not installed: {', '.join(missing)}. Run pip install '.[peers]', or pass --scikit-learn.")

    # Fills the kernel cache, so that compilation counts neither as time nor as memory.
    run_process([*ORACLE, "score", options.dump, "-d", "all"], options.threads)
    print_row("Work", "Peer", "Ours, s", "Peer, s", "Ratio", "MB, ours / peer", "AUROC, ours / peer")
    print_row("---", "---", *["--:"] * 5)
    paper_peer_seconds = 0.0
    for title, (workload, peer_library) in workloads.items():
        ours, peer = (
            measure_workload(workload, library, options.dump, options.threads, options.repeats)
            for library in ("ours", peer_library)
        )
        if title in PAPER_WORKLOADS:
            paper_peer_seconds += peer["seconds"]
        print_row(
            title,
            peer_library,
            f"{ours['seconds']:.3g}",
            f"{peer['seconds']:.3g}",
            f"{peer['seconds'] / ours['seconds']:.1f}x",
            f"{ours['megabytes']:.0f} / {peer['megabytes']:.0f}",
            f"{ours['auroc']:.4f} / {peer['auroc']:.4f}",
        )
    for group in ("paper", "all"):
        print_command_row(group, paper_peer_seconds, options)


if __name__ == "__main__":
    main()
