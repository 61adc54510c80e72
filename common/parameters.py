"""Validate named values against type annotations: detector parameters, recipe settings and study keys.

An annotation is `bool`, `int`, `float`, `str`, `dict`, a `Literal`, a `list[...]`, a number `Annotated`
with a `Range`, or a union of those. pydantic does the conversion. Importing it takes over 0.1 s, so it
is imported only for a value that needs converting or is invalid.
"""

import difflib
import math
import re
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Annotated, Any, Literal

from openset_oracle.common.errors import InputError

_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a quoted string",
    dict: "a table",
}
_MAX_INT64 = 2**63 - 1
_SHORT_INTEGER = re.compile(r"[0-9]{1,18}")


@dataclass(frozen=True)
class Range:
    """Inclusive bounds, for `Annotated[int, Range(...)]` or `Annotated[float, Range(...)]`."""

    low: float
    high: float = math.inf

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        bounds = {"ge": self.low} | ({"le": self.high} if math.isfinite(self.high) else {})
        return handler(source) | bounds | ({"allow_inf_nan": False} if source is float else {})

    def __str__(self) -> str:
        low, high = (
            f"{bound:,}" if isinstance(bound, int) else f"{bound:g}" for bound in (self.low, self.high)
        )
        return f"from {low} to {high}" if math.isfinite(self.high) else f"of {low} or more"


def format_value(value: Any) -> str:
    """Format `value` as a user would type it on the command line."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def describe_type(annotation: Any) -> str:
    """Describe the values that `annotation` accepts, such as "an integer of 1 or more or full"."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return f"{describe_type(arguments[0])} {arguments[1]}"
    if origin is Literal:
        return " or ".join(map(format_value, arguments))
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(map(describe_type, arguments))
    if origin is list:
        return f"a list whose items are each {describe_type(arguments[0])}"
    return _TYPE_DESCRIPTIONS[origin or annotation]


@cache
def _get_adapter(annotation: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(annotation)


def _matches_exactly(value: Any, annotation: Any) -> bool:
    """Return whether `value` is valid with no conversion. False leaves the decision to pydantic."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        base_type, *constraints = arguments
        return _matches_exactly(value, base_type) and all(
            isinstance(bounds, Range) and bounds.low <= value <= bounds.high and abs(value) != math.inf
            for bounds in constraints
        )
    if origin is Literal:
        return type(value) is str and value in arguments
    if origin in (typing.Union, types.UnionType):
        return any(_matches_exactly(value, member) for member in arguments)
    return type(value) is annotation


def validate_value(name: str, value: Any, annotation: Any, *, parse_text: bool = False) -> Any:
    """Return `value` as the type `annotation`, or raise an `InputError` that names `name`.

    Without `parse_text`, the value must have the right type already, as in a TOML file. With it, the value
    is parsed from its text, whatever its case, as on the command line.
    """
    if typing.get_origin(annotation) is list and isinstance(value, list):
        (item_type,) = typing.get_args(annotation)
        item_name = f"each item of {name}"
        return [validate_value(item_name, item, item_type, parse_text=parse_text) for item in value]

    candidate = exact_value = value
    if parse_text and annotation is not str:
        candidate = str(value).lower()
        exact_value = int(candidate) if _SHORT_INTEGER.fullmatch(candidate) else candidate
    if _matches_exactly(exact_value, annotation):
        return exact_value

    from pydantic import ValidationError

    try:
        return _get_adapter(annotation).validate_python(candidate, strict=not parse_text)
    except ValidationError:
        raise InputError(f"{name} must be {describe_type(annotation)}; got {value!r}.") from None


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence with the one of `valid_names` that is close to `name`, or else with all of them."""
    candidates = list(valid_names)
    if matches := difflib.get_close_matches(name.lower(), candidates, n=1):
        return f"Did you mean {matches[0]}?"
    return f"Choose from {', '.join(candidates)}." if candidates else "It takes none."


def validate_parameters(
    values: Mapping[str, Any],
    annotations: Mapping[str, Any],
    *,
    parse_text: bool = False,
    noun: str = "setting",
    prefix: str = "",
) -> dict[str, Any]:
    """Validate each of `values`, and reject a name that has no annotation.

    Args:
        values: The user's values, by name.
        annotations: The type of each valid name.
        parse_text: As for `validate_value`.
        noun: What messages call a name, such as "setting" or "key".
        prefix: Precedes each name in messages, such as the path of a nested TOML table.
    """
    for name in values:
        if name not in annotations:
            raise InputError(f"there is no {noun} '{prefix}{name}'. {suggest_name(name, annotations)}")
    return {
        name: validate_value(prefix + name, value, annotations[name], parse_text=parse_text)
        for name, value in values.items()
    }


def check_integer(name: str, value: object, minimum: int = 0, maximum: int = _MAX_INT64) -> int:
    """Return the Python or NumPy integer `value`, a function's argument `name`, as an `int` within bounds.

    It does not use pydantic, since every call of `score` runs it.
    """
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        bounds = Range(minimum, maximum if maximum < _MAX_INT64 else math.inf)
        raise InputError(f"{name} must be an integer {bounds}; got {value!r}.")
    return int(value)
