"""The immutable description of an import: every decision, made before any matrix is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.importing.files import Selection, SourceFile
from openset_oracle.featurestore.names import infer_split

DROPPED_LABEL = -1


class Shard(NamedTuple):
    """The latents in one file, or in one split of a file."""

    selection: Selection
    matrix: Array  # The selected array, as (rows, columns).
    latents: Array  # `matrix` without the columns that have another role.
    is_inferred: bool  # Whether its columns were inferred or matched by a pattern, and not listed.

    @property
    def file(self) -> SourceFile:
        return self.selection.file

    @property
    def key(self) -> str:
        return self.selection.key

    @property
    def split(self) -> str | None:
        """The split that the key names."""
        return infer_split(self.key)

    @property
    def row_count(self) -> int:
        return self.matrix.shape[0]

    @property
    def column_names(self) -> list[str] | None:
        """The names of the latent columns, unless they have none or are numbered by position."""
        names = list(self.latents.columns or [])
        max_position = self.matrix.shape[1] + len(self.file.keys)
        return None if all(name.isdecimal() and int(name) <= max_position for name in names) else names


class RoleBinding(NamedTuple):
    """The data of one role, such as the labels, for the rows of one `RowSource`."""

    selections: tuple[Selection, ...]  # One for each file. Empty if the values are derived from paths.
    row_indexes: np.ndarray | None  # The row of `selections` for each latent row. None is the identity.
    origin: str  # As the store's provenance records it.
    values: np.ndarray | None = None  # For labels, ids, groups and splits: normalized and already joined.
    array: Array | None = None  # For logits, layers, errors and scores: unread and not yet joined.


@dataclass(frozen=True, eq=False)
class RowSource:
    """Rows that were passed together: a split, an unknown class, or rows with no common split."""

    name: str
    shards: tuple[Shard, ...]
    split: str | None
    is_unknown: bool = False
    bindings: Mapping[str, RoleBinding] = field(default_factory=lambda: MappingProxyType({}))
    label_names: tuple[Selection, ...] = ()  # The class names that the files of the labels declare.

    @property
    def row_count(self) -> int:
        return sum(shard.row_count for shard in self.shards)

    @property
    def first_file(self) -> SourceFile:
        return self.shards[0].file

    @property
    def array_roles(self) -> list[str]:
        """The roles whose data is streamed."""
        return [*(role for role, binding in self.bindings.items() if binding.array is not None), "latents"]

    @property
    def bound_columns(self) -> set[str]:
        """The columns of the first file that have a role other than latents."""
        selections = [selection for binding in self.bindings.values() for selection in binding.selections]
        arrays = [selection.array for selection in selections if selection.file is self.first_file]
        return {column for array in arrays for column in array.columns or []}

    def get_values(self, role: str) -> np.ndarray | None:
        """Return the vector that is bound to `role`, if any."""
        return self.bindings[role].values if role in self.bindings else None

    def add_binding(self, role: str, binding: RoleBinding) -> "RowSource":
        """Return a copy in which `role` has `binding`."""
        return replace(self, bindings=MappingProxyType({**self.bindings, role: binding}))


class HeadPlan(NamedTuple):
    weight: Selection
    bias: Selection | None
    is_transposed: bool  # Whether the weight has shape (width, classes).
    labels: Selection | None = None  # The label of each row of the weight, if the file has them.


class ClassPlan(NamedTuple):
    """The classes of the store. All integers index `names`."""

    names: tuple[str, ...]
    labels: np.ndarray  # For the concatenated rows of all sources. `DROPPED_LABEL` marks a dropped row.
    known: tuple[int, ...]  # In the order of the logits.
    labeled_known: tuple[int, ...]  # `known` without the class of the known rows that have no labels.
    labeled_class_count: int  # The number of classes that come from labels or from declared names.
    index_by_label: Mapping[int | str, int]  # For each label of the input, and each name.


class SplitPlan(NamedTuple):
    """The content of one split of the store."""

    row_mask: np.ndarray  # Over the concatenated rows of all sources.
    source_indexes: tuple[int, ...]  # The sources whose arrays are concatenated to produce those rows.
    array_roles: tuple[str, ...]  # The streamed roles that all of those sources have.


class ImportPlan(NamedTuple):
    """The input of `execute_plan`. `ids` and `groups` cover the concatenated rows of all sources."""

    sources: tuple[RowSource, ...]
    classes: ClassPlan
    splits: Mapping[str, SplitPlan]
    ids: np.ndarray | None
    has_generated_ids: bool  # Whether `ids` are row numbers, because the input has no ids.
    groups: np.ndarray | None
    trained_ids: np.ndarray | None  # Of the rows that the input names as train, if the splits were drawn.
    head: HeadPlan | None
    one_vs_rest: bool
    all_classes: bool
    seed: int
    input_paths: tuple[Path, ...]
    diagnostics: tuple[Diagnostic, ...]
