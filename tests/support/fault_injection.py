"""Kill commands at random moments, fill their disk and damage their stores. None may lose data.

test_robustness.py runs a few seeded rounds. For many: python tests/support/fault_injection.py ROUNDS
"""

import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from openset_oracle.featurestore import InputError, inspect, open_store
from openset_oracle.scoring import score

STUDY = (
    'datasets = "digits"\nknown = ["neal:0", "neal:1"]\nepochs = 2\ndetectors = ["max-logit"]\nbootstrap = 0'
)
COMMANDS = {
    "train": "train digits --epochs 8 --set width=0.5 --set precision=float32 -o out/run.h5",
    "import": "import --train a.npy --test b.npy --unknown c.npy -o out/run.h5",
    "sweep": "sweep study.toml -o out",
}
# A fork of a process that has its libraries loaded starts at once, so a random moment falls within the work.
FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(
    [
        "openset_oracle.cli.app",
        "openset_oracle.featurestore.importing.pipeline",
        "openset_oracle.training.run",
        "openset_oracle.studies.sweeps.run",
        "openset_oracle.scoring.pipeline",
        "sklearn.datasets",
        "torch._dynamo",
        "fault_injection",
    ]
)


def _run_child(arguments, max_file_bytes):
    from openset_oracle.cli.app import main
    from openset_oracle.training import checkpoints, loop

    checkpoints._MIN_SAVE_INTERVAL_SECONDS = checkpoints._SAVE_INTERVAL_FACTOR = (
        loop._REPORT_INTERVAL_SECONDS
    ) = 0.02
    multiprocessing.get_context = lambda _, get_context=multiprocessing.get_context: get_context("fork")
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1), os.dup2(log, 2)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    sys.argv = ["oracle", *arguments]
    main()


def run_command(name, signal_number=None, timeout=None, max_file_bytes=None, force=False):
    """Return the exit status and the output. `signal_number` is sent after `timeout` seconds."""
    process = FORK_CONTEXT.Process(
        target=_run_child, args=(COMMANDS[name].split() + (["--force"] if force else []), max_file_bytes)
    )
    process.start()
    process.join(timeout)
    if process.is_alive():
        os.kill(process.pid, signal_number)
    process.join()
    # A forked worker, unlike a spawned result, outlives its sweep.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.exitcode, Path("log").read_text()


def read_fingerprints():
    paths = sorted(Path("out").rglob("*.h5"))
    return {path: inspect(path, verify=True)["content_fingerprint"] for path in paths}


def run_uninterrupted(name):
    """Return the fingerprints of the stores that the command writes, and its seconds."""
    for part, rows in zip("abc", (100_000, 1000, 1000), strict=True):
        np.save(part, np.random.default_rng(list(part.encode())).random((rows, 64), "f4"))
    Path("study.toml").write_text(STUDY)
    for _ in range(2):  # The first fills the caches.
        shutil.rmtree("out", ignore_errors=True)
        Path("out").mkdir()
        start = time.monotonic()
        status, output = run_command(name)
        assert status == 0, output
    return read_fingerprints(), time.monotonic() - start


FULL_DISK = 0
FAULTS = (signal.SIGKILL, FULL_DISK, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)


def inject_faults(name, round_count, generator, faults=FAULTS):
    """After each fault, every store is complete and correct, and the same command finishes the work."""
    (expected, seconds), outcomes = run_uninterrupted(name), Counter()
    max_store_bytes = max(path.stat().st_size for path in expected)
    for fault in np.resize(faults, round_count).tolist():
        shutil.rmtree("out")
        Path("out").mkdir()
        if fault:
            status, output = run_command(name, fault, generator.uniform(0, seconds))
        else:
            status, output = run_command(
                name, max_file_bytes=int(np.geomspace(3000, max_store_bytes - 1)[generator.integers(50)])
            )
            assert status == 1, output
            assert "File too large" in output
        assert "Traceback" not in output, output
        assert read_fingerprints().items() <= expected.items()
        if status and (name == "sweep" or not read_fingerprints()):
            # A kill can come between the naming of the weights and that of their store.
            retry_status, output = run_command(name, force=Path("out/run.safetensors").exists())
            assert retry_status == 0, output
        assert read_fingerprints() == expected
        assert not list(Path("out").rglob("*.partial")), (fault, list(Path("out").rglob("*")))
        assert name != "train" or Path("out/run.safetensors").exists()
        outcomes[
            signal.Signals(fault).name if fault else "full disk", "stopped" if status else "too late"
        ] += 1
    return outcomes


def corrupt_store(source, round_count, generator):
    """Truncate a store, or flip result of its bits."""

    def score_store(path):
        report = score(path, ["max-logit", "centre"], strict=False, bootstrap=0)
        return [result.scores.tolist() for result in report.results], open_store(path).classes

    original, expected, outcomes = Path(source).read_bytes(), score_store(source), Counter()
    for round_index in range(round_count):
        corrupted, offset = bytearray(original), int(generator.integers(len(original)))
        if round_index % 4:
            corrupted[offset] ^= 1 << int(generator.integers(8))
        else:
            del corrupted[offset:]
        Path("damaged.h5").write_bytes(corrupted)
        try:
            assert score_store("damaged.h5") == expected
            outcomes["correct"] += 1
        except InputError as error:
            outcomes["rejected" if str(error).startswith("damaged.h5: ") else str(error)] += 1
    return outcomes


if __name__ == "__main__":
    stores, count = (
        sorted(Path(__file__).resolve().parents[1].glob("featurestore/stores/*.h5")),
        int(sys.argv[1]),
    )
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        for command in COMMANDS:
            print(command, dict(inject_faults(command, count, np.random.default_rng())), flush=True)
        for store in stores:
            print(store.name, dict(corrupt_store(store, 10 * count, np.random.default_rng())))
