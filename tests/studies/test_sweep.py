"""`oracle sweep` on this machine."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import ORACLE, run_python, wait_until
from inline_runner import InlineRunner, NoOpRunner
from PIL import Image
from study_fixtures import SWEEP_STUDY

from openset_oracle.featurestore import InputError, open_store
from openset_oracle.scoring import render, score, summarise
from openset_oracle.studies import sweep
from openset_oracle.studies.execution.score_files import StoredDiagnostic, read_score_record
from openset_oracle.studies.sweeps.summary import merge_diagnostics

STUDY = f"settings = {{ width = 0.1 }}{SWEEP_STUDY}"


@pytest.fixture(autouse=True)
def study_path(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("study.toml").write_text(STUDY)
    return Path("study.toml")


def run_and_count_tasks(**options):
    """Run the sweep, and return the numbers of training and score tasks that it executed."""
    runner = InlineRunner()
    sweep("study.toml", "out", on=runner, **options)
    return len(runner.trained_names), len(runner.scored_names)


def get_total_key(total):
    return total.objective, total.baseline, total.tier, total.detector


def test_summary_equals_the_aggregate_of_the_stores(oracle):
    status, output, errors = oracle("sweep", "study.toml", "-o", "out", "--dry-run")
    assert status == 0, errors
    assert output.splitlines()[1] == "digits, softmax, neal:1, seed 0: train, train oracle, score"
    assert "4 cells, with 6 encoders" in errors
    assert not Path("out").exists()
    status, output, errors = oracle(
        "sweep", "study.toml", "-o", "out", "--report", "out/report.html", "--plots", "plots"
    )
    assert status == 0, errors
    for expected in ("0.776 ± 0.026", "0.98", "Difference from softmax", "t interval over the draws"):
        assert expected in output
    assert "published" in Path("out/report.html").read_text("utf-8")
    assert Path("plots/totals.pdf").exists()

    result = sweep("study.toml", "out")
    store_paths = [cell.score_task.dependencies[0].output_path for cell in result.cells]
    command = open_store(store_paths[3]).provenance["command"]
    assert command.startswith("oracle train digits --known 0,3,5,7,8,9")
    direct_summary = summarise(score(store_paths, ["max-logit", "oracle-linear"]))
    expected_totals = {get_total_key(total): total for total in direct_summary.totals}
    for total in result.summary.totals:
        if total.tier != "representation":
            expected = expected_totals[get_total_key(total)]
            assert (total.mean, total.low, total.high) == (expected.mean, expected.low, expected.high)

    for cell in result.cells:
        assert cell.score_task.output_path.stat().st_size < 2000
        assert str(Path.cwd()) not in repr(read_score_record(cell.score_task.output_path))
    code = "import sys, openset_oracle.studies as s; s.sweep('study.toml', 'out'); print(*sys.modules)"
    assert not {"torch", "pydantic"} & set(run_python(code).split())


def test_only_missing_or_changed_tasks_run(study_path):
    assert run_and_count_tasks() == (6, 4)
    assert run_and_count_tasks() == (0, 0)
    assert run_and_count_tasks(detectors=["knn", "oracle-linear"]) == (0, 4)
    study_path.write_text(STUDY.replace('"neal:1"', '"0,3,5,7,8,9", "neal:2"'))
    assert run_and_count_tasks() == (2, 2)
    study_path.write_text(STUDY + "[columns.bce]\nsettings = { learning_rate = 0.05 }")
    assert run_and_count_tasks() == (3, 2)
    expected_csv = render(sweep(study_path, "out").summary, "csv")
    shutil.move("out", "moved")
    assert render(sweep(study_path, "moved").summary, "csv") == expected_csv


def test_changed_images_are_retrained(study_path):
    rng = np.random.default_rng(0)
    for class_name in "abc":
        Path("photos", class_name).mkdir(parents=True)
        for index in range(10):
            Image.fromarray(rng.integers(0, 255, (8, 8), "u1")).save(f"photos/{class_name}/{index}.png")
    study_path.write_text('datasets = "./photos"\nknown = "a,b"\nepochs = 1\ndetectors = "max-logit"')
    assert run_and_count_tasks() == (1, 1)
    Path("photos/a/0.png").touch()
    assert run_and_count_tasks() == (0, 0)
    Image.new("L", (8, 8)).save("photos/a/0.png")
    assert run_and_count_tasks() == (1, 1)


def test_cell_diagnostics_are_merged_into_the_summary(study_path):
    study_path.write_text(STUDY.replace('"bce"', '"autoencoder"'))
    result = sweep(
        study_path, "out", on=InlineRunner(), detectors=["max-logit", "knn:k=5000"], settings={"width": 0.25}
    )
    assert not result.failures
    assert result.summary.title == "study, with width=0.25"
    clamped_note, skipped_note = (note.partition(": ") for note in result.summary.notes)
    assert (clamped_note[0], skipped_note[0]) == ("softmax, autoencoder", "autoencoder")
    assert "knn" in clamped_note[2]
    assert "max-logit" in skipped_note[2]


def test_diagnostics_are_merged_by_code_and_detector():
    merged = merge_diagnostics(
        [
            ("softmax", StoredDiagnostic("k-clamped", ("knn",), "First {wording}.")),
            ("softmax", StoredDiagnostic("k-clamped", ("lof",), "Same text.")),
            ("bce", StoredDiagnostic("k-clamped", ("knn",), "Unrelated wording.")),
            ("bce", StoredDiagnostic("few-rows", (), "Same text.")),
            ("bce", StoredDiagnostic("few-rows", (), "Same text.")),
        ]
    )
    assert list(map(str, merged)) == [
        "softmax, bce: First {wording}. Other cells have similar notes.",
        "softmax: Same text.",
        "bce: Same text.",
    ]


def test_failed_cell_does_not_stop_the_others(study_path, oracle, monkeypatch):
    study_path.write_text(STUDY + "[columns.bce]\nsettings = { learning_rate = 1e30 }")
    monkeypatch.setattr("openset_oracle.studies.Local", lambda jobs: InlineRunner())
    status, output, errors = oracle("sweep", study_path, "-o", "out", "--format", "json")
    assert status == 1
    assert {row["objective"] for row in json.loads(output)["results"]} == {"softmax"}
    failure_lines = [line for line in errors.splitlines() if line.startswith("Failed: digits, bce")]
    assert len(failure_lines) == 2
    cause, _, log_path = failure_lines[0].partition("Log: ")
    assert "learning_rate" in cause
    assert "learning_rate" in Path(log_path).read_text()
    assert run_and_count_tasks() == (3, 0)


def list_worker_pids(process):
    child_pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [int(pid) for pid in child_pids if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="it finds the workers through /proc")
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_killed_sweep_stops_its_workers_and_keeps_finished_tasks(signal_number, study_path):
    columns = "".join(
        f'[columns.{name}]\nobjective = "bce"\nepochs = {epochs}\n'
        for name, epochs in [("a", 1), ("b", 9998), ("c", 9999)]
    )
    study_path.write_text(f'datasets = "digits"\nknown = "neal:0"\ndetectors = "max-logit"\n{columns}')
    _, second_task, third_task = (
        cell.score_task.dependencies[0] for cell in sweep(study_path, "out", on=NoOpRunner()).cells
    )

    command = [*ORACLE, "sweep", study_path, "-o", "out", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: second_task.get_status().state == "running")
            with pytest.raises(InputError, match="another study is running"):
                sweep(study_path, "out")
            if signal_number == signal.SIGKILL:  # A worker that dies fails only its own task.
                os.kill(*list_worker_pids(process), signal.SIGKILL)
                wait_until(lambda: third_task.get_status().state == "running")
                assert "worker process died" in second_task.get_failure_cause()
            (worker_pid,) = list_worker_pids(process)
            process.send_signal(signal_number)
            wait_until(lambda: not is_alive(worker_pid), 10)
            assert signal_number == signal.SIGKILL or process.wait() == 130
        finally:
            process.kill()
    assert [len(cell.pending_tasks) for cell in sweep(study_path, "out", dry_run=True).cells] == [1, 2, 2]
