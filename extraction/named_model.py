"""Build a store from a pretrained model and image data sets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.parallel import map_prefetched
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.common.text import format_list
from openset_oracle.datasets.added_unknowns import add_unknowns, get_added_class_names
from openset_oracle.datasets.class_splits import select_known_classes
from openset_oracle.datasets.directories import FileDataset
from openset_oracle.datasets.groups import add_groups
from openset_oracle.datasets.images import ImageDataset
from openset_oracle.datasets.partitions import Partition, split_rows
from openset_oracle.datasets.preprocessing import serialize_preprocessing
from openset_oracle.datasets.sources import open_dataset
from openset_oracle.extraction.classifiers import describe_model_classifier
from openset_oracle.extraction.model_names import get_recorded_model_name
from openset_oracle.extraction.module_encoder import ModuleEncoder
from openset_oracle.extraction.module_scores import create_pretrained_scorer
from openset_oracle.extraction.options import EncodingOptions
from openset_oracle.extraction.pretrained import PretrainedModel, load_pretrained
from openset_oracle.featurestore.arrays import Array, iter_row_slices
from openset_oracle.featurestore.classes import ClassSelection
from openset_oracle.featurestore.encoder_source import PROBE_KEY
from openset_oracle.featurestore.linear_head import add_fitted_head
from openset_oracle.featurestore.schema import Split, Store
from openset_oracle.kernels.runtime.threads import get_available_thread_count
from openset_oracle.training.encoding import SpooledBuffer, choose_pretrained_batch_size, encode_batches
from openset_oracle.training.layer_outputs import LayeredEncoder, resolve_layers
from openset_oracle.training.network_scores.scorer import (
    NetworkScorer,
    add_network_scores,
    check_scores,
    convert_to_arrays,
)
from openset_oracle.training.provenance import serialize_partition

PREPROCESSING_KEY = "image_preprocessing"
# A model's own central crop is meant for photographs, up to 3:2. More elongated images are resized whole.
_MAX_CROPPED_ASPECT_RATIO = 1.6
_MAX_PREPROCESSING_THREADS = 16


def _iter_input_batches(
    model: PretrainedModel, options: EncodingOptions, images: ImageDataset, rows: np.ndarray
) -> Iterator[Tensor]:
    """Yield the preprocessed `rows` of `images`, in batches on `options.device`."""
    device = options.device
    is_stretched = images.preprocessing.resize == "stretch"
    preprocess = model.preprocess_whole if is_stretched else model.preprocess

    def load_batch(batch_rows: np.ndarray) -> Tensor:
        inputs = torch.stack([preprocess(images.load_image(row)) for row in batch_rows])
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        return inputs.pin_memory() if device.type == "cuda" else inputs

    batch_size = options.batch_size
    if batch_size is None:
        batch_size = choose_pretrained_batch_size(model.backbone, device, load_batch(rows[:1])[0, 0].numel())
    if device.type == "cuda":
        thread_count = min(get_available_thread_count(), _MAX_PREPROCESSING_THREADS)
    else:
        thread_count = 1 + torch.get_num_threads() // 8
    row_batches = (rows[row_slice] for row_slice in iter_row_slices(len(rows), batch_size))
    for inputs in map_prefetched(load_batch, row_batches, thread_count):
        yield inputs.to(device, non_blocking=True)


def encode_with_pretrained(
    model: PretrainedModel,
    options: EncodingOptions,
    images: ImageDataset,
    rows: np.ndarray,
    scorer: NetworkScorer | None = None,
) -> dict[str, Array]:
    """Encode the `rows` of `images`, and return arrays in temporary files, and the scores of `scorer`."""
    device, load_inputs = options.device, partial(_iter_input_batches, model, options, images)
    backbone = model.backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    encoder = ModuleEncoder(backbone, model.layer, device, options.precision, model.logit_columns is not None)
    arrays = encode_batches(
        LayeredEncoder(encoder, backbone, resolve_layers(backbone, options.layers)),
        load_inputs(rows),
        lambda name: SpooledBuffer(name, options.scratch_directory),
        options.reporter.create_counter(f"encoding {len(rows):,} images of {images.name}", len(rows)),
    )
    if model.logit_columns is not None:
        arrays["logits"] = arrays["logits"].select_columns(model.logit_columns)
    if scorer:
        arrays |= convert_to_arrays(scorer.compute_arrays(load_inputs, rows, options.reporter))
    return arrays


def extract_pretrained(
    model_name: str,
    image_size: int | None,
    datasets: Sequence[str],
    known: ClassSelection | None,
    partition: Partition,
    group: str | None,
    data_dir: Path | None,
    options: EncodingOptions,
) -> Store:
    """Return the store of a pretrained model.

    Args:
        model_name: As for `load_pretrained`.
        image_size: Likewise.
        datasets: The data set with the known classes, followed by any that are entirely unknown.
        known: The known classes, or None for the default.
        partition: Assigns the images to splits.
        group: As for `add_groups`. It must apply to the first data set.
        data_dir: The directory of the built-in data sets.
        options: How the images are encoded.
    """
    model, reporter = load_pretrained(model_name, image_size), options.reporter
    images, *unknown_sets = _open_datasets(datasets, group, data_dir, reporter)
    _check_distinct_names(images, unknown_sets)

    pretraining_classes = np.flatnonzero(np.isin(images.classes, model.head_classes))
    if known is None and len(pretraining_classes):
        known_classes = pretraining_classes
    elif known is None and unknown_sets:
        known_classes = np.unique(images.labels[images.origins == "train"])
    else:
        known_classes = select_known_classes(known, images)
    unknown_names = [name for index, name in enumerate(images.classes) if index not in known_classes]
    unknown_names += [name for unknown in unknown_sets for name in _list_class_names(unknown)]
    if leaked_names := sorted(set(unknown_names) & set(model.head_classes)):
        raise InputError(
            f"{model_name} was trained on {format_list(leaked_names)}, which therefore cannot be unknown. "
            "Pass other images with --unknown."
        )
    uses_model_logits = np.isin(known_classes, pretraining_classes).all()
    if uses_model_logits:
        model = model.select_logits([images.classes[index] for index in known_classes])

    rows_by_split = split_rows(images, partition, known_classes, known_classes, reporter)
    has_known_val_rows = bool(np.isin(images.labels[rows_by_split.get("val", [])], known_classes).any())
    check_scores(options.scores, model.backbone, model_name, len(known_classes), has_known_val_rows)
    store = Store(
        name=model_name,
        classes=images.classes,
        splits=_encode_splits(model, options, images, rows_by_split),
        known=known_classes,
        provenance={
            "dataset": images.name,
            "fingerprint": images.fingerprint,
            "partition": serialize_partition(partition),
            "pretrained": get_recorded_model_name(model_name),
            **({"image_size": image_size} if image_size else {}),
            **({PROBE_KEY: model.probe} if model.probe else {}),
            "preprocessing": model.preprocessing_description,
            PREPROCESSING_KEY: serialize_preprocessing(images.preprocessing),
        },
    )
    if uses_model_logits:
        store = replace(store, head=model.head, logit_classes=known_classes, trained_classes=known_classes)
        reporter.emit(describe_model_classifier(model.head))
    else:
        store = add_fitted_head(store, reporter)
    scorer = None
    if options.scores:
        scorer = create_pretrained_scorer(model, store.head, options)
        load_inputs = partial(_iter_input_batches, model, options, images)
        store = add_network_scores(store, scorer, load_inputs, rows_by_split, reporter)
    for unknown_images in unknown_sets:
        encode_rows = partial(encode_with_pretrained, model, options, unknown_images, scorer=scorer)
        store = add_unknowns(store, unknown_images, encode_rows, partition, reporter)
    return store


def _open_datasets(
    datasets: Sequence[str], group: str | None, data_dir: Path | None, reporter: ProgressReporter
) -> list[ImageDataset]:
    """Open `datasets`, all with the preprocessing that follows from the first."""
    images = open_dataset(datasets[0], data_dir, reporter, require_classes=len(datasets) == 1)
    is_elongated = (
        isinstance(images, FileDataset) and images.estimate_aspect_ratio() > _MAX_CROPPED_ASPECT_RATIO
    )
    preprocessing = replace(images.preprocessing, resize="stretch" if is_elongated else "crop")
    if is_elongated:
        template = "Resizing the elongated images of {dataset} whole, without the model's crop."
        reporter.emit(Diagnostic("images-not-cropped", template, dataset=images.name))
    opened_sets = [add_groups(replace(images, preprocessing=preprocessing), group, reporter)]
    for dataset in datasets[1:]:
        images = open_dataset(dataset, data_dir, reporter, require_classes=False, trained=preprocessing)
        if images.is_built_in:
            images = replace(images, preprocessing=preprocessing)
        opened_sets.append(add_groups(images, group, reporter, require_match=False))
    return opened_sets


def _list_class_names(images: ImageDataset) -> list[str]:
    """Return the class names of `images`, and the directory names of files that a list gives one label."""
    directory_names = {name for path in images.ids.astype(str).tolist() for name in path.split("/")[:-1]}
    return [*images.classes, *directory_names]


def _check_distinct_names(images: ImageDataset, unknown_sets: Sequence[ImageDataset]) -> None:
    for unknown_images in unknown_sets:
        has_class_conflict = not set(get_added_class_names(unknown_images)).isdisjoint(images.classes)
        if unknown_images.name == images.name or has_class_conflict:
            raise InputError(
                f"the unknown data set {unknown_images.name} has the name of a class or of the known data "
                "set. Rename its directory."
            )


def _encode_splits(
    model: PretrainedModel,
    options: EncodingOptions,
    images: ImageDataset,
    rows_by_split: dict[str, np.ndarray],
) -> dict[str, Split]:
    """Encode the rows of all splits in one pass."""
    all_rows = np.sort(np.concatenate(list(rows_by_split.values())))
    arrays = encode_with_pretrained(model, options, images, all_rows)
    splits = {}
    for split, rows in rows_by_split.items():
        split_mask = np.isin(all_rows, rows)
        split_arrays = {name: array.select_rows(split_mask) for name, array in arrays.items()}
        splits[split] = Split(images.labels[rows], split_arrays, images.ids[rows], images.get_groups(rows))
    return splits
