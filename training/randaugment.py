"""RandAugment (Cubuk et al., 2020) on a whole batch, with the operations and ranges of Vaze et al. (2022).

Every shape is static and nothing is copied from the host, so a CUDA graph can replay it.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2 import functional as transforms

from openset_oracle.training.augmentation import apply_cutout, get_pixel_centers
from openset_oracle.training.config import MAX_RANDAUGMENT_MAGNITUDE

# Takes images from 0 to 1, and the magnitude as a fraction of its maximum.
type Operation = Callable[[Tensor, float], Tensor]

# The published ranges are 100 and 40 pixels, for images of 32.
_MAX_TRANSLATION_FRACTION = 100 / 32
_MAX_CUTOUT_FRACTION = 40 / 32


def _get_blend_factor(level: float) -> float:
    return 0.1 + 1.8 * level


def _adjust_sharpness(images: Tensor, level: float) -> Tensor:
    """Blend with Pillow's smoothing filter. torchvision's version copies its kernel from the host."""
    smoothed = (9 * functional.avg_pool2d(images, 3, 1, 1) + 4 * images) / 13
    is_interior = get_pixel_centers(images).abs() < 1 - 2 / images.shape[-1]
    blended = torch.lerp(smoothed, images, _get_blend_factor(level)).clamp(0, 1)
    return torch.where(is_interior & is_interior[:, None], blended, images)


def _add_and_solarize(images: Tensor, level: float) -> Tensor:
    return transforms.solarize((images + level * 110 / 255).clamp_max(1), 0.5)


def _apply_cutout(images: Tensor, level: float) -> Tensor:
    center_uniforms = torch.rand(2, len(images), 1, 1, device=images.device)
    return apply_cutout(images, level * _MAX_CUTOUT_FRACTION, center_uniforms)


def _warp_images(kind: str, axis: int, images: Tensor, level: float) -> Tensor:
    """Rotate, shear or translate each image in a random direction, and fill the rest with black."""
    levels = torch.where(torch.rand(len(images), 1, 1, device=images.device) < 0.5, -level, level)
    centers = get_pixel_centers(images)
    coordinates = [centers, centers[:, None]]
    if kind == "rotate":
        (x, y), angles = coordinates, levels * (math.pi / 6)
        coordinates = [angles.cos() * x - angles.sin() * y, angles.sin() * x + angles.cos() * y]
    else:
        offsets = 0.3 * coordinates[1 - axis] if kind == "shear" else 2 * _MAX_TRANSLATION_FRACTION
        coordinates[axis] = coordinates[axis] + levels * offsets
    grid = torch.stack(torch.broadcast_tensors(*coordinates), dim=-1)
    return functional.grid_sample(images, grid, "nearest", align_corners=False)


OPERATIONS: dict[str, Operation] = {
    "autocontrast": lambda images, _: transforms.autocontrast(images),
    "equalize": lambda images, _: transforms.equalize(images),
    "invert": lambda images, _: transforms.invert(images),
    "posterize": lambda images, level: transforms.posterize(images, max(1, int(4 * level))),
    "solarize": transforms.solarize,
    "solarize_add": _add_and_solarize,
    "color": lambda images, level: transforms.adjust_saturation(images, _get_blend_factor(level)),
    "contrast": lambda images, level: transforms.adjust_contrast(images, _get_blend_factor(level)),
    "brightness": lambda images, level: transforms.adjust_brightness(images, _get_blend_factor(level)),
    "sharpness": _adjust_sharpness,
    "cutout": _apply_cutout,
    "rotate": partial(_warp_images, "rotate", 0),
    "shear_x": partial(_warp_images, "shear", 0),
    "shear_y": partial(_warp_images, "shear", 1),
    "translate_x": partial(_warp_images, "translate", 0),
    "translate_y": partial(_warp_images, "translate", 1),
}


def apply_randaugment(images: Tensor, magnitude: int) -> Tensor:
    """Apply one uniformly chosen operation to each of `images`, at `magnitude` from 0 to 30."""
    # Each operation runs on one chunk of a random permutation, which is padded to make the chunks equal.
    image_count = len(images)
    padded_count = len(OPERATIONS) * math.ceil(image_count / len(OPERATIONS))
    permutation = torch.rand(padded_count, device=images.device).argsort()
    chunks = images[permutation % image_count].contiguous().chunk(len(OPERATIONS))
    results = [
        operation(chunk, magnitude / MAX_RANDAUGMENT_MAGNITUDE)
        for operation, chunk in zip(OPERATIONS.values(), chunks, strict=True)
    ]
    return torch.cat(results)[permutation.argsort()[:image_count]]
