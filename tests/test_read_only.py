"""An install, a home and a data directory that cannot be written, as on many clusters."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import ORACLE, PACKAGES, ROOT, X, Y, write_images

# Root ignores file permissions unless it drops this capability.
DROP_PRIVILEGES = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []


@pytest.fixture
def read_only(in_empty_directory, tmp_path):
    for name in PACKAGES:
        shutil.copytree(
            ROOT / name, f"read_only/openset_oracle/{name}", ignore=shutil.ignore_patterns("__pycache__")
        )
    Path("read_only/openset_oracle/__init__.py").touch()
    write_images("read_only/photos", {"a": 40, "b": 120, "c": 200})
    np.savetxt(
        "read_only/rows.csv", np.c_[X, Y], delimiter=",", header="f0,f1,f2,f3,f4,f5,label", comments=""
    )
    subprocess.run(["chmod", "-R", "a-w", "read_only"], check=True)
    try:
        if not shutil.which([*DROP_PRIVILEGES, "test"][0]) or subprocess.call(
            [*DROP_PRIVILEGES, "test", "!", "-w", "read_only"]
        ):
            pytest.skip("this user cannot be kept from writing")
        yield tmp_path / "read_only"
    finally:
        subprocess.run(["chmod", "-R", "u+w", tmp_path / "read_only"], check=True)


def test_commands_succeed_or_name_the_unwritable_path(read_only):
    environment = os.environ | dict.fromkeys(["PYTHONPATH", "HOME", "XDG_CACHE_HOME"], str(read_only))

    def run_command(command):
        process = subprocess.run(
            [*DROP_PRIVILEGES, *ORACLE, *command.split()],
            capture_output=True,
            text=True,
            env=environment | {"NUMBA_CACHE_DIR": ""},
        )
        assert "Traceback" not in process.stderr
        return process.returncode, process.stdout + process.stderr

    assert run_command("train read_only/photos --epochs 1 --set min_steps=1 -o run.h5")[0] == 0
    assert run_command("import read_only/rows.csv --known 0,1 -o rows.h5")[0] == 0
    status, output = run_command("score run.h5 -d max-logit --bootstrap 0 --report report.html")
    assert (status, "max-logit" in output, Path("report.html").exists()) == (0, True, True)
    status, output = run_command("export run.h5 -o read_only/small.h5")
    assert (status, "read_only/small.h5: cannot be written (Permission denied)" in output) == (1, True)
