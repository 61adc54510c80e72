"""The only code that branches on the type of a result."""

from typing import Protocol

from openset_oracle.reporting.builders.discovery import build_discovery_document
from openset_oracle.reporting.builders.prediction import build_prediction_document
from openset_oracle.reporting.builders.report import build_report_document
from openset_oracle.reporting.builders.summary import build_summary_document
from openset_oracle.reporting.document import Document
from openset_oracle.scoring.discoveries.result import Discovery
from openset_oracle.scoring.results import Report
from openset_oracle.scoring.serving.prediction import Prediction
from openset_oracle.scoring.statistics.totals import Summary


class SupportsDocument(Protocol):
    """A result of a package that `reporting` may not import, such as `Exposure`."""

    def build_document(self) -> Document: ...


type Reportable = Report | Summary | Discovery | SupportsDocument


def build_document(result: Reportable | Prediction) -> Document:
    """Return the document of `result`."""
    match result:
        case Report():
            return build_report_document(result)
        case Summary():
            return build_summary_document(result)
        case Discovery():
            return build_discovery_document(result)
        case Prediction():
            return build_prediction_document(result)
        case _:
            return result.build_document()
