"""The stratified bootstrap of AUROC.

Scores are sorted once. A replicate is then a draw count for each sampling unit, which is a row or a group of
rows. All detectors share the counts, and one linear pass evaluates a block of replicates.
"""

from typing import NamedTuple

import numpy as np

from openset_oracle.kernels.runtime.compilation import kernel
from openset_oracle.kernels.runtime.random import derive_root_key, draw_bits, draw_integer
from openset_oracle.kernels.runtime.threads import WorkerPool

_REPLICATES_PER_BLOCK = 32


class _Ranking(NamedTuple):
    """The rank of each unknown row among the known rows, for one detector. All arrays are uint32."""

    known_units: np.ndarray  # in ascending order of score
    unknown_units: np.ndarray
    lower_counts: np.ndarray  # for each unknown row, the number of known rows with a lower score
    lower_or_equal_counts: np.ndarray


@kernel
def _draw_counts(
    counts: np.ndarray, stratum_offsets: np.ndarray, key: np.uint64, first_replicate: int
) -> None:
    """Resample the units of each stratum separately. `counts` has shape (units, replicates)."""
    for lane in range(_REPLICATES_PER_BLOCK):
        replicate_key = draw_bits(key, first_replicate + lane)
        for stratum in range(len(stratum_offsets) - 1):
            stratum_counts = counts[stratum_offsets[stratum] : stratum_offsets[stratum + 1]]
            stratum_key = draw_bits(replicate_key, stratum)
            for index in range(len(stratum_counts)):
                stratum_counts[draw_integer(stratum_key, index, len(stratum_counts)), lane] += 1


@kernel
def _add_u_statistics(
    counts: np.ndarray, ranking: _Ranking, cumulative_counts: np.ndarray, doubled_u: np.ndarray
) -> None:
    """Add twice the Mann-Whitney U: 2 for a pair whose unknown row scores higher, and 1 for a tie."""
    for rank in range(len(ranking.known_units)):
        unit = ranking.known_units[rank]
        for lane in range(_REPLICATES_PER_BLOCK):
            cumulative_counts[rank + 1, lane] = cumulative_counts[rank, lane] + counts[unit, lane]
    for row in range(len(ranking.unknown_units)):
        lower = cumulative_counts[ranking.lower_counts[row]]
        lower_or_equal = cumulative_counts[ranking.lower_or_equal_counts[row]]
        row_counts = counts[ranking.unknown_units[row]]
        for lane in range(_REPLICATES_PER_BLOCK):
            doubled_rank = np.uint32(lower[lane] + lower_or_equal[lane])
            doubled_u[lane] += np.uint64(row_counts[lane]) * np.uint64(doubled_rank)


def _rank_scores(scores: np.ndarray, is_unknown: np.ndarray, units: np.ndarray) -> _Ranking:
    known_scores, unknown_scores = scores[~is_unknown], scores[is_unknown]
    order = known_scores.argsort()
    sorted_scores = known_scores[order]
    return _Ranking(
        known_units=units[~is_unknown][order].astype(np.uint32),
        unknown_units=units[is_unknown].astype(np.uint32),
        lower_counts=sorted_scores.searchsorted(unknown_scores, "left").astype(np.uint32),
        lower_or_equal_counts=sorted_scores.searchsorted(unknown_scores, "right").astype(np.uint32),
    )


def _assign_units(is_unknown: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the unit of each row, and the offsets of the strata: known, unknown and mixed units."""
    units = np.arange(len(is_unknown)) if groups is None else np.unique(groups, return_inverse=True)[1]
    has_known, has_unknown = np.bincount(units, ~is_unknown) > 0, np.bincount(units, is_unknown) > 0
    strata = np.where(has_unknown, 1 + has_known, 0)
    indices_by_stratum = strata.argsort(kind="stable").argsort()
    return indices_by_stratum[units], np.cumsum([0, *np.bincount(strata)])


def bootstrap_auroc(
    scores: np.ndarray,
    is_unknown: np.ndarray,
    replicate_count: int,
    seed: int,
    workers: WorkerPool,
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """Return the AUROC of each detector in each replicate. A tied pair counts as one half.

    Args:
        scores: The scores, of shape (detectors, rows).
        is_unknown: Whether each row is unknown.
        replicate_count: The number of bootstrap replicates.
        seed: The seed of the resampling.
        workers: The threads and the progress callback.
        groups: The group of each row. If given, groups are resampled instead of rows.
    """
    units, stratum_offsets = _assign_units(is_unknown, groups)
    # With constant scores every pair ties, so the last ranking counts the pairs.
    rankings = [_rank_scores(row, is_unknown, units) for row in (*scores, np.zeros(len(units)))]
    key, known_count = derive_root_key(seed), np.count_nonzero(~is_unknown)
    doubled_u = np.zeros((len(rankings), replicate_count + _REPLICATES_PER_BLOCK), np.uint64)

    def resample_block(start: int, _: int) -> None:
        counts = np.zeros((stratum_offsets[-1], _REPLICATES_PER_BLOCK), np.uint8)
        cumulative_counts = np.zeros((known_count + 1, _REPLICATES_PER_BLOCK), np.uint32)
        _draw_counts(counts, stratum_offsets, key, start)
        for index, ranking in enumerate(rankings):
            _add_u_statistics(counts, ranking, cumulative_counts, doubled_u[index, start:])

    workers.run_blocks(resample_block, replicate_count, _REPLICATES_PER_BLOCK)
    pair_counts = doubled_u[-1, :replicate_count]
    return doubled_u[:-1, :replicate_count] / (2 * pair_counts)
