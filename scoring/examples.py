"""A sample of the decoder's reconstructions, for the report."""

import numpy as np

from openset_oracle.common.errors import prefix_errors
from openset_oracle.featurestore.schema import Store
from openset_oracle.scoring.results import Example

_MAX_EXAMPLES_PER_KIND = 10


def select_examples(store: Store, is_unknown: np.ndarray) -> list[Example]:
    """Return known and then unknown test rows of `store`, each at evenly spaced quantiles of the error.

    `is_unknown` has one value for each test row.
    """
    if not (store.has_array("test", "reconstructions") and store.has_array("test", "reconstruction_error")):
        return []
    split, errors = store.splits["test"], store.read("test", "reconstruction_error")
    row_indices: list[int] = []
    for mask in (~is_unknown, is_unknown):
        indices_by_error = np.flatnonzero(mask)[errors[mask].argsort(kind="stable")]
        ranks = np.linspace(0, len(indices_by_error) - 1, _MAX_EXAMPLES_PER_KIND).round().astype(int)
        row_indices += indices_by_error[np.unique(ranks)].tolist()
    is_selected = np.isin(np.arange(len(errors)), row_indices)
    with prefix_errors(store.name):
        images = split.arrays["reconstructions"].select_rows(is_selected).read()
    image_by_row = dict(zip(sorted(row_indices), images, strict=True))
    return [
        Example(
            store.classes[split.labels[row]], bool(is_unknown[row]), float(errors[row]), image_by_row[row]
        )
        for row in row_indices
    ]
