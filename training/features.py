"""Compute the features of a trained `Model`, and assemble the store of its run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from openset_oracle.common.progress import ProgressReporter
from openset_oracle.datasets.added_unknowns import add_unknowns
from openset_oracle.datasets.images import ArrayDataset
from openset_oracle.featurestore.arrays import MAX_MAGNITUDE, Array
from openset_oracle.featurestore.linear_head import fit_head
from openset_oracle.featurestore.schema import Head, Split, Store
from openset_oracle.training.augmentation import append_rotations
from openset_oracle.training.batches import BatchLoader
from openset_oracle.training.encoding import (
    PreallocatedBuffer,
    choose_pretrained_batch_size,
    encode_batches,
    use_evaluation_mode,
)
from openset_oracle.training.heads import compute_logits, convert_to_head
from openset_oracle.training.layer_outputs import LayeredEncoder
from openset_oracle.training.loop import DivergenceError
from openset_oracle.training.network_scores.scorer import NetworkScorer
from openset_oracle.training.networks.model import Model, to_float_images
from openset_oracle.training.objectives import compute_rotation_errors
from openset_oracle.training.plan import Plan
from openset_oracle.training.provenance import read_partition

HIDDEN_LAYER = "triplet-1"
_HIDDEN_ARRAY = f"layers/{HIDDEN_LAYER}"
# These networks keep the full resolution for longer than pretrained ones, so their batches are smaller.
_PIXELS_PER_BATCH = {"cpu": 128 * 32 * 32, "cuda": 512 * 32 * 32}

type ArraysBySplit = dict[str, dict[str, np.ndarray]]


@dataclass(frozen=True)
class ModelEncoder:
    """The `Encoder` of a `Model`. It takes uint8 pixels on the model's device."""

    model: Model

    def activate(self) -> AbstractContextManager[None]:
        return use_evaluation_mode(self.model)

    def encode_batch(self, pixels: Tensor, /) -> dict[str, Tensor]:
        images = to_float_images(pixels)
        has_rotation_head, upright_rows = self.model.rotation_head is not None, slice(len(images))
        outputs = self.model(append_rotations(images) if has_rotation_head else images)
        tensors = {"latents": outputs.latents[upright_rows]}
        # The head of an embedding or of prototypes is fitted on these latents, so its logits come later.
        if self.model.embedder is not None:
            tensors[_HIDDEN_ARRAY] = outputs.hidden
        elif self.model.head is not None and self.model.prototype_head is None:
            tensors["logits"] = outputs.logits[upright_rows]
        if has_rotation_head:
            tensors["rotation_error"] = compute_rotation_errors(outputs.rotation_logits)
        if self.model.decoder is not None:
            tensors["reconstruction_error"] = (outputs.reconstructions - images).square().mean(dim=(1, 2, 3))
            tensors["reconstructions"] = (outputs.reconstructions * 255).round().byte().permute(0, 2, 3, 1)
        return tensors


def _iter_pixel_batches(model: Model, pixels: np.ndarray, rows: np.ndarray) -> Iterator[Tensor]:
    loader = BatchLoader(pixels, rows, np.zeros(len(rows), int), model.device)
    if input_size := model.config.pretrained_input_size:
        batch_size = choose_pretrained_batch_size(model, model.device, input_size**2)
    else:
        batch_size = max(1, _PIXELS_PER_BATCH[model.device.type] // model.config.image_size**2)
    return (batch_pixels for batch_pixels, _ in loader.iter_batches(np.arange(len(rows)), batch_size))


def iter_image_batches(model: Model, pixels: np.ndarray, rows: np.ndarray) -> Iterator[Tensor]:
    """Yield `pixels[rows]` as batches of inputs of `model`, on its device."""
    return map(to_float_images, _iter_pixel_batches(model, pixels, rows))


def compute_features(
    model: Model,
    pixels: np.ndarray,
    rows: np.ndarray,
    scratch_directory: Path,
    on_batch: Callable[[int], None],
    layer_names: Sequence[str] = (),
) -> dict[str, np.ndarray]:
    """Encode `pixels[rows]` in order, and return the arrays by their names in a store.

    Args:
        model: The model, on the device that runs it.
        pixels: uint8 images of the model's size and channel count.
        rows: The indices of the images to encode.
        scratch_directory: Holds the reconstructions if they are large.
        on_batch: Called after each batch with its row count.
        layer_names: The submodules whose pooled outputs are returned too.
    """
    return encode_batches(
        LayeredEncoder(ModelEncoder(model), model, layer_names),
        _iter_pixel_batches(model, pixels, rows),
        lambda _: PreallocatedBuffer(len(rows), scratch_directory),
        on_batch,
    )


def encode_new_rows(
    model: Model,
    pixels: np.ndarray,
    rows: np.ndarray,
    layer_names: Sequence[str],
    scratch_directory: Path,
    reporter: ProgressReporter,
    scorer: NetworkScorer | None = None,
) -> dict[str, np.ndarray]:
    """Like `compute_features`, for a finished `model`: with a fitted head's logits and `scorer`'s scores."""
    advance = reporter.create_counter("encoding", len(rows))
    arrays = compute_features(model, pixels, rows, scratch_directory, advance, layer_names)
    if "logits" not in arrays and (head := convert_to_head(model.head)):
        arrays["logits"] = compute_logits(head, arrays["latents"])
    if scorer:
        arrays |= scorer.compute_arrays(partial(iter_image_batches, model, pixels), rows, reporter)
    return arrays


def add_unknown_images(
    store: Store,
    model: Model,
    images: ArrayDataset,
    outlier_digests: np.ndarray | None,
    scratch_directory: Path,
    reporter: ProgressReporter,
    scorer: NetworkScorer | None = None,
) -> Store:
    """Return the `store` of a run, with further unknown classes.

    Args:
        store: The run's store, with its provenance.
        model: The run's model.
        images: The data set to add, with the model's image size and channel count.
        outlier_digests: As for `add_unknowns`.
        scratch_directory: As for `compute_features`.
        reporter: Receives progress and diagnostics.
        scorer: Computes the network scores that `store` has, if any.
    """
    layer_names = [name for name in store.layers if name != HIDDEN_LAYER]

    def encode_rows(rows: np.ndarray) -> dict[str, Array]:
        arrays = {}
        for name, values in encode_new_rows(
            model, images.pixels, rows, layer_names, scratch_directory, reporter, scorer
        ).items():
            array = Array.from_values(values, name)
            # `to_float` rejects non-finite values when the store is written. Reconstructions stay uint8.
            arrays[name] = array.to_float() if values.dtype.kind == "f" else array
        return arrays

    return add_unknowns(
        store, images, encode_rows, read_partition(store.provenance), reporter, outlier_digests
    )


def build_store(
    plan: Plan, model: Model, layer_names: Sequence[str], output_path: Path, reporter: ProgressReporter
) -> Store:
    """Encode every split of `plan`, with `layer_names`. If the loss ignores `model.head`, this fits it."""
    images = plan.images
    advance = reporter.create_counter("encoding", sum(map(len, plan.rows.values())))
    arrays = {
        split: compute_features(model, images.pixels, rows, output_path.parent, advance, layer_names)
        for split, rows in plan.rows.items()
    }
    _check_finite(arrays)

    layer_heads = {}
    if plan.objective.has_embedding:
        layer_heads[HIDDEN_LAYER] = _fit_train_head(plan, arrays["train"][_HIDDEN_ARRAY], reporter)
    if model.head is not None and plan.objective.has_fitted_head:
        fitted_head = _fit_train_head(plan, arrays["train"]["latents"], reporter)
        model.head.load_state_dict(
            {"weight": torch.from_numpy(fitted_head.weight), "bias": torch.from_numpy(fitted_head.bias)}
        )
        for split_arrays in arrays.values():
            split_arrays["logits"] = compute_logits(fitted_head, split_arrays["latents"])

    splits = {}
    for split, rows in plan.rows.items():
        store_arrays = {name: Array.from_values(values) for name, values in arrays[split].items()}
        splits[split] = Split(images.labels[rows], store_arrays, images.ids[rows], images.get_groups(rows))
    head = convert_to_head(model.head)
    return Store(
        name=str(output_path),
        classes=images.classes,
        splits=splits,
        known=plan.trained_classes,
        head=head,
        layer_heads=layer_heads,
        logit_classes=plan.trained_classes if head else None,
        one_vs_rest=plan.objective.is_one_vs_rest,
        trained_classes=plan.trained_classes,
        trained_ids=images.ids[plan.rows["train"]],
    )


def _check_finite(arrays: ArraysBySplit) -> None:
    for split, split_arrays in arrays.items():
        for name, values in split_arrays.items():
            if values.dtype.kind == "f" and not np.abs(values).max() <= MAX_MAGNITUDE:
                raise DivergenceError(f"{split}/{name} has values that are not finite or too large")


def _fit_train_head(plan: Plan, train_latents: np.ndarray, reporter: ProgressReporter) -> Head:
    targets = plan.get_targets(plan.rows["train"])
    return fit_head(train_latents, targets, len(plan.trained_classes), reporter)
