"""The steps that end a verdict, each with its measured gain and its command."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from openset_oracle.common.text import format_count
from openset_oracle.featurestore.classes import format_class_list
from openset_oracle.featurestore.encoder_source import TEXT_COLUMN_KEY
from openset_oracle.featurestore.reader import IN_MEMORY_STORE_NAME
from openset_oracle.featurestore.schema import Store
from openset_oracle.scoring.discoveries.learning import MIN_VAL_GROUP_COUNT, MIN_VAL_ROW_COUNT
from openset_oracle.scoring.results import Headroom, NextStep, Step
from openset_oracle.scoring.serving.conformal import list_keep_arguments

# The recommended number of labels is the smallest that gives this fraction of the largest gain.
_MIN_GAIN_FRACTION = 0.5
_MIN_GAIN = 0.002
_PRETRAINED_ENCODERS = ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k")
_TEXT_ENCODERS = ("sentence-transformers/all-mpnet-base-v2", "sentence-transformers/all-MiniLM-L6-v2")


@dataclass(frozen=True)
class CommandContext:
    """What the commands refer to.

    Args:
        store: The store that was scored.
        known_names: Its known classes.
        is_known_given: Whether the user named them, and the commands must do so too.
        is_cross_fitted: Whether its val rows lack the unknown classes.
        known_val_keys: The `unit_keys` of its known val rows.
        test_id: The id of one of its test rows.
        has_scored_layers: Whether this run has already scored every layer.
    """

    store: Store
    known_names: list[str]
    is_known_given: bool
    is_cross_fitted: bool
    known_val_keys: np.ndarray
    test_id: object
    has_scored_layers: bool = False

    @property
    def known_arguments(self) -> list[str]:
        return ["--known", format_class_list(self.known_names)]

    @property
    def unit_count(self) -> int:
        """The number of distinct known val rows, or of their groups."""
        return len(np.unique(self.known_val_keys))

    def list_output_arguments(self, path: str) -> list[str]:
        """Return the arguments that save a detector to `path`, with a `--keep` that the val rows support."""
        # About half of the units set the threshold.
        keep_arguments = list_keep_arguments(max(1, self.unit_count * 2 // 5)) if self.unit_count else []
        return [*keep_arguments, "-o", path]

    def format_command(self, name: str, *arguments: str) -> str:
        """Return the shell text of the command `name` on the store, with `arguments`."""
        path = "STORE" if self.store.name.startswith(IN_MEMORY_STORE_NAME) else self.store.name
        options = self.known_arguments if self.is_known_given else []
        return shlex.join(["oracle", name, path, *arguments, *options])


def _is_inconclusive(step: Step) -> bool:
    """Return whether the gain of `step` has an interval, which is not above zero."""
    return step.gain_low is not None and not step.is_significant


def list_next_steps(headroom: Headroom, tuned: Step | None, context: CommandContext) -> list[NextStep]:
    """Return the steps in the order of their cost to the user, without those that were measured not to gain.

    Args:
        headroom: The measurements, with the label curve.
        tuned: The detector or the pair that the val rows chose among the table's, if they did.
        context: What the commands refer to.
    """
    steps = []
    if tuned:
        text = f"Tune on the val rows, which choose {tuned.detector} (-d auto searches further)"
        command = context.format_command(
            "fit", "-d", tuned.detector, *context.list_output_arguments("tuned.h5")
        )
        steps.append(NextStep("tune", text, tuned.auroc - headroom.best_detector.auroc, command))
    has_enough_rows = len(context.known_val_keys) >= MIN_VAL_ROW_COUNT
    adaptive = headroom.adaptive
    if (
        adaptive
        and not _is_inconclusive(adaptive)
        and has_enough_rows
        and context.unit_count >= MIN_VAL_GROUP_COUNT
    ):
        command = context.format_command("discover", *context.list_output_arguments("adapted.h5"))
        text = "Adapt on unlabelled rows: the test rows, or a batch that you add"
        steps.append(NextStep("adapt", text, adaptive.gain, command))
    if not _is_inconclusive(headroom.best_oracle):
        steps.append(_create_label_step(headroom, context))
    steps.append(_create_encoder_step(headroom, context))
    return [step for step in steps if step.gain is None or step.gain >= _MIN_GAIN]


def _create_label_step(headroom: Headroom, context: CommandContext) -> NextStep:
    """Recommend the fewest labels that gain much more than the methods that need none."""
    unlabelled_auroc = max(step.auroc for step in (headroom.best_detector, headroom.adaptive) if step)
    max_auroc = max(point.auroc for point in headroom.label_curve)
    min_auroc = min(max_auroc, unlabelled_auroc + _MIN_GAIN_FRACTION * (max_auroc - unlabelled_auroc))
    point = next(point for point in headroom.label_curve if point.auroc >= min_auroc)
    text = f"Label {format_count(point.unknown_row_count, 'unknown row')}"
    text += ", import them with --val-unknown," if context.is_cross_fitted else ""
    command = context.format_command("fit", "-d", point.oracle, *context.list_output_arguments("labelled.h5"))
    return NextStep("label", f"{text} and fit an oracle", point.auroc - headroom.best_detector.auroc, command)


def _create_encoder_step(headroom: Headroom, context: CommandContext) -> NextStep:
    store, representation = context.store, headroom.best_on_oracle_representation
    if store.layers and not context.has_scored_layers:
        text, command = "Use another layer", context.format_command("score", "--layer", "all")
    elif TEXT_COLUMN_KEY in store.provenance:
        model = next(name for name in _TEXT_ENCODERS if name != store.provenance.get("pretrained"))
        text = f"Extract the same texts as OTHER with another encoder, such as {model}"
        command = context.format_command("score", "OTHER")
    elif (dataset := str(store.provenance.get("dataset") or "")) and "added_unknowns" not in store.provenance:
        model = next(name for name in _PRETRAINED_ENCODERS if name != store.provenance.get("pretrained"))
        # A store has only the name of a directory. The ids of a built-in data set are numbers.
        is_built_in = str(context.test_id).isdecimal()
        dataset = dataset if is_built_in or Path(dataset).exists() else "IMAGES"
        arguments = ["oracle", "extract", model, dataset, *context.known_arguments, "-o", "other.h5"]
        text, command = "Use another encoder", shlex.join(arguments)
    else:
        text = "Use another layer or encoder, imported as OTHER"
        command = context.format_command("score", "OTHER")
    if representation is None:
        return NextStep("representation", text, None, command)
    text += ". Training on every class improves the best oracle by"
    return NextStep("representation", text, representation.gain, command)
