"""Concurrent callers, the home directory and the locale."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from helpers import ORACLE

from openset_oracle.common.atomic_writes import open_atomic
from openset_oracle.featurestore import InputError, open_store, write_store
from openset_oracle.scoring import save_report, save_scores, score

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def test_concurrent_reports_are_equal_and_leave_rc_params(dump):
    report, original_params = score(dump, "max-logit", bootstrap=20), dict(matplotlib.rcParams)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: save_report(report, f"{name}.html"), "abc"))
    assert len({Path(f"{name}.html").read_text() for name in "abc"}) == 1
    assert dict(matplotlib.rcParams) == original_params


def test_the_slower_of_two_writers_is_told_of_the_other():
    def write_both():
        with open_atomic(Path("out"), force=True), open_atomic(Path("out"), force=True) as stream:
            stream.write(b"faster")

    with pytest.raises(InputError, match="another command wrote out first"):
        write_both()
    assert Path("out").read_bytes() == b"faster"


def test_home_directory_is_expanded(dump, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_store(open_store(dump), "~/run.h5")
    save_scores(score("~/run.h5", "norm", bootstrap=0), "~/scores.csv")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.h5", "scores.csv"]


def test_output_is_utf8_in_any_locale(dump):
    np.savez("dump.npz", **dump, classes=["a", "b", "c", "d", "猫"])
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    command = [*ORACLE, "score", "dump.npz", "-d", "norm", "--by-class", "--save-scores", "scores.csv"]
    assert "猫" in subprocess.check_output(command, env=environment).decode()
    assert Path("scores.csv").exists()


def test_totals_of_one_store_fails_before_reading_it(oracle):
    assert "--totals requires" in oracle("score", "missing.h5", "--totals")[2]
