"""Encode further images with the model of an `oracle train` run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from openset_oracle.common.atomic_writes import check_output_path
from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.datasets.groups import add_groups
from openset_oracle.datasets.images import ArrayDataset
from openset_oracle.datasets.loader import DatasetLoader
from openset_oracle.datasets.partitions import Partition
from openset_oracle.extraction.options import EncodingOptions
from openset_oracle.featurestore.names import get_weights_path
from openset_oracle.featurestore.reader import open_store
from openset_oracle.featurestore.schema import Store
from openset_oracle.featurestore.score_settings import SCORES_KEY
from openset_oracle.training.features import add_unknown_images
from openset_oracle.training.network_scores.runs import add_run_scores, load_scorer, serialize_scorer
from openset_oracle.training.network_scores.scorer import NetworkScorer, check_scores
from openset_oracle.training.networks.model import Model
from openset_oracle.training.provenance import serialize_partition
from openset_oracle.training.weights import (
    compute_weights_checksum,
    load_model,
    read_outlier_digests,
    read_preprocessing,
    serialize_model,
    write_run,
)


def open_run(store_path: Path) -> tuple[Store, Model]:
    """Return the store that `oracle train` wrote to `store_path`, and the model in its weights file."""
    store, weights_path = open_store(store_path), get_weights_path(store_path)
    if "pretrained" in store.provenance:
        raise InputError(
            f"{store_path} was not written by `oracle train`. Extract it again, and pass the further images "
            "with --unknown."
        )
    with prefix_errors(str(store_path)):
        return store, load_run_model(weights_path, store.provenance)


def load_run_model(weights_path: Path, provenance: Mapping[str, Any]) -> Model:
    """Return the model in `weights_path`, which must be that of the run with `provenance`."""
    if not weights_path.is_file():
        raise InputError(
            f"the run needs its weights file, {weights_path}, which `oracle train` writes beside it."
        )
    model = load_model(weights_path)
    if provenance.get("weights") != compute_weights_checksum(model):
        raise InputError(f"{weights_path} is from another run. Replace it with this run's weights file.")
    return model


def extend_run(
    run_path: Path,
    datasets: Sequence[str | ArrayDataset],
    group: str | None,
    data_dir: Path | None,
    output_path: Path,
    force: bool,
    options: EncodingOptions,
    partition: Partition | None = None,
) -> None:
    """Write a copy of a run's store and weights, with further unknown classes.

    Args:
        run_path: The run's store.
        datasets: The data sets to add as unknowns. With `options.scores`, the first is the run's own.
            One that is already loaded must have the run's image format, and its groups.
        group: As for `add_groups`. It must apply to the first data set.
        data_dir: The directory of the built-in data sets.
        output_path: The new store.
        force: Whether existing files may be replaced.
        options: How the images are encoded.
        partition: Splits the unknowns in place of the recorded one. It must give the run the same rows.
    """
    weights_path, reporter = get_weights_path(run_path), options.reporter
    for path in (output_path, get_weights_path(output_path)):
        check_output_path(path, force, [run_path, weights_path])
    store, model = open_run(run_path)
    if partition:
        store = replace(store, provenance={**store.provenance, "partition": serialize_partition(partition)})
    model.to(options.device)
    outlier_digests, preprocessing = read_outlier_digests(weights_path), read_preprocessing(weights_path)
    loader = DatasetLoader(data_dir, options.scratch_directory, reporter)

    def load_dataset(dataset: str | ArrayDataset) -> ArrayDataset:
        if not isinstance(dataset, str):
            return dataset
        return loader.load_unknown_set(
            dataset, model.config.image_size, model.config.channel_count, preprocessing
        )

    weights, unknown_datasets = weights_path.read_bytes(), datasets
    if options.scores:
        training_dataset, *unknown_datasets = datasets
        store, scorer = _score_training_dataset(store, model, load_dataset(training_dataset), options)
        logit_names = store.class_names(np.asarray(store.logit_classes))
        digests = outlier_digests if len(outlier_digests) else None
        weights = serialize_model(model, logit_names, digests, preprocessing, serialize_scorer(scorer))
    else:
        scorer = load_scorer(weights_path, model, store.provenance.get(SCORES_KEY, ()))
    for dataset in unknown_datasets:
        images = load_dataset(dataset)
        if isinstance(dataset, str):
            images = add_groups(images, group, reporter, require_match=dataset == datasets[0])
        store = add_unknown_images(
            store, model, images, outlier_digests, options.scratch_directory, reporter, scorer
        )
    write_run(store, weights, output_path, force)


def _score_training_dataset(
    store: Store, model: Model, images: ArrayDataset, options: EncodingOptions
) -> tuple[Store, NetworkScorer | None]:
    """Return the run's `store` with `options.scores` as its only network scores, and their scorer."""
    if "added_unknowns" in store.provenance:
        raise InputError(
            f"--scores cannot be added to {store.name}, which has further unknown data sets. Use the store "
            "without them and pass them with --unknown, or train with --scores."
        )
    if images.fingerprint != store.fingerprint:
        raise InputError(
            f"with --scores, IMAGES must be the data set of {store.name}, {store.provenance.get('dataset')}; "
            f"got other images, {images.name}. Pass further data sets with --unknown."
        )
    has_known_val_rows = "val" in store.splits and bool(
        np.isin(store.splits["val"].labels, np.asarray(store.known)).any()
    )
    check_scores(options.scores, model, store.name, model.config.class_count, has_known_val_rows)
    order = images.ids.argsort()
    rows_by_split = {
        name: order[images.ids.searchsorted(np.asarray(split.ids), sorter=order)]
        for name, split in store.splits.items()
    }
    return add_run_scores(
        store.remove_network_scores(), model, images.pixels, rows_by_split, options.scores, options.reporter
    )
