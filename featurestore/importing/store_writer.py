"""Write a store from the user's own loop, with at most one batch of latents in memory."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from openset_oracle.common.atomic_writes import check_output_path
from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.progress import SILENT, NoteCallback
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.arrays import Array, to_bytes
from openset_oracle.featurestore.classes import ClassSelection
from openset_oracle.featurestore.importing.pipeline import import_features
from openset_oracle.featurestore.importing.values import to_matrix
from openset_oracle.featurestore.schema import LAYER_PREFIX, SPLITS
from openset_oracle.featurestore.spool import Spool
from openset_oracle.featurestore.text_vectors import concatenate_values

_VECTOR_ROLES = ("labels", "ids", "groups")


class SpooledArray:
    """A matrix that is accumulated in a temporary file, one batch at a time.

    Args:
        name: The name in messages.
        directory: The directory of the file, or None for the system's temporary directory.
    """

    def __init__(self, name: str, directory: Path | None) -> None:
        self._name = name
        self._spool = Spool(directory)
        self._batch_layouts: list[tuple[np.dtype, int]] = []  # The dtype and the row count of each batch.
        self._width = 0

    def validate_batch(self, values: Any) -> np.ndarray:
        """Validate the batch `values`, and return it as a float matrix for `append`."""
        array = Array.from_values(values, f"a batch of {self._name}")
        block = to_matrix(array, transpose=False).to_float().read()
        if self._width not in (0, block.shape[1]):
            raise InputError(
                f"{array.name} has {block.shape[1]} columns, but the previous batches have {self._width}."
            )
        return block

    def append(self, block: np.ndarray) -> None:
        """Write `block`, a validated batch, to the temporary file."""
        self._spool.append(to_bytes(block).data)
        self._batch_layouts.append((block.dtype.newbyteorder("<"), len(block)))
        self._width = block.shape[1]

    def to_array(self) -> Array:
        """Return all batches as one array, which streams from the temporary file."""
        common_dtype = np.result_type(*{dtype for dtype, _ in self._batch_layouts})
        total_row_count = sum(row_count for _, row_count in self._batch_layouts)

        def iter_blocks() -> Iterator[np.ndarray]:
            for record, (dtype, row_count) in zip(self._spool, self._batch_layouts, strict=True):
                block = np.frombuffer(record, dtype).reshape(row_count, self._width)
                yield block.astype(common_dtype, copy=False)

        return Array(self._name, (total_row_count, self._width), common_dtype, iter_blocks)


class _BatchAccumulator:
    """The batches of one split, or of one unknown class in a split. Matrices are spooled to disk."""

    def __init__(self, split: str, roles: list[str], directory: Path) -> None:
        self._split = split
        self.roles = roles
        self._matrices = {
            role: SpooledArray(f"{split} {role}", directory) for role in roles if role not in _VECTOR_ROLES
        }
        self._vectors: dict[str, list[np.ndarray]] = {role: [] for role in roles if role in _VECTOR_ROLES}

    def validate_batch(self, batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the converted values of `batch`, by role."""
        if set(batch) != set(self.roles):
            raise InputError(
                f"this {self._split} batch has {format_list(batch)}, but the first had "
                f"{format_list(self.roles)}."
            )
        blocks = {role: matrix.validate_batch(batch[role]) for role, matrix in self._matrices.items()}
        blocks |= {role: Array.from_values(batch[role], role).read_vector() for role in self._vectors}
        if len({len(block) for block in blocks.values()}) > 1:
            row_counts = format_list(f"{len(block)} {role}" for role, block in blocks.items())
            raise InputError(f"a {self._split} batch has {row_counts}. The row counts must be equal.")
        return blocks

    def append_batch(self, blocks: Mapping[str, np.ndarray]) -> None:
        for role, matrix in self._matrices.items():
            matrix.append(blocks[role])
        for role, vectors in self._vectors.items():
            vectors.append(blocks[role])

    def concatenate_batches(self) -> dict[str, Array | np.ndarray]:
        return {
            **{role: matrix.to_array() for role, matrix in self._matrices.items()},
            **{role: concatenate_values(vectors) for role, vectors in self._vectors.items()},
        }


class StoreWriter:
    """A context manager that collects batches, and writes the store if its block ends without an exception.

    Args:
        output: The path of the store.
        classes: The names of the labels 0, 1, 2 and so on.
        known: The known labels, in the order of the logits. The default is the labels of the train rows.
        unknown_labels: The labels of the unknown rows, as an alternative to `known`.
        head: An `nn.Linear`, or (weight, bias).
        all_classes: Whether the encoder was trained on every class, as for an oracle representation.
        force: Whether to replace an existing `output`.
        note: Called with the message of each diagnostic.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        *,
        classes: Any = None,
        known: ClassSelection | None = None,
        unknown_labels: ClassSelection | None = None,
        head: Any = None,
        all_classes: bool = False,
        force: bool = False,
        note: NoteCallback = SILENT.note,
    ) -> None:
        self._path = Path(output).expanduser()
        check_output_path(self._path, force)
        self._import_features = partial(
            import_features,
            output=self._path,
            classes=classes,
            known=known,
            unknown_labels=unknown_labels,
            head=head,
            all_classes=all_classes,
            force=force,
            note=note,
        )
        # By split and unknown class. None outside the `with` block.
        self._accumulators: dict[tuple[str, str | None], _BatchAccumulator] | None = None

    def __enter__(self) -> Self:
        self._accumulators = {}
        return self

    def add(
        self,
        split: str,
        latents: Any,
        labels: Any = None,
        *,
        unknown: str | None = None,
        logits: Any = None,
        layers: Mapping[str, Any] | None = None,
        ids: Any = None,
        groups: Any = None,
    ) -> None:
        """Add a batch of rows. An invalid batch raises an `InputError`, and adds nothing.

        Args:
            split: "train", "val" or "test".
            latents: An array or a tensor of shape (rows, width).
            labels: The class of each row.
            unknown: The name of the unknown class of all these val or test rows, instead of `labels`.
            logits: The model's logits, of shape (rows, classes).
            layers: Further layers by name, from the input onwards. Each has shape (rows, its width).
            ids: The id of each row.
            groups: The group of each row.
        """
        if self._accumulators is None:
            raise InputError("call add inside the block of `with StoreWriter(...) as writer`.")
        if split not in SPLITS:
            raise InputError(f"split must be train, val or test, not '{split}'.")
        if unknown is not None and (split == "train" or labels is not None):
            raise InputError(f"unknown='{unknown}' requires the val or test split, and excludes labels.")
        arguments = {"latents": latents, "logits": logits, "labels": labels, "ids": ids, "groups": groups}
        arguments |= {LAYER_PREFIX + name: values for name, values in (layers or {}).items()}
        batch = {role: values for role, values in arguments.items() if values is not None}
        accumulator = self._accumulators.get((split, unknown))
        if accumulator is None:
            accumulator = _BatchAccumulator(split, list(batch), self._path.parent)
        with prefix_errors(str(self._path)):
            blocks = accumulator.validate_batch(batch)
        accumulator.append_batch(blocks)
        self._accumulators[split, unknown] = accumulator

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        accumulators, self._accumulators = self._accumulators or {}, None
        if error_type is not None:
            return
        sources: dict[str, Any] = {}
        for (split, unknown_class), accumulator in accumulators.items():
            arrays = accumulator.concatenate_batches()
            if unknown_class is None:
                sources[split] = arrays
            else:
                keyword = "unknown" if split == "test" else "val_unknown"
                sources.setdefault(keyword, {})[unknown_class] = arrays
        roles = next(iter(accumulators.values())).roles if accumulators else []
        if layers := [role.removeprefix(LAYER_PREFIX) for role in roles if role.startswith(LAYER_PREFIX)]:
            sources |= {"latents": "latents", "layers": layers}
        self._import_features(**sources)
