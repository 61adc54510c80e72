"""`oracle sweep --slurm`, against a real single-node Slurm cluster on the loopback interface."""

import getpass
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import ORACLE, wait_until
from inline_runner import NoOpRunner

from openset_oracle.featurestore import InputError
from openset_oracle.studies import Slurm, sweep

_SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
_EXECUTABLES = {
    name: shutil.which(name, path=_SEARCH_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")
}
pytestmark = pytest.mark.skipif(
    not all(_EXECUTABLES.values()) or os.geteuid() != 0,
    reason="Slurm is not installed (Debian's slurmctld, slurmd, slurm-client and munge), or this is not root",
)

SLURM_CONF_TEMPLATE = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=1
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=node Default=YES
"""
STUDY = """
datasets = "digits"
known = "neal:0"
detectors = "mine:total"
columns.short = { objective = "softmax", epochs = 1 }
columns.long = { objective = "softmax", epochs = 100 }
columns.cancelled = { objective = "softmax", epochs = 9999 }
"""
SWEEP_ARGUMENTS = "sweep study.toml -o out --allow-code --slurm --gpus 0 --cpus 1 --time 00:10:00"
SWEEP_COMMAND = [*ORACLE, *shlex.split(SWEEP_ARGUMENTS)]


def run_slurm_command(*command):
    """Return the whitespace-separated fields of the command's output."""
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        directory.chmod(0o755)
        (directory / "key").write_bytes(os.urandom(64))
        (directory / "key").chmod(0o600)
        (directory / "slurm.conf").write_text(
            SLURM_CONF_TEMPLATE.format(
                directory=directory,
                user=getpass.getuser(),
                host=socket.gethostname().partition(".")[0],
                ports=[find_free_port(), find_free_port()],
            )
        )
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        patch.setenv("OMP_NUM_THREADS", "1")
        log = stack.enter_context((directory / "log").open("w"))

        def start_daemon(name, *arguments):
            process = subprocess.Popen([_EXECUTABLES[name], *arguments], stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.terminate)

        munge_files = {
            "socket": "munge.socket",
            "key-file": "key",
            "pid-file": "munge.pid",
            "seed-file": "seed",
        }
        munge_options = [f"--{option}={directory / name}" for option, name in munge_files.items()]
        start_daemon("munged", "--foreground", "--force", *munge_options)
        wait_until((directory / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", "node")
        try:
            wait_until(lambda: run_slurm_command("sinfo", "-h", "-o", "%T") == ["idle"], 30)
        except TimeoutError:
            pytest.fail((directory / "log").read_text())
        yield
        run_slurm_command("scancel", "--partition=main")
        wait_until(lambda: not run_slurm_command("squeue", "-h"), 30)


@pytest.fixture(autouse=True)
def cells(cluster, monkeypatch, tmp_path):
    """Write and plan the study."""
    monkeypatch.chdir(tmp_path)
    Path("study.toml").write_text(STUDY)
    Path("mine.py").write_text("def total(features): return features.latents('test').sum(axis=1)")
    return sweep("study.toml", "out", allow_code=True, on=NoOpRunner()).cells


def test_sweep_recovers_from_a_kill_a_preemption_and_a_cancelled_job(cells):
    short_task, long_task, cancelled_task = (cell.score_task.dependencies[0] for cell in cells)
    with subprocess.Popen(SWEEP_COMMAND) as first_process:
        try:
            wait_until(long_task.output_path.with_suffix(".checkpoint.safetensors").exists)
        finally:
            first_process.kill()
    array_id = run_slurm_command("squeue", "-h", "-o", "%F")[0]
    run_slurm_command("scontrol", "suspend", f"{array_id}_2")  # It stays active, and uses no CPU.
    with pytest.raises(InputError, match="Slurm still has"):
        sweep("study.toml", "out", allow_code=True)

    with subprocess.Popen(
        [*SWEEP_COMMAND, "--format", "json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as second_process:
        try:
            # A job that is cancelled before the sweep starts tracking it would be submitted again.
            assert any(line.startswith("Training ") for line in second_process.stderr)
            run_slurm_command("scancel", "--signal=USR2", f"{array_id}_1")  # The signal before a preemption.
            wait_until(lambda: long_task.log_path.read_text().count("Started") == 2)
            run_slurm_command("scancel", f"{array_id}_2")
            output, errors = second_process.communicate(timeout=400)
        finally:
            second_process.kill()
    assert second_process.returncode == 1, errors
    assert {row["objective"] for row in json.loads(output)["results"]} == {"short", "long"}
    assert "Resuming" in long_task.log_path.read_text()
    assert f"Failed: digits, cancelled, neal:0, seed 0: its Slurm job {array_id}_2 is CANCELLED" in errors
    assert cancelled_task.get_status().state == "failed"
    job_arrays = list(json.loads(Path("out/slurm/arrays.json").read_text()).values())
    assert job_arrays[0] == [short_task.name, long_task.name, cancelled_task.name]
    assert list(map(len, job_arrays)) == [3, 2]


def test_terminating_the_sweep_cancels_its_jobs():
    with subprocess.Popen([*SWEEP_COMMAND, "--sbatch", "begin=now+1hour"]) as process:
        wait_until(lambda: len(run_slurm_command("squeue", "-h", "-r", "-o", "%i")) == 3)
        process.send_signal(signal.SIGTERM)
    wait_until(lambda: not run_slurm_command("squeue", "-h"), 10)


def test_rejected_request_is_reported_with_its_cause():
    with pytest.raises(InputError, match=r"Slurm rejected the jobs.*partition"):
        sweep("study.toml", "out", allow_code=True, on=Slurm(partition="nowhere", gpus=0))
    with pytest.raises(InputError, match="job-name is reserved"):
        Slurm(sbatch={"job_name": "mine"})
