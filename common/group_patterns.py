"""Find the group of a row, such as its patient, in its id."""

import re
from collections.abc import Iterable

from openset_oracle.common.errors import InputError


def match_groups(expression: str, ids: Iterable[object]) -> list[str | None]:
    """Return what the regular `expression` captures, or else matches, in each of `ids`, or None."""
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise InputError(f"--group '{expression}' is not a valid regular expression ({error}).") from error
    matches = (pattern.search(str(row_id)) for row_id in ids)
    return [match and ("/".join(match.groups("")) or match[0]) for match in matches]
