"""Safetensors files, read without torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # Importing it also registers bfloat16 with NumPy.
import numpy as np
import safetensors

from openset_oracle.common.errors import InputError
from openset_oracle.common.memory import check_memory
from openset_oracle.featurestore.arrays import Array, get_block_row_count, iter_row_slices, to_numpy
from openset_oracle.featurestore.formats.base import Container, ReadOptions, translate_read_errors

# The dtypes that the NumPy reader of safetensors does not support.
_FLOAT8_DTYPES = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_PACKED_DTYPE_PREFIXES = ("F4", "F6")


def open_file(path: Path, options: ReadOptions) -> Container:
    """Open the safetensors file at `path`. No field of `options` applies."""
    return _SafetensorsContainer(path)


class _SafetensorsContainer(Container):
    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def _map_file(self) -> Iterator[Any]:
        with (
            translate_read_errors(safetensors.SafetensorError, AttributeError),
            safetensors.safe_open(self._path, "numpy") as file,
        ):
            yield file

    def list_keys(self) -> list[str]:
        with self._map_file() as file:
            return list(file.keys())

    def get_array(self, name: str) -> Array:
        with self._map_file() as file:
            shape = tuple(file.get_slice(name).get_shape())
            dtype_name = file.get_slice(name).get_dtype()
            if dtype_name in _FLOAT8_DTYPES:
                return self._wrap_float8_tensor(name, shape or (1,), _FLOAT8_DTYPES[dtype_name])
            if dtype_name.startswith(_PACKED_DTYPE_PREFIXES):
                raise InputError(f"{name} has the packed dtype {dtype_name}. Save it with 8 or more bits.")
            if not shape or 0 in shape:
                return Array.from_values(file.get_tensor(name), name)
            dtype = to_numpy(file.get_slice(name)[:1]).dtype

        def iter_blocks() -> Iterator[np.ndarray]:
            # The file is mapped again for each block. Otherwise all of it would count as resident memory.
            for row_slice in iter_row_slices(shape[0], 2 * get_block_row_count(shape, dtype)):
                with self._map_file() as file:
                    yield to_numpy(file.get_slice(name)[row_slice])

        return Array(name, shape, dtype, iter_blocks)

    def _wrap_float8_tensor(self, name: str, shape: tuple[int, ...], dtype: type) -> Array:
        def iter_blocks() -> Iterator[np.ndarray]:
            check_memory(name, 2 * self._path.stat().st_size)
            with translate_read_errors(safetensors.SafetensorError):
                data = dict(safetensors.deserialize(self._path.read_bytes()))[name]["data"]
                values: np.ndarray = np.frombuffer(data, dtype).reshape(shape)
            for row_slice in iter_row_slices(shape[0], get_block_row_count(shape, np.dtype(np.float32))):
                yield to_numpy(values[row_slice])

        return Array(name, shape, np.dtype(np.float32), iter_blocks)
