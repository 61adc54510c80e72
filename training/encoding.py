"""The `Encoder` protocol, and the loop that runs any encoder over batches.

The caller chooses the three parts: the encoder, the batches, and the buffers that collect the outputs.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from openset_oracle.datasets.images import allocate_pixels
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.importing.store_writer import SpooledArray
from openset_oracle.training.devices import disable_tf32
from openset_oracle.training.networks.pretrained import has_layer_norm

# On a CPU, a small batch stays in the cache.
_PIXELS_PER_BATCH = {"cpu": 16 * 224 * 224, "cuda": 128 * 224 * 224}
_CPU_TRANSFORMER_PIXELS_PER_BATCH = 4 * 224 * 224


class Encoder[Inputs](Protocol):
    """Computes named outputs from a batch of `Inputs`, which the loop never inspects."""

    def activate(self) -> AbstractContextManager[None]:
        """Return a context in which `encode_batch` may be called. It restores the model on exit."""

    def encode_batch(self, inputs: Inputs, /) -> Mapping[str, Tensor]:
        """Return tensors with one row per input, by array name in a store: "latents", "layers/NAME", ..."""


class OutputBuffer[Result](Protocol):
    """Collects the batches of one named output."""

    def append(self, batch: Tensor) -> None: ...

    def get_result(self) -> Result: ...


class PreallocatedBuffer:
    """Collects `row_count` rows in a NumPy array. Large image outputs go to a file in `scratch_directory`."""

    def __init__(self, row_count: int, scratch_directory: Path) -> None:
        self._row_count, self._scratch_directory = row_count, scratch_directory
        self._values = np.empty(0)
        self._filled_count = 0

    def append(self, batch: Tensor) -> None:
        if not self._filled_count:
            shape = (self._row_count, *batch.shape[1:])
            if batch.is_floating_point():
                self._values = np.empty(shape, np.float32)
            else:
                self._values = allocate_pixels(shape, self._scratch_directory)
        self._values[self._filled_count : self._filled_count + len(batch)] = batch.cpu().numpy()
        self._filled_count += len(batch)

    def get_result(self) -> np.ndarray:
        return self._values


class SpooledBuffer:
    """Streams any number of finite rows to a file in `scratch_directory`. Errors refer to them as `name`."""

    def __init__(self, name: str, scratch_directory: Path) -> None:
        self._spooled_array = SpooledArray(name, scratch_directory)
        self._is_vector = False

    def append(self, batch: Tensor) -> None:
        self._is_vector = batch.ndim == 1
        matrix = batch[:, None] if self._is_vector else batch
        self._spooled_array.append(self._spooled_array.validate_batch(matrix))

    def get_result(self) -> Array:
        array = self._spooled_array.to_array()
        return Array.from_values(array.read()[:, 0], array.name) if self._is_vector else array


def choose_pretrained_batch_size(network: nn.Module, device: torch.device, pixels_per_image: int) -> int:
    """Return the number of images of `pixels_per_image` that `network` encodes at once on `device`."""
    is_cpu_transformer = device.type == "cpu" and has_layer_norm(network)
    pixel_count = _CPU_TRANSFORMER_PIXELS_PER_BATCH if is_cpu_transformer else _PIXELS_PER_BATCH[device.type]
    return math.ceil(pixel_count / pixels_per_image)


@contextmanager
def use_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode in the block, and then restore the mode of each submodule."""
    previous_modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, was_training in previous_modes:
            module.training = was_training


def encode_batches[Inputs, Result](
    encoder: Encoder[Inputs],
    batches: Iterable[Inputs],
    create_buffer: Callable[[str], OutputBuffer[Result]],
    on_batch: Callable[[int], None],
) -> dict[str, Result]:
    """Run `encoder` over `batches`, and return each output by name. Without batches, the result is empty.

    Args:
        encoder: Computes the outputs of a batch.
        batches: The inputs. They are produced outside inference mode, since that may run a user's code.
        create_buffer: Returns the buffer for the output of a given name.
        on_batch: Called after each batch with its row count.
    """
    buffers: dict[str, OutputBuffer[Result]] = {}
    with disable_tf32(), encoder.activate():
        for inputs in batches:
            with torch.inference_mode():
                outputs = encoder.encode_batch(inputs)
            for name, output in outputs.items():
                if name not in buffers:
                    buffers[name] = create_buffer(name)
                buffers[name].append(output)
            on_batch(len(next(iter(outputs.values()))))
    return {name: buffer.get_result() for name, buffer in buffers.items()}
