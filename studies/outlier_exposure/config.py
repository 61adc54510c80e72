"""The configuration of an exposure study, from a file and arguments. docs/exposure.md describes the keys."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from openset_oracle.common.errors import InputError
from openset_oracle.detectors.requests import parse_requests
from openset_oracle.featurestore.classes import format_class_list, parse_class_list
from openset_oracle.studies.execution.workspace import TrainingOptions
from openset_oracle.studies.outlier_exposure.statistics import PublishedAuroc
from openset_oracle.studies.study_files import (
    DATA_KEYS,
    TRAINING_KEYS,
    Fraction,
    KeyTypes,
    NonNegativeInt,
    check_unique,
    format_title,
    get_nonempty_list,
    get_recipe_settings,
    list_built_in_studies,
    read_study_file,
    resolve_dataset,
    resolve_outliers,
    select_keys,
    strip_directory,
    validate_table,
)

_MIN_SEED_COUNT = 3
_DEFAULT_SEED_COUNT = 5
_STUDY_KEYS: KeyTypes = {
    "title": str,
    "dataset": str,
    "objective": str,
    "detector": str,
    "targets": list[str],
    "known": list[str],
    "seeds": list[NonNegativeInt],
    "published": list[dict],
    "alone": bool,
    "grow": bool,
    "select": bool,
    **TRAINING_KEYS,
    **DATA_KEYS,
}
_PUBLISHED_KEYS: KeyTypes = {"target": str, "without": str, "against": str, "auroc": Fraction}


@dataclass(frozen=True)
class ExposureConfig:
    """The validated keys of an exposure study.

    Attributes:
        training_options: The options that all arms start from.
        known: The known classes of each target. If it is empty, each class is a target in turn.
        detector: None selects the objective's own detector.
    """

    title: str
    training_options: TrainingOptions
    known: list[str]
    seeds: list[int]
    detector: str | None
    published: list[PublishedAuroc]
    alone: bool = False
    grow: bool = False
    select: bool = False


def read_exposure_config(source: str | os.PathLike[str], overrides: Mapping[str, Any]) -> ExposureConfig:
    """Return the study that `source` and `overrides` define.

    Args:
        source: A study file, the name of a built-in study, or a data set.
        overrides: Values with the keys of a study file, which replace the file's.
    """
    name = os.fspath(source)
    if _is_study_file(name):
        file_table = read_study_file(name, "exposure", _STUDY_KEYS, _parse_table)
    else:
        file_table = _parse_table({"title": "Outlier exposure"}, Path())
        dataset = name if isinstance(source, str) else str(Path(name).absolute())
        overrides = {"dataset": dataset, **overrides}
    table = _merge_tables(file_table, _parse_table(validate_table(overrides, _STUDY_KEYS), Path()))

    for key in ("dataset", "outliers"):
        if key not in table:
            raise InputError(f"{key} is required. Give --{key}, or the key {key} in the study file.")
    if "detector" in table:
        _check_single_detector(table["detector"])
    training_options = select_keys(table, "dataset", *TRAINING_KEYS, *DATA_KEYS)
    training_options |= {"objective": table.get("objective", "compact"), "all_classes": False}
    return ExposureConfig(
        title=table["title"],
        training_options=training_options,
        seeds=_get_seeds(table),
        known=_list_targets(table),
        detector=table.get("detector"),
        published=table.get("published", []),
        **select_keys(table, "alone", "grow", "select"),
    )


def _is_study_file(source: str) -> bool:
    return (
        source in list_built_in_studies("exposure")
        or source.lower().endswith(".toml")
        or Path(source).expanduser().is_file()
    )


def _parse_table(table: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return `table` with `epochs` moved into `settings`, absolute paths, and parsed published values."""
    parsed_table = {key: value for key, value in table.items() if key != "epochs"}
    parsed_table["settings"] = get_recipe_settings(table)
    if "dataset" in table:
        parsed_table["dataset"] = resolve_dataset(table["dataset"], base_directory)
    if "outliers" in table:
        parsed_table["outliers"] = resolve_outliers(table["outliers"], base_directory)
    if "published" in table:
        entries = check_unique("published", table["published"])
        parsed_table["published"] = [_parse_published_entry(entry) for entry in entries]
    return parsed_table


def _parse_published_entry(entry: Mapping[str, Any]) -> PublishedAuroc:
    values = validate_table(entry, _PUBLISHED_KEYS, "published.")
    if not {"target", "auroc"} <= values.keys():
        raise InputError(f"each item of published requires target and auroc; got {entry}.")
    return PublishedAuroc(values["target"], values["auroc"], values.get("without"), values.get("against"))


def _get_data_names(table: Mapping[str, Any]) -> list[str]:
    return [strip_directory(table[key]) if key in table else "" for key in ("dataset", "outliers")]


def _merge_tables(file_table: dict[str, Any], override_table: dict[str, Any]) -> dict[str, Any]:
    table = dict(file_table)
    if override_table.keys() & {"targets", "known"}:  # Either one replaces all of the file's targets.
        table |= {"targets": [], "known": []}
    table |= override_table
    table["settings"] = file_table["settings"] | override_table["settings"]
    table["title"] = format_title(table["title"], override_table["settings"])
    if _get_data_names(table) != _get_data_names(file_table):  # Published values apply to the file's data.
        table["published"] = []
    return table


def _check_single_detector(detector: str) -> None:
    requests = parse_requests([detector])
    if len(requests) > 1 or requests[0].method.kind != "detector":
        raise InputError(
            f"detector must be one detector, not a group, adaptive or an oracle; got {detector!r}."
        )


def _get_seeds(table: Mapping[str, Any]) -> list[int]:
    seeds = get_nonempty_list(table, "seeds", list(range(_DEFAULT_SEED_COUNT)))
    if len(seeds) < _MIN_SEED_COUNT:
        raise InputError(
            f"estimating an effect requires at least {_MIN_SEED_COUNT} seeds; got {len(seeds)}. "
            "Give --seeds 5, or seeds = [0, 1, 2, 3, 4] in the study file."
        )
    return seeds


def _list_targets(table: Mapping[str, Any]) -> list[str]:
    """Return a class list for each single class in `targets`, followed by those of `known`."""
    targets, known = (check_unique(key, table.get(key, [])) for key in ("targets", "known"))
    class_names = [name for class_list in targets for name in parse_class_list(class_list)]
    return [format_class_list([name]) for name in class_names] + known
