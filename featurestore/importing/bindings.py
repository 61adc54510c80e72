"""Bind a role, such as the labels, to an array in the files of the latents or in other files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_count
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.formats.text_layout.cells import classify_column
from openset_oracle.featurestore.importing.columns.label_columns import read_labels
from openset_oracle.featurestore.importing.files import Selection, SourceFileCache, is_bare_key
from openset_oracle.featurestore.importing.joins import JoinSide, join_rows
from openset_oracle.featurestore.importing.keys import resolve_key
from openset_oracle.featurestore.importing.plan import RoleBinding, RowSource
from openset_oracle.featurestore.importing.roles import ROLES, KeyQuery
from openset_oracle.featurestore.importing.values import (
    concatenate_as_float,
    make_read_only,
    to_matrix,
)
from openset_oracle.featurestore.schema import ERROR_ARRAY_NAMES
from openset_oracle.featurestore.text_vectors import concatenate_values

STREAMED_ROLES = ("logits", "layers", *ERROR_ARRAY_NAMES)
_PATH_KEYWORDS = ("file", "folder")


def is_disabled(reference: Any) -> bool:
    """Return whether `reference` is "none", which disables a role."""
    return isinstance(reference, str) and reference == "none"


def bind_role(
    source: RowSource, role: str, reference: Any, cache: SourceFileCache, transpose: bool
) -> RoleBinding | None:
    """Return the data of `role` for the rows of `source`, or None if there is none.

    Text values are not yet normalized, because that depends on those of the other sources.

    Args:
        source: The rows.
        role: A key of `ROLES`.
        reference: None to search the files of `source`, a key in those files, a `path[:key]`, an in-memory
            object, "none", "file" or "folder".
        cache: Opens the referenced files.
        transpose: Whether logits have a column for each sample.
    """
    if is_disabled(reference):
        return None
    role = role.partition("/")[0]  # That of "layers/NAME".
    if isinstance(reference, str) and reference in _PATH_KEYWORDS and role not in STREAMED_ROLES:
        return _bind_path_component(source, reference)
    is_external = reference is not None and not is_bare_key(reference)
    if is_external:
        entries = cache.resolve_reference(reference, f"the {role}")
        selections = tuple(resolve_key(file, role, key, required=True) for file, key in entries)
    else:
        selections = _select_in_shards(source, role, reference and reference.removeprefix(":"))
    if not selections:
        return None

    arrays = [selection.array for selection in selections]
    if role in ("logits", "layers"):
        arrays = [to_matrix(array, transpose) for array in arrays]
    if role in STREAMED_ROLES:
        row_counts = [array.shape[0] for array in arrays]
    else:
        vectors = [
            read_labels(selection) if role == "labels" else selection.array.read_vector()
            for selection in selections
        ]
        row_counts = [len(vector) for vector in vectors]

    row_indexes = _join_files(source, role, selections, row_counts) if is_external else None
    if role == "labels" and is_external and row_indexes is None and _has_unrecognized_header(source, arrays):
        row_indexes = make_read_only(np.arange(1, row_counts[0]))
    if row_indexes is None:
        _check_row_counts(source, arrays, row_counts, is_external)
    origin = _format_external_origin(selections) if is_external else selections[0].key
    if role in STREAMED_ROLES:
        return RoleBinding(selections, row_indexes, origin, array=concatenate_as_float(arrays))
    values = concatenate_values(vectors)
    if row_indexes is not None:
        values = values[row_indexes]
    return RoleBinding(selections, row_indexes, origin, values=make_read_only(values))


def find_label_names(labels: RoleBinding) -> tuple[Selection, ...]:
    """Return the arrays in the files of `labels` that name the labels 0, 1, 2 and so on. They must agree."""
    results = [
        resolve_key(selection.file, "label_names", query=KeyQuery(related_key=selection.key), required=False)
        for selection in labels.selections
    ]
    selections = tuple(selection for selection in results if selection)
    vectors = [selection.array.read_vector() for selection in selections]
    for selection, names in zip(selections, vectors, strict=True):
        if not np.array_equal(names, vectors[0]):
            raise InputError(
                f"{selection.file.name} and {selections[0].file.name} have different class names. "
                "Use the same names, in the same order, in every file."
            )
    return selections


def _bind_path_component(source: RowSource, keyword: str) -> RoleBinding:
    """Give each row the name of its file or of its directory, as `keyword` selects."""
    vectors = []
    for shard in source.shards:
        file = shard.file
        if file.path is None:
            raise InputError(f"'{keyword}' requires a path, but {file.name} is in memory.")
        name = file.stem if keyword == "file" else file.path.absolute().parent.name
        vectors.append(np.full(shard.row_count, name))
    values = make_read_only(concatenate_values(vectors))
    return RoleBinding((), None, f"each {keyword}'s name", values=values)


def _select_in_shards(source: RowSource, role: str, key: str | None) -> tuple[Selection, ...]:
    """Return the array of `role` in the file of every shard, or nothing if no shard has one."""
    required = bool(key) and not source.is_unknown  # A key for all sources need not exist for the unknowns.
    selections, files_without_role = [], []
    for shard in source.shards:
        query = KeyQuery(split=shard.split, size=shard.row_count, related_key=shard.key)
        if selection := resolve_key(shard.file, role, key, query, required=required):
            selections.append(selection)
        else:
            files_without_role.append(shard.file)
    if selections and files_without_role:
        option = ROLES[role].option
        alternative = f", or pass {option} none" if option else ""
        raise InputError(
            f"{selections[0].file.name} has the {ROLES[role].description}, but {files_without_role[0].name} "
            f"does not. Add the array to every file{alternative}."
        )
    return tuple(selections)


def _join_files(
    source: RowSource, role: str, selections: Sequence[Selection], row_counts: Sequence[int]
) -> np.ndarray | None:
    left = JoinSide(
        [shard.file for shard in source.shards],
        [shard.row_count for shard in source.shards],
        ids=source.get_values("ids"),
    )
    excluded_keys = {selection.key for selection in selections} if role in ("labels", "split") else set()
    right = JoinSide([selection.file for selection in selections], row_counts, excluded_keys)
    if left.files == right.files:
        return None
    return join_rows(left, right, adds_ids=role == "ids")


def _has_unrecognized_header(source: RowSource, arrays: Sequence[Array]) -> bool:
    """Return whether `arrays` is a text column with one extra row, whose first value is no row's label."""
    if len(arrays) > 1 or arrays[0].columns != ["0"] or arrays[0].shape != (source.row_count + 1,):
        return False
    first_value, *values = map(str, arrays[0].read().tolist())
    is_number_among_numbers = classify_column([first_value]) != "text" and classify_column(values) != "text"
    return first_value not in values and not is_number_among_numbers


def _format_external_origin(selections: Sequence[Selection]) -> str:
    name = Path(selections[0].array.name).name
    return name if len(selections) == 1 else f"{name} and {format_count(len(selections) - 1, 'more file')}"


def _check_row_counts(
    source: RowSource, arrays: Sequence[Array], row_counts: Sequence[int], is_external: bool
) -> None:
    """Check a positional join: file by file if both sides have the same number of files, else in total."""
    if len(arrays) == len(source.shards):
        comparisons = [
            (array.name, row_count, shard.matrix.name, shard.row_count)
            for array, row_count, shard in zip(arrays, row_counts, source.shards, strict=True)
        ]
    else:
        all_latents = f"the {len(source.shards)} files of latents"
        comparisons = [(arrays[0].name, sum(row_counts), all_latents, source.row_count)]
    for name, row_count, latents_name, expected_count in comparisons:
        if row_count == expected_count:
            continue
        if row_count == source.shards[0].matrix.shape[1]:
            hint = "If the latents have a column for each sample, add --transpose."
        elif is_external and row_count == expected_count + 1:
            hint = "If its first line is a header, change that line to 'label'."
        else:
            hint = "Provide one value for each row."
        raise InputError(
            f"{name} has {row_count:,} rows, but there are {expected_count:,} in {latents_name}. {hint}"
        )
