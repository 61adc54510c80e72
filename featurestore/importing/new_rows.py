"""Read rows that have no labels and no split, such as the input of `predict`."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.arrays import Array, to_numpy
from openset_oracle.featurestore.detector_file import is_detector_file
from openset_oracle.featurestore.encoder_source import ENCODER_KEY, PROBE_KEY, list_encoder_ids
from openset_oracle.featurestore.formats.base import DecimalSeparator
from openset_oracle.featurestore.importing.builder import ImportPlanBuilder
from openset_oracle.featurestore.importing.execution import open_source_arrays
from openset_oracle.featurestore.importing.files import SourceFile, SourceFileCache
from openset_oracle.featurestore.importing.plan import Shard
from openset_oracle.featurestore.linear_head import has_fitted_head
from openset_oracle.featurestore.reader import open_store, read_format_name
from openset_oracle.featurestore.schema import FORMAT, ROW_ARRAY_NAMES, Store

INPUT_NAME = "the input"


@dataclass(frozen=True, eq=False)
class NewRows:
    """Unread rows.

    Args:
        arrays: The latents and, if the input has them, the others of `ROW_ARRAY_NAMES`.
        ids: The id of each row, if the input has ids.
        shards: If it has none, the files that the rows are numbered in.
        encoder_ids: The encoder that each of its files names, if any.
        head_weights: The weight of the head that each of its files has, if any.
        groups: The group of each row, if the input has groups and they were read.
        texts: The text of each row, if the input has texts.
        diagnostics: The notes on encoding them.
        probe: The result of `summarize_probe` for their encoder, if the input records it.
    """

    arrays: Mapping[str, Array]
    ids: np.ndarray | None
    shards: Sequence[Shard] = ()
    encoder_ids: Sequence[str] = ()
    head_weights: Sequence[Array] = ()
    groups: np.ndarray | None = None
    texts: np.ndarray | None = None
    diagnostics: Sequence[Diagnostic] = ()
    probe: list[float] | None = None

    def iter_blocks(self, row_count: int) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Yield the ids and the arrays of up to `row_count` consecutive rows."""
        iterators = [array.to_float().iter_fixed_blocks(row_count) for array in self.arrays.values()]
        for index, blocks in enumerate(zip(*iterators, strict=True)):
            rows = index * row_count + np.arange(len(blocks[0]))
            yield self._get_ids(rows), dict(zip(self.arrays, blocks, strict=True))

    def _get_ids(self, rows: np.ndarray) -> np.ndarray:
        """Return the ids of `rows`, or else their indices, as "FILE:ROW" if there are several files."""
        if self.ids is not None:
            return self.ids[rows]
        if len(self.shards) <= 1:
            return rows
        starts = np.cumsum([0, *(shard.row_count for shard in self.shards)])
        indices = starts.searchsorted(rows, "right") - 1
        prefixes = np.array([f"{shard.file.name}:" for shard in self.shards])
        return np.strings.add(prefixes[indices], (rows - starts[indices]).astype(str))


def read_new_rows(
    source: Any,
    width: int,
    names: list[str] | None,
    allow_pickle: bool = False,
    decimal: DecimalSeparator | None = None,
    with_groups: bool = False,
) -> NewRows:
    """Open the latents of `source`, with its logits and ids if it has them.

    Args:
        source: Any reference that `import_features` accepts; a store, whose test rows are taken; vectors, or
            files of one vector, that are each a row; or records or columns by name.
        width: The required number of latent columns.
        names: Their names, which determine the order if `source` has names too.
        allow_pickle: Whether pickles may be loaded.
        decimal: As for `import_features`.
        with_groups: Whether to search the files for groups.
    """
    if store := find_input_store(source):
        rows = _read_test_rows(store, names)
    else:
        # A data row that is taken for a header fails the comparison with the column names.
        cache = SourceFileCache(allow_pickle, first_row="header" if names else None, decimal=decimal)
        rows = _read_files(_convert_object(source, width, names), width, names, cache, with_groups)
    latents = rows.arrays["latents"]
    if latents.shape[1] != width:
        raise InputError(
            f"{latents.name} has {latents.shape[1]} columns, but the store's latents have {width}. Use the "
            "same encoder."
        )
    return rows


def find_input_store(source: Any) -> Store | None:
    """Return the store that the input `source` is or names, if any."""
    path = source[0] if isinstance(source, list | tuple) and len(source) == 1 else source
    is_store_path = (
        isinstance(path, str | os.PathLike) and read_format_name(Path(path).expanduser()) == FORMAT
    )
    return open_store(path) if is_store_path or isinstance(path, Store) else None


def _read_test_rows(store: Store, names: list[str] | None) -> NewRows:
    if "test" not in store.splits:
        raise InputError(f"{store.name}: a store is an input through its test rows, and this one has none.")
    split = store.splits["test"]
    arrays = {name: split.arrays[name] for name in ROW_ARRAY_NAMES if name in split.arrays}
    if names and store.latent_columns is not None:
        indexes = _find_column_indexes(store.name, store.latent_columns.tolist(), names)
        arrays["latents"] = arrays["latents"].select_columns(indexes)
    head_weights = [Array.from_values(store.head.weight)] if store.head and not has_fitted_head(store) else []
    encoder_ids = list_encoder_ids(store.provenance)
    return NewRows(
        arrays,
        split.ids,
        (),
        encoder_ids,
        head_weights,
        split.groups,
        store.read_test_texts(),
        probe=store.provenance.get(PROBE_KEY),
    )


def _convert_object(source: Any, width: int, names: list[str] | None) -> Any:
    """Convert `source` to a table if it is records, or to a matrix if it is a list of vectors."""
    items = source if isinstance(source, list | tuple) else [source]
    if any(type(item).__module__.startswith("PIL.") for item in items[:1]):
        raise InputError(f"{INPUT_NAME} is a PIL image. Pass the path of its file, or its latents.")
    if names and (columns := _collect_columns(items, names)):
        import pyarrow as pa  # Only tables need it.

        try:
            return pa.table(columns)
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(f"{INPUT_NAME} cannot be converted to a table: {error}") from error
    # The import takes a short list for a record, such as (latents, logits).
    if len(items) > 1 and all(getattr(item, "shape", ()) == (width,) for item in items):
        return np.stack([to_numpy(item) for item in items])
    return source


def _collect_columns(items: Sequence[Any], names: list[str]) -> dict[str, list[Any]]:
    """Return the columns of `items`, or an empty dictionary unless each item has named values.

    Those are a pandas Series with a named index, and a structured array or a mapping that has any of `names`.
    """
    folded_names, columns = {name.casefold() for name in names}, dict[str, list[Any]]()
    for index, item in enumerate(items):
        if field_names := getattr(getattr(item, "dtype", None), "names", None):
            item = {name: item[name] for name in field_names}
        is_series = hasattr(item, "iloc") and item.ndim == 1
        if not (is_series or isinstance(item, Mapping)):
            return {}
        record = {str(key): value for key, value in item.items()}
        is_named_series = is_series and not all(map(str.isdecimal, record))
        if not is_named_series and folded_names.isdisjoint(map(str.casefold, record)):
            return {}
        if index and record.keys() != columns.keys():
            keys = format_list(sorted(record.keys() ^ columns.keys()), 4)
            raise InputError(f"records 0 and {index} of {INPUT_NAME} differ in the keys {keys}.")
        for key, value in record.items():
            if getattr(value, "ndim", 0) > 1:  # A matrix of latents, beside its metadata.
                return {}
            value = value.tolist() if hasattr(value, "tolist") else value
            columns.setdefault(key, []).extend(value if isinstance(value, list | tuple) else [value])
    return columns


def _read_files(
    source: Any, width: int, names: list[str] | None, cache: SourceFileCache, with_groups: bool
) -> NewRows:
    files = [file for file, _ in cache.resolve_reference(source, INPUT_NAME)]
    if detector_file := next((file for file in files if file.path and is_detector_file(file.path)), None):
        raise InputError(
            f"{detector_file.name} is a detector file, and not an input. Pass it as the first argument."
        )
    if width > 1 and all([array.shape for array in file.arrays.values()] == [(width,)] for file in files):
        source = np.stack([array.read() for file in files for array in file.arrays.values()])
        if len(files) > 1:
            source = {"latents": source, "ids": np.array([file.name for file in files])}

    builder = ImportPlanBuilder(cache, _find_latents_key(files[0], names) if names else None)
    builder.add_split(source, "test", INPUT_NAME)
    builder.bind_roles(dict.fromkeys(["logits", "ids", *(["groups"] if with_groups else [])]))
    (row_source,) = builder.sources
    # The import suspects inferred integer columns of being labels. Here the width or `names` confirm them.
    shards = tuple(_order_columns(shard, names)._replace(is_inferred=False) for shard in row_source.shards)
    (arrays,) = open_source_arrays([replace(row_source, shards=shards)])
    encoders, head_weights = (
        [file.arrays[key] for file in files if key in file.arrays] for key in (ENCODER_KEY, "head_weight")
    )
    encoder_ids = [str(value) for array in encoders if len(array.shape) == 1 for value in array.read_vector()]
    ids, groups = row_source.get_values("ids"), row_source.get_values("groups")
    return NewRows(arrays, ids, shards, encoder_ids, head_weights, groups)


def _find_latents_key(file: SourceFile, names: list[str]) -> str | None:
    """Return a key that selects at least the columns `names` of `file`, or None if it lacks any."""
    missing_names = expected_names = {name.casefold() for name in names}
    for key, array in file.arrays.items():
        column_names = {name.casefold() for name in array.columns or []}
        if column_names == expected_names:
            return key
        missing_names = missing_names - column_names
    if missing_names:
        return None
    return "*" if any("," in name for name in names) else ",".join(names)


def _order_columns(shard: Shard, names: list[str] | None) -> Shard:
    if not names or not shard.column_names:
        return shard
    indexes = _find_column_indexes(shard.file.name, shard.column_names, names)
    return shard._replace(latents=shard.latents.select_columns(indexes))


def _find_column_indexes(input_name: str, input_names: list[str], names: list[str]) -> list[int]:
    """Return the index in `input_names` of each of `names`, ignoring case unless the names are identical."""
    if input_names == names:
        return list(range(len(names)))
    index_by_name = {name.casefold(): index for index, name in enumerate(input_names)}
    if missing_names := [name for name in names if name.casefold() not in index_by_name]:
        raise InputError(
            f"{input_name} lacks the store's columns {format_list(missing_names, 4)}. Its features are "
            f"{format_list(input_names, 4)}. Use the store's column names, or no header."
        )
    indexes = [index_by_name[name.casefold()] for name in names]
    counts = Counter(indexes)
    if ambiguous_names := [name for name, index in zip(names, indexes, strict=True) if counts[index] > 1]:
        raise InputError(
            f"the store's columns {format_list(ambiguous_names, 4)} differ only in case, so they cannot be "
            f"matched with those of {input_name}. Pass an array with the columns in the store's order."
        )
    return indexes
