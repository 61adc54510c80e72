"""The batch script and the environment that reach sbatch, which a mock records."""

import os
from pathlib import Path

import pytest

from openset_oracle.studies import Slurm
from openset_oracle.studies.execution.slurm_queue import JobTracker
from openset_oracle.studies.execution.tasks import ScoreTask, TrainTask

SBATCH = 'cp "$1" script; env > environment; echo Submitted batch job $$'


@pytest.fixture
def submit(in_empty_directory, tmp_path, monkeypatch):
    for name in ("bin", "logs"):
        Path(name).mkdir()
    for name in ("sbatch", "srun", "squeue", "scancel"):
        Path("bin", name).write_text(f"#!/bin/sh\n{SBATCH if name == 'sbatch' else ''}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    def submit_task(task_class=TrainTask, **options):
        task = task_class(name="task", study_directory=tmp_path, options={})
        Slurm(**options)._submit_array([task], JobTracker(tmp_path))
        return Path("script").read_text()

    return submit_task


@pytest.mark.parametrize(
    ("sbatch", "train_options", "score_options"),
    [
        ({}, "cpus-per-task=4 gres=gpu:1", "cpus-per-task=4"),
        (
            {"gres": "lscratch:100"},
            "cpus-per-task=4 gres=lscratch:100,gpu:1",
            "cpus-per-task=4 gres=lscratch:100",
        ),
        ({"gres": "gpu:a100:1,tmp:9"}, "cpus-per-task=4 gres=gpu:a100:1,tmp:9", "cpus-per-task=4 gres=tmp:9"),
        ({"mem-per-gpu": "32G"}, "cpus-per-task=4 gres=gpu:1 mem-per-gpu=32G", "cpus-per-task=4 mem=32G"),
        ({"gpus": "a100:1"}, "cpus-per-task=4 gpus=a100:1", "cpus-per-task=4"),
        ({"cpus-per-task": "16"}, "cpus-per-task=16 gres=gpu:1", "cpus-per-task=16"),
        ({"cpus_per_gpu": "8"}, "cpus-per-task=8 gres=gpu:1", "cpus-per-task=8"),
    ],
)
def test_resource_options_are_combined(submit, sbatch, train_options, score_options):
    for task_class, expected in [(TrainTask, train_options), (ScoreTask, score_options)]:
        words = submit(task_class, sbatch=sbatch).replace("'", "").split()
        prefixes = ("--cpus", "--gres", "--gpus", "--mem")
        assert {word[2:] for word in words if word.startswith(prefixes)} == set(expected.split())


def test_an_enclosing_allocation_is_hidden_and_our_options_take_precedence(submit, monkeypatch):
    inherited = {"SLURM_CONF": "slurm.conf", "SBATCH_ACCOUNT": "mine"}
    hidden = {"SLURM_CPU_BIND": "quiet", "SBATCH_ARRAY_INX": "0-3", "SBATCH_PARTITION": "other"}
    for name, value in (inherited | hidden).items():
        monkeypatch.setenv(name, value)
    submit(partition="gpu")
    lines = Path("environment").read_text().splitlines()
    assert dict(line.split("=", 1) for line in lines if line.startswith(("SLURM_", "SBATCH_"))) == inherited
    assert os.environ["SBATCH_PARTITION"] == "other"
