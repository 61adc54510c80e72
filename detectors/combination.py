"""A combination of detectors, such as `knn+vim`: the mean of their calibrated ranks, as normal scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from openset_oracle.detectors.base import ExecutionContext, FeatureBatch
from openset_oracle.detectors.method import Detector, FittedMethod

_MAX_KNOT_COUNT = 128


@dataclass(frozen=True, eq=False)
class RankScale:
    """An increasing piecewise linear map, under which the scores of known rows are standard normal."""

    knots: np.ndarray
    normal_scores: np.ndarray

    def apply(self, scores: np.ndarray) -> np.ndarray:
        """Map `scores`. Beyond the knots the map grows logarithmically, which keeps the rows' order."""
        low, high = self.knots[0], self.knots[-1]
        excess = (scores - np.clip(scores, low, high)) / ((high - low) or 1.0)
        return np.interp(scores, self.knots, self.normal_scores) + np.sign(excess) * np.log1p(np.abs(excess))


def fit_rank_scale(known_scores: np.ndarray) -> RankScale:
    """Return the scale of `known_scores`, from rows that the detector was not fitted on."""
    normal, sorted_scores = NormalDist(), np.sort(known_scores).astype(np.float64)
    row_count = len(sorted_scores)
    # The knots are evenly spaced in normal scores, so the tails have the finest ranks.
    limit = normal.inv_cdf(1 - 0.5 / row_count)
    levels = np.array([normal.cdf(value) for value in np.linspace(-limit, limit, _MAX_KNOT_COUNT)])
    knots = np.unique(sorted_scores[(levels * row_count).astype(int)])
    midranks = (sorted_scores.searchsorted(knots, "left") + sorted_scores.searchsorted(knots, "right")) / 2
    return RankScale(knots, np.array([normal.inv_cdf(rank / row_count) for rank in midranks]))


@dataclass(frozen=True, eq=False)
class CombinationState:
    members: tuple[FittedMethod, ...]
    scales: tuple[RankScale, ...]


def fit_combination(
    members: Sequence[FittedMethod], known_batch: FeatureBatch, execution: ExecutionContext
) -> CombinationState:
    """Calibrate `members` on `known_batch`, which none of them was fitted on, with `execution`."""
    scales = [fit_rank_scale(member.compute_scores(known_batch, execution)) for member in members]
    return CombinationState(tuple(members), tuple(scales))


def score_combination(
    state: CombinationState, batch: FeatureBatch, execution: ExecutionContext
) -> np.ndarray:
    """The mean of the members' normal scores."""
    pairs = zip(state.members, state.scales, strict=True)
    normal_scores = [scale.apply(member.compute_scores(batch, execution)) for member, scale in pairs]
    return np.sum(normal_scores, axis=0) / len(normal_scores)


COMBINATION_NAME = "combination"
# It is not in the registry's table: a request names its members, and `scoring.fitting` fits them.
COMBINATION = Detector(score=score_combination)
