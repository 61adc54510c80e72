"""An encoder network with the components that its objective requires: heads, a decoder, an embedding."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from openset_oracle.training.augmentation import ROTATION_COUNT
from openset_oracle.training.networks.architectures import ARCHITECTURES, NetworkShape
from openset_oracle.training.networks.pretrained import PretrainedEncoder


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """All that is required to rebuild a model. A count or width of 0 omits that component.

    `mean` and `std` normalize each input channel. A nonzero `latent_temperature` divides the latents, which
    in training mode are first normalized to unit length.
    """

    network: str
    width: float
    image_size: int
    channel_count: int
    mean: list[float]
    std: list[float]
    class_count: int
    embedding_width: int = 0
    has_decoder: bool = False
    has_projection: bool = False
    outlier_class_count: int = 0
    has_head_bias: bool = True
    latent_temperature: float = 0
    has_rotation_head: bool = False
    prototype_width: int = 0
    pretrained_input_size: int = 0  # Nonzero if `network` is a timm model, whose input is resized to it.


class ModelOutputs(NamedTuple):
    """float32 tensors. `hidden` is the encoder's output, before any embedding or temperature."""

    latents: Tensor
    hidden: Tensor
    logits: Tensor
    reconstructions: Tensor
    outlier_logits: Tensor
    rotation_logits: Tensor
    projections: Tensor  # Unit vectors, to compare with `prototypes`.
    prototypes: Tensor  # One unit vector per class.


def to_float_images(pixels: Tensor) -> Tensor:
    """Convert uint8 `pixels` of (images, height, width, channels) to channels-first floats from 0 to 1."""
    return pixels.permute(0, 3, 1, 2) / 255


class _PrototypeHead(nn.Module):
    """Returns a linear projection of each latent and the prototype of each class, both as unit vectors."""

    def __init__(self, latent_width: int, prototype_width: int, class_count: int) -> None:
        super().__init__()
        self.projection = nn.Linear(latent_width, prototype_width)
        self.prototypes = nn.Parameter(nn.init.kaiming_normal_(torch.empty(class_count, prototype_width)))

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        return nn.functional.normalize(self.projection(latents)), nn.functional.normalize(self.prototypes)


class Model(nn.Module):
    """The trainable model that `config` describes. With `load_pretrained`, timm initializes its encoder."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig, load_pretrained: bool = False) -> None:
        super().__init__()
        self.config = config
        shape = NetworkShape(config.image_size, config.channel_count, config.width)
        self.register_buffer("mean", torch.tensor(config.mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(config.std)[:, None, None], persistent=False)
        if config.pretrained_input_size:
            pretrained = PretrainedEncoder(config.network, config.pretrained_input_size, load_pretrained)
            self.encoder, hidden_width = nn.Sequential(pretrained), pretrained.latent_width
        else:
            architecture = ARCHITECTURES[config.network]
            self.encoder = architecture.build_encoder(shape)
            hidden_width = shape.scale_channels(architecture.latent_width)
        if config.has_projection:
            self.encoder.append(nn.Linear(hidden_width, hidden_width))
        self.embedder = None
        if config.embedding_width:
            # Without the batch norm, hard triplet mining collapses all embeddings to one point.
            self.embedder = nn.Sequential(
                nn.Linear(hidden_width, config.embedding_width, bias=False),
                nn.BatchNorm1d(config.embedding_width, affine=False),
            )
        latent_width = config.embedding_width or hidden_width
        self.head = None
        if config.class_count:
            self.head = nn.Linear(latent_width, config.class_count, config.has_head_bias)
        self.rotation_head = nn.Linear(latent_width, ROTATION_COUNT) if config.has_rotation_head else None
        self.prototype_head = None
        if config.prototype_width:
            self.prototype_head = _PrototypeHead(latent_width, config.prototype_width, config.class_count)
        self.decoder = architecture.build_decoder(shape, hidden_width) if config.has_decoder else None
        self.outlier_head = None
        if config.outlier_class_count:
            # Zero initialization consumes no random numbers, so runs that differ only in their outlier
            # classes share one random sequence.
            self.outlier_head = nn.utils.skip_init(nn.Linear, hidden_width, config.outlier_class_count)
            for parameter in self.outlier_head.parameters():
                nn.init.zeros_(parameter)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def forward(self, images: Tensor) -> ModelOutputs:
        """Run the model on `images` of (images, channels, height, width) from 0 to 1.

        The output of an omitted component has no columns.
        """
        latents = hidden = self.encoder((images - self.mean) / self.std).float()
        empty = hidden[:, :0]
        reconstructions = empty if self.decoder is None else self.decoder(hidden).float().sigmoid()
        with torch.autocast(images.device.type, enabled=False):
            if self.embedder is not None:
                latents = nn.functional.normalize(self.embedder(hidden))
            if temperature := self.config.latent_temperature:
                latents = (nn.functional.normalize(latents) if self.training else latents) / temperature
            logits = empty if self.head is None else self.head(latents)
            outlier_logits = empty if self.outlier_head is None else self.outlier_head(latents)
            rotation_logits = empty if self.rotation_head is None else self.rotation_head(latents)
            projections, prototypes = (
                (empty, empty) if self.prototype_head is None else self.prototype_head(latents)
            )
        return ModelOutputs(
            latents, hidden, logits, reconstructions, outlier_logits, rotation_logits, projections, prototypes
        )
