"""The revision of a row's largest logits in OpenMax. `detectors.openmax` has the formula."""

import math

import numpy as np

from openset_oracle.kernels.linalg.logits import find_max
from openset_oracle.kernels.linalg.rowwise import reduce_row
from openset_oracle.kernels.runtime.compilation import kernel
from openset_oracle.kernels.runtime.layout import to_float32_rows

# The tail shift, the Weibull shape and the Weibull scale of each class.
type WeibullTails = tuple[np.ndarray, np.ndarray, np.ndarray]


@kernel
def _transfer_logits(
    logits: np.ndarray,
    means: np.ndarray,
    tails: WeibullTails,
    top_count: int,
    unranked: np.ndarray,
    revised: np.ndarray,
    unknown_logits: np.ndarray,
) -> None:
    shifts, shapes, scales = tails
    for row in range(len(logits)):
        for rank in range(top_count):
            logit, column = find_max(unranked[row])
            distance = math.sqrt(np.float64(reduce_row(logits[row], means[column])[0]))
            ratio = max(distance + shifts[column], 1e-300) / scales[column]
            hazard = math.exp(min(shapes[column] * math.log(ratio), 10))
            transferred = logit * -math.expm1(-hazard) * (top_count - rank) / top_count
            revised[row, column], unranked[row, column] = logit - transferred, -np.inf
            unknown_logits[row] += transferred


def revise_logits(
    logits: np.ndarray, means: np.ndarray, tails: WeibullTails, top_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the revised logits, and each row's logit of the unknown class.

    Args:
        logits: One row for each sample.
        means: The float32 mean logits of each class.
        tails: The distribution of each class's largest distances from its mean.
        top_count: The number of each row's logits to revise.
    """
    logits = to_float32_rows(logits)
    revised, unknown_logits = logits.copy(), np.zeros(len(logits))
    _transfer_logits(logits, means, tails, top_count, logits.copy(), revised, unknown_logits)
    return revised, unknown_logits
