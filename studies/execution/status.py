"""The status record of a task, through which a worker or a Slurm job reports to the scheduler."""

import json
from pathlib import Path
from typing import Literal, NamedTuple

from openset_oracle.common.atomic_writes import open_atomic


class TaskStatus(NamedTuple):
    """The state of a task's latest attempt, with the `cause` if it failed.

    A killed process leaves "running". The runner that detects the kill changes it to "failed".
    """

    state: Literal["pending", "submitted", "running", "failed", "done"]
    cause: str | None = None


def read_status(path: Path) -> TaskStatus:
    """Return the record at `path`. A task whose record is missing or corrupt is pending."""
    try:
        record = json.loads(path.read_bytes())
        return TaskStatus(record["state"], record["cause"])
    except (OSError, ValueError, KeyError, TypeError):
        return TaskStatus("pending")


def write_status(path: Path, status: TaskStatus) -> None:
    """Replace the record at `path` atomically."""
    with open_atomic(path, force=True) as stream:
        stream.write(json.dumps({"state": status.state, "cause": status.cause}).encode())
