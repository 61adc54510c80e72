"""Escape the user's text, so that no output format interprets it."""

import re

from openset_oracle.common.text import escape_control_characters

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
    }
)


def escape_latex(text: str) -> str:
    """Escape the special characters of LaTeX in `text`, and break its dash ligatures."""
    return re.sub("-(?=-)", "-{}", escape_control_characters(text).translate(_LATEX_ESCAPES))


def escape_markdown(text: str) -> str:
    """Escape the special characters of Markdown in `text`."""
    return re.sub(r"[\\`*_\[\]<>|~&$#!]", r"\\\g<0>", escape_control_characters(text))


def escape_spreadsheet_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if it starts like a formula, unless it is a negative integer."""
    text = escape_control_characters(text)
    is_formula = re.match(r"\s*[=+\-@]", text) and not re.fullmatch(r"-\d+", text)
    return f"'{text}" if is_formula else text
