"""Read and write weights files. They use safetensors, a format that runs no code when it is loaded."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from openset_oracle.common.atomic_writes import open_atomic
from openset_oracle.common.errors import InputError
from openset_oracle.common.signals import defer_signals
from openset_oracle.datasets.preprocessing import Preprocessing, parse_preprocessing, serialize_preprocessing
from openset_oracle.featurestore.encoder_source import (
    OUTLIER_DIGESTS_KEY,
    compute_tensor_checksum,
    select_model_tensors,
)
from openset_oracle.featurestore.names import get_weights_path
from openset_oracle.featurestore.schema import Store
from openset_oracle.featurestore.writer import stage_store
from openset_oracle.training.networks.model import Model, ModelConfig

# The keys below and the attribute names of `Model` are the file format. Existing files depend on them.
_HEADER_KEY = "openset-oracle"
_CHECKSUM_KEY = "checksum"
_CONFIG_KEY = "blueprint"
_LOGIT_CLASSES_KEY = "logit_classes"
_PREPROCESSING_KEY = "preprocessing"
_CONFIG_FIELDS_BY_KEY = {
    "network": "network",
    "width": "width",
    "side": "image_size",
    "channels": "channel_count",
    "mean": "mean",
    "deviation": "std",
    "classes": "class_count",
    "embedding": "embedding_width",
    "decoder": "has_decoder",
    "projection": "has_projection",
    "outlier_classes": "outlier_class_count",
}
# Release 0.1.0 lacks these, so a file has them only where they differ from the defaults.
_OPTIONAL_CONFIG_FIELDS_BY_KEY = {
    "head_bias": "has_head_bias",
    "latent_temperature": "latent_temperature",
    "rotation_head": "has_rotation_head",
    "pretrained_input_size": "pretrained_input_size",
    "prototype_width": "prototype_width",
}


def write_run(store: Store, weights: bytes, path: Path, force: bool) -> None:
    """Write a store and its weights file.

    Neither is renamed into position until both are written. The weights are renamed first, so a store
    never exists without them.

    Args:
        store: The store.
        weights: The content of the weights file.
        path: The path of the store.
        force: Whether existing files may be replaced.
    """
    with (
        ExitStack() as outermost_stack,
        stage_store(store, path, force),
        open_atomic(get_weights_path(path), force) as stream,
    ):
        stream.write(weights)
        outermost_stack.enter_context(defer_signals())  # Covers both renames.


def _compute_checksum(tensors: Mapping[str, Tensor], header_json: str) -> str:
    return compute_tensor_checksum({name: tensor.numpy() for name, tensor in tensors.items()}, header_json)


def _move_to_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def serialize_tensors(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> bytes:
    """Return the content of a file with `tensors`, the JSON `header`, and a checksum of both."""
    host_tensors, header_json = _move_to_host(tensors), json.dumps(header)
    metadata = {_HEADER_KEY: header_json, _CHECKSUM_KEY: _compute_checksum(host_tensors, header_json)}
    return safetensors.torch.save(host_tensors, metadata)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header that `serialize_tensors` wrote to `path`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata()
            tensors = {name: file.get_tensor(name).clone() for name in names}
        if _compute_checksum(tensors, metadata[_HEADER_KEY]) != metadata[_CHECKSUM_KEY]:
            raise ValueError("checksum mismatch")
        return tensors, json.loads(metadata[_HEADER_KEY])
    except FileNotFoundError as error:
        raise InputError(f"{path}: there is no such file.") from error
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged, or was not written by `oracle train`.") from error


def serialize_model(
    model: Model,
    logit_classes: list[str],
    outlier_digests: np.ndarray | None,
    preprocessing: Preprocessing,
    scorer_entries: tuple[Mapping[str, Tensor], Mapping[str, Any]] = ({}, {}),
) -> bytes:
    """Return the content of a weights file.

    Args:
        model: The trained model.
        logit_classes: The class name of each logit column.
        outlier_digests: The digests of the outlier images that the model was trained on, if any.
        preprocessing: How its training images were decoded and resized.
        scorer_entries: The tensors and the header entries of its network scores.
    """
    scorer_tensors, scorer_header = scorer_entries
    tensors = {**model.state_dict(), **scorer_tensors}
    if outlier_digests is not None:
        tensors[OUTLIER_DIGESTS_KEY] = torch.from_numpy(outlier_digests.view(np.uint8))
    config = {key: getattr(model.config, field) for key, field in _CONFIG_FIELDS_BY_KEY.items()}
    for key, field in _OPTIONAL_CONFIG_FIELDS_BY_KEY.items():
        if (value := getattr(model.config, field)) != getattr(ModelConfig, field):
            config[key] = value
    header: dict[str, Any] = {_CONFIG_KEY: config, _LOGIT_CLASSES_KEY: logit_classes, **scorer_header}
    if preprocessing.is_recorded:
        header[_PREPROCESSING_KEY] = serialize_preprocessing(preprocessing)
    return serialize_tensors(tensors, header)


def compute_weights_checksum(model: Model) -> str:
    """Return the checksum of `model` that a store records to identify its weights file."""
    return _compute_checksum(_move_to_host(model.state_dict()), "")


def read_outlier_digests(path: Path) -> np.ndarray:
    """Return the digests of the outlier images in the weights file `path`, or an empty array."""
    tensors, _ = read_tensors(path)
    return tensors.get(OUTLIER_DIGESTS_KEY, torch.empty(0, dtype=torch.uint8)).numpy().view("S16")


def read_preprocessing(path: Path) -> Preprocessing:
    """Return the preprocessing that every image of the model in the weights file `path` must get."""
    return parse_preprocessing(read_tensors(path)[1].get(_PREPROCESSING_KEY))


def load_model(path: str | os.PathLike[str]) -> Model:
    """Load a model on the CPU, in evaluation mode. `path` is the .safetensors file beside a run's store."""
    tensors, header = read_tensors(Path(path))
    if _CONFIG_KEY not in header:
        raise InputError(f"{path} is a checkpoint. Finish its run, and load the weights file that it writes.")
    fields_by_key = _CONFIG_FIELDS_BY_KEY | _OPTIONAL_CONFIG_FIELDS_BY_KEY
    config = ModelConfig(**{fields_by_key[key]: value for key, value in header[_CONFIG_KEY].items()})
    with torch.random.fork_rng([]):
        model = Model(config)
    model.load_state_dict(select_model_tensors(tensors))
    return model.eval()
