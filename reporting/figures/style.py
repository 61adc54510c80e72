"""The colors and labels that all figures share."""

from openset_oracle.common.text import escape_control_characters

# The Okabe-Ito palette, which is distinguishable with color blindness.
BLUE, ORANGE, GREEN, PINK, SKY, RED = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00"
TIER_COLORS = {
    "detectors": BLUE,
    "adaptive": RED,
    "oracles": ORANGE,
    "held-out": PINK,
    "representation": GREEN,
}
_SERIES_COLORS = (BLUE, ORANGE, GREEN, PINK, SKY, RED)
_SERIES_MARKERS = "osD^v"
# A heat map with more columns is too dense to annotate with its values.
MAX_ANNOTATED_COLUMNS = 14


def get_series_style(index: int) -> tuple[str, str]:
    """Return the color and the marker of the data series `index`."""
    return _SERIES_COLORS[index % len(_SERIES_COLORS)], _SERIES_MARKERS[index % len(_SERIES_MARKERS)]


def truncate_label(text: str, max_length: int = 32) -> str:
    """Escape the user's `text`, and replace its middle with an ellipsis if it exceeds `max_length`."""
    text = escape_control_characters(text)
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def format_legend_label(text: str) -> str:
    """Truncate the user's `text`, and indent it: Matplotlib hides a label that starts with an underscore."""
    return f" {truncate_label(text)}"


def format_method_label(detector: str, tier: str) -> str:
    """Return the label of the method `detector` in `tier`."""
    label = truncate_label(detector)
    return f"{label} (oracle rep.)" if tier == "representation" else label
