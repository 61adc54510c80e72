"""Select the known classes: by a list, a published split, or a seeded draw."""

import re
import tomllib
from importlib.resources import files

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.datasets.images import ImageDataset
from openset_oracle.featurestore.classes import ClassSelection, resolve_classes

_SPLIT_PATTERN = re.compile(r"(neal|arpl|random)(?::(.*))?")


def is_class_split(selection: ClassSelection) -> bool:
    """Return whether `selection` is "all" or a numbered split, such as random:0, and so lists no class."""
    match = _SPLIT_PATTERN.fullmatch(selection) if isinstance(selection, str) else None
    return isinstance(selection, str) and (selection == "all" or bool(match and match[2]))


def select_known_classes(selection: ClassSelection | None, dataset: ImageDataset) -> np.ndarray:
    """Return the sorted indices of the classes of `dataset` that `selection`, the value of --known, names."""
    class_count = len(dataset.classes)
    if selection is None:
        train_classes = np.unique(dataset.labels[dataset.origins == "train"])
        if len(train_classes) < class_count:
            return train_classes
    elif isinstance(selection, str) and selection == "all" and selection not in dataset.classes:
        return np.unique(dataset.labels[dataset.origins == "train"])
    elif (
        not isinstance(selection, str)
        or selection in dataset.classes
        or not _SPLIT_PATTERN.fullmatch(selection)
    ):
        return np.sort(resolve_classes(selection, dataset.classes))
    return select_class_split(selection, dataset.name, class_count, dataset.is_built_in)


def select_class_split(
    selection: ClassSelection | None, dataset_name: str, class_count: int, is_built_in: bool = False
) -> np.ndarray:
    """Return the sorted indices of the known classes in a split.

    Args:
        selection: The split, such as "random:0", or None for the default.
        dataset_name: The data set.
        class_count: The number of its classes.
        is_built_in: Whether it is a built-in one, which may have published splits of its own.
    """
    if selection is None:
        if class_count < 3:
            class_phrase = "two classes" if class_count == 2 else "one class"
            raise InputError(f"{dataset_name} has {class_phrase}. Select the known classes with --known.")
        selection = "neal:0" if class_count == 10 else "random:0"
    family, _, index_text = str(selection).partition(":")
    if not index_text.isdecimal():
        raise InputError(f"a split of {family} is selected by a number, such as {family}:0.")
    index = int(index_text)
    if family == "random":
        # The oracle paper's fractions: 6 of 10, and 80 of 100.
        known_count = max(2, round(class_count * (0.8 if class_count >= 100 else 0.6)))
        return np.sort(np.random.default_rng(index).permutation(class_count)[:known_count])
    text = files("openset_oracle.data").joinpath("class_splits.toml").read_text("utf-8")
    splits_by_dataset = tomllib.loads(text)[family]
    splits = splits_by_dataset.get("any") or (is_built_in and splits_by_dataset.get(dataset_name))
    if not splits or class_count != 10:
        supported = "data sets of ten classes" if "any" in splits_by_dataset else ", ".join(splits_by_dataset)
        raise InputError(f"the {family} splits are for {supported}. List the classes, or use random:{index}.")
    if index >= len(splits):
        raise InputError(
            f"there is no split {family}:{index}. Its index must be from 0 to {len(splits) - 1}."
        )
    return np.array(sorted(map(int, splits[index])))
