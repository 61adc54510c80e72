"""Encode new images with the encoder of a store."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import SILENT, NoteCallback, ProgressCallback, ProgressReporter
from openset_oracle.datasets.directories import load_listing, open_listing
from openset_oracle.datasets.directory_layout import list_unlabelled_files
from openset_oracle.datasets.images import convert_channels
from openset_oracle.datasets.preprocessing import Preprocessing, parse_preprocessing
from openset_oracle.extraction.named_model import PREPROCESSING_KEY, encode_with_pretrained
from openset_oracle.extraction.options import EncodingOptions
from openset_oracle.extraction.pretrained import load_pretrained
from openset_oracle.extraction.trained_run import load_run_model
from openset_oracle.featurestore.encoder_source import (
    ENCODER_KEY,
    EncoderSource,
    describe_encoder,
    list_encoder_ids,
)
from openset_oracle.featurestore.model_probe import check_probe
from openset_oracle.featurestore.reader import open_store
from openset_oracle.featurestore.schema import ROW_ARRAY_NAMES
from openset_oracle.featurestore.score_settings import SCORES_KEY, format_scores
from openset_oracle.training.devices import isolate_torch_state, resolve_device
from openset_oracle.training.features import encode_new_rows
from openset_oracle.training.network_scores.runs import load_scorer
from openset_oracle.training.network_scores.scorer import NetworkScorer
from openset_oracle.training.networks.model import Model
from openset_oracle.training.weights import read_preprocessing

type ImagePaths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def encode_images(
    store: str | os.PathLike[str],
    images: ImagePaths,
    *,
    device: str | None = None,
    progress: ProgressCallback = SILENT.progress,
    note: NoteCallback = SILENT.note,
) -> dict[str, np.ndarray]:
    """Return the input of `predict` for images: `latents`, `ids`, and a run's stored errors and scores.

    It has `logits` too if the store has the model's own logits in place of a head. `oracle_encoder` names
    the encoder, so that a detector of another one rejects the rows.

    Args:
        store: A store of `oracle train` with its weights file beside it, or of a pretrained image model.
        images: An image file or a directory, or several of them.
        device: "cpu", "cuda" or "cuda:N". The default is a usable NVIDIA GPU, or else the CPU.
        progress: Called with a task's name, its completed fraction and a detail.
        note: Called with each message for the user.
    """
    opened_store = open_store(store)
    encoder = describe_encoder(opened_store)
    if encoder.weights is not None:
        encoder = encoder.select_scores(opened_store.provenance.get(SCORES_KEY, {}))
    return encode_new_images(encoder, images, device, ProgressReporter(progress, note))


def encode_new_images(
    encoder: EncoderSource, images: ImagePaths, device: str | None, reporter: ProgressReporter
) -> dict[str, np.ndarray]:
    """Like `encode_images` with `images` and `device`, for any `encoder`. `reporter` gets the progress."""
    resolved_device, provenance = resolve_device(device, reporter.note), encoder.provenance
    sources = [images] if isinstance(images, str | os.PathLike) else images
    is_user_module = "model" in provenance
    if is_user_module or (encoder.weights is None and "pretrained" not in provenance):
        raise InputError(
            "the encoder is not available: the file neither names nor carries it. Pass latents from that "
            "encoder, not images."
        )
    if "pretrained" in provenance and (settings := provenance.get(SCORES_KEY)):
        raise InputError(
            f"{next(iter(settings))} scores new images only with the weights of an `oracle train` run. Add "
            f"them to a store with `oracle extract --unknown IMAGES --scores {format_scores(settings)}`, and "
            "pass that store."
        )
    listing = list_unlabelled_files([Path(source).expanduser() for source in sources])
    ids = np.array([file.path for file in listing.files])
    rows = np.arange(len(ids))
    precision = str(provenance.get("precision", "float32"))
    options = EncodingOptions(resolved_device, precision, None, Path(tempfile.gettempdir()), reporter)
    with isolate_torch_state(resolved_device, seed=0):
        if "pretrained" in provenance:
            image_files = open_listing(
                listing, parse_preprocessing(provenance.get(PREPROCESSING_KEY)), reporter
            )
            pretrained = load_pretrained(str(provenance["pretrained"]), provenance.get("image_size"))
            if pretrained.probe:
                check_probe(provenance, pretrained.probe)
            if not image_files.preprocessing.is_recorded:
                pretrained = pretrained.remove_classifier()
            if encoder.logit_names is not None:
                pretrained = pretrained.select_logits(encoder.logit_names)
            outputs = encode_with_pretrained(pretrained, options, image_files, rows)
            arrays = {name: array.read() for name, array in outputs.items()}
        else:
            model, preprocessing, scorer = _load_weights(encoder, resolved_device)
            pixels = load_listing(
                listing, model.config.image_size, preprocessing, options.scratch_directory, reporter
            ).pixels
            pixels = convert_channels(pixels, model.config.channel_count)
            arrays = encode_new_rows(model, pixels, rows, [], options.scratch_directory, reporter, scorer)
            arrays.pop("logits", None)  # `predict` computes them with the head.
    identifiers = {"ids": ids, ENCODER_KEY: np.array(list_encoder_ids(provenance))}
    return {name: arrays[name] for name in ROW_ARRAY_NAMES if name in arrays} | identifiers


def _load_weights(
    encoder: EncoderSource, device: torch.device
) -> tuple[Model, Preprocessing, NetworkScorer | None]:
    with tempfile.TemporaryDirectory() as directory:
        path = (
            encoder.weights if isinstance(encoder.weights, Path) else Path(directory, "encoder.safetensors")
        )
        if isinstance(encoder.weights, np.ndarray):
            encoder.weights.tofile(path)
        model = load_run_model(path, encoder.provenance).to(device)
        scorer = load_scorer(path, model, encoder.provenance.get(SCORES_KEY, ()))
        return model, read_preprocessing(path), scorer
