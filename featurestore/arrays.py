"""Lazy arrays, which are read from their files in blocks of rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, SupportsInt

import numpy as np
from zlib_ng import zlib_ng

from openset_oracle.common.errors import InputError
from openset_oracle.common.memory import check_memory
from openset_oracle.featurestore.text_vectors import make_text_vector

if TYPE_CHECKING:
    from openset_oracle.featurestore.formats.number_formats import NumberFormat

# The sum of the squares of a row of larger values could overflow float32.
MAX_MAGNITUDE = 1e15
_BLOCK_BYTES = 1 << 22
_BYTES_PER_STRING = 64  # A short Python string, and its slot in a list.


def get_block_row_count(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Return the number of rows of an array of `shape` and `dtype` that fit in the CPU cache."""
    return max(1, _BLOCK_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))


def iter_row_slices(row_count: int, step: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `step` rows that cover `row_count` rows."""
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def format_row(row_index: SupportsInt) -> str:
    """Format `row_index` for an error message."""
    return f"row {int(row_index)} (zero-based)"


def to_bytes(block: np.ndarray) -> np.ndarray:
    """Return the little-endian, row-major bytes of `block` as a uint8 vector."""
    return np.ascontiguousarray(block, block.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)


def extend_checksum(checksum: int, block: np.ndarray) -> int:
    """Return the running CRC-32 `checksum`, updated with the bytes of `block`."""
    return zlib_ng.crc32(to_bytes(block).data, checksum)


def to_numpy(values: Any) -> np.ndarray:
    """Convert array-like `values`, including a torch tensor on any device. Narrow floats become float32."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if str(getattr(values, "layout", "")).startswith("torch.sparse"):
            values = values.to_dense()
        if str(values.dtype).startswith(("torch.bfloat", "torch.float8")):
            values = values.float()
    array = np.atleast_1d(np.asarray(values))
    return array.astype(np.float32) if array.dtype.name.startswith(("bfloat", "float8")) else array


def _check_finite(name: str, block: np.ndarray, first_row: int) -> None:
    if block.dtype == np.float16:
        # NumPy's float16 minimum is slow. Without the sign bit, the bit patterns sort by magnitude.
        is_finite = int((block.view(np.uint16) & 0x7FFF).max(initial=0)) < 0x7C00
    else:
        minimum, maximum = float(block.min(initial=0)), float(block.max(initial=0))
        is_finite = -MAX_MAGNITUDE <= minimum <= maximum <= MAX_MAGNITUDE
    if not is_finite:
        index = tuple(np.argwhere(~(np.abs(block.astype(np.float64)) <= MAX_MAGNITUDE))[0])
        raise InputError(
            f"{name} has {block[index]:g} in {format_row(first_row + index[0])}. "
            f"Values must be finite, with a magnitude of at most {MAX_MAGNITUDE:g}."
        )


@dataclass(eq=False)
class Array:
    """An array that is read on demand.

    Args:
        name: The array's name in messages.
        shape: The shape. A scalar has one row.
        dtype: The dtype of the blocks.
        source: Returns all rows in order, in blocks. It is called once per read.
        checksum: The expected CRC-32 of the bytes, if the file records one.
        verified: Whether `verify` can be skipped, because the array is in memory or has been read.
        columns: The column names, if the array consists of columns of a table.
        row_selection: The parent array and the boolean row mask, if the array is from `select_rows`.
        number_format: The format of the numbers, if the array is a column of a text table.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    source: Callable[[], Iterable[np.ndarray]]
    checksum: int | None = None
    verified: bool = False
    columns: Sequence[str] | None = None
    row_selection: "tuple[Array, np.ndarray] | None" = None
    number_format: "NumberFormat | None" = None

    @classmethod
    def from_values(cls, values: Any, name: str = "array") -> Self:
        """Wrap the in-memory, array-like `values` as an array called `name`."""
        array = to_numpy(values)
        row_slices = list(iter_row_slices(len(array), get_block_row_count(array.shape, array.dtype)))

        def iter_blocks() -> Iterator[np.ndarray]:
            return (array[row_slice] for row_slice in row_slices)

        return cls(name, array.shape, array.dtype, iter_blocks, verified=True)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of `parts`, promoted to a common dtype."""
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        dtype = np.result_type(*{part.dtype for part in parts})

        def iter_blocks() -> Iterator[np.ndarray]:
            return (block.astype(dtype, copy=False) for part in parts for block in part.iter_blocks())

        return cls(parts[0].name, shape, dtype, iter_blocks, verified=True)

    @property
    def is_vector(self) -> bool:
        """Whether at most one axis has a length other than 1."""
        return sum(length != 1 for length in self.shape) <= 1

    def derive(self, source: Callable[[], Iterable[np.ndarray]], **changes: Any) -> Self:
        """Return a copy with a new `source`, and with the fields in `changes` replaced.

        The copy has no checksum: `source` must read this array's blocks, which verifies them.
        """
        return replace(replace(self, source=source, checksum=None, row_selection=None), **changes)

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the rows where the boolean `mask` is true."""

        def iter_blocks() -> Iterator[np.ndarray]:
            for first_row, block in self.enumerate_blocks():
                yield block[mask[first_row : first_row + len(block)]]

        return self.derive(iter_blocks, shape=(int(mask.sum()), *self.shape[1:]), row_selection=(self, mask))

    def select_columns(self, positions: Sequence[int]) -> Self:
        """Return the columns of a matrix at `positions`, in that order."""
        if list(positions) == list(range(self.shape[1])):
            return self
        return self.derive(
            lambda: (block[:, positions] for block in self.iter_blocks()),
            shape=(self.shape[0], len(positions)),
            columns=self.columns and [self.columns[position] for position in positions],
        )

    def to_float(self) -> Self:
        """Convert to float32, unless the dtype is float16. Reading the result rejects NaN and infinity."""
        if self.dtype.kind not in "fiub":
            raise InputError(f"{self.name} has dtype {self.dtype}. Save it as floating-point numbers.")
        dtype = np.dtype(np.float16 if self.dtype.name == "float16" else np.float32)

        def iter_blocks() -> Iterator[np.ndarray]:
            for first_row, block in self.enumerate_blocks():
                try:
                    _check_finite(self.name, block, first_row)
                except InputError:
                    self.verify()  # Corruption is the likelier cause, so its error takes precedence.
                    raise
                yield block.astype(dtype, copy=False)

        return self.derive(iter_blocks, dtype=dtype)

    def enumerate_blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index of each block's first row, and the block."""
        first_row = 0
        for block in self.iter_blocks():
            yield first_row, block
            first_row += len(block)

    def iter_fixed_blocks(self, row_count: int) -> Iterator[np.ndarray]:
        """Yield blocks of `row_count` rows. The last may have fewer, and comes after the checksum test."""
        parts: list[np.ndarray] = []
        buffered_count = 0
        for block in self.iter_blocks():
            while buffered_count + len(block) > row_count:
                missing_count = row_count - buffered_count
                yield np.concatenate([*parts, block[:missing_count]])
                parts, buffered_count, block = [], 0, block[missing_count:]
            parts.append(block.copy())  # A source may reuse its buffer.
            buffered_count += len(block)
        if buffered_count:
            yield np.concatenate(parts)

    def iter_blocks(self) -> Iterator[np.ndarray]:
        """Yield the rows in blocks. A wrong row count or checksum raises an error after the last block."""
        checksum = row_count = 0
        for block in self.source():
            if self.checksum is not None:
                checksum = extend_checksum(checksum, block)
            row_count += len(block)
            if row_count > self.shape[0]:
                break
            yield block
        if row_count != self.shape[0]:
            raise InputError(
                f"{self.name} does not have the declared {self.shape[0]:,} rows, so the file is damaged "
                "or is being modified."
            )
        if self.checksum not in (None, checksum):
            raise InputError(
                f"{self.name} does not match its checksum, so the file is damaged. Copy it again."
            )
        self.verified = True

    def verify(self) -> None:
        """Read all blocks to check the row count and the checksum, unless the array is already verified."""
        if not self.verified:
            for _ in self.iter_blocks():
                pass

    def read(self, dtype: type | None = None) -> np.ndarray:
        """Read all rows in native byte order, converted to `dtype` if it is given."""
        output_dtype = np.dtype(dtype or self.dtype)
        if not output_dtype.isnative:
            output_dtype = output_dtype.newbyteorder("=")
        check_memory(self.name, math.prod(self.shape) * output_dtype.itemsize)
        values = np.empty(self.shape, output_dtype)
        for first_row, block in self.enumerate_blocks():
            values[first_row : first_row + len(block)] = block
        return values

    def read_float32(self) -> np.ndarray:
        """Read all rows as float32, rejecting NaN and infinity."""
        return self.to_float().read(np.float32)

    def read_vector(self) -> np.ndarray:
        """Read labels, ids or names of any numeric or string dtype as a vector of int64 or str."""
        if not self.is_vector:
            raise InputError(f"{self.name} has shape {self.shape}. It must have one value per row.")
        if self.dtype.kind in "SUOT":
            check_memory(self.name, math.prod(self.shape) * _BYTES_PER_STRING)
            return self._decode_strings(
                [item for block in self.iter_blocks() for item in block.ravel().tolist()]
            )
        values = self.read().ravel()
        if values.dtype.kind not in "fiub":
            raise InputError(f"{self.name} has dtype {self.dtype}. Save it as integers or strings.")
        if values.dtype.kind == "u" and values.max(initial=0) > np.iinfo(np.int64).max:  # Such as hashes.
            return values.astype(str)
        with np.errstate(invalid="ignore"):
            integers = values.astype(np.int64)
        if values.dtype.kind == "f" and (integers != values).any():
            row = np.argmax(integers != values)
            raise InputError(f"{self.name} has {values[row]} in {format_row(row)}, not an integer.")
        return integers

    def _decode_strings(self, items: list[Any]) -> np.ndarray:
        if not all(isinstance(item, str | bytes) for item in items):
            raise InputError(f"{self.name} contains Python objects. Save it as integers or strings.")
        try:
            return make_text_vector([item.decode() if isinstance(item, bytes) else item for item in items])
        except UnicodeDecodeError as error:
            raise InputError(f"{self.name} contains text that is not UTF-8. Save it as UTF-8.") from error
