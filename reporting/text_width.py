"""Measure, truncate and wrap text in terminal columns. An East Asian character occupies two."""

import textwrap

from rich.cells import cell_len, set_cell_size

from openset_oracle.common.text import escape_control_characters

_LINE_WIDTH = 79
# It follows each double-width character, because textwrap counts characters. Escaped text has none.
_PADDING = "\0"


def measure_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return len(text) if text.isascii() else cell_len(text)


def truncate_text(text: str, max_width: int) -> str:
    """Return `text` on one line of at most `max_width` columns, with an ellipsis if it is truncated."""
    line = " ".join(text.split())
    return line if measure_width(line) <= max_width else f"{set_cell_size(line, max_width - 1).rstrip()}…"


def wrap_text(text: str, width: int = _LINE_WIDTH, indent: int = 0, split_words: bool = False) -> list[str]:
    """Escape the control characters of `text`, and break it at spaces.

    Args:
        text: One paragraph.
        width: The number of columns of a line.
        indent: The number of spaces before each line but the first.
        split_words: Whether to break a word that is longer than a line. A path is useless if broken.
    """
    padded_text = "".join(
        character.ljust(measure_width(character), _PADDING) for character in escape_control_characters(text)
    )
    lines = textwrap.wrap(
        padded_text,
        width,
        subsequent_indent=" " * indent,
        break_on_hyphens=False,
        break_long_words=split_words,
    )
    return [line.replace(_PADDING, "") for line in lines]
