from openset_oracle.detectors.custom import Features as Features, with_grid as with_grid
from openset_oracle.reporting.plots import save_plots as save_plots
from openset_oracle.reporting.rendering import render as render, save_report as save_report
from openset_oracle.reporting.score_files import save_scores as save_scores
from openset_oracle.scoring.discoveries.pipeline import discover as discover
from openset_oracle.scoring.discoveries.result import (
    Cluster as Cluster,
    Discovery as Discovery,
    TopRows as TopRows,
)
from openset_oracle.scoring.pipeline import score as score
from openset_oracle.scoring.results import (
    Analysis as Analysis,
    ClassResult as ClassResult,
    Difference as Difference,
    Headroom as Headroom,
    Report as Report,
    Result as Result,
    Step as Step,
)
from openset_oracle.scoring.serving.detector import (
    CalibratedDetector as CalibratedDetector,
    load_detector as load_detector,
)
from openset_oracle.scoring.serving.estimator import OpenSetDetector as OpenSetDetector
from openset_oracle.scoring.serving.pipeline import fit_detector as fit_detector, predict as predict
from openset_oracle.scoring.serving.prediction import Prediction as Prediction
from openset_oracle.scoring.statistics.comparison import compare as compare
from openset_oracle.scoring.statistics.metrics import Metrics as Metrics, evaluate as evaluate
from openset_oracle.scoring.statistics.summary import summarise as summarise
from openset_oracle.scoring.statistics.totals import Summary as Summary, Total as Total
from openset_oracle.studies.outlier_exposure.statistics import (
    Effect as Effect,
    Exposure as Exposure,
    Level as Level,
)
