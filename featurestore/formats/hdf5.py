"""HDF5 files, including the conventions of MATLAB 7.3 and AnnData.

A file stays open while any of its arrays is referenced, so a store that is replaced during a read is still
read completely.
"""

import importlib
import importlib.util
import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.memory import check_memory
from openset_oracle.featurestore.arrays import Array, get_block_row_count, iter_row_slices
from openset_oracle.featurestore.formats.base import (
    Container,
    ReadOptions,
    make_matlab_object_error,
    translate_read_errors,
)
from openset_oracle.featurestore.formats.sparse import wrap_compressed_matrix
from openset_oracle.featurestore.integrity import verify_seal
from openset_oracle.featurestore.text_vectors import make_text_vector, to_text

_FILTER_NAMES = {
    307: "bzip2",
    32001: "blosc",
    32004: "lz4",
    32008: "bitshuffle",
    32015: "zstd",
    32026: "blosc2",
}
# MATLAB's internal groups, and the AnnData groups that do not have one value per row.
_SKIPPED_GROUPS = {"#refs#", "#subsystem#", "obsp", "raw", "uns", "var", "varm", "varp"}
# AnnData 0.7 keeps category names in this subgroup. Earlier versions have no `raw` group.
_LEGACY_CATEGORIES = "__categories"
_LEGACY_RAW_KEYS = ("raw.X", "raw.var")
_SPARSE_PARTS = ("data", "indices", "indptr")
_MAX_GROUP_DEPTH = 8


def open_file(path: Path, options: ReadOptions) -> Container:
    """Open the HDF5 file at `path`. No field of `options` applies."""
    return Hdf5Container(path)


class Hdf5Container(Container):
    """An HDF5 file. The keys are the paths of its datasets, and of the fields of its record arrays."""

    def __init__(self, path: Path) -> None:
        # HDF5 does not lock a file that it reads through a stream. Many network file systems have no locks,
        # and a lock would prevent the user from opening the same file with h5py.
        with ExitStack() as stack:
            self._stream = stack.enter_context(path.open("rb"))
            self._file = stack.enter_context(h5py.File(self._stream, "r"))
            weakref.finalize(self, stack.pop_all().close)

    def list_keys(self) -> list[str]:
        with translate_read_errors():
            return list(_iter_keys(self._file, ""))

    def get_attribute(self, name: str) -> Any:
        with translate_read_errors():
            value = self._file.attrs.get(name)
            return value.decode() if isinstance(value, bytes) else value

    def check_seal(self, array_names: Iterable[str]) -> bool:
        """Verify the seal of the store that consists of `array_names`, and return whether it has one."""
        with translate_read_errors():
            return verify_seal(self._file, self._stream, array_names)

    def get_array(self, name: str) -> Array:
        with translate_read_errors():
            node = self._get_node(name)
            if _is_anndata_column(node):
                return Array.from_values(self._read_anndata_column(name, node), name)
            if _is_sparse_matrix(node):
                return self._wrap_sparse_matrix(name, node)
            if "MATLAB_object_decode" in node.attrs:
                raise make_matlab_object_error(name, _get_text_attribute(node, "MATLAB_class"))
            if not isinstance(node, h5py.Dataset) or node.shape is None:
                raise InputError(f"{name} is not an array.")
            _check_storage(name, node)
            if node.attrs.get("MATLAB_class") == b"cell":
                return Array.from_values(self._read_matlab_cells(name, node), name)
            array = self._wrap_dataset(name, node)
            if node.name != f"/{name}" and node.dtype.names:
                array = _select_field(array, name.rpartition("/")[2])
            if categories_key := self._find_legacy_categories(name, node):
                categories = self.get_array(categories_key).read_vector()
                return Array.from_values(_decode_categorical(array.read_vector(), categories), name)
            return array

    def _find_legacy_categories(self, name: str, dataset: h5py.Dataset) -> str | None:
        """Return the key of the category names, if `name` is a categorical column of AnnData before 0.8."""
        group_name, _, column_name = name.rpartition("/")
        if dataset.dtype.names:  # Before 0.7.
            key = f"uns/{column_name}_categories" if group_name == "obs" else None
        else:
            key = f"{group_name}/{_LEGACY_CATEGORIES}/{column_name}" if group_name else None
        return key if key and key in self._file else None

    def _wrap_sparse_matrix(self, name: str, group: h5py.Group) -> Array:
        attributes = group.attrs
        if "MATLAB_sparse" in attributes:
            member_names, layout = ("data", "ir", "jc"), "csc"
            shape = (attributes["MATLAB_sparse"], self.get_array(f"{name}/jc").shape[0] - 1)
        else:
            member_names = _SPARSE_PARTS
            layout = _get_text_attribute(group, "encoding-type") or _get_text_attribute(
                group, "h5sparse_format"
            )
            layout = layout.removesuffix("_matrix")
            shape = attributes.get("shape", attributes.get("h5sparse_shape"))
        if layout not in ("csr", "csc") or shape is None or not set(member_names) <= set(group):
            raise InputError(
                f"{name} is a sparse matrix of an unknown layout. Save it with AnnData or SciPy."
            )
        parts = {
            part: self.get_array(f"{name}/{member_name}")
            for part, member_name in zip(_SPARSE_PARTS, member_names, strict=True)
        }
        return wrap_compressed_matrix(name, layout, tuple(map(int, shape)), parts)

    def _wrap_dataset(self, name: str, dataset: h5py.Dataset) -> Array:
        is_transposed = "MATLAB_class" in dataset.attrs
        shape, dtype = dataset.shape or (1,), dataset.dtype
        if is_transposed:
            shape = shape[::-1]
        block_row_count = get_block_row_count(shape, dtype) * (4 if is_transposed else 1)
        if dataset.chunks:
            # A block consists of complete chunks: a chunk that spanned two would be decompressed twice.
            chunk_row_count = dataset.chunks[-1 if is_transposed else 0]
            block_row_count = max(1, block_row_count // chunk_row_count) * chunk_row_count

        def iter_blocks() -> Iterator[np.ndarray]:
            check_memory(name, min(block_row_count, shape[0]) * math.prod(shape[1:]) * dtype.itemsize)
            with translate_read_errors():
                dataset = self._get_node(name)
                for row_slice in iter_row_slices(shape[0], block_row_count):
                    if not dataset.shape:
                        yield np.atleast_1d(dataset[...])
                    else:
                        yield dataset[..., row_slice].T if is_transposed else dataset[row_slice]

        return Array(name, shape, dtype, iter_blocks)

    def _get_node(self, name: str) -> h5py.HLObject:
        """Return the node at `name`. For a field of a record array, that is the whole array."""
        node = self._file
        for component in name.split("/"):
            if component in _get_field_names(node):
                break
            if _is_link(node, component):
                raise InputError(f"{name} is a link. Save the values themselves under that name.")
            node = node[component]
        return node

    def _read_anndata_column(self, name: str, group: h5py.Group) -> np.ndarray:
        """Read a categorical or nullable column as strings. A missing value is the empty string."""
        members = {key: self.get_array(f"{name}/{key}").read_vector() for key in group}
        if "codes" in members:
            return _decode_categorical(members["codes"], members["categories"])
        return np.where(members["mask"], "", to_text(members["values"]))

    def _read_matlab_cells(self, name: str, dataset: h5py.Dataset) -> list[str]:
        cells = [self._file[reference] for reference in dataset[...].ravel()]
        for cell in cells:
            if cell.attrs.get("MATLAB_class") != b"char":
                raise InputError(f"{name} is a cell array with non-text elements. Save it as a matrix.")
            _check_storage(name, cell)
        return [
            "" if "MATLAB_empty" in cell.attrs else cell[...].tobytes().decode("utf-16-le") for cell in cells
        ]


def _is_link(group: h5py.Group, name: str) -> bool:
    return isinstance(group.get(name, getlink=True), h5py.SoftLink | h5py.ExternalLink)


def _is_anndata_column(node: h5py.HLObject) -> bool:
    return isinstance(node, h5py.Group) and set(node) in ({"codes", "categories"}, {"values", "mask"})


def _is_sparse_matrix(node: h5py.HLObject) -> bool:
    return isinstance(node, h5py.Group) and ("indptr" in node or "MATLAB_sparse" in node.attrs)


def _get_text_attribute(node: h5py.HLObject, name: str) -> str:
    value = node.attrs.get(name, "")
    return value.decode() if isinstance(value, bytes) else str(value)


def _get_field_names(node: h5py.HLObject | None) -> tuple[str, ...]:
    """Return the fields of a record array. MATLAB's only record arrays are complex numbers."""
    is_record_array = isinstance(node, h5py.Dataset) and "MATLAB_class" not in node.attrs
    return (node.dtype.names or ()) if node is not None and is_record_array else ()


def _select_field(records: Array, field_name: str) -> Array:
    dtype = records.dtype[field_name]
    return records.derive(
        lambda: (block[field_name] for block in records.iter_blocks()),
        shape=records.shape + dtype.shape,
        dtype=dtype.base,
    )


def _decode_categorical(codes: np.ndarray, categories: np.ndarray) -> np.ndarray:
    """Return the name of each code. The code -1 is a missing value, which becomes the empty string."""
    return make_text_vector([*map(str, categories.tolist()), ""])[codes]


def _iter_keys(group: h5py.Group, prefix: str) -> Iterator[str]:
    """Yield the paths under `group`. A link, an AnnData column and a sparse matrix are each one key."""
    for name in group:
        node = None if _is_link(group, name) else group[name]
        key, field_names = prefix + name, _get_field_names(node)
        is_group = isinstance(node, h5py.Group) and not (_is_anndata_column(node) or _is_sparse_matrix(node))
        is_skipped = key in _SKIPPED_GROUPS or name == _LEGACY_CATEGORIES
        if ((is_group or field_names) and is_skipped) or key.startswith(_LEGACY_RAW_KEYS):
            continue
        if field_names:
            yield from (f"{key}/{field_name}" for field_name in field_names)
        elif not is_group:
            yield key
        elif prefix.count("/") < _MAX_GROUP_DEPTH:
            yield from _iter_keys(node, f"{key}/")


def _is_fully_written(dataset: h5py.Dataset) -> bool:
    if not dataset.chunks:
        return dataset.size == 0 or dataset.id.get_storage_size() > 0
    chunk_counts = (
        -(-length // chunk_length) for length, chunk_length in zip(dataset.shape, dataset.chunks, strict=True)
    )
    return dataset.id.get_num_chunks() >= math.prod(chunk_counts)


def _check_storage(name: str, dataset: h5py.Dataset) -> None:
    """Reject a dataset that HDF5 would read from another file, silently zero-fill, or fail to decompress."""
    if dataset.is_virtual or dataset.external:
        raise InputError(f"{name} stores its values outside this file. Save them in the file itself.")
    if not _is_fully_written(dataset):
        raise InputError(
            f"{name} declares shape {dataset.shape}, but not all of it was written. Save it again."
        )
    properties = dataset.id.get_create_plist()
    for filter_index in range(properties.get_nfilters()):
        filter_id = properties.get_filter(filter_index)[0]
        if not h5py.h5z.filter_avail(filter_id) and importlib.util.find_spec("hdf5plugin"):
            importlib.import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(filter_id):
            filter_name = _FILTER_NAMES.get(filter_id, f"HDF5 filter {filter_id}")
            raise InputError(
                f"{name} is compressed with {filter_name}. Install the hdf5plugin package to read it."
            )
