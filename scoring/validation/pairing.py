"""Check that an oracle representation has the same rows as its nominal store."""

from dataclasses import replace

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.schema import Store
from openset_oracle.featurestore.text_vectors import to_text


def are_fingerprints_comparable(first: str | None, second: str | None) -> bool:
    """Return whether the fingerprints `first` and `second` exist, and are both of files or both of pixels."""
    if not first or not second:
        return False
    return str(first).startswith("files:") == str(second).startswith("files:")


def remove_outlier_classes(oracle: Store, nominal: Store) -> Store:
    """Return `oracle` without the classes that `nominal` lacks because they were its training outliers."""
    if not (outlier_names := nominal.provenance.get("left_out")):
        return oracle
    is_kept = ~np.isin(oracle.classes, outlier_names)
    splits = {name: split.select_rows(is_kept[split.labels]) for name, split in oracle.splits.items()}
    return replace(oracle, splits=splits)


def check_store_pair(nominal: Store, oracle: Store, known: np.ndarray) -> list[Diagnostic]:
    """Reject an oracle representation that has other rows, or was trained on no unknown class.

    Args:
        nominal: The nominal store.
        oracle: Its oracle representation.
        known: The known labels of `nominal`.

    Returns:
        What could not be checked, and the unknown classes that `oracle` was not trained on.
    """
    diagnostics = []
    if not are_fingerprints_comparable(nominal.fingerprint, oracle.fingerprint):
        diagnostics.append(
            Diagnostic(
                "unchecked-pair-images",
                "Not checked: that both stores come from the same images. Only ids and labels were compared.",
            )
        )
    elif nominal.fingerprint != oracle.fingerprint:
        raise InputError(f"it was made from other data than {nominal.name}. Train both on the same images.")
    for split in ("val", "test"):
        if cause := _describe_mismatch(nominal, oracle, split):
            raise InputError(
                f"its {split} rows are not those of {nominal.name}: {cause}. "
                "Create both from the same partition, in the same order."
            )
    if nominal.splits["test"].ids is None or oracle.splits["test"].ids is None:
        diagnostics.append(
            Diagnostic(
                "unchecked-pair-ids",
                "Not checked: that the rows have the same ids. One of the stores has none.",
            )
        )
    return diagnostics + _check_trained_classes(nominal, oracle, known)


def _check_trained_classes(nominal: Store, oracle: Store, known: np.ndarray) -> list[Diagnostic]:
    if oracle.trained_classes is None:
        return [
            Diagnostic(
                "unchecked-oracle-rep-classes",
                "Not checked: that the oracle representation was trained on the unknown classes.",
            )
        ]
    is_unknown = ~np.isin(nominal.splits["test"].labels, known)
    unknown = np.unique(oracle.splits["test"].labels[is_unknown])
    untrained = np.setdiff1d(unknown, oracle.trained_classes)
    if len(untrained) == len(unknown):
        raise InputError(
            "it was trained on no unknown class, so it is not an oracle representation. Use --all-classes."
        )
    if not len(untrained):
        return []
    return [
        Diagnostic(
            "oracle-rep-untrained-classes",
            "The oracle representation was not trained on {classes:list}.",
            classes=oracle.class_names(untrained),
        )
    ]


def _describe_mismatch(nominal: Store, oracle: Store, split: str) -> str | None:
    nominal_split, oracle_split = nominal.splits.get(split), oracle.splits.get(split)
    if nominal_split is None or oracle_split is None:
        return None if nominal_split is oracle_split else "only one store has that split"
    if len(nominal_split) != len(oracle_split):
        return f"there are {len(oracle_split):,} instead of {len(nominal_split):,}"
    nominal_ids, oracle_ids = nominal_split.ids, oracle_split.ids
    if (
        nominal_ids is not None
        and oracle_ids is not None
        and (to_text(nominal_ids) != to_text(oracle_ids)).any()
    ):
        return "their ids differ"
    # A dump without class names uses each class's label as its name.
    nominal_names = np.array(nominal.classes)[nominal_split.labels]
    oracle_names = np.array(oracle.classes)[oracle_split.labels]
    has_same_labels = (
        (nominal_names == oracle_names).all()
        or (nominal_names == oracle_split.labels.astype(str)).all()
        or (nominal_split.labels.astype(str) == oracle_names).all()
    )
    return None if has_same_labels else "their labels differ"


def map_known_classes(nominal: Store, oracle: Store, known: np.ndarray) -> np.ndarray:
    """Return the known classes as labels of the oracle representation.

    Args:
        nominal: The nominal store.
        oracle: Its oracle representation, which has passed `check_store_pair`.
        known: The known labels of `nominal`.
    """
    splits = [split for split in ("val", "test") if split in nominal.splits]
    labels = [oracle.splits[split].labels[np.isin(nominal.splits[split].labels, known)] for split in splits]
    return np.unique(np.concatenate(labels))
