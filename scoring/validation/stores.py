"""Open the stores of a `score` call, and validate what their headers show."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.featurestore.classes import ClassSelection
from openset_oracle.featurestore.linear_head import refit_head
from openset_oracle.featurestore.reader import IN_MEMORY_STORE_NAME, Source, open_store
from openset_oracle.featurestore.schema import Store
from openset_oracle.scoring.statistics.by_class import resolve_class_groups
from openset_oracle.scoring.validation.classes import (
    check_test_classes,
    diagnose_known_classes,
    resolve_known_classes,
)
from openset_oracle.scoring.validation.pairing import check_store_pair, remove_outlier_classes


@dataclass(frozen=True, eq=False)
class StorePlan:
    """A validated store and its oracle representation. No latents have been read."""

    store: Store
    oracle_store: Store | None
    known: np.ndarray
    unknown_names: list[str]  # Of the classes that the test rows have.
    class_groups: dict[str, list[str]]
    diagnostics: list[Diagnostic]


def open_layer(source: Source, layer: str | None) -> Store:
    """Open the store `source`, with `layer` as its latents if that is given."""
    store = open_store(source)
    return store if layer is None else store.select_layer(layer)


def open_stores(sources: Source | Sequence[Source], layer: str | None) -> list[Store]:
    """Call `open_layer` on one or several `sources` with `layer`. Several unnamed stores are numbered."""
    if isinstance(sources, str | Mapping) or not isinstance(sources, Iterable):
        return [open_layer(sources, layer)]
    stores = [open_layer(source, layer) for source in sources]
    if not stores:
        raise InputError("the list of stores is empty. Give at least one.")
    return [
        replace(store, name=f"{IN_MEMORY_STORE_NAME} {index}")
        if len(stores) > 1 and store.name == IN_MEMORY_STORE_NAME
        else store
        for index, store in enumerate(stores)
    ]


def plan_store(
    store: Store,
    oracle_store: Store | None,
    known_selection: ClassSelection | None,
    class_groups: Mapping[str, ClassSelection],
) -> StorePlan:
    """Resolve the classes of a store, or raise an `InputError`.

    Args:
        store: The nominal store.
        oracle_store: Its oracle representation, if there is one.
        known_selection: The user's choice of known classes, if any.
        class_groups: The user's named sets of unknown classes.
    """
    if oracle_store is not None:
        oracle_store = remove_outlier_classes(oracle_store, store)
    with prefix_errors(store.name):
        store = refit_head(store, known_selection)
        known = resolve_known_classes(store, known_selection)
        check_test_classes(store, known)
        unknown_labels = np.setdiff1d(store.splits["test"].labels, known)
        unknown_names = list(dict.fromkeys(store.class_names(unknown_labels)))
        resolved_groups = resolve_class_groups(class_groups, unknown_names)
    diagnostics = diagnose_known_classes(store, known)
    if oracle_store is not None:
        with prefix_errors(oracle_store.name):
            diagnostics += check_store_pair(store, oracle_store, known)
    return StorePlan(store, oracle_store, known, unknown_names, resolved_groups, diagnostics)
