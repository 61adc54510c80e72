"""Assign the rows of all row sources to splits."""

from collections.abc import Sequence

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.arrays import format_row
from openset_oracle.featurestore.classes import MISSING_TEXTS
from openset_oracle.featurestore.importing.bindings import bind_role
from openset_oracle.featurestore.importing.files import SourceFileCache
from openset_oracle.featurestore.importing.plan import DROPPED_LABEL, ClassPlan, RowSource, SplitPlan
from openset_oracle.featurestore.importing.train_prefix import count_train_prefix
from openset_oracle.featurestore.importing.values import make_read_only
from openset_oracle.featurestore.names import SPLIT_ALIASES, infer_split, infer_splits
from openset_oracle.featurestore.schema import SPLITS
from openset_oracle.featurestore.splitting import NO_SPLIT, SPLIT_DTYPE, draw_splits
from openset_oracle.featurestore.text_vectors import concatenate_values, is_text, to_text


def get_declared_splits(sources: Sequence[RowSource]) -> np.ndarray:
    """Return the split that the input declares for each row of `sources`, or `NO_SPLIT`."""
    row_splits = []
    for source in sources:
        column = source.get_values("split")
        if column is None:
            row_splits.append(np.full(source.row_count, source.split or NO_SPLIT))
        else:
            row_splits.append(_parse_split_column(column, source.first_file.name))
    return np.concatenate(row_splits)


def find_trained_ids(
    sources: Sequence[RowSource], ids: np.ndarray, classes: ClassPlan, cache: SourceFileCache
) -> tuple[np.ndarray | None, list[Diagnostic]]:
    """Return the ids of the encoder's train rows that get drawn splits, if any, and the diagnostics.

    Args:
        sources: The row sources.
        ids: The id of each of their rows.
        classes: The class of each of their rows, and the known classes.
        cache: Opens the files.
    """
    is_trained = np.concatenate([_find_redrawn_train_rows(source, cache) for source in sources])
    template = (
        "The splits were drawn over {row_count:count:row} named train, so scoring will reject the "
        "store as a leak. If the encoder was not trained on them, import with --pretrained."
    )
    if not is_trained.any() and not sources[0].split and "split" not in sources[0].bindings:
        is_trained[: count_train_prefix(sources, classes)] = True
        template = (
            "The first {row_count:count:row} have no unknown class and are separated far better than the "
            "rest, like an encoder's train rows, so scoring will reject the store as a leak. Pass the "
            "original splits with --train and --test. If the encoder was not trained on them, import with "
            "--pretrained."
        )
    if not is_trained.any():
        return None, []
    diagnostic = Diagnostic("trained-rows-drawn", template, row_count=int(is_trained.sum()))
    return make_read_only(ids[is_trained]), [diagnostic]


def _find_redrawn_train_rows(source: RowSource, cache: SourceFileCache) -> np.ndarray:
    """Return a mask of the rows that an unused split column, key, file or directory names as train."""
    if source.is_unknown or source.split or "split" in source.bindings:
        return np.zeros(source.row_count, bool)
    try:
        binding = bind_role(source, "split", None, cache, transpose=False)
    except InputError:
        binding = None  # --split none also disables a split column that is invalid.
    if binding and binding.values is not None:
        unique_values, inverse = np.unique(to_text(binding.values), return_inverse=True)
        return np.array([infer_split(value) == "train" for value in unique_values])[inverse]
    shard_splits = []
    for shard in source.shards:
        split, path = shard.split, shard.file.path
        if path and not split:
            split = infer_split(shard.file.stem) or SPLIT_ALIASES.get(path.absolute().parent.name.casefold())
        shard_splits.append(split == "train")
    return np.repeat(shard_splits, [shard.row_count for shard in source.shards])


def concatenate_vectors(sources: Sequence[RowSource], role: str) -> np.ndarray | None:
    """Concatenate the `role` vectors of `sources`, if any. A source without one gets unique row values."""
    if not any(role in source.bindings for source in sources):
        return None
    vectors = []
    for source in sources:
        values = source.get_values(role)
        if values is None:
            row_numbers = np.arange(source.row_count).astype(f"U{len(str(source.row_count))}")
            values = np.strings.add(f"{source.name}/{source.split or ''}#", row_numbers)
        vectors.append(values)
    return make_read_only(concatenate_values(vectors))


def check_groups_present(groups: np.ndarray) -> None:
    """Raise an `InputError` if any of `groups` is a missing value."""
    if is_text(groups.dtype) and (lacks_group := np.isin(groups, list(MISSING_TEXTS))).any():
        raise InputError(f"{format_row(lacks_group.argmax())} has no group. Add one.")


def assign_splits(
    sources: Sequence[RowSource],
    declared_splits: np.ndarray,
    classes: ClassPlan,
    ids: np.ndarray | None,
    groups: np.ndarray | None,
    seed: int,
) -> tuple[np.ndarray, list[Diagnostic]]:
    """Return the split of each row, which is `NO_SPLIT` for a dropped row, and the diagnostics.

    Args:
        sources: The row sources.
        declared_splits: The result of `get_declared_splits`.
        classes: The class of each row, and the known classes.
        ids: The user's id of each row, if any.
        groups: The group of each row, if any.
        seed: Seeds the splits, which are drawn unless the input declares some.
    """
    if groups is not None:
        check_groups_present(groups)
    diagnostics = []
    is_known, is_kept = np.isin(classes.labels, classes.known), classes.labels != DROPPED_LABEL
    if unlabeled_count := int((~is_kept).sum()):
        template = "Dropped {row_count:count:row} with no label."
        diagnostics.append(Diagnostic("unlabeled-rows-dropped", template, row_count=unlabeled_count))

    is_main_row = np.concatenate([np.full(source.row_count, not source.is_unknown) for source in sources])
    if (declared_splits[is_main_row] == NO_SPLIT).all():
        if ids is not None and groups is None:
            _check_unique_ids(ids)
        is_drawn = is_kept & (declared_splits == NO_SPLIT)
        drawn_groups = None if groups is None else groups[is_drawn]
        row_splits = declared_splits.astype(SPLIT_DTYPE)
        row_splits[is_drawn] = draw_splits(classes.labels[is_drawn], is_known[is_drawn], drawn_groups, seed)
        diagnostics += diagnose_drawn_splits(row_splits[is_drawn], seed)
    else:
        row_splits = np.where(declared_splits == NO_SPLIT, "test", declared_splits)
        if unknown_train_count := int((is_kept & ~is_known & (row_splits == "train")).sum()):
            template = (
                "No detector is fitted on the {row_count:count:train row} of unknown classes. If the encoder "
                "was trained on those rows, their classes are not unknown to it."
            )
            diagnostics.append(Diagnostic("unknown-train-rows", template, row_count=unknown_train_count))

    row_splits = np.where(is_kept, row_splits, NO_SPLIT)
    _check_known_evaluation_rows(row_splits, is_known, is_main_row)
    if is_known[row_splits == "test"].all():
        template = "No test row is unknown, so the store cannot be scored yet. See --unknown and --known."
        diagnostics.append(Diagnostic("no-unknown-test-rows", template))
    return row_splits, diagnostics


def plan_splits(
    sources: Sequence[RowSource], row_splits: np.ndarray
) -> tuple[dict[str, SplitPlan], list[Diagnostic]]:
    """Return the content of each non-empty split of `row_splits`, and the diagnostics for omitted arrays."""
    source_starts = np.cumsum([0, *(source.row_count for source in sources[:-1])])
    row_masks = {split: make_read_only(row_splits == split) for split in SPLITS}
    row_masks = {split: mask for split, mask in row_masks.items() if mask.any()}
    source_masks = {split: np.logical_or.reduceat(mask, source_starts) for split, mask in row_masks.items()}

    if np.sum(list(source_masks.values()), axis=0).max() > 1:
        # A source spans several splits. All splits select from one concatenation, which is read only once.
        roles, diagnostics = _find_common_array_roles(sources, "all")
        all_indexes = tuple(range(len(sources)))
        return {split: SplitPlan(mask, all_indexes, roles) for split, mask in row_masks.items()}, diagnostics

    # Each split is concatenated separately, and may have logits that another split lacks.
    splits, diagnostics = {}, []
    for split, mask in row_masks.items():
        indexes = tuple(np.flatnonzero(source_masks[split]).tolist())
        roles, omissions = _find_common_array_roles([sources[index] for index in indexes], f"the {split}")
        splits[split] = SplitPlan(mask, indexes, roles)
        diagnostics += omissions
    return splits, diagnostics


def _parse_split_column(column: np.ndarray, file_name: str) -> np.ndarray:
    unique_values, inverse = np.unique(to_text(column), return_inverse=True)
    splits = infer_splits(unique_values.tolist())
    if None in splits:
        invalid_index = splits.index(None)
        raise InputError(
            f"{file_name} has '{unique_values[invalid_index]}' as the split of "
            f"{format_row(np.argmax(inverse == invalid_index))}. Use {format_list(SPLITS)}, or draw the "
            "splits with --split none."
        )
    return np.array(splits)[inverse]


def _check_unique_ids(ids: np.ndarray) -> None:
    if len(np.unique(ids)) < len(ids):
        raise InputError(
            "some rows share an id, and drawn splits would separate them. Pass the ids to --group to keep "
            "those rows together, or pass --ids none."
        )


def diagnose_drawn_splits(drawn_splits: np.ndarray, seed: int) -> list[Diagnostic]:
    """Return the diagnostics of `drawn_splits`, the result of `draw_splits` with `seed`."""
    template = (
        "Drew the splits with seed {seed}: known rows 60/20/20, unknown rows half val and half test. "
        "If the encoder was trained on these rows, the scores will be optimistic."
    )
    diagnostics = [Diagnostic("splits-drawn", template, seed=seed)]
    if dropped_count := int((drawn_splits == NO_SPLIT).sum()):
        template = "Dropped {row_count:count:unknown row} of groups that were assigned to train."
        diagnostics.append(Diagnostic("unknown-rows-dropped", template, row_count=dropped_count))
    return diagnostics


def _check_known_evaluation_rows(
    row_splits: np.ndarray, is_known: np.ndarray, is_main_row: np.ndarray
) -> None:
    """Require known test rows or, in a store without a test split, known val rows."""
    is_test = row_splits == "test"
    is_evaluated = is_test if is_test.any() else row_splits == "val"
    if (is_known & is_evaluated).any():
        return
    if (is_main_row & is_test).any():
        hint = "Check that all splits use the same labels."
    else:
        hint = "Pass --test, or draw the splits with --split none."
    raise InputError(f"there are no test rows of the known classes. {hint}")


def _find_common_array_roles(
    sources: Sequence[RowSource], scope: str
) -> tuple[tuple[str, ...], list[Diagnostic]]:
    """Return the streamed roles that all `sources` have, and a diagnostic for each role that some lack."""
    common_roles, diagnostics = [], []
    for role in dict.fromkeys(role for source in sources for role in source.array_roles):
        if file_names := [source.first_file.name for source in sources if role not in source.array_roles]:
            template = "Omitted the {role} of {scope} rows, because there are none for {files:list}."
            diagnostics.append(
                Diagnostic("array-omitted", template, role=role, scope=scope, files=file_names)
            )
        else:
            common_roles.append(role)
    return tuple(common_roles), diagnostics
