"""The sizes, gradients and normalization of the architectures."""

import pytest
import torch
from training_support import create_model

from openset_oracle.training.config import Recipe
from openset_oracle.training.networks.architectures import ARCHITECTURES
from openset_oracle.training.objectives import Batch, compute_hybrid_loss


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        ("resnet18", 11_173_962),
        ("resnet34", 21_282_122),
        # The convolutions, their batch norms, and the head.
        ("vaze", 9 * (3 * 64 + 64 * 64 + 64 * 128 + 6 * 128 * 128) + 2 * (2 * 64 + 7 * 128) + 129 * 10),
    ],
)
def test_network_has_standard_parameter_count(network, expected):
    assert sum(parameter.numel() for parameter in create_model(network, 1).parameters()) == expected


@pytest.mark.parametrize("network", ARCHITECTURES)
@pytest.mark.parametrize(("image_size", "channel_count"), [(8, 1), (28, 1), (32, 3), (45, 3)])
def test_every_weight_has_a_gradient_at_any_image_size(network, image_size, channel_count):
    torch.manual_seed(0)
    model = create_model(network, 0.125, image_size, channel_count, has_decoder=True)
    images = torch.rand(4, channel_count, image_size, image_size)
    compute_hybrid_loss(model(images), Batch(images, torch.arange(4)), Recipe(lambda_=1)).backward()
    assert model(images).reconstructions.shape == images.shape
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters() if parameter.ndim > 1)


def test_residual_decoder_is_spectrally_normalized():
    torch.manual_seed(0)
    model = create_model("resnet34", 0.05, has_decoder=True)
    layers = [module for module in model.modules() if isinstance(module, torch.nn.ConvTranspose2d)]
    norms = [torch.linalg.matrix_norm(layer.weight.transpose(0, 1).flatten(1), 2).item() for layer in layers]
    assert norms == pytest.approx([1] * 9, abs=0.08)
