"""Build an `ImportPlan` from the user's references and options."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.classes import parse_class_list
from openset_oracle.featurestore.dumps import is_one_vs_rest
from openset_oracle.featurestore.importing.bindings import bind_role, find_label_names, is_disabled
from openset_oracle.featurestore.importing.class_assignment import (
    DEFAULT_KNOWN_CLASS,
    ClassOptions,
    diagnose_labels,
    merge_label_names,
    order_logit_columns,
    plan_classes,
)
from openset_oracle.featurestore.importing.columns.unassigned_columns import (
    check_feature_columns,
    check_group_columns,
)
from openset_oracle.featurestore.importing.files import Selection, SourceFile, SourceFileCache, is_bare_key
from openset_oracle.featurestore.importing.model_arrays import find_list, plan_head
from openset_oracle.featurestore.importing.plan import ClassPlan, ImportPlan, RowSource, Shard
from openset_oracle.featurestore.importing.roles import ROLES
from openset_oracle.featurestore.importing.shards import (
    find_shards,
    infer_splits_from_paths,
    infer_unknown_class_name,
    select_latent_columns,
)
from openset_oracle.featurestore.importing.split_assignment import (
    assign_splits,
    concatenate_vectors,
    find_trained_ids,
    get_declared_splits,
    plan_splits,
)
from openset_oracle.featurestore.importing.values import make_read_only, normalize_vectors
from openset_oracle.featurestore.names import (
    UNNAMED_COLUMN,
    infer_role,
    infer_split,
    make_natural_sort_key,
    normalize_name,
)
from openset_oracle.featurestore.schema import (
    ALL_LAYERS,
    ERROR_ARRAY_NAMES,
    LAYER_PREFIX,
    SPLITS,
    LayerSelection,
)

_RESERVED_NAMES = (*SPLITS, DEFAULT_KNOWN_CLASS)
_DEFAULT_CLASS_OPTIONS = ClassOptions()


class NamedReference(NamedTuple):
    """The rows of one unknown class. An empty name is inferred from the reference."""

    name: str
    reference: Any


class ImportPlanBuilder:
    """Call the `add_` methods for all rows, then `bind_roles`, then `build_plan`.

    Args:
        cache: Opens the referenced files.
        latents_key: The key of the latents in every file whose reference has none.
        transpose: Whether latents and logits have a column for each sample.
        shard_finder: Replaces `find_shards`, for rows that are not latents.
    """

    def __init__(
        self,
        cache: SourceFileCache,
        latents_key: str | None = None,
        transpose: bool = False,
        shard_finder: Callable[..., list[Shard]] = find_shards,
    ) -> None:
        self._shard_finder = shard_finder
        self._cache = cache
        self._latents_key = latents_key
        self._transpose = transpose
        self._sources: list[RowSource] = []
        self._disabled_roles: set[str] = set()
        self._used_keys: defaultdict[SourceFile, set[str]] = defaultdict(set)

    @property
    def sources(self) -> tuple[RowSource, ...]:
        return tuple(self._sources)

    def add_split(self, reference: Any, split: str, name: str | None = None) -> None:
        """Add the rows of `reference` to `split`. Messages call an in-memory object `name`."""
        shards = self._find_shards(reference, name or f"the {split} input", split)
        self._sources.append(RowSource(split, shards, split))

    def add_source(self, reference: Any, split_reference: Any = None) -> None:
        """Add rows whose splits are in their keys, in a column or in their paths, or else are drawn.

        Args:
            reference: The rows.
            split_reference: The split column, "none" to draw the splits, or None to infer them.
        """
        shards = self._find_shards(reference, "the source", None)
        source = RowSource("source", shards, None)
        shard_splits = [shard.split for shard in shards]
        if split_reference is not None or not any(shard_splits):
            source = self._bind_role(source, "split", split_reference)
            if is_disabled(split_reference) or "split" in source.bindings:
                shard_splits = []
            else:
                shard_splits = infer_splits_from_paths([shard.file for shard in shards])
        if not any(shard_splits):
            self._sources.append(source)
            return
        if None in shard_splits:
            raise InputError(
                f"the name of {shards[shard_splits.index(None)].file.name} contains no split, unlike the "
                "other names. Use --train, --val, --test and --unknown."
            )
        for split in SPLITS:
            split_shards = [shard for shard, name in zip(shards, shard_splits, strict=True) if name == split]
            if split_shards:
                self._sources.append(RowSource(split, tuple(split_shards), split))

    def add_unknowns(self, references: Any, split: str | None = None) -> None:
        """Add one unknown class for each reference.

        Args:
            references: One reference, a list of references or `NamedReference`s, or a mapping by class name.
            split: The split of the rows. With None they are test rows, or are drawn if all splits are.
        """
        named_references = _to_named_references(references)
        class_names: set[str] = set()
        for name, reference in named_references:
            shards = self._find_shards(reference, name or "unknown", None)
            if len({shard.key for shard in shards if shard.split}) > 1:
                keys = format_list(shard.key for shard in shards)
                raise InputError(
                    f"{shards[0].file.name} has several splits: {keys}. Select the unknown rows with "
                    "FILE:KEY."
                )
            is_file_shared = bool(
                self._used_keys[shards[0].file] - {shards[0].key, shards[0].selection.parent_key}
            )
            default_name = f"unknown-{len(class_names) + 1}" if len(named_references) > 1 else "unknown"
            class_name = str(
                name or infer_unknown_class_name(reference, shards, is_file_shared) or default_name
            )
            if class_name in class_names or class_name in _RESERVED_NAMES:
                raise InputError(
                    f"the name '{class_name}' of an unknown class is reserved or already in use. Rename the "
                    "class with --unknown NAME=FILE."
                )
            class_names.add(class_name)
            self._sources.append(RowSource(class_name, shards, split, is_unknown=True))

    def find_layers(self, selection: LayerSelection | None) -> dict[str, str]:
        """Return the key of each layer in `selection` by its role. "all" is every matrix that has no role."""
        names = [] if selection is None else parse_class_list(selection)
        if selection == ALL_LAYERS:
            shard = self._sources[0].shards[0]
            keys = [
                key
                for key, array in shard.file.arrays.items()
                if len(array.shape) == 2 and array.shape[0] == shard.row_count and array.dtype.kind == "f"
                if key != shard.key and not array.columns and infer_split(key) in (None, shard.split)
                if infer_role(key) in (None, "latents")
            ]
            if not keys:
                raise InputError(
                    f"{shard.file.name} has no further matrix with a row for each row. Omit --layers."
                )
            names = [key.rpartition("/")[2] for key in sorted(keys, key=make_natural_sort_key)]
            names = [normalize_name(name) if infer_split(name) else name for name in names]
        return {LAYER_PREFIX + name.replace("/", "."): f":{name}" for name in names}

    def bind_roles(self, references: Mapping[str, Any]) -> None:
        """Bind the roles in `references` and `ERROR_ARRAY_NAMES`, and then select the latent columns.

        Args:
            references: For each role, one reference for all sources, or a mapping from source names to
                references in which "" is the default. A reference of None searches the source's own files.
        """
        _check_distinct_shards(self._sources)
        roles = {**references, **dict.fromkeys(ERROR_ARRAY_NAMES)}
        # The ids come first, because they are the key of the other roles' files.
        for role, reference in sorted(roles.items(), key=lambda entry: entry[0] != "ids"):
            source_references = _distribute_reference(self._sources, role, reference)
            self._sources = [
                self._bind_role(source, role, source_reference)
                for source, source_reference in zip(self._sources, source_references, strict=True)
            ]
            self._normalize_values(role)
            if any(map(is_disabled, source_references)):
                self._disabled_roles.add(role)
        self._sources = list(select_latent_columns(self._sources))

    def build_plan(
        self,
        class_options: ClassOptions = _DEFAULT_CLASS_OPTIONS,
        *,
        head: Any = None,
        bias: Any = None,
        classes: Any = None,
        all_classes: bool = False,
        pretrained: bool = False,
        seed: int = 0,
    ) -> ImportPlan:
        """Determine the head, the classes and the splits. The keywords are those of `import_features`."""
        sources = self.sources
        width = sources[0].shards[0].latents.shape[1]
        head_plan = plan_head(head, bias, width, sources[0].first_file, self._cache)
        if head_plan:
            self._mark_used([head_plan.weight, head_plan.bias, head_plan.labels])
        one_vs_rest = is_one_vs_rest(self._read_list("logit_kind"))

        declared_splits = get_declared_splits(sources)
        class_plan = self._plan_classes(classes, class_options, declared_splits == "train")
        ids, groups = concatenate_vectors(sources, "ids"), concatenate_vectors(sources, "groups")
        check_feature_columns(sources[0])
        if groups is None and "groups" not in self._disabled_roles:
            check_group_columns(sources, class_plan.labels)
        row_splits, diagnostics = assign_splits(sources, declared_splits, class_plan, ids, groups, seed)
        splits, omission_diagnostics = plan_splits(sources, row_splits)
        diagnostics += omission_diagnostics
        has_generated_ids = ids is None and any(
            source.split is None and not source.is_unknown for source in sources
        )
        if has_generated_ids:
            ids = make_read_only(np.arange(len(row_splits)))  # They map the store's rows back to the input.
        trained_ids = None
        if not pretrained and ids is not None:
            trained_ids, trained_diagnostics = find_trained_ids(sources, ids, class_plan, self._cache)
            diagnostics += trained_diagnostics

        if unused_keys := self._find_unused_keys():
            diagnostics.append(Diagnostic("unused-keys", "Not used: {keys:list:12}.", keys=unused_keys))
        diagnostics += diagnose_labels(sources, class_plan)
        return ImportPlan(
            sources=tuple(order_logit_columns(source, class_plan) for source in sources),
            classes=class_plan,
            splits=MappingProxyType(splits),
            ids=ids,
            has_generated_ids=has_generated_ids,
            groups=groups,
            trained_ids=trained_ids,
            head=head_plan,
            one_vs_rest=one_vs_rest,
            all_classes=all_classes,
            seed=seed,
            input_paths=tuple(self._cache.paths),
            diagnostics=tuple(diagnostics),
        )

    def _find_shards(self, reference: Any, name: str, split: str | None) -> tuple[Shard, ...]:
        """Return the non-empty shards of `reference`."""
        if isinstance(reference, list) and all(isinstance(item, str) for item in reference):
            reference = [Path(item) for item in reference]  # Latents are never strings, so these are paths.
        shards = [
            shard
            for file, key in self._cache.resolve_reference(reference, name)
            for shard in self._shard_finder(file, key or self._latents_key, split, self._transpose)
        ]
        self._mark_used(shard.selection for shard in shards)
        if not any(shard.row_count for shard in shards):
            raise InputError(f"{shards[0].matrix.name} has no rows.")
        return tuple(shard for shard in shards if shard.row_count)

    def _bind_role(self, source: RowSource, role: str, reference: Any) -> RowSource:
        binding = bind_role(source, role, reference, self._cache, self._transpose)
        if binding is None:
            return source
        if role == "labels":
            source = replace(source, label_names=find_label_names(binding))
        self._mark_used([*binding.selections, *source.label_names])
        return source.add_binding(role, binding)

    def _normalize_values(self, role: str) -> None:
        vectors = {
            index: values
            for index, source in enumerate(self._sources)
            if (values := source.get_values(role)) is not None
        }
        for index, values in zip(vectors, normalize_vectors(list(vectors.values())), strict=True):
            binding = self._sources[index].bindings[role]._replace(values=make_read_only(values))
            self._sources[index] = self._sources[index].add_binding(role, binding)

    def _read_list(self, role: str, reference: Any = None) -> np.ndarray | None:
        selection = find_list(role, reference, self._sources[0].first_file, self._cache)
        self._mark_used([selection])
        return None if selection is None else selection.array.read_vector()

    def _plan_classes(self, classes: Any, options: ClassOptions, train_mask: np.ndarray) -> ClassPlan:
        if classes is None:
            class_names, labels = merge_label_names(self._sources)
        else:
            class_names, labels = None, [source.get_values("labels") for source in self._sources]
        if class_names is None:
            class_names = self._read_list("classes", classes)
        if options.known is None and options.unknown_labels is None:
            declared_known = self._read_list("known")
            if declared_known is not None:
                options = options._replace(known=declared_known.tolist())
        return plan_classes(self._sources, labels, class_names, options, train_mask)

    def _mark_used(self, selections: Iterable[Selection | None]) -> None:
        for selection in filter(None, selections):
            self._used_keys[selection.file] |= {selection.key, selection.parent_key or selection.key}

    def _find_unused_keys(self) -> tuple[str, ...]:
        """Return the keys in the latents' files that were not selected, in whole or in part."""
        bound_columns = {column for source in self._sources for column in source.bound_columns}
        unused_keys = []
        for shard in (shard for source in self._sources for shard in source.shards):
            file = shard.file
            used_columns = bound_columns.union(shard.matrix.columns or [])
            for key in file.keys:
                columns = file.arrays[key].columns if key in file.arrays else None
                # "*" is a table's view of all its numeric columns, each of which also has its own key.
                if key != "*" and key not in self._used_keys[file] and used_columns.isdisjoint(columns or []):
                    unused_keys.append(key)
        return tuple(key for key in dict.fromkeys(unused_keys) if key != UNNAMED_COLUMN)


def _to_named_references(references: Any) -> list[NamedReference]:
    if isinstance(references, Mapping):
        return [NamedReference(name, reference) for name, reference in references.items()]
    items = references if isinstance(references, list | tuple) else [references]
    return [item if isinstance(item, NamedReference) else NamedReference("", item) for item in items]


def _check_distinct_shards(sources: Sequence[RowSource]) -> None:
    seen_arrays = set()
    for shard in (shard for source in sources for shard in source.shards):
        if (shard.file, shard.key) in seen_arrays:
            raise InputError(f"{shard.matrix.name} is passed twice. Each row must belong to one split.")
        seen_arrays.add((shard.file, shard.key))


def _distribute_reference(sources: Sequence[RowSource], role: str, reference: Any) -> list[Any]:
    """Return the reference for `role` that applies to each of `sources`."""
    option, source_names = ROLES[role.partition("/")[0]].option, [source.name for source in sources]
    references = reference if isinstance(reference, Mapping) else {"": reference}
    for name in references:
        if name not in ("", *source_names):
            raise InputError(f"{option} names '{name}', which is not one of: {format_list(source_names)}.")
    default = references.get("")
    is_external = default is not None and not is_bare_key(default)
    default_users = [source for source in sources if not source.is_unknown and source.name not in references]
    if is_external and len(default_users) > 1:
        raise InputError(
            f"{option} must name the rows that each file belongs to, as in {option} "
            f"{default_users[0].name}=FILE."
        )
    source_references: list[Any] = []
    for source in sources:
        if source.is_unknown and role == "labels":
            if source.name in references:
                raise InputError(f"{source.name} is one unknown class, so {option} does not apply to it.")
            source_references.append("none")
        else:
            source_default = None if source.is_unknown and is_external else default
            source_references.append(references.get(source.name, source_default))
    return source_references
