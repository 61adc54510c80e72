"""A task's status comes from its record, whatever its log contains."""

from dataclasses import dataclass

import pytest

from openset_oracle.cli.study_options import parse_time_limit
from openset_oracle.featurestore import InputError
from openset_oracle.studies.execution import slurm_queue
from openset_oracle.studies.execution.slurm_queue import JobTracker, SlurmJob
from openset_oracle.studies.execution.tasks import Resources, ScoreTask, run_task


@dataclass(frozen=True, kw_only=True)
class StubTask(ScoreTask):
    """Raises `options["error"]` if it is set, and otherwise writes an empty output."""

    def execute(self, resources, reporter):
        if "error" in self.options:
            raise self.options["error"]
        self.output_path.touch()


@pytest.fixture
def task(tmp_path):
    for name in ("logs", "scores"):
        (tmp_path / name).mkdir()
    return StubTask(name="stub", study_directory=tmp_path, options={})


@pytest.fixture
def wait_with_job_states(task, monkeypatch):
    """Return a function that waits for `task` while squeue reports the given states in turn."""

    def wait(*states):
        polls = ({"stub": SlurmJob("7_0", state)} if state else {} for state in states)
        monkeypatch.setattr(slurm_queue.time, "sleep", lambda seconds: None)
        monkeypatch.setattr(JobTracker, "query_jobs", lambda tracker: next(polls))
        assert list(JobTracker(task.study_directory).wait_for_tasks([task])) == [task]

    return wait


@pytest.mark.parametrize(
    ("error", "expected_cause"),
    [(InputError("first\nsecond"), r"first\nsecond"), (KeyError("name"), "KeyError('name')")],
)
def test_failure_is_recorded_and_cleared_by_a_retry(error, expected_cause, task):
    assert task.get_status().state == "pending"
    task.options["error"] = error
    run_task(task, Resources())
    assert ("Traceback" in task.log_path.read_text()) == isinstance(error, KeyError)
    task.log_path.write_text("Done.\n")
    assert task.get_status() == ("failed", expected_cause)

    task.options.clear()
    run_task(task, Resources())
    assert task.get_status().state == "done"
    assert not task.status_path.exists()


def test_corrupt_record_means_pending(task):
    task.status_path.write_text('{"sta')
    assert task.get_status().state == "pending"


def test_killed_job_is_reported_with_its_slurm_state(task, wait_with_job_states):
    task.mark_running()
    task.append_log("Error: this line is not a status.")
    wait_with_job_states("RUNNING", "OUT_OF_MEMORY", "OUT_OF_MEMORY")
    assert "job 7_0 is OUT_OF_MEMORY" in task.get_failure_cause()


def test_job_that_recorded_its_failure_keeps_the_cause(task, wait_with_job_states):
    task.mark_failed("the loss is not finite.")
    wait_with_job_states("COMPLETED", "COMPLETED")
    assert task.get_failure_cause() == "the loss is not finite."


def test_resubmitted_job_does_not_report_an_earlier_failure(task, wait_with_job_states):
    task.mark_failed("an earlier cause.")
    task.mark_submitted()
    wait_with_job_states("PENDING", None, None)
    assert "no longer listed" in task.get_failure_cause()


def test_requeued_job_is_not_reported_as_ended(task, wait_with_job_states):
    task.mark_running()
    wait_with_job_states("PREEMPTED", "PENDING", "RUNNING", "CANCELLED", "CANCELLED")
    assert "is CANCELLED" in task.get_failure_cause()


@pytest.mark.parametrize(("text", "expected"), [("90", 90), ("04:30:00", 270), ("1-02:00:00", 1560)])
def test_time_limit_is_parsed_as_minutes(text, expected):
    assert parse_time_limit(text) == expected
