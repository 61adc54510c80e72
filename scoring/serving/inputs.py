"""Turn a user's new rows, images or texts into batches that are comparable with a store's rows."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import SILENT, ProgressReporter
from openset_oracle.detectors.base import FeatureBatch, LogitForm, MemoCache, concatenate_batches
from openset_oracle.featurestore.arrays import MAX_MAGNITUDE, Array
from openset_oracle.featurestore.encoder_source import TEXT_COLUMN_KEY, EncoderSource
from openset_oracle.featurestore.formats.base import DecimalSeparator
from openset_oracle.featurestore.model_probe import check_probe
from openset_oracle.featurestore.names import contains_images
from openset_oracle.featurestore.schema import Head
from openset_oracle.kernels.linalg.rowwise import compute_max_magnitude
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring.validation.logits import LogitScale, check_new_logits

if TYPE_CHECKING:
    from openset_oracle.featurestore.importing.new_rows import NewRows

_VALUES_PER_BATCH = 1 << 23
_MAX_ROWS_PER_BATCH = 1 << 16


@dataclass(frozen=True)
class InputOptions:
    """How to read new rows: as for `import_features` and, for images, `encode_images`."""

    allow_pickle: bool = False
    decimal: DecimalSeparator | None = None
    device: str | None = None
    reporter: ProgressReporter = SILENT


class InputBlock(NamedTuple):
    """Consecutive new rows. `texts` and the `diagnostics` of the whole input are as in `NewRows`."""

    ids: np.ndarray
    batch: FeatureBatch
    texts: np.ndarray | None = None
    diagnostics: Sequence[Diagnostic] = ()


@dataclass(frozen=True, eq=False)
class InputSchema:
    """What new rows must be like.

    Args:
        width: The number of latent columns.
        column_names: Their names, if the store has them.
        head: The store's head.
        is_head_fitted: Whether that was fitted on the store, so that it does not identify the encoder.
        one_vs_rest: Whether the logits are inputs of sigmoids.
        logit_count: The number of logit columns, or 0.
        logit_form: What the val rows' stored logits are.
        logit_scale: The relation of those to the head's.
        stored_names: The stored arrays that the val rows have. Others are ignored in new rows.
    """

    width: int
    column_names: list[str] | None
    head: Head | None
    is_head_fitted: bool
    one_vs_rest: bool
    logit_count: int
    logit_form: LogitForm
    logit_scale: LogitScale
    stored_names: list[str]

    def convert_array(
        self, latents: Any, workers: WorkerPool, uses_logits: bool = False
    ) -> FeatureBatch | None:
        """Return `latents` as a batch if it is a valid array of floats. Otherwise `iter_batches` raises.

        With `uses_logits`, the head's logits are checked instead: an invalid value would reach them, and
        a further pass over the latents would take as long as computing them on `workers`.
        """
        is_array = type(latents) is np.ndarray and latents.dtype.kind == "f" and latents.size > 0
        if not is_array or latents.ndim not in (1, 2) or latents.shape[-1] != self.width:
            return None
        if latents.dtype != np.float32:
            with np.errstate(over="ignore"):
                latents = latents.astype(np.float32)
        latents = to_float32_rows(latents.reshape(-1, self.width))
        batch = FeatureBatch(latents, self.head, {}, self.one_vs_rest)
        checked_values = batch.get_logits(workers) if uses_logits and self.head else latents
        if not compute_max_magnitude(checked_values, workers) <= MAX_MAGNITUDE:
            return None
        return batch if self.logit_scale == (1, 0) else self._check_logits(batch, workers)

    def iter_batches(
        self, inputs: Any, encoder: EncoderSource, options: InputOptions, workers: WorkerPool
    ) -> Iterator[InputBlock]:
        """Check `inputs`, and return an iterator over its consecutive blocks.

        Args:
            inputs: Latents in any form that `import_features` accepts, a store's test rows, image paths,
                or texts.
            encoder: The encoder that they must come from.
            options: How to read them.
            workers: The threads.
        """
        is_small_array = isinstance(inputs, np.ndarray) and inputs.size <= self._block_row_count * self.width
        if is_small_array and (batch := self.convert_array(inputs, workers)):
            return iter([InputBlock(np.arange(len(batch)), batch)])
        return self.iter_row_batches(self.open_rows(inputs, encoder, options), workers)

    def open_rows(
        self, inputs: Any, encoder: EncoderSource, options: InputOptions, with_groups: bool = False
    ) -> "NewRows":
        """Check `inputs` as `iter_batches` does. `with_groups` is as for `read_new_rows`."""
        # The readers of files take longer to import than a detector takes to load.
        from openset_oracle.featurestore.importing.new_rows import read_new_rows

        # Only images and texts need torch. `extraction` is a higher layer, which this package cannot import.
        if encoder.takes_texts:
            from openset_oracle.featurestore.importing.text_rows import read_new_texts

            column = encoder.provenance[TEXT_COLUMN_KEY]
            if texts := read_new_texts(inputs, self.width, column, options.allow_pickle, with_groups):
                encode = import_module("openset_oracle.extraction.texts.new_texts").encode_new_texts
                rows = encode(encoder, texts, options.device, options.reporter)
                if (width := rows.arrays["latents"].shape[1]) != self.width:
                    raise InputError(
                        f"{encoder.provenance['pretrained']} gives {width} columns, but the store's latents "
                        f"have {self.width}. Restore the model that the store was extracted with."
                    )
                return rows
        elif is_image_input(inputs):
            encode = import_module("openset_oracle.extraction.new_images").encode_new_images
            inputs = encode(encoder, inputs, options.device, options.reporter)
        rows = read_new_rows(
            inputs, self.width, self.column_names, options.allow_pickle, options.decimal, with_groups
        )
        for encoder_id in rows.encoder_ids:
            encoder.check_identity(encoder_id)
        if rows.probe:
            check_probe(encoder.provenance, rows.probe)
        for weight in rows.head_weights:
            self._check_head(weight.read_float32())
        return rows

    def iter_row_batches(self, rows: "NewRows", workers: WorkerPool) -> Iterator[InputBlock]:
        """Yield consecutive blocks of `rows`, which are checked on `workers`."""
        row_count = self._block_row_count
        for index, (ids, arrays) in enumerate(rows.iter_blocks(row_count)):
            texts = None if rows.texts is None else rows.texts[index * row_count :][:row_count]
            yield InputBlock(ids, self._create_batch(arrays, workers), texts, rows.diagnostics)

    @property
    def _block_row_count(self) -> int:
        return max(1, min(_MAX_ROWS_PER_BATCH, _VALUES_PER_BATCH // self.width))

    def _check_head(self, weight: np.ndarray) -> None:
        if self.head is None or self.is_head_fitted:
            return
        expected = self.head.weight
        # The tolerance covers half precision, and the sort covers another order of the classes.
        if weight.shape != expected.shape or not np.allclose(
            np.sort(weight, axis=0), np.sort(expected, axis=0), atol=0.01 * np.abs(expected).max()
        ):
            raise InputError("the input has the head of another model. Use latents from the same encoder.")

    def _create_batch(self, arrays: dict[str, np.ndarray], workers: WorkerPool) -> FeatureBatch:
        latents = to_float32_rows(arrays.pop("latents"))
        if self.is_head_fitted and "logits" not in self.stored_names:
            arrays.pop("logits", None)
        stored_arrays = {name: Array.from_values(values, name) for name, values in arrays.items()}
        return self._check_logits(FeatureBatch(latents, self.head, stored_arrays, self.one_vs_rest), workers)

    def _check_logits(self, batch: FeatureBatch, workers: WorkerPool) -> FeatureBatch:
        batch = check_new_logits(batch, self.logit_count, self.logit_form, self.logit_scale, workers)
        arrays = {name: array for name, array in batch.stored_arrays.items() if name in self.stored_names}
        return replace(batch, stored_arrays=arrays, cache=MemoCache())


def concatenate_blocks(blocks: Sequence[InputBlock]) -> InputBlock:
    """Join the consecutive `blocks` of one input."""
    ids, batches, texts, diagnostics = zip(*blocks, strict=True)
    all_texts = None if texts[0] is None else np.concatenate(texts)
    return InputBlock(np.concatenate(ids), concatenate_batches(batches), all_texts, diagnostics[0])


def is_image_input(inputs: Any) -> bool:
    """Return whether `inputs` is the path of an image or a directory of images, or a list with one."""
    paths = inputs if isinstance(inputs, list | tuple) else [inputs]
    return any(
        isinstance(path, str | os.PathLike) and contains_images(Path(path).expanduser()) for path in paths
    )
