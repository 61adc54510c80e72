"""The inputs that a method can require, and the checks that run before a detector is fitted."""

from collections.abc import Collection, Sequence
from enum import StrEnum

import numpy as np

from openset_oracle.detectors.base import FeatureBatch, FitContext, MissingInputError
from openset_oracle.detectors.grouping import select_sample_mask
from openset_oracle.featurestore.schema import NETWORK_SCORE_ARRAYS

_SAMPLE_ROW_COUNT = 1024
# Negative values up to this fraction of the latents' total magnitude are rounding errors.
_MAX_NEGATIVE_FRACTION = 1e-3


class Input(StrEnum):
    """An input that a method may require. The value is its description for users.

    The last two depend on the unknown rows' labels, so they are checked where an oracle's folds are built.
    """

    LOGITS = "logits"  # Log-probabilities suffice: the method is invariant to a shift of a row.
    RAW_LOGITS = "raw logits"
    RECONSTRUCTION_ERROR = "reconstruction error"
    ROTATION_ERROR = "rotation error"
    ODIN_SCORES = "stored ODIN scores"
    GRAM_SCORES = "stored Gram scores"
    MC_DROPOUT_SCORES = "stored MC dropout scores"
    KNOWN_ROWS = "known rows"
    LABELLED_KNOWN_ROWS = "labelled known rows"
    HEAD = "a head"
    NONNEGATIVE_LATENTS = "latents of 0 or more"
    LATENTS = "latents"
    KNOWN_AND_UNKNOWN_ROWS = "known and unknown rows"
    TWO_UNKNOWN_CLASSES = "two unknown classes"


# The detector, as `--scores` names it, that computes each input from the network.
NETWORK_SCORE_INPUTS = {
    Input.ODIN_SCORES: "odin",
    Input.GRAM_SCORES: "gram",
    Input.MC_DROPOUT_SCORES: "mc-dropout",
}
# The inputs that only the encoder can compute, in addition to the latents.
STORED_INPUTS = (Input.RECONSTRUCTION_ERROR, Input.ROTATION_ERROR, *NETWORK_SCORE_INPUTS)


def _requires_logits(requires: Collection[Input]) -> bool:
    return Input.LOGITS in requires or Input.RAW_LOGITS in requires


def _check_logits(requires: Collection[Input], batch: FeatureBatch) -> None:
    if not _requires_logits(requires):
        return
    if not batch.logit_count:
        raise MissingInputError("no-logits", "there are no logits, and no head to compute them")
    form = batch.logit_form
    if form == "probabilities" or (form != "raw" and Input.RAW_LOGITS in requires):
        raise MissingInputError(f"logits-are-{form}", f"the logits are {form} (save them before the softmax)")


def check_softmax_logits(batch: FeatureBatch) -> None:
    """Raise `MissingInputError` if `batch` has a single logit, whose softmax is constant."""
    if batch.logit_count < 2:
        raise MissingInputError("single-logit", "a softmax requires at least 2 logits; got 1")


def check_batches(requires: Collection[Input], batches: Sequence[FeatureBatch]) -> None:
    """Raise `MissingInputError` if `batches`, which have the same stored arrays, lack one of `requires`."""
    first_batch = batches[0]
    for batch in batches:
        _check_logits(requires, batch)
    if Input.HEAD in requires:
        first_batch.get_head()
    if Input.RECONSTRUCTION_ERROR in requires and "reconstruction_error" not in first_batch.stored_arrays:
        raise MissingInputError("no-reconstruction-error", "there is no reconstruction error")
    if Input.ROTATION_ERROR in requires and "rotation_error" not in first_batch.stored_arrays:
        raise MissingInputError(
            "no-rotation-error", "no rotation errors are stored (use --objective rotation)"
        )
    for item, name in NETWORK_SCORE_INPUTS.items():
        if item in requires and NETWORK_SCORE_ARRAYS[name] not in first_batch.stored_arrays:
            raise MissingInputError(
                "no-network-scores",
                "the scores are not stored (use `oracle train` or `oracle extract` with --scores NAME)",
            )


def check_nonnegative_latents(latents: np.ndarray) -> None:
    """Raise `MissingInputError` if a sample of `latents` has negative values beyond rounding errors."""
    sample = latents[select_sample_mask(len(latents), _SAMPLE_ROW_COUNT)].astype(np.float64)
    if -sample[sample < 0].sum() > _MAX_NEGATIVE_FRACTION * np.abs(sample).sum():
        raise MissingInputError(
            "negative-latents", "it requires latents with no value below 0, as after a ReLU"
        )


def check_reference_rows(requires: Collection[Input], context: FitContext) -> None:
    """Raise `MissingInputError` if the reference rows of `context` lack one of `requires`.

    Labels that are used together with logits must identify logit columns. Otherwise they must distinguish at
    least two classes.
    """
    if Input.LABELLED_KNOWN_ROWS in requires:
        labels = context.rows.labels
        if _requires_logits(requires):
            context.get_logit_columns()
        elif (labels == labels[0]).all():
            raise MissingInputError(
                "single-known-class", f"it requires {context.split} rows of 2 known classes; got 1"
            )
    _check_logits(requires, context.rows.features)
