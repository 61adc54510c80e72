"""Find, parse and validate a study's TOML file. Sweeps and exposure studies differ only in their keys."""

import re
import tomllib
import typing
from collections.abc import Callable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.parameters import Range, validate_parameters
from openset_oracle.featurestore.classes import parse_dataset_reference

type StudyKind = Literal["studies", "exposure"]  # The subdirectory of the `data` package.
type KeyTypes = Mapping[str, Any]

NonNegativeInt = Annotated[int, Range(0)]
Fraction = Annotated[float, Range(0, 1)]

TRAINING_KEYS: KeyTypes = {
    "recipe": str,
    "epochs": NonNegativeInt,
    "settings": dict,
    "outliers": str,
    "outlier_samples": NonNegativeInt,
}
DATA_KEYS: KeyTypes = {
    "partition": str,
    "partition_seed": NonNegativeInt,
    "image_size": NonNegativeInt,
    "group": str,
}


def list_built_in_studies(kind: StudyKind) -> dict[str, Path]:
    """Return the path of each study file of `kind` that is installed with the package, by name."""
    directory = Path(str(files("openset_oracle.data").joinpath(kind)))
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def read_study_file[Study](
    source: str, kind: StudyKind, key_types: KeyTypes, parse: Callable[[dict[str, Any], Path], Study]
) -> Study:
    """Read and validate a study file. The message of every `InputError` starts with `source`.

    Args:
        source: A path, or the name of a built-in study.
        kind: Which built-in studies `source` may name.
        key_types: The annotation of each top-level key.
        parse: Converts the validated table, whose `title` defaults to the file's name. Its second argument
            is the directory that the file's paths are relative to.
    """
    path = _find_study_file(source, kind)
    with prefix_errors(source):
        return parse({"title": path.stem} | validate_table(_load_toml(path), key_types), path.parent)


def _find_study_file(source: str, kind: StudyKind) -> Path:
    if (path := Path(source).expanduser()).is_file():
        return path
    built_in_paths = list_built_in_studies(kind)
    if source not in built_in_paths:
        raise InputError(f"{source} is neither a file nor a built-in study ({', '.join(built_in_paths)}).")
    return built_in_paths[source]


def _load_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text("utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise InputError("the file is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        message = f"the file is not valid TOML: {error}."
        if line_number := getattr(error, "lineno", None):  # The attribute is new in Python 3.14.
            line = text.split("\n")[line_number - 1]
            message += f" That line is {line!a}"
        raise InputError(message) from error


def validate_table(table: Mapping[str, Any], key_types: KeyTypes, prefix: str = "") -> dict[str, Any]:
    """Validate `table`, whose TOML path is `prefix`. Where a list is expected, one value becomes a list."""
    values = dict(table)
    for key, value in table.items():
        if typing.get_origin(key_types.get(key)) is list and not isinstance(value, list):
            values[key] = [value]
    return validate_parameters(values, key_types, noun="key", prefix=prefix)


def check_unique[Item](key: str, items: list[Item]) -> list[Item]:
    """Return `items`, the value of `key`, or raise an `InputError` if one is repeated."""
    for item in items:
        if items.count(item) > 1:
            raise InputError(f"{key} has {item!r} twice. Remove the duplicate.")
    return items


def get_nonempty_list(table: Mapping[str, Any], key: str, default: list[Any] | None = None) -> list[Any]:
    """Return `table[key]` or else `default`, which must have at least one item and no duplicates."""
    items = table.get(key, default)
    if not items:
        raise InputError(f"{key} is missing or empty. Give at least one value, above the first [table].")
    return check_unique(key, items)


def get_recipe_settings(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `settings` of `table`, with its `epochs` key merged in."""
    settings = dict(table.get("settings", {}))
    if "epochs" in table:
        if "epochs" in settings:
            raise InputError("epochs is set both as a key and in settings. Remove either.")
        settings["epochs"] = table["epochs"]
    return settings


def select_keys(table: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Return the entries of `table` for those of `keys` that it has, in the order of `keys`."""
    return {key: table[key] for key in keys if key in table}


def resolve_dataset(dataset: str, base_directory: Path) -> str:
    """Return the absolute path of a `dataset` that contains a slash. Any other is a built-in name."""
    if not re.search(r"[/\\]", dataset):
        return dataset
    return str((base_directory / Path(dataset).expanduser()).resolve())


def resolve_outliers(outliers: str, base_directory: Path) -> str:
    """Apply `resolve_dataset` to the data set of `outliers`, which is `DATASET[:CLASSES]`."""
    dataset, classes = parse_dataset_reference(outliers, base_directory)
    return _format_dataset_reference(resolve_dataset(dataset, base_directory), classes)


def _format_dataset_reference(dataset: str, classes: object) -> str:
    return dataset if classes is None else f"{dataset}:{classes}"


def strip_directory(reference: str) -> str:
    """Return `reference`, which is `DATASET[:CLASSES]`, without the data set's parent directories."""
    dataset, classes = parse_dataset_reference(reference)
    return _format_dataset_reference(Path(dataset).name, classes)


def describe_training_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return training `options` for a report: flattened, and without absolute paths."""
    description = {key: value for key, value in options.items() if key != "settings"} | options["settings"]
    for key, reference in select_keys(description, "dataset", "outliers").items():
        description[key] = strip_directory(reference)
    return description


def format_title(title: str, setting_overrides: Mapping[str, Any]) -> str:
    """Append to `title` the settings that the caller overrode."""
    assignments = ", ".join(f"{key}={value}" for key, value in setting_overrides.items())
    return f"{title}, with {assignments}" if assignments else title
