"""Sparse matrices, which are converted to dense blocks as they are read."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.memory import check_memory
from openset_oracle.featurestore.arrays import Array, get_block_row_count, iter_row_slices
from openset_oracle.featurestore.formats.base import translate_read_errors


def is_sparse_matrix(value: Any) -> bool:
    """Return whether `value` is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(value, "tocsr")


def wrap_sparse_matrix(name: str, shape: tuple[int, ...], dtype: np.dtype, load: Callable[[], Any]) -> Array:
    """Return the dense array `name`, of `shape` and `dtype`. `load` returns its SciPy sparse matrix."""
    if len(shape) != 2 or min(shape) < 0:
        raise InputError(f"{name} is a sparse array of shape {shape}. It must be (rows, columns).")

    def iter_blocks() -> Iterator[np.ndarray]:
        with translate_read_errors():
            matrix = load()
            if hasattr(matrix, "check_format"):  # SciPy's conversions do not check the indices.
                matrix.check_format(full_check=True)
            matrix = matrix.tocsr()
        for row_slice in iter_row_slices(shape[0], get_block_row_count(shape, dtype)):
            yield matrix[row_slice].toarray().astype(dtype, copy=False)

    return Array(name, shape, dtype, iter_blocks)


def wrap_compressed_matrix(
    name: str, layout: str, shape: tuple[int, ...], parts: Mapping[str, Array]
) -> Array:
    """Return the dense array of a matrix that is stored as three vectors.

    Args:
        name: The array's name in messages.
        layout: "csr" or "csc".
        shape: The shape of the matrix.
        parts: The vectors "data", "indices" and "indptr".
    """
    dtype = parts["data"].dtype.newbyteorder("=")

    def load_matrix() -> Any:
        import scipy.sparse

        check_memory(name, parts["data"].shape[0] * (dtype.itemsize + 8) * (1 if layout == "csr" else 2))
        data = parts["data"].read(np.float32 if dtype == np.float16 else None)  # SciPy has no float16.
        matrix_type = scipy.sparse.csr_array if layout == "csr" else scipy.sparse.csc_array
        return matrix_type((data, parts["indices"].read(), parts["indptr"].read()), shape)

    return wrap_sparse_matrix(name, shape, dtype, load_matrix)
