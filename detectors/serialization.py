"""Convert a `FittedMethod` or another record to JSON values and named arrays, and back, by its annotations.

The field names of the states are therefore keys of the detector file. A fixture of each method guards them.
"""

import dataclasses
import types
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.detectors.combination import COMBINATION, COMBINATION_NAME
from openset_oracle.detectors.method import FitScoreMethod, FittedMethod
from openset_oracle.detectors.registry import METHODS

_ARRAY_KEY = "array"


def list_fields(record_type: Any) -> dict[str, Any]:
    """Return the annotation of each field of a dataclass or a named tuple, or nothing for another type."""
    is_record = dataclasses.is_dataclass(record_type) or hasattr(record_type, "_fields")
    return typing.get_type_hints(record_type) if is_record else {}


def encode_state(value: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """Return `value` as JSON, in which each array is replaced by its name in `arrays`, below `path`."""
    if isinstance(value, np.ndarray):
        # Members of a combination may share their reference rows.
        name = next((name for name, array in arrays.items() if array is value), path)
        arrays[name] = value
        return {_ARRAY_KEY: name}
    if isinstance(value, FittedMethod):
        state = encode_state(value.state, path, arrays)
        return {"name": value.name, "parameters": dict(value.parameters), "state": state}
    if fields := list_fields(type(value)):
        return {
            name: encode_state(getattr(value, name), f"{path}/{name}".lstrip("/"), arrays) for name in fields
        }
    if isinstance(value, tuple):
        return [encode_state(item, f"{path}/{index}", arrays) for index, item in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def decode_state(annotation: Any, record: Any, read_array: Callable[[str], np.ndarray]) -> Any:
    """Invert `encode_state` for a `record` of the type `annotation`. `read_array` takes an array's name."""
    if record is None:
        return None
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        annotation = typing.get_args(annotation)[0]  # A file holds only the first type, or None.
    if annotation is np.ndarray:
        return read_array(record[_ARRAY_KEY])
    if annotation is FittedMethod:
        name, method = record["name"], _get_method(record["name"])
        return FittedMethod(
            name, method, record["parameters"], decode_state(method.state_type, record["state"], read_array)
        )
    if fields := list_fields(annotation):
        return annotation(**{name: decode_state(fields[name], record[name], read_array) for name in record})
    if typing.get_origin(annotation) is tuple:
        return tuple(decode_state(typing.get_args(annotation)[0], item, read_array) for item in record)
    return record


def _get_method(name: str) -> FitScoreMethod:
    method = COMBINATION if name == COMBINATION_NAME else METHODS.get(name)
    if not isinstance(method, FitScoreMethod):
        raise InputError(f"this release has no detector '{name}'. Upgrade openset-oracle.")
    return method
