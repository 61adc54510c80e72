"""The encoder networks, from images to a latent vector, and the decoder of each.

A layer's index in its `nn.Sequential` is part of its key in weights files, so the order of layers is fixed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from openset_oracle.training.networks.layers import (
    GlobalAveragePool,
    ResidualBlock,
    build_conv_norm,
    build_conv_norm_relu,
    build_latent_to_map,
    build_pad_or_crop,
    build_upsampling,
)

_MIN_UPSAMPLING_COUNT = 2
_MAX_INITIAL_MAP_SIZE = 8


class NetworkShape(NamedTuple):
    """The size and channel count of the square input images, and the network's width multiplier."""

    image_size: int
    channel_count: int
    width: float

    def scale_channels(self, channel_count: int) -> int:
        """Return the channel count of a layer that has `channel_count` channels at width 1."""
        return max(2, round(channel_count * self.width))


def _plan_upsampling(image_size: int) -> tuple[int, int]:
    """Return how often a decoder doubles its initial map to cover `image_size`, and that map's size."""
    upsampling_count = max(_MIN_UPSAMPLING_COUNT, math.ceil(math.log2(image_size / _MAX_INITIAL_MAP_SIZE)))
    return upsampling_count, math.ceil(image_size / 2**upsampling_count)


def _build_small_encoder(shape: NetworkShape) -> nn.Sequential:
    """Five convolutions. An image of up to 16 pixels is halved once, and a larger one three times."""
    stem_kernel_size, outer_stride = (5, 2) if shape.image_size > 16 else (3, 1)
    narrow, medium, wide = map(shape.scale_channels, (32, 64, 128))
    return nn.Sequential(
        *build_conv_norm_relu(shape.channel_count, narrow, stem_kernel_size, outer_stride),
        *build_conv_norm_relu(narrow, narrow),
        *build_conv_norm_relu(narrow, medium, stride=2),
        *build_conv_norm_relu(medium, medium),
        *build_conv_norm_relu(medium, wide, stride=outer_stride),
        GlobalAveragePool(),
    )


def _build_small_decoder(shape: NetworkShape, latent_width: int) -> nn.Sequential:
    upsampling_count, initial_size = _plan_upsampling(shape.image_size)
    channel_counts = [shape.scale_channels(max(16, 32 >> level)) for level in range(upsampling_count)]
    layers = build_latent_to_map(latent_width, channel_counts[0], initial_size)
    layers += [nn.BatchNorm2d(channel_counts[0]), nn.ReLU(inplace=True)]
    for in_channels, out_channels in pairwise(channel_counts):
        layers += build_upsampling(in_channels, out_channels)
    return nn.Sequential(
        *layers,
        nn.Conv2d(channel_counts[-1], 4 * shape.channel_count, 3, padding=1),
        nn.PixelShuffle(2),
        build_pad_or_crop(initial_size << upsampling_count, shape.image_size),
    )


def _build_resnet_encoder(block_counts: tuple[int, ...], shape: NetworkShape) -> nn.Sequential:
    """He et al. (2016), with a 3 x 3 stem and no initial pooling, as is usual for small images."""
    in_channels = shape.scale_channels(64)
    layers = build_conv_norm_relu(shape.channel_count, in_channels)
    for stage_index, block_count in enumerate(block_counts):
        out_channels = shape.scale_channels(64 << stage_index)
        for block_index in range(block_count):
            stride = 2 if stage_index > 0 and block_index == 0 else 1
            body = build_conv_norm_relu(in_channels, out_channels, stride=stride)
            body += build_conv_norm(out_channels, out_channels)
            shortcut = build_conv_norm(in_channels, out_channels, 1, stride) if stride == 2 else []
            layers.append(ResidualBlock(body, shortcut))
            in_channels = out_channels
    return nn.Sequential(*layers, GlobalAveragePool())


def _build_residual_decoder(shape: NetworkShape, latent_width: int) -> nn.Sequential:
    """Section 6.1.2 of the oracle paper. At 32 pixels it has three blocks, of which the last two upsample."""
    upsampling_count, initial_size = _plan_upsampling(shape.image_size)
    channel_count = shape.scale_channels(512)

    def build_deconvolution(stride: int = 1) -> nn.Module:
        return spectral_norm(
            nn.ConvTranspose2d(channel_count, channel_count, 3, stride, padding=1, output_padding=stride - 1)
        )

    layers = [*build_latent_to_map(latent_width, channel_count, initial_size), nn.ReLU()]
    for stride in [1] + [2] * upsampling_count:
        body = [
            build_deconvolution(stride),
            nn.ReLU(inplace=True),
            build_deconvolution(),
            nn.ReLU(inplace=True),
            build_deconvolution(),
        ]
        layers.append(ResidualBlock(body, [nn.Upsample(scale_factor=2)] if stride == 2 else []))
    return nn.Sequential(
        *layers,
        nn.Conv2d(channel_count, shape.channel_count, 2, padding=1),
        build_pad_or_crop((initial_size << upsampling_count) + 1, shape.image_size),
    )


def _build_mnist_encoder(shape: NetworkShape) -> nn.Sequential:
    """Table 1 of the oracle paper. Each convolution halves the image, which is padded to a multiple of 16."""
    final_size = math.ceil(shape.image_size / 16)
    channel_counts = [shape.channel_count, *map(shape.scale_channels, (128, 256, 512, 1024))]
    layers = [build_pad_or_crop(shape.image_size, 16 * final_size)]
    for in_channels, out_channels in pairwise(channel_counts):
        layers += build_conv_norm_relu(in_channels, out_channels, kernel_size=4, stride=2)
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(channel_counts[-1] * final_size**2, shape.scale_channels(64))
    )


def _build_mnist_decoder(shape: NetworkShape, latent_width: int) -> nn.Sequential:
    initial_size = 4 * math.ceil(shape.image_size / 16)
    wide, medium, narrow = map(shape.scale_channels, (1024, 512, 256))
    return nn.Sequential(
        *build_latent_to_map(latent_width, wide, initial_size),
        nn.BatchNorm2d(wide),
        nn.ReLU(inplace=True),
        *build_upsampling(wide, medium),
        *build_upsampling(medium, narrow),
        nn.ConvTranspose2d(narrow, shape.channel_count, 3, padding=1),
        build_pad_or_crop(4 * initial_size, shape.image_size),
    )


def _build_alexnet_encoder(shape: NetworkShape) -> nn.Sequential:
    """Krizhevsky et al. (2012) for small images: five 3 x 3 convolutions and one linear layer.

    Batch norm replaces its local response norm.
    """
    channel_counts = [shape.channel_count, *map(shape.scale_channels, (64, 192, 384, 256, 256))]
    layers: list[nn.Module] = []
    for index, (in_channels, out_channels) in enumerate(pairwise(channel_counts)):
        layers += build_conv_norm(in_channels, out_channels, stride=2 if index == 0 else 1)
        if index in (0, 1, 4):
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        layers.append(nn.ReLU(inplace=True))
    final_size = math.ceil(shape.image_size / 16)
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(channel_counts[-1] * final_size**2, shape.scale_channels(512))
    )


def _build_vaze_encoder(shape: NetworkShape) -> nn.Sequential:
    """Vaze et al. (2022): three stages of channel dropout and three convolutions, the last with stride 2."""
    layers: list[nn.Module] = []
    channel_counts = [shape.channel_count, *map(shape.scale_channels, (64, 64, *[128] * 7))]
    for index, (in_channels, out_channels) in enumerate(pairwise(channel_counts)):
        if index % 3 == 0:
            # Dropping the only channel of a grayscale image would erase the image.
            layers.append(nn.Dropout2d(0.2 if in_channels > 1 else 0))
        convolution, norm = build_conv_norm(in_channels, out_channels, stride=2 if index % 3 == 2 else 1)
        nn.init.normal_(convolution.get_parameter("weight"), 0, 0.05)
        nn.init.normal_(norm.get_parameter("weight"), 1, 0.02)
        layers += [convolution, norm, nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(*layers, GlobalAveragePool())


@dataclass(frozen=True)
class Architecture:
    """The builders of an encoder and its decoder. `latent_width` applies at a width multiplier of 1.

    `has_head_bias` is the default. An objective that sets the bias has one with every architecture.
    """

    build_encoder: Callable[[NetworkShape], nn.Sequential]
    build_decoder: Callable[[NetworkShape, int], nn.Sequential]
    latent_width: int
    has_head_bias: bool = True


ARCHITECTURES = {
    "small": Architecture(_build_small_encoder, _build_small_decoder, 128),
    "resnet18": Architecture(partial(_build_resnet_encoder, (2, 2, 2, 2)), _build_residual_decoder, 512),
    "resnet34": Architecture(partial(_build_resnet_encoder, (3, 4, 6, 3)), _build_residual_decoder, 512),
    "mnist": Architecture(_build_mnist_encoder, _build_mnist_decoder, 64),
    "alexnet": Architecture(_build_alexnet_encoder, _build_small_decoder, 512),
    "vaze": Architecture(_build_vaze_encoder, _build_small_decoder, 128, has_head_bias=False),
}
