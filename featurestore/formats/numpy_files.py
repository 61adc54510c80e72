"""NumPy's .npy and .npz files, and raw binary files with no header."""

import math
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from openset_oracle.common.errors import InputError
from openset_oracle.common.memory import check_memory
from openset_oracle.featurestore.arrays import Array, get_block_row_count, iter_row_slices
from openset_oracle.featurestore.formats.base import (
    DEFAULT_KEY,
    ZIP_SIGNATURE,
    Container,
    ReadOptions,
    make_pickle_error,
    translate_read_errors,
)
from openset_oracle.featurestore.formats.objects import MappingContainer, flatten_object

RAW_LAYOUT_PATTERN = re.compile(r"(float(?:16|32|64)|int(?:32|64))(?:x([1-9]\d*))?")
_SPARSE_NPZ_KEYS = {"format", "shape", "data"}
type _StreamOpener = Callable[[], IO[bytes]]


def open_file(path: Path, options: ReadOptions) -> Container:
    """Open the .npy or .npz file at `path`. An object array requires `options.allow_pickle`."""
    with path.open("rb") as stream:
        is_archive = stream.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
    if is_archive or path.suffix.lower() == ".npz":
        archive = _NpzContainer(path, options.allow_pickle)
        return _open_sparse_npz(path) if set(archive.list_keys()) >= _SPARSE_NPZ_KEYS else archive
    values = _read_npy(DEFAULT_KEY, lambda: path.open("rb"), path.stat().st_size, options.allow_pickle, path)
    return MappingContainer(flatten_object(values))


def _open_sparse_npz(path: Path) -> Container:
    """Load the matrix that `scipy.sparse.save_npz` wrote to `path`."""
    import scipy.sparse

    with zipfile.ZipFile(path) as archive:
        check_memory("loading it", sum(member.file_size for member in archive.infolist()))
    return MappingContainer({DEFAULT_KEY: scipy.sparse.load_npz(path)})


def open_raw(path: Path, layout: str) -> Container:
    """Open a little-endian file with no header, such as `np.memmap` writes.

    Args:
        path: The file.
        layout: The dtype and the optional width, as in "float64x2048". It must match `RAW_LAYOUT_PATTERN`.
    """
    dtype_name, _, width = layout.partition("x")
    dtype, byte_count = np.dtype(dtype_name).newbyteorder("<"), path.stat().st_size
    row_count, remainder = divmod(byte_count, int(width or 1) * dtype.itemsize)
    if remainder:
        raise InputError(
            f"its size of {byte_count:,} bytes is not a multiple of the size of a {layout} row. "
            "Check the dtype and width."
        )
    shape = (row_count, int(width)) if width else (row_count,)
    return MappingContainer({layout: _wrap_stream(layout, lambda: path.open("rb"), 0, shape, dtype)})


class _NpzContainer(Container):
    def __init__(self, path: Path, allow_pickle: bool) -> None:
        self._archive = zipfile.ZipFile(path)
        self._allow_pickle = allow_pickle
        for member in self._archive.infolist():
            # Opening a member compares the name in its header with the name in the central directory.
            self._archive.open(member).close()

    def list_keys(self) -> list[str]:
        return [name.removesuffix(".npy") for name in self._archive.namelist() if name.endswith(".npy")]

    def get_array(self, name: str) -> Array:
        member = self._archive.getinfo(f"{name}.npy")
        values = _read_npy(name, partial(self._archive.open, member), member.file_size, self._allow_pickle)
        return MappingContainer({name: values}).get_array(name)


def _wrap_stream(
    name: str, open_stream: _StreamOpener, offset: int, shape: tuple[int, ...], dtype: np.dtype
) -> Array:
    """Return the C-order array that begins at byte `offset` of a stream."""

    def iter_blocks() -> Iterator[np.ndarray]:
        with translate_read_errors(), open_stream() as stream:
            stream.read(offset)  # Seeking would disable the CRC check of a zip member.
            for row_slice in iter_row_slices(shape[0], get_block_row_count(shape, dtype)):
                row_count = row_slice.stop - row_slice.start
                data = stream.read(row_count * math.prod(shape[1:]) * dtype.itemsize)
                yield np.frombuffer(data, dtype).reshape(row_count, *shape[1:])

    return Array(name, shape, dtype, iter_blocks)


def _read_npy(
    name: str, open_stream: _StreamOpener, byte_count: int, allow_pickle: bool, path: Path | None = None
) -> Array | np.ndarray:
    """Return a lazy `Array`, or the loaded values if the dtype is object or structured.

    Args:
        name: The array's name in messages.
        open_stream: Opens the .npy data.
        byte_count: The size of the .npy data, including its header.
        allow_pickle: Whether to load an object array.
        path: The file, if it can be memory-mapped. A member of an archive cannot.
    """
    with translate_read_errors(), open_stream() as stream:
        major_version = npy.read_magic(stream)[0]
        read_header = npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(stream)
        offset = stream.tell()

    def load_values() -> np.ndarray:
        check_memory(name, byte_count)
        with translate_read_errors(Exception), open_stream() as stream:
            return npy.read_array(stream, allow_pickle=allow_pickle)

    if dtype.hasobject:
        if not allow_pickle:
            raise make_pickle_error(f"{name} is a pickled object array")
        return load_values()
    if math.prod(shape) * dtype.itemsize != byte_count - offset:
        raise InputError(
            f"{name} declares shape {shape} but holds {byte_count - offset:,} bytes, so the file is damaged."
        )
    if dtype.names:
        return load_values()
    if not is_fortran_order or len(shape) < 2:
        return _wrap_stream(name, open_stream, offset, shape or (1,), dtype)

    def iter_fortran_blocks() -> Iterator[np.ndarray]:
        if path is None:
            yield from Array.from_values(load_values()).iter_blocks()
            return
        # The file is mapped again for each block. Otherwise all of it would count as resident memory.
        for row_slice in iter_row_slices(shape[0], 8 * get_block_row_count(shape, dtype)):
            yield np.array(np.load(path, mmap_mode="r")[row_slice], order="C")

    return Array(name, shape, dtype, iter_fortran_blocks)
