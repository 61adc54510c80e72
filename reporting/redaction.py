"""Remove the directories of input files from the content of a report, which is meant to be shared."""

import re
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from openset_oracle.common.diagnostics import Diagnostic

type Redactor = Callable[[Any], Any]


def create_redactor(paths: Sequence[Path]) -> Redactor:
    """Return a function that cuts each absolute one of `paths` in a value to its shortest unique ending."""
    short_names = {str(path): _find_unique_ending(path, paths) for path in paths if path.is_absolute()}
    if not short_names:
        return lambda value: value
    pattern = re.compile("|".join(map(re.escape, sorted(short_names, key=len, reverse=True))))
    return partial(_map_text, function=lambda text: pattern.sub(lambda match: short_names[match[0]], text))


def _find_unique_ending(path: Path, paths: Sequence[Path]) -> str:
    part_count = 1
    while any(other != path and other.parts[-part_count:] == path.parts[-part_count:] for other in paths):
        part_count += 1
    return str(Path(*path.parts[-part_count:]))


def _map_text(value: Any, function: Callable[[str], str]) -> Any:
    """Apply `function` to every string in the dataclasses, lists, dictionaries and partials of `value`."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, list):
        return [_map_text(item, function) for item in value]
    if isinstance(value, dict):
        return {key: _map_text(item, function) for key, item in value.items()}
    if isinstance(value, partial):
        return partial(value.func, *_map_text(list(value.args), function), **value.keywords)
    if isinstance(value, Diagnostic):
        return Diagnostic(value.code, value.template, **_map_text(value.parameters, function))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{field.name: _map_text(getattr(value, field.name), function) for field in fields(value)}
        )
    return value
