"""RandAugment's operations against Pillow's, and their distribution over a batch."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

from openset_oracle.training import randaugment
from openset_oracle.training.networks.model import to_float_images

PIXELS = np.random.default_rng(0).integers(20, 200, (32, 32, 3), np.uint8)
# At magnitude 6 of 30.
LEVEL, BLEND_FACTOR = 0.2, 0.46


def apply_operation(name, pixels, image_count=1):
    images = to_float_images(torch.from_numpy(pixels).expand(image_count, -1, -1, -1))
    return 255 * randaugment.OPERATIONS[name](images, LEVEL).permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    ("name", "apply_reference"),
    [
        ("autocontrast", ImageOps.autocontrast),
        ("equalize", ImageOps.equalize),
        ("invert", ImageOps.invert),
        ("posterize", lambda image: ImageOps.posterize(image, 1)),
        ("solarize", lambda image: ImageOps.solarize(image, 51)),
        ("solarize_add", lambda image: ImageOps.solarize(image.point(lambda value: value + 22), 128)),
        ("color", lambda image: ImageEnhance.Color(image).enhance(BLEND_FACTOR)),
        ("contrast", lambda image: ImageEnhance.Contrast(image).enhance(BLEND_FACTOR)),
        ("brightness", lambda image: ImageEnhance.Brightness(image).enhance(BLEND_FACTOR)),
        ("sharpness", lambda image: ImageEnhance.Sharpness(image).enhance(BLEND_FACTOR)),
    ],
)
def test_color_operation_matches_pillow(name, apply_reference, channel_count):
    pixels = PIXELS[..., :channel_count]
    expected = np.atleast_3d(apply_reference(Image.fromarray(pixels.squeeze())))
    np.testing.assert_allclose(apply_operation(name, pixels)[0], expected, atol=1.5)


def transform_affine(*coefficients):
    return Image.fromarray(PIXELS).transform((32, 32), Image.Transform.AFFINE, coefficients)


@pytest.mark.parametrize(
    ("name", "apply_reference"),
    [
        ("rotate", lambda sign: Image.fromarray(PIXELS).rotate(6 * sign)),
        ("shear_x", lambda sign: transform_affine(1, 0.06 * sign, -0.96 * sign, 0, 1, 0)),
        ("shear_y", lambda sign: transform_affine(1, 0, 0, 0.06 * sign, 1, -0.96 * sign)),
        ("translate_x", lambda sign: transform_affine(1, 0, 20 * sign, 0, 1, 0)),
        ("translate_y", lambda sign: transform_affine(1, 0, 0, 0, 1, 20 * sign)),
    ],
)
def test_geometric_operation_matches_pillow_in_either_direction(name, apply_reference):
    torch.manual_seed(0)
    results = apply_operation(name, PIXELS, 20).round()
    is_match = np.array([(results == apply_reference(sign)).mean(axis=(1, 2, 3)) > 0.99 for sign in (-1, 1)])
    assert is_match.any(axis=0).all()
    assert is_match.any(axis=1).all()


@pytest.mark.parametrize("image_count", [2, 21])
def test_each_image_keeps_its_row_and_gets_every_operation_equally_often(image_count, monkeypatch):
    operations = {index: lambda images, level, index=index: images + index * level for index in range(16)}
    monkeypatch.setattr(randaugment, "OPERATIONS", operations)
    torch.manual_seed(0)
    images = 100.0 * torch.arange(image_count).view(-1, 1, 1, 1)
    indices = torch.cat([randaugment.apply_randaugment(images, 30) - images for _ in range(800)], dim=1)
    for row_indices in indices.flatten(1).long():
        assert row_indices.bincount().tolist() == pytest.approx([50] * 16, abs=27)
