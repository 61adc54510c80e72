"""Feather (Arrow IPC) and JSON Lines files."""

from pathlib import Path

import pyarrow as pa
import pyarrow.json

from openset_oracle.common.errors import InputError
from openset_oracle.common.memory import check_memory
from openset_oracle.featurestore.formats.base import Container, ReadOptions, translate_read_errors
from openset_oracle.featurestore.formats.tables import open_arrow_table

# Arrow parses JSON in blocks, and a line must fit in one.
_JSON_BLOCK_BYTES = 1 << 26
_IPC_FILE_SIGNATURE = b"ARROW1"


def open_file(path: Path, options: ReadOptions) -> Container:
    """Load the table at `path`. No field of `options` applies."""
    is_json = path.suffix.lower() in (".jsonl", ".ndjson")
    with translate_read_errors(pa.ArrowException):
        return open_arrow_table(_read_json_lines(path) if is_json else _read_ipc(path))


def _read_json_lines(path: Path) -> pa.Table:
    check_memory("loading it", path.stat().st_size)
    try:
        return pyarrow.json.read_json(path, pyarrow.json.ReadOptions(block_size=_JSON_BLOCK_BYTES))
    except pa.ArrowInvalid as error:
        raise InputError(
            f"it cannot be parsed as JSON Lines ({error}). Each line must be an object, and each field must "
            "have the same type in all lines."
        ) from error


def _read_ipc(path: Path) -> pa.Table:
    """Read the file format, which Feather uses, or the stream format, which Hugging Face uses."""
    source = pa.memory_map(str(path))
    is_file_format = source.read_at(len(_IPC_FILE_SIGNATURE), 0) == _IPC_FILE_SIGNATURE
    table = (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(source).read_all()
    table.validate(full=True)  # The reader does not check offsets, and a corrupt one would crash a kernel.
    return table
