"""Buffer binary records on disk."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from openset_oracle.common.atomic_writes import translate_write_errors


class Spool:
    """A sequence of records in an anonymous temporary file, which is deleted even if the process is killed.

    Args:
        directory: The directory for the file. None selects the system's temporary directory.
    """

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory or Path(tempfile.gettempdir())
        with translate_write_errors(self._directory):
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.raw.close)
        self._record_sizes: list[int] = []
        self._lock = threading.Lock()

    def append(self, record: memoryview) -> None:
        """Write `record` after the existing records."""
        with self._lock, translate_write_errors(self._directory):
            self._file.seek(0, os.SEEK_END)
            self._record_sizes.append(self._file.write(record))
            self._file.flush()

    def __iter__(self) -> Iterator[bytes]:
        offset = 0
        for record_size in self._record_sizes:
            with self._lock:
                self._file.seek(offset)
                record = self._file.read(record_size)
            offset += record_size
            yield record
