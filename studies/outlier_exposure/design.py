"""Validate an exposure study against its data, and resolve its targets and outlier classes."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.detectors.registry import Input
from openset_oracle.detectors.requests import parse_requests
from openset_oracle.detectors.requirements import STORED_INPUTS
from openset_oracle.featurestore.classes import format_class_list
from openset_oracle.studies.execution.workspace import Workspace
from openset_oracle.studies.outlier_exposure.config import ExposureConfig

if TYPE_CHECKING:
    from openset_oracle.training.plan import Plan


class StudyDesign(NamedTuple):
    """The properties of a study that require torch and the images. plan.json caches them as a list.

    Attributes:
        targets: The known classes of each target, as a class list.
        class_sizes: The image count of each outlier class.
        excluded_classes: The data set's classes that are outlier classes, and thus not unknowns.
        detector: The detector of the arms that use the study's objective.
        min_class_count: The number of outlier classes that the objective requires.
        objective_settings: The overridden settings that belong to the objective, and not to `hsc`.
    """

    targets: list[str]
    class_sizes: dict[str, int]
    excluded_classes: list[str]
    detector: str
    min_class_count: int
    objective_settings: list[str]

    @property
    def outlier_classes(self) -> list[str]:
        return list(self.class_sizes)

    @property
    def smallest_class(self) -> str:
        return min(self.class_sizes, key=self.class_sizes.__getitem__)


def resolve_design(config: ExposureConfig, workspace: Workspace) -> StudyDesign:
    """Return the design of `config`, from the plan cache of `workspace` if that is current."""
    published_classes = [[entry.target, entry.without, entry.against] for entry in config.published]
    inputs = [config.training_options, config.known, config.select, config.detector, published_classes]
    fields = workspace.get_or_compute(
        inputs, [config.training_options], lambda: _compute_design(config, workspace)
    )
    return StudyDesign(*fields)


def _compute_design(config: ExposureConfig, workspace: Workspace) -> StudyDesign:
    from openset_oracle.training.config import normalize_setting_name
    from openset_oracle.training.objectives import OBJECTIVES
    from openset_oracle.training.planning import validate_options

    options = config.training_options
    validated = validate_options(**{key: value for key, value in options.items() if key != "all_classes"})
    objective = OBJECTIVES[options["objective"]]
    loader = workspace.get_loader()
    images = loader.load_dataset(options["dataset"], validated.image_size)
    pool = loader.load_outlier_pool(options["outliers"], options["dataset"], validated.image_size)

    if objective.has_head and not config.known:
        raise InputError(f"{options['objective']} requires at least two known classes. Give --known A,B,...")
    trainable_labels = set(images.labels[images.origins == "train"].tolist()) - set(pool.overlapping_classes)
    targets = config.known or [
        format_class_list([images.classes[label]]) for label in sorted(trainable_labels)
    ]
    if not targets:
        raise InputError(f"every class of {images.name} is an outlier class. List only some in --outliers.")
    plans = [workspace.make_training_plan(options | {"known": target, "seed": 0}) for target in targets]
    for plan in plans:
        _check_target(plan, pool.overlapping_classes, config.select)

    class_sizes = {pool.images.classes[label]: len(rows) for label, rows in pool.rows.items()}
    min_class_count = 2 if objective.has_outlier_head else 1
    _check_class_count(options["objective"], len(class_sizes), min_class_count)
    _check_detector(config, objective.has_head)
    _check_published_classes(config, images.classes, class_sizes)
    return StudyDesign(
        targets=list(
            dict.fromkeys(format_class_list(plan.get_class_names(plan.known_classes)) for plan in plans)
        ),
        class_sizes=class_sizes,
        excluded_classes=[images.classes[label] for label in pool.overlapping_classes],
        detector=config.detector or str(objective.detector),
        min_class_count=min_class_count,
        objective_settings=[
            name for name in options["settings"] if normalize_setting_name(name) in objective.setting_keys
        ],
    )


def _check_target(plan: "Plan", outlier_labels: Collection[int], uses_val_split: bool) -> None:
    if shared_labels := sorted(set(plan.known_classes.tolist()) & set(outlier_labels)):
        raise InputError(
            "a target cannot be an outlier class: "
            f"{format_list(plan.get_class_names(np.array(shared_labels)))}. "
            "List the other classes in --outliers, after a colon."
        )
    known_mask = np.isin(plan.images.labels[plan.rows.get("val", [])], plan.known_classes)
    if uses_val_split and (known_mask.all() or not known_mask.any()):
        raise InputError(
            "--select requires known and unknown val rows. Put images of each class in train or val."
        )


def _check_class_count(objective: str, class_count: int, min_class_count: int) -> None:
    if class_count <= min_class_count:
        hint = "Add classes, or use --objective hsc." if min_class_count > 1 else "Add classes."
        raise InputError(
            f"leaving one class out requires at least {min_class_count + 1} outlier classes with "
            f"{objective}; got {class_count}. {hint}"
        )


def _check_detector(config: ExposureConfig, has_logits: bool) -> None:
    if config.detector is None:
        return
    (request,) = parse_requests([config.detector])
    missing_inputs = set(STORED_INPUTS)
    if not has_logits:
        missing_inputs |= {Input.LOGITS, Input.RAW_LOGITS, Input.HEAD}
    if missing_inputs.intersection(request.method.requires):
        raise InputError(
            f"{request.text} requires {', '.join(request.method.requires)}, which "
            f"{config.training_options['objective']} does not store. Use -d centre or -d knn."
        )
    if config.select and request.fits_on_val:
        raise InputError("--select scores the val rows, so the detector must have reference=train.")


def _check_published_classes(
    config: ExposureConfig, dataset_classes: Collection[str], outlier_classes: Collection[str]
) -> None:
    for entry in config.published:
        for key, class_name, valid_names in [
            ("target", entry.target, dataset_classes),
            ("against", entry.against, dataset_classes),
            ("without", entry.without, outlier_classes),
        ]:
            if class_name is not None and class_name not in valid_names:
                raise InputError(
                    f"published.{key} must be one of {format_list(valid_names)}; got {class_name!r}."
                )
