"""`train`: plan a run, train its model, and write its store and weights."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from openset_oracle.common.atomic_writes import check_output_path
from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import SILENT, NoteCallback, ProgressCallback, ProgressReporter
from openset_oracle.datasets.loader import DatasetLoader
from openset_oracle.datasets.sources import normalize_dataset_name
from openset_oracle.featurestore.classes import ClassSelection
from openset_oracle.featurestore.names import get_weights_path
from openset_oracle.featurestore.schema import LayerSelection
from openset_oracle.featurestore.score_settings import ScoreSettings
from openset_oracle.training.batches import BatchLoader
from openset_oracle.training.checkpoints import Checkpoint
from openset_oracle.training.devices import (
    describe_device,
    isolate_torch_state,
    resolve_device,
    resolve_precision,
)
from openset_oracle.training.features import add_unknown_images, build_store
from openset_oracle.training.layer_outputs import resolve_layers
from openset_oracle.training.loop import DivergenceError, Loaders, plan_phases, run_training_loop
from openset_oracle.training.network_scores.runs import add_run_scores, check_plan_scores, serialize_scorer
from openset_oracle.training.network_scores.settings import ScoreSelection, parse_scores
from openset_oracle.training.networks.model import Model
from openset_oracle.training.plan import Plan
from openset_oracle.training.planning import make_plan
from openset_oracle.training.provenance import build_provenance
from openset_oracle.training.stepping import TrainStep
from openset_oracle.training.weights import (
    compute_weights_checksum,
    serialize_model,
    write_run,
)


def train(
    dataset: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    known: ClassSelection | None = None,
    unknown: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    all_classes: bool = False,
    objective: str = "softmax",
    outliers: str | os.PathLike[str] | None = None,
    outlier_samples: int | None = None,
    recipe: str = "quick",
    epochs: int | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    partition: str = "pooled",
    partition_seed: int = 0,
    group: str | None = None,
    balance: bool = False,
    image_size: int | None = None,
    layers: LayerSelection | None = None,
    scores: ScoreSelection | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    device: str | None = None,
    force: bool = False,
    progress: ProgressCallback = SILENT.progress,
    note: NoteCallback = SILENT.note,
) -> Path:
    """Train an encoder, write its store and weights, and return the store's path.

    An interrupted run resumes from its checkpoint when it is called again with the same arguments.

    Args:
        dataset: A built-in data set, a directory of images, or a labelled list.
        output: The path of the store. The weights are written beside it, as a .safetensors file.
        known: The known classes: names, indices, or a class split such as "neal:0".
        unknown: Further data sets that are entirely unknown. With them, `known` defaults to all classes.
        all_classes: Whether to train on every class, which gives the oracle representation.
        objective: The name of the training objective.
        outliers: The auxiliary outliers of compact, hsc and oe, as "DATASET" or "DATASET:CLASS,CLASS".
        outlier_samples: The number of outliers, sampled evenly from their classes. The default is all.
        recipe: "quick", "paper", "strong" or "vaze".
        epochs: Short for `settings={"epochs": epochs}`.
        settings: Overrides of the recipe's settings, as with `--set`.
        seed: The seed of the weights, the batch order and the augmentation.
        partition: "pooled", "official" or "openood".
        partition_seed: The seed that assigns images to splits.
        group: What must stay in one split: a regular expression for the images' paths, a column of the
            labels table, or "none". The default is the subdirectories of each class.
        balance: Whether to add unknown rows to val and test until they equal the known rows in number.
        image_size: The height and width that images are resized to. The default is their own, up to 64.
        layers: "all" to store the pooled output of every block too, or the names of submodules.
        scores: Detectors that run the network, whose scores are stored: "odin", "gram" or "mc-dropout",
            with settings as in "odin:epsilon=0.002,gram".
        data_dir: The directory of the built-in data sets.
        device: "cpu", "cuda" or "cuda:N". The default is a usable NVIDIA GPU, or else the CPU.
        force: Whether to replace an existing store, its weights, and another run's checkpoint.
        progress: Called with a task's name, its completed fraction and a detail.
        note: Called with each message for the user.

    Raises:
        InputError: If an argument or a file is invalid, or training diverges.
    """
    output_path, reporter = Path(output).expanduser(), ProgressReporter(progress, note)
    for path in (output_path, get_weights_path(output_path)):
        check_output_path(path, force)
    score_settings = parse_scores(scores)
    resolved_device = resolve_device(device, note)
    data_directory = None if data_dir is None else Path(data_dir).expanduser()
    overrides = dict(settings or {})
    if epochs is not None:
        overrides["epochs"] = epochs
    unknown_datasets = [unknown] if isinstance(unknown, str | os.PathLike) else unknown
    plan = make_plan(
        normalize_dataset_name(dataset),
        DatasetLoader(data_directory, output_path.parent, reporter),
        reporter,
        known=known,
        unknown=list(map(normalize_dataset_name, unknown_datasets)),
        all_classes=all_classes,
        seed=seed,
        objective=objective,
        outliers=None if outliers is None else normalize_dataset_name(outliers),
        outlier_samples=outlier_samples,
        recipe=recipe,
        settings=overrides,
        partition=partition,
        partition_seed=partition_seed,
        group=group,
        balance=balance,
        image_size=image_size,
    )
    run_plan(plan, output_path, resolved_device, force, reporter, layers, score_settings)
    return output_path


def run_plan(
    plan: Plan,
    output_path: Path,
    device: torch.device,
    force: bool,
    reporter: ProgressReporter,
    layers: LayerSelection | None = None,
    scores: ScoreSettings | None = None,
) -> None:
    """Train the model of a plan, and write its store and weights.

    Args:
        plan: The result of `make_plan`.
        output_path: The path of the store.
        device: The device to train on.
        force: Whether to replace existing files and another run's checkpoint.
        reporter: Receives progress and diagnostics.
        layers: As for `train`.
        scores: The result of `parse_scores`.
    """
    scores = scores or {}
    check_plan_scores(plan, scores)
    layer_names = []
    if layers is not None:  # They are validated before training.
        with torch.random.fork_rng([]):
            layer_names = resolve_layers(plan.create_model(load_pretrained=False), layers, "encoder")
    plan = replace(plan, recipe=resolve_precision(plan.recipe, device))
    checkpoint_path = get_weights_path(output_path).with_suffix(".checkpoint.safetensors")
    checkpoint = Checkpoint(checkpoint_path, plan.compute_identity(), force, reporter)
    reporter.emit(_describe_run(plan, device))
    try:
        with isolate_torch_state(device, plan.seed):
            model, training_record = train_model(plan, device, checkpoint, reporter)
            store = build_store(plan, model, layer_names, output_path, reporter)
    except DivergenceError as error:
        checkpoint.remove()
        suggested_rate = plan.recipe.learning_rate / 10
        raise InputError(
            f"{error}, so no store was written. Try --set learning_rate={suggested_rate:g}"
        ) from None
    provenance = (
        build_provenance(plan, scores) | training_record | {"weights": compute_weights_checksum(model)}
    )
    store = replace(store, provenance=provenance)
    with isolate_torch_state(device, plan.seed):
        store, scorer = add_run_scores(store, model, plan.images.pixels, plan.rows, scores, reporter)
        for images in plan.unknown_sets:
            store = add_unknown_images(
                store, model, images, plan.outlier_digests, output_path.parent, reporter, scorer
            )
    weights = serialize_model(
        model,
        plan.get_class_names(plan.trained_classes),
        plan.outlier_digests,
        plan.images.preprocessing,
        serialize_scorer(scorer),
    )
    write_run(store, weights, output_path, force)
    checkpoint.remove()


def train_model(
    plan: Plan, device: torch.device, checkpoint: Checkpoint, reporter: ProgressReporter
) -> tuple[Model, dict[str, Any]]:
    """Return the trained model and the provenance entries of its training. See `run_plan` for parameters."""
    model = plan.create_model().to(device)
    train_loader = plan.create_loader(plan.rows["train"], device)
    val_loader = _create_validation_loader(plan, device, reporter)
    outlier_loader = None
    if outliers := plan.outliers:
        outlier_loader = BatchLoader(outliers.images.pixels, outliers.rows, outliers.targets, device)
    loaders = Loaders(train_loader, val_loader, outlier_loader)
    phases = plan_phases(plan.objective, plan.recipe)
    train_step = TrainStep(model, plan.recipe)
    state = run_training_loop(train_step, phases, loaders, plan.seed, checkpoint, reporter)
    return model, {
        "device": describe_device(device),
        "seconds": round(state.elapsed_seconds, 2),
        "curve": state.serialize_curve(),
    }


def _describe_run(plan: Plan, device: torch.device) -> Diagnostic:
    template = "Training on {image_count:count:image} of {class_names:list:10}"
    if plan.outliers:
        template += ", and {outlier_count:count:outlier} of {outlier_names:list:10}"
    template += ": {objective}, {network}, {epoch_count:count:epoch}, {precision} on {device}."
    return Diagnostic(
        "training-started",
        template,
        image_count=len(plan.rows["train"]),
        class_names=plan.get_class_names(plan.trained_classes),
        outlier_count=len(plan.outliers.rows) if plan.outliers else 0,
        outlier_names=plan.outliers.names if plan.outliers else [],
        objective=plan.objective_name,
        network=plan.recipe.network,
        epoch_count=plan_phases(plan.objective, plan.recipe)[-1].epochs.stop,
        precision=plan.recipe.precision,
        device=describe_device(device),
    )


def _create_validation_loader(
    plan: Plan, device: torch.device, reporter: ProgressReporter
) -> BatchLoader | None:
    """Return the val rows of the trained classes, if the objective selects its best epoch with them."""
    if not plan.objective.has_embedding or plan.recipe.ema:
        return None
    val_rows = plan.rows.get("val", np.empty(0, int))
    rows = val_rows[np.isin(plan.images.labels[val_rows], plan.trained_classes)]
    class_count = len(set(plan.images.labels[rows]))
    # A triplet requires two classes, one of which has two rows.
    if not 1 < class_count < len(rows):
        reporter.emit(
            Diagnostic(
                "best-epoch-not-selected",
                "Using the last epoch's weights: the val split has {row_count:count:row} of "
                "{class_count:count:trained class}, too few to select the best epoch.",
                row_count=len(rows),
                class_count=class_count,
            )
        )
        return None
    return plan.create_loader(rows, device)
