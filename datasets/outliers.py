"""The auxiliary outliers of a run, and the classes that they exclude from its unknowns."""

import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.common.text import format_list
from openset_oracle.datasets.images import ArrayDataset, convert_channels
from openset_oracle.featurestore.classes import ClassSelection, format_class_list, resolve_classes


def normalize_class_name(name: str) -> str:
    """Return a key that is equal for the usual spellings of the class `name`."""
    return re.sub(r"[\s_/-]+", "", name).casefold()


class OutlierPool(NamedTuple):
    """The candidate outliers, at the size and in the channels of the run's data set.

    Args:
        images: The outlier source.
        rows: The usable rows of each selected class of the source.
        overlaps: Pairs of a source class and the same class in the run's data set.
        is_explicit: Whether the user listed the classes.
    """

    images: ArrayDataset
    rows: dict[int, np.ndarray]
    overlaps: list[tuple[int, int]]
    is_explicit: bool

    @property
    def overlapping_classes(self) -> list[int]:
        """The classes of the run's data set that the pool has too."""
        return sorted({dataset_class for _, dataset_class in self.overlaps})


@dataclass(frozen=True, eq=False)
class OutlierSet:
    """The outliers that one run trains on.

    Args:
        images: The outlier source.
        classes: The sorted source classes that have rows.
        rows: The sorted source rows.
        sample_count: The value of --outlier-samples.
        has_all_classes: Whether no class of the source was deselected.
        excluded_classes: The classes of the run's data set that get no val or test rows.
    """

    images: ArrayDataset
    classes: np.ndarray
    rows: np.ndarray
    sample_count: int | None
    has_all_classes: bool
    excluded_classes: np.ndarray

    @property
    def targets(self) -> np.ndarray:
        """For each row, its index into `classes`."""
        return np.searchsorted(self.classes, self.images.labels[self.rows])

    @property
    def names(self) -> list[str]:
        """The names of `classes`."""
        return [self.images.classes[label] for label in self.classes]

    @property
    def argument_text(self) -> str:
        """The --outliers argument that selects these classes, without parent directories."""
        suffix = "" if self.has_all_classes else f":{format_class_list(self.names)}"
        return self.images.argument_text + suffix

    def compute_checksum(self) -> int:
        """Return a checksum of the images and their targets."""
        return zlib.crc32(self.images.digests[self.rows].tobytes() + self.targets.astype("<i8").tobytes())

    def build_provenance(self, dataset: ArrayDataset) -> dict[str, Any]:
        """Return the provenance entries of a run on `dataset`."""
        return {
            "outliers": self.argument_text,
            "outlier_samples": self.sample_count,
            "outlier_classes": self.names,
            "outlier_images": len(self.rows),
            "left_out": [dataset.classes[label] for label in self.excluded_classes],
        }


def make_outlier_pool(
    source: ArrayDataset, selection: ClassSelection | None, dataset: ArrayDataset, reporter: ProgressReporter
) -> OutlierPool:
    """Find the usable rows of an outlier source, and its overlap with the run's data set.

    Two classes are the same if they have the same name, or mostly the same images.

    Args:
        source: The outlier source.
        selection: Its classes to use, if not all.
        dataset: The run's data set.
        reporter: Receives diagnostics.
    """
    labels = (
        np.arange(len(source.classes)) if selection is None else resolve_classes(selection, source.classes)
    )
    if source.pixels.shape[3] != dataset.pixels.shape[3]:
        source = replace(source, pixels=convert_channels(source.pixels, dataset.pixels.shape[3]))
    class_by_name = {normalize_class_name(name): label for label, name in enumerate(dataset.classes)}
    class_by_digest = dict(zip(dataset.digests.tolist(), dataset.labels.tolist(), strict=True))
    rows, overlaps, duplicate_count = {}, [], 0
    for label in sorted(labels.tolist()):
        is_train = (source.labels == label) & (source.origins == "train")
        class_rows = np.flatnonzero(is_train if is_train.any() else source.labels == label)
        # For each row, the class that the same image has in the data set, or -1.
        matches = np.array(
            [class_by_digest.get(digest, -1) for digest in source.digests[class_rows].tolist()]
        )
        same_classes = set(np.flatnonzero(2 * np.bincount(matches[matches >= 0]) > len(class_rows)).tolist())
        if (name := normalize_class_name(source.classes[label])) in class_by_name:
            same_classes.add(class_by_name[name])
        overlaps += [(label, dataset_class) for dataset_class in same_classes]
        is_usable = np.isin(matches, [-1, *same_classes])
        if not is_usable.any():
            raise InputError(
                f"all of {source.classes[label]} are images of {dataset.name}, of several classes. "
                "Give each class a directory of its own."
            )
        rows[label] = class_rows[is_usable]
        duplicate_count += int((~is_usable).sum())
    if duplicate_count:
        template = "Excluded {image_count:count:outlier} with a duplicate in {dataset}."
        reporter.emit(
            Diagnostic(
                "outlier-duplicates-dropped", template, image_count=duplicate_count, dataset=dataset.name
            )
        )
    return OutlierPool(source, rows, overlaps, is_explicit=selection is not None)


def find_usable_classes(pool: OutlierPool, known_classes: np.ndarray) -> list[int]:
    """Return the classes of `pool` that are none of the data set's `known_classes`."""
    conflicts = sorted({label for label, dataset_class in pool.overlaps if dataset_class in known_classes})
    if conflicts and (pool.is_explicit or len(conflicts) == len(pool.rows)):
        names = format_list(pool.images.classes[label] for label in conflicts)
        raise InputError(f"a class cannot be both known and an outlier: {names}. Change --outliers.")
    return [label for label in pool.rows if label not in conflicts]


def _sample_rows(pool: OutlierPool, classes: list[int], count: int | None, seed: int) -> np.ndarray:
    """Sample round-robin. Each class has its own seed, so runs with a class in common share its images."""
    ranks, rows = [], []
    for label in classes:
        generator = np.random.default_rng(
            [seed, zlib.crc32(pool.images.classes[label].encode(errors="replace"))]
        )
        rows.append(generator.permutation(pool.rows[label]))
        ranks.append(np.arange(len(rows[-1])) + generator.random())
    return np.sort(np.concatenate(rows)[np.concatenate(ranks).argsort()[:count]])


def select_outliers(
    pool: OutlierPool,
    dataset: ArrayDataset,
    known_classes: np.ndarray,
    exposed_names: Collection[str] | None,
    sample_count: int | None,
    seed: int,
    reporter: ProgressReporter,
) -> OutlierSet:
    """Select the outliers of one run.

    Args:
        pool: The candidates.
        dataset: The run's data set.
        known_classes: Its known classes, which are never outliers.
        exposed_names: The classes of `pool` to train on, if not all. The excluded classes are the same.
        sample_count: How many images to train on, if not all.
        seed: Seeds the sample.
        reporter: Receives diagnostics.
    """
    source_names, usable_classes = pool.images.classes, find_usable_classes(pool, known_classes)
    if known_names := [source_names[label] for label in pool.rows if label not in usable_classes]:
        template = "Excluded from the outliers, because they are known: {classes:list}."
        reporter.emit(Diagnostic("known-outliers-dropped", template, classes=known_names))
    excluded_classes = np.setdiff1d(np.array(pool.overlapping_classes, int), known_classes)
    if excluded_names := [dataset.classes[label] for label in excluded_classes]:
        if len(excluded_classes) + len(known_classes) == len(dataset.classes):
            example = f"{pool.images.argument_text}:{format_class_list([source_names[usable_classes[0]]])}"
            raise InputError(
                f"every unknown class is an outlier class too ({format_list(excluded_names)}), so none is "
                f"left to test. Select a subset, as in --outliers {example}"
            )
        template = (
            "Excluded from the val and test unknowns, because they are outlier classes: {classes:list}."
        )
        reporter.emit(Diagnostic("outlier-classes-excluded", template, classes=excluded_names))
    exposed_classes = [
        label for label in usable_classes if exposed_names is None or source_names[label] in exposed_names
    ]
    rows = _sample_rows(pool, exposed_classes, sample_count, seed)
    if sample_count and len(rows) < sample_count:
        template = "--outlier-samples is {sample_count:,}, but the source has {image_count:count:outlier}."
        reporter.emit(
            Diagnostic("too-few-outliers", template, image_count=len(rows), sample_count=sample_count)
        )
    return OutlierSet(
        images=pool.images,
        classes=np.unique(pool.images.labels[rows]),
        rows=rows,
        sample_count=sample_count,
        has_all_classes=not pool.is_explicit and len(exposed_classes) == len(usable_classes),
        excluded_classes=excluded_classes,
    )
