"""The file that a score task writes: a NumPy archive of one JSON record and, optionally, per-row arrays.

A score file is a cache. Its name depends on the code, so its format may change freely.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from zipfile import BadZipFile

import numpy as np

from openset_oracle.common.atomic_writes import open_atomic
from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError

if TYPE_CHECKING:
    from openset_oracle.scoring.results import Report


class StoredDiagnostic(NamedTuple):
    """A diagnostic's code, the detectors among its parameters, and its message."""

    code: str
    detectors: tuple[str, ...]
    message: str


class ScoreRecord(NamedTuple):
    """The summary of one scored store. `results` are as in `oracle score --format json`."""

    version: str
    training_device: str
    known: list[str]
    train_row_count: int
    accuracy: float | None
    results: list[dict[str, Any]]
    diagnostics: list[StoredDiagnostic]
    unknown_sets: list[str]
    set_results: list[dict[str, Any]]


def _find_detector_names(diagnostic: Diagnostic) -> tuple[str, ...]:
    parameters = diagnostic.parameters
    return (parameters["method"],) if "method" in parameters else tuple(parameters.get("methods", ()))


def write_score_file(path: Path, report: "Report", train_row_count: int, include_rows: bool) -> None:
    """Write the `report` of one store, and its `train_row_count`, to `path`.

    `include_rows` adds the first detector's per-row scores.
    """
    from openset_oracle.scoring.statistics.by_class import compute_set_results

    (analysis,) = report.analyses
    record = ScoreRecord(
        version=report.version,
        training_device=str(analysis.provenance.get("device")),
        known=analysis.known,
        train_row_count=train_row_count,
        accuracy=analysis.accuracy,
        results=[result.as_dict() for result in analysis.results],
        diagnostics=[
            StoredDiagnostic(item.code, _find_detector_names(item), str(item))
            for item in analysis.diagnostics
        ],
        unknown_sets=analysis.provenance.get("added_unknowns", []),
        set_results=compute_set_results(analysis),
    )
    arrays: dict[str, Any] = {"record": np.frombuffer(json.dumps(record._asdict()).encode(), np.uint8)}
    if include_rows:
        arrays["scores"] = analysis.results[0].scores
        arrays["labels"] = analysis.labels
        arrays["is_unknown"] = analysis.is_unknown
        unit_keys = np.arange(len(analysis.ids)) if analysis.groups is None else analysis.groups
        arrays["units"] = np.unique(unit_keys, return_inverse=True)[1]
    with open_atomic(path, force=True) as stream:
        np.savez_compressed(stream, **arrays)


@contextmanager
def _open_score_file(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as stream, np.load(stream) as archive:
            yield archive
    except (ValueError, KeyError, TypeError, EOFError, BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is corrupt. Delete it, and run the study again to recompute it.") from error


def read_score_record(path: Path) -> ScoreRecord:
    """Return the record in the score file at `path`."""
    with _open_score_file(path) as archive:
        record = ScoreRecord(**json.loads(archive["record"].tobytes()))
    diagnostics = [
        StoredDiagnostic(code, tuple(names), message) for code, names, message in record.diagnostics
    ]
    return record._replace(diagnostics=diagnostics)


def read_row_arrays(
    path: Path, *names: Literal["scores", "labels", "is_unknown", "units"]
) -> list[np.ndarray]:
    """Return the per-row arrays `names` of the score file at `path`, written with `include_rows`."""
    with _open_score_file(path) as archive:
        return [archive[name] for name in names]
