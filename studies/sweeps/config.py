"""A sweep's study file: the grid, and the settings of its cells. docs/studies.md describes the keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from pathlib import Path
from typing import Annotated, Any

from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.parameters import Range, check_integer
from openset_oracle.common.text import format_list
from openset_oracle.detectors.requests import parse_requests
from openset_oracle.featurestore.schema import NETWORK_SCORE_ARRAYS
from openset_oracle.studies.execution.user_detectors import is_user_detector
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
    read_study_file,
    resolve_dataset,
    resolve_outliers,
    select_keys,
    validate_table,
)
from openset_oracle.studies.sweeps.unknown_sets import (
    OMITTED,
    UnknownSets,
    parse_unknown_sets,
    resolve_sources,
    select_val_sets,
)

ORACLE_REP_SUFFIX = "@oracle-rep"
_DRAW_FAMILIES = ("neal", "arpl", "random")
_DRAWS_PER_FAMILY = 5
_STUDY_KEYS: KeyTypes = {
    "datasets": list[str],
    "objectives": list[str],
    "known": list[str],
    "unknown": Any,
    "val_unknown": list[str],
    "tune": bool,
    "scores": str,
    "credit": str,
    "seeds": list[NonNegativeInt],
    "detectors": list[str],
    **TRAINING_KEYS,
    **DATA_KEYS,
    "balance": bool,
    "oracle_rep": bool,
    "bootstrap": NonNegativeInt,
    "title": str,
    "columns": dict,
    "published": dict,
}
_COLUMN_KEYS: KeyTypes = {"objective": str, "pretrained": str, "layer": str, "scores": str, **TRAINING_KEYS}
_PRETRAINED_COLUMN_KEYS: KeyTypes = {"pretrained": str, "scores": str, "image_size": Annotated[int, Range(1)]}

# [value] or [value, margin], by column, row and unknown set or group. The last is None for all unknown rows.
type PublishedValues = dict[tuple[str, str, str | None], list[float]]


@dataclass(frozen=True)
class Column:
    """A column of the table: keyword arguments of `train` or a pretrained model, and the layer to score."""

    name: str
    options: dict[str, Any]
    layer: str | None = None


@dataclass(frozen=True)
class SweepConfig:
    """The validated content of a study file.

    `source` is the path or the name that the user gave. `dataset_paths` relocates some of `datasets`.
    `code_directory` is searched first for the modules of `user_detectors`. `setting_overrides` are the
    caller's changes to the recipe.
    """

    source: str
    title: str
    datasets: list[str]
    columns: list[Column]
    known: list[str]
    seeds: list[int]
    detectors: list[str]
    oracle_rep: bool = True
    bootstrap: int = 1000
    published: PublishedValues = field(default_factory=dict)
    credit: str = ""
    tune: bool = False
    unknown: UnknownSets = field(default_factory=UnknownSets)
    dataset_paths: dict[str, str] = field(default_factory=dict)
    code_directory: Path = Path()
    setting_overrides: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_tuned(self) -> bool:
        """Whether `tune` is set, and a set of `val_unknown`, if there is that key, is available."""
        return self.tune and self.unknown.val_indices != []

    @property
    def user_detectors(self) -> list[str]:
        return list(filter(is_user_detector, self.detectors))

    @property
    def built_in_detectors(self) -> list[str]:
        return list(filterfalse(is_user_detector, self.detectors))


def read_sweep_config(source: str) -> SweepConfig:
    """Read `source`, which is a path or the name of a built-in study."""
    return read_study_file(
        source, "studies", _STUDY_KEYS, lambda table, directory: _parse_config(source, table, directory)
    )


def apply_overrides(
    config: SweepConfig,
    datasets: Sequence[str],
    detectors: Sequence[str],
    draws: int | None,
    settings: Mapping[str, Any],
    seeds: Sequence[int],
    sources: Mapping[str, Any],
) -> SweepConfig:
    """Return `config` changed by the arguments of `sweep` that have these names."""
    resolved_datasets = [resolve_dataset(name, Path()) for name in dict.fromkeys(datasets)] or config.datasets
    # Published values apply only to the study's own data set.
    is_same_data = [Path(name).name for name in resolved_datasets] == [
        Path(name).name for name in config.datasets
    ]
    draw_count = None if draws is None else check_integer("the number of draws", draws, minimum=1)
    unknown_locations = config.unknown.locations
    paths = resolve_sources(sources, [*(Path(name).name for name in resolved_datasets), *unknown_locations])
    dataset_paths = {name: paths[Path(name).name] for name in resolved_datasets if Path(name).name in paths}
    if OMITTED in dataset_paths.values():
        raise InputError(f"--source: only an unknown set can be {OMITTED}. Select data sets with --dataset.")
    unknown_locations = {name: paths.get(name, location) for name, location in unknown_locations.items()}
    detector_texts = list(detectors) or config.detectors
    return replace(
        config,
        dataset_paths=dataset_paths,
        unknown=replace(config.unknown, locations=unknown_locations),
        seeds=[check_integer("seed", seed) for seed in dict.fromkeys(seeds)] or config.seeds,
        title=format_title(config.title, settings),
        datasets=resolved_datasets,
        setting_overrides=settings,
        columns=[_override_column(column, settings, detector_texts) for column in config.columns],
        known=config.known[:draw_count],
        detectors=detector_texts,
        code_directory=Path.cwd() if detectors else config.code_directory,
        published=config.published if is_same_data else {},
    )


def _override_column(column: Column, settings: Mapping[str, Any], detector_texts: Sequence[str]) -> Column:
    """Apply `settings`. Without the key `scores`, the column gets those that `detector_texts` name."""
    options = dict(column.options)
    if "pretrained" not in options:
        options["settings"] = {**options["settings"], **settings}
    names = {name.strip() for text in detector_texts for name in text.split("+")}
    if scores := options.pop("scores", ",".join(name for name in NETWORK_SCORE_ARRAYS if name in names)):
        options["scores"] = scores
    return replace(column, options=options)


def _parse_config(source: str, table: dict[str, Any], base_directory: Path) -> SweepConfig:
    columns = _parse_columns(table, base_directory)
    datasets = get_nonempty_list(table, "datasets")
    if "published" in table and len(datasets) > 1:
        raise InputError(
            f"published values apply to one data set, and datasets has {len(datasets)}. "
            "Write a separate study for each."
        )
    detectors = get_nonempty_list(table, "detectors", ["default"])
    with prefix_errors("detectors"):
        row_names = [request.text for request in parse_requests(filterfalse(is_user_detector, detectors))]
    row_names += filter(is_user_detector, detectors)
    unknown = UnknownSets()
    if "unknown" in table:
        unknown = parse_unknown_sets(table["unknown"], base_directory)
        # With every class known, an oracle representation would be the nominal encoder again.
        if table.get("known", ["all"]) == ["all"] and table.get("oracle_rep"):
            raise InputError(
                "oracle_rep requires unknown classes in the data set itself. Remove it, or set known."
            )
        table = {"known": ["all"], "oracle_rep": False, **table}
    if "val_unknown" in table:
        unknown = select_val_sets(unknown, get_nonempty_list(table, "val_unknown"))
    return SweepConfig(
        source=source,
        title=table["title"],
        datasets=[resolve_dataset(name, base_directory) for name in datasets],
        columns=columns,
        known=_expand_draws(get_nonempty_list(table, "known", ["random"])),
        seeds=get_nonempty_list(table, "seeds", [0]),
        detectors=detectors,
        published=_parse_published(table.get("published", {}), columns, row_names, unknown),
        unknown=unknown,
        code_directory=base_directory.resolve(),
        **select_keys(table, "oracle_rep", "bootstrap", "credit", "tune"),
    )


def _expand_draws(known: list[str]) -> list[str]:
    draws = []
    for name in known:
        if name in _DRAW_FAMILIES:
            draws += [f"{name}:{index}" for index in range(_DRAWS_PER_FAMILY)]
        else:
            draws.append(name)
    return check_unique("known", draws)


def _parse_columns(table: Mapping[str, Any], base_directory: Path) -> list[Column]:
    column_tables = table.get("columns", {})
    names = get_nonempty_list(table, "objectives", list(column_tables) or ["softmax"])
    for name in column_tables:
        if name not in names:
            raise InputError(f"columns.{name} is not in objectives ({format_list(names)}). Add it there.")
    validate_table(column_tables, dict.fromkeys(names, dict), "columns.")

    columns = []
    for name in names:
        if "pretrained" in column_tables.get(name, {}):
            columns.append(_parse_pretrained_column(name, table, base_directory))
            continue
        column_table = validate_table(column_tables.get(name, {}), _COLUMN_KEYS, f"columns.{name}.")
        options = {
            "objective": name,
            **select_keys(table, *DATA_KEYS, "balance", "outliers", "outlier_samples", "recipe"),
            **select_keys(column_table, "objective", "recipe"),
            "settings": get_recipe_settings(table) | get_recipe_settings(column_table),
            **select_keys(column_table, "outliers", "outlier_samples"),
        }
        options |= select_keys(table, "scores") | select_keys(column_table, "scores")
        if "outliers" in options:
            options["outliers"] = resolve_outliers(options["outliers"], base_directory)
        columns.append(Column(name, options, column_table.get("layer")))
    return columns


def _parse_pretrained_column(name: str, table: Mapping[str, Any], base_directory: Path) -> Column:
    column_table = validate_table(table["columns"][name], _PRETRAINED_COLUMN_KEYS, f"columns.{name}.")
    if table.get("balance"):
        raise InputError(f"columns.{name} is pretrained, and cannot be balanced. Remove balance.")
    model_name = column_table["pretrained"]
    if model_name.startswith((".", "~")):
        model_name = str((base_directory / Path(model_name).expanduser()).resolve())
    elif not Path(model_name).is_absolute() and Path(model_name).is_dir():
        raise InputError(
            f"columns.{name}.pretrained is '{model_name}', which is also a directory here. "
            f"For a directory beside the study file, write ./{model_name}."
        )
    options = {
        "pretrained": model_name,
        "objective": "softmax",
        "settings": {},
        **select_keys(table, *DATA_KEYS),
    }
    options |= select_keys(table, "scores") | select_keys(column_table, "scores")
    if "image_size" in column_table:
        options["pretrained_image_size"] = column_table["image_size"]
    return Column(name, options)


def _parse_published(
    table: Mapping[str, Any], columns: list[Column], row_names: list[str], unknown: UnknownSets
) -> PublishedValues:
    """With `unknown` sets, a detector's row is a table of values by set or group."""
    column_tables = validate_table(table, {column.name: dict for column in columns}, "published.")
    set_types = dict.fromkeys([*unknown.locations, *unknown.groups], list[Fraction])
    row_types: dict[str, Any] = {
        f"{row}{suffix}": list[Fraction]
        for suffix in ("", ORACLE_REP_SUFFIX)
        for row in [*row_names, "accuracy"]
    }
    if set_types:
        row_types = dict.fromkeys(row_names, dict) | {"accuracy": list[Fraction]}
    published: PublishedValues = {}
    for column_name, column_table in column_tables.items():
        prefix = f"published.{column_name}."
        for row_name, row in validate_table(column_table, row_types, prefix).items():
            cells = (
                validate_table(row, set_types, f"{prefix}{row_name}.").items()
                if isinstance(row, dict)
                else [(None, row)]
            )
            for set_name, values in cells:
                if len(values) not in (1, 2):
                    raise InputError(f"{prefix}{row_name} must be a value or [value, margin]; got {values}.")
                published[column_name, row_name, set_name] = values
    return published
