"""A fitted scikit-learn linear classifier as the arrays of a head."""

from typing import Any

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.formats.sparse import is_sparse_matrix

# In place of "weight" in the key of a head's weight, the key of the label of each of its rows.
HEAD_LABELS_SUFFIX = "row_classes"


def convert_estimator(model: Any) -> dict[str, np.ndarray] | InputError:
    """Return the weight, bias and labels of `model`, or the error to raise if it is selected as a head."""
    name = type(model).__name__
    if not hasattr(model, "coef_") or not hasattr(model, "classes_"):
        return InputError(
            f"the {name} is not a fitted linear classifier, with coef_ and classes_. Of a Pipeline, pass the "
            "last step, with the output of the other steps as the latents."
        )
    if hasattr(model, "support_vectors_") and len(model.classes_) > 2:
        return InputError(f"the {name} has a row of coef_ for each pair of classes. Use LinearSVC.")
    weight = np.atleast_2d(model.coef_.toarray() if is_sparse_matrix(model.coef_) else model.coef_)
    bias = np.broadcast_to(model.intercept_, len(weight))
    if len(weight) == 1:  # The softmax of -z/2 and z/2 is the sigmoid of z.
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    labels = np.array(model.classes_.tolist())
    return {"head_weight": weight, "head_bias": bias, f"head_{HEAD_LABELS_SUFFIX}": labels}
