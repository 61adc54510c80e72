"""Check the head, the stored logits and the labels against each other, for `score` and `predict`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.detectors.base import DiagnosticSink, FeatureBatch, LabeledRows, LogitForm, MemoCache
from openset_oracle.detectors.grouping import select_sample_mask
from openset_oracle.detectors.softmax import log_sum_exp
from openset_oracle.featurestore.arrays import Array, get_block_row_count, iter_row_slices
from openset_oracle.featurestore.schema import Head
from openset_oracle.kernels.linalg.products import apply_linear
from openset_oracle.kernels.runtime.layout import to_float32_rows
from openset_oracle.kernels.runtime.threads import WorkerPool

LOGIT_ORDER_HINT = (
    "List the classes in the columns' order: with oracle import --known, or in a dump's known array."
)
_SAMPLE_ROW_COUNT = 512
# A stored column may differ from the head's by this fraction of the logits' standard deviation, plus the
# rounding error of bfloat16.
_RELATIVE_TOLERANCE = 0.05
_BFLOAT16_EPSILON = 2.0**-7
_SCALE_TOLERANCE = 0.005
_SUM_TOLERANCE = 0.03
_MIN_TOP_CLASS_AGREEMENT = 0.95
# Fewer new rows could resemble a softmax output by chance.
_MIN_ROW_COUNT_FOR_FORM = 8
# The column order is rejected if another gains this much accuracy over this many classes.
_MIN_ACCURACY_GAIN = 0.3
_MIN_MOVED_CLASS_COUNT = 10
_ORDER_SIGNIFICANCE_LEVEL = 0.01
_MIN_IMPROVED_FRACTION = 0.75


class LogitScale(NamedTuple):
    """The stored logits are `factor` times the head's, plus `offset`, as after temperature scaling."""

    factor: float = 1.0
    offset: float = 0.0


class _Sample(NamedTuple):
    """A sample of the rows of a batch that has stored logits."""

    latents: np.ndarray
    logits: np.ndarray
    form: LogitForm


def check_logits(
    rows_by_split: Mapping[str, LabeledRows], workers: WorkerPool, emit: DiagnosticSink
) -> tuple[dict[str, LabeledRows], LogitScale]:
    """Return the rows with logits that are comparable across the splits, and their scale.

    Args:
        rows_by_split: The rows of one store.
        workers: The threads.
        emit: Receives a diagnostic if the head's logits replace the stored ones.

    Raises:
        InputError: The head does not reproduce the stored logits.
    """
    samples = {
        split: _read_sample(rows.features, is_streamed=split == "train")
        for split, rows in rows_by_split.items()
        if "logits" in rows.features.stored_arrays
    }
    if not samples:
        return dict(rows_by_split), LogitScale()
    head, scale = rows_by_split[next(iter(samples))].features.head, LogitScale()
    if head is not None:
        raw_samples = [sample for sample in samples.values() if sample.form == "raw"]
        scale = _fit_scale(raw_samples[0], head, workers) if raw_samples else scale
        for split, sample in samples.items():
            with prefix_errors(rows_by_split[split].features.source_name):
                _check_head(sample, head, scale, f"the {split} logits", workers)
            if sample.form != "raw":
                emit(
                    Diagnostic(
                        "logits-from-head",
                        "Using the head's logits: the stored ones are {form}.",
                        form=sample.form,
                    )
                )
    checked_rows = {
        split: replace(rows, features=_select_logits(rows.features, samples.get(split), scale, workers))
        for split, rows in rows_by_split.items()
    }
    return checked_rows, scale


def check_new_logits(
    batch: FeatureBatch, logit_count: int, logit_form: LogitForm, scale: LogitScale, workers: WorkerPool
) -> FeatureBatch:
    """Return the new rows of `predict` with logits that are comparable with those of the val rows.

    Args:
        batch: The new rows.
        logit_count: That of the val rows from `check_logits`.
        logit_form: Likewise.
        scale: The scale from `check_logits`.
        workers: The threads.

    Raises:
        InputError: The logits of `batch` do not come from the store's model.
    """
    if "logits" not in batch.stored_arrays:
        return _select_logits(batch, None, scale, workers)
    column_count = batch.stored_arrays["logits"].shape[1]
    if logit_count not in (0, column_count):
        raise InputError(
            f"the input has {column_count} logit columns, and the val rows have {logit_count}. "
            "Use the same model."
        )
    sample = _read_sample(batch, is_streamed=False)
    if batch.head is not None:
        _check_head(sample, batch.head, scale, "the input's logits", workers)
        return _select_logits(batch, sample, scale, workers)
    if logit_count and len(batch) >= _MIN_ROW_COUNT_FOR_FORM and sample.form != logit_form:
        raise InputError(
            f"the input's logits are {sample.form}, and those of the val rows are {logit_form}. "
            "Save both before the softmax."
        )
    return replace(batch, logit_form=logit_form)


def _read_sample(batch: FeatureBatch, is_streamed: bool) -> _Sample:
    mask = select_sample_mask(len(batch), _SAMPLE_ROW_COUNT)
    if is_streamed:
        with prefix_errors(batch.source_name):
            logits = batch.stored_arrays["logits"].select_rows(mask).read(np.float32)
    else:
        logits = batch.read_array("logits")[mask]
    logits = logits.astype(np.float64)
    return _Sample(to_float32_rows(batch.latents[mask]), logits, _classify_logits(logits))


def _classify_logits(logits: np.ndarray) -> LogitForm:
    """Return the form of `logits`. One-hot rows count as raw: they have no other form."""
    if logits.shape[1] < 2 or np.isin(logits, (0, 1)).all():
        return "raw"
    low, high = logits.min(), logits.max()
    if low >= 0:
        sums = logits.sum(axis=1)
        is_normalized = any(np.allclose(sums, total, rtol=_SUM_TOLERANCE) for total in (1, 100))
        # Sigmoids and rounded probabilities have no fixed sum. Unlike cosine similarities, they saturate.
        is_saturated = high <= 1 and (low < 0.001 or (low < 0.1 and high > 0.99))
        return "probabilities" if is_normalized or is_saturated else "raw"
    is_normalized = np.abs(log_sum_exp(logits)).max() < _SUM_TOLERANCE or not logits.max(axis=1).any()
    return "log-probabilities" if high < _SUM_TOLERANCE and is_normalized else "raw"


def _fit_scale(sample: _Sample, head: Head, workers: WorkerPool) -> LogitScale:
    """Regress the stored logits on the head's. A negligible or non-positive fit gives the identity."""
    head_logits = apply_linear(sample.latents, *head, workers).astype(np.float64)
    centered = head_logits - head_logits.mean()
    factor = float((centered * sample.logits).mean() / (centered.var() or np.inf))
    is_identity = np.square(sample.logits - head_logits).mean() <= _SCALE_TOLERANCE**2 * centered.var()
    if factor <= 0 or is_identity:
        return LogitScale()
    return LogitScale(factor, float(sample.logits.mean() - factor * head_logits.mean()))


def _scale_head(head: Head, scale: LogitScale) -> Head:
    return Head(head.weight * np.float32(scale.factor), head.bias * np.float32(scale.factor) + scale.offset)


def _check_head(sample: _Sample, head: Head, scale: LogitScale, name: str, workers: WorkerPool) -> None:
    """Raise an `InputError` unless `head` at `scale` reproduces the logits of `sample`, called `name`."""
    weight, bias = _scale_head(head, scale)
    expected = apply_linear(sample.latents, weight, bias, workers).astype(np.float64)
    if sample.form == "raw":
        errors = np.sqrt(np.square(sample.logits - expected).mean(axis=0))
        term_sizes = np.square(sample.latents, dtype=np.float64).mean(axis=0) * np.square(weight, dtype=float)
        magnitudes = np.sqrt(term_sizes.sum(axis=1) + np.square(expected).mean(axis=0))
        is_wrong = errors > _RELATIVE_TOLERANCE * expected.std() + _BFLOAT16_EPSILON * magnitudes
        if not is_wrong.any():
            return
        evidence = f"{is_wrong.sum():,} of {len(is_wrong):,} columns differ, by up to {errors.max():.3g} RMS"
    else:
        top_values = np.take_along_axis(sample.logits, expected.argmax(axis=1)[:, None], axis=1)[:, 0]
        agreement = np.mean(top_values >= sample.logits.max(axis=1) - _RELATIVE_TOLERANCE)
        if agreement >= _MIN_TOP_CLASS_AGREEMENT:
            return
        evidence = f"the top class differs in {1 - agreement:.0%} of the rows"
    raise InputError(
        f"the head does not reproduce {name} from the latents: {evidence}. Save the weight and the bias of "
        "the same model, with the latents that enter them, or omit either the head or the logits."
    )


def _select_logits(
    batch: FeatureBatch, sample: _Sample | None, scale: LogitScale, workers: WorkerPool
) -> FeatureBatch:
    """Keep the stored logits of `batch` if they are raw or there is no head. Otherwise use the head's."""
    if sample is not None and (sample.form == "raw" or batch.head is None):
        return replace(batch, logit_form=sample.form)
    arrays = {name: array for name, array in batch.stored_arrays.items() if name != "logits"}
    if batch.head is not None and scale != LogitScale():
        latents, head = batch.latents, _scale_head(batch.head, scale)
        shape, dtype = (len(batch), batch.logit_count), np.dtype(np.float32)
        row_slices = list(iter_row_slices(len(batch), get_block_row_count(shape, dtype)))
        arrays["logits"] = Array(
            "logits",
            shape,
            dtype,
            lambda: (apply_linear(latents[row_slice], *head, workers) for row_slice in row_slices),
            verified=True,
        )
    return replace(batch, stored_arrays=arrays, cache=MemoCache())


def find_misordered_classes(labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the labels whose rows match the logit column of another class far better than their own.

    Args:
        labels: The class of each known row.
        predicted: The class of its largest logit.
    """
    class_count = max(labels.max(), predicted.max()) + 1
    row_counts = np.bincount(labels, minlength=class_count)
    correct_counts = np.bincount(labels[labels == predicted], minlength=class_count)
    # A class that is mostly predicted correctly has the right column.
    candidates = np.flatnonzero(2 * correct_counts < row_counts)
    if len(candidates) < 2:
        return candidates[:0]
    is_candidate = np.isin(labels, candidates) & np.isin(predicted, candidates)
    confusion = np.zeros((len(candidates), len(candidates)), np.int32)
    indices = candidates.searchsorted(labels[is_candidate]), candidates.searchsorted(predicted[is_candidate])
    np.add.at(confusion, indices, 1)
    gains = confusion.max(axis=1) - confusion.diagonal()
    if np.count_nonzero(gains) < 2:
        return candidates[:0]
    # With few rows in each class, only the total is evidence.
    is_one_to_one = len(set(confusion.argmax(axis=1))) >= 0.9 * len(candidates)
    is_large_gain = gains.sum() > _MIN_ACCURACY_GAIN * len(labels)
    if is_one_to_one and is_large_gain and np.count_nonzero(gains) >= _MIN_MOVED_CLASS_COUNT:
        return candidates[gains > 0]
    return candidates[_find_significant_cycles(confusion, int(np.count_nonzero(row_counts)))]


def _find_significant_cycles(confusion: np.ndarray, class_count: int) -> np.ndarray:
    """Return the mask of the classes in those cycles of the best column order that chance does not explain.

    Under the null hypothesis, a row is at least as likely to get its own column as any other. The likelihood
    ratio is corrected for the choice among `class_count` columns for each class of the cycle.
    """
    # Importing SciPy takes longer than all the checks, and most stores never get here.
    from scipy.optimize import linear_sum_assignment
    from scipy.special import xlogy

    columns = linear_sum_assignment(confusion, maximize=True)[1]
    assigned_counts, diagonal_counts = confusion[np.arange(len(columns)), columns], confusion.diagonal()
    totals = np.maximum(assigned_counts + diagonal_counts, 1)
    log_ratios = sum(xlogy(counts, 2 * counts / totals) for counts in (assigned_counts, diagonal_counts))
    evidence = np.sign(assigned_counts - diagonal_counts) * log_ratios - np.log(class_count)
    is_misordered, is_visited = np.zeros((2, len(columns)), bool)
    for index in range(len(columns)):
        cycle = []
        while not is_visited[index]:
            is_visited[index] = True
            cycle.append(index)
            index = columns[index]
        # Classes that a model merges into one column improve in one direction only.
        if cycle and np.mean(assigned_counts[cycle] > 2 * diagonal_counts[cycle]) >= _MIN_IMPROVED_FRACTION:
            is_misordered[cycle] = evidence[cycle].sum() > -np.log(_ORDER_SIGNIFICANCE_LEVEL)
    return is_misordered
