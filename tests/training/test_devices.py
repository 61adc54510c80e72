"""Device selection, and the CPU fallback when a GPU is present but its driver is too old."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from helpers import ORACLE, write_images
from inline_runner import InlineRunner

from openset_oracle.featurestore import InputError
from openset_oracle.studies import Local, Slurm, sweep
from openset_oracle.studies.execution.scheduler import configure_runner
from openset_oracle.studies.execution.slurm import _RequeueableJob
from openset_oracle.training import extract, train
from openset_oracle.training.devices import resolve_devices

pytestmark = pytest.mark.usefixtures("in_empty_directory")

DRIVER_ERROR = "The NVIDIA driver on your system is too old (found version 11040). Please update your driver."
STUDY = 'datasets = "digits"\nknown = "neal:0"\nepochs = 1\ndetectors = "max-logit"\n'
COMMANDS = {
    "train": "train digits --epochs 1 -o other.h5",
    "extract": "extract run.h5 photos/ -o other.h5",
    "predict": "predict run.h5 photos/ -d max-logit",
    "sweep": "sweep study.toml -o out",
    "exposure": "exposure digits --targets 0 --outliers digits:7,8 --objective hsc --seeds 3 "
    "--epochs 1 -o out",
}


@pytest.fixture(autouse=True)
def write_study_file(in_empty_directory):
    Path("study.toml").write_text(STUDY)


@pytest.fixture
def old_driver(monkeypatch):
    """torch's behavior with an old driver: NVML counts the GPU, and the CUDA runtime does not initialize."""
    pending_warnings = [f"CUDA initialization: {DRIVER_ERROR}"]

    def query_availability():
        if pending_warnings:
            warnings.warn(pending_warnings.pop(), stacklevel=2)
        return False

    def initialize_cuda():
        raise RuntimeError(DRIVER_ERROR)

    train("digits", "run.h5", epochs=1, device="cpu")
    write_images("photos", {"red": (200, 0, 0), "blue": (0, 0, 200)}, count=6)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", query_availability)
    monkeypatch.setattr(torch.cuda, "init", initialize_cuda)


@pytest.fixture
def mock_slurm_commands(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)


@pytest.mark.filterwarnings("error:CUDA initialization")
@pytest.mark.parametrize("command", COMMANDS)
def test_old_driver_falls_back_to_cpu_with_one_note(command, old_driver, oracle, monkeypatch):
    def run_in_process(runner, tasks):
        assert runner._allocate_resources(tasks)[0].device == (None if tasks[0].dependencies else "cpu")
        return InlineRunner().run(tasks)

    monkeypatch.setattr(Local, "run", run_in_process)
    status, _, errors = oracle(*COMMANDS[command].split())
    assert status == 0, errors
    assert errors.count("Using the CPU") == errors.count("too old (found version 11040)") == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_old_driver_rejects_explicit_cuda(command, old_driver, oracle):
    status, _, errors = oracle(*COMMANDS[command].split(), "--device", "cuda")
    assert status == 1
    assert all(text in errors for text in ("Error: device 'cuda' is unusable", "too old", "--device cpu"))
    assert not Path("out").exists()


@pytest.mark.filterwarnings("error:CUDA initialization")
def test_old_driver_is_not_reported_for_explicit_cpu_or_a_module(old_driver):
    notes = []
    train("digits", "other.h5", epochs=1, device="cpu", note=notes.append)
    batches = torch.utils.data.DataLoader([(torch.randn(4), index % 2) for index in range(40)], 8)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    extract(model, batches, "module.h5", unknown={"far": batches}, note=notes.append)
    assert not [note for note in notes if "CUDA" in note]


def test_old_driver_is_reported_once_per_study_and_without_nvml(old_driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    notes = []
    runner = configure_runner(None, None, notes.append)
    assert runner.resolve_devices() == ["cpu"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert runner.resolve_devices() == ["cpu"]
    assert len(notes) == 1


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda or not shutil.which("gcc"),
    reason="it requires Linux, a CUDA build of torch and gcc",
)
def test_mock_driver_libraries_produce_no_torch_warning(tmp_path):
    sources = {
        "libcuda.so.1": "int cuInit(int f){return 0;} int cuDriverGetVersion(int*v){*v=11040;return 0;}",
        "libnvidia-ml.so.1": "int nvmlInit(){return 0;} int nvmlDeviceGetCount_v2(int*n){*n=1;return 0;}",
    }
    for name, source in sources.items():
        subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", name], input=source.encode(), check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    for command in ("train", "sweep"):
        process = subprocess.run(
            [*ORACLE, *COMMANDS[command].split()], env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        assert process.stderr.count("Using the CPU") == 1
        assert "Warning" not in process.stderr


@pytest.mark.parametrize(
    ("device", "expected"),
    [(None, ["cuda:0", "cuda:1"]), ("cuda", ["cuda:0", "cuda:1"]), ("cuda:1", ["cuda:1"]), ("cpu", ["cpu"])],
)
def test_study_device_selects_worker_devices(device, expected, monkeypatch):
    worker_devices = []

    def record_devices(runner, tasks):
        worker_devices.extend(machine.device for machine in runner._allocate_resources(tasks))
        yield from ()

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(Local, "run", record_devices)
    Path("study.toml").write_text(f"{STUDY}seeds = [0, 1, 2]")
    sweep("study.toml", "out", device=device)
    assert worker_devices == expected
    with pytest.raises(InputError, match=r"no device 'cuda:2' here\. Choose from cpu, cuda:0, cuda:1"):
        resolve_devices("cuda:2")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--device gpu", "must be cpu, cuda or cuda:N; got 'gpu'"),
        ("--slurm --device cuda:1", "--device cuda:1 cannot be used with --slurm"),
        ("--slurm --device cuda --gpus 0", "--device cuda conflicts with --gpus 0"),
        ("--slurm --device cpu --gpus 1", "--device cpu conflicts with --gpus 1"),
        ("--slurm --device cpu --sbatch gres=gpu:a100:1", "--device cpu conflicts with --sbatch gres"),
    ],
)
def test_invalid_study_device_is_rejected(options, expected, oracle, mock_slurm_commands):
    status, _, errors = oracle("sweep", "study.toml", "-o", "out", *options.split())
    assert status == 1
    assert expected in errors
    assert not Path("out").exists()


@pytest.mark.parametrize(("device", "expected"), [(None, "gpu:1"), ("cuda", "gpu:1"), ("cpu", None)])
def test_slurm_job_requests_and_uses_the_device(device, expected, mock_slurm_commands, monkeypatch):
    runner = configure_runner(Slurm(), device, print)
    assert runner._build_sbatch_options(include_gpus=True).get("gres") == expected
    machines = []
    monkeypatch.setattr(
        "openset_oracle.studies.execution.slurm.run_task", lambda _, machine: machines.append(machine)
    )
    _RequeueableJob(runner.device)(None)
    assert machines[0].device == device
