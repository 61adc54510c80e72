"""Write a `Store` in the current format version."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from zlib_ng import zlib_ng

from openset_oracle.common.atomic_writes import open_atomic, sync_to_disk
from openset_oracle.common.parallel import map_prefetched
from openset_oracle.common.signals import defer_signals
from openset_oracle.featurestore.arrays import (
    Array,
    extend_checksum,
    get_block_row_count,
    iter_row_slices,
    to_bytes,
)
from openset_oracle.featurestore.integrity import append_seal, find_array_ranges
from openset_oracle.featurestore.schema import FORMAT, FORMAT_VERSION, Store
from openset_oracle.featurestore.text_vectors import is_text

# A store above this size is evicted from the page cache at each interval while it is written.
_MAX_CACHED_BYTES = 1 << 30
_EVICTION_INTERVAL_BYTES = 1 << 26
_MAX_UNCOMPRESSED_ELEMENTS = 1000


def write_store(
    store: Store,
    path: str | os.PathLike[str],
    *,
    force: bool = False,
    compress: bool = False,
    progress: Callable[[float], None] | None = None,
) -> None:
    """Write a store atomically.

    Args:
        store: The content.
        path: The output file.
        force: Whether an existing file may be replaced.
        compress: Whether to compress the large arrays with HDF5's shuffle and gzip filters.
        progress: Called with the fraction of the bytes that has been written.
    """
    with stage_store(store, Path(path).expanduser(), force, compress, progress):
        pass


@contextmanager
def stage_store(
    store: Store,
    path: Path,
    force: bool,
    compress: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Iterator[None]:
    """Write `store` to a temporary file, run the block, and rename the file unless the block raises.

    The parameters are those of `write_store`.
    """
    provenance = np.array([json.dumps(dict(store.provenance), allow_nan=False)])
    arrays = store.collect_arrays() | {"provenance": Array.from_values(provenance)}
    logit_kind = "sigmoid" if store.one_vs_rest else "softmax"
    attributes = {"format": FORMAT, "format_version": FORMAT_VERSION, "logit_kind": logit_kind}
    with stage_arrays(arrays, attributes, path, force, compress, progress):
        yield


@contextmanager
def stage_arrays(
    arrays: dict[str, Array],
    attributes: dict[str, Any],
    path: Path,
    force: bool,
    compress: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Iterator[None]:
    """Like `stage_store`, for any `arrays` and root `attributes`. It adds the checksums and the seal."""
    # Variable-width text is mostly padding in the file.
    compressed_names = {name for name, array in arrays.items() if compress or array.dtype.kind == "O"}
    arrays = encode_string_arrays(arrays)
    min_bytes = _count_bytes({name: arrays[name] for name in arrays.keys() - compressed_names})
    with open_atomic(path, force, min_bytes=min_bytes) as stream:
        # From format 1.8 on, HDF5 checksums its own headers.
        with open_hdf5_writer(stream, libver=("v108", "v108")) as file:
            checksums = _write_arrays(file, stream, arrays, compressed_names, progress)
            for name, value in (attributes | {"checksums": json.dumps(checksums)}).items():
                file.attrs[name] = _encode_strings(value) if isinstance(value, str) else value
            array_ranges = find_array_ranges(file, arrays)
        append_seal(stream, array_ranges)
        sync_to_disk(stream)
        yield


@contextmanager
def open_hdf5_writer(stream: IO[bytes], **options: Any) -> Iterator[h5py.File]:
    """Open `stream` as an HDF5 file with h5py's `options`. Opening and closing it cannot be interrupted."""
    with ExitStack() as stack:
        with defer_signals():
            file = h5py.File(stream, "w", **options)
            stack.callback(defer_signals()(file.close))
        yield file


def _encode_strings(strings: str | np.ndarray) -> np.ndarray:
    """Encode as fixed-length UTF-8. HDF5 stores variable-length strings on a heap that has no checksum."""
    encoded = np.asarray(np.strings.encode(np.asarray(strings), "utf-8", "backslashreplace"))
    return encoded.astype(h5py.string_dtype("utf-8", max(1, encoded.itemsize)))


def encode_string_arrays(arrays: dict[str, Array]) -> dict[str, Array]:
    """Return `arrays` with each Unicode array encoded for HDF5."""
    return {
        name: _encode_text_array(array) if is_text(array.dtype) else array for name, array in arrays.items()
    }


def _encode_text_array(array: Array) -> Array:
    values = array.read()
    if values.dtype.kind == "U":
        return Array.from_values(_encode_strings(values))
    # Variable-width text is padded one block at a time.
    encoded = [text.encode("utf-8", "backslashreplace") for text in values.tolist()]
    dtype = h5py.string_dtype("utf-8", max([1, *map(len, encoded)]))
    row_slices = list(iter_row_slices(len(encoded), get_block_row_count(array.shape, dtype)))
    return array.derive(
        lambda: (np.array(encoded[row_slice], dtype) for row_slice in row_slices), dtype=dtype
    )


def _count_bytes(arrays: dict[str, Array]) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays.values())


def _write_arrays(
    file: h5py.File,
    stream: IO[bytes],
    arrays: dict[str, Array],
    compressed_names: set[str],
    progress: Callable[[float], None] | None,
) -> dict[str, int]:
    """Write `arrays` on a second thread while the next blocks are read, and return their checksums."""
    writers = {
        name: _DatasetWriter(file, stream, name, array, name in compressed_names)
        for name, array in arrays.items()
    }

    def write_blocks(blocks: dict[str, np.ndarray]) -> int:
        for name, block in blocks.items():
            writers[name].append(block)
        return sum(block.nbytes for block in blocks.values())

    total_bytes = _count_bytes(arrays)
    written_bytes = evicted_bytes = 0
    for byte_count in map_prefetched(write_blocks, _iter_named_blocks(arrays), threads=1):
        if total_bytes > _MAX_CACHED_BYTES and written_bytes - evicted_bytes > _EVICTION_INTERVAL_BYTES:
            evicted_bytes = written_bytes
            _evict_from_page_cache(stream)
        written_bytes += byte_count
        if progress:
            progress(written_bytes / total_bytes)
    return {name: writer.checksum for name, writer in writers.items()}


def _evict_from_page_cache(stream: IO[bytes]) -> None:
    """Start writeback, so that a large store does not evict its own source file from the page cache."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _iter_named_blocks(arrays: dict[str, Array]) -> Iterator[dict[str, np.ndarray]]:
    """Yield blocks by array name. A parent of several row selections, such as splits, is read only once."""
    masks_by_parent: defaultdict[Array, dict[str, np.ndarray | None]] = defaultdict(dict)
    for name, array in arrays.items():
        parent, mask = array.row_selection or (array, None)
        masks_by_parent[parent][name] = mask
    for parent, masks in masks_by_parent.items():
        for first_row, block in parent.enumerate_blocks():
            blocks = {}
            for name, mask in masks.items():
                if mask is None:
                    blocks[name] = block
                elif (block_mask := mask[first_row : first_row + len(block)]).any():
                    blocks[name] = block if block_mask.all() else block[block_mask]
            yield blocks


class _DatasetWriter:
    """Creates an HDF5 dataset, fills it in row order, and computes its checksum."""

    def __init__(self, file: h5py.File, stream: IO[bytes], name: str, array: Array, compress: bool) -> None:
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        if compress and math.prod(array.shape) > _MAX_UNCOMPRESSED_ELEMENTS:
            chunk_row_count = min(array.shape[0], get_block_row_count(array.shape, array.dtype))
            chunk_shape = (chunk_row_count, *array.shape[1:])
            options = {"chunks": chunk_shape, "shuffle": True, "compression": "gzip", "compression_opts": 1}
        else:
            properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            options = {"fill_time": "never"}
        self._dataset = file.create_dataset(
            name, array.shape, array.dtype.newbyteorder("<"), track_times=False, dcpl=properties, **options
        )
        self._stream = stream
        self._offset = self._dataset.id.get_offset()
        self._row_count = 0
        self.checksum = 0

    def append(self, block: np.ndarray) -> None:
        self.checksum = extend_checksum(self.checksum, block)
        if self._dataset.chunks:
            self._append_chunked(block)
        elif block.size:
            # Writing directly to the range that HDF5 allocated is faster, and releases the GIL.
            self._stream.seek(self._offset)
            self._offset += self._stream.write(to_bytes(block).data)

    def _append_chunked(self, block: np.ndarray) -> None:
        chunk_row_count = self._dataset.chunks[0]
        while len(block):
            buffered_count = self._row_count % chunk_row_count
            chunk_start = self._row_count - buffered_count
            if buffered_count == 0:
                self._chunk = np.zeros(self._dataset.chunks, self._dataset.dtype)
            copied_count = min(len(block), chunk_row_count - buffered_count)
            self._chunk[buffered_count : buffered_count + copied_count] = block[:copied_count]
            block = block[copied_count:]
            self._row_count += copied_count
            if self._row_count % chunk_row_count == 0 or self._row_count == len(self._dataset):
                chunk_offsets = (chunk_start, *[0] * (self._chunk.ndim - 1))
                self._dataset.id.write_direct_chunk(chunk_offsets, _compress_chunk(self._chunk))


def _compress_chunk(chunk: np.ndarray) -> bytes:
    """Apply the equivalent of HDF5's shuffle and deflate filters, with the faster zlib-ng."""
    # Floats have no long matches, and compress better when the search for matches is disabled.
    strategy = zlib_ng.Z_RLE if chunk.dtype.kind == "f" else zlib_ng.Z_DEFAULT_STRATEGY
    compressor = zlib_ng.compressobj(2, strategy=strategy)
    byte_planes = to_bytes(chunk).reshape(-1, chunk.itemsize).T
    return b"".join(compressor.compress(plane.copy().data) for plane in byte_planes) + compressor.flush()
