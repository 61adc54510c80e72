"""Time each command that takes a store, as a whole process and as a call in a running interpreter.

python benchmarks/commands.py DIRECTORY --shape tiny --shape usual --store dump.npz
"""

import os
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from inputs import create_parser, ensure_store
from measuring import ORACLE, print_columns, run_process

from openset_oracle.featurestore import open_store

# Each command, and its equivalent in Python. The other files are in a temporary directory.
COMMANDS = {
    "inspect STORE --verify": "featurestore.inspect(store, verify=True)",
    "export STORE -o small.h5": "featurestore.export(store, 'small.h5', force=True)",
    "import dump.npz -o run.h5": "featurestore.import_features('dump.npz', output='run.h5', force=True)",
    "score STORE -d centre": "scoring.score(store, 'centre')",
    "score STORE -d centre --report report.html": (
        "scoring.save_report(scoring.score(store, 'centre'), 'report.html', force=True)"
    ),
    "score STORE -d paper": "scoring.score(store, 'paper')",
    "score STORE": "scoring.score(store)",
    "score STORE -d all": "scoring.score(store, 'all')",
    "score STORE -d knn --tune": "scoring.score(store, 'knn', tune=True)",
    "score STORE --layer all": "scoring.score(store, layer='all')",
    "fit STORE -o fitted.h5": "scoring.fit_detector(store).save('fitted.h5', force=True)",
    "fit STORE -d auto -o auto.h5": "scoring.fit_detector(store, 'auto').save('auto.h5', force=True)",
    "predict knn.h5 new.npy": "scoring.predict('knn.h5', 'new.npy')",
    "discover STORE": "scoring.discover(store)",
}
# A short call is repeated, since the first one also imports modules and loads kernels.
CALL_SCRIPT = """
import sys, timeit
from openset_oracle import featurestore, scoring
store, timer = sys.argv[1], timeit.Timer(sys.argv[2], globals=globals())
seconds = timer.timeit(1)
print(timer.timeit(1) if seconds < 2 else seconds)
"""


def measure_commands(path: Path, commands: list[str], has_calls: bool) -> dict[str, str]:
    """Return the seconds of each process, those of its call if `has_calls`, and its peak megabytes."""
    store, threads, cells = open_store(path), os.cpu_count(), {}
    np.save("new.npy", next(store.splits["test"].arrays["latents"].iter_blocks())[:100])
    # These run in other processes, because a child's peak memory starts at that of this one.
    for preparation, output in (("export", "dump.npz"), ("fit", "knn.h5")):
        if any(output in command for command in commands):
            run_process([*ORACLE, preparation, str(path), "-o", output], threads)
    for command in commands:
        if "--layer" in command and not store.layers:
            continue
        arguments = [str(path) if word == "STORE" else word for word in command.split()]
        _, seconds, megabytes = run_process([*ORACLE, *arguments], threads)
        durations = [seconds]
        if has_calls:
            durations.append(
                float(run_process(["-c", CALL_SCRIPT, str(path), COMMANDS[command]], threads)[0])
            )
        text = " / ".join(f"{duration:.2f}" for duration in durations)
        cells[f"`{command.replace(' STORE', '')}`"] = f"{text} ({megabytes:,.0f})"
    return cells


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--store", action="append", type=Path, default=[], help="a store or dump of your own")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="the commands that contain one of these")
    parser.add_argument("--no-calls", action="store_true", help="time only the processes")
    options = parser.parse_args()
    names = options.shape or ([] if options.store else ["tiny", "usual", "10x rows"])
    paths = {name: ensure_store(name, options.directory) for name in names}
    paths |= {path.stem: path for path in options.store}
    commands = [command for command in COMMANDS if any(text in command for text in options.only or [""])]
    # This compiles the kernels.
    run_process([*ORACLE, "score", str(ensure_store("tiny", options.directory)), "-d", "all"], os.cpu_count())
    columns = {}
    for name, path in paths.items():
        absolute_path = path.resolve()
        with tempfile.TemporaryDirectory(dir=options.directory) as directory, chdir(directory):
            columns[name] = measure_commands(absolute_path, commands, not options.no_calls)
    print_columns("Seconds, process / call (MB)", columns)


if __name__ == "__main__":
    main()
