"""The result of `discover`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from openset_oracle.scoring.serving.detector import CalibratedDetector

NO_CLUSTER = -1


@dataclass(frozen=True)
class Cluster:
    """Novel rows that resemble each other.

    Args:
        cluster: Its number, from 1 for the largest.
        size: The number of its rows.
        flagged: How many of them are flagged.
        nearest_class: The known class that most of them are predicted as.
        typical_ids: The ids of the distinct rows that are nearest to its centroid.
        typical_texts: The texts of those rows, if the input has texts.
    """

    cluster: int
    size: int
    flagged: int
    nearest_class: str
    typical_ids: list[Any]
    typical_texts: list[str] | None = None


@dataclass(frozen=True)
class TopRows:
    """The estimated fraction `precision` of unknown rows among the `rows` highest-ranked ones."""

    rows: int
    precision: float


@dataclass(frozen=True, eq=False)
class Discovery:
    """What is new in a batch. Each array has one value for each row, in the order of the input."""

    store: str
    fdr: float
    unknown_fraction: float | None  # None if `drift` is true.
    unknown_fraction_low: float | None  # The lower 95% confidence bound.
    drift: bool  # Whether all the rows differ from the known rows, so that none can be counted or flagged.
    known_proportions: dict[str, float] | None  # Of the known classes, if they differ from the val rows'.
    top_rows: list[TopRows]
    clusters: list[Cluster]
    calibration_rows: int
    min_p_value: float  # The smallest that the calibration rows allow.
    notes: list[str]
    ids: np.ndarray = field(repr=False)
    nearest: np.ndarray = field(repr=False)  # The predicted known class.
    scores: np.ndarray = field(repr=False)
    p_values: np.ndarray = field(repr=False)
    q_values: np.ndarray = field(repr=False)
    flagged: np.ndarray = field(repr=False)
    cluster_numbers: np.ndarray = field(repr=False)  # `NO_CLUSTER` for a row that is not clustered.
    texts: np.ndarray | None = field(repr=False)  # If the input has texts.
    # For the report. `provenance` is that of the store that has the ids, or None if they name no images.
    provenance: Mapping[str, Any] | None = field(repr=False)
    input_paths: list[Path] = field(repr=False)
    has_image_paths: bool = field(repr=False)
    _fit_detector: Callable[[float], CalibratedDetector] = field(repr=False)

    @property
    def ranking(self) -> np.ndarray:
        """The row indices, from the most to the least novel."""
        return rank_rows(self.flagged, self.scores)

    def fit_detector(self, keep: float = 0.95) -> CalibratedDetector:
        """Learn from the batch again without the calibration rows, and set a threshold on those.

        Args:
            keep: The fraction of known rows to accept.
        """
        return self._fit_detector(keep)

    def rows(self) -> list[dict[str, Any]]:
        """Return one dictionary for each row, with the columns of `oracle discover --format csv`."""
        columns = {
            "id": self.ids.tolist(),
            "score": self.scores.tolist(),
            "p_value": self.p_values.tolist(),
            "q_value": self.q_values.tolist(),
            "flagged": self.flagged.astype(int).tolist(),
            "cluster": [None if number == NO_CLUSTER else number for number in self.cluster_numbers.tolist()],
            "nearest": self.nearest.tolist(),
            **({} if self.texts is None else {"text": self.texts.tolist()}),
        }
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def rank_rows(flagged: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the indices of the `flagged` rows and then of the others, each by decreasing `scores`."""
    return np.lexsort((-scores, ~flagged))
