"""Validate the options of `train`, and resolve them to a `Plan`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.parameters import check_integer
from openset_oracle.common.progress import SILENT, ProgressReporter
from openset_oracle.datasets.added_unknowns import add_unknowns
from openset_oracle.datasets.class_splits import select_known_classes
from openset_oracle.datasets.groups import add_groups
from openset_oracle.datasets.loader import DatasetLoader
from openset_oracle.datasets.outliers import select_outliers
from openset_oracle.datasets.partitions import Partition, split_rows
from openset_oracle.datasets.sources import BUILT_IN_DATASETS
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.classes import ClassSelection
from openset_oracle.featurestore.schema import Split, Store
from openset_oracle.training.config import Recipe, make_recipe, resolve_batch_size_and_epochs
from openset_oracle.training.features import HIDDEN_LAYER
from openset_oracle.training.networks.pretrained import get_pretrained_input
from openset_oracle.training.objectives import OBJECTIVES, check_objective
from openset_oracle.training.plan import Plan
from openset_oracle.training.provenance import build_provenance


class ValidatedOptions(NamedTuple):
    recipe: Recipe
    partition: Partition
    image_size: int | None
    outlier_sample_count: int | None
    group: str | None
    pretrained_input_size: int


def validate_options(
    dataset: str,
    *,
    objective: str,
    settings: Mapping[str, Any],
    recipe: str = "quick",
    partition: str = "pooled",
    partition_seed: int = 0,
    balance: bool = False,
    image_size: int | None = None,
    outliers: str | None = None,
    outlier_samples: int | None = None,
    group: str | None = None,
) -> ValidatedOptions:
    """Validate the options that do not depend on the images. Each parameter is that of `train`."""
    resolved_partition = Partition(partition, check_integer("partition_seed", partition_seed), bool(balance))
    if image_size is not None:
        image_size = check_integer("image_size", image_size, 8, 1024)
    resolved_recipe = make_recipe(recipe, objective, dataset, settings)
    check_objective(objective, settings)
    pretrained_input_size = 0
    if resolved_recipe.is_pretrained:
        if OBJECTIVES[objective].has_decoder:
            raise InputError(
                f"objective {objective} requires a decoder, which {resolved_recipe.network} does not have. "
                "Use --objective softmax, or another network."
            )
        default_size = get_pretrained_input(resolved_recipe.network).size
        pretrained_input_size = image_size or default_size
        # The network enlarges the small images of a built-in data set, one batch at a time.
        image_size = None if dataset in BUILT_IN_DATASETS else pretrained_input_size
    uses_outliers = OBJECTIVES[objective].uses_outliers
    if uses_outliers and outliers is None:
        raise InputError(
            f"objective {objective} trains with outliers. Specify them, as in --outliers cifar100:whale,wolf"
        )
    if not uses_outliers and (outliers is not None or outlier_samples is not None):
        names = " or ".join(name for name, candidate in OBJECTIVES.items() if candidate.uses_outliers)
        raise InputError(f"objective {objective} takes no outliers. They require --objective {names}.")
    if outlier_samples is not None:
        outlier_samples = check_integer("outlier_samples", outlier_samples, minimum=1)
    return ValidatedOptions(
        resolved_recipe, resolved_partition, image_size, outlier_samples, group, pretrained_input_size
    )


def check_layer(objective: str, layer: str | None) -> None:
    """Raise an `InputError` if `layer` is given and a run of `objective` does not store it."""
    if layer is not None and (layer != HIDDEN_LAYER or not OBJECTIVES[objective].has_embedding):
        raise InputError(
            f"objective {objective} stores no layer '{layer}'. The only stored layer is {HIDDEN_LAYER}, "
            "of objective triplet."
        )


def make_plan(
    dataset: str,
    loader: DatasetLoader,
    reporter: ProgressReporter,
    *,
    known: ClassSelection | None,
    all_classes: bool,
    seed: int,
    objective: str,
    recipe: str = "quick",
    exposed: Collection[str] | None = None,
    unknown: Sequence[str] = (),
    **options: Any,
) -> Plan:
    """Load the images, and resolve the classes, splits, outliers and recipe of a run.

    Args:
        dataset: A built-in data set's name or a directory, as `normalize_dataset_name` returns it.
        loader: Loads and caches the images.
        reporter: Receives diagnostics about the selected rows.
        known: The known classes, or None for the data set's default.
        all_classes: Whether to train on every class.
        seed: The seed of the run, which also samples the outliers.
        objective: A key of `OBJECTIVES`.
        recipe: A key of `RECIPES`.
        exposed: The names of the outlier classes to train on, or None for all of them.
        unknown: The data sets that are entirely unknown, each named as `dataset` is.
        options: The other keywords of `validate_options`.
    """
    seed = check_integer("seed", seed)
    validated = validate_options(dataset, objective=objective, recipe=recipe, **options)
    images = add_groups(loader.load_dataset(dataset, validated.image_size), validated.group, reporter)
    known_classes = select_known_classes("all" if known is None and unknown else known, images)
    trained_classes = np.arange(len(images.classes)) if all_classes else known_classes
    if len(trained_classes) < 2 and OBJECTIVES[objective].has_head:
        raise InputError(
            f"objective {objective} requires at least two known classes; got {len(trained_classes)}. "
            "Use --objective autoencoder, or hsc or compact with --outliers."
        )

    outliers = None
    if OBJECTIVES[objective].uses_outliers:
        if all_classes:
            raise InputError(
                "an oracle representation takes no outliers. Use --all-classes with --objective softmax."
            )
        pool = loader.load_outlier_pool(options["outliers"], dataset, validated.image_size)
        outliers = select_outliers(
            pool, images, known_classes, exposed, validated.outlier_sample_count, seed, reporter
        )
        if OBJECTIVES[objective].has_outlier_head and len(outliers.classes) < 2:
            raise InputError(
                f"objective {objective} requires at least two outlier classes; got {len(outliers.classes)}, "
                "with which the latents collapse to a point. Use --objective hsc."
            )

    excluded_classes = outliers.excluded_classes if outliers else ()
    rows = split_rows(images, validated.partition, known_classes, trained_classes, reporter, excluded_classes)
    train_row_count = len(rows["train"])
    if train_row_count < 2:
        raise InputError(f"training requires at least 2 train images; got {train_row_count}. Add images.")
    unknown_sets = loader.load_unknown_sets(tuple(unknown), dataset, validated.image_size)
    plan = Plan(
        images=images,
        partition=validated.partition,
        rows=rows,
        known_classes=known_classes,
        trained_classes=trained_classes,
        objective_name=objective,
        recipe_name=recipe,
        recipe=resolve_batch_size_and_epochs(validated.recipe, train_row_count),
        seed=seed,
        outliers=outliers,
        group=validated.group,
        pretrained_input_size=validated.pretrained_input_size,
        unknown_sets=tuple(
            add_groups(images, validated.group, reporter, require_match=False) for images in unknown_sets
        ),
    )
    if unknown:
        _check_unknown_sets(plan)
    return plan


def _check_unknown_sets(plan: Plan) -> None:
    """Add the unknown sets to a store of constant latents, which raises their errors before training."""

    def create_arrays(rows: np.ndarray) -> dict[str, Array]:
        return {"latents": Array.from_values(np.zeros((len(rows), 1), np.float32))}

    images = plan.images
    splits = {
        name: Split(images.labels[rows], create_arrays(rows), images.ids[rows], images.get_groups(rows))
        for name, rows in plan.rows.items()
    }
    store = Store(
        images.name, images.classes, splits, plan.trained_classes, provenance=build_provenance(plan)
    )
    for unknown_images in plan.unknown_sets:
        store = add_unknowns(
            store, unknown_images, create_arrays, plan.partition, SILENT, plan.outlier_digests
        )
