"""Read the latents of a store into memory."""

import re
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.detectors.base import ClassInfo, FeatureBatch, LabeledRows
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.linear_head import FITTED_HEAD_KEY
from openset_oracle.featurestore.schema import ERROR_ARRAY_NAMES, Store
from openset_oracle.kernels.hashing import hash_rows
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.threads import WorkerPool, raise_if_cancelled

# The squares of smaller differences would underflow in float32.
_MIN_SPREAD = 1e-12
# The provenance entries that name the encoder of a store.
_ENCODER_KEYS = ("objective", "pretrained", "model")


def get_latents_dtype(store: Store, split_name: str) -> np.dtype:
    """Return the dtype in memory of the split `split_name` of `store`. Only train and val may be float16."""
    is_float16 = store.splits[split_name].arrays["latents"].dtype.name == "float16"
    return np.dtype(np.float16 if is_float16 and split_name != "test" else np.float32)


def create_class_info(store: Store, known: np.ndarray) -> ClassInfo:
    """Describe the classes of `store`. Unless it says otherwise, its logits are in the order of `known`."""
    logit_classes = known if store.logit_classes is None else store.logit_classes
    return ClassInfo(store.classes, known, logit_classes if len(logit_classes) == store.logit_count else None)


def _detect_embedding(store: Store) -> bool | None:
    """Return whether the latents of `store` are embeddings, or None if its header does not show it."""
    if store.latent_columns is not None:
        # The columns of an embedding are numbered, and those of measurements have individual names.
        stems = {re.sub(r"\d+", "", name) for name in store.latent_columns}
        if len(stems) > max(1, store.width / 2):
            return False
    has_model_logits = store.logit_count and FITTED_HEAD_KEY not in store.provenance
    return True if has_model_logits or any(key in store.provenance for key in _ENCODER_KEYS) else None


def create_batch(store: Store, latents: np.ndarray, arrays: Mapping[str, Array]) -> FeatureBatch:
    """Return a batch of outputs of the model that produced `store`.

    Args:
        store: Provides the head and the kind of logits.
        latents: The rows, in memory.
        arrays: The rows' other arrays, of which the logits and the errors are used.
    """
    stored_arrays = {
        name: arrays[name].to_float() for name in ("logits", *ERROR_ARRAY_NAMES) if name in arrays
    }
    return FeatureBatch(
        latents,
        store.head,
        stored_arrays,
        store.one_vs_rest,
        store.name,
        is_embedding=_detect_embedding(store),
    )


def _read_split(store: Store, split_name: str, report_row_count: Callable[[int], None]) -> LabeledRows:
    split = store.splits[split_name]
    latents = np.empty((len(split), store.width), get_latents_dtype(store, split_name))
    hashes = np.empty(len(split), np.uint64)
    spread = 0.0
    for start, block in split.arrays["latents"].to_float().enumerate_blocks():
        raise_if_cancelled()
        float32_block, stop = to_float32_rows(block), start + len(block)
        latents[start:stop] = block if latents.dtype == block.dtype else float32_block
        hashes[start:stop] = hash_rows(float32_block)
        if spread < _MIN_SPREAD:
            spread = max(spread, np.abs(float32_block - latents[:1]).max(initial=0))
        report_row_count(stop)
    if 0 < spread < _MIN_SPREAD:
        raise InputError(
            f"the {split_name} latents differ by at most {spread:.1g}, which is too small to compare in "
            "float32. Multiply all the splits by one factor."
        )
    ids = np.arange(len(split)) if split.ids is None else split.ids
    return LabeledRows(create_batch(store, latents, split.arrays), split.labels, ids, hashes, split.groups)


def read_rows(
    store: Store, workers: WorkerPool, split_names: Iterable[str] | None = None
) -> dict[str, LabeledRows]:
    """Read splits in parallel, since decompression takes most of the time.

    Args:
        store: The store to read.
        workers: The threads, and the callback for progress.
        split_names: The splits to read. By default, all.
    """
    names = list(store.splits if split_names is None else split_names)
    total_row_count = sum(len(store.splits[name]) for name in names)
    read_row_counts = dict.fromkeys(names, 0)

    def read_split(index: int, _: int) -> LabeledRows:
        def report_row_count(row_count: int) -> None:
            read_row_counts[names[index]] = row_count
            if workers.progress:
                workers.progress(sum(read_row_counts.values()) / total_row_count)

        with prefix_errors(store.name):
            return _read_split(store, names[index], report_row_count)

    splits = WorkerPool(workers.thread_count).map_blocks(read_split, len(names), 1)
    return dict(zip(names, splits, strict=True))
