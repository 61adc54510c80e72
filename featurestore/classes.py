"""Convert class names and labels to class indexes."""

import csv
import io
import os
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.text_vectors import is_text

Label = int | str
ClassSelection = str | int | Collection[str | int]
# What R, pandas, spreadsheets and databases write for a missing value.
MISSING_TEXTS = frozenset(
    (
        "",
        "NA",
        "N/A",
        "n/a",
        "#N/A",
        "#NA",
        "<NA>",
        "nan",
        "NaN",
        "NAN",
        "-nan",
        "NULL",
        "null",
        "None",
        "\\N",
    )
)


def parse_class_list(selection: ClassSelection) -> list[str]:
    """Return the items of `selection`. A string is parsed as CSV, so a name with a comma can be quoted."""
    if not isinstance(selection, str):
        items = selection if isinstance(selection, Iterable) else [selection]
        return [str(item) for item in items]
    rows = csv.reader(unicodedata.normalize("NFC", selection).splitlines(), skipinitialspace=True)
    return [cell.strip() for row in rows for cell in row if cell.strip()]


def format_class_list(names: Iterable[str]) -> str:
    """Return the string that `parse_class_list` parses as `names`."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="").writerow(names)
    return buffer.getvalue()


def parse_dataset_reference(text: str, base_directory: Path = Path()) -> tuple[str, str | None]:
    """Split `SOURCE[:A,B,...]` into the source and the class list, which is None if it is absent.

    Args:
        text: The reference. A source that is an existing directory may contain colons.
        base_directory: The directory against which a relative source is resolved.
    """
    colon_indexes = [index for index, character in enumerate(text) if character == ":"]
    for end in [len(text), *reversed(colon_indexes)]:
        # Unlike their pathlib equivalents, these two functions never raise.
        if os.path.isdir(base_directory / os.path.expanduser(text[:end])):  # noqa: PTH111, PTH112
            break
    return text[:end], text[end + 1 :] if end < len(text) else None


def resolve_classes(selection: ClassSelection, classes: Sequence[str]) -> np.ndarray:
    """Return the indexes of the selected classes, in the order of `selection` and without duplicates.

    Args:
        selection: Class names or indexes, as a collection or a comma-separated string.
        classes: All class names. If one is an integer, indexes are rejected, because "1" is ambiguous.
    """
    accepts_indexes = not any(name.removeprefix("-").isdecimal() for name in classes)
    indexes = []
    for item in parse_class_list(selection):
        if classes.count(item) > 1:
            raise InputError(f"several classes are named '{item}'. Select the class by its index.")
        if item in classes:
            indexes.append(classes.index(item))
        elif accepts_indexes and item.isdecimal() and int(item) < len(classes):
            indexes.append(int(item))
        else:
            hint = f", or their indexes from 0 to {len(classes) - 1}" if accepts_indexes else ""
            raise InputError(f"there is no class '{item}'. Choose from {format_list(classes, 10)}{hint}.")
    if not indexes:
        raise InputError("the list of classes is empty. Specify at least one class.")
    return np.array(list(dict.fromkeys(indexes)))


def index_classes(
    labels: Iterable[Label], class_names: np.ndarray | None
) -> tuple[list[str], dict[Label, int]]:
    """Return the names of all classes, and the class index of each label.

    Args:
        labels: The distinct labels.
        class_names: The declared classes. If they are strings, non-negative integer labels index them.
            Any other label that they omit, such as -1, is appended as a class of that name.
    """
    classes = [] if class_names is None else [str(name) for name in class_names]
    declared_count = len(classes)
    labels_are_indexes = class_names is not None and is_text(class_names.dtype)
    index_by_name = {name: index for index, name in enumerate(classes)}
    index_by_label: dict[Label, int] = {}
    for label in sorted(labels, key=lambda label: (isinstance(label, str), label)):
        if labels_are_indexes and isinstance(label, int) and label >= 0:
            if label >= declared_count:
                raise InputError(
                    f"label {label} is out of range: classes has only {declared_count} names. "
                    "Name every class, including the unknown classes, and number the labels from 0."
                )
            index_by_label[label] = label
            continue
        if str(label) not in index_by_name:
            index_by_name[str(label)] = len(classes)
            classes.append(str(label))
        index_by_label[label] = index_by_name[str(label)]
    return classes, index_by_label
