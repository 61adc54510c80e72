"""The arguments of a detector's fit function and score function.

    def fit_x(context: FitContext, *, parameter: Count = 1) -> XState
    def score_x(state: XState, batch: FeatureBatch, execution: ExecutionContext) -> np.ndarray

A state is a frozen dataclass of arrays and scalars, none of which has a processor-specific layout. A detector
without a state is `score_x(batch, execution, *, parameter)` alone. A higher score means more likely unknown.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, Concatenate, Literal, Self

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.detectors.parameters import ReferenceSplit
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.schema import Head
from openset_oracle.kernels.linalg.products import apply_linear
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.threads import WorkerPool

type DiagnosticSink = Callable[[Diagnostic], None]
type LogitForm = Literal["raw", "log-probabilities", "probabilities"]
type RowFunction = Callable[..., np.ndarray]  # Maps blocks of rows to one output row for each input row.

_LOGITS_PER_BLOCK = 1 << 24


class MissingInputError(InputError):
    """The data lack an input that a method requires. `code` identifies the cause, as in a `Diagnostic`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class MemoCache(dict[Hashable, Any]):
    """Intermediate results that several methods share."""

    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the value of `key`, and call `compute` only if the cache does not have it."""
        if key not in self:
            self[key] = compute()
        return self[key]


@dataclass(frozen=True, eq=False)
class FeatureBatch:
    """A model's outputs for some rows. It has no labels.

    Args:
        latents: One row for each sample, in float32. Rows that are only fitted on may be float16.
        head: The model's linear head, which computes the logits unless they are stored.
        stored_arrays: "logits" and the error arrays where they exist, as results of `Array.to_float`.
            They are read on first use.
        one_vs_rest: Whether the logits are inputs of sigmoids, and not of a softmax.
        source_name: Precedes the message of an error in reading `stored_arrays`.
        logit_form: What the stored logits are, as found by `scoring.validation.logits`.
        is_embedding: Whether the latents are embeddings or measurements. None if the store does not show it.
        cache: Values derived from these rows, such as their logits and their neighbors.
    """

    latents: np.ndarray
    head: Head | None = None
    stored_arrays: Mapping[str, Array] = field(default_factory=dict)
    one_vs_rest: bool = False
    source_name: str = "the input"
    logit_form: LogitForm = "raw"
    is_embedding: bool | None = None
    cache: MemoCache = field(default_factory=MemoCache, repr=False)

    def __len__(self) -> int:
        return len(self.latents)

    @property
    def logit_count(self) -> int:
        """The number of logit columns, or 0 with neither a head nor stored logits."""
        if self.head is not None:
            return len(self.head.weight)
        return self.stored_arrays["logits"].shape[1] if "logits" in self.stored_arrays else 0

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the rows at which `mask` is true."""
        if mask.all():
            return self
        arrays = {name: array.select_rows(mask) for name, array in self.stored_arrays.items()}
        return replace(self, latents=self.latents[mask], stored_arrays=arrays, cache=MemoCache())

    def read_array(self, name: str) -> np.ndarray:
        """Return the stored array `name`, in float32."""
        with prefix_errors(self.source_name):
            return self.cache.get_or_compute(name, lambda: self.stored_arrays[name].read(np.float32))

    def get_head(self) -> Head:
        """Return the head, or raise `MissingInputError`."""
        if self.head is None:
            raise MissingInputError("no-head", "there is no head")
        return self.head

    def get_logits(self, workers: WorkerPool, from_head: bool = False) -> np.ndarray:
        """Return the stored logits. Without those, or with `from_head`, compute the head's on `workers`."""
        if "logits" in self.stored_arrays and not from_head:
            return self.read_array("logits")
        return self.cache.get_or_compute(
            "head logits", lambda: apply_linear(self.latents, *self.get_head(), workers)
        )

    def map_logits(self, function: RowFunction, workers: WorkerPool) -> np.ndarray:
        """Return `function(logits)`, computed in blocks of rows on `workers`."""
        return workers.map_rows(function, self.get_logits(workers))


def concatenate_batches(batches: Sequence[FeatureBatch]) -> FeatureBatch:
    """Join `batches`, which come from one model, with the stored arrays that all of them have."""
    if len(batches) == 1:
        return batches[0]
    arrays = {
        name: Array.concatenate([batch.stored_arrays[name] for batch in batches])
        for name in batches[0].stored_arrays
        if all(name in batch.stored_arrays for batch in batches)
    }
    latents = np.concatenate([batch.latents for batch in batches])
    return replace(batches[0], latents=latents, stored_arrays=arrays, cache=MemoCache())


@dataclass(frozen=True, eq=False)
class LabeledRows:
    """A batch with each row's label, id, hash of its latents and, if the store has groups, group."""

    features: FeatureBatch
    labels: np.ndarray
    ids: np.ndarray  # The row indices, if the store has no ids.
    hashes: np.ndarray
    groups: np.ndarray | None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def latents(self) -> np.ndarray:
        return self.features.latents

    @property
    def unit_keys(self) -> np.ndarray:
        """Each row's group, or else its hash. Rows with one key are not independent observations."""
        return self.hashes if self.groups is None else self.groups

    def select_rows(self, mask: np.ndarray) -> "LabeledRows":
        """Return the rows at which `mask` is true."""
        if mask.all():
            return self
        groups = None if self.groups is None else self.groups[mask]
        return LabeledRows(
            self.features.select_rows(mask), self.labels[mask], self.ids[mask], self.hashes[mask], groups
        )


@dataclass(frozen=True, eq=False)
class ClassInfo:
    """The meaning of the labels, each of which is an index into `names`."""

    names: Sequence[str]
    known: np.ndarray
    logit_classes: np.ndarray | None  # The label of each logit column, if that is determined.
    is_logit_order_doubtful: bool = False  # Whether the labels contradict `logit_classes`.

    @cached_property
    def _known_mask(self) -> np.ndarray:
        return np.bincount(self.known, minlength=len(self.names)) > 0

    def is_known(self, labels: np.ndarray) -> np.ndarray:
        """Return whether each of `labels` is a known class."""
        return self._known_mask[labels]

    def get_names(self, labels: np.ndarray) -> list[str]:
        """Return the class name of each of `labels`."""
        return [self.names[label] for label in labels]


@dataclass(frozen=True)
class ExecutionContext:
    """The resources of a score function. They never change a score."""

    workers: WorkerPool


@dataclass(frozen=True, eq=False)
class FitContext:
    """The inputs of a fit function. It has no test rows and no unknown rows.

    Args:
        split: The split that the `reference` setting selected, for messages.
        rows: The reference rows, which are the known rows of that split.
        classes: The meaning of their labels.
        seed: Seeds every random choice.
        workers: The threads to compute on.
        emit: Receives the diagnostics for the user.
        cache: The results of `@memoize` functions, which all detectors with these rows share.
    """

    split: ReferenceSplit
    rows: LabeledRows
    classes: ClassInfo
    seed: int
    workers: WorkerPool
    emit: DiagnosticSink
    cache: MemoCache = field(default_factory=MemoCache, repr=False)

    @property
    def head(self) -> Head:
        return self.rows.features.get_head()

    @property
    def logit_count(self) -> int:
        return self.rows.features.logit_count

    def get_logit_columns(self) -> np.ndarray:
        """Return a new array with the logit column of each reference row's class, or -1 if it has none."""
        if self.classes.is_logit_order_doubtful:
            raise MissingInputError("logit-order", "the order of the logit columns contradicts the labels")
        column_by_label = np.full(len(self.classes.names), -1)
        if (logit_classes := self.classes.logit_classes) is not None:
            column_by_label[logit_classes] = np.arange(len(logit_classes))
        columns = column_by_label[self.rows.labels]
        if (columns < 0).all():
            raise MissingInputError(
                "no-model-labels", f"the {self.split} rows have no labels of the model's classes"
            )
        return columns

    def iter_logit_blocks(self, from_head: bool = False) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of the reference rows with their logits, the head's if `from_head` is true.

        The logits of a large train split would not fit in memory, so they are streamed and not cached.
        """
        features = self.rows.features
        is_stored = "logits" in features.stored_arrays and not from_head
        block_row_count = _LOGITS_PER_BLOCK // max(1, self.logit_count)
        if self.split != "train" or len(features) <= block_row_count:
            yield slice(None), features.get_logits(self.workers, from_head)
        elif is_stored:
            for start, block in features.stored_arrays["logits"].enumerate_blocks():
                if len(block):
                    yield slice(start, start + len(block)), to_float32_rows(block)
        else:
            for row_slice in self.workers.iter_slices(len(features), block_row_count):
                yield row_slice, apply_linear(features.latents[row_slice], *self.head, self.workers)

    def map_logits(self, function: RowFunction, *arrays: np.ndarray, from_head: bool = False) -> np.ndarray:
        """Return `function(logits, *arrays)` for the reference rows, computed in blocks.

        Each of `arrays` has one value for each reference row. `from_head` is as for `iter_logit_blocks`.
        """
        outputs = [
            self.workers.map_rows(function, logits, *(array[row_slice] for array in arrays))
            for row_slice, logits in self.iter_logit_blocks(from_head)
        ]
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)


def memoize[**Parameters, Value](
    function: Callable[Concatenate[FitContext, Parameters], Value],
) -> Callable[Concatenate[FitContext, Parameters], Value]:
    """Cache the result of `function` in its `FitContext`, once for each combination of further arguments."""

    @wraps(function)
    def call_cached(context: FitContext, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Value:
        key = (function, *args, *kwargs.items())
        return context.cache.get_or_compute(key, lambda: function(context, *args, **kwargs))

    return call_cached
