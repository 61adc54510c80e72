"""Find the group of each image, such as its patient, and assign whole groups to splits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.group_patterns import match_groups
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.common.text import format_list
from openset_oracle.datasets.images import ImageDataset
from openset_oracle.featurestore.classes import MISSING_TEXTS
from openset_oracle.featurestore.names import is_group_name
from openset_oracle.featurestore.splitting import assign_stratified

NO_GROUPS = "none"


def add_groups[Dataset: ImageDataset](
    dataset: Dataset, group: str | None, reporter: ProgressReporter, require_match: bool = True
) -> Dataset:
    """Return `dataset` with its `groups`, if it has any.

    Args:
        dataset: The images.
        group: The value of --group: "none", a column of the labels table, or a regular expression for the
            images' paths. None selects the groups that the layout implies.
        reporter: Receives diagnostics.
        require_match: Whether it is an error if `group` does not apply to `dataset`.
    """
    if group == NO_GROUPS:
        return dataset
    names = None if group is None else _select_group_names(dataset, group, require_match)
    if names is None:
        names = _infer_group_names(dataset)
    if names is None or (is_missing := np.isin(names, list(MISSING_TEXTS))).all():
        return dataset
    groups = np.where(is_missing, dataset.ids, names)  # An image outside every group is a group of its own.
    _check_disjoint_origins(dataset, groups)
    template = (
        "Keeping each of the {group_count:count:group} of {dataset} in one split, such as {example}. "
        "--group changes that."
    )
    reporter.emit(
        Diagnostic(
            "image-groups",
            template,
            group_count=len(np.unique(groups)),
            dataset=dataset.name,
            example=str(names[~is_missing][0]),
        )
    )
    return replace(dataset, groups=groups)


def _infer_group_names(dataset: ImageDataset) -> np.ndarray | None:
    """Return the grouping that contains all the others: the patients, if there are lesions too."""
    candidates = {
        name: values
        for name, values in dataset.columns.items()
        if is_group_name(name) and len(set(named_values := values[values != ""])) < len(named_values)
    }
    if dataset.implied_groups is not None and (dataset.implied_groups != "").any():
        candidates["the subdirectories"] = dataset.implied_groups
    for outer in candidates.values():
        if all(len(set(zip(inner, outer, strict=True))) == len(set(inner)) for inner in candidates.values()):
            return outer
    if candidates:
        raise InputError(
            f"the groups of {dataset.name} may be any of {format_list(candidates)}. Select them with --group."
        )
    return None


def _select_group_names(dataset: ImageDataset, group: str, require_match: bool) -> np.ndarray | None:
    if group in dataset.columns:
        return dataset.columns[group]
    matches = match_groups(group, [] if dataset.is_built_in else dataset.ids.tolist())
    if dataset.is_built_in:
        cause = f"the built-in data set {dataset.name} has no paths"
    else:
        if None not in matches:
            return np.array(matches)
        cause = f"it does not match {dataset.ids[matches.index(None)]}"
        if dataset.columns:
            cause += f", and is none of the columns {format_list(dataset.columns)}"
    if require_match:
        raise InputError(f"--group '{group}' does not apply: {cause}.")
    return None


def _check_disjoint_origins(dataset: ImageDataset, groups: np.ndarray) -> None:
    origin_by_group: dict[str, str] = {}
    for group, origin in zip(groups.tolist(), dataset.origins.tolist(), strict=True):
        if (first_origin := origin_by_group.setdefault(group, origin)) != origin:
            raise InputError(
                f"{dataset.name} has the group {group} in both {first_origin} and {origin}. If it is one "
                "subject, move its images to one split. If each directory is a separate subject, pass "
                f"--group '.*/'. If the images are independent, pass --group {NO_GROUPS}."
            )


def assign_by_group(
    labels: np.ndarray,
    groups: np.ndarray | None,
    fraction: float,
    sampled_splits: Sequence[str],
    default_split: str,
    seed: int,
) -> np.ndarray:
    """Like `assign_stratified`, but all the rows of each of `groups` get one split."""
    if groups is None or not len(labels):
        return assign_stratified(labels, fraction, sampled_splits, default_split, seed)
    group_indices = np.unique(groups, return_inverse=True)[1]
    pair_groups, pair_labels = np.unique(np.stack([group_indices, labels]), axis=1)
    # A group's stratum is its class with the fewest groups, which is the likeliest to miss a split.
    order = np.lexsort((np.bincount(pair_labels)[pair_labels], pair_groups))
    strata = pair_labels[order][np.unique(pair_groups[order], return_index=True)[1]]
    splits = assign_stratified(strata, fraction, sampled_splits, default_split, seed)
    if "test" in sampled_splits:
        # `fraction` of one or two groups rounds to none, which would leave their class untested.
        for label in np.setdiff1d(strata, pair_labels[splits[pair_groups] == "test"]):
            splits[np.random.default_rng([seed, label]).choice(np.flatnonzero(strata == label))] = "test"
    return splits[group_indices]
