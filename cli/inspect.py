"""The `oracle inspect` command."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from openset_oracle.common.parameters import format_value
from openset_oracle.common.text import (
    escape_control_characters,
    format_count,
    format_list,
    format_provenance_value,
)
from openset_oracle.reporting.text_width import wrap_text

# A label and its text. The label of a continuation line is empty.
type _Field = tuple[str, str]


def _iter_overview_fields(summary: dict[str, Any]) -> Iterator[_Field]:
    version = summary["format_version"]
    yield "format", f"store, version {version}" if version else "plain dump"
    for key in ("classes",) if summary["known"] is None else ("known", "unknown"):
        class_names = summary[key]
        count_text = format_count(len(class_names), "class")
        yield key, f"{count_text}: {format_list(class_names, 12)}" if class_names else count_text
    if summary["trained_rows"] is None:
        yield "trained on", "not recorded"
    else:
        count_text = format_count(len(summary["trained_classes"] or []), "class")
        yield "trained on", f"{format_count(summary['trained_rows'], 'row')} of {count_text}"
    yield "head", _format_shape(summary["head"]) if summary["head"] else "none"


def _format_shape(shape: list[int]) -> str:
    return " x ".join(map(str, shape))


def _iter_split_fields(splits: dict[str, Any]) -> Iterator[_Field]:
    for split_name, split in splits.items():
        parts = [format_count(split["rows"], "row")]
        if split["known_rows"] is not None:
            parts.append(f"{split['known_rows']:,} known")
        if split["groups"] is not None:
            parts.append(f"in {format_count(split['groups'], 'group')}")
        yield split_name, ", ".join(parts)
        for array_name, array in split["arrays"].items():
            yield "", f"{array_name}: {_format_shape(array['shape'])} {array['dtype']}"


def _iter_provenance_fields(provenance: dict[str, Any]) -> Iterator[_Field]:
    for key, value in provenance.items():
        if key == "sources" and isinstance(value, dict):
            for index, (source_name, description) in enumerate(value.items()):
                yield key if index == 0 else "", f"{source_name}: {description}"
        else:
            yield "data hash" if key == "fingerprint" else key, format_provenance_value(value)


def _iter_fields(summary: dict[str, Any]) -> Iterator[_Field]:
    yield from _iter_overview_fields(summary)
    yield from _iter_split_fields(summary["splits"])
    yield from _iter_provenance_fields(summary["provenance"])
    if summary["verified"]:
        if summary["format_version"] is None:
            yield "verified", "every array is readable and finite"
        else:
            yield "verified", f"every {'byte' if summary['sealed'] else 'array'} matches its checksum"
        yield "fingerprint", summary["content_fingerprint"]


def _iter_detector_fields(summary: dict[str, Any]) -> Iterator[_Field]:
    yield "format", f"detector, version {summary['format_version']}, by openset-oracle {summary['version']}"
    yield "detector", summary["detector"]
    if summary["tuned_on"]:
        yield "tuned", f"the {summary['tuned_on']} chose {summary['choice']}"
    if summary["settings"]:
        yield (
            "settings",
            ", ".join(f"{key}={format_value(value)}" for key, value in summary["settings"].items()),
        )
    scope = " of each predicted class" if summary["per_class"] else ""
    rows = format_count(summary["calibration_rows"], "known val row")
    yield "keeps", f"{100 * summary['keep']:g}%{scope}, calibrated on {rows}"
    yield "known", f"{format_count(len(summary['known']), 'class')}: {format_list(summary['known'], 12)}"
    columns = f": {format_list(summary['columns'], 6)}" if summary["columns"] else ""
    yield "takes", f"latents of {format_count(summary['width'], 'column')}{columns}"
    if summary["takes_images"]:
        yield "", "images"
    if summary["takes_texts"]:
        yield "", "texts"
    yield "encoder", summary["encoder"] or "not recorded"
    yield "verified", "every array matches its checksum"


def print_summary(summary: dict[str, Any]) -> None:
    """Print `summary`, a result of `featurestore.inspect`, to standard output."""
    is_store = "store" in summary
    typer.echo(escape_control_characters(summary["store" if is_store else "detector_file"]))
    for label, text in _iter_fields(summary) if is_store else _iter_detector_fields(summary):
        typer.echo("\n".join(wrap_text(f"  {label:<12} {text}", indent=17, split_words=True)))


def inspect(
    store: Annotated[Path, typer.Argument(metavar="STORE", help="A store, a plain dump or a detector file.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Check every byte, and print a fingerprint of the content.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")] = False,
) -> None:
    """Show what is in a store or a detector file, and where it came from.

    \b
    Example:
      oracle inspect run.h5 --verify
    """
    from openset_oracle import featurestore
    from openset_oracle.cli import terminal

    with terminal.report_errors():
        summary = featurestore.inspect(store, verify=verify)
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
    else:
        print_summary(summary)
