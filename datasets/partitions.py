"""Assign images to the train, val and test splits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.common.text import format_list
from openset_oracle.datasets.groups import NO_GROUPS, assign_by_group
from openset_oracle.datasets.images import ImageDataset
from openset_oracle.featurestore.schema import SPLITS

PARTITIONS = ("pooled", "official", "openood")
OPENOOD_VAL_FRACTION = 0.1
_UNUSED = ""


@dataclass(frozen=True)
class Partition:
    """The options --partition, --partition-seed and --balance."""

    kind: str = "pooled"
    seed: int = 0
    balance: bool = False

    def __post_init__(self) -> None:
        if self.kind not in PARTITIONS:
            raise InputError(f"there is no partition '{self.kind}'. Choose from {', '.join(PARTITIONS)}.")


def split_rows(
    dataset: ImageDataset,
    partition: Partition,
    known_classes: np.ndarray,
    trained_classes: np.ndarray,
    reporter: ProgressReporter,
    excluded_classes: Sequence[int] | np.ndarray = (),
) -> dict[str, np.ndarray]:
    """Return the sorted row indices of each split that has rows.

    Args:
        dataset: The images.
        partition: Determines the val and test rows.
        known_classes: They affect val and test only if `partition.balance` is set.
        trained_classes: The only classes in train.
        reporter: Receives diagnostics.
        excluded_classes: Classes that are in no split.
    """
    splits = assign_splits(dataset, partition)
    splits[np.isin(dataset.labels, excluded_classes)] = _UNUSED
    is_known = np.isin(dataset.labels, known_classes)
    if partition.balance:
        _balance_splits(splits, is_known, dataset.groups, partition.seed, reporter)
    splits[(splits == "train") & ~np.isin(dataset.labels, trained_classes)] = _UNUSED
    _drop_leaked_train_rows(splits, dataset.digests, reporter)
    if len(empty_classes := np.setdiff1d(trained_classes, dataset.labels[splits == "train"])):
        names = format_list(np.take(dataset.classes, empty_classes))
        hint = (
            "Omit --balance, which moved all of them to val and test."
            if partition.balance
            else "Add images, or change --known."
        )
        if dataset.groups is not None:
            hint += (
                " A group stays in one split, so a trained class requires at least 2 groups. If the images "
                f"are independent, pass --group {NO_GROUPS}."
            )
        raise InputError(f"there are no training images of {names}. {hint}")
    if not (is_known & (splits == "test")).any():
        raise InputError(
            f"{dataset.name} has no test images of the known classes. A class requires at least 3 images, "
            "and a test directory requires the class directories of train."
        )
    return {name: np.flatnonzero(splits == name) for name in SPLITS if (splits == name).any()}


def assign_splits(dataset: ImageDataset, partition: Partition) -> np.ndarray:
    """Return the split name of each image of `dataset` under `partition`, before any balancing."""
    splits = dataset.origins.astype("U5")
    if partition.kind == "pooled" and dataset.is_built_in:
        splits[:] = "train"
    missing_splits = [name for name in ("test", "val") if not (splits == name).any()]
    source_split = "test" if partition.kind == "openood" else "train"
    if partition.kind != "pooled":
        if "test" in missing_splits:
            raise InputError(f"{dataset.name} has no test images of its own. Use --partition pooled.")
        fraction = OPENOOD_VAL_FRACTION  # With official too: published figures use nearly all train images.
    else:
        fraction = 0.2 if len(missing_splits) == 2 else 0.25  # 60/20/20, or the same 3 to 1.
    is_source = splits == source_split
    splits[is_source] = assign_by_group(
        dataset.labels[is_source],
        dataset.get_groups(is_source),
        fraction,
        missing_splits,
        source_split,
        partition.seed,
    )
    return splits


def _drop_leaked_train_rows(splits: np.ndarray, digests: np.ndarray, reporter: ProgressReporter) -> None:
    """Remove from train, in place, the images that have a copy in val or test."""
    is_leaked = (splits == "train") & np.isin(digests, digests[(splits == "val") | (splits == "test")])
    if is_leaked.any():
        splits[is_leaked] = _UNUSED
        template = "Excluded {image_count:count:train image} with a duplicate in the val or test split."
        reporter.emit(Diagnostic("train-duplicates-dropped", template, image_count=int(is_leaked.sum())))


def _balance_splits(
    splits: np.ndarray, is_known: np.ndarray, groups: np.ndarray | None, seed: int, reporter: ProgressReporter
) -> None:
    """Move unknown train images to val and test, in place, until each has as many unknown rows as known.

    Only whole `groups` are moved, and none that has a known image.
    """
    group_indices = np.arange(len(splits)) if groups is None else np.unique(groups, return_inverse=True)[1]
    is_movable = (splits == "train") & ~np.isin(group_indices, group_indices[is_known])
    movable_groups = np.random.default_rng(seed).permutation(np.unique(group_indices[is_movable]))
    group_sizes = np.bincount(group_indices[is_movable], minlength=len(splits))[movable_groups]
    deficits = [max(0, int(np.where(is_known, 1, -1)[splits == name].sum())) for name in ("val", "test")]
    required_count, movable_count = sum(deficits), int(is_movable.sum())
    if not required_count:
        template = "--balance has no effect: val and test have at least as many unknown rows as known."
        reporter.emit(Diagnostic("balance-unneeded", template))
    elif required_count > movable_count:
        template = "--balance requires {required_count:,} more unknown images; got {movable_count:,}."
        reporter.emit(
            Diagnostic(
                "balance-incomplete", template, required_count=required_count, movable_count=movable_count
            )
        )
        deficits = [deficit * movable_count // required_count for deficit in deficits]
    offsets = group_sizes.cumsum() - group_sizes
    for name, row_count in [("test", sum(deficits)), ("val", deficits[0])]:
        splits[is_movable & np.isin(group_indices, movable_groups[offsets < row_count])] = name
