"""Python objects as containers: arrays, data frames, and nested dictionaries and lists of arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.arrays import Array, to_numpy
from openset_oracle.featurestore.formats.base import DEFAULT_KEY, Container
from openset_oracle.featurestore.formats.estimators import convert_estimator
from openset_oracle.featurestore.formats.sparse import is_sparse_matrix, wrap_sparse_matrix
from openset_oracle.featurestore.names import infer_role

# A list up to this length is a record, such as (features, logits, labels). A longer one has rows or batches.
_MAX_RECORD_LENGTH = 4
_MAX_NESTING_DEPTH = 8


class MappingContainer(Container):
    """A flat mapping whose values are `Array`s, array-like, sparse, or the error of an unreadable array."""

    def __init__(self, values_by_name: Mapping[str, Any]) -> None:
        self._values_by_name = values_by_name

    def list_keys(self) -> list[str]:
        return list(self._values_by_name)

    def get_array(self, name: str) -> Array:
        values = self._values_by_name[name]
        if is_sparse_matrix(values):
            return wrap_sparse_matrix(name, values.shape, values.dtype, lambda: values)
        if isinstance(values, InputError):
            raise values
        try:
            return values if isinstance(values, Array) else Array.from_values(values, name)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{name} cannot be converted to a NumPy array: {error}") from error


def open_objects(value: Any) -> Container:
    """Return a container for `value`: a data frame, or anything that `flatten_object` accepts."""
    if hasattr(value, "columns") and hasattr(value, "__arrow_c_stream__"):
        from openset_oracle.featurestore.formats.tables import open_data_frame

        return open_data_frame(value)
    return MappingContainer(flatten_object(value))


def flatten_object(value: Any, *key_path: str) -> dict[str, Any]:
    """Return the leaves of `value` by their slash-separated paths, each prefixed with `key_path`."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {name: value[name] for name in value.dtype.names}
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    elif hasattr(value, "state_dict"):
        value = value.state_dict()
    elif hasattr(value, "get_params") and hasattr(value, "fit"):
        value = convert_estimator(value)
    if isinstance(value, list | tuple) and any(map(_is_array_or_record, value)):
        role = infer_role(key_path[-1]) if isinstance(value, list) and key_path else None
        if role is not None or len(value) > _MAX_RECORD_LENGTH:
            value = _collate_items(value, are_batches=role not in (None, "latents"))
        else:
            value = dict(enumerate(value))
    if not isinstance(value, Mapping) or is_sparse_matrix(value):
        return {"/".join(key_path) or DEFAULT_KEY: value}
    leaves: dict[str, Any] = {}
    if len(key_path) < _MAX_NESTING_DEPTH:
        for key, item in value.items():
            leaves |= flatten_object(item, *key_path, str(key))
    return leaves


def _is_array_or_record(item: Any) -> bool:
    """Return whether `item` is an array or a record of arrays, rather than a number or a list of numbers."""
    if isinstance(item, list | tuple):
        return any(getattr(field, "ndim", 0) for field in item[:_MAX_RECORD_LENGTH])
    return bool(getattr(item, "ndim", isinstance(item, Mapping)))


def _collate_items(items: Sequence[Any], are_batches: bool) -> Any:
    """Combine rows or batches into one array, or records of them into one array per field."""
    if all(hasattr(item, "ndim") for item in items):
        arrays = [to_numpy(item) for item in items]
        are_rows = not are_batches and {array.shape for array in arrays} == {arrays[0].shape[:1]}
        if len({array.shape[1:] for array in arrays}) == 1:
            return np.stack(arrays) if are_rows else np.concatenate(arrays)
    records = [dict(enumerate(item)) if isinstance(item, list | tuple) else item for item in items]
    if not all(isinstance(record, Mapping) and record.keys() == records[0].keys() for record in records):
        return dict(enumerate(items))
    are_batches = any(getattr(field, "ndim", 0) > 1 for field in records[0].values())
    columns = {key: [record[key] for record in records] for key in records[0]}
    return {
        key: _collate_items(column, are_batches) if hasattr(column[0], "ndim") else column
        for key, column in columns.items()
    }
