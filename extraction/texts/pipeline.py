"""Build a store from a text model and tables of texts."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.common.text import format_list, shorten_text
from openset_oracle.datasets.class_splits import is_class_split, select_class_split
from openset_oracle.extraction.model_names import get_recorded_model_name
from openset_oracle.extraction.options import EncodingOptions
from openset_oracle.extraction.texts.encoding import compute_text_probe, encode_texts, load_text_model
from openset_oracle.extraction.texts.splits import assign_text_splits
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.classes import MISSING_TEXTS, ClassSelection
from openset_oracle.featurestore.encoder_source import PROBE_KEY, TEXT_COLUMN_KEY
from openset_oracle.featurestore.importing.builder import ImportPlanBuilder
from openset_oracle.featurestore.importing.class_assignment import (
    ClassOptions,
    MissingLabelPolicy,
    fold_class_name,
    merge_label_names,
    plan_classes,
)
from openset_oracle.featurestore.importing.columns.unassigned_columns import check_group_columns
from openset_oracle.featurestore.importing.files import SourceFileCache
from openset_oracle.featurestore.importing.plan import ClassPlan, RowSource
from openset_oracle.featurestore.importing.split_assignment import (
    check_groups_present,
    concatenate_vectors,
    get_declared_splits,
)
from openset_oracle.featurestore.importing.text_rows import find_label_key, find_text_shards, read_texts
from openset_oracle.featurestore.linear_head import add_fitted_head
from openset_oracle.featurestore.names import normalize_name
from openset_oracle.featurestore.schema import SPLITS, TEXTS_ARRAY, Split, Store
from openset_oracle.featurestore.splitting import NO_SPLIT

_UNKNOWN_CLASS_NAMES = ("oos", "ood", "out_of_scope", "out_of_domain", "unknown", "-1")
_MAX_STORED_TEXT_LENGTH = 300


class TableOptions(NamedTuple):
    """The parameters of `extract` that say how a table of texts is read and split."""

    known: ClassSelection | None
    unknown_labels: ClassSelection | None
    labels: str | None
    unlabelled: MissingLabelPolicy | None
    split: str | None
    group: str | None
    seed: int


def extract_texts(
    model_name: str, tables: Sequence[Any], table_options: TableOptions, options: EncodingOptions
) -> Store:
    """Return the store of a text model.

    Args:
        model_name: OWNER/MODEL on Hugging Face, or a directory.
        tables: The `path[:column]` or data frame with the known classes, and then one for each unknown class.
        table_options: How they are read and split.
        options: How the texts are encoded.
    """
    reporter = options.reporter
    sources = _open_sources(tables, table_options, options.scratch_directory, reporter)
    texts = [text for source in sources for text in read_texts(source)]
    declared_splits = get_declared_splits(sources)
    classes = _plan_classes(sources, declared_splits, table_options, reporter)
    ids = concatenate_vectors(sources, "ids") if "ids" in sources[0].bindings else None
    if ids is not None and len(np.unique(ids)) < len(ids):
        ids = None  # Each file may be numbered from 0.
    groups = concatenate_vectors(sources, "groups")
    if groups is not None:
        check_groups_present(groups)
    elif table_options.group is None:
        check_group_columns(sources, classes.labels)
    is_known = np.isin(classes.labels, classes.known)
    row_splits, diagnostics = assign_text_splits(
        texts, classes.labels, is_known, declared_splits, groups, table_options.seed
    )
    for diagnostic in diagnostics:
        reporter.emit(diagnostic)
    if "train" in declared_splits:
        _check_train_rows(classes, row_splits)

    rows = np.flatnonzero(row_splits != NO_SPLIT)
    model = load_text_model(model_name, options.device)
    arrays, diagnostics = encode_texts(model, [texts[row] for row in rows], options)
    for diagnostic in diagnostics:
        reporter.emit(diagnostic)
    splits = {}
    for split in (split for split in SPLITS if split in row_splits):
        split_mask = row_splits[rows] == split
        split_rows = rows[split_mask]
        split_arrays = {name: array.select_rows(split_mask) for name, array in arrays.items()}
        if split == "test":  # Reports show only these.
            excerpts = [shorten_text(texts[row], _MAX_STORED_TEXT_LENGTH) for row in split_rows]
            split_arrays[TEXTS_ARRAY] = Array.from_values(np.array(excerpts, object), TEXTS_ARRAY)
        splits[split] = Split(
            classes.labels[split_rows],
            split_arrays,
            split_rows if ids is None else ids[split_rows],
            None if groups is None else groups[split_rows],
        )
    content = json.dumps([texts, classes.labels.tolist(), classes.names])
    reference = tables[0] if isinstance(tables[0], str) else "data frame"
    provenance = {
        "dataset": Path(reference.rpartition(":")[0] or reference).name,
        "fingerprint": hashlib.sha256(content.encode()).hexdigest(),
        "partition": {"seed": table_options.seed, "split": table_options.split or "inferred"},
        "pretrained": get_recorded_model_name(model_name),
        PROBE_KEY: compute_text_probe(model),
        TEXT_COLUMN_KEY: sources[0].shards[0].key,
        "generated_ids": ids is None,
    }
    store = Store(model_name, classes.names, splits, np.sort(classes.known), provenance=provenance)
    return add_fitted_head(store, reporter)


def _open_sources(
    tables: Sequence[Any], options: TableOptions, scratch_directory: Path, reporter: ProgressReporter
) -> tuple[RowSource, ...]:
    cache = SourceFileCache(scratch_directory=scratch_directory, has_texts=True)
    builder = ImportPlanBuilder(cache, shard_finder=find_text_shards)
    builder.add_source(tables[0], options.split)
    builder.add_unknowns(list(tables[1:]))
    shard = builder.sources[0].shards[0]
    label_key = options.labels or find_label_key(shard)
    if label_key is None and len(tables) == 1:
        raise InputError(
            f"{shard.file.name} has no column of labels. Add one, select one with --labels COLUMN, or "
            "name the classes after their files with --labels file. If all its texts are known, pass others "
            "with --unknown."
        )
    builder.bind_roles({"labels": label_key, "ids": None, "groups": options.group})
    if label_key:
        template = "The texts are from the column {text}, and the labels from {labels}."
        reporter.emit(Diagnostic("text-columns", template, text=shard.key, labels=label_key))
    return builder.sources


def _check_train_rows(classes: ClassPlan, row_splits: np.ndarray) -> None:
    """Raise an `InputError` for a known class that has test rows, but no train rows."""
    test_classes = np.intersect1d(classes.known, classes.labels[row_splits == "test"])
    if indices := np.setdiff1d(test_classes, classes.labels[row_splits == "train"]).tolist():
        raise InputError(
            f"{format_list(classes.names[index] for index in indices)} would be known, but has no train "
            "rows. Make it unknown with --known or --unknown-labels, or draw the splits with --split none."
        )


def _check_spellings(source_labels: Sequence[np.ndarray | None]) -> None:
    """Raise an `InputError` for two labels that differ only in case, spacing or a final period."""
    first_names: dict[str, str] = {}
    for labels in source_labels:
        names = set() if labels is None else set(map(str, np.unique(labels)))
        for name in sorted(names.difference(MISSING_TEXTS)):
            if (first_name := first_names.setdefault(fold_class_name(name), name)) != name:
                raise InputError(
                    f"the labels '{first_name}' and '{name}' differ only in case or spacing. Use one "
                    "spelling for each class."
                )


def _plan_classes(
    sources: Sequence[RowSource], splits: np.ndarray, options: TableOptions, reporter: ProgressReporter
) -> ClassPlan:
    """Determine the known classes, as `import` does from a list, and otherwise as for images."""
    class_names, labels = merge_label_names(sources)
    if class_names is None:
        _check_spellings(labels)

    def create_plan(known: ClassSelection | None, unknown_labels: ClassSelection | None) -> ClassPlan:
        class_options = ClassOptions(known, unknown_labels, options.unlabelled)
        return plan_classes(sources, labels, class_names, class_options, splits == "train")

    is_listed = options.known is not None and not is_class_split(options.known)
    if is_listed or options.unknown_labels is not None:
        return create_plan(options.known, options.unknown_labels)
    plan = create_plan(None, [])
    if not plan.labeled_known:
        return plan
    names = [plan.names[index] for index in plan.labeled_known]
    named_unknown = [name for name in names if {name, normalize_name(name)} & set(_UNKNOWN_CLASS_NAMES)]
    is_train = splits == "train" if "train" in splits else np.ones(len(splits), bool)
    trained_names = {plan.names[index] for index in np.unique(plan.labels[is_train]) if index >= 0}
    candidates = [name for name in names if name in trained_names and name not in named_unknown]
    has_unknowns = len(candidates) < len(names) or len(plan.names) > plan.labeled_class_count
    if options.known == "all" or (options.known is None and has_unknowns):
        known_names = candidates
    else:
        indices = select_class_split(options.known, sources[0].first_file.name, len(candidates))
        known_names = [candidates[index] for index in indices]
    unknown_names = [name for name in names if name not in known_names]
    if unknown_names:
        template = "The unknown classes are {names:list}. To choose them, pass --known or --unknown-labels."
        reporter.emit(Diagnostic("unknown-classes", template, names=unknown_names))
    # A name such as "3" would be parsed as a label, which may be that of another class.
    label_by_name = {plan.names[index]: label for label, index in plan.index_by_label.items() if index >= 0}
    return create_plan(None, [label_by_name[name] for name in unknown_names])
