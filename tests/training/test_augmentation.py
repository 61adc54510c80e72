"""The distribution of each augmentation."""

import itertools

import pytest
import torch

from openset_oracle.training.augmentation import append_rotations, augment_images, mix_images
from openset_oracle.training.config import Recipe


def test_shifts_and_flips_move_whole_pixels():
    torch.manual_seed(0)
    images = torch.zeros(600, 1, 16, 16)
    images[:, 0, 8, 3] = 1
    augmented = augment_images(images, Recipe(shift=0.125, flip=True, cutout=0))
    assert augmented.sum() == 600
    coordinates = {tuple(coordinate) for coordinate in augmented.nonzero()[:, 2:].tolist()}
    assert coordinates == set(itertools.product(range(6, 11), [*range(1, 6), *range(10, 15)]))


def test_cutout_fills_a_square_that_the_border_may_clip():
    torch.manual_seed(0)
    augmented = augment_images(torch.ones(200, 3, 16, 16), Recipe(shift=0, cutout=0.5))
    filled_pixel_counts = (augmented == 0.5).sum(dim=(1, 2, 3)) / 3
    assert 16 <= filled_pixel_counts.min() < filled_pixel_counts.max() == 64


def test_distortion_stays_in_range_and_skips_a_ninth_of_the_images():
    torch.manual_seed(0)
    images = torch.rand(1, 3, 16, 16).expand(900, -1, -1, -1)
    augmented = augment_images(images, Recipe(shift=0, cutout=0, distort=1))
    assert 0 <= augmented.min() < augmented.max() <= 1
    is_unchanged = (augmented - images).abs().amax(dim=(1, 2, 3)) < 1e-5
    assert is_unchanged.float().mean() == pytest.approx(1 / 9, abs=0.04)


@pytest.mark.parametrize("alpha", [0.01, 0.2, 4])
def test_mixup_blends_with_the_previous_image_at_a_beta_weight(alpha):
    torch.manual_seed(0)
    images = torch.rand(4000, 1, 2, 2)
    blends, weights = mix_images(images, alpha)
    torch.testing.assert_close(blends[7], (1 - weights[7]) * images[7] + weights[7] * images[6])
    assert weights.mean() == pytest.approx(0.5, abs=0.02)
    assert weights.var() == pytest.approx(1 / (8 * alpha + 4), rel=0.1)


def test_rotations_are_grouped_by_angle():
    images = torch.tensor([[[[1, 2], [3, 4]]], [[[5, 6], [7, 8]]]])
    assert append_rotations(images)[:, 0, 0, 0].tolist() == [1, 5, 2, 6, 4, 8, 3, 7]
