"""The training step, which is the same on every device, its compilation, and its replay as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from openset_oracle.common.errors import InputError
from openset_oracle.training.augmentation import append_rotations, augment_images, mix_images
from openset_oracle.training.config import Recipe
from openset_oracle.training.networks.model import Model, ModelOutputs, to_float_images
from openset_oracle.training.objectives import Batch, LossFunction
from openset_oracle.training.optimizer import Optimizer

type StepFunction = Callable[[Tensor, Tensor], None]

# These steps let cuDNN select its algorithms and the compiler run, which is impossible during a capture.
_STEPS_BEFORE_CAPTURE = 3
# A study's worker compiles several models. Beyond Dynamo's default limit of 8 they would run uncompiled.
_RECOMPILE_LIMIT = 256


def _compile_model(model: Model) -> Callable[[Tensor], ModelOutputs]:
    """Return the forward function of `model`, which is compiled on its first call."""
    compiled_model = torch.compile(model, dynamic=False)

    def run_forward(images: Tensor) -> ModelOutputs:
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
            return compiled_model(images)

    return run_forward


def create_batch(images: Tensor, targets: Tensor, model: Model, recipe: Recipe) -> Batch:
    """Return the training batch of `model` for `images` from 0 to 1, augmented as `recipe` specifies."""
    for _ in range(recipe.randaugment):
        from openset_oracle.training.randaugment import apply_randaugment  # torchvision is slow to import.

        images = apply_randaugment(images, recipe.magnitude).contiguous(memory_format=torch.channels_last)
    images, mixup_weights = augment_images(images, recipe), None
    if recipe.mixup:
        images, mixup_weights = mix_images(images, recipe.mixup)
    if model.rotation_head is not None:
        images = append_rotations(images)
    return Batch(images, targets, mixup_weights)


class TrainStep:
    """A model and its optimizer. A step adds its loss to `loss_sum`, and never waits for the device."""

    def __init__(self, model: Model, recipe: Recipe) -> None:
        model.to(memory_format=torch.channels_last)
        self.model, self.recipe, self.device = model, recipe, model.device
        self.loss_sum = torch.zeros((), device=self.device)
        self.optimizer = Optimizer(model, recipe)
        self._forward = _compile_model(model) if recipe.compile else model
        self.averaged_parameters = {
            name: parameter.detach().clone() for name, parameter in model.named_parameters() if recipe.ema
        }

    @torch.no_grad()
    def update_average(self, step_count: int) -> None:
        """Add the parameters after `step_count` steps to their moving average, if the recipe has one."""
        if decay := self.recipe.ema:
            # The bias correction of Adam, so that the untrained parameters have no weight in a short run.
            weight = (1 - decay) / (1 - decay**step_count)
            parameters: list[Tensor] = list(self.model.parameters())
            torch._foreach_lerp_(list(self.averaged_parameters.values()), parameters, weight)

    def create_step_function(self, compute_loss: LossFunction) -> StepFunction:
        """Return a function that trains on a batch of pixels and targets. All batches must have one size."""

        def run_step(pixels: Tensor, targets: Tensor) -> None:
            batch = create_batch(to_float_images(pixels), targets, self.model, self.recipe)
            loss = self._backpropagate(compute_loss, batch)
            self.optimizer.apply_gradients()
            self.loss_sum += loss

        uses_cuda_graph = self.device.type == "cuda" and self.recipe.cuda_graph
        return _CudaGraphStep(run_step) if uses_cuda_graph else run_step

    def _backpropagate(self, compute_loss: LossFunction, batch: Batch) -> Tensor:
        uses_bfloat16 = self.recipe.precision == "bfloat16"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=uses_bfloat16, cache_enabled=False):
            outputs = self._forward(batch.images)
        loss = compute_loss(outputs, batch, self.recipe)
        loss.backward()
        return loss.detach()


class _CudaGraphStep:
    """Runs the first steps eagerly, on a side stream as capture requires, and then replays a CUDA graph."""

    def __init__(self, run_step: StepFunction) -> None:
        self._run_step, self._call_count = run_step, 0
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self._static_inputs: list[Tensor] = []

    def __call__(self, pixels: Tensor, targets: Tensor) -> None:
        if not self._static_inputs:
            self._static_inputs = [torch.empty_like(pixels), torch.empty_like(targets)]
        self._static_inputs[0].copy_(pixels)
        self._static_inputs[1].copy_(targets)
        self._call_count += 1
        if self._call_count <= _STEPS_BEFORE_CAPTURE:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._run_step(*self._static_inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if self._call_count == _STEPS_BEFORE_CAPTURE + 1:
            self._capture_step()
        self._graph.replay()

    def _capture_step(self) -> None:
        """Record the step without running it."""
        try:
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._run_step(*self._static_inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"the CUDA graph could not be captured ({cause}). Use --set cuda_graph=false."
            ) from error
