"""The `oracle import` command."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from openset_oracle.cli.options import AllowPickle, Output
from openset_oracle.common.errors import InputError


def _make_option(help_text: str, metavar: str = "PATH[:KEY]") -> Any:
    return typer.Option(metavar=metavar, help=help_text)


def _make_role_option(help_text: str) -> Any:
    return _make_option(help_text, "[PART=]REF")


def _split_name(argument: str) -> tuple[str, str]:
    """Split `[NAME=]VALUE`. The name is "" if it is absent, or if the "=" belongs to a path."""
    name, separator, value = argument.partition("=")
    first_path_component = argument.partition(":")[0].partition("/")[0]
    is_path = "/" in name or Path(first_path_component).exists()
    return (name, value) if separator and not is_path else ("", argument)


def _parse_role_references(option: str, arguments: list[str] | None) -> dict[str, str] | None:
    """Return the `[PART=]REF` arguments of `option` by part, with "" for the default."""
    references: dict[str, str] = {}
    for name, reference in map(_split_name, arguments or []):
        if name in references:
            raise InputError(
                f"{option} is passed twice for the same rows. Name the rows, as in {option} test={reference}."
            )
        references[name] = reference
    return references or None


def _parse_unknown_references(arguments: list[str] | None) -> list[Any] | None:
    from openset_oracle.featurestore.importing.builder import NamedReference

    return [NamedReference(*_split_name(argument)) for argument in arguments or []] or None


def import_(
    output: Output,
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE]...",
            help="Files, directories or patterns, each as PATH[:KEY]. Their splits are inferred from names, "
            "or else drawn.",
        ),
    ] = None,
    train: Annotated[list[str] | None, _make_option("The rows that detectors are fitted on.")] = None,
    val: Annotated[list[str] | None, _make_option("The validation rows.")] = None,
    test: Annotated[list[str] | None, _make_option("The test rows.")] = None,
    unknown: Annotated[
        list[str] | None,
        _make_option("Test rows of one unknown class, named after the file. Repeatable.", "[NAME=]PATH"),
    ] = None,
    val_unknown: Annotated[
        list[str] | None, _make_option("Like --unknown, for validation rows.", "[NAME=]PATH")
    ] = None,
    latents: Annotated[
        str | None, _make_option("The key or the columns of the latents in every file.", "KEY")
    ] = None,
    labels: Annotated[list[str] | None, _make_role_option("The class of each row.")] = None,
    logits: Annotated[list[str] | None, _make_role_option("The model's logits, before any softmax.")] = None,
    ids: Annotated[list[str] | None, _make_role_option("The id of each row.")] = None,
    group: Annotated[
        list[str] | None,
        _make_role_option("The group of each row, such as a patient or a slide. A group stays in one split."),
    ] = None,
    split: Annotated[
        str | None, _make_option("Train, val or test for each row, or none to draw the splits.", "REF")
    ] = None,
    layers: Annotated[
        str | None,
        _make_option("The keys of further layers beside the latents, or all other matrices.", "all|A,B"),
    ] = None,
    head: Annotated[
        str | None,
        _make_option(
            "The final linear layer: its weight, and its bias if that is in the same file. Or a scikit-learn "
            "linear classifier, or none.  [default: fitted, if there are no logits]",
            "REF",
        ),
    ] = None,
    bias: Annotated[str | None, _make_option("The head's bias, if it is stored separately.", "REF")] = None,
    classes: Annotated[str | None, _make_option("Names for the labels 0, 1, 2 and so on.", "REF")] = None,
    known: Annotated[
        str | None,
        _make_option(
            "The known labels, in the logits' order. 0..9 is a range.  [default: those of train]", "A,B,..."
        ),
    ] = None,
    unknown_labels: Annotated[
        str | None, _make_option("The labels that mean unknown, such as -1.", "A,B,...")
    ] = None,
    unlabelled: Annotated[
        Literal["drop", "unknown"] | None,
        _make_option("For rows whose label is missing: drop or unknown.", "POLICY"),
    ] = None,
    all_classes: Annotated[
        bool,
        typer.Option(
            "--all-classes", help="The encoder was trained on every class: an oracle representation."
        ),
    ] = False,
    pretrained: Annotated[
        bool,
        typer.Option(
            "--pretrained",
            help="The encoder was not trained on the rows named train, so splits may be redrawn.",
        ),
    ] = False,
    transpose: Annotated[
        bool, typer.Option("--transpose", help="The files have a column for each sample.")
    ] = False,
    first_row: Annotated[
        Literal["header", "data"] | None,
        _make_option("For a table whose numeric first row could be either: header or data.", "KIND"),
    ] = None,
    decimal: Annotated[
        Literal["period", "comma"] | None,
        _make_option("For a table with ambiguous numbers such as 1,027: period or comma.", "SEPARATOR"),
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the splits, if they are drawn.")] = 0,
    allow_pickle: AllowPickle = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the store if it exists.")] = False,
) -> None:
    """Convert existing features to a store.

    Reads npy, npz, HDF5, h5ad, MATLAB, torch, safetensors, Parquet, Feather, JSON Lines, xlsx, CSV and TSV.
    A REF is a KEY in the same files, a PATH[:KEY], or none. For labels and groups it may also be file or
    folder, which uses the name of each file or of its directory. PART is train, val, test or the name of an
    unknown class.

    \b
    Examples:
      oracle import --train a.npy --test b.npy --unknown c.npy -o run.h5
      oracle import table.csv --known cat,dog --group patient -o run.h5
      oracle import --train a.pt --labels train=ya.pt --test b.pt \\
        --labels test=yb.pt --unknown svhn=c.pt --head model.pt:fc -o run.h5
    """
    from openset_oracle import featurestore
    from openset_oracle.cli import terminal
    from openset_oracle.cli.inspect import print_summary

    notes: list[str] = []
    with terminal.report_errors(), terminal.show_progress() as progress:
        store = featurestore.import_features(
            sources or None,
            output,
            train=train or None,
            val=val or None,
            test=test or None,
            unknown=_parse_unknown_references(unknown),
            val_unknown=_parse_unknown_references(val_unknown),
            latents=latents,
            labels=_parse_role_references("--labels", labels),
            logits=_parse_role_references("--logits", logits),
            ids=_parse_role_references("--ids", ids),
            group=_parse_role_references("--group", group),
            split=split,
            layers=layers,
            head=head,
            bias=bias,
            classes=classes,
            known=known,
            unknown_labels=unknown_labels,
            unlabelled=unlabelled,
            all_classes=all_classes,
            pretrained=pretrained,
            transpose=transpose,
            first_row=first_row,
            decimal=decimal,
            seed=seed,
            allow_pickle=allow_pickle,
            force=force,
            progress=partial(progress, "importing"),
            note=notes.append,
        )
    summary = featurestore.inspect(store)
    print_summary(summary | {"provenance": {"sources": summary["provenance"]["sources"]}})
    terminal.print_notes(notes)
    terminal.print_next_step(output, all_classes)
