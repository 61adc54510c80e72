"""Select a device and a precision, and scope changes to torch's global state."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import SILENT, NoteCallback, ProgressReporter
from openset_oracle.common.text import format_count
from openset_oracle.training.config import Recipe


def _probe_gpus() -> tuple[int, str | None]:
    """Return the number of usable GPUs, and the cause if a GPU is present but CUDA cannot initialize."""
    # torch warns once per process, on the first query. Recording it here suppresses it for later queries.
    with warnings.catch_warnings(record=True) as recorded:
        warnings.simplefilter("always")
        gpu_count, is_available = torch.cuda.device_count(), torch.cuda.is_available()
    if is_available:
        return gpu_count, None
    if not gpu_count and not any("CUDA initialization" in str(entry.message) for entry in recorded):
        return 0, None
    cause = "torch.cuda.is_available() is False"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = re.split(r"\.\s|\n", str(error))[0].rstrip(".")
    return 0, cause


def resolve_devices(name: str | None, note: NoteCallback = SILENT.note) -> list[str]:
    """Return the devices that `name` selects: "cuda" is every GPU, and None is every GPU or else the CPU.

    `note` receives the cause if `name` is None and a GPU is present but unusable.
    """
    gpu_count, cause = _probe_gpus()
    gpus = [f"cuda:{index}" for index in range(gpu_count)]
    if cause:
        reason = (
            f"CUDA could not be initialized: {cause}. torch {torch.__version__} requires an NVIDIA driver "
            f"that supports CUDA {torch.version.cuda}. Update the driver, or install a torch build for it."
        )
        if name is None:
            diagnostic = Diagnostic("cpu-fallback", "Using the CPU, because {reason}", reason=reason)
            ProgressReporter(note=note).emit(diagnostic)
        elif name.partition(":")[0] == "cuda":
            raise InputError(f"device '{name}' is unusable, because {reason} For the CPU, use --device cpu.")
    if name is None or (name == "cuda" and gpus):
        return gpus or ["cpu"]
    if name not in (usable_devices := ["cpu", *gpus]):
        raise InputError(f"there is no device '{name}' here. Choose from {', '.join(usable_devices)}.")
    return [name]


def resolve_device(name: str | None, note: NoteCallback = SILENT.note) -> torch.device:
    """Return the first device of `resolve_devices(name, note)`."""
    return torch.device(resolve_devices(name, note)[0])


def describe_device(device: torch.device) -> str:
    """Return the GPU model or the CPU thread count of `device`."""
    if device.type == "cpu":
        return f"CPU, {format_count(torch.get_num_threads(), 'thread')}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def resolve_precision(recipe: Recipe, device: torch.device) -> Recipe:
    """Replace `precision=auto` in `recipe` with bfloat16 if `device` supports it natively, or else float32.

    Emulated bfloat16 is slower than float32.
    """
    if recipe.precision != "auto":
        return recipe
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return replace(recipe, precision="bfloat16" if is_native else "float32")


@contextmanager
def _override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    previous_value = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, previous_value)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TF32 in the block. On a GPU it would round float32 values to a 10-bit mantissa."""
    cudnn: Any = torch.backends.cudnn
    precisions = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    # torch has a flag for all of cuDNN and one for each operation, and raises on reading them if they differ.
    cudnn.allow_tf32 = False
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        with _override_attribute(torch.backends.cuda.matmul, "fp32_precision", "ieee"):
            yield
    finally:
        cudnn.allow_tf32 = "tf32" in precisions
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = precisions


@contextmanager
def isolate_torch_state(
    device: torch.device, seed: int, memory_hint: str = "Lower --set batch_size or --image-size."
) -> Iterator[None]:
    """Seed and configure torch in the block, and restore the caller's state afterwards.

    Out-of-memory and compiler errors become an `InputError`.

    Args:
        device: The device that the block uses.
        seed: The seed of the CPU's generator and that of `device`.
        memory_hint: The fix that an out-of-memory error suggests.
    """
    is_cuda = device.type == "cuda"
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device.index] if is_cuda else []))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_override_attribute(torch.backends.cudnn, "benchmark", True))
        torch.default_generator.manual_seed(seed)
        if is_cuda:
            stack.enter_context(torch.cuda.device(device))
            torch.cuda.manual_seed(seed)
        try:
            yield
        except RuntimeError as error:
            # torch has no exception class for a failed CPU allocation.
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise InputError(f"{device} is out of memory. {memory_hint}") from error
            if type(error).__name__ in ("BackendCompilerFailed", "InductorError"):
                cause = str(error).splitlines()[0]
                raise InputError(f"torch.compile failed ({cause}). Use --set compile=false.") from error
            raise
