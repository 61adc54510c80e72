"""Time a sweep against its cells run sequentially in one process, and then time a rerun of it.

python benchmarks/sweeps.py STUDY
"""

import argparse
import os
import sys
import tempfile

from measuring import ORACLE, print_row, run_process

# Each store is trained and scored by the public functions, with the options that the sweep would use.
RUN_CELLS_SCRIPT = """
import pickle, sys
from openset_oracle.scoring import score
from openset_oracle.training import train
for cell in pickle.load(open(sys.argv[1], "rb")):
    for task in cell.score_task.dependencies:
        if not task.is_done:
            train(output=task.output_path, **task.options)
    store, *oracle_stores = (task.output_path for task in cell.score_task.dependencies)
    score(store, oracle_rep=next(iter(oracle_stores), None), **cell.score_task.options)
"""
PLAN_CELLS_SCRIPT = """
import pathlib, pickle, sys
from openset_oracle.studies import sweep
pathlib.Path(sys.argv[2], "stores").mkdir(parents=True)
cells = sweep(sys.argv[1], sys.argv[2], dry_run=True, draws=int(sys.argv[4])).cells
pickle.dump(cells, open(sys.argv[3], "wb"))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("--draws", default="5")
    arguments = parser.parse_args()
    study, draws, thread_count = arguments.study, arguments.draws, os.cpu_count()
    with tempfile.TemporaryDirectory() as directory:
        cells_path = f"{directory}/cells"
        run_process(
            ["-P", "-c", PLAN_CELLS_SCRIPT, study, f"{directory}/baseline", cells_path, draws], thread_count
        )
        _, baseline_seconds, _ = run_process(["-P", "-c", RUN_CELLS_SCRIPT, cells_path], thread_count)
        sweep_command = [*ORACLE, "sweep", study, "--draws", draws, "-o", f"{directory}/sweep"]
        table, sweep_seconds, _ = run_process(sweep_command, thread_count)
        _, rerun_seconds, _ = run_process(sweep_command, thread_count)
    print(table, file=sys.stderr)
    overhead = sweep_seconds / baseline_seconds - 1
    print_row("The cells, s", "The sweep, s", "Extra", "Once finished, s")
    print_row(*["--:"] * 4)
    print_row(f"{baseline_seconds:.0f}", f"{sweep_seconds:.0f}", f"{overhead:+.1%}", f"{rerun_seconds:.2f}")


if __name__ == "__main__":
    main()
