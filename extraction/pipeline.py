"""`extract`: validate its options, and dispatch on the kind of model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from openset_oracle.common.atomic_writes import check_output_path
from openset_oracle.common.errors import InputError
from openset_oracle.common.parameters import check_integer
from openset_oracle.common.progress import SILENT, NoteCallback, ProgressCallback, ProgressReporter
from openset_oracle.datasets.partitions import Partition
from openset_oracle.datasets.sources import BUILT_IN_DATASETS, normalize_dataset_name
from openset_oracle.extraction.model_names import is_library_name
from openset_oracle.extraction.named_model import extract_pretrained
from openset_oracle.extraction.options import EncodingOptions
from openset_oracle.extraction.texts.encoding import is_text_model
from openset_oracle.extraction.texts.pipeline import TableOptions, extract_texts
from openset_oracle.extraction.trained_run import extend_run
from openset_oracle.extraction.user_loaders import Loader
from openset_oracle.extraction.user_module import extract_module
from openset_oracle.featurestore.classes import ClassSelection
from openset_oracle.featurestore.encoder_source import PROBE_KEY, TEXT_COLUMN_KEY
from openset_oracle.featurestore.importing.class_assignment import MissingLabelPolicy
from openset_oracle.featurestore.names import contains_images
from openset_oracle.featurestore.schema import LayerSelection, Store
from openset_oracle.featurestore.writer import write_store
from openset_oracle.training.devices import describe_device, isolate_torch_state, resolve_device
from openset_oracle.training.network_scores.settings import ScoreSelection, parse_scores
from openset_oracle.training.provenance import get_package_versions

type DatasetName = str | os.PathLike[str]


def extract(
    model: str | os.PathLike[str] | nn.Module,
    images: DatasetName | Loader | Mapping[str, Loader],
    output: str | os.PathLike[str],
    *,
    unknown: DatasetName | Sequence[DatasetName] | Mapping[str, Loader] = (),
    known: ClassSelection | None = None,
    layer: str | None = None,
    layers: LayerSelection | None = None,
    scores: ScoreSelection | None = None,
    image_size: int | None = None,
    partition: str = "pooled",
    partition_seed: int = 0,
    group: str | None = None,
    labels: str | None = None,
    unknown_labels: ClassSelection | None = None,
    unlabelled: MissingLabelPolicy | None = None,
    split: str | None = None,
    batch_size: int | None = None,
    precision: str = "float32",
    data_dir: str | os.PathLike[str] | None = None,
    device: str | None = None,
    force: bool = False,
    progress: ProgressCallback = SILENT.progress,
    note: NoteCallback = SILENT.note,
) -> Path:
    """Encode images or texts with an existing encoder, write their store, and return its path.

    Args:
        model: "timm/NAME", "torchvision/NAME", a transformers or sentence-transformers model as
            "OWNER/MODEL" or a directory, the store of an `oracle train` run, or a module. A module runs on
            the device of its parameters.
        images: A built-in data set, a directory or a labelled list. For a run, all of its images are
            unknown. For a module, a DataLoader, or a dictionary of them by split. For a text model, a table
            of texts, as PATH, PATH:COLUMN or a data frame.
        output: The path of the store to write.
        unknown: Further data sets that are entirely unknown. For a module, DataLoaders by name.
        known: The known classes: names, indices, "all", or a class split such as "neal:0".
        layer: For a module, the submodule whose output is the latents, or "output" for the module's.
        layers: "all" to store the pooled output of every block too, or the names of submodules.
        scores: Detectors that run the network, whose scores are stored: "odin", "gram" or "mc-dropout",
            with settings as in "odin:epsilon=0.002,gram". With a run, `images` must then be the data set
            that it was trained on.
        image_size: The height and width for a pretrained model, if not its own.
        partition: "pooled", "official" or "openood".
        partition_seed: The seed that assigns images to splits.
        group: What must stay in one split: a regular expression for the images' paths, a column of the
            labels table, or "none". The default is the subdirectories of each class.
        labels: For texts, the column of the labels, if it is ambiguous.
        unknown_labels: For texts, the unknown classes, as an alternative to `known`.
        unlabelled: For texts, "drop" or "unknown", for rows without a label. With None they are an error.
        split: For texts, the column of the splits, or "none" to draw them.
        batch_size: The inputs per batch of a pretrained model. The default depends on size and device.
        precision: "float32" or "bfloat16".
        data_dir: The directory of the built-in data sets.
        device: "cpu", "cuda" or "cuda:N". The default is a usable NVIDIA GPU, or else the CPU.
        force: Whether an existing store may be replaced.
        progress: Called with a task's name, its completed fraction and a detail.
        note: Called with each message for the user.

    Raises:
        InputError: If an argument or a file is invalid, or an option does not apply to `model`.
    """
    output_path, reporter = Path(output).expanduser(), ProgressReporter(progress, note)
    check_output_path(output_path, force)
    resolved_partition = Partition(partition, check_integer("partition_seed", partition_seed))
    score_settings = parse_scores(scores)
    if batch_size is not None:
        batch_size = check_integer("batch_size", batch_size, minimum=1)
    if image_size is not None:
        image_size = check_integer("image_size", image_size, minimum=1)

    table_options = TableOptions(
        known, unknown_labels, labels, unlabelled, split, group, resolved_partition.seed
    )
    if isinstance(model, str | os.PathLike) and os.fspath(model).startswith("~"):
        model = Path(model).expanduser()
    has_text_option = any(value is not None for value in (labels, unknown_labels, unlabelled, split))
    is_text = _is_text_extraction(model, images, has_text_option)
    if not is_text:
        _reject_options(
            "images",
            labels=labels is not None,
            unknown_labels=unknown_labels is not None,
            unlabelled=unlabelled is not None,
            split=split is not None,
        )

    if isinstance(model, nn.Module):
        _reject_options(
            "a module",
            device=device is not None,
            batch_size=batch_size is not None,
            image_size=image_size is not None,
            data_dir=data_dir is not None,
            partition=partition != "pooled",
            group=group is not None,
        )
        if isinstance(images, str | os.PathLike) or (unknown and not isinstance(unknown, Mapping)):
            raise InputError(
                "a module requires its own preprocessing: pass DataLoaders as images, and "
                "unknown={'name': loader}."
            )
        module_device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        options = EncodingOptions(
            module_device, precision, None, output_path.parent, reporter, layers, score_settings
        )
        unknown_loaders = unknown if isinstance(unknown, Mapping) else {}
        store = extract_module(model, images, unknown_loaders, known, layer, resolved_partition.seed, options)
        _write_extracted_store(store, output_path, force, options)
        return output_path

    options = EncodingOptions(
        resolve_device(device, note),
        precision,
        batch_size,
        output_path.parent,
        reporter,
        layers,
        score_settings,
    )
    if not (is_text or isinstance(images, str | os.PathLike)) or isinstance(unknown, Mapping):
        raise InputError(
            "a pretrained model or a run takes a directory or a data set name, not a DataLoader."
        )
    unknown_datasets = (
        [unknown] if isinstance(unknown, str | os.PathLike) or hasattr(unknown, "columns") else unknown
    )
    datasets: list[Any] = [
        normalize_dataset_name(dataset) if isinstance(dataset, str | os.PathLike) else dataset
        for dataset in (images, *unknown_datasets)
    ]
    data_directory = None if data_dir is None else Path(data_dir).expanduser()
    _reject_options("a pretrained model or a run", layer=layer is not None)
    model_path = Path(model).expanduser()
    with isolate_torch_state(options.device, seed=0, memory_hint="Lower --batch-size."):
        if is_text:
            _reject_options(
                "texts",
                scores=bool(score_settings),
                image_size=image_size is not None,
                data_dir=data_dir is not None,
                partition=partition != "pooled",
            )
            store = extract_texts(os.fspath(model), datasets, table_options, options)
            _write_extracted_store(store, output_path, force, options)
        elif model_path.is_file():
            _reject_options(
                "a run",
                known=known is not None,
                layers=layers is not None,
                image_size=image_size is not None,
                batch_size=batch_size is not None,
                partition=resolved_partition != Partition(),
                precision=precision != "float32",
            )
            run_path = model_path.with_suffix(".h5") if model_path.suffix == ".safetensors" else model_path
            extend_run(run_path, datasets, group, data_directory, output_path, force, options)
        else:
            store = extract_pretrained(
                os.fspath(model),
                image_size,
                datasets,
                known,
                resolved_partition,
                group,
                data_directory,
                options,
            )
            _write_extracted_store(store, output_path, force, options)
    return output_path


def _is_text_extraction(model: object, inputs: object, has_text_option: bool) -> bool:
    """Return whether `model` is a text model. A table may list either images or texts."""
    if not isinstance(model, str | os.PathLike):
        return False
    name = os.fspath(model)
    if is_library_name(name) or Path(name).expanduser().is_file():
        return False
    if not isinstance(inputs, str | os.PathLike):
        return hasattr(inputs, "columns")
    if normalize_dataset_name(inputs) in BUILT_IN_DATASETS or contains_images(Path(inputs).expanduser()):
        return False
    return has_text_option or is_text_model(name)


def _reject_options(model_kind: str, **is_set_by_option: bool) -> None:
    """Raise an `InputError` for the first option that is set, since it does not apply to `model_kind`."""
    for option, is_set in is_set_by_option.items():
        if is_set:
            raise InputError(f"{option} cannot be set for {model_kind}. Omit it.")


def _write_extracted_store(store: Store, path: Path, force: bool, options: EncodingOptions) -> None:
    is_text = TEXT_COLUMN_KEY in store.provenance
    libraries = []  # A user's module requires none.
    if "pretrained" in store.provenance:
        libraries = ["sentence-transformers"] if is_text else ["torchvision", "timm"]
    if PROBE_KEY in store.provenance:
        libraries.append("transformers")
    provenance = {
        **store.provenance,
        "precision": options.precision,
        "device": describe_device(options.device),
        "versions": get_package_versions(*libraries),
    }
    write_store(replace(store, provenance=provenance), path, force=force)
