"""Notes for the user, in a form that code can identify without reading their text."""

import string
from dataclasses import dataclass, field
from typing import Any

from openset_oracle.common.text import format_count, format_list


class _MessageFormatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        kind, _, argument = format_spec.partition(":")
        if kind == "count":
            return format_count(value, argument)
        if kind == "list":
            return format_list(value, int(argument)) if argument else format_list(value)
        return super().format_field(value, format_spec)


@dataclass(frozen=True, init=False)
class Diagnostic:
    """A note. Code reads `code` and `parameters`; `str(diagnostic)` is the message for the user.

    Args:
        code: A stable kebab-case identifier, such as "k-clamped".
        template: A literal `str.format` template. Two further format specs exist: `{name:count:val row}`
            calls `format_count`, and `{name:list}` or `{name:list:20}` calls `format_list`.
        parameters: The values of the template's fields, as plain Python values. A user's text goes here,
            never into `template`, where its braces would be interpreted.
    """

    code: str
    parameters: dict[str, Any]
    template: str = field(compare=False, repr=False)

    def __init__(self, code: str, template: str, /, **parameters: Any) -> None:
        vars(self).update(code=code, parameters=parameters, template=template)

    def __str__(self) -> str:
        return _MessageFormatter().vformat(self.template, (), self.parameters)
