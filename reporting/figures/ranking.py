"""Order and select the results that the figures of an analysis show."""

from openset_oracle.reporting.labels import TIER_TITLES, get_tier_index
from openset_oracle.scoring.results import Analysis, Result
from openset_oracle.scoring.statistics.headroom import find_best_result

_MAX_TOP_RESULTS = 6


def rank_results(analysis: Analysis) -> list[Result]:
    """Return the results of `analysis` by tier, and within a tier by descending AUROC."""
    return sorted(analysis.results, key=lambda result: (get_tier_index(result.tier), -result.auroc))


def select_top_results(analysis: Analysis) -> list[Result]:
    """Return up to six results of `analysis`: the best detectors, then the best of each other tier."""
    other_tiers = [tier for tier in TIER_TITLES if tier != "detectors"]
    other_results = [best for tier in other_tiers if (best := find_best_result(analysis.results, tier))]
    detectors = [result for result in rank_results(analysis) if result.tier == "detectors"]
    return detectors[: _MAX_TOP_RESULTS - len(other_results)] + other_results
