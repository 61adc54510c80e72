"""The resolved inputs of a training run."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from openset_oracle.datasets.images import ArrayDataset
from openset_oracle.datasets.outliers import OutlierSet
from openset_oracle.datasets.partitions import Partition
from openset_oracle.training.batches import BatchLoader
from openset_oracle.training.config import Recipe
from openset_oracle.training.networks.architectures import ARCHITECTURES
from openset_oracle.training.networks.model import Model, ModelConfig
from openset_oracle.training.networks.pretrained import get_pretrained_input
from openset_oracle.training.objectives import OBJECTIVES, Objective

# These settings select how a step is executed, not what it computes.
_EXECUTION_SETTINGS = ("cuda_graph", "compile")
# The input normalization is estimated from about this many pixels.
_NORMALIZATION_PIXEL_COUNT = 2**21
_MIN_CHANNEL_STD = 0.01


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """All that is decided before training starts.

    Attributes:
        images: The data set.
        partition: The rule that assigned the images to splits.
        rows: The image indices of each split.
        known_classes: The sorted indices of the known classes.
        trained_classes: The known classes, or every class for an oracle representation.
        objective_name: A key of `OBJECTIVES`.
        recipe_name: The key of `RECIPES` that `recipe` is derived from.
        recipe: The settings, with all overrides applied.
        seed: The seed of the weights, the batch order and the augmentation.
        outliers: The auxiliary outliers, if the objective uses any.
        group: The value of --group, from which `images.groups` was resolved.
        pretrained_input_size: The size that a pretrained network resizes the images to, or 0.
        unknown_sets: Further data sets, whose rows are added to the store. They do not affect training.
    """

    images: ArrayDataset
    partition: Partition
    rows: dict[str, np.ndarray]
    known_classes: np.ndarray
    trained_classes: np.ndarray
    objective_name: str
    recipe_name: str
    recipe: Recipe
    seed: int
    outliers: OutlierSet | None = None
    group: str | None = None
    pretrained_input_size: int = 0
    unknown_sets: tuple[ArrayDataset, ...] = ()

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.objective_name]

    @property
    def outlier_digests(self) -> np.ndarray | None:
        return self.outliers.images.digests[self.outliers.rows] if self.outliers else None

    def get_class_names(self, classes: np.ndarray) -> list[str]:
        """Return the name of each class index in `classes`."""
        return [self.images.classes[index] for index in classes]

    def get_targets(self, rows: np.ndarray) -> np.ndarray:
        """Return the logit column of each of `rows`, which must be of trained classes."""
        return np.searchsorted(self.trained_classes, self.images.labels[rows])

    def create_loader(self, rows: np.ndarray, device: torch.device) -> BatchLoader:
        """Return a loader of the images `rows` and their targets on `device`."""
        return BatchLoader(self.images.pixels, rows, self.get_targets(rows), device)

    def _compute_normalization(self) -> tuple[list[float], list[float]]:
        """Return the mean and the standard deviation of each input channel."""
        if self.recipe.is_pretrained:
            # These have three channels, to which normalization broadcasts a grayscale image.
            pretrained_input = get_pretrained_input(self.recipe.network)
            return pretrained_input.mean, pretrained_input.std
        train_rows = self.rows["train"]
        _, image_size, _, channel_count = self.images.pixels.shape
        stride = math.ceil(len(train_rows) * image_size**2 / _NORMALIZATION_PIXEL_COUNT)
        sample = self.images.pixels[train_rows[::stride]].reshape(-1, channel_count) / 255
        return sample.mean(axis=0).tolist(), np.maximum(sample.std(axis=0), _MIN_CHANNEL_STD).tolist()

    def create_model(self, load_pretrained: bool = True) -> Model:
        """Return the initial model, from torch's global generator and, if `load_pretrained`, from timm."""
        objective, class_count = self.objective, len(self.trained_classes)
        _, image_size, _, channel_count = self.images.pixels.shape
        mean, std = self._compute_normalization()
        config = ModelConfig(
            network=self.recipe.network,
            width=self.recipe.width,
            image_size=image_size,
            channel_count=channel_count,
            mean=mean,
            std=std,
            class_count=class_count if objective.has_head else 0,
            embedding_width=self.recipe.embedding if objective.has_embedding else 0,
            has_decoder=objective.has_decoder,
            has_projection=objective.has_projection,
            outlier_class_count=len(self.outliers.classes)
            if self.outliers and objective.has_outlier_head
            else 0,
            has_head_bias=self.recipe.is_pretrained
            or ARCHITECTURES[self.recipe.network].has_head_bias
            or objective.is_one_vs_rest
            or objective.has_fitted_head,
            latent_temperature=self.recipe.temperature if objective.normalizes_head_input else 0,
            has_rotation_head=objective.has_rotation_head,
            pretrained_input_size=self.pretrained_input_size,
            prototype_width=self.recipe.embedding if objective.has_prototypes else 0,
        )
        model = Model(config, load_pretrained)
        if model.head is not None and objective.is_one_vs_rest:
            # Start at the classes' base rate. With a zero bias, the negatives dominate the first steps.
            torch.nn.init.constant_(model.head.bias, -math.log(class_count - 1))
        return model

    def compute_identity(self) -> dict[str, Any]:
        """Return the inputs that determine the result.

        Checkpoints record them, and their digest names a study's stores. Changing a key or a value's type
        therefore invalidates existing checkpoints and studies.
        """
        identity: dict[str, Any] = {
            "data": self.images.fingerprint,
            "rows": {split: zlib.crc32(rows.astype("<i8").data) for split, rows in self.rows.items()},
            "classes": self.trained_classes.tolist(),
            "objective": self.objective_name,
            "seed": self.seed,
        }
        if self.outliers:
            identity["outliers"] = self.outliers.compute_checksum()
        if self.pretrained_input_size:
            identity["input_size"] = self.pretrained_input_size
        settings = self.recipe.serialize()
        return identity | {key: value for key, value in settings.items() if key not in _EXECUTION_SETTINGS}
