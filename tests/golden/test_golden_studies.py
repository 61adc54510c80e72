"""Study directories from the released code are reused without training, and give the recorded JSON."""

import shutil

import pytest
from golden_cases import METRIC_TOLERANCE, STUDY_COMMANDS, compute_study_json
from golden_support import assert_json_close, extract_study, load_expected_json, write_images
from inline_runner import InlineRunner

from openset_oracle.studies import Local


def get_modification_times(directory):
    return {path.name: path.stat().st_mtime_ns for path in directory.iterdir()}


@pytest.fixture(params=STUDY_COMMANDS)
def study_directory(request, tmp_path, monkeypatch):
    monkeypatch.setattr(Local, "run", lambda _, tasks: InlineRunner().run(tasks))
    write_images(tmp_path)
    extract_study(tmp_path, request.param)
    return tmp_path / request.param


def assert_study_matches(study_directory):
    """Run the study, and check that it writes no store and prints the recorded JSON."""
    store_times = get_modification_times(study_directory / "stores")
    actual = compute_study_json(study_directory.parent, study_directory.name)
    assert get_modification_times(study_directory / "stores") == store_times
    assert_json_close(actual, load_expected_json("studies")[study_directory.name], METRIC_TOLERANCE)


def test_study_reuses_released_stores_and_its_own_score_files(study_directory):
    # A score file's name depends on the package version, so the first run scores again.
    assert_study_matches(study_directory)
    score_times = get_modification_times(study_directory / "scores")
    assert_study_matches(study_directory)
    assert get_modification_times(study_directory / "scores") == score_times


def test_study_recomputes_deleted_score_files(study_directory):
    score_file_count = len(get_modification_times(study_directory / "scores"))
    shutil.rmtree(study_directory / "scores")
    # plan.json caches the task names of a built-in data set. Without it, they are derived again.
    (study_directory / "plan.json").unlink()
    assert_study_matches(study_directory)
    assert len(get_modification_times(study_directory / "scores")) == score_file_count
