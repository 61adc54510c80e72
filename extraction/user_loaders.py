"""Validate a user's DataLoaders, and read their batches and class names."""

from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.names import infer_role

type Loader = Iterable[Any]

_INPUT_KEYS = ("image", "images", "img", "pixel_values", "data", "x")


def check_loader(name: str, loader: Loader) -> None:
    """Raise an `InputError` that names `name` if `loader` does not yield every row in batches."""
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise InputError(f"the {name} loader is a Dataset. Wrap it in a DataLoader.")
    batch_sampler = getattr(loader, "batch_sampler", None)
    if getattr(loader, "drop_last", False) or getattr(batch_sampler, "drop_last", False):
        raise InputError(f"the {name} loader would drop its last rows. Create it with drop_last=False.")


def count_batches(loader: Loader) -> int:
    """Return the number of batches of `loader`, or 0 if it is unknown."""
    if isinstance(loader, Sized):
        with suppress(TypeError):  # A DataLoader over a stream has `__len__`, but no length.
            return len(loader)
    return 0


def find_class_names(source: Any) -> list[str] | None:
    """Return the class name of each label of the loader or data set `source`, if it has them.

    An ImageFolder numbers the directories that it contains, so labels of different loaders can disagree.
    """
    if hasattr(source, "classes"):
        return None if getattr(source, "target_transform", None) else list(map(str, source.classes))
    if hasattr(source, "datasets"):
        first_names, *other_names = map(find_class_names, source.datasets)
        if any(names != first_names for names in other_names):
            raise InputError(
                "the data sets of a ConcatDataset number their classes differently. Pass the unknown ones "
                "separately, as unknown={'name': loader}."
            )
        return first_names
    if hasattr(source, "dataset"):  # A DataLoader or a Subset.
        return find_class_names(source.dataset)
    return None


def unpack_batch(name: str, batch: Any) -> list[Any]:
    """Return `[inputs]` or `[inputs, labels]` for a `batch` of the loader `name`."""
    if isinstance(batch, Mapping):
        keys = [key for key in batch if key in _INPUT_KEYS]
        if keys:
            keys += [key for key in batch if infer_role(str(key)) == "labels"]
        items = [batch[key] for key in keys]
    else:
        items = list(batch) if isinstance(batch, tuple | list) else [batch]
    if not 1 <= len(items) <= 2 or not isinstance(items[0], Tensor):
        raise InputError(
            f"the {name} loader must yield (inputs, labels) or inputs alone. Select those items, as in "
            "((x, y) for x, y, _ in loader)."
        )
    return items
