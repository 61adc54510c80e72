"""The table that ranks the stores of several encoders."""

from collections.abc import Sequence
from itertools import groupby

from openset_oracle.reporting.document import Paragraph, Row, RowGroup, Section, Table
from openset_oracle.reporting.labels import format_interval
from openset_oracle.scoring.statistics.encoder_rank import EncoderRank

_TITLES_BY_TIER = {"detectors": "By the best detector", "oracles": "By the best oracle"}


def build_ranking_section(ranking: Sequence[EncoderRank]) -> Section:
    """Return the section of `ranking`, which is sorted by tier and rank."""
    has_distinct_encoders = len({rank.encoder for rank in ranking}) > 1
    groups = [
        RowGroup(_TITLES_BY_TIER[tier], [_build_row(rank, has_distinct_encoders) for rank in ranks])
        for tier, ranks in groupby(ranking, lambda rank: rank.tier)
    ]
    headings = ["Store", "method", "AUROC", "to leader", "95% interval"]
    caption = "The test rows choose each store's best method and the leader, so the AUROCs are optimistic."
    if any(rank.difference_low is not None for rank in ranking):
        caption += " The paired intervals allow for both choices. One that includes 0 is a statistical tie."
    else:
        headings.pop()
        groups = [RowGroup(title, [Row(row.cells[:-1]) for row in rows]) for title, rows in groups]
    return Section("Ranking", [Paragraph(caption), Table(headings, groups, (0, 1))], is_overview=True)


def _build_row(rank: EncoderRank, includes_encoder: bool) -> Row:
    name = f"{rank.store} ({rank.encoder})" if includes_encoder and rank.encoder else rank.store
    difference = f"{rank.difference:+z.4f}" if rank.rank > 1 else ""
    interval = format_interval(rank.difference_low, rank.difference_high)
    return Row([name, rank.detector, f"{rank.auroc:.4f}", difference, interval])
