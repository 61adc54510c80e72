"""Render a document as JSON."""

import json

from openset_oracle.reporting.document import Document


def render_json(document: Document) -> str:
    """Return the JSON object of `document`."""
    return json.dumps(document.build_json(), indent=2) + "\n"
