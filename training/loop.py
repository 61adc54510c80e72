"""The training loop and its learning rate schedule."""

import math
import time
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.training.batches import BatchLoader
from openset_oracle.training.checkpoints import Checkpoint, TrainingState
from openset_oracle.training.config import Recipe
from openset_oracle.training.networks.model import to_float_images
from openset_oracle.training.objectives import Batch, LossFunction, Objective
from openset_oracle.training.stepping import TrainStep, create_batch

# Reading the loss synchronizes the host with the device, so it happens at this interval, not on every step.
_REPORT_INTERVAL_SECONDS = 0.5
_DECAY_MILESTONES = (0.3, 0.6, 0.8)
_CYCLE_COUNTS = {"cosine": 1, "restarts": 3}
# At batch norm's momentum of 0.1, the earlier statistics keep a weight of 0.5% after these batches.
_STATISTICS_BATCH_COUNT = 50


class DivergenceError(ArithmeticError):
    """Raised when the loss or the features are non-finite."""


class Phase(NamedTuple):
    """Consecutive epochs with one loss and one learning rate schedule."""

    compute_loss: LossFunction
    epochs: range
    peak_learning_rate: float


class Loaders(NamedTuple):
    """The data of a run. `val` has only trained classes, and is given if it selects the best epoch."""

    train: BatchLoader
    val: BatchLoader | None
    outliers: BatchLoader | None

    def iter_epoch(
        self, seed: int, epoch: int, batch_size: int, first_batch: int
    ) -> Iterator[tuple[Tensor, ...]]:
        """Return the full batches of `epoch` from index `first_batch` on. Outliers repeat if they are few."""
        row_count = len(self.train)
        remaining = slice(first_batch * batch_size, row_count // batch_size * batch_size)
        train_order = np.random.default_rng([seed, epoch]).permutation(row_count)
        train_batches = self.train.iter_batches(train_order[remaining], batch_size)
        if self.outliers is None:
            return train_batches
        outlier_order = np.random.default_rng([seed, epoch, 1]).permutation(len(self.outliers))
        outlier_order = np.resize(outlier_order, row_count)
        outlier_batches = self.outliers.iter_batches(outlier_order[remaining], batch_size)
        batch_pairs = zip(train_batches, outlier_batches, strict=True)
        return (
            (torch.cat([pixels, outlier_pixels]), torch.cat([targets, outlier_targets]))
            for (pixels, targets), (outlier_pixels, outlier_targets) in batch_pairs
        )


def plan_phases(objective: Objective, recipe: Recipe) -> list[Phase]:
    """Return the main phase of `recipe`, and the fine-tuning phase if `objective` has one."""
    phases = [Phase(objective.compute_loss, range(recipe.epochs), recipe.learning_rate)]
    if objective.compute_finetune_loss:
        finetune_epochs = range(recipe.epochs, recipe.epochs + math.ceil(recipe.finetune * recipe.epochs))
        phases.append(Phase(objective.compute_finetune_loss, finetune_epochs, recipe.learning_rate / 10))
    return phases


def compute_learning_rate_factor(recipe: Recipe, step: int, step_count: int) -> float:
    """Return the learning rate at the zero-based `step` of `step_count`, as a fraction of the peak."""
    progress = step / step_count
    if progress < recipe.warmup:
        return min(1.0, (step + 1) / step_count / recipe.warmup)
    if cycle_count := _CYCLE_COUNTS.get(recipe.schedule):
        cycle = step * cycle_count // step_count
        start, end = max(recipe.warmup, cycle / cycle_count), (cycle + 1) / cycle_count
        return 0.5 + 0.5 * math.cos(math.pi * (progress - start) / (end - start))
    if recipe.schedule == "steps":
        return 0.2 ** sum(progress >= milestone for milestone in _DECAY_MILESTONES)
    return 1.0


def run_training_loop(
    train_step: TrainStep,
    phases: list[Phase],
    loaders: Loaders,
    seed: int,
    checkpoint: Checkpoint,
    reporter: ProgressReporter,
) -> TrainingState:
    """Train a model in place, and return the final state.

    Args:
        train_step: Has the model, its optimizer and the recipe.
        phases: The result of `plan_phases`.
        loaders: The data.
        seed: The seed of the batch order.
        checkpoint: Restored first if it exists, and saved periodically.
        reporter: Receives progress and diagnostics.
    """
    recipe, model = train_step.recipe, train_step.model
    # An epoch drops the rows after its last full batch. Shuffling makes those differ between epochs.
    steps_per_epoch, epoch_count = len(loaders.train) // recipe.batch_size, phases[-1].epochs.stop
    step_count = epoch_count * steps_per_epoch
    state = checkpoint.restore(train_step)
    if state.step:
        reporter.emit(
            Diagnostic(
                "training-resumed",
                "Resuming at step {step:,} of {step_count:,}, from {path}.",
                step=state.step,
                step_count=step_count,
                path=str(checkpoint.path),
            )
        )
    start_time, last_report_time = time.monotonic() - state.elapsed_seconds, -math.inf

    def report_loss(epoch: int) -> float:
        """Check, report and return the mean loss of the completed steps of `epoch`."""
        loss = train_step.loss_sum.item() / (state.step - epoch * steps_per_epoch)
        if not math.isfinite(loss):
            raise DivergenceError(f"the loss became {loss} in epoch {epoch + 1}")
        state.elapsed_seconds = time.monotonic() - start_time
        detail = f"epoch {epoch + 1}/{epoch_count}, loss {loss:.4f}"
        reporter.update("training", state.step / step_count, detail)
        return loss

    for phase in phases:
        run_step = train_step.create_step_function(phase.compute_loss)
        phase_start_step = phase.epochs.start * steps_per_epoch
        phase_step_count = len(phase.epochs) * steps_per_epoch
        for epoch in range(max(phase.epochs.start, len(state.train_losses)), phase.epochs.stop):
            model.train()
            first_batch = state.step - epoch * steps_per_epoch
            for pixels, targets in loaders.iter_epoch(seed, epoch, recipe.batch_size, first_batch):
                factor = compute_learning_rate_factor(recipe, state.step - phase_start_step, phase_step_count)
                train_step.optimizer.set_learning_rate(phase.peak_learning_rate * factor)
                run_step(pixels, targets)
                state.step += 1
                train_step.update_average(state.step)
                if time.monotonic() - last_report_time >= _REPORT_INTERVAL_SECONDS:
                    report_loss(epoch)
                    if checkpoint.is_due():
                        checkpoint.save(train_step, state)
                    last_report_time = time.monotonic()
            state.train_losses.append(report_loss(epoch))
            train_step.loss_sum.zero_()
            if loaders.val:
                _validate_epoch(train_step, phase.compute_loss, loaders.val, state)
    # A run that was long enough for a checkpoint is also protected while its store is written.
    if checkpoint.path.exists():
        checkpoint.save(train_step, state)
    if state.best_state_dict:
        model.load_state_dict(state.best_state_dict)
    if recipe.ema:
        _load_average(train_step, loaders, seed)
    return state


@torch.no_grad()
def _load_average(train_step: TrainStep, loaders: Loaders, seed: int) -> None:
    """Load the averaged parameters, and estimate the batch norm and spectral norm statistics for them."""
    model, recipe = train_step.model, train_step.recipe
    model.load_state_dict(train_step.averaged_parameters, strict=False)
    model.train()
    batches = chain.from_iterable(loaders.iter_epoch(seed, epoch, recipe.batch_size, 0) for epoch in count())
    for pixels, targets in islice(batches, _STATISTICS_BATCH_COUNT):
        model(create_batch(to_float_images(pixels), targets, model, recipe).images)


def _validate_epoch(
    train_step: TrainStep, compute_loss: LossFunction, loader: BatchLoader, state: TrainingState
) -> None:
    """Record the validation loss in `state`, and also the weights if it is the lowest so far."""
    loss = _compute_validation_loss(train_step, compute_loss, loader)
    if not math.isfinite(loss):
        raise DivergenceError(f"the validation loss became {loss}")
    if loss <= min(state.val_losses, default=math.inf):
        state.best_state_dict = {
            name: tensor.clone() for name, tensor in train_step.model.state_dict().items()
        }
    state.val_losses.append(loss)


@torch.no_grad()
def _compute_validation_loss(train_step: TrainStep, compute_loss: LossFunction, loader: BatchLoader) -> float:
    """Return the mean loss over fixed full batches, which are shuffled so that each has many classes."""
    batch_size = min(train_step.recipe.batch_size, len(loader))
    order = np.random.default_rng(0).permutation(len(loader))[: len(loader) // batch_size * batch_size]
    train_step.model.eval()
    losses = []
    for pixels, targets in loader.iter_batches(order, batch_size):
        images = to_float_images(pixels)
        losses.append(compute_loss(train_step.model(images), Batch(images, targets), train_step.recipe))
    return torch.stack(losses).mean().item()
