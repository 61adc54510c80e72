"""The document of a `Prediction`."""

from functools import partial
from typing import Any

from openset_oracle.common.text import format_count
from openset_oracle.reporting.document import Document, Row, RowGroup, Section, Table
from openset_oracle.reporting.text_width import truncate_text
from openset_oracle.scoring.serving.detector import CalibratedDetector
from openset_oracle.scoring.serving.prediction import Prediction

_MAX_TEXT_WIDTH = 40


def build_prediction_document(prediction: Prediction) -> Document:
    """Return the document that `oracle predict` prints for `prediction`."""
    return Document(
        title=prediction.detector,
        build_sections=partial(_build_sections, prediction),
        build_csv_rows=prediction.rows,
        build_json=partial(_build_json, prediction),
        formats=("table", "json", "csv"),
    )


def describe_threshold(detector: CalibratedDetector) -> str:
    """Return a sentence on the threshold of `detector`, and one on what tuning chose."""
    content = detector.content
    rows = format_count(len(content.calibration.scores), "known val row")
    if detector.threshold is None:
        text = f"Each predicted class has its own threshold of {content.detector},"
    else:
        text = f"The threshold of {content.detector} is {detector.threshold:.5g},"
    text += f" set on {rows} to keep {100 * detector.keep:g}%."
    return f"{text} The {content.tuned_on} chose {content.choice}." if content.tuned_on else text


def _format_input(record: dict[str, Any]) -> str:
    return truncate_text(record["text"], _MAX_TEXT_WIDTH) if "text" in record else str(record["id"])


def _build_sections(prediction: Prediction) -> list[Section]:
    rows = [
        Row([f"{record['p_value']:.4f}", f"{record['score']:.5g}", record["class"], _format_input(record)])
        for record in prediction.rows()
    ]
    headings = ["p-value", "score", "class", "id" if prediction.texts is None else "text"]
    table = Table(headings, [RowGroup("", rows)], text_columns=(2, 3))
    return [Section("", [table])]


def _build_json(prediction: Prediction) -> dict[str, Any]:
    return {
        "detector": prediction.detector,
        "settings": prediction.settings,
        "keep": prediction.keep,
        "threshold": prediction.threshold,
        "class_thresholds": prediction.class_thresholds,
        "calibration_rows": prediction.calibration_rows,
        "notes": prediction.notes,
        "predictions": prediction.rows(),
    }
