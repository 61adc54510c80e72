"""Save the state of a run periodically, and resume from it.

A tensor's key in the file is `GROUP/NAME`. The groups are "model", "best", "average", "run", and
"optimizer PARAMETER" for each parameter.
"""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from openset_oracle.common.atomic_writes import open_atomic, remove_temporary_files
from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.common.text import format_list
from openset_oracle.training.stepping import TrainStep
from openset_oracle.training.weights import read_tensors, serialize_tensors

# The minimum interval between saves, in seconds.
_MIN_SAVE_INTERVAL_SECONDS = 3.0
# The interval is also at least this multiple of the last save's duration, which limits saving to 2%.
_SAVE_INTERVAL_FACTOR = 50


@dataclass
class TrainingState:
    """The progress of a run, apart from its model and optimizer. The losses are one per completed epoch."""

    step: int = 0
    elapsed_seconds: float = 0.0
    train_losses: list[float] = field(default_factory=list)
    val_losses: list[float] = field(default_factory=list)
    best_state_dict: dict[str, Tensor] = field(default_factory=dict)

    def serialize_curve(self) -> dict[str, list[float]]:
        """Return the `curve` entry of a checkpoint's header and of a store's provenance."""
        return {"loss": self.train_losses} | ({"val_loss": self.val_losses} if self.val_losses else {})


class Checkpoint:
    """The checkpoint file of a run. An existing file is read and validated on construction.

    Args:
        path: The file.
        identity: The inputs that determine the run's result. A file with another identity is never resumed.
        force: Whether to ignore a damaged or mismatched file, rather than raise an `InputError`.
        reporter: Receives a diagnostic if the file is ignored.
    """

    def __init__(self, path: Path, identity: dict[str, Any], force: bool, reporter: ProgressReporter) -> None:
        self.path = path
        self._identity = json.loads(json.dumps(identity))  # Comparable with a header that was read back.
        self._saved_content = None
        self._next_save_time = time.monotonic() + _MIN_SAVE_INTERVAL_SECONDS
        if path.exists():
            try:
                self._saved_content = self._read_content()
            except InputError as error:
                if not force:
                    raise InputError(f"{error} Delete it, or restart the run with --force.") from error
                reporter.emit(
                    Diagnostic("checkpoint-ignored", "{cause} Restarting from step 0.", cause=str(error))
                )

    def _read_content(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, header = read_tensors(self.path)
        saved_identity = header.get("identity", {})
        changed_keys = [
            key
            for key in self._identity | saved_identity
            if saved_identity.get(key) != self._identity.get(key)
        ]
        if changed_keys:
            raise InputError(
                f"{self.path} belongs to an unfinished run that differs in {format_list(changed_keys)}."
            )
        return tensors, header

    def is_due(self) -> bool:
        """Return whether the interval since the last save has elapsed."""
        return time.monotonic() >= self._next_save_time

    def save(self, train_step: TrainStep, state: TrainingState) -> None:
        """Write `state`, and the model, optimizer and random generator of `train_step`."""
        start_time, device = time.monotonic(), train_step.device
        groups = {
            "model": train_step.model.state_dict(),
            "best": state.best_state_dict,
            "average": train_step.averaged_parameters,
            "run": {"loss_sum": train_step.loss_sum, device.type: _get_generator(device).get_state()},
        }
        groups |= {f"optimizer {name}": tensors for name, tensors in train_step.optimizer.states.items()}
        tensors = {f"{group}/{name}": tensor for group in groups for name, tensor in groups[group].items()}
        header = {
            "identity": self._identity,
            "step": state.step,
            "seconds": state.elapsed_seconds,
            "curve": state.serialize_curve(),
        }
        with open_atomic(self.path, force=True) as stream:
            stream.write(serialize_tensors(tensors, header))
        end_time = time.monotonic()
        interval = max(_MIN_SAVE_INTERVAL_SECONDS, _SAVE_INTERVAL_FACTOR * (end_time - start_time))
        self._next_save_time = end_time + interval

    def restore(self, train_step: TrainStep) -> TrainingState:
        """Load the saved run into `train_step` and return its state, or else return the initial state."""
        if self._saved_content is None:
            return TrainingState()
        tensors, header = self._saved_content
        self._saved_content = None
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor

        train_step.model.load_state_dict(groups["model"])
        for name, tensor in groups.get("average", {}).items():
            train_step.averaged_parameters[name].copy_(tensor)
        train_step.loss_sum.copy_(groups["run"]["loss_sum"])
        device = train_step.device
        if device.type in groups["run"]:  # Each device type has its own generator.
            _get_generator(device).set_state(groups["run"][device.type])
        for parameter_name, optimizer_state in train_step.optimizer.states.items():
            for name, tensor in groups.get(f"optimizer {parameter_name}", {}).items():
                optimizer_state[name].copy_(tensor)
        return TrainingState(
            step=header["step"],
            elapsed_seconds=header["seconds"],
            train_losses=header["curve"]["loss"],
            val_losses=header["curve"].get("val_loss", []),
            best_state_dict=groups.get("best", {}),
        )

    def remove(self) -> None:
        """Delete the file, and any temporary file of an interrupted save."""
        self.path.unlink(missing_ok=True)
        remove_temporary_files(self.path)


def _get_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
