"""Detect label and id columns among inferred latent columns, while the latents are streamed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.importing.files import make_positional_column_names
from openset_oracle.featurestore.importing.plan import Shard
from openset_oracle.featurestore.names import split_words

_EDGE_COLUMN_COUNT = 3  # In a matrix without column names, labels and ids are expected at either edge.
_SAMPLE_ROW_COUNT = 1000
_MAX_CATEGORY_CODE = 20
_MAX_LISTED_NAMES = 20
_LABEL_WORDS = {"label", "labels", "class", "target", "category", "cluster", "fold", "outcome"}


def guard_latents(shards: Sequence[Shard], has_labels: bool) -> list[Array]:
    """Return the latents of `shards`. Reading the last of them raises if a column resembles labels or ids.

    The shards are checked together, because a label may be constant within each file. `has_labels` is whether
    the labels were found elsewhere.
    """
    arrays = [shard.latents for shard in shards]
    if not any(map(_may_contain_labels, shards)):
        return arrays
    # Counts and pixels are integers too. They are features if their column names have a common stem.
    columns = arrays[0].columns
    may_be_counts = not columns or (shards[0].key != "*" and not columns[0].isdecimal())
    if may_be_counts and all(array.dtype.kind != "f" for array in arrays):
        return arrays
    monitor = _IntegerColumnMonitor(arrays, shards[0], may_be_counts, has_labels)
    return [replace(array, source=partial(monitor.iter_blocks, index)) for index, array in enumerate(arrays)]


def _may_contain_labels(shard: Shard) -> bool:
    """Return whether the columns of `shard` were inferred, in a table or in the only array of a file."""
    is_only_array = len(shard.file.arrays) == 1 and shard.matrix.shape[1] > 2
    return shard.is_inferred and (bool(shard.matrix.columns) or is_only_array)


class _IntegerColumnMonitor:
    """Records the range of each integer column of each array. The range of any other column is NaN."""

    def __init__(
        self, arrays: Sequence[Array], first_shard: Shard, may_be_counts: bool, has_labels: bool
    ) -> None:
        self._arrays = arrays
        self._first_shard = first_shard
        self._has_labels = has_labels
        self._sample = np.empty((0, 0))
        self._may_be_counts = may_be_counts
        self._width = arrays[0].shape[1]
        self._minima: dict[int, np.ndarray] = {}
        self._maxima: dict[int, np.ndarray] = {}

    def iter_blocks(self, array_index: int) -> Iterator[np.ndarray]:
        integer_columns = np.arange(self._width)
        minima, maxima = np.full(self._width, np.inf), np.full(self._width, -np.inf)
        for block in self._arrays[array_index].iter_blocks():
            if array_index == 0 and not len(self._sample):
                self._sample = block[:_SAMPLE_ROW_COUNT].copy()
            if len(block) and len(integer_columns):
                values = block[:, integer_columns].astype(np.float64)
                minima[integer_columns] = np.minimum(minima[integer_columns], values.min(axis=0))
                maxima[integer_columns] = np.maximum(maxima[integer_columns], values.max(axis=0))
                has_fraction = (values != np.rint(values)).any(axis=0)
                minima[integer_columns[has_fraction]] = maxima[integer_columns[has_fraction]] = np.nan
                integer_columns = integer_columns[~has_fraction]
            yield block
        self._minima[array_index], self._maxima[array_index] = minima, maxima
        if len(self._maxima) == len(self._arrays):
            self._check_columns()

    def _check_columns(self) -> None:
        minima = np.min(list(self._minima.values()), axis=0)
        maxima = np.max(list(self._maxima.values()), axis=0)
        varying_columns = np.flatnonzero(minima < maxima)  # Integer and not constant.
        if not len(varying_columns) or (self._may_be_counts and not np.isnan(minima).any()):
            return
        first_array, key = self._arrays[0], self._first_shard.key
        edge_distances = np.minimum(varying_columns, self._width - 1 - varying_columns)
        if not first_array.columns and edge_distances.max() >= _EDGE_COLUMN_COUNT:
            return
        names = list(first_array.columns or make_positional_column_names(first_array))
        is_pattern = key != "*" and "*" in key
        flagged_indexes = [
            index
            for index in varying_columns.tolist()
            if is_pattern
            or not self._first_shard.column_names
            or not self._is_measurement(index, names[index], minima[index], maxima[index])
        ]
        if not flagged_indexes:
            return
        other_indexes = sorted(set(range(self._width)).difference(flagged_indexes))
        hint = f"--latents '{self._format_columns(names, range(self._width))}' to include it"
        if other_indexes:
            hint = f"--latents '{self._format_columns(names, other_indexes)}' to omit it, or {hint}"
        flagged_names = [names[index] for index in flagged_indexes]
        raise InputError(
            f"{first_array.name} has only integers in column {format_list(flagged_names, 4)}, "
            f"like labels or ids. Pass the column to --labels, --ids or --group, or pass {hint}."
        )

    def _is_measurement(self, index: int, name: str, minimum: float, maximum: float) -> bool:
        """Return whether the named integer column at `index` resembles neither ids nor category codes."""
        values = self._sample[:, index].astype(np.float64)
        steps = np.diff(values)
        starts_like_codes = minimum in (-1, 0, 1)
        # A series is one vector, unless it numbers all of a table's columns.
        if self._first_shard.key != "*":
            may_be_labels = starts_like_codes and not self._has_labels and index in (0, self._width - 1)
            return not (may_be_labels or (steps > 0).all())
        return not (
            (steps >= 0).all()
            or len(np.unique(values)) == len(values)
            or (starts_like_codes and (maximum <= _MAX_CATEGORY_CODE or not self._has_labels))
            or _LABEL_WORDS.intersection(split_words(name))
        )

    def _format_columns(self, names: Sequence[str], indexes: Sequence[int]) -> str:
        """Return a value of --latents that selects exactly the columns at `indexes`."""
        if self._first_shard.key == "*":
            if len(indexes) == len(names):
                return "*"
            if len(indexes) <= _MAX_LISTED_NAMES:
                return ",".join(names[index] for index in indexes)
        runs = np.split(np.array(indexes), np.flatnonzero(np.diff(indexes) > 1) + 1)
        return ",".join(
            f"{names[run[0]]}..{names[run[-1]]}" if len(run) > 1 else names[run[0]] for run in runs
        )
