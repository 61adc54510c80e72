"""Stop an import if a column that has no role may be a group or a feature."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.classes import MISSING_TEXTS
from openset_oracle.featurestore.formats.columns import BOOLEAN_DIGITS
from openset_oracle.featurestore.importing.columns.key_columns import (
    MAX_NARROW_WIDTH,
    is_same_partition,
    list_vector_keys,
    make_key_column,
)
from openset_oracle.featurestore.importing.plan import RowSource
from openset_oracle.featurestore.names import (
    infer_role,
    infer_split,
    is_group_name,
    normalize_name,
    split_words,
)

_MAX_LISTED_COLUMNS = 4


class _ColumnPart(NamedTuple):
    """The values of one file's column for consecutive rows of the import."""

    reference: str  # As --group would select it.
    first_row: int
    values: list[str]


def check_group_columns(sources: Sequence[RowSource], labels: np.ndarray) -> None:
    """Reject an import without groups if a column such as patient_id repeats.

    Args:
        sources: The row sources.
        labels: The class of each of their concatenated rows.
    """
    parts_by_name: defaultdict[str, list[_ColumnPart]] = defaultdict(list)
    for name, part in _iter_group_candidates(sources):
        parts_by_name[name].append(part)
    for name, parts in parts_by_name.items():
        # Any other id, such as tile_id, may be numbered from 0 in each file.
        for scope in [parts] if is_group_name(name) else [[part] for part in parts]:
            pairs = [
                (value, label)
                for part in scope
                for value, label in zip(
                    part.values, labels[part.first_row :][: len(part.values)].tolist(), strict=True
                )
                if value not in MISSING_TEXTS
            ]
            value_count = len({value for value, _ in pairs})
            follows_labels = len(set(pairs)) == len({label for _, label in pairs})
            if value_count < len(pairs) and not follows_labels:
                reference = scope[0].reference
                raise InputError(
                    f"the column {reference} repeats: it has {value_count:,} values in {len(pairs):,} rows. "
                    "If rows with the same value are related, like those of one patient, pass --group "
                    f"{reference}. If they are independent, pass --group none."
                )


def _may_name_groups(key: str) -> bool:
    is_other_id = infer_role(key) == "other" and split_words(key)[-1:] == ["id"]
    return is_group_name(key) or is_other_id


def _iter_group_candidates(sources: Sequence[RowSource]) -> Iterator[tuple[str, _ColumnPart]]:
    """Yield the name and the values of each unused group-like column beside the latents or the labels."""
    first_row = 0
    for source in sources:
        selections = [selection for binding in source.bindings.values() for selection in binding.selections]
        bound_keys = {(selection.file, selection.key) for selection in selections}
        shard_row = first_row
        for shard in source.shards:
            for key in filter(_may_name_groups, list_vector_keys(shard.file, shard.row_count)):
                is_latent = key in (shard.latents.columns or [])
                if (
                    not is_latent
                    and (shard.file, key) not in bound_keys
                    and infer_split(key) in (None, shard.split)
                ):
                    values = make_key_column(key, shard.file.arrays[key].read().ravel()).values
                    yield normalize_name(key.rpartition("/")[2]), _ColumnPart(key, shard_row, values)
            shard_row += shard.row_count

        binding = source.bindings.get("labels")
        if binding and binding.selections and binding.selections[0].file is not source.first_file:
            file = binding.selections[0].file
            for key in filter(_may_name_groups, file.arrays):
                arrays = [selection.file.arrays.get(key) for selection in binding.selections]
                shapes = [selection.array.shape[:1] for selection in binding.selections]
                is_repeated = key in source.first_file.arrays  # It was yielded with the latents.
                if (
                    is_repeated
                    or (file, key) in bound_keys
                    or [array and array.shape for array in arrays] != shapes
                ):
                    continue
                vector = np.concatenate([array.read() for array in arrays if array])
                if binding.row_indexes is not None:
                    vector = vector[binding.row_indexes]
                part = _ColumnPart(f"{file.name}:{key}", first_row, make_key_column(key, vector).values)
                yield normalize_name(key.rpartition("/")[2]), part
        first_row += source.row_count


def check_feature_columns(source: RowSource) -> None:
    """Reject inferred latents in a table of `source` if another numeric column may be a feature too.

    A long series, or one that is named like an embedding, is complete: the other columns are metadata.
    """
    shard = source.shards[0]
    latent_names = shard.latents.columns or []
    is_narrow = 0 < len(latent_names) <= MAX_NARROW_WIDTH
    if not (shard.is_inferred and is_narrow and shard.key in shard.file.arrays) or infer_role(shard.key):
        return
    labels = source.get_values("labels")
    assigned_names = source.bound_columns.union(latent_names)
    omitted_names = []
    for key in list_vector_keys(shard.file, shard.row_count):
        array = shard.file.arrays[key]
        if not array.columns or key in assigned_names or not _may_name_feature(key, shard.key):
            continue
        cells = [str(cell) for cell in array.read().tolist() if cell not in MISSING_TEXTS]
        try:
            numbers = np.array(
                [BOOLEAN_DIGITS.get(cell.casefold(), cell.replace(",", ".")) for cell in cells], np.float64
            )
        except ValueError:
            continue
        distinct_count = len(np.unique(numbers))
        if (numbers == np.rint(numbers)).all() and (
            infer_role(key) == "labels"
            or distinct_count == len(numbers)
            or (labels is not None and is_same_partition(numbers.tolist(), labels[: len(numbers)].tolist()))
        ):
            continue  # Ids, or the labels in another form.
        if distinct_count > 1:
            omitted_names.append(key)
    if omitted_names:
        selected = ",".join(latent_names) if shard.key == "*" else shard.key
        raise InputError(
            f"{shard.file.name} has the features {selected}, and also numbers in "
            f"{format_list(omitted_names, _MAX_LISTED_COLUMNS)}. Pass --latents '{selected}' to omit those, "
            f"or --latents '{','.join([selected, *omitted_names])}' to include them."
        )


def _may_name_feature(key: str, latents_key: str) -> bool:
    if infer_role(key) is None:
        return not is_group_name(key)
    # Among individually named measurements, these may be a pain_score, or the y of x, y and z.
    return latents_key == "*" and (split_words(key)[-1] == "score" or infer_role(key) == "labels")
