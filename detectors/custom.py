"""A user's detectors: functions of `Features`, and precomputed scores."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, Literal

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.detectors.base import FeatureBatch, FitContext
from openset_oracle.detectors.method import AUTO, Method
from openset_oracle.detectors.parameters import ReferenceSplit
from openset_oracle.detectors.registry import GROUPS, METHODS
from openset_oracle.detectors.requests import Request
from openset_oracle.detectors.requirements import Input, check_batches
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.formats.base import DecimalSeparator
from openset_oracle.featurestore.importing.scores import (
    SAVED_COLUMNS,
    ScoreColumn,
    read_score_vector,
    read_scores,
)
from openset_oracle.featurestore.schema import Head
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.threads import WorkerPool

type SplitName = Literal["train", "val", "test"]
type DetectorFunction = Callable[Concatenate[Features, ...], Any]

# The other columns of --save-scores, and the parameters of np.savez.
_RESERVED_NAMES = (*SAVED_COLUMNS, "file", "allow_pickle")


def _create_read_only_view(values: np.ndarray) -> np.ndarray:
    view = values.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True)
class Features:
    """The argument of a user's detector function. "train" and "val" have only their known rows."""

    _test_batch: FeatureBatch
    _get_context: Callable[[ReferenceSplit], FitContext]
    _workers: WorkerPool

    def latents(self, split: SplitName) -> np.ndarray:
        """Return the read-only float32 latents of `split`."""
        return _create_read_only_view(to_float32_rows(self._get_batch(split).latents))

    def logits(self, split: SplitName) -> np.ndarray:
        """Return the read-only logits of `split`: the stored ones, or else the head's."""
        batch = self._get_batch(split)
        check_batches([Input.LOGITS], [batch])
        return _create_read_only_view(batch.get_logits(self._workers))

    def labels(self, split: SplitName) -> np.ndarray:
        """Return each row's index among the known classes, in logit order. `split` is "train" or "val"."""
        if split == "test":
            raise InputError("a detector may not see the labels of the test rows.")
        context = self._get_reference(split)
        labels, classes = context.rows.labels, context.classes.logit_classes
        if classes is None or not np.isin(labels, classes).all():
            classes = context.classes.known
        return classes.argsort()[np.sort(classes).searchsorted(labels)]

    @property
    def head(self) -> Head:
        """The read-only weight and bias of the linear head."""
        return Head(*map(_create_read_only_view, self._test_batch.get_head()))

    def _get_batch(self, split: SplitName) -> FeatureBatch:
        return self._test_batch if split == "test" else self._get_reference(split).rows.features

    def _get_reference(self, split: ReferenceSplit) -> FitContext:
        if split not in ("train", "val"):
            raise InputError(f"split must be train, val or test; got '{split}'.")
        return self._get_context(split)


@dataclass(frozen=True, kw_only=True)
class UserFunction(Method):
    """A function that fits and scores in one call."""

    is_user_defined = True

    name: str
    function: DetectorFunction

    def compute_scores(
        self,
        batch: FeatureBatch,
        get_context: Callable[[ReferenceSplit], FitContext],
        settings: Mapping[str, Any],
        workers: WorkerPool,
    ) -> np.ndarray:
        """Call the function, and validate its result.

        Args:
            batch: The rows that it sees as "test".
            get_context: Returns the reference rows of a split, when the function uses them.
            settings: Its keyword arguments.
            workers: The threads that compute logits.
        """
        output = self.function(Features(batch, get_context, workers), **settings)
        scores = read_score_vector(Array.from_values(output, f"the result of {self.name}"))
        if len(scores) != len(batch):
            raise InputError(f"{self.name} gave {len(scores):,} scores for {len(batch):,} test rows.")
        return scores


@dataclass(frozen=True, kw_only=True)
class UserScores(Method):
    """Precomputed scores of one store's test rows."""

    is_user_defined = True

    column: ScoreColumn


class _TunableFunction:
    def __init__(self, function: DetectorFunction, grid: dict[str, tuple[Any, ...]]) -> None:
        self.function, self.grid = function, grid
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def __call__(self, features: Features, /, **settings: Any) -> Any:
        return self.function(features, **settings)


def with_grid(function: DetectorFunction, /, **grid: Iterable[Any]) -> DetectorFunction:
    """Return a detector that calls `function` with the keyword arguments that do best on the val rows.

    Args:
        function: A function of `Features` and of keyword arguments.
        grid: For each of those arguments, a list of numbers, strings or booleans.
    """
    values_by_key = {}
    for key, values in grid.items():
        items = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        items = [item.item() if isinstance(item, np.generic) else item for item in items]
        if not items or not all(isinstance(item, int | float | str | None) for item in items):
            raise InputError(f"{key} must be a list of numbers, strings or booleans; got {values!r}.")
        values_by_key[key] = tuple(items)
    return _TunableFunction(function, values_by_key)


def create_user_request(name: str, source: Any, decimal: DecimalSeparator | None = None) -> Request:
    """Return the request `name` for `source`: a function of `Features`, an array, or a `path[:key]`.

    `decimal` is as for `import_features`.
    """
    if not name or name in (*METHODS, *GROUPS, AUTO, *_RESERVED_NAMES):
        raise InputError(
            f"your detector needs a name of its own; '{name}' is empty or reserved. Write it as NAME=FILE."
        )
    if callable(source):
        grid = source.grid if isinstance(source, _TunableFunction) else {}
        return Request(name, UserFunction(name=name, function=source), {}, is_required=True, grid=grid)
    return Request(name, UserScores(column=read_scores(source, name, decimal)), {}, is_required=True)
