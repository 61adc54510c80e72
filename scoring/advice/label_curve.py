"""The AUROC of an oracle against the number of labelled unknown rows that it is trained on."""

import numpy as np

from openset_oracle.detectors.method import Oracle
from openset_oracle.detectors.requests import parse_requests
from openset_oracle.kernels.runtime.threads import WorkerPool, limit_blas_threads
from openset_oracle.scoring.folds import FoldBuilder
from openset_oracle.scoring.oracle_scoring import OracleRunner
from openset_oracle.scoring.results import CurvePoint
from openset_oracle.scoring.statistics.metrics import compute_auroc

# It fits quickly, and from few rows.
CURVE_ORACLE = "oracle-linear"
_UNKNOWN_ROW_COUNTS = (20, 100, 500)
_DRAW_COUNT = 3
_MAX_KNOWN_ROW_COUNT = 3000


def compute_label_curve(builder: FoldBuilder, workers: WorkerPool) -> list[CurvePoint]:
    """Return a point for each number of labelled rows below that of the folds of `builder`.

    Each is the mean over several random draws of the rows, which are fitted in parallel on `workers`.
    """
    available_count = min(np.count_nonzero(fold.training_set.targets == 0) for fold in builder.folds)
    row_counts = [row_count for row_count in _UNKNOWN_ROW_COUNTS if row_count < available_count]
    (request,) = parse_requests([CURVE_ORACLE])
    assert isinstance(request.method, Oracle)
    runner = OracleRunner(request.method, request.parameters, builder)

    def evaluate_draw(index: int, _: int) -> float:
        point_index, draw = divmod(index, _DRAW_COUNT)
        folds = builder.create_sampled_folds(_MAX_KNOWN_ROW_COUNT, row_counts[point_index], draw)
        return compute_auroc(runner.score_test_rows(folds, WorkerPool(1)), ~builder.is_known)

    with limit_blas_threads():
        aurocs = list(workers.map_blocks(evaluate_draw, len(row_counts) * _DRAW_COUNT, 1))
    return [
        CurvePoint(CURVE_ORACLE, row_count, float(draws.mean()), float(draws.min()), float(draws.max()))
        for row_count, draws in zip(row_counts, np.reshape(aurocs, (-1, _DRAW_COUNT)), strict=True)
    ]
