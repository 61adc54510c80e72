"""The predicted known class of each row, and whether it is correct."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.detectors.base import (
    ClassInfo,
    DiagnosticSink,
    LabeledRows,
    MissingInputError,
)
from openset_oracle.detectors.classifier import NO_CLASS, Classifier
from openset_oracle.detectors.gaussian import get_class_means
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring.fitting import ReferenceData
from openset_oracle.scoring.validation.logits import LOGIT_ORDER_HINT, find_misordered_classes


class Correctness(NamedTuple):
    is_correct: np.ndarray | None  # For each row. None if the logits cannot be compared with the labels.
    misordered_classes: Sequence[str] = ()  # The classes whose rows match another logit column.


def _create_logit_classifier(classes: ClassInfo) -> Classifier:
    names = [
        name if is_known else ""
        for name, is_known in zip(classes.names, classes.is_known(np.arange(len(classes.names))), strict=True)
    ]
    labels = classes.logit_classes
    return Classifier(names, None if labels is None else np.where(classes.is_known(labels), labels, NO_CLASS))


def create_classifier(reference_data: ReferenceData, has_logits: bool, workers: WorkerPool) -> Classifier:
    """Return the classifier of a store.

    Args:
        reference_data: Provides the classes, and the train rows for the means.
        has_logits: Whether every row that it will classify has logits, so that it may need no means.
        workers: The threads, which report no progress.
    """
    classifier = _create_logit_classifier(reference_data.classes)
    if has_logits and classifier.logit_labels is not None:
        return classifier
    try:
        class_means = get_class_means(reference_data.get_context("train", workers), normalize=False)
    except MissingInputError:
        return classifier
    return replace(classifier, mean_labels=class_means.labels, means=class_means.means)


def compute_correctness(
    rows: LabeledRows, classes: ClassInfo, is_order_recorded: bool, workers: WorkerPool, emit: DiagnosticSink
) -> Correctness:
    """Compare the class of the largest logit with each row's label, for the accuracy and OSCR.

    Args:
        rows: Known and unknown rows.
        classes: The class of each logit column.
        is_order_recorded: Whether training recorded those classes. Otherwise their order is checked.
        workers: The threads.
        emit: Receives the reason if the comparison is impossible.
    """
    predicted = _create_logit_classifier(classes).predict_from_logits(rows.features, workers)
    if predicted is None or classes.logit_classes is None:
        return Correctness(None)
    if not np.isin(rows.labels, classes.logit_classes).any():
        emit(
            Diagnostic(
                "accuracy-without-labels",
                "Left out accuracy and OSCR: the known test rows have no labels of the model's classes.",
            )
        )
        return Correctness(None)
    is_correct, is_known = np.equal(predicted, rows.labels), classes.is_known(rows.labels)
    if is_order_recorded or not is_known.any():
        return Correctness(is_correct)
    if names := classes.get_names(find_misordered_classes(rows.labels[is_known], predicted[is_known])):
        emit(
            Diagnostic(
                "accuracy-logit-order",
                "Left out accuracy and OSCR: the logit columns of {classes:list} match the labels far better "
                "in another order. " + LOGIT_ORDER_HINT,
                classes=names,
            )
        )
        return Correctness(None, names)
    return Correctness(is_correct)
