"""Time our training loop beside a plain one (DataLoader, float32, eager) with the same network and loss.

    python benchmarks/plain_loop.py --objective softmax --objective hybrid

The images are random, of CIFAR's shape. Each loop runs two epochs. The second gives the throughput, and
the extra time of the first is the start-up time.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from openset_oracle.common.progress import SILENT, ProgressReporter
from openset_oracle.datasets.images import ArrayDataset
from openset_oracle.datasets.partitions import Partition
from openset_oracle.training import devices
from openset_oracle.training.checkpoints import Checkpoint
from openset_oracle.training.config import Recipe, make_recipe
from openset_oracle.training.objectives import OBJECTIVES
from openset_oracle.training.plan import Plan
from openset_oracle.training.run import train_model
from openset_oracle.training.stepping import create_batch

CLASS_COUNT = 6


class FloatImageDataset(Dataset):
    def __init__(self, images: ArrayDataset) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images.labels)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        image = torch.from_numpy(self.images.pixels[row]).permute(2, 0, 1).contiguous() / 255
        return image, self.images.labels[row]


def time_plain_loop(plan: Plan, device: torch.device) -> list[float]:
    """Return the time at the end of each of two epochs."""
    recipe, model = plan.recipe, plan.create_model().to(device)
    options = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(
            model.parameters(), momentum=recipe.momentum, nesterov=recipe.momentum > 0, **options
        )
    else:
        optimizer = torch.optim.AdamW(model.parameters(), betas=(recipe.momentum, 0.999), **options)
    # On a CPU, workers would only take cores from the network.
    worker_options = {}
    if device.type == "cuda":
        worker_options = {"num_workers": 4, "pin_memory": True, "persistent_workers": True}
    loader = DataLoader(
        FloatImageDataset(plan.images), recipe.batch_size, shuffle=True, drop_last=True, **worker_options
    )
    end_times = []
    for _ in range(2):
        for images, targets in loader:
            batch = create_batch(images.to(device), targets.to(device), model, recipe)
            batch = batch._replace(images=batch.images.contiguous())
            loss = plan.objective.compute_loss(model(batch.images), batch, recipe)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for the device.
        end_times.append(time.perf_counter())
    return end_times


def time_our_loop(plan: Plan, device: torch.device) -> list[float]:
    """Return the time at the end of each of two epochs."""
    times_by_fraction = {}

    def record_time(task: str, fraction: float, detail: str) -> None:
        times_by_fraction[fraction] = time.perf_counter()

    with tempfile.TemporaryDirectory() as directory, devices.isolate_torch_state(device, 0):
        checkpoint = Checkpoint(Path(directory, "checkpoint"), {}, False, SILENT)
        train_model(plan, device, checkpoint, ProgressReporter(progress=record_time))
    return [times_by_fraction[0.5], times_by_fraction[1.0]]


def create_random_plan(objective: str, recipe_name: str, recipe: Recipe, row_count: int) -> Plan:
    rows, classes = np.arange(row_count), np.arange(CLASS_COUNT)
    images = ArrayDataset(
        name="random",
        pixels=np.random.default_rng(0).integers(0, 256, (row_count, 32, 32, 3), np.uint8),
        labels=rows % CLASS_COUNT,
        classes=tuple(map(str, classes)),
        ids=rows,
        origins=np.full(row_count, "train"),
        is_built_in=False,
    )
    return Plan(
        images=images,
        partition=Partition(),
        rows={"train": rows},
        known_classes=classes,
        trained_classes=classes,
        objective_name=objective,
        recipe_name=recipe_name,
        recipe=recipe,
        seed=0,
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    objective_names = [
        name
        for name, objective in OBJECTIVES.items()
        if not (objective.compute_finetune_loss or objective.uses_outliers)
    ]
    parser.add_argument("--objective", action="append", choices=objective_names, help="default: softmax")
    parser.add_argument("--recipe", default="paper")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, help="steps per epoch; default: 400 on a GPU, 8 on a CPU")
    parser.add_argument("--device")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = devices.resolve_device(arguments.device)
    step_count = arguments.steps or (8 if device.type == "cpu" else 400)
    overrides = dict(assignment.split("=", 1) for assignment in arguments.set) | {"epochs": 2}

    # Trigger torch's once-per-process initialization, so that it counts toward neither loop's start-up.
    layer = torch.nn.Conv2d(1, 1, 1, device=device)
    layer(torch.ones(1, 1, 1, 1, device=device)).sum().backward()
    torch.optim.SGD(layer.parameters()).step()

    print(f"{devices.describe_device(device)}, torch {torch.__version__}, {step_count} steps per epoch\n")
    print("| Objective | Network | Mode | Images/s, ours / plain | Ratio | Start-up s, ours / plain |")
    print("| --- | --- | --- | --: | --: | --: |")
    for objective in arguments.objective or ["softmax"]:
        recipe = make_recipe(arguments.recipe, objective, "cifar10", overrides)
        recipe = devices.resolve_precision(recipe, device)
        row_count = step_count * recipe.batch_size
        plan = create_random_plan(objective, arguments.recipe, recipe, row_count)
        throughputs, startup_seconds = [], []
        for time_loop in (time_our_loop, time_plain_loop):
            start_time = time.perf_counter()
            first_end_time, second_end_time = time_loop(plan, device)
            epoch_seconds = second_end_time - first_end_time
            throughputs.append(row_count / epoch_seconds)
            startup_seconds.append(max(0, first_end_time - start_time - epoch_seconds))
        cells = [
            objective,
            recipe.network,
            f"{recipe.precision}, compiled" if recipe.compile else recipe.precision,
            f"{throughputs[0]:,.0f} / {throughputs[1]:,.0f}",
            f"{throughputs[0] / throughputs[1]:.1f}x",
            f"{startup_seconds[0]:.1f} / {startup_seconds[1]:.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
