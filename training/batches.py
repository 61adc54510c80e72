"""Load batches of images onto a device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_UPLOAD_ROW_COUNT = 1024


def _fits_on_device(device: torch.device, byte_count: int) -> bool:
    """Return whether `byte_count` bytes leave most of a GPU's free memory to the network."""
    return device.type == "cuda" and byte_count < torch.cuda.mem_get_info(device)[0] // 4


def _copy_to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy `values` to `device` without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class BatchLoader:
    """Batches of selected images. They are cached on the device if they fit, and streamed otherwise.

    Args:
        pixels: All images of a data set, as uint8 (images, height, width, channels).
        rows: The indices of the selected images.
        targets: The target of each selected image.
        device: The device of the batches.
    """

    def __init__(
        self, pixels: np.ndarray, rows: np.ndarray, targets: np.ndarray, device: torch.device
    ) -> None:
        self._pixels, self._rows, self._device = pixels, rows, device
        self._targets = _copy_to_device(targets, device)
        self._cached_pixels = None
        if _fits_on_device(device, len(rows) * pixels[0].nbytes):
            shape = (len(rows), *pixels.shape[1:])
            self._cached_pixels = torch.empty(shape, dtype=torch.uint8, device=device)
            for start in range(0, len(rows), _UPLOAD_ROW_COUNT):
                block = slice(start, start + _UPLOAD_ROW_COUNT)
                self._cached_pixels[block] = _copy_to_device(pixels[rows[block]], device)

    def __len__(self) -> int:
        return len(self._rows)

    def iter_batches(self, order: np.ndarray, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the pixels and targets of `rows[order]`. The last batch may be smaller than `batch_size`."""
        device_order = _copy_to_device(order, self._device)
        for start in range(0, len(order), batch_size):
            batch_slice = slice(start, start + batch_size)
            indices = device_order[batch_slice]
            if self._cached_pixels is None:
                pixels = _copy_to_device(self._pixels[self._rows[order[batch_slice]]], self._device)
            else:
                pixels = self._cached_pixels[indices]
            yield pixels, self._targets[indices]
