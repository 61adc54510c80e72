"""Export a store as a smaller store or as a plain dump."""

import os
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from openset_oracle.common.atomic_writes import check_output_path, open_atomic
from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.progress import SILENT, NoteCallback, ProgressReporter
from openset_oracle.featurestore.arrays import (
    Array,
    format_row,
    get_block_row_count,
    iter_row_slices,
    to_bytes,
)
from openset_oracle.featurestore.names import get_weights_path
from openset_oracle.featurestore.reader import Source, open_store
from openset_oracle.featurestore.schema import ROW_ARRAY_NAMES, TEXTS_ARRAY, Store
from openset_oracle.featurestore.text_vectors import get_fixed_width_dtype
from openset_oracle.featurestore.writer import encode_string_arrays, open_hdf5_writer, write_store

_FLOAT16_MAX = float(np.finfo(np.float16).max)
# The limit of the rounding error, relative to the spread of the rows. Typical latents are about 100x below.
_MAX_RELATIVE_ERROR = 0.02


def export(
    source: Source,
    output: str | os.PathLike[str],
    *,
    plain: bool = False,
    float16: bool | None = None,
    reconstructions: bool = False,
    force: bool = False,
    progress: Callable[[float], None] | None = None,
    note: NoteCallback = SILENT.note,
) -> Path:
    """Write a compressed store, with a copy of its weights if it has any, or a plain dump. Return its path.

    Args:
        source: A store or a plain dump, in any form that `open_store` accepts.
        output: The output file, ending in .h5, .hdf5 or .npz. An .npz file is always a plain dump.
        plain: Whether to write a plain dump instead of a store.
        float16: Whether to round the latents and layers. The default is true for a store and false for a
            plain dump.
        reconstructions: Whether to keep the decoder's images, which only a store can contain.
        force: Whether an existing file may be replaced.
        progress: Called with the fraction of a store that has been written.
        note: Called with a message that lists what a plain dump omits.
    """
    path, store = Path(output).expanduser(), open_store(source)
    check_output_path(path, force, [Path(store.name).expanduser()])
    suffix = path.suffix.lower()
    if suffix not in (".h5", ".hdf5", ".npz"):
        raise InputError(f"{path}: the output must be an HDF5 or .npz file. End its name with .h5 or .npz.")
    plain = plain or suffix == ".npz"
    if plain and reconstructions:
        raise InputError("a plain dump cannot contain reconstructions. Export a store.")
    store.check_seal()
    reduced_store = _reduce_store(store, not plain if float16 is None else float16, reconstructions)
    if not plain:
        with _copy_weights(store, path, force):
            write_store(reduced_store, path, force=force, compress=True, progress=progress)
        return path
    arrays = _collect_dump_arrays(reduced_store)
    write_dump = _write_npz_dump if suffix == ".npz" else _write_hdf5_dump
    with open_atomic(path, force) as stream:
        write_dump(stream, arrays)
    ProgressReporter(note=note).emit(_describe_omitted_content(store))
    return path


@contextmanager
def _copy_weights(store: Store, output_path: Path, force: bool) -> Iterator[None]:
    """Copy the weights of a trained run, which encode new images, if the block writes its store."""
    weights_path = get_weights_path(Path(store.name).expanduser())
    if "weights" not in store.provenance or not weights_path.is_file():
        yield
        return
    with open_atomic(get_weights_path(output_path), force) as stream, weights_path.open("rb") as weights:
        shutil.copyfileobj(weights, stream)
        yield


def _describe_omitted_content(store: Store) -> Diagnostic:
    omitted = ["the provenance"]
    if store.trained_ids is not None:
        omitted.append("the ids of the training rows")
    omitted += [f"the layer {layer}" for layer in store.layers]
    return Diagnostic("dump-omits-content", "A plain dump omits {omitted:list}.", omitted=omitted)


def _reduce_store(store: Store, float16: bool, keep_reconstructions: bool) -> Store:
    def convert_array(name: str, array: Array) -> Array:
        if name != "reconstructions":
            array = array.to_float()
        if float16 and name.partition("/")[0] in ("latents", "layers") and array.dtype != np.float16:
            array = _round_to_float16(array)

        def iter_blocks() -> Iterator[np.ndarray]:
            with prefix_errors(store.name):
                yield from array.iter_blocks()

        return array.derive(iter_blocks)

    splits = {}
    for split_name, split in store.splits.items():
        arrays = {
            name: convert_array(name, array)
            for name, array in split.arrays.items()
            if name != TEXTS_ARRAY and (keep_reconstructions or name != "reconstructions")
        }
        splits[split_name] = replace(split, arrays=arrays)
    provenance = dict(store.provenance)
    if float16:
        provenance["rounded"] = "latents to float16"
    return replace(store, splits=splits, provenance=provenance)


def _round_to_float16(array: Array) -> Array:
    """Round `array`. Reading the result raises an `InputError` on overflow or excessive rounding error."""
    hint = "Export it with --exact."

    def iter_blocks() -> Iterator[np.ndarray]:
        squared_error = squared_spread = 0.0
        reference_row = None
        for first_row, block in array.enumerate_blocks():
            if np.abs(block).max(initial=0) > _FLOAT16_MAX:
                index = tuple(np.argwhere(np.abs(block) > _FLOAT16_MAX)[0])
                raise InputError(
                    f"{array.name} has {block[index]:g} in {format_row(first_row + index[0])}, and the "
                    f"float16 maximum is {_FLOAT16_MAX:,.0f}. {hint}"
                )
            rounded_block = block.astype(np.float16)
            if reference_row is None or not len(reference_row):
                reference_row = block[:1]
            squared_error += np.square(rounded_block - block, dtype=np.float64).sum()
            # The expected squared distance between two rows is twice the variance.
            squared_spread += np.square(block - reference_row, dtype=np.float64).sum() / 2
            yield rounded_block
        if 0 < squared_spread < squared_error / _MAX_RELATIVE_ERROR**2:
            raise InputError(
                f"rounding {array.name} to float16 causes an error of over {_MAX_RELATIVE_ERROR:.0%} of the "
                f"spread of its rows. {hint}"
            )

    return array.derive(iter_blocks, dtype=np.dtype(np.float16))


def _collect_dump_arrays(store: Store) -> dict[str, Array]:
    """Return the arrays that a plain dump can contain, by their keys in the dump."""
    paths = {"classes", "known", "latent_columns", "head/weight", "head/bias"}
    for split_name in store.splits:
        paths |= {f"{split_name}/{name}" for name in (*ROW_ARRAY_NAMES, "labels", "ids", "groups")}
    arrays = {
        path.replace("/", "_"): array for path, array in store.collect_arrays().items() if path in paths
    }
    if store.logit_classes is not None:
        if store.known is not None and set(store.logit_classes) != set(store.known):
            raise InputError(
                f"{store.name}: a plain dump requires one logit column per known class. Export a store."
            )
        arrays["known"] = Array.from_values(store.logit_classes)
    if store.one_vs_rest:
        arrays["logit_kind"] = Array.from_values("sigmoid")
    return arrays


def _write_npz_dump(stream: IO[bytes], arrays: dict[str, Array]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            dtype = get_fixed_width_dtype(array.read()) if array.dtype.kind == "O" else array.dtype
            header = {
                "descr": npy.dtype_to_descr(dtype.newbyteorder("<")),
                "fortran_order": False,
                "shape": array.shape,
            }
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                for block in array.iter_blocks():
                    for row_slice in iter_row_slices(len(block), get_block_row_count(block.shape, dtype)):
                        member.write(to_bytes(block[row_slice].astype(dtype, copy=False)).data)


def _write_hdf5_dump(stream: IO[bytes], arrays: dict[str, Array]) -> None:
    with open_hdf5_writer(stream) as file:
        for name, array in encode_string_arrays(arrays).items():
            dataset = file.create_dataset(name, array.shape, array.dtype)
            for first_row, block in array.enumerate_blocks():
                dataset[first_row : first_row + len(block)] = block
