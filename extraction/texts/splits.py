"""Assign texts to splits, so that no text is in two of them."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.featurestore.arrays import format_row
from openset_oracle.featurestore.importing.split_assignment import diagnose_drawn_splits
from openset_oracle.featurestore.splitting import (
    NO_SPLIT,
    SPLIT_DTYPE,
    assign_stratified,
    assign_val_and_test,
    draw_splits,
)

# Of a text's copies, those of the first of these splits are kept. A published test set stays whole.
_SPLIT_PRECEDENCE = ("test", "val", "train", NO_SPLIT)
_VAL_FRACTION = 0.2
# Quotes, apostrophes, and the punctuation after a word. That of "1.5", "C#" or ":)" has a meaning.
_PUNCTUATION_PATTERN = re.compile(r"[\"'\u2018\u2019\u201c\u201d\u3001\u3002]|[.,;:!?]+(?!\S)")


def _fold_text(text: str) -> str:
    """Return `text` without the differences of case, spacing and punctuation."""
    folded_text = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(_PUNCTUATION_PATTERN.sub("", folded_text).split()) or folded_text


def _find_duplicates(
    texts: Sequence[str], labels: np.ndarray, splits: np.ndarray, is_kept: np.ndarray
) -> tuple[np.ndarray, list[Diagnostic]]:
    """Return the mask of the `is_kept` rows to drop as copies. Copies within a declared split stay."""
    first_rows: dict[str, int] = {}
    is_duplicate, conflict_count = np.zeros(len(texts), bool), 0
    for split in _SPLIT_PRECEDENCE:
        for row in np.flatnonzero(is_kept & (splits == split)).tolist():
            first_row = first_rows.setdefault(_fold_text(texts[row]), row)
            if first_row != row and (split == NO_SPLIT or splits[first_row] != split):
                is_duplicate[row] = True
                conflict_count += int(labels[row] != labels[first_row])
    if not is_duplicate.any():
        return is_duplicate, []
    template = "Dropped {row_count:count:duplicate text}, so that no text is in two splits."
    if conflict_count:
        template += " The copy that is kept has another label for {conflict_count:,} of them."
    row_count = int(is_duplicate.sum())
    return is_duplicate, [
        Diagnostic("duplicate-texts-dropped", template, row_count=row_count, conflict_count=conflict_count)
    ]


def _assign_whole_groups(
    assign: Callable[[np.ndarray], np.ndarray], labels: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """Return `assign(labels)`, or with `groups` its unstratified result for each row's group."""
    if groups is None:
        return assign(labels)
    distinct_groups, inverse = np.unique(groups, return_inverse=True)
    return assign(np.zeros(len(distinct_groups), int))[inverse]


def assign_text_splits(
    texts: Sequence[str],
    labels: np.ndarray,
    is_known: np.ndarray,
    declared_splits: np.ndarray,
    groups: np.ndarray | None,
    seed: int,
) -> tuple[np.ndarray, list[Diagnostic]]:
    """Return the split of each row, which is `NO_SPLIT` for a dropped row, and the diagnostics.

    Args:
        texts: The stripped text of each row.
        labels: The class of each row, which is negative for a row without a label.
        is_known: Whether each row has a known class.
        declared_splits: The input's split of each row, which is used if train and test have known rows.
        groups: The group of each row, if any.
        seed: Seeds whatever is drawn.
    """
    diagnostics = []
    is_empty = np.array([not text for text in texts])
    if is_empty.any():
        template = "Dropped {row_count:count:row} with an empty text, the first being {row}."
        row = format_row(is_empty.argmax())
        diagnostics.append(
            Diagnostic("empty-texts-dropped", template, row_count=int(is_empty.sum()), row=row)
        )
    if unlabeled_count := int((~is_empty & (labels < 0)).sum()):
        template = "Dropped {row_count:count:row} with no label."
        diagnostics.append(Diagnostic("unlabeled-rows-dropped", template, row_count=unlabeled_count))
    is_kept = ~is_empty & (labels >= 0)
    is_declared = {"train", "test"} <= set(declared_splits[is_kept & is_known].tolist())
    splits = np.where(is_declared, declared_splits, NO_SPLIT).astype(SPLIT_DTYPE)
    is_duplicate, duplicate_diagnostics = _find_duplicates(texts, labels, splits, is_kept)
    diagnostics += duplicate_diagnostics
    is_kept &= ~is_duplicate

    def select_rows(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return labels[mask], None if groups is None else groups[mask]

    if not is_declared:
        kept_labels, kept_groups = select_rows(is_kept)
        splits[is_kept] = draw_splits(kept_labels, is_known[is_kept], kept_groups, seed)
        return splits, diagnostics + diagnose_drawn_splits(splits[is_kept], seed)

    is_train, is_added = is_kept & (splits == "train"), is_kept & (splits == NO_SPLIT)
    if not (is_kept & is_known & (splits == "val")).any():
        splits[is_train] = _assign_whole_groups(
            lambda strata: assign_stratified(strata, _VAL_FRACTION, ["val"], "train", seed),
            *select_rows(is_train),
        )
        template = "There are no known val rows, so {fraction:.0%} of train was drawn with seed {seed}."
        diagnostics.append(Diagnostic("val-split-drawn", template, fraction=_VAL_FRACTION, seed=seed))
    splits[is_added] = _assign_whole_groups(
        lambda strata: assign_val_and_test(strata, seed), *select_rows(is_added)
    )
    if (is_unknown_train := is_kept & ~is_known & (splits == "train")).any():
        template = "Dropped {row_count:count:train row} of unknown classes."
        diagnostics.append(
            Diagnostic("unknown-rows-dropped", template, row_count=int(is_unknown_train.sum()))
        )
    return np.where(is_kept & ~is_unknown_train, splits, NO_SPLIT), diagnostics
