"""Narrow networks must avoid the oneDNN buffer overflow that `layers._SubsampledConv2d` documents.

The overflow can crash or deadlock a process, so the backward passes run in subprocesses with a timeout.
"""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from openset_oracle.training.networks.architectures import ARCHITECTURES, NetworkShape

TIMEOUT_SECONDS = 120
BATCH_SIZE = 3


def run_with_isa_limit(arguments: list[str], max_isa: str) -> None:
    environment = os.environ | {
        "ONEDNN_MAX_CPU_ISA": max_isa,
        "OMP_NUM_THREADS": "1",
        "OMP_WAIT_POLICY": "passive",
    }
    result = subprocess.run(
        [sys.executable, "-P", *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stderr


def compute_gradients(network: nn.Module, images: Tensor) -> dict[str, Tensor]:
    network(images).square().mean().backward()
    return {name: parameter.grad.double() for name, parameter in network.named_parameters()}


def check_gradients(network_name: str, width: float, image_size: int, with_decoder: bool = False) -> None:
    """Compare channels-last float32 gradients with those of plain `nn.Conv2d` layers in float64."""
    torch.manual_seed(0)
    architecture, shape = ARCHITECTURES[network_name], NetworkShape(image_size, 1, width)
    model = architecture.build_encoder(shape)
    if with_decoder:
        model.append(architecture.build_decoder(shape, shape.scale_channels(architecture.latent_width)))
    # Batch statistics of 3 images would amplify the float32 rounding error.
    model.eval()
    reference = copy.deepcopy(model).double()
    for layer in reference.modules():
        if isinstance(layer, nn.Conv2d):
            layer.__class__ = nn.Conv2d
    images = torch.randn(BATCH_SIZE, image_size, image_size, 1).permute(0, 3, 1, 2)
    expected = compute_gradients(reference, images.double())
    actual = compute_gradients(model.to(memory_format=torch.channels_last), images)
    for name, gradient in expected.items():
        error, norm = (actual[name] - gradient).norm(), gradient.norm()
        assert error <= 1e-2 * norm, f"{network_name}, {width=}, {image_size=}, {name}: {error=}, {norm=}"


def check_all_gradients() -> None:
    for network_name in ARCHITECTURES:
        check_gradients(network_name, 2 / 64, image_size=16, with_decoder=True)
    # With 2 threads and an odd batch size, the second thread starts inside an image.
    torch.set_num_threads(2)
    for channel_count, image_size in [(4, 32), (7, 16), (8, 16), (15, 16), (4, 15)]:
        check_gradients("resnet18", channel_count / 64, image_size)


class ConvolutionRecorder(TorchFunctionMode):
    """Records the input channel count of each strided 1 x 1 convolution."""

    def __init__(self) -> None:
        super().__init__()
        self.channel_counts: list[int] = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.conv2d:
            maps, weight = args[:2]
            if weight.shape[2:] == (1, 1) and result.shape[2:] != maps.shape[2:]:
                self.channel_counts.append(maps.shape[1])
        return result


def test_gradients_match_float64():
    run_with_isa_limit([__file__], max_isa="AVX2")


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="requires AVX-512")
def test_gradients_match_float64_with_avx512():
    run_with_isa_limit([__file__], max_isa="ALL")


def test_narrow_resnet_trains_with_avx2(tmp_path):
    output_path = tmp_path / "run.h5"
    arguments = ["-c", "from openset_oracle.cli.app import main; main()", "train", "digits"]
    arguments += ["--epochs", "1", "--image-size", "16", "--device", "cpu", "-o", str(output_path)]
    for setting in ["network=resnet18", "width=0.0625", "precision=float32"]:
        arguments += ["--set", setting]
    run_with_isa_limit(arguments, max_isa="AVX2")
    assert output_path.is_file()


@pytest.mark.parametrize(
    ("device", "channel_count", "expected_channel_counts"),
    [("cpu", 4, [16]), ("cpu", 15, [30, 60]), ("cpu", 16, [16, 32, 64]), ("meta", 4, [4, 8, 16])],
)
def test_subsampling_applies_only_on_cpu_below_16_channels(device, channel_count, expected_channel_counts):
    encoder = ARCHITECTURES["resnet18"].build_encoder(NetworkShape(16, 1, channel_count / 64)).to(device)
    with torch.no_grad(), ConvolutionRecorder() as recorder:
        encoder(torch.zeros(2, 1, 16, 16, device=device))
    assert recorder.channel_counts == expected_channel_counts


def test_state_dict_keys_do_not_depend_on_width():
    build_encoder = ARCHITECTURES["resnet18"].build_encoder
    narrow, wide = (build_encoder(NetworkShape(8, 1, width)).state_dict() for width in (0.0625, 0.25))
    assert list(narrow) == list(wide)
    assert narrow["5.shortcut.0.weight"].shape == (8, 4, 1, 1)


if __name__ == "__main__":
    check_all_gradients()
