"""Execute an `ImportPlan`: make a `Store` whose matrices stream from the source files."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_count, format_list
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.dumps import assign_logit_classes, read_head
from openset_oracle.featurestore.formats.base import DEFAULT_KEY
from openset_oracle.featurestore.importing.class_assignment import parse_label
from openset_oracle.featurestore.importing.columns.integer_columns import guard_latents
from openset_oracle.featurestore.importing.plan import ClassPlan, HeadPlan, ImportPlan, RowSource
from openset_oracle.featurestore.importing.values import concatenate_as_float, normalize_vectors
from openset_oracle.featurestore.linear_head import FITTED_HEAD_KEY
from openset_oracle.featurestore.reader import IN_MEMORY_STORE_NAME
from openset_oracle.featurestore.schema import Head, Split, Store


def execute_plan(plan: ImportPlan) -> Store:
    """Return the store that `plan` describes. Its latents are not read until the store is read or written."""
    column_names = plan.sources[0].shards[0].column_names
    store = Store(
        name=IN_MEMORY_STORE_NAME,
        classes=plan.classes.names,
        splits=_make_splits(plan),
        head=_read_planned_head(plan.head, plan.classes) if plan.head else None,
        one_vs_rest=plan.one_vs_rest,
        trained_ids=plan.trained_ids,
        latent_columns=np.array(column_names) if column_names else None,
        provenance=_make_provenance(plan),
    )
    return _assign_known_classes(store, plan)


def open_source_arrays(sources: Sequence[RowSource]) -> list[dict[str, Array]]:
    """Return the streamed arrays of each of `sources` by role, all in the row order of the latents."""
    shards = [shard for source in sources for shard in source.shards]
    shard_latents = iter(guard_latents(shards, has_labels="labels" in sources[0].bindings))
    source_arrays = []
    for source in sources:
        arrays = {
            role: _reorder_rows(binding.array, binding.row_indexes)
            for role, binding in source.bindings.items()
            if binding.array is not None
        }
        arrays["latents"] = concatenate_as_float(list(islice(shard_latents, len(source.shards))))
        source_arrays.append(arrays)
    return source_arrays


def _reorder_rows(array: Array, row_indexes: np.ndarray | None) -> Array:
    """Select `row_indexes` of `array`. Unless they are the identity, this loads it into memory."""
    if row_indexes is None or np.array_equal(row_indexes, np.arange(array.shape[0])):
        return array
    return replace(Array.from_values(array.read()[row_indexes], array.name), columns=array.columns)


def _make_splits(plan: ImportPlan) -> dict[str, Split]:
    source_arrays = open_source_arrays(plan.sources)
    row_counts = [source.row_count for source in plan.sources]
    # Splits with the same sources share their concatenated arrays, so that the writer reads those once.
    concatenations: dict[tuple[int, ...], Mapping[str, Array]] = {}
    splits = {}
    for name, (row_mask, source_indexes, array_roles) in plan.splits.items():
        if source_indexes not in concatenations:
            concatenations[source_indexes] = {
                role: concatenate_as_float([source_arrays[index][role] for index in source_indexes])
                for role in array_roles
            }
        is_concatenated = np.repeat(np.isin(np.arange(len(row_counts)), source_indexes), row_counts)
        array_mask = row_mask[is_concatenated]
        splits[name] = Split(
            labels=plan.classes.labels[row_mask],
            arrays={
                role: array.select_rows(array_mask) for role, array in concatenations[source_indexes].items()
            },
            ids=None if plan.ids is None else plan.ids[row_mask],
            groups=None if plan.groups is None else plan.groups[row_mask],
        )
    return splits


def _read_planned_head(head: HeadPlan, classes: ClassPlan) -> Head:
    """Read `head`. If its rows have labels, put them in the order of the known `classes`."""
    weight, bias = read_head(head.weight.array, head.bias.array if head.bias else None, head.is_transposed)
    if head.labels is None or not classes.labeled_known:
        return Head(weight, bias)
    labels = normalize_vectors([head.labels.array.read_vector()])[0].tolist()
    row_classes = [classes.index_by_label.get(parse_label(str(label))) for label in labels]
    if set(row_classes) != set(classes.labeled_known):
        known_names = [classes.names[index] for index in classes.labeled_known]
        raise InputError(
            f"the head was fitted on the classes {format_list(labels)}, but the known classes are "
            f"{format_list(known_names)}. Fit it on the same labels, or list its classes with --known."
        )
    order = [row_classes.index(index) for index in classes.labeled_known]
    return Head(weight[order], bias[order])


def _assign_known_classes(store: Store, plan: ImportPlan) -> Store:
    """Return `store` with its known classes, and with the class of each logit column."""
    if plan.all_classes:
        known = logit_classes = np.arange(len(store.classes))
    else:
        known = np.array(plan.classes.known, np.int64)
        logit_classes = np.array(plan.classes.labeled_known, np.int64)
    store = replace(store, known=np.sort(known), trained_classes=known if plan.all_classes else None)
    if not store.logit_count:
        return store
    if store.logit_count == len(logit_classes):
        return assign_logit_classes(store, logit_classes)
    # A single known class may represent all of the model's classes, unless there is a logit for each label.
    if len(known) > 1 or store.logit_count == plan.classes.labeled_class_count:
        raise InputError(
            f"there are {store.logit_count} logit columns for "
            f"{format_count(len(logit_classes), 'known class')}. List all of the model's classes with "
            "--known, in the order of the columns, or pass --logits none --head none."
        )
    return store


def _make_provenance(plan: ImportPlan) -> dict[str, Any]:
    descriptions = {}
    for source in plan.sources:
        name = f"{source.name} ({source.split})" if source.is_unknown and source.split else source.name
        descriptions[name] = _describe_source(source)
    if plan.head:
        weight, bias, *_ = plan.head
        descriptions["head"] = f"{weight.key} and {bias.key}" if bias else f"{weight.key}, with no bias"
    versions = {"openset-oracle": importlib.metadata.version("openset-oracle")}
    provenance = {"sources": descriptions, "seed": plan.seed, "versions": versions}
    if plan.head and plan.head.labels:
        provenance[FITTED_HEAD_KEY] = "scikit-learn"
    return provenance | {"generated_ids": plan.has_generated_ids}


def _describe_source(source: RowSource) -> str:
    """Describe `source` with file names and no directories, because stores are shared between users."""
    files = dict.fromkeys(shard.file for shard in source.shards)
    names = [file.path.name if file.path else "memory" for file in files]
    file_range = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]} ({len(names):,} files)"
    clauses = [f"{format_count(source.row_count, 'row')} of {file_range}"]

    latents_origin, columns = source.shards[0].key, source.shards[0].matrix.columns
    if columns and latents_origin == "*":
        bound_columns = source.bound_columns
        latents_origin = format_list(column for column in columns if column not in bound_columns)
    if latents_origin != DEFAULT_KEY:
        clauses.append(f"latents from {latents_origin}")
    clauses += [f"{role} from {binding.origin}" for role, binding in source.bindings.items()]
    return "; ".join(clauses)
