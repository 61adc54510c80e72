"""Write a file so that its path holds either the old content or all of the new content."""

import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list


def _make_temporary_path(path: Path, token: str | None = None) -> Path:
    return path.with_name(
        f".{zlib.crc32(os.fsencode(path.name)):08x}-{token or secrets.token_hex(4)}.partial"
    )


def _find_temporary_files(path: Path) -> list[Path]:
    """Return the temporary files of other writers of `path`, whether killed or still running."""
    return sorted(path.parent.glob(_make_temporary_path(path, "*").name))


def remove_temporary_files(path: Path) -> None:
    """Delete the temporary files that writers of `path` left."""
    for temporary_path in _find_temporary_files(path):
        temporary_path.unlink(missing_ok=True)


def _check_disk_space(path: Path, byte_count: int) -> None:
    if byte_count and byte_count > (free_bytes := shutil.disk_usage(path.parent).free):
        stale = format_list(_find_temporary_files(path), 3)
        hint = f"Unless another command is writing it, delete {stale}." if stale else "Choose another path."
        raise InputError(
            f"{path} needs {byte_count / 1e6:,.2f} MB, and its disk has {free_bytes / 1e6:,.2f} MB free. "
            f"{hint}"
        )


def sync_to_disk(stream: BinaryIO) -> None:
    """Flush `stream` through the operating system's cache."""
    stream.flush()
    os.fsync(stream.fileno())


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` in the block to an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"{path}: cannot be written ({cause}). Choose another path.") from error


def check_output_path(path: Path, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise an `InputError` if `path` is unwritable, is one of `inputs`, or exists and `force` is false."""
    with translate_write_errors(path):
        if path.exists():
            if not path.is_file():
                raise InputError(f"{path} is not a file. Give the name of a file to write.")
            if any(input_path.exists() and path.samefile(input_path) for input_path in inputs):
                raise InputError(f"{path} is also an input. Choose another name.")
            if not force:
                raise InputError(f"{path} exists. Choose another name, or replace it with --force.")
        if not path.parent.is_dir():
            raise InputError(f"{path}: there is no directory {path.parent}. Create it first.")
        probe_path = _make_temporary_path(path)
        probe_path.touch()
        probe_path.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: Path, force: bool, min_bytes: int = 0) -> Iterator[BinaryIO]:
    """Open a temporary file, and rename it to `path` if the block ends without an exception.

    Args:
        path: The final path.
        force: Whether an existing file may be replaced.
        min_bytes: A lower bound on the file's size, which is checked against the free disk space.
    """
    check_output_path(path, force)
    _check_disk_space(path, min_bytes)
    temporary_path = _make_temporary_path(path)
    try:
        with translate_write_errors(path):
            with temporary_path.open("x+b") as stream:
                yield stream
                sync_to_disk(stream)
            check_output_path(path, force)
            try:
                temporary_path.replace(path)
            except FileNotFoundError:
                if not path.exists():
                    raise
                raise InputError(f"another command wrote {path} first. Choose another name.") from None
            remove_temporary_files(path)  # After the rename, a concurrent writer has lost the race.
    finally:
        temporary_path.unlink(missing_ok=True)
