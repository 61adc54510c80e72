"""Augment a whole batch on its device, with independent random parameters for each image."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from openset_oracle.training.config import Recipe

# As in TrivialAugment (Mueller and Hutter, 2021), each image gets one transform, with a random strength.
_TRANSFORMS = ("rotate", "shear_x", "shear_y", "zoom", "brightness", "contrast", "color", "solarize", "none")
_CUTOUT_FILL = 0.5
ROTATION_COUNT = 4


def augment_images(images: Tensor, recipe: Recipe) -> Tensor:
    """Augment square `images` of (images, channels, height, width) from 0 to 1, as `recipe` specifies."""
    has_geometry = recipe.shift or recipe.flip or recipe.distort
    if not (has_geometry or recipe.cutout):
        return images
    # Per image: the transform, its strength, the flip, the shift (x, y), and the cutout's center (x, y).
    uniforms = torch.rand(7, len(images), 1, 1, device=images.device)
    strengths = _select_strengths(uniforms[0], uniforms[1], recipe.distort)
    if has_geometry:
        images = _transform_geometry(images, recipe, uniforms[2], uniforms[3:5], strengths)
    if recipe.distort:
        images = _transform_colors(images, {name: value[..., None] for name, value in strengths.items()})
    if recipe.cutout:
        images = apply_cutout(images, recipe.cutout, uniforms[5:])
    return images.contiguous(memory_format=torch.channels_last)


def mix_images(images: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Mixup (Zhang et al., 2018): blend each image with the previous one, at a Beta(alpha, alpha) weight.

    Returns the blends, and the weight of the previous image in each.
    """
    alphas = torch.full((len(images),), alpha, dtype=images.dtype, device=images.device)
    weights = torch.distributions.Beta(alphas, alphas, validate_args=False).sample()
    return torch.lerp(images, images.roll(1, 0), weights.view(-1, 1, 1, 1)), weights


def append_rotations(images: Tensor) -> Tensor:
    """Return all `images` upright, and then all rotated by 90, 180 and 270 degrees."""
    rotated = torch.cat([images.rot90(turn_count, (2, 3)) for turn_count in range(ROTATION_COUNT)])
    return rotated.contiguous(memory_format=torch.channels_last)


def _select_strengths(
    transform_uniforms: Tensor, strength_uniforms: Tensor, max_strength: float
) -> dict[str, Tensor]:
    """Return each transform's signed strength per image, which is 0 except for the selected transform."""
    transform_indices = torch.arange(len(_TRANSFORMS), device=transform_uniforms.device).view(-1, 1, 1, 1)
    is_selected = (transform_uniforms * len(_TRANSFORMS)).floor() == transform_indices
    return dict(zip(_TRANSFORMS, is_selected * ((2 * strength_uniforms - 1) * max_strength), strict=True))


def get_pixel_centers(images: Tensor) -> Tensor:
    """Return the coordinate of each pixel in a row, with the image's edges at -1 and 1."""
    image_size = images.shape[-1]
    return (2 * torch.arange(image_size, device=images.device) + 1) / image_size - 1


def _transform_geometry(
    images: Tensor,
    recipe: Recipe,
    flip_uniforms: Tensor,
    shift_uniforms: Tensor,
    strengths: dict[str, Tensor],
) -> Tensor:
    image_size = images.shape[-1]
    x, y = get_pixel_centers(images), get_pixel_centers(images)[:, None]
    if recipe.flip:
        x = torch.where(flip_uniforms < 0.5, -x, x)
    if recipe.distort:
        angle, zoom = strengths["rotate"] * (math.pi / 6), 1 + 0.3 * strengths["zoom"]
        x, y = x + 0.3 * strengths["shear_x"] * y, y + 0.3 * strengths["shear_y"] * x
        x, y = zoom * (angle.cos() * x - angle.sin() * y), zoom * (angle.sin() * x + angle.cos() * y)
    max_shift = round(recipe.shift * image_size)
    shifts = ((shift_uniforms * (2 * max_shift + 1)).floor() - max_shift) * (2 / image_size)
    grid = torch.stack(torch.broadcast_tensors(x + shifts[0], y + shifts[1]), dim=-1)
    mode = "bilinear" if recipe.distort else "nearest"
    return functional.grid_sample(images, grid, mode, padding_mode="border", align_corners=False)


def _transform_colors(images: Tensor, strengths: dict[str, Tensor]) -> Tensor:
    grayscale = images.mean(dim=1, keepdim=True)
    delta = (
        strengths["brightness"] * images
        + strengths["contrast"] * (images - grayscale.mean(dim=(2, 3), keepdim=True))
        + strengths["color"] * (images - grayscale)
    )
    images = (images + 0.9 * delta).clamp(0, 1)
    return torch.where(images > 1 - strengths["solarize"].abs(), 1 - images, images)


def apply_cutout(images: Tensor, size_fraction: float, center_uniforms: Tensor) -> Tensor:
    """Fill a square of `size_fraction` of each image, at `center_uniforms` of (2, images, 1, 1)."""
    column_mask, row_mask = (get_pixel_centers(images) - (2 * center_uniforms - 1)).abs() < size_fraction
    return torch.where((column_mask & row_mask.transpose(1, 2))[:, None], _CUTOUT_FILL, images)
