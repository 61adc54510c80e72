"""Detectors, oracles, and the statistics that compare them."""

from openset_oracle.scoring.analysis import score
from openset_oracle.scoring.comparison import compare
from openset_oracle.scoring.exposure import Effect, Exposure, Level
from openset_oracle.scoring.formats import render
from openset_oracle.scoring.metrics import Metrics, evaluate
from openset_oracle.scoring.own_detectors import Features
from openset_oracle.scoring.page import save_report
from openset_oracle.scoring.placing import summarise
from openset_oracle.scoring.plots import save_plots
from openset_oracle.scoring.prediction import Prediction, predict
from openset_oracle.scoring.results import Analysis, ClassResult, Difference, Headroom, Report, Result, Step
from openset_oracle.scoring.row_scores import save_scores
from openset_oracle.scoring.totals import Summary, Total

__all__ = [
    "Analysis",
    "ClassResult",
    "Difference",
    "Effect",
    "Exposure",
    "Features",
    "Headroom",
    "Level",
    "Metrics",
    "Prediction",
    "Report",
    "Result",
    "Step",
    "Summary",
    "Total",
    "compare",
    "evaluate",
    "predict",
    "render",
    "save_plots",
    "save_report",
    "save_scores",
    "score",
    "summarise",
]
