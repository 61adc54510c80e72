"""Index the classes of all row sources, and determine which are known."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_count, format_list
from openset_oracle.featurestore.arrays import format_row
from openset_oracle.featurestore.classes import (
    MISSING_TEXTS,
    ClassSelection,
    Label,
    index_classes,
    parse_class_list,
)
from openset_oracle.featurestore.importing.plan import DROPPED_LABEL, ClassPlan, RowSource
from openset_oracle.featurestore.importing.values import INTEGER_PATTERN, MISSING_VALUE, make_read_only
from openset_oracle.featurestore.text_vectors import is_text

MissingLabelPolicy = Literal["drop", "unknown"]
MAX_CLASS_COUNT = 100_000
DEFAULT_KNOWN_CLASS = "known"  # The class of the known rows of a source without labels.
_MISSING_LABEL_CLASS = "unlabelled"


class ClassOptions(NamedTuple):
    """The values of --known, --unknown-labels and --unlabelled."""

    known: ClassSelection | None = None
    unknown_labels: ClassSelection | None = None
    missing_label_policy: MissingLabelPolicy | None = None


def merge_label_names(sources: Sequence[RowSource]) -> tuple[np.ndarray | None, list[np.ndarray | None]]:
    """Return the union of the class names that `sources` declare, and each source's labels.

    If the sources declare different names, integer labels are converted to indexes into the union.
    """
    labels = [source.get_values("labels") for source in sources]
    train_first = sorted(enumerate(sources), key=lambda entry: entry[1].name != "train")
    declared_names = {
        index: source.label_names[0].array.read_vector()
        for index, source in train_first
        if source.label_names
    }
    name_lists = [names.tolist() for names in declared_names.values()]
    if all(names == name_lists[0] for names in name_lists):
        return next(iter(declared_names.values()), None), labels
    merged_names = list(dict.fromkeys(name for names in name_lists for name in names))
    for index, names in declared_names.items():
        vector = labels[index]
        if vector is not None and not is_text(vector.dtype):
            index_classes(np.unique(vector).tolist(), names)  # Raises for a label that has no name.
            merged_indexes = np.array([merged_names.index(name) for name in names.tolist()])
            labels[index] = np.where(vector < 0, vector, merged_indexes[vector.clip(0)])
    return np.array(merged_names), labels


def plan_classes(
    sources: Sequence[RowSource],
    source_labels: Sequence[np.ndarray | None],
    class_names: np.ndarray | None,
    options: ClassOptions,
    train_mask: np.ndarray,
) -> ClassPlan:
    """Assign a class to every row, and determine the known classes.

    Args:
        sources: The row sources.
        source_labels: The labels of each source, or None for a source without labels.
        class_names: The declared class names, if any.
        options: The user's options.
        train_mask: Marks the rows that the input assigns to the train split.
    """
    known, unknown_labels, policy = options
    if policy not in (None, "drop", "unknown"):
        raise InputError(f"--unlabelled must be drop or unknown, not '{policy}'.")
    if known is not None and unknown_labels is not None:
        raise InputError("--known and --unknown-labels are mutually exclusive. Pass only one of them.")
    listed_labels = _expand_selection(unknown_labels if known is None else known)
    declared_labels = {*listed_labels, *([] if class_names is None else class_names.tolist())}
    factorized = [
        _factorize_labels(source, labels, policy, declared_labels)
        for source, labels in zip(sources, source_labels, strict=True)
    ]
    all_labels = {label for unique_labels, _ in factorized for label in unique_labels}
    has_missing_label_class = MISSING_VALUE in all_labels and policy == "unknown"
    all_labels.discard(MISSING_VALUE)
    # The model may have classes that these rows lack. Only an integer can safely be assumed to be one.
    if known is not None and all_labels and all(isinstance(label, int) for label in all_labels):
        all_labels |= {label for label in listed_labels if isinstance(label, int)}

    classes, index_by_label = index_classes(all_labels, class_names)
    listed_classes = _find_class_indexes(listed_labels, classes, index_by_label)
    labeled_class_count = len(classes)
    index_by_label[MISSING_VALUE] = (
        _append_class(classes, _MISSING_LABEL_CLASS) if has_missing_label_class else DROPPED_LABEL
    )
    encoded_labels = [
        np.array([index_by_label[label] for label in unique_labels] or [DROPPED_LABEL])[inverse]
        for unique_labels, inverse in factorized
    ]
    labels = np.concatenate(encoded_labels)
    is_labeled = (labels >= 0) & (labels < labeled_class_count)
    if known is not None:
        labeled_known = listed_classes
    elif unknown_labels is not None:
        labeled_known = np.setdiff1d(labels[is_labeled], listed_classes).tolist()
    else:
        has_unknown_rows = has_missing_label_class or any(source.is_unknown for source in sources)
        labeled_known = _infer_known_classes(
            classes, labels[is_labeled], labels[train_mask & is_labeled], has_unknown_rows
        )

    _check_distinct_spellings(
        classes[:labeled_class_count], labeled_known, 0 if class_names is None else len(class_names)
    )
    all_known = _label_unlabeled_sources(sources, encoded_labels, classes, labeled_known)
    if not all_known:
        raise InputError("no known class remains. Check --unknown-labels.")
    return ClassPlan(
        names=tuple(classes),
        labels=make_read_only(np.concatenate(encoded_labels)),
        known=tuple(all_known),
        labeled_known=tuple(labeled_known),
        labeled_class_count=labeled_class_count,
        index_by_label={name: index for index, name in enumerate(classes)} | index_by_label,
    )


def order_logit_columns(source: RowSource, classes: ClassPlan) -> RowSource:
    """Return `source` with logit columns such as "logit_cat" in the order of the known `classes`."""
    binding = source.bindings.get("logits")
    if binding is None or binding.array is None or not binding.array.columns:
        return source
    known_names = [classes.names[index] for index in classes.labeled_known]
    column_classes = [re.sub(r"(?i)^logits?[\W_]*", "", column) for column in binding.array.columns]
    if any(map(INTEGER_PATTERN.fullmatch, known_names)) or sorted(column_classes) != sorted(known_names):
        return source
    logits = binding.array.select_columns([column_classes.index(name) for name in known_names])
    return source.add_binding("logits", binding._replace(array=logits))


def diagnose_labels(sources: Sequence[RowSource], classes: ClassPlan) -> list[Diagnostic]:
    """Return the diagnostics for labels of `sources` that are absent, or that `classes` may misinterpret."""
    diagnostics = []
    unlabeled_sources = [source for source in sources if "labels" not in source.bindings]
    if len(unlabeled_sources) == len(sources):
        template = "There are no labels, so the known rows form one class. See --labels."
        diagnostics.append(Diagnostic("no-labels", template))
    elif source_names := [source.name for source in unlabeled_sources if not source.is_unknown]:
        template = "The {sources:list} rows have no labels, so all are treated as known. See --labels."
        diagnostics.append(Diagnostic("source-without-labels", template, sources=source_names))

    if empty_classes := [classes.names[index] for index in np.setdiff1d(classes.known, classes.labels)]:
        template = "No row has the known class {classes:list}. Labels are numbered from 0."
        diagnostics.append(Diagnostic("empty-known-class", template, classes=empty_classes))
    return diagnostics


def parse_label(text: str) -> Label:
    """Return `text` as an integer if it is one."""
    return int(text) if INTEGER_PATTERN.fullmatch(text) else text


def _expand_selection(selection: ClassSelection | None) -> list[Label]:
    """Return the distinct labels in `selection`, in order, with ranges such as "0..9" expanded."""
    if selection is None:
        return []
    labels: list[Label] = []
    for item in parse_class_list(selection):
        if bounds := re.fullmatch(r"(\d{1,6})\.\.(\d{1,6})", item):
            labels.extend(range(int(bounds[1]), int(bounds[2]) + 1))
        else:
            labels.append(parse_label(item))
    return list(dict.fromkeys(labels))


def _factorize_labels(
    source: RowSource,
    labels: np.ndarray | None,
    policy: MissingLabelPolicy | None,
    declared_labels: set[Label],
) -> tuple[list[Label], np.ndarray]:
    """Return the distinct labels, and each row's index into them.

    A label such as "NA" becomes `MISSING_VALUE`, unless it is among `declared_labels`.
    """
    if labels is None:
        return [], np.zeros(source.row_count, int)
    unique_values, inverse = np.unique(labels, return_inverse=True)
    if len(unique_values) > MAX_CLASS_COUNT:
        raise InputError(
            f"there are {len(unique_values):,} distinct labels, and the limit is {MAX_CLASS_COUNT:,}. "
            "Check that --labels does not select ids."
        )
    unique_labels = [
        parse_label(value) if isinstance(value, str) else value for value in unique_values.tolist()
    ]
    missing_labels: set[Label] = set(MISSING_TEXTS)
    if any(selection.key.endswith("/classes") for selection in source.label_names):
        missing_labels.add(-1)  # In a column with its own class names, as Hugging Face writes it.
    missing_labels = (missing_labels - declared_labels) | {MISSING_VALUE}
    is_missing = np.array([label in missing_labels for label in unique_labels])
    if is_missing.any() and not policy:
        missing_rows = np.flatnonzero(is_missing[inverse])
        text = labels[missing_rows[0]]
        alternative = f" If '{text}' is a class, list it in --known or --unknown-labels." if text else ""
        raise InputError(
            f"{source.first_file.name} has no label for {format_count(len(missing_rows), 'row')}, the first "
            f"being {format_row(missing_rows[0])}. Add the labels, or pass --unlabelled drop or "
            f"--unlabelled unknown.{alternative}"
        )
    return [MISSING_VALUE if label in missing_labels else label for label in unique_labels], inverse


def _append_class(classes: list[str], name: str) -> int:
    if name in classes:
        raise InputError(
            f"two classes would be named '{name}'. Rename the unknown class with --unknown NAME=FILE."
        )
    classes.append(name)
    return len(classes) - 1


def _find_class_indexes(
    labels: Iterable[Label], classes: list[str], index_by_label: dict[Label, int]
) -> list[int]:
    """Return the distinct class indexes of `labels`, each of which is a label or a class name."""
    indexes = []
    for label in labels:
        if label in index_by_label:
            indexes.append(index_by_label[label])
        elif str(label) in classes:
            indexes.append(classes.index(str(label)))
        elif classes:
            raise InputError(f"no row has the label '{label}'. The labels are: {format_list(classes, 12)}.")
        else:
            raise InputError(f"no row has the label '{label}', because there are no labels. Pass --labels.")
    return list(dict.fromkeys(indexes))


def _infer_known_classes(
    classes: list[str], labels: np.ndarray, train_labels: np.ndarray, has_unknown_rows: bool
) -> list[int]:
    """Return the classes of `train_labels` or else, if unknown rows are passed separately, of `labels`."""
    known = np.unique(train_labels if len(train_labels) else labels)
    known_names = [classes[index] for index in known]
    if len(known) and ("-1" in known_names or not (len(train_labels) or has_unknown_rows)):
        raise InputError(
            f"cannot determine which rows are unknown. The labels are: {format_list(known_names, 12)}. "
            "Pass --known or --unknown-labels."
        )
    return known.tolist()


def fold_class_name(name: str) -> str:
    """Return `name` without the differences of case, spacing and a final period."""
    if len(name) == 1 or not any(map(str.isalpha, name)):
        return name  # The letters "a" and "A" are two classes.
    return re.sub(r"[\s_]|\b-\b|\.$", "", unicodedata.normalize("NFKC", name).casefold())


def _check_distinct_spellings(classes: Sequence[str], known: Sequence[int], declared_count: int) -> None:
    """Reject a known and an unknown class whose names differ only in case, spacing or a final period.

    The first `declared_count` of `classes` are declared names, and so are distinct on purpose.
    """
    known_index_by_name = {fold_class_name(classes[index]): index for index in known if index < len(classes)}
    for index in sorted(set(range(len(classes))).difference(known)):
        known_index = known_index_by_name.get(fold_class_name(classes[index]))
        if known_index is not None and max(index, known_index) >= declared_count:
            raise InputError(
                f"'{classes[index]}' would be unknown, although '{classes[known_index]}' is known. Use one "
                "spelling for each class or, if they are two classes, list both in --classes."
            )


def _label_unlabeled_sources(
    sources: Sequence[RowSource], encoded_labels: list[np.ndarray], classes: list[str], known: list[int]
) -> list[int]:
    """Give each source without labels a class, updating `encoded_labels` and `classes` in place.

    Each unknown source is a class. The other rows join the only known class or, unless there is exactly one,
    form a new known class. Returns all known classes.
    """
    index_by_name = {DEFAULT_KNOWN_CLASS: known[0]} if len(known) == 1 else {}
    all_known = list(known)
    for source, labels in zip(sources, encoded_labels, strict=True):
        if "labels" in source.bindings:
            continue
        name = source.name if source.is_unknown else DEFAULT_KNOWN_CLASS
        if name not in index_by_name:
            index_by_name[name] = _append_class(classes, name)
            if not source.is_unknown:
                all_known.append(index_by_name[name])
        labels[:] = index_by_name[name]
    return all_known
