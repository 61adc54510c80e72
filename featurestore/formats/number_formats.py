"""The decimal point and the thousands separator of numbers that are stored as text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.arrays import Array, format_row

_OTHER_SEPARATOR = {".": ",", ",": "."}
# By decimal point: a number with thousands separators, such as 1,234,567.8.
GROUPED_NUMBER_PATTERNS = {
    decimal_point: rf"[-+]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+([{decimal_point}]\d+)?"
    for decimal_point, separator in _OTHER_SEPARATOR.items()
}
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_THREE_DIGIT_INTEGER = re.compile(r"[-+]?\d{3}")


class NumberFormat(NamedTuple):
    """How to parse numbers. The character that is not `decimal_point` may separate thousands."""

    decimal_point: str = "."
    is_certain: bool = False  # If False, a number with a thousands separator is rejected as ambiguous.

    @property
    def thousands_separator(self) -> str:
        return _OTHER_SEPARATOR[self.decimal_point]

    def parse_cells(self, name: str, cells: Sequence[str], first_row: int = 0) -> np.ndarray:
        """Return `cells` as float64. `name` and `first_row` locate a cell that is invalid or ambiguous."""
        grouped_number = re.compile(GROUPED_NUMBER_PATTERNS[self.decimal_point])
        separator = self.thousands_separator
        values = np.empty(len(cells))
        for index, cell in enumerate(map(str.strip, cells)):
            text = cell.replace(separator, "") if grouped_number.fullmatch(cell) else cell
            if text != cell and not self.is_certain and _AMBIGUOUS_NUMBER.fullmatch(cell):
                raise InputError(
                    f"{name} has '{cell}' in {format_row(first_row + index)}, which is either {text} or the "
                    f"fraction {cell.replace(',', '.')}. Save it with decimal periods and no thousands "
                    "separators, or pass --decimal period or --decimal comma."
                )
            try:
                if separator in text or "_" in text:
                    raise ValueError(text)
                values[index] = float(text.replace(",", "."))
            except ValueError:
                location = format_row(first_row + index)
                raise InputError(f"{name} has '{cell}' in {location}, not a number.") from None
        return values


def infer_number_format(columns: Sequence[Sequence[str]], delimiter: str = ",") -> NumberFormat:
    """Infer the format from the numbers that have only one reading, such as 0,5 or 1,234.5.

    Args:
        columns: The cells of each numeric column.
        delimiter: The table's delimiter. Locales with a decimal comma use the semicolon.
    """
    counts = dict.fromkeys(_OTHER_SEPARATOR, 0)
    ambiguous_separators = set()
    has_mixed_column = False  # Whether a column has values such as 1,027 and 975.
    for cells in columns:
        separators = set()
        for cell in cells:
            index = max(cell.rfind("."), cell.rfind(","))
            if _AMBIGUOUS_NUMBER.fullmatch(cell):
                separators.add(cell[index])
            elif index >= 0:
                is_repeated = cell.count(cell[index]) > 1
                counts[_OTHER_SEPARATOR[cell[index]] if is_repeated else cell[index]] += 1
        ambiguous_separators |= separators
        has_mixed_column |= bool(separators) and any(map(_THREE_DIGIT_INTEGER.fullmatch, cells))
    if any(counts.values()):
        return NumberFormat(max(counts, key=counts.__getitem__), is_certain=not all(counts.values()))
    if delimiter == ";" and len(ambiguous_separators) == 1:
        (separator,) = ambiguous_separators
        return NumberFormat(_OTHER_SEPARATOR[separator] if has_mixed_column else separator)
    return NumberFormat()


def read_float64(array: Array) -> np.ndarray:
    """Read `array`, which holds numbers or their text, as a flat float64 vector."""
    values = array.read().ravel()
    if values.dtype.kind in "fiub":
        return values.astype(np.float64)
    cells = [str(value).strip() for value in values.tolist()]
    number_format = array.number_format
    if number_format is None or number_format == NumberFormat():  # The table's sample had no evidence.
        number_format = infer_number_format([cells])
    return number_format.parse_cells(array.name, cells)
