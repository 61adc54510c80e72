"""Interpreter shutdown after a command."""

import subprocess

import numpy as np
import pytest
from helpers import ORACLE, X, Y, run_python

pytestmark = pytest.mark.usefixtures("in_empty_directory")


@pytest.mark.parametrize("command", ["train digits --epochs 1", "import table.csv --known 0,1"])
def test_exit_reports_no_nanobind_leaks(command):
    np.savetxt("table.csv", np.c_[X, Y], delimiter=",", header="a,b,c,d,e,f,label", comments="", fmt="%g")
    process = subprocess.run([*ORACLE, *command.split(), "-o", "run.h5"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "nanobind" not in process.stderr


def test_score_skips_the_final_garbage_collection(dump):
    np.savez("dump.npz", **dump)
    code = """
import atexit, gc
from openset_oracle.cli.app import main
initial_count = gc.get_freeze_count()
atexit.register(lambda: print(gc.get_freeze_count() > initial_count))
main()
"""
    assert run_python(code, "score", "dump.npz", "-d", "max-logit").splitlines()[-1] == "True"
