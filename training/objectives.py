"""The training objectives. Each has a loss, and declares the model components that it requires."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from openset_oracle.common.errors import InputError
from openset_oracle.training.augmentation import ROTATION_COUNT
from openset_oracle.training.config import Recipe, normalize_setting_name
from openset_oracle.training.networks.model import ModelOutputs

# Distances between unit vectors are at most 2. A triplet with a masked distance therefore has a gap of at
# most -6, which ranks below every valid triplet and adds no loss.
_MASKED_DISTANCE = 8.0


class Batch(NamedTuple):
    """With outliers, the first half of the rows are known images and the second half are outliers.

    With a rotation head, `images` also has the rows of `append_rotations`, and the other fields do not.
    """

    images: Tensor  # The model's input, after augmentation.
    targets: Tensor  # The logit column of each image's class.
    mixup_weights: Tensor | None = None  # The weight of the previous row in each image, if Mixup is on.


# A loss must have static shapes and read no value on the host, so that a CUDA graph can replay it.
type LossFunction = Callable[[ModelOutputs, Batch, Recipe], Tensor]


def _get_target_probabilities(batch: Batch, class_count: int) -> Tensor:
    one_hot = (batch.targets[:, None] == torch.arange(class_count, device=batch.targets.device)).float()
    if batch.mixup_weights is None:
        return one_hot
    return torch.lerp(one_hot, one_hot.roll(1, 0), batch.mixup_weights[:, None])


def _compute_cross_entropy(logits: Tensor, batch: Batch, recipe: Recipe) -> Tensor:
    is_mixed = batch.mixup_weights is not None
    targets = _get_target_probabilities(batch, logits.shape[1]) if is_mixed else batch.targets
    return functional.cross_entropy(logits, targets, label_smoothing=recipe.label_smoothing)


def compute_softmax_loss(outputs: ModelOutputs, batch: Batch, recipe: Recipe) -> Tensor:
    """Cross-entropy, with the recipe's label smoothing."""
    return _compute_cross_entropy(outputs.logits, batch, recipe)


def compute_logitnorm_loss(outputs: ModelOutputs, batch: Batch, recipe: Recipe) -> Tensor:
    """Cross-entropy of the logits, normalized to the length 1 / temperature (Wei et al., 2022)."""
    return _compute_cross_entropy(functional.normalize(outputs.logits) / recipe.temperature, batch, recipe)


def compute_rotation_errors(rotation_logits: Tensor) -> Tensor:
    """Return each image's mean cross-entropy over its rotations, from the rows of `append_rotations`."""
    log_probabilities = rotation_logits.log_softmax(dim=1).unflatten(0, (ROTATION_COUNT, -1))
    return -log_probabilities.diagonal(dim1=0, dim2=2).mean(dim=1)


def compute_rotation_loss(outputs: ModelOutputs, batch: Batch, recipe: Recipe) -> Tensor:
    """Cross-entropy of the upright images, plus lambda times the rotation error (Hendrycks et al., 2019)."""
    class_loss = _compute_cross_entropy(outputs.logits[: len(batch.targets)], batch, recipe)
    return class_loss + recipe.lambda_ * compute_rotation_errors(outputs.rotation_logits).mean()


def compute_prototype_loss(outputs: ModelOutputs, batch: Batch, recipe: Recipe) -> Tensor:
    """Cross-entropy of the cosines to the prototypes, plus their orthogonality penalty (SpHOR)."""
    prototypes, class_count = outputs.prototypes, len(outputs.prototypes)
    class_loss = _compute_cross_entropy(
        outputs.projections @ prototypes.T / recipe.temperature, batch, recipe
    )
    exponents = (prototypes @ prototypes.T).square() / recipe.temperature
    exponents = exponents.masked_fill(torch.eye(class_count, device=prototypes.device) == 1, -math.inf)
    return class_loss + recipe.lambda_ * (exponents.logsumexp(dim=1) - math.log(class_count - 1)).sum()


def compute_bce_loss(outputs: ModelOutputs, batch: Batch, recipe: Recipe) -> Tensor:
    """One-vs-rest binary cross-entropy, summed over the classes."""
    targets = _get_target_probabilities(batch, outputs.logits.shape[1])
    return functional.binary_cross_entropy_with_logits(outputs.logits, targets, reduction="sum") / len(
        targets
    )


def compute_autoencoder_loss(outputs: ModelOutputs, batch: Batch, recipe: Recipe) -> Tensor:
    """Each image's summed squared error, plus lambda times its latent's squared norm."""
    squared_error = functional.mse_loss(outputs.reconstructions, batch.images, reduction="sum")
    return (squared_error + recipe.lambda_ * outputs.latents.square().sum()) / len(batch.images)


def compute_hybrid_loss(outputs: ModelOutputs, batch: Batch, recipe: Recipe) -> Tensor:
    """Cross-entropy plus lambda times the decoder's mean squared error."""
    squared_error = functional.mse_loss(outputs.reconstructions, batch.images)
    return compute_softmax_loss(outputs, batch, recipe) + recipe.lambda_ * squared_error


def compute_triplet_loss(outputs: ModelOutputs, batch: Batch, recipe: Recipe) -> Tensor:
    """The margin loss, averaged over the hardest triplets of the batch."""
    row_count = len(batch.targets)
    # The latents have unit length. The clamp keeps the gradient of the square root finite.
    distances = (2 - 2 * outputs.latents @ outputs.latents.T).clamp_min(1e-8).sqrt()
    is_same_class = batch.targets[:, None] == batch.targets
    is_off_diagonal = torch.eye(row_count, device=is_same_class.device) == 0
    positives = torch.where(is_same_class & is_off_diagonal, distances, -_MASKED_DISTANCE).flatten()
    negatives = torch.where(is_same_class, _MASKED_DISTANCE, distances).flatten()
    with torch.no_grad():
        # If a triplet is among the hardest, so is its anchor-positive pair with the nearest negative.
        negatives_by_anchor = negatives.view(row_count, row_count)
        nearest_negatives = negatives_by_anchor.amin(1, keepdim=True)
        pair_gaps = (positives.view(row_count, row_count) - nearest_negatives).flatten()
        pairs = pair_gaps.topk(min(recipe.triplets, row_count**2), sorted=False).indices
        anchors = pairs // row_count
        candidate_gaps = (positives[pairs, None] - negatives_by_anchor[anchors]).flatten()
        hardest = candidate_gaps.topk(min(recipe.triplets, len(candidate_gaps)), sorted=False).indices
        pair_indices, negative_indices = hardest // row_count, hardest % row_count
    positive_distances = positives.gather(0, pairs[pair_indices])
    negative_distances = negatives.gather(0, anchors[pair_indices] * row_count + negative_indices)
    gaps = positive_distances - negative_distances
    valid_count = (gaps > -_MASKED_DISTANCE / 2).sum()
    return (gaps + recipe.margin).relu().sum() / valid_count.clamp_min(1)


def compute_compact_loss(outputs: ModelOutputs, batch: Batch, recipe: Recipe) -> Tensor:
    """Cross-entropy over the outlier classes, plus lambda times the variance of the known latents."""
    known_latents = outputs.latents.chunk(2)[0]
    leave_one_out_means = (known_latents.sum(dim=0) - known_latents) / (len(known_latents) - 1)
    outlier_loss = functional.cross_entropy(outputs.outlier_logits.chunk(2)[1], batch.targets.chunk(2)[1])
    return outlier_loss + recipe.lambda_ * functional.mse_loss(known_latents, leave_one_out_means)


def compute_hsc_loss(outputs: ModelOutputs, batch: Batch, recipe: Recipe) -> Tensor:
    """The hypersphere classifier's loss: known latents near the origin, and outliers far from it."""
    squared_norms = outputs.latents.square().sum(dim=1)
    # Equal to sqrt(squared_norms + 1) - 1, which would round to 0 near the origin.
    known_radii, outlier_radii = (squared_norms / ((squared_norms + 1).sqrt() + 1)).chunk(2)
    return (known_radii.mean() - (1e-9 - torch.expm1(-outlier_radii)).log().mean()) / 2


def compute_oe_loss(outputs: ModelOutputs, batch: Batch, recipe: Recipe) -> Tensor:
    """Cross-entropy plus lambda times the outliers' cross-entropy to the uniform distribution."""
    known_logits, outlier_logits = outputs.logits.chunk(2)
    uniform_loss = -outlier_logits.log_softmax(dim=1).mean()
    return functional.cross_entropy(known_logits, batch.targets.chunk(2)[0]) + recipe.lambda_ * uniform_loss


@dataclass(frozen=True)
class Objective:
    """A loss and its requirements.

    Attributes:
        compute_loss: The loss of the main phase.
        summary: The description in the docs.
        has_head: Whether the model has a linear head for the trained classes.
        has_outlier_head: Whether it has one for the outlier classes.
        has_decoder: Whether the model reconstructs its input.
        has_embedding: Whether the latents are a unit embedding. The head is then fitted after training,
            and the weights are those of the epoch with the lowest validation loss.
        has_projection: Whether the encoder ends in a linear layer, so that latents can be negative.
        has_rotation_head: Whether the model also predicts the rotation of each image.
        has_prototypes: Whether it has a prototype per class. The head is then fitted after training.
        normalizes_head_input: Whether the head gets the latents over the temperature, normalized in training.
        is_one_vs_rest: Whether each logit is a separate sigmoid.
        uses_outliers: Whether half of each batch is auxiliary outliers.
        compute_finetune_loss: The loss of a second phase, if there is one.
        detector: The detector that the loss optimizes, which `oracle score` adds to its default.
        setting_keys: The keys of the recipe settings that this objective reads and some others ignore.
    """

    compute_loss: LossFunction
    summary: str
    has_head: bool = True
    has_outlier_head: bool = False
    has_decoder: bool = False
    has_embedding: bool = False
    has_projection: bool = False
    has_rotation_head: bool = False
    has_prototypes: bool = False
    normalizes_head_input: bool = False
    is_one_vs_rest: bool = False
    uses_outliers: bool = False
    compute_finetune_loss: LossFunction | None = None
    detector: str | None = None
    setting_keys: tuple[str, ...] = ()

    @property
    def has_fitted_head(self) -> bool:
        """Whether the loss ignores the head, which is then fitted on the frozen train latents."""
        return self.has_embedding or self.has_prototypes


_CROSS_ENTROPY_KEYS = ("label_smoothing", "mixup")

OBJECTIVES = {
    "softmax": Objective(compute_softmax_loss, "Cross-entropy.", setting_keys=_CROSS_ENTROPY_KEYS),
    "logitnorm": Objective(
        compute_logitnorm_loss,
        "Cross-entropy of the logits, normalized to unit length and divided by the temperature.",
        detector="max-softmax",
        setting_keys=(*_CROSS_ENTROPY_KEYS, "temperature"),
    ),
    "t2fnorm": Objective(
        compute_softmax_loss,
        "Cross-entropy, with the head's input normalized to unit length and divided by the temperature.",
        normalizes_head_input=True,
        detector="max-softmax",
        setting_keys=(*_CROSS_ENTROPY_KEYS, "temperature"),
    ),
    "rotation": Objective(
        compute_rotation_loss,
        "Cross-entropy, + lambda x that of a second head, which predicts each image's rotation.",
        has_rotation_head=True,
        detector="rotation",
        setting_keys=(*_CROSS_ENTROPY_KEYS, "lambda"),
    ),
    "prototype": Objective(
        compute_prototype_loss,
        "Cross-entropy of the cosines to learned class prototypes over the temperature T, + lambda x the "
        "sum over prototypes of log(the mean of exp(squared cosine / T) over the others).",
        has_prototypes=True,
        detector="knn",
        setting_keys=(*_CROSS_ENTROPY_KEYS, "temperature", "lambda", "embedding"),
    ),
    "bce": Objective(
        compute_bce_loss,
        "One-vs-rest binary cross-entropy, summed over the classes.",
        is_one_vs_rest=True,
        setting_keys=("mixup",),
    ),
    "bce-finetuned": Objective(
        compute_softmax_loss,
        "`softmax`, and then `bce`.",
        is_one_vs_rest=True,
        compute_finetune_loss=compute_bce_loss,
        setting_keys=(*_CROSS_ENTROPY_KEYS, "finetune"),
    ),
    "triplet": Objective(
        compute_triplet_loss,
        "max(d(a, p) - d(a, n) + margin, 0), averaged over the hardest triplets of a batch.",
        has_embedding=True,
        setting_keys=("embedding", "margin", "triplets"),
    ),
    "autoencoder": Objective(
        compute_autoencoder_loss,
        "Squared error summed over an image, + lambda x the latent's squared norm.",
        has_head=False,
        has_decoder=True,
        detector="reconstruction",
        setting_keys=("lambda",),
    ),
    "hybrid": Objective(
        compute_hybrid_loss,
        "Cross-entropy + lambda x the mean squared error of a decoder.",
        has_decoder=True,
        setting_keys=(*_CROSS_ENTROPY_KEYS, "lambda"),
    ),
    "compact": Objective(
        compute_compact_loss,
        "Cross-entropy over the outlier classes, + lambda x the mean squared difference of each known latent "
        "from the mean of the others in its batch.",
        has_head=False,
        has_outlier_head=True,
        uses_outliers=True,
        detector="centre",
        setting_keys=("lambda",),
    ),
    "hsc": Objective(
        compute_hsc_loss,
        "With h = sqrt(the latent's squared norm + 1) - 1, the loss is h for a known image and "
        "-log(1 - exp(-h)) for an outlier.",
        has_head=False,
        has_projection=True,
        uses_outliers=True,
        detector="norm",
    ),
    "oe": Objective(
        compute_oe_loss,
        "Cross-entropy, + lambda x the outliers' cross-entropy to the uniform distribution.",
        uses_outliers=True,
        detector="max-softmax",
        setting_keys=("lambda",),
    ),
}


def check_objective(name: str, overridden_settings: Iterable[str]) -> None:
    """Raise an `InputError` if objective `name` does not exist or ignores one of `overridden_settings`."""
    if name not in OBJECTIVES:
        raise InputError(f"there is no objective '{name}'. Choose from {', '.join(OBJECTIVES)}.")
    for setting in map(normalize_setting_name, overridden_settings):
        applicable_names = [key for key, objective in OBJECTIVES.items() if setting in objective.setting_keys]
        if applicable_names and name not in applicable_names:
            raise InputError(
                f"setting {setting} has no effect on objective {name}. "
                f"It applies to --objective {' or '.join(applicable_names)}."
            )
