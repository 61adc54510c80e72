"""Reject a store, or a choice of known classes, that would give a wrong result."""

from collections.abc import Mapping

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_count, format_list
from openset_oracle.detectors.base import LabeledRows
from openset_oracle.featurestore.classes import ClassSelection, resolve_classes
from openset_oracle.featurestore.schema import Store

# A narrower row can be all zeros by chance.
_MIN_WIDTH_FOR_FILL_CHECK = 8


def resolve_known_classes(store: Store, selection: ClassSelection | None) -> np.ndarray:
    """Return the known labels of the nominal `store`: the user's `selection`, or else the store's record.

    Their order is that of the logit columns, unless the store has `logit_classes`.
    """
    known = store.known if selection is None else resolve_classes(selection, store.classes)
    if known is None:
        raise InputError("the known classes are not recorded, and there are no train rows. Give --known.")
    if store.trained_classes is not None and len(omitted := np.setdiff1d(store.trained_classes, known)):
        raise InputError(
            f"the encoder was trained on {format_list(store.class_names(omitted))}, which therefore cannot "
            "be unknown. Add them to --known, or give this store as --oracle-rep."
        )
    # Unlabelled rows form one known class, whatever the number of the model's classes.
    is_one_class = len(known) == 1 and (bool(store.provenance) or store.logit_count != len(store.classes))
    if store.logit_classes is None and not is_one_class and store.logit_count not in (0, len(known)):
        raise InputError(
            f"there are {store.logit_count} logit columns for {format_count(len(known), 'known class')}. "
            "The model must have one column for each class of the dump's known array, or of --known."
        )
    return known


def check_test_classes(store: Store, known: np.ndarray) -> None:
    """Raise an `InputError` unless `store` has test rows both inside and outside the labels `known`."""
    if "test" not in store.splits:
        raise InputError("there are no test rows to score.")
    is_known = np.isin(store.splits["test"].labels, known)
    if is_known.all():
        raise InputError(
            "there are no unknown test rows: all their classes are known. Give unknown rows a separate "
            "label, such as -1. Pass an encoder of all the classes as --oracle-rep."
        )
    if not is_known.any():
        raise InputError(
            f"there are no known test rows: none is labelled {format_list(store.class_names(known))}. "
            "Check that all the splits use the same labels."
        )


def diagnose_known_classes(store: Store, known: np.ndarray) -> list[Diagnostic]:
    """Return what cannot be verified, or is suspicious, about the labels `known` of `store`."""
    diagnostics = []
    if store.trained_classes is None:
        trained_labels = store.splits["train" if "train" in store.splits else "test"].labels
        diagnostics.append(
            Diagnostic(
                "unchecked-trained-classes", "Not checked: that the encoder was trained on no unknown class."
            )
        )
    else:
        trained_labels = store.trained_classes
        if "pretrained" in store.provenance or "initial_weights" in store.provenance:
            diagnostics.append(
                Diagnostic(
                    "unchecked-pretraining", "Not checked: that the pretraining data had no unknown class."
                )
            )
        if outlier_names := store.provenance.get("left_out"):
            diagnostics.append(
                Diagnostic(
                    "outlier-classes-excluded",
                    "Not among the unknowns, since they were outlier classes: {classes:list}.",
                    classes=outlier_names,
                )
            )
    if len(untrained := np.setdiff1d(known, trained_labels)):
        diagnostics.append(
            Diagnostic(
                "untrained-known-classes",
                "Counted as known, with no record that the encoder was trained on them: {classes:list}.",
                classes=store.class_names(untrained),
            )
        )
    return diagnostics


def check_rows_filled(store: Store, rows_by_split: Mapping[str, LabeledRows]) -> list[Diagnostic]:
    """Detect a dump whose latents were allocated as zeros and not filled to the end.

    In the train split of `rows_by_split` that is a diagnostic, and elsewhere an `InputError`. `store` is
    exempt if it is in the store format, which has checksums.
    """
    if store.format_version is not None or store.width < _MIN_WIDTH_FOR_FILL_CHECK:
        return []
    diagnostics = []
    for split, rows in rows_by_split.items():
        if rows.latents[-2:].any():
            continue
        is_filled = rows.hashes != rows.hashes[-1]
        filled_count = int(is_filled.sum())
        if not filled_count or not is_filled[:filled_count].all():
            continue
        zero_count = len(rows) - filled_count
        if split != "train":
            raise InputError(
                f"the last {zero_count:,} {split} rows are all zeros, as if they were never filled. Save "
                "them again, or remove them."
            )
        diagnostics.append(
            Diagnostic(
                "unfilled-train-rows",
                "Check the dump: the last {row_count:,} train rows are all zeros.",
                row_count=zero_count,
            )
        )
    return diagnostics
