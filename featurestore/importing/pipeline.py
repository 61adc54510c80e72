"""The public entry point of an import: plan, execute, write."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from openset_oracle.common.atomic_writes import check_output_path
from openset_oracle.common.errors import InputError
from openset_oracle.common.parameters import check_integer
from openset_oracle.common.progress import SILENT, NoteCallback, ProgressReporter
from openset_oracle.featurestore.classes import ClassSelection
from openset_oracle.featurestore.formats.base import DecimalSeparator, FirstRow
from openset_oracle.featurestore.importing.builder import ImportPlanBuilder
from openset_oracle.featurestore.importing.class_assignment import ClassOptions, MissingLabelPolicy
from openset_oracle.featurestore.importing.execution import execute_plan
from openset_oracle.featurestore.importing.files import SourceFileCache
from openset_oracle.featurestore.linear_head import add_sampled_head
from openset_oracle.featurestore.reader import open_store
from openset_oracle.featurestore.schema import LayerSelection, Store
from openset_oracle.featurestore.writer import write_store


def import_features(
    source: Any = None,
    output: str | os.PathLike[str] | None = None,
    *,
    train: Any = None,
    val: Any = None,
    test: Any = None,
    unknown: Any = None,
    val_unknown: Any = None,
    latents: str | None = None,
    labels: Any = None,
    logits: Any = None,
    layers: LayerSelection | None = None,
    ids: Any = None,
    group: Any = None,
    split: Any = None,
    head: Any = None,
    bias: Any = None,
    classes: Any = None,
    known: ClassSelection | None = None,
    unknown_labels: ClassSelection | None = None,
    unlabelled: MissingLabelPolicy | None = None,
    all_classes: bool = False,
    pretrained: bool = False,
    transpose: bool = False,
    first_row: FirstRow | None = None,
    decimal: DecimalSeparator | None = None,
    seed: int = 0,
    allow_pickle: bool = False,
    force: bool = False,
    progress: Callable[[float], None] | None = None,
    note: NoteCallback = SILENT.note,
) -> Store:
    """Make a store from existing features, as `oracle import` does.

    Wherever the command takes a path, this also takes a list of paths, an array, a tensor, a dictionary of
    arrays or a data frame. Where the command takes NAME=PATH, this takes a dictionary by name.

    Args:
        source: Rows whose splits are inferred or drawn. It excludes `train`, `val` and `test`.
        output: The path of the store to write. With None, the returned store reads from the sources.
        train: The rows that detectors are fitted on.
        val: The validation rows.
        test: The test rows.
        unknown: The rows of an unknown class, or a list or a dictionary with one entry for each class.
        val_unknown: Like `unknown`, for validation rows.
        latents: The key or the columns of the latents in every file.
        labels: The class of each row: a key in the files of the latents, other data, or "none".
        logits: The model's logits, specified like `labels`.
        layers: The keys of further layers in the files of the latents, or "all" for every other matrix.
        ids: The id of each row, specified like `labels`.
        group: The group of each row, specified like `labels`. A group stays in one split. "none" ignores
            a column such as patient_id.
        split: The split of each row of `source`, or "none" to draw the splits.
        head: The final linear layer: its weight, with its bias if that is in the same file or object, or a
            fitted scikit-learn linear classifier. Without a head or logits, one is fitted on the labelled
            train rows, unless this is "none".
        bias: The bias of the head, if it is stored separately.
        classes: The names of the labels 0, 1, 2 and so on.
        known: The known labels, in the order of the logits. The default is the labels of the train rows.
        unknown_labels: The labels of the unknown rows, as an alternative to `known`.
        unlabelled: "drop" or "unknown", for rows whose label is missing. With None they are an error.
        all_classes: Whether the encoder was trained on every class, as for an oracle representation.
        pretrained: Whether the encoder was trained on none of the rows, even those named train. It allows
            drawn splits to put such rows in val and test.
        transpose: Whether latents and logits have a column for each sample.
        first_row: "header" or "data", for a text table whose numeric first row could be either.
        decimal: "period" or "comma", for a text table whose numbers, such as 1,027, could have either.
        seed: Seeds the splits, if they are drawn.
        allow_pickle: Whether to load pickles, which can execute arbitrary code.
        force: Whether to replace an existing `output`.
        progress: Called with the fraction of the store that has been written.
        note: Called with the message of each diagnostic.

    Raises:
        InputError: A file or a parameter is invalid.
    """
    output_path = None if output is None else Path(output).expanduser()
    if output_path:
        check_output_path(output_path, force)
    seed = check_integer("the seed", seed)

    cache = SourceFileCache(allow_pickle, output_path.parent if output_path else None, first_row, decimal)
    builder = ImportPlanBuilder(cache, latents, transpose)
    _add_main_rows(builder, source, {"train": train, "val": val, "test": test}, split)
    if val_unknown is not None:
        builder.add_unknowns(val_unknown, "val")
    if unknown is not None:
        builder.add_unknowns(unknown)
    builder.bind_roles(
        {"labels": labels, "logits": logits, "ids": ids, "groups": group} | builder.find_layers(layers)
    )
    class_options = ClassOptions(known, unknown_labels, unlabelled)
    plan = builder.build_plan(
        class_options,
        head=head,
        bias=bias,
        classes=classes,
        all_classes=all_classes,
        pretrained=pretrained,
        seed=seed,
    )

    store = execute_plan(plan)
    reporter = ProgressReporter(note=note)
    for diagnostic in plan.diagnostics:
        reporter.emit(diagnostic)
    if output_path:
        check_output_path(output_path, force, plan.input_paths)
    if head is None and not store.logit_count and not all_classes:
        store = add_sampled_head(store, reporter)
    if output_path is None:
        return store
    write_store(store, output_path, force=force, progress=progress)
    return open_store(output_path)


def _add_main_rows(
    builder: ImportPlanBuilder, source: Any, splits: Mapping[str, Any], split_reference: Any
) -> None:
    """Add either `source` or the references in `splits`, which are mutually exclusive."""
    references = {split: reference for split, reference in splits.items() if reference is not None}
    if not references:
        if source is None:
            raise InputError("there are no known rows. Pass a file, or --train and --test.")
        builder.add_source(source, split_reference)
        return
    option = f"--{next(iter(references))}"
    if source is not None:
        raise InputError(
            f"rows are passed both with {option} and as positional arguments. Quote a pattern such as "
            "'*.npy', so that the shell does not expand it."
        )
    if split_reference is not None:
        raise InputError(f"--split applies to positional sources, and cannot be combined with {option}.")
    for split, reference in references.items():
        builder.add_split(reference, split)
