"""Layers and blocks that the architectures share."""

from torch import Tensor, nn

# The channel block size of oneDNN's AVX-512 kernels. That of its AVX2 kernels is 8.
_MAX_SIMD_BLOCK_CHANNELS = 16


class _SubsampledConv2d(nn.Conv2d):
    """A strided 1 x 1 convolution without padding. On a CPU it subsamples its input and uses stride 1.

    This avoids a heap buffer overflow in oneDNN's x86 backward-weights kernels (seen in oneDNN 3.14.1,
    torch 2.16). They copy the strided pixels to a per-thread buffer of `pixel_count * in_channels` values,
    but index it as if a pixel had a whole SIMD block of channels. The result is a segmentation fault, a
    deadlock, or a wrong weight gradient without any error. It requires all of:

    - a 1 x 1 kernel, with a stride above 1 that divides the input's height and width;
    - the channels-last memory format;
    - `in_channels` below the block size, which is 8 with AVX2 and 16 with AVX-512 (in a ResNet, a
      `width` below 0.118 and 0.243);
    - a kernel call that starts inside an image. With AVX2 that happens for inputs of 8 x 8 and larger even
      on one thread, so no batch size or thread count is safe.

    With AVX2, a sweep against float64 with guard pages found no fault in the forward pass, backward-data,
    bfloat16, the contiguous format or larger kernels. The AVX-512 limit is from oneDNN's source, where
    the bfloat16 kernel has the same indexing. A strided 1 x 1 transposed convolution has the same fault,
    with `out_channels` in the role of `in_channels`; no network here has one.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if not maps.is_cpu:
            return super().forward(maps)
        row_stride, column_stride = self.stride
        return nn.functional.conv2d(maps[:, :, ::row_stride, ::column_stride], self.weight, self.bias)


class ResidualBlock(nn.Module):
    """Computes `relu(body(maps) + shortcut(maps))`. An empty `shortcut` is the identity."""

    def __init__(self, body: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, maps: Tensor) -> Tensor:
        return (self.body(maps) + self.shortcut(maps)).relu_()


class GlobalAveragePool(nn.Module):
    """Averages each channel over its height and width."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean(dim=(2, 3))


def build_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> list[nn.Module]:
    """Return a padded convolution and its batch norm."""
    needs_subsampling = kernel_size == 1 and stride > 1 and in_channels < _MAX_SIMD_BLOCK_CHANNELS
    layer_class = _SubsampledConv2d if needs_subsampling else nn.Conv2d
    padding = (kernel_size - 1) // 2
    return [
        layer_class(in_channels, out_channels, kernel_size, stride, padding, bias=False),
        nn.BatchNorm2d(out_channels),
    ]


def build_conv_norm_relu(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> list[nn.Module]:
    """Return a padded convolution, its batch norm and a ReLU."""
    return [*build_conv_norm(in_channels, out_channels, kernel_size, stride), nn.ReLU(inplace=True)]


def build_upsampling(in_channels: int, out_channels: int) -> list[nn.Module]:
    """Return a transposed convolution that doubles the height and width, its batch norm and a ReLU."""
    return [
        nn.ConvTranspose2d(in_channels, out_channels, kernel_size=4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    ]


def build_latent_to_map(latent_width: int, channel_count: int, map_size: int) -> list[nn.Module]:
    """Return the layers that project a latent vector to a square feature map."""
    return [
        nn.Linear(latent_width, channel_count * map_size * map_size),
        nn.Unflatten(1, (channel_count, map_size, map_size)),
    ]


def build_pad_or_crop(input_size: int, output_size: int) -> nn.Module:
    """Return a layer that pads or crops a square map around its center."""
    if input_size == output_size:
        return nn.Identity()
    leading = (output_size - input_size) // 2
    trailing = output_size - input_size - leading
    return nn.ZeroPad2d((leading, trailing, leading, trailing))
